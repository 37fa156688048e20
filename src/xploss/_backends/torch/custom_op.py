"""The custom operator through which `torch.compile` and `torch.func` reach the kernels.

It has no derivative, so it is only ever called within an `autograd.Function`. As in any traced
code, a value outside its domain gives NaN.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xploss._backends.fused import NOT_PLAIN, SWITCHED_OFF, Call, Memory
from xploss._backends.torch import execution
from xploss._backends.torch.memory import PLAIN_TYPES, TensorMemory, name_of
from xploss._cache import cached
from xploss._internals import torch as internals
from xploss._internals.dynamo import torch_is_compiling
from xploss._internals.torch import size_hint
from xploss._kernels import switch
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.executable import Unfused, compile_call
from xploss._plan.planning import working_dtype
from xploss._plan.request import TOTAL_WEIGHT, VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss._plan.stage import SCALAR, ArrayInfo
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


class _Call(NamedTuple):
    """All that the operator is told beside tensors and numbers. It travels as a string."""

    key: str
    roles: str
    """For each operand: `-` if absent, `f` for a float, `t` for a tensor, and `m` for a tensor
    whose first axis is mapped over. After them may come `k`, for the ticket."""
    request: Request
    early: Request = ()
    """Gradients to compute with the value, and to keep on a *ticket*: one more, empty output.

    A later call that is given the ticket takes them from it, where a compiler would have copied or
    scaled them. It computes them anew if they are gone, so both calls stay pure."""

    def __str__(self) -> str:
        return " ".join([self.key, self.roles, ",".join(self.request), ",".join(self.early)])

    def operands(self, tensors: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        given = {"f": iter(numbers), "t": (rest := iter(tensors)), "m": rest}
        return [None if role == "-" else next(given[role]) for role in self.roles.rstrip("k")]


@cached(1000)
def _parse(text: str) -> _Call:
    key, roles, *requests = text.split(" ")
    return _Call(key, roles, *(tuple(filter(None, names.split(","))) for names in requests))


def run(
    spec: Spec,
    request: Request,
    operands: Operands,
    early: Request = (),
    ticket: Tensor | None = None,
) -> list[Tensor]:
    """The outputs, and then a ticket if any gradient is `early`."""
    return _run(*encode(spec, request, operands, early, ticket))


def encode(
    spec: Spec,
    request: Request,
    operands: Operands,
    early: Request = (),
    ticket: Tensor | None = None,
) -> tuple[str, list[Tensor], list[float]]:
    """A call as the arguments of an operator."""
    roles = "".join(["-" if x is None else "f" if type(x) is float else "t" for x in operands])
    tensors = [x for x in (*operands, ticket) if isinstance(x, Tensor)]
    call = _Call(spec.key, roles + "k" * (ticket is not None), request, early)
    return str(call), tensors, [x for x in operands if type(x) is float]


def decode(
    text: str, tensors: list[Tensor], numbers: list[float]
) -> tuple[Spec, Request, Operands]:
    """The first three arguments of `encode`."""
    call = _parse(text)
    return Spec.find(call.key), call.request, tuple(call.operands(tensors, numbers))


def is_compiling() -> bool:
    """Whether `torch.compile` traces the call, with no transform within."""
    transformed = internals.transforms_active() or internals.in_forward_mode()
    return torch_is_compiling() and not transformed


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
    if isinstance(found, Unfused) and any(size_hint(n) is None for x in tensors for n in x.shape):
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
    return ArrayInfo.contiguous(shape, name_of(x.dtype), x.dtype.itemsize)


@cached(500)
def _owners(spec: Spec, request: Request) -> list[int | None]:
    """For each derivative, the index of the operand whose shape it has."""
    indices: dict[str, int | None] = {VALUE: None, TOTAL_WEIGHT: None}
    indices |= {gradient_of(name): index for index, name in enumerate(spec.operand_names)}
    return [indices.get(output, 0) for output in request]


@partial(torch.library.register_fake, "xploss::run", lib=_library)
def _declare(text: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    """Without a plan, whose checks would need sizes that may be unknown until the call runs."""
    call = _parse(text)
    spec, operands = Spec.find(call.key), call.operands(tensors, numbers)
    pred, first = operands[0], int("m" in call.roles)
    dtype = getattr(torch, working_dtype(name_of(pred.dtype), name_of(torch.get_default_dtype())))

    def declare(output: str, owner: int | None) -> Tensor:
        if owner is not None:
            model = operands[owner]
            return torch.empty_like(model, dtype=None if model.is_floating_point() else dtype)
        shape, rows = pred.shape[first:], spec.template._row_axes(pred.ndim - first) or ()
        per_unit = output == VALUE and spec.options["reduction"] == "none"
        units = [size for axis, size in enumerate(shape) if per_unit and axis not in rows]
        return pred.new_empty([*pred.shape[:first], *units], dtype=dtype)

    return [
        *map(declare, call.request, _owners(spec, call.request)),
        *[pred.new_empty(1)] * bool(call.early),
    ]


@partial(torch.library.register_vmap, "xploss::run", lib=_library)
def _map(
    info: Any, axes: tuple[Any, ...], text: str, tensors: list[Tensor], numbers: list[float]
) -> tuple[list[Tensor], list[int | None]]:
    """Maps every tensor over a first axis, into which the axis of an inner `vmap` is merged."""
    call, count = _parse(text), len(tensors) - ("k" in _parse(text).roles)
    moved = [
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors[:count], axes[1], strict=False)
    ]
    nested, sizes = "m" in call.roles, moved[0].shape[:2]
    moved = [x.flatten(0, 1) for x in moved] if nested else moved
    mapped = call._replace(roles=call.roles.replace("t", "m"))
    results = _run(str(mapped), moved + tensors[count:], numbers)
    outputs = [x.unflatten(0, sizes) if nested else x for x in results[: len(call.request)]]
    return outputs + results[len(outputs) :], [0] * len(outputs) + [None] * bool(call.early)


@partial(_library.impl, "run", dispatch_key="CompositeExplicitAutograd")
def _execute(text: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    call = _parse(text)
    if "k" in call.roles and (grads := _redeem(tensors[-1], call, upstream=tensors[-2])):
        return grads
    spec, operands = Spec.find(call.key), call.operands(tensors, numbers)
    request = call.request + call.early
    results = (_map_examples if "m" in call.roles else _compute)(spec, request, operands)
    outputs = as_declared(spec, request, operands, results)
    if not call.early:
        return outputs
    ticket = internals.empty_on_cpu((1,), (1,), operands[0].dtype)
    vars(ticket.untyped_storage())["early"] = call.early, outputs[1:], outputs[0].shape
    return [outputs[0], ticket]


def _redeem(ticket: Tensor, call: _Call, upstream: Tensor) -> list[Tensor] | None:
    request, grads, shape = vars(ticket.untyped_storage()).pop("early", ((), None, None))
    if (request, shape) != (call.request, upstream.shape):
        return None
    scales = set(upstream.flatten().tolist()) if shape else {upstream.item()}
    if len(scales) != 1 or not math.isfinite(scale := scales.pop()):  # a masked 0 must stay 0
        return None
    return grads if scale == 1 else [grad.mul_(scale) for grad in grads]


def _compute(spec: Spec, request: Request, operands: list[Array]) -> tuple[Tensor, ...]:
    # A compiled function passes each setting as a tensor, so as to serve every value of it.
    for index, (name, declared) in enumerate(spec.parameters.items(), len(spec.input_names)):
        x = operands[index]
        if isinstance(x, Tensor) and x.is_cpu and not x.ndim and gradient_of(name) not in request:
            number = float(x.item())
            if math.isfinite(number) and not declared.domain.outside(number):
                operands[index] = None if number == declared.neutral else number
    call, arguments = execution.prepare(spec, request, tuple(operands))
    if isinstance(call, Call) and (results := call.run(arguments, checked=False)):
        return results
    return execution.run_plain(spec, request, tuple(operands), differentiable=False, raises=False)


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

    return torch.vmap(example, tuple(0 if isinstance(x, Tensor) else None for x in operands))(
        *operands
    )


def as_declared(
    spec: Spec, request: Request, operands: Sequence[Array], results: Sequence[Tensor]
) -> list[Tensor]:
    """The results, with the strides that `_declare` promised."""
    pairs = zip(results, _owners(spec, request), strict=True)
    return [_laid_out(x, None if owner is None else operands[owner]) for x, owner in pairs]


def _laid_out(x: Tensor, model: Tensor | None) -> Tensor:
    if not isinstance(model, Tensor) or model.is_contiguous():
        return x.contiguous()
    like = torch.empty_like(model, dtype=x.dtype)
    return x if like.stride() == x.stride() else like.copy_(x)
