"""A quick route for the value when `torch.func.grad` is the only transform, as it usually is.

torch's way of taking a Function through transforms costs more than a kernel on a million elements.
Each active transform is a *level* in torch's terms. With one level and nothing outside it to
record, two Functions of that level are enough.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from xploss._backends.fused import Call
from xploss._backends.torch import autograd, execution
from xploss._backends.torch.memory import holds_data, is_intercepted
from xploss._internals.torch import SingleLevelFunction, functorch
from xploss._plan import UPSTREAM, VALUE, Operands, Spec
from xploss.typing import Array


def value(spec: Spec, operands: Operands) -> Tensor | None:
    """The value, or None if the call needs the general way."""
    level, wanted = _lone_level(), autograd.tracked(operands)
    if not (level and wanted and (within := _within(operands, level))):
        return None
    first, *early = request = execution.forward_request(spec, operands, wanted)
    if first != VALUE or not early:
        return None
    call, arguments = execution.prepare(spec, request, within)
    if not (isinstance(call, Call) and (results := call.run(arguments, checked=False))):
        return None
    return _apply(_Value, (spec, operands, wanted, tuple(early), level), results, operands, wanted)


def _lone_level() -> int | None:
    top = functorch.peek_interpreter_stack()
    alone = functorch.get_dynamic_layer_stack_depth() == 1 and not is_intercepted()
    return top.level() if alone and top.key() == functorch.TransformType.Grad else None


def _within(operands: Operands, level: int) -> Operands | None:
    """The operands without this level's wrappers, or None if outer autograd wants a gradient."""
    within = []
    for x in operands:
        if isinstance(x, Tensor) and (x := functorch.unwrap_for_grad(x, level)).requires_grad:
            return None
        within.append(x)
    return tuple(within)


def _apply(
    function: Any, call: Any, results: Sequence[Tensor], operands: Operands, wanted: Sequence[int]
) -> Array:
    before = functorch.get_single_level_autograd_function_allowed()
    functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply((call, results), *[operands[index] for index in wanted])
    finally:
        functorch.set_single_level_autograd_function_allowed(before)


class _Value(SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, given: Any, *tracked: Tensor) -> Tensor:
        (spec, operands, ctx.wanted, ctx.early, ctx.level), (value, *ctx.grads) = given
        ctx.save_for_backward(*autograd.save(ctx, spec, operands))
        return functorch.wrap_for_grad(value, ctx.level)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (spec, operands), wanted = autograd.restore(ctx, ctx.saved_tensors), ctx.wanted
        grads, ctx.grads = ctx.grads, None
        within = grads and _lone_level() == ctx.level and _within((upstream,), ctx.level)
        if not (within and holds_data(within[0]) and math.isfinite(scale := upstream.item())):
            return None, *autograd.pull_back(spec, operands, wanted, upstream)
        operands = spec.replacing(operands, {UPSTREAM: upstream})
        wanted = (*wanted, spec.operand_names.index(UPSTREAM))
        call = spec, operands, wanted, ctx.early, ctx.level, scale
        return None, *_apply(_Gradients, call, grads, operands, wanted)


class _Gradients(SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, given: Any, *tracked: Tensor) -> tuple[Tensor, ...]:
        (spec, operands, ctx.wanted, ctx.request, level, scale), grads = given
        ctx.save_for_backward(*autograd.save(ctx, spec, operands))
        grads = [functorch.wrap_for_grad(grad, level) for grad in grads]
        return tuple(grads if scale == 1 else [grad.mul_(scale) for grad in grads])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        spec, operands = autograd.restore(ctx, ctx.saved_tensors)
        names = [spec.operand_names[index] for index in ctx.wanted]
        return None, *execution.differentiate(spec, ctx.request, operands, names, *upstream)
