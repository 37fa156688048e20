"""The choice between a kernel and plain code, for the backends that have both."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xploss._graph.nodes import NotFusableError
from xploss._plan.request import Request
from xploss._plan.spec import Spec
from xploss._plan.stage import ArrayInfo


class Unfused(NamedTuple):
    """Stands in for a compiled call where there is none."""

    reason: str

    def run(self, words: list[Any]) -> None:
        return None


SWITCHED_OFF = Unfused("kernels are switched off")


def compile_for_cpu(
    spec: Spec,
    request: Request,
    given: Mapping[str, ArrayInfo],
    default_float: str,
    allocator: Callable[[ArrayInfo], Callable[[], tuple[Any, int]]],
    scalar: Callable[[str], Callable[[float], Any]],
    thread_limit: Callable[[], int],
) -> Any:
    """A `CompiledCall`, or `Unfused`. The last three arguments are those of its `Host`."""
    from xploss._kernels.cpu.launch import CompiledCall, Host  # loads LLVM

    plan = spec.plan(request, given, default_float, flag_faults=True)
    try:
        return CompiledCall(plan, spec.operand_names, given, Host(allocator, scalar, thread_limit))
    except NotFusableError as error:
        return Unfused(str(error))


def describe(call: Any, library: str) -> str:
    """What `explain` says of a compiled call or its stand-in."""
    return (
        f"plain {library} code, because {call.reason}" if isinstance(call, Unfused) else str(call)
    )
