"""Makes the closed form what autograd, forward mode and `torch.func` use.

Higher derivatives differentiate the closed form's own formula, so they are right to any order.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xploss._backends.fused import Call, backward, describe
from xploss._backends.torch import custom_op, halves
from xploss._backends.torch.execution import (
    check,
    compute,
    prepare,
    run_plain,
)
from xploss._backends.torch.memory import holds_data, is_jit_tracing, is_traced
from xploss._cache import cached
from xploss._internals import torch as internals
from xploss._kernels.executable import Unfused
from xploss._plan.request import HVP, VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss.typing import Array

_VALUE_ONLY = (VALUE,)
_FULL_PRECISION = (torch.float32, torch.float64)


@dataclass(frozen=True)
class _Job:
    """What a Function is told beside the operands."""

    spec: Spec
    request: Request
    traced: bool
    fused: bool
    early: Request = ()
    """The gradients that are computed along with the value."""

    def run(self, operands: Operands, ticket: Tensor | None = None) -> tuple[Tensor, ...]:
        """The outputs, and a ticket if any gradient is early."""
        results: Sequence[Tensor]
        if not self.traced:
            results = compute(self.spec, self.request, operands)
        elif self.fused:
            results = custom_op.run(self.spec, self.request, operands, self.early, ticket)
        else:
            results = run_plain(self.spec, self.request, operands, differentiable=True)
        return tuple(map(_own, results))


def run(
    spec: Spec, request: Request, operands: Operands, ticket: Tensor | None = None
) -> tuple[Array, ...]:
    """The outputs, differentiable if any operand is."""
    wanted = tracked(operands)
    if is_traced():
        return _run_traced(spec, request, operands, wanted, ticket)
    if not wanted:
        return compute(spec, request, operands)
    if request != _VALUE_ONLY:
        return _run_traced(spec, request, operands, wanted, ticket)
    tensors = map(operands.__getitem__, wanted)
    if early := early_gradients(spec, operands, wanted):
        return (_apply_early((spec, operands, wanted, early), *tensors),)
    return (_apply_late((spec, operands, wanted), *tensors),)


def explain(spec: Spec, request: Request, operands: Operands) -> str:
    """How the value and the gradients of a training step would be computed."""
    wanted = tracked(operands)
    if _is_recording():
        check(spec, request, operands)
        reason = "xploss does not know this torch" if internals.BLIND else "it is being exported"
        return f"plain torch code, because {reason}. Autograd differentiates that code"
    found = _choose(spec, request, operands)
    if isinstance(found, Unfused):
        check(spec, request, operands)
    text = describe(found, "torch")
    if others := [x for i in wanted if (x := spec.operand_names[i]) not in spec.closed_forms]:
        return f"{text}. Backward differentiates the formula as plain code for {', '.join(others)}"
    if not wanted or isinstance(found, Unfused):
        return text
    return text + backward(bool(early_gradients(spec, operands, wanted)))


def tracked(operands: Operands) -> tuple[int, ...]:
    """The indices of the operands that need a gradient."""
    wanted: tuple[int, ...] = ()
    if torch.is_grad_enabled():
        for index, x in enumerate(operands):
            if x is not None and type(x) is not float and x.requires_grad:
                wanted += (index,)
    return wanted


def _is_recording() -> bool:
    """Whether the operations may become a program that keeps no custom backward."""
    return internals.BLIND or is_jit_tracing() or torch.compiler.is_exporting()


def early_gradients(spec: Spec, operands: Operands, wanted: tuple[int, ...]) -> Request:
    """The gradients to take with the value, which saves backward a pass over the inputs.

    Backward must then read the upstream gradient, which on a GPU would make the host wait. In half
    precision, a gradient could underflow before a loss scale reached it.
    """
    for index in wanted:
        if operands[index].dtype not in _FULL_PRECISION:
            return ()
    possible = operands[0].is_cpu and spec.options["reduction"] != "none"
    return _closed_gradients(spec, wanted) if possible else ()


@cached(500)
def _closed_gradients(spec: Spec, wanted: tuple[int, ...]) -> Request:
    """All of them if each has a closed form, or else none."""
    names = [spec.operand_names[index] for index in wanted]
    return tuple(map(gradient_of, names)) if spec.closed_forms.issuperset(names) else ()


def _run_traced(
    spec: Spec, request: Request, operands: Operands, wanted: tuple[int, ...], ticket: Tensor | None
) -> tuple[Array, ...]:
    if _is_recording():
        return run_plain(spec, request, operands, differentiable=True)
    traced, results = is_traced(), list[Tensor]()
    fused = not isinstance(_choose(spec, request, operands), Unfused)
    on_gpu = fused and operands[0].is_cuda and custom_op.is_compiling()
    if on_gpu and request == _VALUE_ONLY and _closed_gradients(spec, wanted):
        return (_apply_late((spec, operands, wanted), *[operands[i] for i in wanted]),)
    if VALUE in request:
        # Under `vmap`, only the tensor within says whether it needs a gradient.
        within = wanted or tracked(tuple(map(custom_op.unwrapped, operands)))
        early = early_gradients(spec, operands, within) if traced and fused else ()
        results += apply(_Value, _Job(spec, _VALUE_ONLY, traced, fused, early), *operands)[:1]
    derivatives = tuple(output for output in request if output != VALUE)
    if derivatives and fused:
        results += apply(_Derivatives, _Job(spec, derivatives, traced, fused), ticket, *operands)
    elif derivatives:
        for x in run_plain(spec, derivatives, operands, differentiable=True):
            results.append(_tied(x, [operands[index] for index in wanted]))
    return tuple(results)


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`, which outside `torch.func` would spend 50 µs on reading a signature."""
    if internals.transforms_active():
        return function.apply(*arguments)
    unwrapped = [internals.unwrap_if_dead(x) if isinstance(x, Tensor) else x for x in arguments]
    return internals.bare_apply(function)(*unwrapped)


def _choose(spec: Spec, request: Request, operands: Operands) -> Call | str | Unfused:
    """What would run, or why the formulas would."""
    if is_traced():
        return custom_op.choose(spec, request, operands)
    return prepare(spec, request, operands)[0]


def _tied(x: Tensor, tensors: list[Tensor]) -> Tensor:
    """`x`, as a function of these tensors: for a piecewise constant one, autograd would raise."""
    if not tensors:
        return x
    ties = torch.stack([y[(slice(1),) * y.ndim].sum().to(x) for y in tensors]).sum()
    return torch.where(x.new_ones((), dtype=torch.bool), x, ties)


def _own(value: Tensor) -> Tensor:
    """A result that can be changed in place, which a view made within a Function cannot."""
    return value.clone() if internals.may_be_view(value) else value


def save(ctx: Any, spec: Spec, operands: Operands) -> list[Tensor]:
    """Keeps what is not a tensor on the context, and returns the tensors."""
    tensors, others = [], list(operands)
    for index, x in enumerate(operands):
        if x is not None and type(x) is not float:
            # A target that was made in inference mode cannot be saved as it is.
            tensors.append(x.clone() if x.is_inference() else x)
            others[index] = Tensor
    ctx.saved = spec, others
    return tensors


def restore(ctx: Any, tensors: Iterable[Tensor]) -> tuple[Spec, Operands]:
    (spec, others), remaining = ctx.saved, iter(tensors)
    # What a finished `torch.func.vjp` saved is still in the wrappers of its level.
    unwrap = internals.unwrap_if_dead
    return spec, tuple([unwrap(next(remaining)) if x is Tensor else x for x in others])


def differentiate_formulas(
    spec: Spec, request: Request, operands: Operands, wanted: Sequence[int], upstream: Any
) -> dict[int, Tensor]:
    def formulas(*changed: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, changed, strict=True))
        current = tuple(replaced.get(index, x) for index, x in enumerate(operands))
        return run_plain(spec, request, current, differentiable=True)

    vjp = torch.func.vjp(formulas, *(operands[index] for index in wanted))[1]
    return dict(zip(wanted, vjp(tuple(upstream)), strict=True))


def pull_back(
    spec: Spec,
    operands: Operands,
    wanted: Sequence[int],
    upstream: Tensor,
    ticket: Tensor | None = None,
) -> dict[int, Tensor]:
    """The value's gradient for each wanted operand."""
    names, grads = spec.operand_names, {}
    if closed := [index for index in wanted if names[index] in spec.closed_forms]:
        request = tuple([gradient_of(names[index]) for index in closed])
        results = run(spec, request, (*operands[:-1], upstream), ticket)
        grads = dict(zip(closed, results, strict=True))
    if others := [index for index in wanted if index not in closed]:
        grads |= differentiate_formulas(spec, _VALUE_ONLY, operands, others, [upstream])
    return grads


class _EarlyValue(torch.autograd.Function):
    """Takes the gradients along with the value. It is the cheapest kind of Function to call."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Spec, Operands, Any, Request], *inputs: Tensor) -> Tensor:
        spec, operands, ctx.wanted, early = call
        value, *grads = compute(spec, _VALUE_ONLY + early, operands)
        ctx.save_for_backward(*grads, *save(ctx, spec, operands))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.wanted)
        plain = not torch.is_grad_enabled() and not is_traced() and holds_data(upstream)
        if plain and math.isfinite(scale := upstream.item()):  # a masked 0 must stay 0
            if internals.keeps_graph():
                return None, *[grad * scale for grad in saved[:count]]
            return None, *(saved[:count] if scale == 1 else [g.mul_(scale) for g in saved[:count]])
        grads = pull_back(*restore(ctx, saved[count:]), ctx.wanted, upstream)
        return None, *map(grads.get, ctx.wanted)


class _LateValue(torch.autograd.Function):
    """Leaves the gradients to the backward pass, and saves what shortens that."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Spec, Operands, Any], *inputs: Tensor) -> Tensor:
        spec, operands, ctx.wanted = call
        if late := _closed_gradients(spec, ctx.wanted):
            value, *kept = halves.forward(spec, late, operands)
        else:
            value, *kept = compute(spec, _VALUE_ONLY, operands)
        ctx.kept = len(kept)
        ctx.save_for_backward(*kept, *save(ctx, spec, operands))
        return _own(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        kept, (spec, operands) = saved[: ctx.kept], restore(ctx, saved[ctx.kept :])
        if kept and not torch.is_grad_enabled():
            late = _closed_gradients(spec, ctx.wanted)
            if grads := halves.backward(spec, late, (*operands[:-1], upstream), kept):
                return None, *grads
        return None, *map(pull_back(spec, operands, ctx.wanted, upstream).get, ctx.wanted)


_apply_early, _apply_late = map(internals.bare_apply, (_EarlyValue, _LateValue))


class _Value(torch.autograd.Function):
    """The value, and the operator's ticket if there is one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *operands: Array) -> tuple[Tensor, ...]:
        return job.run(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        value, *ticket = output
        tensors = [*save(ctx, inputs[0].spec, inputs[1:]), *ticket]
        ctx.mark_non_differentiable(*ticket)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.output = value.shape, value.dtype, value.device

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *for_ticket: None) -> tuple[Any, ...]:
        needed, saved, grads = ctx.needs_input_grad[1:], ctx.saved_tensors, {}
        if upstream is not None:
            wanted = [index for index, need in enumerate(needed) if need]
            ticket = saved[-1] if for_ticket else None
            grads = pull_back(*restore(ctx, saved), wanted, upstream, ticket)
        return None, *map(grads.get, range(len(needed)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor]:
        """The gradients are linear in the upstream value, and their transpose is the tangent."""
        moving = {index: x for index, x in enumerate(tangents) if x is not None}
        # torch turns forward mode off here, so an enclosing `jvp` would silently see a constant.
        with internals.set_forward_mode(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            spec, operands = restore(ctx, primals)

            def gradients(upstream: Tensor) -> list[Tensor]:
                grads = pull_back(spec, operands, list(moving), upstream)
                return [grads[index] for index in moving]

            shape, dtype, device = ctx.output
            transposed = torch.func.vjp(gradients, torch.ones(shape, dtype=dtype, device=device))[1]
            return transposed(list(moving.values()))


class _Derivatives(torch.autograd.Function):
    """Outputs other than the value, from a kernel.

    The first gradient's derivative is the Hessian's product. Any other is that of the formulas.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, ticket: Tensor | None, *operands: Array) -> tuple[Tensor, ...]:
        return job.run(operands, ticket)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.request = inputs[0].request
        ctx.save_for_backward(*save(ctx, inputs[0].spec, inputs[2:]))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        needed, (spec, operands) = ctx.needs_input_grad[2:], restore(ctx, ctx.saved_tensors)
        wanted = [index for index, need in enumerate(needed) if need]
        if (ctx.request, wanted) == (spec.first_gradient, [0]) and spec.hooks.gives(HVP):
            grads = {0: run(spec, (HVP,), (*operands[:-2], *upstream, operands[-1]))[0]}
        else:
            grads = differentiate_formulas(spec, ctx.request, operands, wanted, upstream)
        return None, None, *map(grads.get, range(len(needed)))
