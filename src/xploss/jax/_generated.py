"""Written by tools/generate_adapters.py from the loss classes. Do not edit."""

import jax

from xploss import losses
from xploss.jax._function import evaluate
from xploss.typing import Array, Param, Reduction

__all__ = [
    "bce_with_logits_loss",
    "capsule_margin_loss",
    "cross_entropy_loss",
    "half_sum_squared_error_loss",
    "margin_loss",
    "mse_loss",
    "sum_squared_error_loss",
]


def bce_with_logits_loss(
    pred: Array,
    target: Array,
    *,
    pos_weight: Param | None = None,
    label_smoothing: Param = 0.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
    r"""The cross-entropy between a target probability and the sigmoid of a logit.

    Use it for binary and multi-label classification. It is also called the logistic loss.

    $$ \ell = -w\,t \log \sigma(x) - (1 - t) \log(1 - \sigma(x)) $$

    Args:
        pos_weight: The weight w of the positive term: a number, or an array that broadcasts to the
            prediction, such as one weight per class.
        label_smoothing: The share of each target that is replaced by one half.
    """
    loss = losses.BCEWithLogitsLoss(
        pos_weight=pos_weight, label_smoothing=label_smoothing, reduction=reduction
    )
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)


def capsule_margin_loss(
    pred: Array,
    target: Array,
    *,
    m_plus: Param = 0.9,
    m_minus: Param = 0.1,
    lambda_: Param = 0.5,
    reduction: Reduction = "mean",
    axis: int = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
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
    loss = losses.CapsuleMarginLoss(
        m_plus=m_plus, m_minus=m_minus, lambda_=lambda_, reduction=reduction, axis=axis
    )
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)


def cross_entropy_loss(
    pred: Array,
    target: Array,
    *,
    class_weight: Param | None = None,
    label_smoothing: Param = 0.0,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
    axis: int = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
    r"""The cross-entropy between a target distribution and the softmax of logits.

    Use it for classification into one of C classes. The target is integer labels, or a probability
    for each class. A logit of −∞ rules its class out.

    $$ \ell = -\sum_c w_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right)
       \log \operatorname{softmax}(x)_c $$

    Args:
        class_weight: The weight w of each class.
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """
    loss = losses.CrossEntropyLoss(
        class_weight=class_weight,
        label_smoothing=label_smoothing,
        reduction=reduction,
        ignore_index=ignore_index,
        axis=axis,
    )
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)


def half_sum_squared_error_loss(
    pred: Array,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
    r"""Half of `SumSquaredErrorLoss`, so that each sample's gradient is its residual.

    Use it where a method's step size assumes this scale: with C outputs it is C/2 times `MSELoss`.

    $$ L = \frac{1}{2N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$
    """
    loss = losses.HalfSumSquaredErrorLoss(reduction=reduction)
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)


def mse_loss(
    pred: Array,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
    r"""The squared error, whose minimiser is the mean of the targets.

    Use it for regression when errors are roughly Gaussian and outliers are rare.

    $$ \ell = (\text{pred} - \text{target})^2 $$
    """
    loss = losses.MSELoss(reduction=reduction)
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)


def margin_loss(
    pred: Array,
    target: Array,
    *,
    m_plus: Param = 0.9,
    m_minus: Param = 0.1,
    lambda_: Param = 0.5,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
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
    loss = losses.MarginLoss(m_plus=m_plus, m_minus=m_minus, lambda_=lambda_, reduction=reduction)
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)


def sum_squared_error_loss(
    pred: Array,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> jax.Array:
    r"""The squared error, summed over each sample's outputs and averaged over the samples.

    Use it where a method's step size assumes this scale: with C outputs it is C times `MSELoss`.
    The samples lie along the first axis, so shape `(N,)` is N samples of one output.

    $$ L = \frac{1}{N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$
    """
    loss = losses.SumSquaredErrorLoss(reduction=reduction)
    return evaluate(loss, pred, target, sample_weight=sample_weight, where=where)
