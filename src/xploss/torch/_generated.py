"""Written by tools/generate_adapters.py from the loss classes. Do not edit."""

from types import MappingProxyType

from torch import Tensor, nn

from xploss import losses
from xploss.torch import _conventions
from xploss.torch._module import _Module
from xploss.typing import Array, Param, Reduction

__all__ = [
    "BCEWithLogitsLoss",
    "CapsuleMarginLoss",
    "CrossEntropyLoss",
    "HalfSumSquaredErrorLoss",
    "MSELoss",
    "MarginLoss",
    "SumSquaredErrorLoss",
]


class BCEWithLogitsLoss(_Module, nn.BCEWithLogitsLoss):
    r"""The cross-entropy between a target probability and the sigmoid of a logit.

    Use it for binary and multi-label classification. It is also called the logistic loss.

    $$ \ell = -w\,t \log \sigma(x) - (1 - t) \log(1 - \sigma(x)) $$

    A drop-in for `torch.nn.BCEWithLogitsLoss`, with its arguments and defaults.
    `weight` multiplies the terms, and does not change the mean's denominator.

    Args:
        pos_weight: The weight w of the positive term: a number, or an array that broadcasts to the
            prediction, such as one weight per class.
        label_smoothing: The share of each target that is replaced by one half.
    """

    _loss_class = _conventions.BCEWithLogitsLoss
    _torch_buffers = MappingProxyType({"weight": "weight", "pos_weight": "pos_weight"})

    weight: Param | None
    reduction: Reduction
    pos_weight: Param | None
    label_smoothing: Param

    def __init__(
        self,
        weight: Param | None = None,
        reduction: Reduction = "mean",
        pos_weight: Param | None = None,
        *,
        label_smoothing: Param = 0.0,
    ) -> None:
        self._configure(
            weight=weight,
            reduction=reduction,
            pos_weight=pos_weight,
            label_smoothing=label_smoothing,
        )

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)


class CapsuleMarginLoss(_Module):
    r"""`MarginLoss` of the lengths of capsule vectors, which have shape `(..., C, D)`.

    Use it in place of taking the lengths yourself: its gradient at a zero vector is 0, not NaN.
    The target has shape `(..., C)`, or is integer labels of shape `(...)`.

    $$ \ell = T \max(0, m^+ - \|v\|)^2 + \lambda (1 - T) \max(0, \|v\| - m^-)^2 $$

    The default averages over all capsules. `reduction="batchmean"` sums over the classes, as the
    capsule paper does.

    Args:
        m_plus: The length that a present class should reach.
        m_minus: The length that an absent class may have.
        lambda_: The weight of the absent classes.
        axis: The axis along each vector.
    """

    _loss_class = losses.CapsuleMarginLoss

    m_plus: Param
    m_minus: Param
    lambda_: Param
    reduction: Reduction
    axis: int

    def __init__(
        self,
        m_plus: Param = 0.9,
        m_minus: Param = 0.1,
        lambda_: Param = 0.5,
        *,
        reduction: Reduction = "mean",
        axis: int = -1,
    ) -> None:
        self._configure(
            m_plus=m_plus, m_minus=m_minus, lambda_=lambda_, reduction=reduction, axis=axis
        )

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)


class CrossEntropyLoss(_Module, nn.CrossEntropyLoss):
    r"""The cross-entropy between a target distribution and the softmax of logits.

    Use it for classification into one of C classes. The target is integer labels, or a probability
    for each class. A logit of −∞ rules its class out.

    $$ \ell = -\sum_c w_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right)
       \log \operatorname{softmax}(x)_c $$

    A drop-in for `torch.nn.CrossEntropyLoss`, with its arguments and defaults.
    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        weight: The weight w of each class.
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = _conventions.CrossEntropyLoss
    _torch_buffers = MappingProxyType({"weight": "class_weight"})
    _classes_on_axis_1 = True

    weight: Param | None
    reduction: Reduction
    axis: int

    def __init__(
        self,
        weight: Param | None = None,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        label_smoothing: Param = 0.0,
        *,
        axis: int = 1,
    ) -> None:
        self._configure(
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            axis=axis,
        )

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)


class HalfSumSquaredErrorLoss(_Module, nn.MSELoss):
    r"""Half of `SumSquaredErrorLoss`, so that each sample's gradient is its residual.

    Use it where a method's step size assumes this scale: with C outputs it is C/2 times `MSELoss`.

    $$ L = \frac{1}{2N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$
    """

    _loss_class = losses.HalfSumSquaredErrorLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self._configure(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)


class MSELoss(_Module, nn.MSELoss):
    r"""The squared error, whose minimiser is the mean of the targets.

    Use it for regression when errors are roughly Gaussian and outliers are rare.

    $$ \ell = (\text{pred} - \text{target})^2 $$

    A drop-in for `torch.nn.MSELoss`, with its arguments and defaults.
    """

    _loss_class = losses.MSELoss

    reduction: Reduction

    def __init__(self, reduction: Reduction = "mean") -> None:
        self._configure(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)


class MarginLoss(_Module):
    r"""Pushes the capsule of a present class above one length, and the others below another.

    Use it on the lengths v of a capsule network's outputs. The target T is integer labels for the
    last axis, or has the shape of v and may be multi-hot or soft.

    $$ \ell = T \max(0, m^+ - v)^2 + \lambda (1 - T) \max(0, v - m^-)^2 $$

    The default averages over all elements, as AiDotNet does. `reduction="batchmean"` sums over the
    classes, as the capsule paper does. That is C times larger, so SGD trains very differently.

    Args:
        m_plus: The length that a present class should reach.
        m_minus: The length that an absent class may have.
        lambda_: The weight of the absent classes.
    """

    _loss_class = losses.MarginLoss

    m_plus: Param
    m_minus: Param
    lambda_: Param
    reduction: Reduction

    def __init__(
        self,
        m_plus: Param = 0.9,
        m_minus: Param = 0.1,
        lambda_: Param = 0.5,
        *,
        reduction: Reduction = "mean",
    ) -> None:
        self._configure(m_plus=m_plus, m_minus=m_minus, lambda_=lambda_, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)


class SumSquaredErrorLoss(_Module, nn.MSELoss):
    r"""The squared error, summed over each sample's outputs and averaged over the samples.

    Use it where a method's step size assumes this scale: with C outputs it is C times `MSELoss`.
    The samples lie along the first axis, so shape `(N,)` is N samples of one output.

    $$ L = \frac{1}{N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$
    """

    _loss_class = losses.SumSquaredErrorLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self._configure(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._evaluate((input, target), sample_weight, where)
