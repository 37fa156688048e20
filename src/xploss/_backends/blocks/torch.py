"""The loop in torch: in place on plain tensors, and as one operator under `torch.compile`."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from xploss._backends.blocks.eager import InPlace
from xploss._backends.blocks.loop import Arrays, InBlocks, Job, Library, Names, sweep
from xploss._backends.torch import _as_plain, _dtensor_runner, autograd, custom_op, execution
from xploss._backends.torch.memory import holds_data, is_traced
from xploss._backends.torch.namespace import xp
from xploss._internals.torch import in_forward_mode, keeps_graph, library_of
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss.typing import Array


class _Torch(Library):
    """Operations that every transform can follow."""

    xp = xp

    def __init__(self, like: Tensor) -> None:
        self.device, self.on_gpu, self._kind = like.device, not like.is_cpu, like.device.type

    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        return autograd.run(spec, request, operands)

    def pull_back(
        self, function: Callable[..., Array], arrays: Sequence[Array], upstream: Array
    ) -> Sequence[Array]:
        value, pull_back, *_ = torch.func.vjp(function, *arrays)
        return pull_back(upstream.to(value.dtype))

    def outputs(self, job: Job, arrays: Arrays) -> list[Array]:
        if in_forward_mode() or autograd._is_recording():
            with self.without_autocast():
                return super().outputs(job, arrays)
        task, tensors = _Task.of(job, arrays)
        # Under `vmap`, only the tensor within says whether it needs a gradient.
        needs = [x.requires_grad or custom_op.unwrapped(x).requires_grad for x in tensors]
        # In float16, a gradient could underflow before a loss scale reached it.
        narrow = any(arrays[product.left].dtype == torch.float16 for product in job.products)
        if job.is_one_number and torch.is_grad_enabled() and not narrow:
            task = replace(task, wanted=task.select(needs))
        return list(autograd.apply(_Outputs, task, *tensors))[: task.output_count]

    def outputs_and_gradients(
        self, job: Job, arrays: Arrays, wanted: Names, upstream: Array
    ) -> tuple[list[Array], Arrays]:
        if in_forward_mode():
            with self.without_autocast():
                return super().outputs_and_gradients(job, arrays, wanted, upstream)
        task, tensors = _Task.of(job, arrays)
        task = replace(task, wanted=wanted, used=(0,))
        results = autograd.apply(_Gradients, task, *tensors, upstream)
        return [results[0]], dict(zip(wanted, results[1:], strict=True))

    def total_weight(self, spec: Spec, request: Request, operands: Operands) -> Array:
        # Autograd would tie a kernel's result to every operand, and run backward for them all.
        if is_traced() or autograd.tracked(operands):
            return execution.run_plain(spec, request, operands, differentiable=True)[0]
        return super().total_weight(spec, request, operands)

    def for_product(self, *arrays: Array) -> list[Array]:
        """As `torch.nn.functional.linear` would under autocast."""
        dtype = xp.result_type(*arrays)
        if self._autocasts() and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(self._kind)
        return [
            x.to(dtype if dtype.is_floating_point else torch.get_default_dtype()) for x in arrays
        ]

    def blank(self, like: Array, count: int) -> Array:
        return like.new_zeros((count, *like.shape[1:]))  # under `vmap`, for each example

    def without_autocast(self) -> Any:
        on = self._autocasts()
        return torch.autocast(self._kind, enabled=False) if on else contextlib.nullcontext()

    def _autocasts(self) -> bool:
        return torch.amp.is_autocast_available(self._kind) and torch.is_autocast_enabled(self._kind)


class _Formulas(_Torch):
    """For a loop that autograd is to differentiate."""

    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        return execution.run_plain(spec, request, operands, differentiable=True)


class _Direct(InPlace, _Torch):
    """For tensors that nothing watches."""

    def __init__(self, like: Tensor, raises: bool) -> None:
        super().__init__(like)
        self._raises = raises
        self._scores: dict[str, Tensor] = {}

    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        if self._raises:
            return super().evaluate(spec, request, operands)
        return custom_op._compute(spec, request, list(operands))

    def rows_to_visit(self, kept: Array) -> Array | None:
        """On a GPU the host waits for them, which a CUDA graph could not."""
        capturing = self._kind == "cuda" and torch.cuda.is_current_stream_capturing()
        return None if capturing else kept.nonzero()[:, 0]

    def product(self, name: str, left: Array, right: Array, bias: Array | None) -> Array:
        """Into the first block's memory, which is then touched only once."""
        if name not in self._scores:
            self._scores[name] = left.new_empty(len(left), len(right))
        out = self._scores[name][: len(left)]
        if bias is None:
            return torch.mm(left, right.T, out=out)
        return torch.addmm(bias, left, right.T, out=out)

    def add_product(self, total: Array, grad: Array, left: Array) -> Array:
        if total.dtype == grad.dtype:
            return total.addmm_(grad.T, left)
        return super().add_product(total, grad, left)


def run(loss: InBlocks, request: Request, operands: Operands) -> tuple[Array, ...]:
    if is_dynamo_compiling():
        import xploss._backends.blocks.dynamo as dynamo  # slow to import, so only here

        return dynamo.run(loss, request, operands)
    return run_tensors(loss._spec, request, execution.as_tensors(loss._spec, operands))


def run_tensors(spec: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    """As `run`, for tensors."""
    arrays = named(spec, _as_plain(operands))
    for name, x in arrays.items():
        if isinstance(x, Tensor) and x.is_nested:
            raise execution.nested_error(spec, name)
        if isinstance(x, Tensor) and _dtensor_runner(x):
            raise TypeError(
                f"{spec.name}: {name} is a DTensor, but must be an ordinary tensor. Pass "
                ".to_local() of what is sharded by rows, and .full_tensor() of a weight."
            )
    return tuple(spec.cls._compute(spec, _Torch(operands[0]), request, arrays))


@dataclass(frozen=True)
class _Task:
    """One run of the loop. Its results are the outputs, and then the gradients."""

    job: Job
    names: Names
    """Those of its tensors, which are followed by the gradients for the `used` outputs."""
    numbers: tuple[tuple[str, float], ...]
    wanted: Names = ()
    used: tuple[int, ...] = ()
    """The outputs that have an upstream gradient. With none, it is 1 for the only output."""
    with_outputs: bool = True

    @staticmethod
    def of(job: Job, arrays: Arrays) -> tuple["_Task", list[Tensor]]:
        tensors = {name: x for name, x in arrays.items() if isinstance(x, Tensor)}
        numbers = tuple((name, x) for name, x in arrays.items() if name not in tensors)
        return _Task(job, tuple(tensors), numbers), list(tensors.values())

    @property
    def output_count(self) -> int:
        return (self.job.terms[-1].output + 1 + self.job.argmax) * self.with_outputs

    def select(self, needs: Sequence[bool]) -> Names:
        pairs = zip(self.names, needs, strict=True)
        return tuple(name for name, need in pairs if need and name not in self.job.stationary)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In the way that whatever watches the tensors allows."""
        if not is_traced() and all(map(holds_data, tensors)):
            return self.run_in(_Direct(tensors[0], raises=True), tensors)
        if custom_op.is_compiling() and not self._needs_autograd():
            key = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
            _compiled[key] = self
            return _operator(key, tensors)
        return self.run_in(_Torch(tensors[0]), tensors)

    def run_in(self, library: _Torch, tensors: Sequence[Tensor]) -> list[Tensor]:
        arrays = dict(zip(self.names, tensors, strict=False)) | dict(self.numbers)
        given = dict(zip(self.used, tensors[len(self.names) :], strict=True))
        upstreams: list[Array] = [*map(given.get, range(len(self.job.terms)))] if given else [1.0]
        with library.without_autocast():
            outputs, grads = sweep(
                self.job, library, arrays, self.wanted, upstreams, self.with_outputs
            )
        return [*outputs, *grads.values()]

    def _needs_autograd(self) -> bool:
        """Whether a gradient has no closed form. An operator cannot take that one."""
        products = [product.name for product in self.job.products]
        return any(
            name in (*self.wanted, *products) and operand not in term.spec.closed_forms
            for term in self.job.terms
            for operand, name in zip(term.spec.operand_names, term.operands, strict=True)
        )


class _Outputs(torch.autograd.Function):
    """The outputs, and the gradients of one that is a number, which saves backward a product."""

    generate_vmap_rule = True

    @staticmethod
    def forward(task: _Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(task.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.task, *tensors = inputs
        early = output[ctx.task.output_count :]
        ctx.mark_non_differentiable(*output[ctx.task.job.terms[-1].output + 1 :])
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in tensors], *early)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        task, saved, count = ctx.task, ctx.saved_tensors, len(ctx.task.names)
        given = {i: x for i, x in enumerate(upstreams[: task.output_count]) if x is not None}
        wanted = task.select(ctx.needs_input_grad[1:]) if given else ()
        early = dict(zip(task.wanted, saved[count:], strict=True))
        known = [early[name] for name in wanted] if early.keys() >= {*wanted} else []
        if not wanted or (known and not torch.is_grad_enabled()):
            own = not is_traced() and not keeps_graph()
            results = [_scaled(x, given[0], own and holds_data(given[0])) for x in known]
        else:
            task = replace(task, wanted=wanted, used=tuple(given), with_outputs=False)
            results = autograd.apply(_Gradients, task, *saved[:count], *given.values(), *known)
        return None, *map(dict(zip(wanted, results, strict=True)).get, task.names)


def _scaled(grad: Tensor, upstream: Tensor, in_place: bool) -> Tensor:
    if not in_place:
        return grad * upstream
    return grad if upstream.is_cpu and upstream.item() == 1 else grad.mul_(upstream)


class _Gradients(torch.autograd.Function):
    """A task with upstream gradients. Its own derivatives are those of the recorded loop.

    After the task's tensors may come its gradients for an upstream gradient of 1.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(task: _Task, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(task.names) + len(task.used)
        return tuple([x * tensors[count - 1] for x in tensors[count:]] or task.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.task = inputs[0]
        ctx.save_for_backward(*inputs[1 : 1 + len(ctx.task.names) + len(ctx.task.used)])

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = dict(enumerate(ctx.saved_tensors)), ctx.needs_input_grad[1:]
        moving = [index for index in tensors if needs[index]]

        def loop(*changed: Tensor) -> list[Tensor]:
            current = tensors | dict(zip(moving, changed, strict=True))
            return ctx.task.run_in(_Formulas(tensors[0]), list(current.values()))

        grads = torch.func.vjp(loop, *map(tensors.get, moving))[1](list(upstreams))
        return None, *map(dict(zip(moving, grads, strict=True)).get, range(len(needs)))


_compiled: dict[str, _Task] = {}
"""The tasks that compiled code knows by their keys."""

_library = library_of(__name__)
_library.define("blocks(str key, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.cudagraph_unsafe])
_operator = torch.ops.xploss.blocks.default


@partial(_library.impl, "blocks", dispatch_key="CompositeExplicitAutograd")
def _execute(key: str, tensors: list[Tensor]) -> list[Tensor]:
    results = _compiled[key].run_in(_Direct(tensors[0], raises=False), tensors)
    return [x.contiguous() for x in results]


@partial(torch.library.register_fake, "xploss::blocks", lib=_library)
def _declare(key: str, tensors: list[Tensor]) -> list[Tensor]:
    task, library = _compiled[key], _Torch(tensors[0])
    job, arrays = task.job, dict(zip(task.names, tensors, strict=False))
    left, right = arrays[job.products[0].left], arrays[job.products[0].right]

    def empty(shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_empty(shape, dtype=library.working_dtype(like))

    def rank(term: Any) -> int:
        return term.per_row * (1 if term.spec.template._row_axes(2) else 2)

    ranks = {term.output: rank(term) for term in job.terms}
    outputs = [empty((left.shape[0], right.shape[0])[:n], left) for n in ranks.values()]
    outputs += [left.new_empty(left.shape[0], dtype=torch.int64)] * job.argmax
    return outputs * task.with_outputs + [empty(arrays[x].shape, arrays[x]) for x in task.wanted]
