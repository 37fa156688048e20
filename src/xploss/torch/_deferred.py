"""Logits that are not yet made, so that a loss of them can run as a `LinearHead`.

Each is a tensor without memory, which remembers the operation that gave it. An operation that a
head can stand for gives another such tensor. Any other makes the real logits, by running what was
remembered, so the result is right either way.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xploss._backends import torch as torch_backend
from xploss._backends.torch.execution import autocast_dtype
from xploss._backends.torch.memory import holds_data, is_jit_tracing
from xploss._head import LinearHead
from xploss._internals import torch as internals
from xploss._loss import Loss, Rowwise
from xploss._plan import MASK, TOTAL_WEIGHT, VALUE, WEIGHT, Operands, Request, Spec
from xploss.torch import _conventions
from xploss.torch._function import reduction_of, remembered

log = logging.getLogger("xploss")

_METADATA = {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "grad_fn", "is_leaf"}
_METADATA |= {"is_cpu", "is_cuda", "is_mps", "is_meta", "is_sparse", "is_nested", "_base"}
_METADATA |= {"size", "dim", "numel", "len", "element_size", "is_floating_point", "is_complex"}
_METADATA |= {"get_device", "is_quantized", "is_inference"}
_CASTS = {"to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten"}
_REARRANGEMENTS = {"getitem", "transpose", "permute", "movedim", "swapaxes", "mT", "T", "t"}
_REARRANGEMENTS |= {"squeeze", "unsqueeze", "narrow", "select"}
_ARITHMETIC = {"mul", "div", "truediv", "add"}
_RECORDED = {"tanh", *_ARITHMETIC, *_CASTS, *_RESHAPES, *_REARRANGEMENTS}
_MARK = 2**31 - 1
"""A length that no real axis has, by which the classes are followed through an operation."""


class _Layer(NamedTuple):
    """`hidden @ weight.T + bias` along `axis`. With a `cap`, that times the tanh of those."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    axis: int
    cap: float | None = None

    def times(self, factor: Any) -> "_Layer":
        bias = None if self.bias is None else self.bias * factor
        return self._replace(hidden=self.hidden * factor, bias=bias)

    def detached(self) -> "_Layer":
        bias = None if self.bias is None else self.bias.detach()
        return self._replace(hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)

    def as_factors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """What a head takes, whose loss is to have the `softcap` of `cap`."""
        hidden, weight, bias, axis, _ = self if self.cap is None else self.times(self.cap)
        return hidden.movedim(axis, -1), weight, bias


class _Origin:
    """What all the tensors that come from one call of the layer share."""

    def __init__(self, module: nn.Module, sources: list[Tensor]) -> None:
        self.module, self.sources, self.is_made, self.is_fused = module, sources, False, False
        self.tensors: list[weakref.ref[Logits]] = []
        self._in_inference = torch.is_inference_mode_enabled()
        self._versions, self._sums = self._versions_now(), self._sums_now()

    def _versions_now(self) -> list[Any]:
        return [(internals.version_of(x), x.dtype, x.device, x.shape) for x in self.sources]

    def _sums_now(self) -> Tensor:
        """Those of each row, since a change through `.data` or in inference has no version."""
        return torch.cat([x.detach().sum(-1).flatten() for x in self.sources])

    def check_unchanged(self, may_wait: bool = True) -> None:
        """Comparing numbers on a GPU makes the host wait, which a training step should not."""
        same = self._versions == self._versions_now()
        if same and (may_wait or self._sums.is_cpu):
            same = torch.allclose(self._sums_now(), self._sums, 0, 0, equal_nan=True)
        if not same:
            raise RuntimeError(
                "fuse_head: the logits were first read after the layer's weights or its input had "
                "changed, so they can no longer be made. Read them before the optimiser's step, as "
                "with logits.detach()."
            )

    def before_backward(self, hook: Any) -> Any:
        """Runs a hook as soon as the layer has its gradients, which pass by the logits."""
        first = next(x for x in (self.sources[1], *self.sources) if x.requires_grad)
        return first.register_hook(hook)

    def make_all(self, reason: str) -> None:
        """All at once, so that a later change in place reaches only the views of its tensor."""
        self.check_unchanged()
        log.info("fuse_head: the logits are made, because %s.", reason)
        # A checkpoint that the reader is in would expect these operations when it runs again.
        saving: Any = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        saving = contextlib.nullcontext() if internals.transforms_active() else saving
        with torch.inference_mode(self._in_inference), torch.enable_grad(), saving:
            for x in [reference() for reference in self.tensors]:
                if x is not None:
                    x._real, x._recipe = x._replayed(), None
        self.is_made = True


class Logits(Tensor):
    """The output of a fused layer. Within xploss, only this module knows that it is no tensor."""

    _layer: _Layer
    _origin: _Origin
    _recipe: tuple[Callable[..., Tensor], list[Tensor]] | None
    """A function that gives the real tensor, and its arguments."""
    _real: Tensor | None
    _detached: Tensor | None = None
    """The numbers without autograd's graph, once `__torch_dispatch__` has needed them."""
    _node: Any

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        x = args[0] if args and isinstance(args[0], Logits) else None
        found = _deferred_in((args, kwargs))
        with internals.without_subclasses():
            is_pending = x is not None and not x._origin.is_made
            # Another Function has made it its own output, and must get the gradient.
            if any(y.grad_fn is not y._node for y in found) or (is_pending and name in _METADATA):
                return func(*args, **kwargs)
            if x is not None and name == "register_hook" and args[1:] and _is_fsdp_hook(args[1]):
                return x._origin.before_backward(args[1])
            if x is not None and is_pending and len(found) == 1:
                result = x._without_making(name, func, args[1:], kwargs)
                if result is not None:
                    return result
        if x is not None and x._origin.is_fused and name in ("register_hook", "retain_grad"):
            raise RuntimeError(
                f"fuse_head: the loss was taken without these logits, so {name} would miss its "
                "gradient. Register a hook on the layer, which then makes its logits."
            )
        args, kwargs = _replaced((args, kwargs), lambda y: y._made(f"{name} reads them"))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """For code that passes by `__torch_function__`. Autograd has already recorded its call."""
        args, kwargs = _replaced((args, kwargs or {}), lambda x: x._numbers(f"{func} reads them"))
        return func(*args, **kwargs)

    __hash__ = object.__hash__

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_xploss(cls, spec: Spec, request: Request, operands: Operands) -> tuple[Tensor, ...]:
        """The outputs of one of our losses, some of whose operands are such logits."""
        pred = operands[0]
        if any(x.grad_fn is not x._node for x in _deferred_in(operands) if x._real is None):
            return torch_backend.run_tensors(spec, request, _replaced(operands, Tensor.clone))
        arrays = spec.named(operands)
        is_value = request in ((VALUE,), (TOTAL_WEIGHT,))
        if isinstance(pred, Logits) and not pred._origin.is_made and is_value:
            loss = spec.bind(map(arrays.get, spec.parameters))
            if (found := pred._as_head(loss, request, arrays)) is not None:
                return (found,)
        real = _replaced(operands, lambda x: x._made(f"{spec.name} cannot run as their head"))
        return torch_backend.run_tensors(spec, request, real)

    def _made(self, reason: str) -> Tensor:
        if self._real is None:
            self._origin.make_all(reason)
        return self._replayed()

    def _numbers(self, reason: str) -> Tensor:
        """They are kept, so that a change in place lasts."""
        if self._detached is None:
            if self._real is None:
                self._origin.check_unchanged()
                log.info("fuse_head: the logits are made, because %s.", reason)
            self._detached = self._replayed().detach()
        return self._detached

    def _replayed(self) -> Tensor:
        if self._real is not None:
            return self._real
        assert self._recipe is not None
        function, sources = self._recipe
        with _without_autocast(self._layer.hidden):
            return function(*_replaced(sources, Logits._replayed))

    def _without_making(self, name: str, func: Any, rest: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation on these logits, or None if it needs their numbers."""
        if func is F.cross_entropy:
            return self._cross_entropy(*rest, **kwargs)
        if name not in _RECORDED or "out" in kwargs:
            return None
        with_grad, is_arithmetic = torch.is_grad_enabled(), name in _ARITHMETIC
        if is_arithmetic or name == "getitem":  # an index or a factor may be changed afterwards
            rest = _copied(rest)
        tensors = [x for x in rest if is_arithmetic and isinstance(x, Tensor)]

        def operation(x: Tensor, *others: Tensor) -> Tensor:
            return func(x if with_grad else x.detach(), *(others or rest), **kwargs)

        layer: _Layer | None = self._layer if with_grad else self._layer.detached()
        assert layer is not None
        dtype = self.dtype
        if is_arithmetic:
            is_plain = len(rest) == 1 and not kwargs
            layer = _with_arithmetic(layer, name, rest[0]) if is_plain else None
            dtype = torch.promote_types(dtype, rest[0].dtype) if tensors and rest[0].ndim else dtype
        elif name == "tanh":
            layer = layer._replace(cap=1.0) if layer.cap is None else None
        elif name in _CASTS:
            like = operation(layer.hidden.new_empty([0] * self.ndim, dtype=dtype))
            layer = layer if like.device == self.device and like.is_floating_point() else None
            dtype = like.dtype
        else:
            layer = _rearranged(layer, name, operation, rest)
        return layer and _deferred(self._origin, layer, dtype, operation, [self, *tensors])

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        loss = remembered(
            _conventions.CrossEntropyLoss,
            reduction=reduction_of(size_average, reduce, reduction),
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            axis=min(self.ndim - 1, 1),
        )
        loss = loss if weight is None else loss._with_fields(class_weight=weight)
        value = self._as_head(loss, (VALUE,), {"target": target})
        widens = autocast_dtype(self.device) and self.dtype != torch.float64
        return value if value is None or widens else value.to(self.dtype)

    def _as_head(self, loss: Loss, request: Request, arrays: dict[str, Any]) -> Tensor | None:
        """An output of a loss of these logits, or None if no head can stand for it."""
        layer, spec, shape = self._layer, loss._spec, self.shape
        if not isinstance(loss, Rowwise) or loss._row_axes(len(shape)) != (layer.axis,):
            return None
        inputs: list[Any] = [arrays.get(name) for name in spec.input_names[1:]]
        caps, of_teacher = {"softcap": layer.cap}, {}
        teacher = inputs[0] if inputs else None
        if isinstance(teacher, Logits) and not teacher._origin.is_made:
            if (teacher.shape, teacher._layer.axis) != (shape, layer.axis):
                return None
            teacher._origin.check_unchanged(may_wait=False)
            inputs[0], weight, bias = teacher._layer.as_factors()
            caps["teacher_softcap"] = teacher._layer.cap
            of_teacher = {"teacher_weight": weight, "teacher_bias": bias}
        caps = {name: cap for name, cap in caps.items() if cap is not None}
        if any(name not in loss._declared or getattr(loss, name) is not None for name in caps):
            return None
        for index, x in list(enumerate(inputs))[bool(of_teacher) :]:
            if getattr(x, "shape", None) == shape:
                inputs[index] = x.movedim(layer.axis, -1)

        self._origin.check_unchanged(may_wait=False)
        loss = loss._with_fields(axis=-1, **caps)
        fields = {"reduction": loss.reduction, "block_size": None, "teacher_loss": None}
        head, (hidden, weight, bias) = (
            LinearHead._from_fields(loss=loss, **fields),
            layer.as_factors(),
        )
        given = hidden, weight, *inputs
        named = {"bias": bias, **of_teacher}
        weights = {name: arrays.get(name) for name in (WEIGHT, MASK)}
        self._origin.is_fused = True
        log.info("fuse_head: %s runs as a LinearHead, and the logits are not made.", spec.name)
        module: Any = self._origin.module
        with _without_autocast(hidden):
            has_labels = inputs and not of_teacher and inputs[0].shape == hidden.shape[:-1]
            if request != (VALUE,) or module.statistics is None or not has_labels:
                return head._run(request, head._operands(given, named, *weights.values()))[0]
            value, _, entropy, predicted = head.statistics(*given, **named, **weights, detach=True)
        tokens = (kept := predicted >= 0).sum()
        right = (kept & (predicted == inputs[0])).sum()
        totals = {"accuracy": right, "entropy": entropy.sum()}
        module.statistics = {k: x / tokens.clamp(min=1) for k, x in totals.items()} | {
            "tokens": tokens
        }
        return value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def forward(module: Any, hidden: Tensor) -> Tensor:
    """The output of a fused layer, which is not yet made unless something stands in the way."""
    if module.statistics:
        module.statistics = {}
    if reason := _obstacle(module, hidden):
        log.info("fuse_head: the logits are made, because %s.", reason)
        return F.linear(hidden, module.weight, module.bias)
    sources = [hidden, module.weight, *[module.bias] * (module.bias is not None)]
    if dtype := autocast_dtype(hidden.device):
        sources = [x if x.dtype == torch.float64 else x.to(dtype) for x in sources]
    if len({x.dtype for x in sources}) > 1 or hidden.shape[-1:] != module.weight.shape[1:]:
        return F.linear(*sources)  # which raises
    # Whether a gradient is wanted is decided now, and not when the logits are used.
    sources = [x if x.requires_grad and torch.is_grad_enabled() else x.detach() for x in sources]
    if internals.is_under_fsdp(module):
        # FSDP frees the gathered parameters, maybe before the loss. The weight is copied last,
        # so that in the backward pass a hook on it runs first.
        sources[0] = sources[0].view_as(sources[0])
        sources[:0:-1] = [x.clone() for x in sources[:0:-1]]
    layer = _Layer(sources[0], sources[1], next(iter(sources[2:]), None), hidden.ndim - 1)
    return _deferred(_Origin(module, sources), layer, sources[0].dtype, F.linear, sources)


def _obstacle(module: nn.Linear, hidden: Tensor) -> str | None:
    if not internals.HAS_WRAPPERS:
        return "xploss does not know this torch"
    if internals.transforms_active() or internals.in_forward_mode() or is_jit_tracing():
        return "a transform or a tracer is active"
    if "forward" in vars(module) or not all(map(_is_fsdp_hook, internals.hooks_of(module))):
        return "the layer has hooks"
    if not all(x is None or holds_data(x) for x in (hidden, module.weight, module.bias)):
        return "the layer's input or its weight is no plain tensor"
    return None if hidden.is_floating_point() else "the layer's input is not real"


def _is_fsdp_hook(hook: Any) -> bool:
    owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return owner.startswith("torch.distributed.fsdp")


def _deferred(
    origin: _Origin, layer: _Layer, dtype: torch.dtype, function: Any, sources: list[Tensor]
) -> Tensor:
    shape = list(layer.hidden.shape)
    shape[layer.axis] = len(layer.weight)
    with internals.without_subclasses():
        x = _Placeholder.apply((shape, dtype, layer.hidden.device, function), *sources)
        x._node = x.grad_fn
        internals.refuse_address(x)
    x._origin, x._layer, x._recipe, x._real = origin, layer, (function, sources), None
    origin.tensors.append(weakref.ref(x))
    return x


class _Placeholder(torch.autograd.Function):
    """Gives logits a place in autograd's graph, for a user's Function that takes them."""

    @staticmethod
    def forward(ctx: Any, described: Any, *sources: Tensor) -> Tensor:
        (shape, dtype, device, ctx.function), ctx.sources = described, sources
        ctx.set_materialize_grads(False)
        return internals.make_wrapper(Logits, shape, dtype=dtype, device=device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (1 + len(ctx.sources))
        sources = _replaced(ctx.sources, lambda x: x._made("a gradient is taken for them"))
        with _without_autocast(grad):
            return None, *torch.func.vjp(ctx.function, *sources)[1](grad)


def _with_arithmetic(layer: _Layer, name: str, other: Any) -> _Layer | None:
    """The layer after a product with one number or a sum with one for each class, or else None."""
    is_tensor = isinstance(other, Tensor) and holds_data(other) and not other.is_complex()
    if name == "add":
        along = len(layer.weight), *[1] * (layer.hidden.ndim - 1 - layer.axis)
        fits = is_tensor and other.shape[-len(along) :] == along and other.numel() == along[0]
        if layer.cap is not None or not fits or other.ndim > layer.hidden.ndim:
            return None
        return layer._replace(bias=other.flatten() + (0 if layer.bias is None else layer.bias))
    is_number = isinstance(other, int | float) and other > 0
    if not (is_number or (is_tensor and not other.ndim and layer.cap is None)):
        return None
    factor = other if name == "mul" else 1 / other
    return layer.times(factor) if layer.cap is None else layer._replace(cap=layer.cap * factor)


def _copied(tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(map(_copied, tree))
    return tree.clone() if isinstance(tree, Tensor) else tree


def _rearranged(layer: _Layer, name: str, operation: Any, rest: Any) -> _Layer | None:
    """The layer after an operation that moves or selects tokens, or None if it is another."""
    hidden, axis, classes = layer.hidden, layer.axis, len(layer.weight)
    before, width, after = hidden.shape[:axis], hidden.shape[axis], hidden.shape[axis + 1 :]
    if name in _RESHAPES and not after:
        like = operation(hidden.new_empty((*before, classes), device="meta"))
        if like.shape[-1:] != (classes,) or like.dtype != hidden.dtype:
            return None
        return layer._replace(hidden=hidden.reshape(*like.shape[:-1], width), axis=like.ndim - 1)
    if name in _RESHAPES or 1 in (classes, width):
        return None
    index = (rest[0] if isinstance(rest[0], tuple) else rest[:1]) if name == "getitem" else ()
    if any(not isinstance(x, int | slice | type(...) | None) for x in index):
        # An array selects tokens. It may take several axes, but must not reach the classes.
        while index and (
            index[-1] is ... or (type(index[-1]) is slice and index[-1] == slice(None))
        ):
            if any(x is ... for x in index[:-1]):
                return None
            index = index[:-1]
        taken = sum(x.ndim if getattr(x, "dtype", None) == torch.bool else 1 for x in index)
        if after or taken > axis or not all(isinstance(x, Tensor | int | slice) for x in index):
            return None
        return layer._replace(hidden=(chosen := hidden[index]), axis=chosen.ndim - 1)
    marked = operation(hidden.new_empty((*before, _MARK, *after), device="meta")).shape
    if _MARK not in marked:
        return None
    return layer._replace(hidden=operation(hidden), axis=marked.index(_MARK))


def _name_of(func: Any) -> str:
    """Such as "mul" for `Tensor.__mul__`, and "shape" for that property."""
    name = getattr(func, "__name__", "")
    name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
    return "mul" if name == "__rmul__" else name.removeprefix("__").removesuffix("__")


def _replaced(tree: Any, change: Callable[[Logits], Any]) -> Any:
    """Nested arguments, with something else in place of each of these logits."""
    if isinstance(tree, Logits):
        return change(tree)
    if type(tree) is dict:
        return {key: _replaced(x, change) for key, x in tree.items()}
    if isinstance(tree, tuple | list) and _deferred_in(tree):
        return (list if isinstance(tree, list) else tuple)(_replaced(x, change) for x in tree)
    return tree


def _deferred_in(tree: Any) -> list[Logits]:
    if isinstance(tree, dict | tuple | list):
        items = tree.values() if isinstance(tree, dict) else tree
        return [x for item in items for x in _deferred_in(item)]
    return [tree] if isinstance(tree, Logits) else []


def _without_autocast(x: Tensor) -> Any:
    """The layer has been cast already, as it was when it ran."""
    return torch.autocast(x.device.type, enabled=False)
