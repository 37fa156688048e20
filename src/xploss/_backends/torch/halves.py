"""A forward pass that saves what its backward pass would otherwise find again.

Under `torch.compile` each half is an operator, and what is saved are real tensors, so that a CUDA
graph can replay both without Python.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from xploss._backends.fused import Call
from xploss._backends.torch import custom_op
from xploss._backends.torch.execution import compute, prepare
from xploss._backends.torch.memory import is_traced, name_of
from xploss._internals.torch import library_of
from xploss._kernels.halves import BACKWARD, FORWARD, saved_slots
from xploss._plan.request import VALUE, Operands, Request
from xploss._plan.spec import Spec, named

_library = library_of(__name__)
_library.define("forward(str call, Tensor[] tensors, float[] numbers, str saved) -> Tensor[]")
_library.define("backward(str call, Tensor[] tensors, float[] numbers, Tensor[] saved) -> Tensor[]")


def forward(spec: Spec, gradients: Request, operands: Operands) -> Sequence[Tensor]:
    """The value, and then whatever is saved for these gradients."""
    if is_traced():
        saved = _describe_saved(spec, gradients, operands)
        return torch.ops.xploss.forward(*custom_op.encode(spec, gradients, operands), saved)
    return _run(spec, (FORWARD, VALUE, *gradients), operands) or compute(spec, (VALUE,), operands)


def backward(
    spec: Spec, gradients: Request, operands: Operands, saved: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    """The gradients, which cannot be differentiated, or None if no kernel can read the operands."""
    if not is_traced():
        return _run(spec, (BACKWARD, VALUE, *gradients), (*operands, *saved))
    if not custom_op.is_compiling():
        return None
    return torch.ops.xploss.backward(*custom_op.encode(spec, gradients, operands), saved)


def _run(spec: Spec, request: Request, operands: Operands) -> Sequence[Tensor] | None:
    call, arguments = prepare(spec, request, operands)
    return call.run(arguments) if isinstance(call, Call) else None


def _describe_saved(spec: Spec, gradients: Request, operands: Operands) -> str:
    """For each saved tensor, its dtype and the prediction's axes that it has: `float32,0,2`."""
    given = {name: custom_op.like(x) for name, x in named(spec, operands).items()}
    default_float = name_of(torch.get_default_dtype())
    plan = spec.plan((VALUE, *gradients), given, default_float, flag_faults=False)
    return " ".join(",".join([x.dtype, *map(str, x.axes)]) for x in saved_slots(plan, given))


def _declared(pred: Tensor, saved: str) -> list[tuple[tuple[int, ...], str]]:
    described = (text.split(",") for text in saved.split())
    return [(tuple(pred.shape[int(axis)] for axis in axes), dtype) for dtype, *axes in described]


def _saving(
    spec: Spec, gradients: Request, operands: Operands, declared: list[tuple[tuple[int, ...], str]]
) -> tuple[Call, list[int | float]] | None:
    """The forward half, unless these sizes have it save other tensors than the traced sizes did."""
    call, arguments = prepare(spec, (FORWARD, VALUE, *gradients), (*operands[:-1], None))
    if isinstance(call, Call) and [x[:2] for x in call.executable.outputs[1:]] == declared:
        return call, arguments
    return None


@partial(torch.library.register_fake, "xploss::forward", lib=_library)
def _unsaved(text: str, tensors: list[Tensor], numbers: list[float], saved: str) -> list[Tensor]:
    """The value alone, and placeholders."""
    spec, _, operands = custom_op.decode(text, tensors, numbers)
    return custom_op.run(spec, (VALUE,), operands) + [
        tensors[0].new_full(shape, math.nan, dtype=getattr(torch, dtype))
        for shape, dtype in _declared(tensors[0], saved)
    ]


@partial(_library.impl, "forward", dispatch_key="CompositeExplicitAutograd")
def _forward(text: str, tensors: list[Tensor], numbers: list[float], saved: str) -> list[Tensor]:
    found = _saving(*custom_op.decode(text, tensors, numbers), _declared(tensors[0], saved))
    if found and (results := found[0].run(found[1], checked=False)):
        return [x.contiguous() for x in results]
    return _unsaved(text, tensors, numbers, saved)


@partial(torch.library.register_fake, "xploss::backward", lib=_library)
def _anew(
    text: str, tensors: list[Tensor], numbers: list[float], saved: list[Tensor]
) -> list[Tensor]:
    """The gradients, from the operands alone."""
    return custom_op.run(*custom_op.decode(text, tensors, numbers))


@partial(_library.impl, "backward", dispatch_key="CompositeExplicitAutograd")
def _backward(
    text: str, tensors: list[Tensor], numbers: list[float], saved: list[Tensor]
) -> list[Tensor]:
    spec, gradients, operands = custom_op.decode(text, tensors, numbers)
    filled = _saving(spec, gradients, operands, [(x.shape, name_of(x.dtype)) for x in saved])
    if filled and (grads := _run(spec, (BACKWARD, VALUE, *gradients), (*operands, *saved))):
        return custom_op.as_declared(spec, gradients, operands, grads)
    return _anew(text, tensors, numbers, saved)
