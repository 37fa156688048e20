"""Makes the closed form what autograd, forward mode and `torch.func` use.

Higher derivatives differentiate the closed form's own formula, so they are right to any order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xploss._backends.fused import Call, backward, describe
from xploss._backends.torch import custom_op, execution
from xploss._backends.torch.execution import compute, differentiate, forward_request, run_plain
from xploss._backends.torch.memory import is_jit_tracing, is_traced
from xploss._internals import torch as internals
from xploss._kernels.executable import Unfused
from xploss._kernels.halves import FORWARD
from xploss._plan import HVP, TOTAL_WEIGHT, UPSTREAM, VALUE, VECTOR, Operands, Request, Spec
from xploss._plan.request import gradient_of
from xploss.typing import Array

_VALUE_ONLY = (VALUE,)


@dataclass(frozen=True)
class _Job:
    """What a Function is told beside its tensors.

    Attributes:
        opaque: Whether the outputs come from a kernel or a loop that tracers cannot see into.
        forward: The `forward_request` whose results the forward pass keeps for the backward pass.
    """

    spec: Spec
    request: Request
    traced: bool
    opaque: bool
    forward: Request = _VALUE_ONLY

    def run(self, *arguments: Array) -> tuple[Tensor, ...]:
        """The outputs. A value is followed by any tensors to keep for the backward pass.

        `arguments` are the operands. In a call for gradients, the kept tensors follow them.
        """
        results: Sequence[Tensor]
        count = len(self.spec.operand_names)
        operands, kept = arguments[:count], arguments[count:]
        if not self.traced:
            results = compute(self.spec, self.request, operands)
        elif self.opaque:
            results = custom_op.run(self.spec, self.request, operands, self.forward, kept)
        else:
            results = run_plain(self.spec, self.request, operands, differentiable=True)
        return tuple(map(_own, results))


def run(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs, differentiable if any operand is."""
    wanted = tracked(operands)
    if is_traced() or (wanted and request != _VALUE_ONLY):
        return _run_traced(spec, request, operands)
    if not wanted:
        return compute(spec, request, operands)
    return (_apply_step((spec, operands, wanted), *map(operands.__getitem__, wanted)),)


def explain(spec: Spec, request: Request, operands: Operands) -> str:
    """How the value and the gradients of a training step would be computed."""
    wanted, found = tracked(operands), None if _is_recording() else _choose(spec, request, operands)
    if found is None or isinstance(found, Unfused):
        execution.library_for(operands).plan(spec, request, operands)  # checks the call
    if found is None:
        reason = "xploss does not know this torch" if internals.BLIND else "it is being exported"
        return f"plain torch code, because {reason}. Autograd differentiates that code"
    text = describe(found, "torch")
    if others := [x for i in wanted if (x := spec.operand_names[i]) not in spec.closed_forms]:
        return f"{text}. Backward differentiates the formula as plain code for {', '.join(others)}"
    if not wanted or isinstance(found, Unfused):
        return text
    return text + backward(forward_request(spec, operands, wanted)[0] != FORWARD)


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


def _run_traced(
    spec: Spec, request: Request, operands: Operands, forward: Request = _VALUE_ONLY, *kept: Tensor
) -> tuple[Array, ...]:
    """The outputs, in the way that any transform can follow."""
    if request == (TOTAL_WEIGHT,):  # it depends on no prediction, so backward can skip those
        given = spec.named(operands)
        predicted = [x.name for i, x in enumerate(spec.inputs) if x.predicted or not i]
        tensors = [name for name in predicted if isinstance(given.get(name), Tensor)]
        operands = spec.replacing(operands, {name: given[name].detach() for name in tensors})
    if _is_recording():
        return run_plain(spec, request, operands, differentiable=True)
    traced, wanted, results = is_traced(), tracked(operands), list[Tensor]()
    opaque = not isinstance(_choose(spec, request, operands), Unfused)
    job = _Job(spec, request, traced, opaque, forward)
    if VALUE in request:
        # Under `vmap`, only the tensor inside the wrapper says whether it needs a gradient.
        within = wanted or tracked(tuple(map(custom_op.unwrapped, operands)))
        forward = custom_op.can_keep(spec, operands, within) if traced and opaque else _VALUE_ONLY
        results += apply(_Value, replace(job, request=_VALUE_ONLY, forward=forward), *operands)[:1]
    derivatives = tuple(output for output in request if output != VALUE)
    if derivatives and opaque:
        results += apply(_Derivatives, replace(job, request=derivatives), *operands, *kept)
    elif derivatives:
        for x in run_plain(spec, derivatives, operands, differentiable=True):
            results.append(_tied(x, [operands[index] for index in wanted]))
    return tuple(results)


def apply(function: Any, *arguments: Any) -> Any:
    """As `function.apply`, but outside `torch.func` it skips the 50 µs of reading a signature."""
    if internals.transforms_active():
        return function.apply(*arguments)
    unwrapped = [internals.unwrap_if_dead(x) if isinstance(x, Tensor) else x for x in arguments]
    return internals.bare_apply(function)(*unwrapped)


def _choose(spec: Spec, request: Request, operands: Operands) -> Call | str | Unfused:
    """What would run, or why the formulas would."""
    if is_traced():
        return custom_op.choose(spec, request, operands)
    return execution.prepare(spec, request, operands)[0] if spec.has_plan else "a loop"


def _tied(x: Tensor, tensors: list[Tensor]) -> Tensor:
    """`x` unchanged, but made to depend on these tensors in autograd's graph.

    Autograd would raise if asked for the gradient of a tensor that `x` does not depend on.
    """
    if not tensors:
        return x
    ties = torch.stack([y[(slice(1),) * y.ndim].sum().to(x) for y in tensors]).sum()
    return torch.where(x.new_ones((), dtype=torch.bool), x, ties)


def _own(value: Tensor) -> Tensor:
    """A result that can be changed in place, which a view made within a Function cannot."""
    return value.clone() if internals.may_be_view(value) else value


def save(ctx: Any, spec: Spec, operands: Operands) -> list[Tensor]:
    """Keeps the operands that are not tensors on the context, and returns the tensors."""
    tensors, others = [], list(operands)
    for index, x in enumerate(operands):
        if x is not None and type(x) is not float:
            # A target that was made in inference mode cannot be saved as it is.
            tensors.append(x.clone() if x.is_inference() else x)
            others[index] = Tensor
    ctx.saved = spec, others
    return tensors


def restore(ctx: Any, tensors: Iterable[Tensor]) -> tuple[Spec, Operands]:
    """The inverse of `save`."""
    (spec, others), remaining = ctx.saved, iter(tensors)
    # What a finished `torch.func.vjp` saved is still in the wrappers of its level.
    unwrap = internals.unwrap_if_dead
    return spec, tuple([unwrap(next(remaining)) if x is Tensor else x for x in others])


def pull_back(
    spec: Spec, operands: Operands, wanted: Iterable[int], upstream: Tensor, *kept: Any
) -> list[Tensor]:
    """The value's gradients for the operands at these indices. `kept` goes to `_run_traced`."""
    names, grads = [spec.operand_names[index] for index in wanted], {}
    if closed := [name for name in names if name in spec.differentiable]:
        call = spec, tuple(map(gradient_of, closed)), spec.replacing(operands, {UPSTREAM: upstream})
        grads = dict(zip(closed, _run_traced(*call, *kept) if kept else run(*call), strict=True))
    if others := [name for name in names if name not in closed]:
        by_autograd = differentiate(spec, _VALUE_ONLY, operands, others, upstream)
        grads |= zip(others, by_autograd, strict=True)
    return [grads[name] for name in names]


class _Step(torch.autograd.Function):
    """The value under plain autograd. This kind of Function is the cheapest to call."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Spec, Operands, Any], *inputs: Tensor) -> Tensor:
        spec, operands, wanted = call
        request = forward_request(spec, operands, wanted)
        value, *kept = compute(spec, request, operands)
        ctx.call = request, wanted, len(kept)
        ctx.save_for_backward(*kept, *save(ctx, spec, operands))
        return _own(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, (request, wanted, count), grads = ctx.saved_tensors, ctx.call, None
        if count and not torch.is_grad_enabled() and not is_traced():
            if request[0] == FORWARD:
                spec, operands = restore(ctx, saved[count:])
                grads = execution.finish(spec, request, operands, saved[:count], upstream)
            else:
                scale = upstream[0] if upstream.ndim else upstream
                grads = execution.scaled(saved[:count], scale, not internals.keeps_graph())
        return None, *(grads or pull_back(*restore(ctx, saved[count:]), wanted, upstream))


_apply_step = internals.bare_apply(_Step)


class _Value(torch.autograd.Function):
    """The value under any transform, and the tensors that the operator keeps for backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *operands: Array) -> tuple[Tensor, ...]:
        return job.run(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        value, *kept = output
        tensors = [*save(ctx, inputs[0].spec, inputs[1:]), *kept]
        ctx.mark_non_differentiable(*kept)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.output, ctx.request = (value.shape, value.dtype, value.device), inputs[0].forward

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *for_kept: None) -> tuple[Any, ...]:
        needed, saved, grads = ctx.needs_input_grad[1:], ctx.saved_tensors, {}
        if upstream is not None:
            wanted = [index for index, need in enumerate(needed) if need]
            kept = (ctx.request, *saved[-len(for_kept) :]) if for_kept else ()
            found = pull_back(*restore(ctx, saved), wanted, upstream, *kept)
            grads = dict(zip(wanted, found, strict=True))
        return None, *map(grads.get, range(len(needed)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor]:
        """The value's tangent: the transpose of its gradients, which are linear in `upstream`."""
        moving = {index: x for index, x in enumerate(tangents) if x is not None}
        # torch turns forward mode off here, so an enclosing `jvp` would silently see a constant.
        with internals.set_forward_mode(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            spec, operands = restore(ctx, primals)
            shape, dtype, device = ctx.output
            ones = torch.ones(shape, dtype=dtype, device=device)
            transposed = torch.func.vjp(lambda x: pull_back(spec, operands, moving, x), ones)[1]
            return transposed(list(moving.values()))


class _Derivatives(torch.autograd.Function):
    """Outputs other than the value, from a kernel or a loop.

    The derivative of the first input's gradient is the Hessian's product. For any other derivative,
    autograd differentiates the formulas.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *arguments: Array) -> tuple[Tensor, ...]:
        return job.run(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        job, *arguments = inputs
        ctx.request = job.request
        ctx.save_for_backward(*save(ctx, job.spec, tuple(arguments[: len(job.spec.operand_names)])))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        needed, (spec, operands) = ctx.needs_input_grad[1:], restore(ctx, ctx.saved_tensors)
        wanted = {i: name for i, name in enumerate(spec.operand_names) if needed[i]}
        of_first = (ctx.request, [*wanted]) == (spec.first_gradient, [0])
        if of_first and spec.has_plan and spec.hooks.gives(HVP):
            grads: Sequence[Tensor] = run(
                spec, (HVP,), spec.replacing(operands, {VECTOR: upstream[0]})
            )
        else:
            grads = differentiate(spec, ctx.request, operands, [*wanted.values()], *upstream)
        return None, *map(dict(zip(wanted, grads, strict=True)).get, range(len(needed)))
