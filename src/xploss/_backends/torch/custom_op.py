"""The custom operator through which `torch.compile` and `torch.func` reach the kernels.

It has no derivative, so it is only ever called within an `autograd.Function`. As in any traced
code, a value outside its domain gives NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xploss._backends.blocks import IN_BLOCKS
from xploss._backends.fused import NOT_PLAIN, SWITCHED_OFF, Call, Memory
from xploss._backends.library import dtype_name
from xploss._backends.torch import execution
from xploss._backends.torch.memory import PLAIN_TYPES, TensorMemory
from xploss._cache import cached
from xploss._internals import torch as internals
from xploss._internals.dynamo import torch_is_compiling
from xploss._internals.torch import size_hint
from xploss._kernels import switch
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.executable import Unfused, compile_call
from xploss._kernels.halves import FORWARD, saved_slots
from xploss._locking import cached_property
from xploss._plan import SCALAR, TOTAL_WEIGHT, VALUE, ArrayInfo, Operands, Request, Spec
from xploss._plan.planning import working_dtype
from xploss._plan.request import UPSTREAM, gradient_of, operand_of
from xploss.typing import Array

FEWEST_COMPILED = 2**14
"""With fewer elements, Inductor's code for most formulas is quicker than a call into Python."""
FEWEST_IN_EXAMPLE = 16
"""With fewer elements in each example of a `vmap`, the formulas are quicker."""

_STAND_IN_SIZE = 2**14
_KNOWN_TYPES = (*PLAIN_TYPES, *internals.TRACED_TYPES)

_library = internals.library_of(__name__)
_library.define("run(str call, Tensor[] tensors, float[] numbers) -> Tensor[]")
_run = torch.ops.xploss.run.default


@dataclass(frozen=True)
class _Call:
    """All that the operator is told beside tensors and numbers. It travels as a string.

    A training step is two calls. The first gives the value, and tensors that it keeps for the
    second. The second gives the gradients from those, or else anew, so that both calls are pure.

    On the CPU the first call computes the gradients, and hides them on a *ticket*: an empty tensor
    that a compiler will neither copy nor scale. A CUDA graph must own all its memory, so there the
    kept tensors are real.

    Attributes:
        roles: For each operand: `-` if absent, `f` for a float, `t` for a tensor, and `m` for a
            tensor whose first axis is mapped over. Any further tensors are the kept ones.
        forward: The `forward_request` of the step.
        kept: For each real kept tensor, its dtype and an operand's axes that give its shape.
            `float32:0:0:2` has the axes 0 and 2 of operand 0.
    """

    key: str
    roles: str
    request: Request
    forward: Request
    kept: tuple[str, ...]

    def __str__(self) -> str:
        lists = map(",".join, (self.request, self.forward, self.kept))
        return " ".join([self.key, self.roles, *lists])

    def split(
        self, tensors: Sequence[Array], numbers: Sequence[float]
    ) -> tuple[Spec, list[Array], list[Tensor]]:
        """The spec, the operands, and the kept tensors."""
        given = {"f": iter(numbers), "t": (rest := iter(tensors)), "m": rest}
        operands = [None if role == "-" else next(given[role]) for role in self.roles]
        return Spec.find(self.key), operands, list(rest)

    @cached_property
    def wanted(self) -> tuple[str, ...]:
        """The operands whose gradients are requested."""
        return tuple(map(operand_of, self.request))

    @cached_property
    def forward_wanted(self) -> tuple[str, ...]:
        """The operands whose gradients the first call of the step computes or prepares for."""
        return tuple(map(operand_of, self.forward[self.forward.index(VALUE) + 1 :]))

    @cached_property
    def gives_ticket(self) -> bool:
        has_early_gradients = self.forward[0] == VALUE and len(self.forward) > 1
        return self.request == (VALUE,) and has_early_gradients and not self.kept

    def declared(self, operands: Sequence[Array]) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each real tensor that this call is to give for keeping."""
        described = (text.split(":") for text in self.kept if self.request == (VALUE,))
        return [
            (tuple(operands[int(index)].shape[int(axis)] for axis in axes), dtype)
            for dtype, index, *axes in described
        ]


@cached(1000)
def _parse(text: str) -> _Call:
    key, roles, *lists = text.split(" ")
    return _Call(key, roles, *(tuple(filter(None, names.split(","))) for names in lists))


def run(
    spec: Spec, request: Request, operands: Operands, forward: Request, kept: Sequence[Tensor]
) -> list[Tensor]:
    """The outputs. After the value come the tensors to keep for the gradients."""
    roles = "".join(["-" if x is None else "f" if type(x) is float else "t" for x in operands])
    tensors = [x for x in (*operands, *kept) if isinstance(x, Tensor)]
    is_real = not operands[0].is_cpu and torch_is_compiling()
    described = _describe_kept(spec, forward, operands) if is_real else ()
    call = _Call(spec.key, roles, request, forward, described)
    return _run(str(call), tensors, [x for x in operands if type(x) is float])


def can_keep(spec: Spec, operands: Operands, wanted: tuple[int, ...]) -> Request:
    """The `forward_request`, if the operator can keep its results. Otherwise the value alone."""
    forward = execution.forward_request(spec, operands, wanted)
    if operands[0].is_cpu or not torch_is_compiling():
        possible = forward[0] == VALUE  # on a ticket
    else:
        possible = not (internals.transforms_active() or internals.in_forward_mode())
    closed = spec.closed_forms.issuperset(spec.operand_names[index] for index in wanted)
    return forward if possible and closed else (VALUE,)


def _describe_kept(spec: Spec, forward: Request, operands: Operands) -> tuple[str, ...]:
    default_float = dtype_name(torch.get_default_dtype())
    given = {name: like(x) for name, x in spec.named(operands).items() if name != UPSTREAM}
    if forward[0] == FORWARD:
        slots = saved_slots(spec, forward[1:], given, default_float)
        return tuple(":".join(map(str, [x.dtype, 0, *x.axes])) for x in slots)
    owners = [(spec.operand_names.index(x), given[x]) for x in map(operand_of, forward[1:])]
    return tuple(
        ":".join(map(str, [working_dtype(x.dtype, default_float), index, *range(len(x.shape))]))
        for index, x in owners
    )


def choose(spec: Spec, request: Request, operands: Operands) -> str | Unfused:
    """What the operator would run for traced tensors, or why to trace the formulas instead."""
    compiling = torch_is_compiling()
    transforms = internals.transforms()
    tensors = [unwrapped(x) for x in operands if isinstance(x, Tensor)]
    if internals.in_forward_mode() or not transforms <= {"Grad", "Vmap"}:
        return Unfused("forward mode and functionalize use no kernels")
    if internals.dispatch_modes() and not compiling:
        return Unfused("a torch tracer is active")
    if not all(type(x) in _KNOWN_TYPES and x.layout == torch.strided for x in tensors):
        return NOT_PLAIN
    arrays = tuple([None if x is None else like(x) for x in operands])
    elements = tensors[0].numel() if compiling else None
    found = choose_for(spec, request, arrays, tensors[0], elements, "Vmap" in transforms)
    if (
        spec.has_plan
        and isinstance(found, Unfused)
        and any(size_hint(n) is None for x in tensors for n in x.shape)
    ):
        # Only the operator can wait until the sizes are known, to check them.
        return f"plain torch code within an operator, because {found.reason}"
    return found


def choose_for(
    spec: Spec,
    request: Request,
    arrays: tuple[ArrayInfo | None, ...],
    pred: Tensor,
    compiled_elements: int | torch.SymInt | None,
    mapped: bool,
) -> str | Unfused:
    """As `choose`, for arrays like these on the device of `pred`."""
    if not spec.has_plan:
        names = [operand_of(output) for output in request if output not in (VALUE, TOTAL_WEIGHT)]
        closed = spec.closed_forms.issuperset(names)
        return IN_BLOCKS if closed else Unfused("autograd does not work within an operator")
    if not switch.enabled:
        return SWITCHED_OFF
    if isinstance(memory := execution.memory_for(pred), Unfused):
        return memory
    small = isinstance(compiled_elements, int) and compiled_elements < FEWEST_COMPILED
    if small and spec.hooks.is_arithmetic(VALUE):  # Inductor cannot fuse a sort or a scan
        return Unfused("torch.compile fuses so small a call better")
    if mapped and arrays[0] and (pred.is_cuda or math.prod(arrays[0].shape) < FEWEST_IN_EXAMPLE):
        return Unfused(f"vmap has kernels for CPU examples of {FEWEST_IN_EXAMPLE} elements or more")
    return _describe_call(memory, spec, request, arrays)


@cached(2000)
def _describe_call(
    memory: Memory, spec: Spec, request: Request, arrays: tuple[ArrayInfo | None, ...]
) -> str | Unfused:
    found = compile_call(memory.device, spec, request, arrays, memory.default_float)
    return found if isinstance(found, Unfused) else f"an operator with {found.summary}"


def unwrapped(x: Array) -> Array:
    """A tensor without the wrappers of `torch.func`, only to be looked at."""
    return torch.func.debug_unwrap(x) if isinstance(x, Tensor) else x


def like(x: Array) -> ArrayInfo:
    """A contiguous array like a traced one."""
    if type(x) is float:
        return ArrayInfo((), SCALAR)
    shape = tuple([_STAND_IN_SIZE if size is None else size for size in map(size_hint, x.shape)])
    return ArrayInfo.contiguous(shape, dtype_name(x.dtype), x.dtype.itemsize)


@cached(500)
def _owners(spec: Spec, request: Request) -> list[int | None]:
    """For each derivative, the index of the operand whose shape it has."""
    indices: dict[str, int | None] = {VALUE: None, TOTAL_WEIGHT: None}
    indices |= {gradient_of(name): index for index, name in enumerate(spec.operand_names)}
    return [indices.get(output, 0) for output in request]


@partial(torch.library.register_fake, "xploss::run", lib=_library)
def _declare(text: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    """Empty tensors with the shapes and dtypes of the operator's results.

    It makes no plan, whose checks would need sizes that may be unknown until the call runs.
    """
    spec, operands, _ = (call := _parse(text)).split(tensors, numbers)
    pred, first = operands[0], int("m" in call.roles)
    shapes = [x.shape[first:] if isinstance(x, Tensor) else () for x in operands]
    is_product = len(spec.inputs) > 1 and "features" in spec.inputs[1].axes
    stored = torch.promote_types(pred.dtype, operands[1].dtype) if is_product else pred.dtype
    dtype = getattr(torch, working_dtype(dtype_name(stored), dtype_name(torch.get_default_dtype())))

    def declare(output: str, owner: int | None) -> Tensor:
        if owner is not None:
            model = operands[owner]
            return torch.empty_like(model, dtype=None if model.is_floating_point() else dtype)
        shape = spec.value_shape(shapes) if output == VALUE else ()
        return pred.new_empty([*pred.shape[:first], *shape], dtype=dtype)

    outputs = map(declare, call.request, _owners(spec, call.request))
    return [*outputs, *[pred.new_empty(1)] * call.gives_ticket, *_placeholders(call, operands)]


def _placeholders(call: _Call, operands: Sequence[Array]) -> list[Tensor]:
    full = operands[0].new_full
    return [full(shape, math.nan, dtype=getattr(torch, x)) for shape, x in call.declared(operands)]


@partial(torch.library.register_vmap, "xploss::run", lib=_library)
def _map(
    info: Any, axes: tuple[Any, ...], text: str, tensors: list[Tensor], numbers: list[float]
) -> tuple[list[Tensor], list[int | None]]:
    """Maps every operand over a first axis, into which the axis of an inner `vmap` is merged."""
    ticket = (call := _parse(text)).split(tensors, numbers)[2]
    moved = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors[: len(tensors) - len(ticket)], axes[1], strict=False)
    ]
    nested, sizes = "m" in call.roles, moved[0].shape[:2]
    moved = [x.flatten(0, 1) for x in moved] if nested else moved
    mapped = replace(call, roles=call.roles.replace("t", "m"))
    results = _run(str(mapped), moved + ticket, numbers)
    outputs = [x.unflatten(0, sizes) if nested else x for x in results[: len(call.request)]]
    return outputs + results[len(outputs) :], [0] * len(outputs) + [None] * call.gives_ticket


@partial(_library.impl, "run", dispatch_key="CompositeExplicitAutograd")
def _execute(text: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    spec, operands, kept = (call := _parse(text)).split(tensors, numbers)
    if kept and (grads := _from_kept(spec, call, tuple(operands), kept)):
        return _as_declared(spec, call.request, operands, grads)
    starts_step = call.request == (VALUE,) and (call.gives_ticket or call.kept)
    request = call.forward if starts_step else call.request
    if "m" in call.roles:
        results = _map_examples(spec, request, operands)
    else:
        _read_settings(spec, operands, call.forward_wanted if starts_step else call.wanted)
        results = execution.compute(spec, request, tuple(operands), raises=False)
    outputs, kept = results[: len(call.request)], list(results[len(call.request) :])
    if call.gives_ticket:
        ticket = internals.empty_on_cpu((1,), (1,), operands[0].dtype)
        vars(ticket.untyped_storage())["kept"] = kept, outputs[0].shape
        kept = [ticket]
    elif call.kept and [(x.shape, dtype_name(x.dtype)) for x in kept] != call.declared(operands):
        # At these sizes the forward half keeps other tensors than were declared when it was traced.
        # Placeholders stand in for them, and the second call computes anew.
        kept = _placeholders(call, operands)
    return _as_declared(spec, call.request, operands, outputs) + [x.contiguous() for x in kept]


def _from_kept(
    spec: Spec, call: _Call, operands: Operands, kept: list[Tensor]
) -> Sequence[Tensor] | None:
    """The gradients from what the first call of the step kept, or None if that is of no use."""
    forward, upstream = call.forward, operands[spec.operand_names.index(UPSTREAM)]
    if call.wanted != call.forward_wanted:
        return None
    if forward[0] == FORWARD:
        operands = spec.replacing(operands, {UPSTREAM: None})
        half = execution.prepare(spec, forward, operands)[0]
        found = [(x.shape, dtype_name(x.dtype)) for x in kept]
        is_filled = isinstance(half, Call) and [x[:2] for x in half.executable.outputs[1:]] == found
        return execution.finish(spec, forward, operands, kept, upstream) if is_filled else None
    scale = upstream[..., 0] if upstream.ndim > ("m" in call.roles) else upstream
    if call.kept:
        return execution.scaled(kept, scale, owned=False)
    grads, shape = vars(kept[0].untyped_storage()).pop("kept", (None, None))
    return execution.scaled(grads, scale, owned=True) if shape == upstream.shape else None


def _read_settings(spec: Spec, operands: list[Array], wanted: Sequence[str]) -> None:
    """Turns each valid scalar parameter that needs no gradient back into a float, in `operands`.

    A neutral value becomes None. Compiled code passes each as a tensor, so that one graph serves
    every value.
    """
    for index, (name, declared) in enumerate(spec.parameters.items(), len(spec.input_names)):
        x = operands[index]
        if isinstance(x, Tensor) and x.is_cpu and not x.ndim and name not in wanted:
            number = float(x.item())
            if math.isfinite(number) and not declared.domain.outside(number):
                operands[index] = None if number == declared.neutral else number


def _map_examples(spec: Spec, request: Request, operands: list[Array]) -> tuple[Tensor, ...]:
    count, memory = len(operands[0]), execution.memory_for(operands[0])
    if count and isinstance(memory, TensorMemory):
        first = tuple([x[0] if isinstance(x, Tensor) else x for x in operands])
        call, arguments = memory.prepare(spec, request, first)
        if isinstance(call, Call) and isinstance(call.executable, CpuExecutable):
            given = [x for x in operands if x is not None]
            steps = [0 if type(x) is float else x.stride(0) * x.itemsize for x in given]
            repeated = Call(call.executable.repeated(count, steps), memory)
            return repeated.run(arguments, checked=False) or ()

    def example(*operands: Array) -> tuple[Tensor, ...]:
        return execution.run_plain(spec, request, operands, differentiable=False)

    axes = tuple(0 if isinstance(x, Tensor) else None for x in operands)
    return torch.vmap(example, axes)(*operands)


def _as_declared(
    spec: Spec, request: Request, operands: Sequence[Array], results: Sequence[Tensor]
) -> list[Tensor]:
    """The results, with the strides that `_declare` promised."""
    pairs = zip(results, _owners(spec, request), strict=True)
    return [_laid_out(x, None if owner is None else operands[owner]) for x, owner in pairs]


def _laid_out(x: Tensor, model: Tensor | None) -> Tensor:
    if not isinstance(model, Tensor):
        return x.contiguous()
    if x.dtype != model.dtype and model.is_floating_point():
        x = x.to(model.dtype)
    if model.is_contiguous():
        return x.contiguous()
    like = torch.empty_like(model, dtype=x.dtype)
    return x if like.stride() == x.stride() else like.copy_(x)
