"""What CuPy and torch share on a GPU: a trial of its kernels, and copies of a loss's parameters."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from xploss._backends.formulas import run_stages
from xploss._backends.fused import Call, Memory
from xploss._backends.library import Library
from xploss._graph.nodes import Level, NotFusableError
from xploss._kernels.executable import Unfused
from xploss._kernels.switch import giving_way
from xploss._plan import ArrayInfo, Plan, Scope, Slot, Spec, Stage
from xploss.special import Softmax, logsumexp
from xploss.typing import Array

_copies: dict[Hashable, Any] = {}


def check_same_gpu(spec: Spec, gpus: Mapping[str, int]) -> None:
    """Raises unless each of the named operands is on the GPU of the first."""
    (first, own), *others = gpus.items()
    for name, gpu in others:
        if gpu != own:
            raise ValueError(
                f"{spec.name}: {first} is on GPU {own} but {name} is on GPU {gpu}. They must be on "
                "one; move one of them."
            )


def resident(x: np.ndarray, device: Hashable, upload: Callable[[np.ndarray], Any]) -> Any:
    """The copy of a constant on a device, which lasts as long as the constant does.

    Any stream may read the copy later, so `upload` must wait until it has arrived.
    """
    key = id(x), device
    if key not in _copies:
        _copies.setdefault(key, upload(x))
        weakref.finalize(x, _copies.pop, key, None)
    return _copies[key]


_SHAPE = (24, 301)
"""The shape of the trial's input.

With it a warp shares each row, the rows' ends are not aligned, and several blocks share the total.
"""


def _softmax(scope: Scope, operands: Mapping[str, Array]) -> dict[str, Array]:
    xp, x = scope.xp, operands["x"]
    return {"total": scope.total(logsumexp(xp, x)), "shares": Softmax(xp, x).probability}


def _plan() -> Plan:
    x = Slot("x", _SHAPE, (0, 1), "float32", Level.ELEMENT)
    results = Slot("total", (), (), "float32", Level.FINAL), x._replace(name="shares")
    stage = Stage(_softmax, _SHAPE, (1,), (x,), results)
    return Plan((stage,), {}, (), ("total", "shares"), "float32")


def tried(
    memory: Memory,
    on_gpu: AbstractContextManager[object],
    upload: Callable[[np.ndarray], tuple[Array, int]],
    download: Callable[[Array], np.ndarray],
) -> Memory | Unfused:
    """`memory`, if a trial kernel on it agrees with the formulas, or else why not to use it.

    A driver or a compiler that xploss has never met could give wrong numbers without any error.

    Args:
        memory: One library's memory on one GPU.
        on_gpu: A context within which the library works on that GPU.
        upload: Gives a copy on that GPU, and its address.
        download: Gives a copy on the host.
    """

    def compare() -> None:
        plan, x = _plan(), 4 * np.sin(np.arange(np.prod(_SHAPE), dtype="float32")).reshape(_SHAPE)
        with on_gpu:
            executable = memory.device.arrange(plan, {"x": ArrayInfo(_SHAPE, "float32", x.strides)})
            _kept_alive, address = upload(x)
            got = list(map(download, Call(executable(), memory).run([address]) or ()))
        want = run_stages(plan, {"x": x}, Library())
        for name, result in zip(plan.outputs, got, strict=True):
            if not np.allclose(result, want[name], rtol=1e-4, atol=0):
                raise ArithmeticError(f"a softmax's {name} came out wrong")

    try:
        # A new thread is outside whatever the caller is in, such as a trace on fake tensors.
        with giving_way("CUDA kernels", "failed a trial on this GPU"), ThreadPoolExecutor(1) as new:
            new.submit(compare).result()
    except NotFusableError as error:
        return Unfused(str(error))
    return memory
