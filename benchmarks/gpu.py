"""Times value and gradient on a GPU, beside torch, torch.compile, optax and a copy.

    PYTHONPATH=src python benchmarks/gpu.py

It needs CuPy and a CUDA build of torch, and fails if it finds no GPU. optax is timed if JAX finds
the GPU too. It prints a Markdown table, and exits with status 1 if a target is missed.
"""

import argparse
import importlib.metadata
import math
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import xploss

DEVICE = "cuda"
PEERS = ("torch", "torch.compile", "optax")

SHARE_OF_COPY = 0.85
TIMES_EAGER = 2.0
LEVEL = 0.95
"""The least speed, relative to the fastest peer's, that counts as level with it."""
MEMORY_OVER_GRADIENT = 1.01


class Case(NamedTuple):
    loss: xploss.Loss
    shape: tuple[int, ...]
    in_torch: Callable[[Tensor, Tensor], Tensor]
    in_optax: str

    @property
    def has_labels(self) -> bool:
        return isinstance(self.loss, xploss.Multiclass)


class Timing(NamedTuple):
    milliseconds: float
    spread: float
    """The range of the rounds, relative to their median."""

    def __str__(self) -> str:
        return f"{self.milliseconds:.3f} ±{self.spread / 2:.0%}"


CASES = [
    Case(xploss.MSELoss(), (2**26,), functional.mse_loss, "squared_error"),
    Case(xploss.HuberLoss(), (2**26,), functional.huber_loss, "huber_loss"),
    Case(
        xploss.BCEWithLogitsLoss(),
        (2**26,),
        functional.binary_cross_entropy_with_logits,
        "sigmoid_binary_cross_entropy",
    ),
    *(
        Case(
            xploss.CrossEntropyLoss(),
            shape,
            functional.cross_entropy,
            "softmax_cross_entropy_with_integer_labels",
        )
        for shape in [(8192, 32000), (4096, 128256)]
    ),
]


def measure(
    call: Callable[[], Any], rounds: int, wait: Callable[[Any], Any] = lambda result: None
) -> Timing:
    """By CUDA events around runs of calls. `wait` is for a library with a stream of its own."""
    calls, times = 20, []
    for _ in range(1 + rounds):  # the first compiles
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls - 1):
            call()
        wait(call())
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    median = statistics.median(times[1:])
    return Timing(median, (max(times[1:]) - min(times[1:])) / median)


def by_autograd(function: Callable[..., Tensor], pred: Tensor, target: Tensor) -> Callable[[], Any]:
    leaf = pred.detach().requires_grad_()

    def call() -> tuple[Tensor, Tensor]:
        value = function(leaf, target)
        return value, torch.autograd.grad(value, leaf)[0]

    return call


def measure_optax(case: Case, pred: Tensor, target: Tensor, rounds: int) -> Timing | None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    try:
        import jax
        import optax

        jax.devices(DEVICE)
    except (ImportError, RuntimeError):
        return None
    per_unit = getattr(optax.losses, case.in_optax)
    step = jax.jit(jax.value_and_grad(lambda x, y: per_unit(x, y).mean()))
    arrays = [
        jax.dlpack.from_dlpack(x) for x in (pred, target.int() if case.has_labels else target)
    ]
    return measure(lambda: step(*arrays), rounds, jax.block_until_ready)


def peak_bytes(call: Callable[[], Any]) -> int:
    """Beyond what is allocated already. On tensors, xploss takes all its memory from torch."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def check_results(case: Case, pred: Tensor, target: Tensor) -> None:
    """A time means nothing unless the kernel ran and was right."""
    if "fused CUDA kernel" not in (path := case.loss.explain(pred, target)):
        sys.exit(path)
    wide = pred.float(), target if case.has_labels else target.float()
    want_value, want_grad = by_autograd(case.in_torch, *wide)()
    value, grad = case.loss.value_and_grad(pred, target)
    torch.testing.assert_close(value, want_value, rtol=1e-4, atol=0)
    error = (want_grad - grad).abs().max() / want_grad.abs().max()
    assert error <= max(torch.finfo(pred.dtype).eps, 1e-5), f"the gradient is off by {error:.2g}"


def run(case: Case, dtype: torch.dtype, rounds: int) -> tuple[list[str], bool]:
    """A row of the table, and whether it meets every target."""
    pred = torch.randn(case.shape, dtype=dtype, device=DEVICE)
    if case.has_labels:
        target = torch.randint(case.shape[-1], case.shape[:-1], device=DEVICE)
    else:
        target = torch.rand_like(pred)
    check_results(case, pred, target)

    def fused() -> Any:
        return case.loss.value_and_grad(pred, target)

    torch.compiler.reset()
    compiled, spare = torch.compile(case.in_torch, dynamic=False), torch.empty_like(pred)
    ours = measure(fused, rounds)
    others = {
        "autograd": measure(by_autograd(case.loss, pred, target), rounds),
        "torch": measure(by_autograd(case.in_torch, pred, target), rounds),
        "torch.compile": measure(by_autograd(compiled, pred, target), rounds),
        "optax": measure_optax(case, pred, target, rounds),
    }
    copy = measure(lambda: spare.copy_(pred), rounds)

    speed = {name: x.milliseconds / ours.milliseconds for name, x in others.items() if x}
    against_best = min(speed.get(name, math.inf) for name in PEERS)
    # A copy reads and writes the prediction once. A loss also reads the target.
    traffic = 1 + target.nbytes / (2 * pred.nbytes)
    bandwidth = traffic * copy.milliseconds / ours.milliseconds
    memory = peak_bytes(fused) / pred.nbytes
    fast = speed["torch"] >= TIMES_EAGER if case.has_labels else bandwidth >= SHARE_OF_COPY
    met = fast and against_best >= LEVEL and memory <= MEMORY_OVER_GRADIENT

    name = f"{type(case.loss).__name__} {'×'.join(map(str, case.shape))}"
    times = [str(timing or "not run") for timing in (ours, *others.values(), copy)]
    ratios = [f"{bandwidth:.0%}", f"{against_best:.2f}×", f"{memory:.3f}×"]
    return [name, str(dtype).removeprefix("torch."), *times, *ratios, "yes" if met else "NO"], met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of 20 calls each")
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch finds none.")

    libraries = ("xploss", "torch", "cupy", "jax", "optax")
    versions = [
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if package.name.split("-")[0] in libraries
    ]
    print(f"{torch.cuda.get_device_name()}; {', '.join(sorted(versions))}. Times are in ms.\n")
    columns = ["case", "dtype", "xploss", "xploss by autograd", *PEERS, "copy"]
    columns += ["bandwidth / copy's", "speed / best peer's", "memory / gradient", "targets met"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    all_met = True
    for case in CASES:
        for dtype in (torch.float32, torch.bfloat16):
            cells, met = run(case, dtype, rounds)
            print(f"| {' | '.join(cells)} |", flush=True)
            all_met &= met
            torch.cuda.empty_cache()
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
