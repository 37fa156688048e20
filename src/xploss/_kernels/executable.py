"""The executable, which a plan compiles to on any device, and how a call finds or builds one."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from xploss import _cache
from xploss._graph.nodes import NotFusableError
from xploss._kernels import halves, sizes
from xploss._plan import ArrayInfo, Plan, Request, Spec

Argument = int | float
"""The address of an array, or the value of an operand that is a Python float."""

_MOST_RECORDS = 24
_RECORD_BYTES = 24_000


class Executable(ABC):
    """A whole call, for operands of given shapes, dtypes and strides. It allocates no array."""

    flags_faults: ClassVar[bool]
    """Whether `run` can tell, without waiting, that an input was outside its domain."""

    outputs: tuple[ArrayInfo, ...]
    """The arrays that it fills, in the order of the request."""
    scratch: tuple[ArrayInfo, ...]
    """The arrays that it needs only while it runs."""
    summary: str
    """The kind of its main kernel, in words."""

    @classmethod
    @abstractmethod
    def arrange(cls, plan: Plan, given: Mapping[str, ArrayInfo]) -> Callable[[], "Executable"]:
        """Plans the kernels, and returns a `partial` of the constructor.

        Raises `NotFusableError` if there can be no kernel. Shapes and strides may be `Size`s, whose
        use is recorded and replayed, so this method must be pure. The constructor gets plain
        numbers.
        """

    @abstractmethod
    def run(self, arguments: Sequence[Argument], context: Any) -> bool:
        """Runs or queues the kernels, and says whether they flagged a fault.

        `arguments` are for the given operands in order, then the outputs, then the scratch.
        `context` is whatever the device runs kernels on: threads, or a stream.
        """

    def describe(self, context: Any) -> str:
        """The description of this executable that `explain` shows."""
        return self.summary


class Unfused(NamedTuple):
    """Stands in for an executable where there is none."""

    reason: str


def compile_call(
    device: type[Executable],
    spec: Spec,
    request: Request,
    operands: Sequence[ArrayInfo | None],
    default_float: str,
) -> Executable | Unfused:
    """Checks a call and returns its executable, compiling only what earlier calls have not."""
    kinds = tuple([x and (x.dtype, len(x.shape)) for x in operands])
    numbers = [number for x in operands if x for number in x.shape + x.strides]
    replays = _replays(device, spec, request, kinds, default_float)
    for replay in replays.copy():  # copied, because another thread may add to it
        if make := replay(*numbers):
            return make()

    def arrange(numbers: list[Any]) -> Callable[[], Executable | Unfused]:
        def like(x: ArrayInfo) -> ArrayInfo:
            shape, strides = (tuple(itertools.islice(remaining, len(x.shape))) for _ in range(2))
            return ArrayInfo(shape, x.dtype, strides)

        remaining = iter(numbers)
        arrays, count = [x and like(x) for x in operands], len(spec.operand_names)
        given: Mapping[str, ArrayInfo] = spec.named(arrays[:count])
        half = request[0] if request[0] in (halves.FORWARD, halves.BACKWARD) else None
        try:
            plan = spec.plan(request[bool(half) :], given, default_float, device.flags_faults)
            if half:
                plan, given = halves.cut(half, plan, given, filter(None, arrays[count:]))
            return device.arrange(plan, given)
        except NotFusableError as error:
            return partial(Unfused, str(error))

    replays.appendleft(replay := sizes.record(arrange, numbers))
    _cache.charge(_RECORD_BYTES)
    make = replay(*numbers)
    assert make is not None
    return make()


@_cache.cached(1000)
def _replays(*kind: Any) -> deque[Callable[..., Any]]:
    """The records for calls that differ in shapes and strides alone, the newest first."""
    return deque(maxlen=_MOST_RECORDS)
