"""The drop-ins for torch's linear layer with a cross-entropy."""

import math
from typing import Any

from torch import Tensor, nn

from xploss._head import LinearHead
from xploss._loss.loss import Loss
from xploss.torch import _conventions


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
    loss = _of_logits(reduction, ignore_index, label_smoothing)._with_fields(class_weight=weight)
    weights = {"sample_weight": sample_weight, "where": where}
    if linear_weight.ndim > 2:
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
        logits = logits.unflatten(-1, linear_weight.shape[:-1])
        return loss._with_fields(axis=1 - linear_weight.ndim)(logits, target, **weights)
    head = LinearHead(loss, block_size=getattr(options, "batch_chunk_size", None))
    return head(input, linear_weight, target, linear_bias, **weights)


def _of_logits(reduction: Any, ignore_index: int | None, label_smoothing: float) -> Loss:
    return _conventions.CrossEntropyLoss(
        label_smoothing=label_smoothing,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
    )
