"""Losses for a class, or several, at each pixel, from logits."""

import operator
from typing import Any, ClassVar

from xploss._loss import Domain, Input, Loss, Pointwise, Pooled, Sum, as_axis, nested, option, param
from xploss.losses.binary import BCEWithLogitsLoss, BinaryFocalLoss
from xploss.losses.overlap import DiceLoss, GeneralizedDiceLoss, JaccardLoss, TverskyLoss, _Overlap
from xploss.special import Logistic, Softmax, times
from xploss.typing import Array, Namespace, Param

__all__ = ["DiceCELoss", "DiceFocalLoss", "Segmentation"]


def _label(value: Any) -> int | None:
    return None if value is None else operator.index(value)


class _Pixels:
    """A sample's logits, as the probability p of each class at each pixel.

    Attributes:
        link: The `Softmax` or the `Logistic` that gives p.
        counted: The weight of each element, or 0 for a background that is left out.
        class_weight: That of the element's class, or 1.
    """

    def __init__(
        self, xp: Namespace, loss: "_FromLogits", x: Array, t: Array, weight: Array, *index: Array
    ) -> None:
        self.xp, self.loss, self.logits, self.target, self.weight = xp, loss, x, t, weight
        self.counted = xp.where(index[0] == 0, 0.0, weight) if index else weight
        self.class_weight = 1 if loss.class_weight is None else loss.class_weight
        if loss.sigmoid:
            self.link: Any = Logistic(xp, x)
        else:
            x = xp.where(weight == 0, float(xp.finfo(x.dtype).min), x)
            self.link = Softmax(xp, x, "class_axis")
        self.p, self.complement = self.link.probability, self.link.complement

    def of_pixel(self, x: Array) -> Array:
        return self.loss.sum_over(self.xp, x, "class_axis")

    def of_class(self, x: Array) -> Array:
        return self.loss.sum_over(self.xp, x, "axis")

    def of_sample(self, x: Array) -> Array:
        return self.of_pixel(self.of_class(x))

    def inverse(self, total: Array) -> Array:
        """1 / total, or 1 where nothing was counted."""
        return 1 / self.xp.where(total == 0, 1.0, total)

    def class_shares(self, among: Array = 1) -> Array:
        """Each class's factor in the weighted mean over those that have a pixel `among` these."""
        present = self.xp.astype(self.of_class(self.counted * among) > 0, self.p.dtype)
        shares = present * self.inverse(self.of_pixel(present))
        if self.loss.class_weight is None:
            return shares
        return shares * self.loss.max_over(self.xp, self.class_weight, "axis")

    def to_logits(self, slope: Array, pull: Array | None = None) -> Array:
        """A derivative for p, as one for the logits. A softmax adds that of −Σ pull · log p."""
        if self.loss.sigmoid:
            return self.p * self.complement * slope
        # Both terms share their sums over the classes, since those are stored for each pixel.
        own = self.p * slope if pull is None else self.p * slope - pull
        return self.complement * own - self.p * self.link.of_others(own)


class _Regions:
    """The mean of the overlap loss over a sample's classes, and its derivatives."""

    def __init__(self, pixels: _Pixels, loss: TverskyLoss) -> None:
        xp, self._pixels, self._loss = pixels.xp, pixels, loss
        self._pools_classes = isinstance(loss, GeneralizedDiceLoss)
        total = pixels.of_sample if self._pools_classes else pixels.of_class
        self._overlap = _Overlap(xp, loss, pixels.p, pixels.target, pixels.counted, total)
        self._share, self.value = 1, self._overlap.value
        if not self._pools_classes:
            self._share = pixels.class_shares()
            self.value = pixels.of_pixel(self._share * self.value)
        # The slope is linear in the target, so all but that line is computed once for each class.
        no, yes = (self._share * self._overlap.rate(*loss._slopes(t)) for t in (0.0, 1.0))
        self.by_p = self._overlap.weight * (pixels.target * yes + (1 - pixels.target) * no)

    def curvature(self) -> Array:
        pixels, p = self._pixels, self._pixels.p
        growth = self._overlap.growth(*self._loss._slopes(pixels.target))
        slope = pixels.to_logits(self.by_p)
        if self._pools_classes or pixels.loss.sigmoid:
            return slope * (pixels.complement - p - 2 * pixels.to_logits(growth))
        bend = -2 * self.by_p * growth
        return (1 - 2 * p) * (slope + p * p * bend) + p * p * pixels.of_pixel(p * p * bend)


class _FromLogits(Pooled):
    """The inputs and settings that all the segmentation losses share."""

    sigmoid: bool = option(default=False, kw_only=True)
    include_background: bool = option(default=True, kw_only=True)
    batch: bool = option(default=False, kw_only=True)
    class_weight: Param | None = param(default=None, ge=0, per_class=True, kw_only=True)
    ignore_index: int | None = option(default=None, convert=_label, kw_only=True)
    class_axis: int | str = option(default=-1, convert=as_axis, kw_only=True)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", Domain.PROBABILITY, classes=True),
    )
    named_axes: ClassVar[tuple[str, ...]] = ("axis", "class_axis")

    @property
    def pools_samples(self) -> bool:  # type: ignore[override]
        return self.batch

    weights_inside = pools_samples

    @property
    def binary_form(self) -> str | None:  # type: ignore[override]
        if self.sigmoid and self.include_background:
            return None
        return "sigmoid=True and include_background=True"

    @property
    def takes_class_index(self) -> bool:  # type: ignore[override]
        return not self.include_background


class _OfRegions(_FromLogits):
    """A subclass gives the `_overlaps`, which are losses of probabilities."""

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)
        value = sum(factor * _Regions(pixels, x).value for factor, x in self._overlaps())
        # Each element has the sample's value.
        return xp.max(value + self._other_term(pixels, 0), axis=-1, keepdims=True)

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)
        by_p = sum(factor * _Regions(pixels, x).by_p for factor, x in self._overlaps())
        return self._slope(pixels, by_p)

    def second_derivative(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)
        bend = sum(factor * _Regions(pixels, x).curvature() for factor, x in self._overlaps())
        return bend + self._other_term(pixels, 2)

    def _slope(self, pixels: _Pixels, by_p: Array) -> Array:
        return pixels.to_logits(by_p) + self._other_term(pixels, 1)

    def _overlaps(self) -> list[tuple[Array, Any]]:
        """Each after its factor."""
        raise NotImplementedError

    def _other_term(self, pixels: _Pixels, order: int) -> Array:
        """What is added to the overlap loss, or its first or second derivative."""
        return 0.0


class Segmentation(_OfRegions):
    r"""An overlap loss for each class, from logits and labels, averaged over the classes.

    Use it for segmentation into several classes. The target is integer labels, which may keep a
    class axis of length 1, or a mask for each class. With p = softmax(x) at each pixel:

    $$ \ell = \frac{1}{C} \sum_c w_c \operatorname{overlap}(p_c, t_c) $$

    A `GeneralizedDiceLoss` instead gives one overlap for all the classes. A `where` with the shape
    of the labels masks pixels.

    Args:
        overlap: A `DiceLoss`, `JaccardLoss`, `TverskyLoss` or `GeneralizedDiceLoss`, or a sum.
        axis: The axes of the pixels. By default all but the first and the classes'.
        sigmoid: Whether p = σ(x), for classes that may overlap, or for just one.
        include_background: Whether class 0 is among the C classes. It is always in the softmax.
        batch: Whether the whole batch is one sample, which steadies the loss of a rare class.
        class_weight: The weight w of each class, the background included.
        ignore_index: A label that masks its pixel.
        class_axis: The axis of the classes.

    Examples:
        >>> dice = xploss.Segmentation(xploss.DiceLoss(smooth=0))
        >>> dice([[[0.0, 0.0], [0.0, 0.0]]], [[0, 1]])
        np.float64(0.5)

    References:
        Milletari, Navab and Ahmadi (2016), V-Net: fully convolutional neural networks for
        volumetric medical image segmentation.
    """

    overlap: Loss = nested(default=DiceLoss())

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        for _, overlap in self._overlaps():
            if getattr(type(overlap), "formula", None) is not TverskyLoss.formula:
                raise TypeError(
                    f"{name}: overlap is {overlap!r}, but must be a DiceLoss, JaccardLoss, "
                    "TverskyLoss or GeneralizedDiceLoss, or a sum of them."
                )
            for key, default in (("axis", None), ("class_axis", -1), ("reduction", "mean")):
                if getattr(overlap, key, default) != default:
                    raise ValueError(f"{name}: give {key} to {name} itself, not to its overlap.")
            if isinstance(overlap, GeneralizedDiceLoss) and self.class_weight is not None:
                raise ValueError(f"{name}: GeneralizedDiceLoss sets its own class_weight.")

    def _overlaps(self) -> list[tuple[Array, Any]]:
        x = self.overlap
        return [*zip(x.coefficients, x.terms, strict=True)] if isinstance(x, Sum) else [(1, x)]


class _DiceAndTerm(_OfRegions):
    jaccard: bool = option(default=False, kw_only=True)
    smooth: Param = param(default=1e-5, ge=0, kw_only=True)
    lambda_dice: Param = param(default=1.0, ge=0, kw_only=True)

    def _overlaps(self) -> list[tuple[Array, Any]]:
        return [(self.lambda_dice, (JaccardLoss if self.jaccard else DiceLoss)(self.smooth / 2))]


def _mean_of(pixels: _Pixels, order: int, factor: Array, loss: Pointwise, weight: Array) -> Array:
    """A factor times the mean of an elementwise loss, or a derivative of that."""
    xp, factor = pixels.xp, factor * pixels.inverse(pixels.of_sample(weight))
    terms = loss.elementwise(xp, pixels.logits, pixels.target, order=order)
    terms = times(xp, weight * pixels.class_weight, terms)
    return factor * terms if order else times(xp, factor, pixels.of_sample(terms))


class DiceCELoss(_DiceAndTerm):
    r"""`Segmentation` with the Dice loss, plus the mean cross-entropy of each sample's pixels.

    Use it as the first choice for segmentation. The defaults are those of MONAI's class with
    `softmax=True, to_onehot_y=True`. The target is labels or masks, as for `Segmentation`.

    $$ \ell = \lambda_\text{Dice}\, \ell_\text{Dice}
       - \lambda_\text{CE} \frac{1}{n} \sum w\, t \log p $$

    Here n is the number of the sample's pixels, or with class weights Σ w t.

    Args:
        lambda_ce: The factor of the cross-entropy.
        axis: The axes of the pixels. By default all but the first and the classes'.
        sigmoid: Whether p = σ(x). The second term is then the mean logistic loss.
        include_background: Whether class 0 is in the Dice loss. It is always in the second term.
        batch: Whether the whole batch is one sample.
        class_weight: The weight w of each class in both terms, the background included.
        ignore_index: A label that masks its pixel.
        class_axis: The axis of the classes.
        jaccard: Whether the Jaccard loss takes the Dice loss's place.
        smooth: What is added to twice the overlap, and to the sum of the two sizes.
        lambda_dice: The factor of the Dice loss.

    Examples:
        >>> xploss.DiceCELoss(smooth=0)([[[0.0, 0.0], [0.0, 0.0]]], [[0, 1]])
        np.float64(1.1931471805599454)

    References:
        Isensee et al. (2021), nnU-Net: a self-configuring method for deep learning-based biomedical
        image segmentation.
    """

    lambda_ce: Param = param(default=1.0, ge=0, kw_only=True)

    def _other_term(self, pixels: _Pixels, order: int) -> Array:
        if self.sigmoid:
            return _mean_of(pixels, order, self.lambda_ce, BCEWithLogitsLoss(), pixels.weight)
        xp, (factor, mass) = pixels.xp, self._mass(pixels)
        if order == 0:
            total = pixels.of_sample(times(xp, mass, -pixels.link.log_probability))
            return times(xp, factor, total)
        return factor * pixels.of_pixel(mass) * pixels.p * pixels.complement

    def _slope(self, pixels: _Pixels, by_p: Array) -> Array:
        if self.sigmoid:
            return super()._slope(pixels, by_p)
        factor, mass = self._mass(pixels)
        return pixels.to_logits(by_p, pull=factor * mass)

    def _mass(self, pixels: _Pixels) -> tuple[Array, Array]:
        """λ / n, and w · t."""
        mass = pixels.weight * pixels.class_weight * pixels.target
        if self.class_weight is None:
            count = self.max_over(pixels.xp, pixels.of_class(pixels.weight), "class_axis")
        else:
            count = pixels.of_sample(mass)
        return self.lambda_ce * pixels.inverse(count), mass


class DiceFocalLoss(_DiceAndTerm):
    r"""`Segmentation` with the Dice loss, plus the mean `BinaryFocalLoss` of each sample's logits.

    Use it for segmentation where nearly all pixels are easy. The defaults are those of MONAI's
    class with `softmax=True, to_onehot_y=True`. As there, the focal term takes the sigmoid of each
    logit, even beside a softmax. The target is labels or masks, as for `Segmentation`.

    $$ \ell = \lambda_\text{Dice}\, \ell_\text{Dice}
       + \lambda_\text{focal} \operatorname{mean}(w\, \ell_\text{focal}) $$

    Args:
        gamma: How sharply the focal term scales down good predictions.
        alpha: Its weight for a positive element, if any.
        lambda_focal: The factor of the focal term.
        axis: The axes of the pixels. By default all but the first and the classes'.
        sigmoid: Whether the Dice loss takes σ(x) in place of the softmax.
        include_background: Whether class 0 is in the two terms. It is always in the softmax.
        batch: Whether the whole batch is one sample.
        class_weight: The weight w of each class in both terms, the background included.
        ignore_index: A label that masks its pixel.
        class_axis: The axis of the classes.
        jaccard: Whether the Jaccard loss takes the Dice loss's place.
        smooth: What is added to twice the overlap, and to the sum of the two sizes.
        lambda_dice: The factor of the Dice loss.

    Examples:
        >>> xploss.DiceFocalLoss(smooth=0)([[[0.0, 0.0], [0.0, 0.0]]], [[0, 1]]).round(6)
        np.float64(0.673287)

    References:
        Zhu et al. (2019), AnatomyNet: deep learning for fast and fully automated whole-volume
        segmentation of head and neck anatomy.
    """

    gamma: Param = param(default=2.0, ge=0, kw_only=True)
    alpha: Param | None = param(default=None, ge=0, le=1, kw_only=True)
    lambda_focal: Param = param(default=1.0, ge=0, kw_only=True)

    def _other_term(self, pixels: _Pixels, order: int) -> Array:
        focal = BinaryFocalLoss(gamma=self.gamma, alpha=self.alpha)
        return _mean_of(pixels, order, self.lambda_focal, focal, pixels.counted)
