"""The parts of JAX that a new primitive needs, for which JAX promises no stability."""

from collections.abc import Callable, Sequence
from typing import Any

from xploss._internals import find

_Primitive = find("jax.extend.core:Primitive")
_jvps = find("jax.interpreters.ad:primitive_jvps")
_transposes = find("jax.interpreters.ad:primitive_transposes")
_batchers = find("jax.interpreters.batching:fancy_primitive_batchers")
_register_lowering = find("jax.interpreters.mlir:register_lowering")
lower_fun = find("jax.interpreters.mlir:lower_fun")
Zero = find("jax.interpreters.ad:Zero")
is_undefined_primal = find("jax.interpreters.ad:is_undefined_primal")

HAS_PRIMITIVES = None not in (
    _Primitive,
    _jvps,
    _transposes,
    _batchers,
    _register_lowering,
    lower_fun,
    Zero,
    is_undefined_primal,
)
"""Whether all these names were found. If not, XLA compiles the formulas in place of kernels."""

Rule = Callable[..., Any]


def primitive(
    name: str,
    formulas: Rule,
    *,
    run: Rule,
    declare: Rule,
    jvp: Rule,
    batch: Rule,
    transpose: Rule | None = None,
    lower_for_cpu: Rule | None = None,
) -> Rule:
    """The `bind` of a new JAX primitive with several results.

    If JAX lacks a name that this needs, it returns `formulas`, which compute the same results.
    """
    if not HAS_PRIMITIVES:
        return formulas

    def batch_if_mapped(_: Any, arrays: Sequence[Any], axes: Sequence[Any], **options: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(arrays, axes, **options)
        results = made.bind(*arrays, **options)
        return results, [None] * len(results)

    made = _Primitive(name)
    made.multiple_results = True
    made.def_impl(run)
    made.def_abstract_eval(declare)
    _jvps[made], _batchers[made] = jvp, batch_if_mapped
    if transpose:
        _transposes[made] = transpose
    _register_lowering(made, lower_fun(formulas))
    if lower_for_cpu:
        _register_lowering(made, lower_for_cpu, platform="cpu")
    return made.bind


def runs_here_whole(context: Any) -> bool:
    """Whether a program that is being lowered is neither exported nor partitioned over devices."""
    try:
        axes = context.module_context.axis_context
        if hasattr(axes, "manual_axes"):
            whole = all(name in axes.manual_axes or n == 1 for name, n in axes.mesh.shape.items())
        else:
            whole = axes.num_devices == 1
        return whole and not context.module_context.lowering_parameters.for_export
    except AttributeError:
        return False
