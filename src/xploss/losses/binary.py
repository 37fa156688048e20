"""Losses for yes-or-no targets."""

import math
from typing import ClassVar

from xploss._loss import Domain, Input, Pointwise, Rowwise, param
from xploss.losses._links import event_probability
from xploss.special import Logistic, row_sum, times, times_exp
from xploss.typing import Array, Namespace, Param

__all__ = ["BCELoss", "BCEWithLogitsLoss", "BinaryFocalLoss", "MultiLabelSoftMarginLoss"]

_LOG_FLOOR = -100.0
_VARIANCE_FLOOR = 1e-12


class _CrossEntropy(Logistic):
    """−yes · log σ(x) − no · log(1 − σ(x)), and its derivative."""

    def __init__(self, xp: Namespace, x: Array, yes: Array, no: Array) -> None:
        super().__init__(xp, x)
        self._xp, self._yes, self._no = xp, yes, no
        self.wrong_side = xp.where(self.positive, no, yes)

    @property
    def value(self) -> Array:
        linear = times(self._xp, self.wrong_side, self.magnitude)
        return linear + (self._yes + self._no) * self.tail

    @property
    def slope(self) -> Array:
        return self._no * self.probability - self._yes * self.complement


class BCEWithLogitsLoss(Pointwise):
    r"""The cross-entropy between a target probability and the sigmoid of a logit.

    Use it for binary and multi-label classification. It is also called the logistic loss.

    $$ \ell = -w\,t \log \sigma(x) - (1 - t) \log(1 - \sigma(x)) $$

    Args:
        pos_weight: The weight w of the positive term: a number, or an array that broadcasts to the
            prediction, such as one weight per class.
        label_smoothing: The share of each target that is replaced by one half.

    Examples:
        >>> xploss.BCEWithLogitsLoss(reduction="none")([0.0, 40.0], [1, 1])
        array([6.93147181e-01, 4.24835426e-18])

    References:
        Cox (1958), The regression analysis of binary sequences.
    """

    pos_weight: Param | None = param(default=None, ge=0)
    label_smoothing: Param = param(default=0.0, ge=0, le=1, neutral=0.0)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.PROBABILITY))

    max_newton_step: ClassVar[float] = math.inf
    """Boosters get the exact curvature, as from their own objective."""

    def _term_weights(self, target: Array) -> tuple[Array, Array]:
        positive, negative = target, 1 - target
        if self.label_smoothing is not None:
            # Each from its own side, since 1 − (1 − ε/2) would lose a small ε.
            kept, spread = 1 - self.label_smoothing, self.label_smoothing / 2
            positive, negative = kept * positive + spread, kept * negative + spread
        return positive if self.pos_weight is None else self.pos_weight * positive, negative

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _CrossEntropy(xp, pred, *self._term_weights(target)).value

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _CrossEntropy(xp, pred, *self._term_weights(target)).slope

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        (yes, no), logistic = self._term_weights(target), Logistic(xp, pred)
        return (yes + no) * logistic.probability * logistic.complement

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = -pred
        if self.pos_weight is not None:
            logistic = Logistic(xp, pred)
            slope = xp.where(logistic.positive, slope, times(xp, self.pos_weight, slope))
            slope = slope + (self.pos_weight - 1) * logistic.tail
        return slope if self.label_smoothing is None else times(xp, 1 - self.label_smoothing, slope)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of the positive class, with `pos_weight` and smoothing undone."""
        labels = xp.zeros_like(raw), xp.ones_like(raw)
        return event_probability(xp, *(self.derivative(xp, raw, label) for label in labels))


class MultiLabelSoftMarginLoss(Rowwise):
    r"""The logistic loss of each of C classes, averaged over the classes.

    Use it where an example may belong to several classes and should have one loss. The target has
    a probability for each class. The class weights do not enter the mean's denominator.

    $$ \ell = -\frac{1}{C} \sum_c w_c \left(t_c \log \sigma(x_c)
       + (1 - t_c) \log(1 - \sigma(x_c))\right) $$

    Args:
        class_weight: The weight w of each class.
        axis: The axis of the classes.

    Examples:
        >>> xploss.MultiLabelSoftMarginLoss(reduction="none")([[0.0, 0.0], [50, 50]], [[1, 0]] * 2)
        array([ 0.69314718, 25.        ])

    References:
        Nam et al. (2014), Large-scale multi-label text classification: revisiting neural networks.
    """

    class_weight: Param | None = param(default=None, ge=0, per_class=True)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.PROBABILITY))

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return row_sum(xp, self._share(xp, _CrossEntropy(xp, pred, target, 1 - target).value))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._share(xp, _CrossEntropy(xp, pred, target, 1 - target).slope)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._share(xp, -pred)

    def _share(self, xp: Namespace, x: Array) -> Array:
        """Each class's part of the weighted mean of `x`."""
        even = 1 / x.shape[-1]
        return even * x if self.class_weight is None else times(xp, even * self.class_weight, x)


class BCELoss(Pointwise):
    r"""The cross-entropy between a target probability and a predicted one.

    Use it where a model gives probabilities and no logits. `BCEWithLogitsLoss` is more accurate
    for confident predictions, which a probability rounds to 1.

    $$ \ell = -t \log p - (1 - t) \log(1 - p) $$

    As in torch, each logarithm is at least −100, and in the gradient (p − t) / p(1 − p) the
    denominator is at least 1e-12. The second derivative is that gradient's slope.

    Examples:
        >>> xploss.BCELoss(reduction="none")([0.5, 0.0, 0.0], [1, 0, 1])
        array([  0.69314718,   0.        , 100.        ])

    References:
        Good (1952), Rational decisions.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", Domain.PROBABILITY),
        Input("target", Domain.PROBABILITY),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if_yes, if_no = self._surprisals(xp, pred)
        return target * if_yes + (1 - target) * if_no

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return (pred - target) / self._variance(xp, pred)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        variance = self._variance(xp, pred)
        spread = target * (1 - pred) ** 2 + (1 - target) * pred**2
        return xp.where(variance > _VARIANCE_FLOOR, spread / variance, 1.0) / variance

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if_yes, if_no = self._surprisals(xp, pred)
        return if_yes - if_no

    def surrogate_regions(self, xp: Namespace, pred: Array, target: Array) -> dict[str, Array]:
        """The gradient's floor is not that of the logarithms."""
        return {"pred": pred * (1 - pred) <= _VARIANCE_FLOOR}

    def _surprisals(self, xp: Namespace, pred: Array) -> tuple[Array, Array]:
        """−log p and −log(1 − p). The second reaches the floor only at p = 1."""
        log = xp.log(xp.where(pred > 0, pred, 1.0))
        return (
            -xp.where((pred > 0) & (log > _LOG_FLOOR), log, _LOG_FLOOR),
            -xp.where(pred < 1, xp.log1p(-xp.where(pred < 1, pred, 0.0)), _LOG_FLOOR),
        )

    def _variance(self, xp: Namespace, pred: Array) -> Array:
        variance = pred * (1 - pred)
        return xp.where(variance > _VARIANCE_FLOOR, variance, _VARIANCE_FLOOR)


class _Focus(_CrossEntropy):
    """The cross-entropy, and the chance m that a draw from σ(x) differs from one from the target.

    The odds of the side that x does not favour are `decay`, and m = `miss` / (1 + `decay`).
    """

    def __init__(self, xp: Namespace, x: Array, target: Array, gamma: Array) -> None:
        # A target that overshoots 1 could make m negative.
        target = xp.where(target > 1, 1.0, target)
        super().__init__(xp, x, target, 1 - target)
        miss = self.wrong_side + xp.where(self.positive, target, 1 - target) * self.decay
        self.underflows = miss < float(xp.finfo(x.dtype).smallest_normal)
        self.miss = xp.where(self.underflows, 1.0, miss)
        log_m = xp.where(self.underflows, -self.magnitude, xp.log(self.miss)) - self.tail
        self.log_focus = times(xp, gamma, log_m)
        self.rate = (1 - 2 * target) * (1 / (1 + self.decay)) / self.miss
        """The slope of log m, over `decay`."""

    def modulate(self, x: Array) -> Array:
        """m^γ · x, even where m^γ alone would underflow."""
        return times_exp(self._xp, x, self.log_focus)


class BinaryFocalLoss(Pointwise):
    r"""The logistic loss, scaled down where the prediction is already good.

    Use it where easy negatives far outnumber the positives, as in dense object detection. It takes
    logits x, and p = σ(x). It is not convex. It pulls p toward one half, so read the probability
    of the event from `inverse_link`.

    $$ \ell = -\left(\alpha t + (1 - \alpha)(1 - t)\right) \left(t (1 - p) + (1 - t) p\right)^\gamma
       \left(t \log p + (1 - t) \log(1 - p)\right) $$

    Args:
        gamma: How sharply good predictions are scaled down. At 0 they are not.
        alpha: The weight α of the positive class. With None, the first factor is left out.

    Examples:
        >>> xploss.BinaryFocalLoss(reduction="none")([0.0, 3.0], [1, 1])
        array([1.73286795e-01, 1.09283324e-04])

    References:
        Lin, Goyal, Girshick, He and Dollár (2017), Focal loss for dense object detection.
    """

    gamma: Param = param(default=2.0, ge=0)
    alpha: Param | None = param(default=None, ge=0, le=1)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.PROBABILITY))

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        focus = _Focus(xp, pred, target, self.gamma)
        return focus.modulate(self._balance(xp, target, focus.value))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        focus = _Focus(xp, pred, target, self.gamma)
        refocusing = self.gamma * times(xp, focus.rate * focus.decay, focus.value)
        return focus.modulate(self._balance(xp, target, focus.slope + refocusing))

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        focus = _Focus(xp, pred, target, self.gamma)
        # Each term has the factor exp(−|x|), which underflows before their sum does.
        half = xp.exp(-focus.magnitude / 2)
        bend = (self.gamma - 1) * (focus.rate * focus.decay) + focus.complement - focus.probability
        change = 2 * focus.slope * focus.rate * half
        change = change + times(xp, focus.rate * half, focus.value) * bend
        terms = half / (1 + focus.decay) ** 2 + self.gamma * change
        return focus.modulate(self._balance(xp, target, terms)) * half

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        focus = _Focus(xp, pred, target, self.gamma)
        size = focus.magnitude
        # The terms that vanish or grow with |x| share it as a factor. Apart they could underflow,
        # or give ∞ − ∞.
        rise = -xp.expm1(-size)
        mean_rise = xp.where(size == 0, 1.0, rise / xp.where(size == 0, 1.0, size))
        tail_share = xp.where(focus.underflows, 1.0, focus.tail / focus.miss)
        rate = 1 + self.gamma * (rise * (focus.wrong_side / focus.miss) + mean_rise * tail_share)
        rate = self._balance(xp, target, xp.where(focus.positive, -rate, rate))
        tilt = 0.0 if self.alpha is None else 2 * self.alpha - 1
        root = xp.exp(focus.log_focus / 2)
        linear = times(xp, root * (rate + tilt * focus.wrong_side), size) * root
        return linear + focus.modulate(tilt * focus.tail)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of the positive class, which is the sigmoid only if `gamma` is 0."""
        labels = xp.zeros_like(raw), xp.ones_like(raw)
        return event_probability(xp, *(self.derivative(xp, raw, label) for label in labels))

    def _balance(self, xp: Namespace, target: Array, x: Array) -> Array:
        if self.alpha is None:
            return x
        return times(xp, self.alpha * target + (1 - self.alpha) * (1 - target), x)
