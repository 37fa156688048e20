"""Losses for a class, or several, at each pixel, from logits."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, cast

from xploss._loss.fields import clean, integer, option, optional_integer, param
from xploss._loss.loss import Loss
from xploss._loss.shapes import Pooled
from xploss._plan.declarations import PROBABILITY, Input, Parameter
from xploss._plan.definition import Definition
from xploss._plan.hooks import evaluate
from xploss._plan.request import HESSIAN, VALUE, gradient_of
from xploss._plan.spec import Spec
from xploss.losses.binary import BCEWithLogitsLoss, BinaryFocalLoss
from xploss.losses.overlap import DiceLoss, GeneralizedDiceLoss, JaccardLoss, TverskyLoss, _Overlap
from xploss.special import Logistic, times
from xploss.special._rows import _below_peak
from xploss.typing import Array, Namespace, Param

__all__ = ["DiceCELoss", "DiceFocalLoss", "Segmentation"]

_SLOPE = gradient_of("pred")


class _Pixels:
    """A sample's logits, as the probability p of each class at each pixel.

    Attributes:
        counted: The weight of each element, or 0 for a background that is left out.
        class_weight: That of the element's class, or 1.
    """

    def __init__(
        self, xp: Namespace, loss: "_FromLogits", x: Array, t: Array, weight: Array, *place: Array
    ) -> None:
        self.xp, self.loss, self.logits, self.target, self.weight = xp, loss, x, t, weight
        self.counted = xp.where(place[0] == 0, 0.0, weight) if place else weight
        self.class_weight = 1 if loss.class_weight is None else loss.class_weight
        if loss.sigmoid:
            logistic = Logistic(xp, x)
            self.p, self.complement = logistic.probability, logistic.complement
            return
        x = xp.where(weight == 0, float(xp.finfo(x.dtype).min), x)
        self._shifted = _below_peak(xp, x, loss.max_over(xp, x, "class_axis"))
        self._total = self.of_pixel(exp := xp.exp(self._shifted))
        self.p = exp / self._total
        self.complement = 1 - self.p

    @property
    def surprisal(self) -> Array:
        """−log p, for a softmax."""
        return self.xp.log(self._total) - self._shifted

    def of_pixel(self, x: Array) -> Array:
        return self.loss.sum_over(self.xp, x, "class_axis")

    def of_class(self, x: Array) -> Array:
        return self.loss.sum_over(self.xp, x, "axis")

    def of_sample(self, x: Array) -> Array:
        return self.of_pixel(self.of_class(x))

    def inverse(self, total: Array) -> Array:
        """1 / total, or 1 where nothing was counted."""
        return 1 / self.xp.where(total == 0, 1.0, total)

    def to_logits(self, slope: Array) -> Array:
        """A derivative for p, as one for the logits."""
        if self.loss.sigmoid:
            return self.p * self.complement * slope
        return self.p * (slope - self.of_pixel(self.p * slope))


class _Regions:
    """The mean of the overlap loss over a sample's classes, and its derivatives."""

    def __init__(self, pixels: _Pixels, loss: TverskyLoss) -> None:
        xp, self._pixels, self._loss = pixels.xp, pixels, loss
        self._pools_classes = isinstance(loss, GeneralizedDiceLoss)
        total = pixels.of_sample if self._pools_classes else pixels.of_class
        self._overlap = _Overlap(xp, loss, pixels.p, pixels.target, pixels.counted, total)
        self._share, self.value = 1, self._overlap.value
        if not self._pools_classes:
            present = xp.astype(pixels.of_class(pixels.counted) > 0, pixels.p.dtype)
            self._share = present * pixels.inverse(pixels.of_pixel(present))
            if pixels.loss.class_weight is not None:
                self._share = self._share * pixels.loss.max_over(xp, pixels.class_weight, "axis")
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
    """A subclass gives the `overlap`, as a loss of probabilities."""

    sigmoid: bool = option(default=False, kw_only=True)
    include_background: bool = option(default=True, kw_only=True)
    batch: bool = option(default=False, kw_only=True)
    class_weight: Param | None = param(default=None, ge=0, per_class=True, kw_only=True)
    ignore_index: int | None = option(default=None, convert=optional_integer, kw_only=True)
    class_axis: int = option(default=-1, convert=integer, kw_only=True)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", PROBABILITY, classes=True),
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
    def _takes_places(self) -> bool:  # type: ignore[override]
        return not self.include_background

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)
        # Each element has the sample's value.
        return xp.max(self._value(pixels, self._regions(pixels)), axis=-1, keepdims=True)

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)
        return self._slope(pixels, self._regions(pixels))

    def second_derivative(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)
        return self._curvature(pixels, self._regions(pixels))

    def _regions(self, pixels: _Pixels) -> _Regions:
        return _Regions(pixels, cast(Any, self).overlap)

    def _value(self, pixels: _Pixels, regions: _Regions) -> Array:
        return regions.value

    def _slope(self, pixels: _Pixels, regions: _Regions) -> Array:
        return pixels.to_logits(regions.by_p)

    def _curvature(self, pixels: _Pixels, regions: _Regions) -> Array:
        return regions.curvature()


class _WithOverlap(Definition):
    """Makes the class of the field `overlap` an option, and its parameters the loss's own."""

    def __post_init__(self: Any) -> None:
        name, overlap = type(self).__name__, self.overlap
        if getattr(type(overlap), "formula", None) is not TverskyLoss.formula:
            raise TypeError(
                f"{name}: overlap is {overlap!r}, but must be a DiceLoss, JaccardLoss, TverskyLoss "
                "or GeneralizedDiceLoss, such as xploss.DiceLoss()."
            )
        for key, default in (("axis", None), ("class_axis", -1), ("reduction", "mean")):
            if getattr(overlap, key, default) != default:
                raise ValueError(f"{name}: give {key} to {name} itself, and not to its overlap.")
        if isinstance(overlap, GeneralizedDiceLoss) and self.class_weight is not None:
            raise ValueError(f"{name}: GeneralizedDiceLoss sets its own class_weight.")

        options: list[Any] = []
        parameters: list[Any] = []
        for key, declared in self._declared.items():
            if key == "overlap":
                options.append((type(overlap), tuple(overlap._spec.options.values())))
            else:
                value = clean(declared, f"{name}: {key}", getattr(self, key))
                (parameters if isinstance(declared, Parameter) else options).append(value)
        self._assemble(Spec.of(type(self), tuple(options)), (*parameters, *overlap._parameters))

    @classmethod
    def _operands_for(
        cls, options: Mapping[str, Any]
    ) -> tuple[tuple[Input, ...], dict[str, Parameter]]:
        inputs, own = super()._operands_for(options)
        return inputs, own | Spec.of(*options["overlap"]).parameters

    def _assemble(self, spec: Spec, parameters: tuple[Any, ...]) -> Self:
        super()._assemble(spec, parameters)
        inner = Spec.of(*spec.options["overlap"])
        overlap = inner.bind([getattr(self, name) for name in inner.parameters])
        object.__setattr__(self, "overlap", overlap)
        return self


class Segmentation(_WithOverlap, _FromLogits):
    r"""An overlap loss for each class, from logits and labels, averaged over the classes.

    Use it for segmentation into several classes. The target is integer labels, which may keep a
    class axis of length 1, or a mask for each class. With p = softmax(x) at each pixel:

    $$ \ell = \frac{1}{C} \sum_c w_c \operatorname{overlap}(p_c, t_c) $$

    A `GeneralizedDiceLoss` instead gives one overlap for all the classes. A `where` with the shape
    of the labels masks pixels.

    Args:
        overlap: A `DiceLoss`, `JaccardLoss`, `TverskyLoss` or `GeneralizedDiceLoss`.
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

    overlap: Loss = option(default=DiceLoss())

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed, which may be parameters of its overlap."""
        overlap = changes.pop("overlap", self.overlap)
        names = changes.keys() & self.overlap._spec.parameters.keys()
        inner = {name: changes.pop(name) for name in names}
        return super().replace(overlap=overlap.replace(**inner) if inner else overlap, **changes)


_DICE, _JACCARD, _LOGISTIC, _FOCAL = (
    cls()._spec for cls in (DiceLoss, JaccardLoss, BCEWithLogitsLoss, BinaryFocalLoss)
)


class _DiceAndTerm(_FromLogits):
    """A subclass gives a `_term` for each element, which is already divided by its count."""

    jaccard: bool = option(default=False, kw_only=True)
    smooth: Param = param(default=1e-5, ge=0, kw_only=True)
    lambda_dice: Param = param(default=1.0, ge=0, kw_only=True)

    def _regions(self, pixels: _Pixels) -> _Regions:
        overlap = (_JACCARD if self.jaccard else _DICE).bind([self.smooth / 2])
        return _Regions(pixels, cast(TverskyLoss, overlap))

    def _value(self, pixels: _Pixels, regions: _Regions) -> Array:
        factor, terms = self._term(pixels, VALUE)
        return self.lambda_dice * regions.value + times(pixels.xp, factor, pixels.of_sample(terms))

    def _slope(self, pixels: _Pixels, regions: _Regions) -> Array:
        factor, terms = self._term(pixels, _SLOPE)
        return self.lambda_dice * pixels.to_logits(regions.by_p) + factor * terms

    def _curvature(self, pixels: _Pixels, regions: _Regions) -> Array:
        factor, terms = self._term(pixels, HESSIAN)
        return self.lambda_dice * regions.curvature() + factor * terms

    def _term(self, pixels: _Pixels, output: str) -> tuple[Array, Array]:
        """A factor for the sample, and each element's term or one of that term's derivatives."""
        raise NotImplementedError


def _mean_of(
    pixels: _Pixels, output: str, spec: Spec, parameters: Iterable[Array], weight: Array
) -> tuple[Array, Array]:
    """The two parts of the mean of an elementwise loss."""
    terms = evaluate(spec.bind(parameters), output, pixels.xp, (pixels.logits, pixels.target))
    terms = times(pixels.xp, weight * pixels.class_weight, terms)
    return pixels.inverse(pixels.of_sample(weight)), terms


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

    def _term(self, pixels: _Pixels, output: str) -> tuple[Array, Array]:
        if self.sigmoid:
            factor, terms = _mean_of(pixels, output, _LOGISTIC, (None, None), pixels.weight)
            return self.lambda_ce * factor, terms
        factor, mass = self._mass(pixels)
        if output == VALUE:
            return factor, times(pixels.xp, mass, pixels.surprisal)
        return factor, pixels.of_pixel(mass) * pixels.p * pixels.complement

    def _slope(self, pixels: _Pixels, regions: _Regions) -> Array:
        if self.sigmoid:
            return super()._slope(pixels, regions)
        # Both terms share one sum for each pixel, since that is stored.
        factor, mass = self._mass(pixels)
        slope, pull = self.lambda_dice * regions.by_p, factor * mass
        return pixels.p * (slope - pixels.of_pixel(pixels.p * slope - pull)) - pull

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

    def _term(self, pixels: _Pixels, output: str) -> tuple[Array, Array]:
        factor, terms = _mean_of(pixels, output, _FOCAL, (self.gamma, self.alpha), pixels.counted)
        return self.lambda_focal * factor, terms
