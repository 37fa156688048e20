"""Runs an executable on one library's arrays, for the backends that launch kernels themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from xploss._cache import cached
from xploss._kernels import switch
from xploss._kernels.executable import Argument, Executable, Unfused, compile_call
from xploss._plan import SCALAR, ArrayInfo, Operands, Request, Spec
from xploss.typing import Array

Allocate = Callable[[], tuple[Array, int]]
"""Gives a fresh array and its address."""

SWITCHED_OFF = Unfused("kernels are switched off")
NOT_PLAIN = Unfused("an array is not plain memory on the prediction's device")


class Memory(ABC):
    """One library's arrays on one device.

    Compiled calls are cached by the identity of this object, so make one and reuse it.
    """

    device: type[Executable]
    default_float: str

    @abstractmethod
    def locate(self, x: Array) -> tuple[Hashable, Argument] | None:
        """An array's layout, in the form quickest to get, and its address; or None if it has none.

        For a number that is passed by value, the layout is `SCALAR`.
        """

    @abstractmethod
    def describe(self, layout: Any) -> ArrayInfo:
        """What a layout from `locate` means."""

    @abstractmethod
    def allocator(self, array: ArrayInfo) -> Allocate:
        """A function that allocates arrays of this shape, dtype and strides."""

    @abstractmethod
    def context(self) -> Any:
        """The second argument of `Executable.run`."""

    def prepare(
        self, spec: Spec, request: Request, operands: Operands
    ) -> tuple["Call | Unfused", list[Argument]]:
        """The compiled call, and its arguments: each array's address, and each scalar's value."""
        layouts: list[Hashable] = []
        arguments: list[Argument] = []
        for x in operands:
            if x is None:
                layouts.append(None)
            elif type(x) is float:
                layouts.append(SCALAR)
                arguments.append(x)
            elif found := self.locate(x):
                layouts.append(found[0])
                arguments.append(found[1])
            else:
                return NOT_PLAIN, arguments
        call = _compile(self, spec, request, *layouts) if switch.enabled else SWITCHED_OFF
        return call, arguments


class Call:
    """An executable, with the means to allocate its arrays."""

    def __init__(self, executable: Executable, memory: Memory) -> None:
        self.executable = executable
        self._memory = memory
        self._count = len(executable.outputs)
        self._allocators = [*map(memory.allocator, executable.outputs + executable.scratch)]

    def run(
        self,
        arguments: list[Argument],
        reused: Mapping[int, Allocate] | None = None,
        checked: bool = True,
    ) -> tuple[Array, ...] | None:
        """The outputs, or None if `checked` is true and an input was outside its domain.

        The addresses of the outputs and the scratch are appended to `arguments`. `reused` gives the
        arrays for some outputs, by their index.
        """
        allocators = self._allocators
        if reused:
            allocators = [reused.get(index, x) for index, x in enumerate(allocators)]
        arrays = []
        for allocate in allocators:
            array, address = allocate()
            arrays.append(array)
            arguments.append(address)
        if self.executable.run(arguments, self._memory.context()) and checked:
            return None
        return tuple(arrays[: self._count])

    def __str__(self) -> str:
        return self.executable.describe(self._memory.context())


@cached(4000)
def _compile(memory: Memory, spec: Spec, request: Request, *layouts: Any) -> Call | Unfused:
    operands = [x and (ArrayInfo((), x) if x is SCALAR else memory.describe(x)) for x in layouts]
    found = compile_call(memory.device, spec, request, operands, memory.default_float)
    return found if isinstance(found, Unfused) else Call(found, memory)


def describe(call: Call | str | Unfused, library: str) -> str:
    """What `explain` says of a compiled call, a description of one, or the reason for none."""
    return (
        f"plain {library} code, because {call.reason}" if isinstance(call, Unfused) else str(call)
    )


def backward(early: bool) -> str:
    """The sentence that `explain` adds about a kernel's backward pass.

    `early` says that the forward kernel computes the gradient too, leaving little to do.
    """
    if early:
        return ". It computes the gradient too, which the backward pass takes from it"
    return ". The backward pass runs another"
