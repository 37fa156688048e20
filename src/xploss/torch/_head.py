"""The modules that fuse a linear layer with its loss."""

import math
from typing import Any

from torch import Tensor, nn

from xploss._loss.loss import Loss
from xploss.losses import linear_head
from xploss.torch import _conventions
from xploss.torch._module import SumModule, _Module, module


class LinearHead(nn.Module):
    """`xploss.LinearHead` as a Module. It has no weight of its own, so that one can be shared.

    Args:
        loss: A loss, or a module of `xploss.torch`, whose classes are then on the last axis.
        block_size: The most rows of logits that exist at once.

    Attributes:
        criterion: The loss of the logits as a module, whose settings can be assigned.

    Examples:
        >>> import torch, xploss.torch
        >>> head = xploss.torch.LinearHead(xploss.torch.CrossEntropyLoss())
        >>> head(torch.ones(1, 2, 3), torch.ones(4, 3), torch.tensor([[0, -100]]))
        tensor(1.3863)
    """

    def __init__(self, loss: Loss | nn.Module, *, block_size: int | None = None) -> None:
        super().__init__()
        if not isinstance(loss, _Module | SumModule):
            loss = module(linear_head.LinearHead(loss, block_size=block_size).loss)  # type: ignore[arg-type]
        self.criterion, self.block_size = loss, block_size

    @property
    def loss(self) -> linear_head.LinearHead:
        """The head with the current settings, for `grad`, `sum_and_weight` and so on."""
        loss: Any = self.criterion.loss
        if getattr(self.criterion, "_class_axis_option", None) == "axis":
            loss = _with(loss, axis=-1)
        return linear_head.LinearHead(loss, block_size=self.block_size)

    def forward(self, hidden: Tensor, weight: Tensor, *others: Any, **named: Any) -> Tensor:
        """The value of the loss."""
        return self.loss(hidden, weight, *others, **named)

    def statistics(
        self, hidden: Tensor, weight: Tensor, *others: Any, **named: Any
    ) -> linear_head.TokenStatistics:
        """As `xploss.LinearHead.statistics`."""
        return self.loss.statistics(hidden, weight, *others, **named)


class LinearCrossEntropyLoss(getattr(nn, "LinearCrossEntropyLoss", nn.Module)):  # type: ignore[misc]
    """A linear layer and the cross-entropy of its logits, which are never held whole.

    A drop-in for `torch.nn.LinearCrossEntropyLoss`, with its arguments, defaults and `state_dict`.
    It needs no `options` to save the memory, takes any leading axes, and exists on older torch.

    Args:
        in_features: The length of each input.
        num_classes: The number of classes.
        out_features: Further axes of the logits after the classes. With any, they are held whole.
        bias: Whether the layer has a bias.
        device: That of the layer.
        dtype: That of the layer.
        reduction: `"mean"`, `"sum"` or `"none"`.
        weight: The weight of each class.
        ignore_index: A label that masks its row. None stands for −100.
        label_smoothing: The share of each target that is spread evenly over the classes.
        options: torch's options, of which only `batch_chunk_size` has an effect.

    Examples:
        >>> import torch, xploss.torch
        >>> criterion = xploss.torch.LinearCrossEntropyLoss(3, 4)
        >>> criterion(torch.zeros(2, 3), torch.tensor([0, 3])).item()
        1.386...
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
    ) -> None:
        if weight is not None and weight.shape != (num_classes,):
            raise ValueError(
                f"LinearCrossEntropyLoss: weight has shape {tuple(weight.shape)}, but needs one "
                f"number per class, in shape ({num_classes},)."
            )
        nn.Module.__init__(self)
        self.register_buffer("weight", weight)
        self.reduction = reduction
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        _of_logits(reduction, ignore_index, label_smoothing)  # checks the settings
        count = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, count, bias=bias, device=device, dtype=dtype)

    def forward(
        self, input: Tensor, target: Tensor, *, sample_weight: Any = None, where: Any = None
    ) -> Tensor:
        """The value of the loss."""
        layer, classes = self.linear, (self.num_classes, *self.out_features)
        return linear_cross_entropy(
            input,
            layer.weight.unflatten(0, classes) if self.out_features else layer.weight,
            target,
            linear_bias=layer.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
            sample_weight=sample_weight,
            where=where,
        )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    sample_weight: Any = None,
    where: Any = None,
) -> Tensor:
    """The cross-entropy of a linear layer's output, which is never held whole.

    See `xploss.torch.LinearCrossEntropyLoss`.
    A drop-in for `torch.nn.functional.linear_cross_entropy`.
    """
    loss = _with(_of_logits(reduction, ignore_index, label_smoothing), class_weight=weight)
    weights = {"sample_weight": sample_weight, "where": where}
    if linear_weight.ndim > 2:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
        logits = logits.unflatten(-1, linear_weight.shape[:-1])
        return _with(loss, axis=1 - linear_weight.ndim)(logits, target, **weights)
    head = linear_head.LinearHead(loss, block_size=getattr(options, "batch_chunk_size", None))
    return head(input, linear_weight, target, linear_bias, **weights)


def _of_logits(reduction: Any, ignore_index: int | None, label_smoothing: float) -> Loss:
    return _conventions.CrossEntropyLoss(
        label_smoothing=label_smoothing,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
    )


def _with(loss: Any, **changes: Any) -> Any:
    """As `replace`, without its checks, which would read a tensor back from its GPU."""
    spec = loss._spec
    options = tuple([changes.get(name, x) for name, x in spec.options.items()])
    pairs = zip(spec.parameters, loss._parameters, strict=True)
    return spec.of(spec.cls, options).bind([changes.get(name, x) for name, x in pairs])
