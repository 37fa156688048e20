"""Makes the closed form what autograd, forward mode and `torch.func` use.

Higher derivatives differentiate the closed form's own formula, so they are right to any order.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xploss._backends.torch.execution import compute, holds_data, is_traced, run_plain
from xploss._plan.request import VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss.typing import Array

_VALUE_ONLY = (VALUE,)
_FULL_PRECISION = (torch.float32, torch.float64)
_SMALL = 2**16


def run(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs, differentiable if any operand is."""
    if is_traced():
        apply = _TransformedValue.apply
    elif not (tracked := _count_tracked(operands)):
        return compute(spec, request, operands)
    elif tracked == 1 and request == _VALUE_ONLY and _is_small(spec, operands[0]):
        return (_apply_small((spec, operands), operands[0]),)
    else:
        apply = _EagerValue.apply
    if request == _VALUE_ONLY:
        return (apply(spec, *operands),)
    derivatives = tuple(output for output in request if output != VALUE)
    results = iter(run_plain(spec, derivatives, operands, differentiable=True))
    return tuple(apply(spec, *operands) if out == VALUE else next(results) for out in request)


def _count_tracked(operands: Any) -> int:
    count = 0
    if torch.is_grad_enabled():
        for x in operands:
            if x is not None and type(x) is not float and x.requires_grad:
                count += 1
    return count


def _is_small(spec: Spec, pred: Any) -> bool:
    return (
        pred.requires_grad
        and pred.is_cpu
        and pred.dtype in _FULL_PRECISION
        and pred.numel() <= _SMALL
        and spec.options["reduction"] != "none"
        and spec.input_names[0] in spec.closed_forms
    )


def _save(ctx: Any, spec: Spec, operands: Any) -> list[Tensor]:
    """Keeps what is not a tensor on the context, and returns the tensors."""
    tensors, others = [], list(operands)
    for index, x in enumerate(operands):
        if x is not None and type(x) is not float:
            # A target that was made in inference mode cannot be saved as it is.
            tensors.append(x.clone() if x.is_inference() else x)
            others[index] = Tensor
    ctx.spec, ctx.others = spec, others
    return tensors


def _restore(ctx: Any, tensors: Iterable[Tensor]) -> Operands:
    remaining = iter(tensors)
    return tuple([next(remaining) if x is Tensor else x for x in ctx.others])


def _pull_back(spec: Spec, operands: Any, wanted: list[int], upstream: Tensor) -> list[Any]:
    """The gradient for each wanted operand, and None for the others."""
    names, grads = spec.operand_names, [None] * len(operands)
    closed = [index for index in wanted if names[index] in spec.closed_forms]
    if closed:
        request = tuple([gradient_of(names[index]) for index in closed])
        for index, grad in zip(closed, run(spec, request, (*operands[:-1], upstream)), strict=True):
            if torch.is_grad_enabled():
                # A piecewise constant gradient has a derivative too, where autograd would raise.
                grad = torch.where(grad.new_ones((), dtype=torch.bool), grad, operands[index])
            grads[index] = grad
    if len(closed) < len(wanted):
        others = [index for index in wanted if index not in closed]

        def formula(*changed: Tensor) -> Tensor:
            replaced = dict(zip(others, changed, strict=True))
            current = tuple(replaced.get(index, x) for index, x in enumerate(operands))
            return run_plain(spec, _VALUE_ONLY, current, differentiable=True)[0]

        vjp = torch.func.vjp(formula, *(operands[index] for index in others))[1]
        for index, grad in zip(others, vjp(upstream), strict=True):
            grads[index] = grad
    return grads


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
    return None, *_pull_back(ctx.spec, _restore(ctx, ctx.saved_tensors), wanted, upstream)


class _EagerValue(torch.autograd.Function):
    """The cheapest kind of Function to call. Transforms cannot use it."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, *operands: Any) -> Tensor:
        ctx.save_for_backward(*_save(ctx, spec, operands))
        return compute(spec, _VALUE_ONLY, operands)[0]

    backward = staticmethod(_backward)


class _SmallValue(torch.autograd.Function):
    """Takes the gradient along with the value, where a second call would cost more than a pass.

    Only the prediction may require a gradient, and it must not be in half precision, in which the
    gradient could underflow before a loss scale reaches it.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Spec, Operands], pred: Tensor) -> Tensor:
        spec, operands = call
        value, grad = compute(spec, (VALUE, *spec.first_gradient), operands)
        ctx.save_for_backward(grad, *_save(ctx, spec, operands))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        saved = ctx.saved_tensors
        plain = not torch.is_grad_enabled() and not is_traced() and holds_data(upstream)
        if plain and math.isfinite(upstream.item()):  # a masked 0 must stay 0
            return None, saved[0] * upstream
        return None, _pull_back(ctx.spec, _restore(ctx, saved[1:]), [0], upstream)[0]


# `Function.apply` wraps this in checks for `torch.func`, which `run` has made already.
_apply_small = super(torch.autograd.Function, _SmallValue).apply


class _TransformedValue(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(spec: Spec, *operands: Any) -> Tensor:
        return compute(spec, _VALUE_ONLY, operands)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors = _save(ctx, inputs[0], inputs[1:])
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.output = output.shape, output.dtype, output.device

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Any, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        return _backward(ctx, upstream)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        """The gradients are linear in the upstream value, and their transpose is the tangent."""
        moving = [index for index, tangent in enumerate(tangents) if tangent is not None]
        # torch turns forward mode off here, so an enclosing `jvp` would silently see a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            operands = _restore(ctx, primals)

            def pull_back(upstream: Tensor) -> list[Tensor]:
                grads = _pull_back(ctx.spec, operands, moving, upstream)
                return [grads[index] for index in moving]

            shape, dtype, device = ctx.output
            transposed = torch.func.vjp(pull_back, torch.ones(shape, dtype=dtype, device=device))[1]
            return transposed([tangents[index] for index in moving])[0]
