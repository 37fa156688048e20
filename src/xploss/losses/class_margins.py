"""Losses of the angles between embeddings and each class's weight, with a margin for the label."""

import math
from typing import ClassVar

from xploss._loss import AllPairs, ClassTarget, Comparison, Input, Multiclass, Pairs, param
from xploss.special import Softmax, log_softmax
from xploss.typing import Array, Namespace, Param

__all__ = ["ArcFaceLoss", "CosFaceLoss"]


class _CosineMargin(Multiclass):
    """The cross-entropy of a row of cosines, of which the label's is first made smaller."""

    margin: Param = param(default=0.0)
    scale: Param = param(default=1.0)

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        return -target.expect(log_softmax(xp, self._logits(xp, pred, target)))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        softmax = Softmax(xp, self._logits(xp, pred, target))
        own = -target.expect(softmax.complement) * self._lowered(xp, target.expect(pred))[1]
        return self.scale * xp.where(target.is_label, own, softmax.probability)

    def _logits(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        own, _ = self._lowered(xp, target.expect(pred))
        return self.scale * xp.where(target.is_label, own, pred)

    def _lowered(self, xp: Namespace, cosine: Array) -> tuple[Array, Array]:
        """What takes the place of the label's cosine, and its derivative."""
        return cosine - self.margin, 1.0


class _AngularMargin(_CosineMargin):
    def _lowered(self, xp: Namespace, cosine: Array) -> tuple[Array, Array]:
        along, across = xp.cos(self.margin), xp.sin(self.margin)
        # At an angle of 0 the slope is infinite, and the cosine's own gradient is 0.
        square = (1 - cosine) * (1 + cosine)
        sine = xp.sqrt(xp.where(square > 0, square, 1.0))
        turned = cosine * along - xp.where(square > 0, sine * across, 0.0)
        slope = along + xp.where(square > 0, cosine / sine * across, 0.0)
        beyond = cosine < -along
        return xp.where(beyond, cosine - self.margin * across, turned), xp.where(beyond, 1.0, slope)


_COSINE_MARGIN, _ANGULAR_MARGIN = _CosineMargin(), _AngularMargin()


class _OfClasses(AllPairs):
    temperature: ClassVar[float] = 1.0  # type: ignore[misc]
    inputs: ClassVar[tuple[Input, ...]] = (
        Input("embeddings", axes=("samples", "features")),
        Input("weight", predicted=True, axes=("classes", "features")),
        Input("labels", integer=True, axes=("samples",)),
    )

    def _compared_by(self, loss: Multiclass, pairs: Pairs) -> list[Comparison]:
        labels = {"target": pairs.inputs["labels"]}
        return [Comparison(loss, "embeddings", "weight", operands=labels)]


class ArcFaceLoss(_OfClasses):
    r"""The cross-entropy of the cosines to each class, with a margin added to the label's angle.

    Use it to train embeddings that tell apart very many classes, such as faces. `embeddings` has
    shape `(N, D)`, `weight` has a row for each class as in `nn.Linear`, and `labels` has shape
    `(N,)`. With θ the angle between an embedding and a row of `weight`:

    $$ \ell = -\log \frac{\exp(s \cos(\theta_y + m))}
       {\exp(s \cos(\theta_y + m)) + \sum_{c \ne y} \exp(s \cos \theta_c)} $$

    Beyond θ = π − m, where that cosine would rise again, cos θ − m sin m takes its place.

    Args:
        margin: m, in radians.
        scale: s.
        block_size: The most rows of cosines that exist at once. By default some hundreds.

    Examples:
        >>> loss = xploss.ArcFaceLoss(margin=0.5, scale=2.0)
        >>> round(float(loss([[3.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]], [0])), 4)
        0.1595

    References:
        Deng, Guo, Xue and Zafeiriou (2019), ArcFace: additive angular margin loss for deep face
        recognition.
    """

    margin: Param = param(default=0.5, ge=0, lt=math.pi)
    scale: Param = param(default=64.0, gt=0)

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        return self._compared_by(_ANGULAR_MARGIN, pairs)


class CosFaceLoss(_OfClasses):
    r"""The cross-entropy of the cosines to each class, with a margin taken from the label's.

    Use it like `ArcFaceLoss`, whose inputs it takes.

    $$ \ell = -\log \frac{\exp(s (\cos \theta_y - m))}
       {\exp(s (\cos \theta_y - m)) + \sum_{c \ne y} \exp(s \cos \theta_c)} $$

    Args:
        margin: m.
        scale: s.
        block_size: The most rows of cosines that exist at once. By default some hundreds.

    Examples:
        >>> loss = xploss.CosFaceLoss(margin=0.5, scale=2.0)
        >>> round(float(loss([[3.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]], [0])), 4)
        0.3133

    References:
        Wang et al. (2018), CosFace: large margin cosine loss for deep face recognition.
    """

    margin: Param = param(default=0.35, ge=0)
    scale: Param = param(default=64.0, gt=0)

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        return self._compared_by(_COSINE_MARGIN, pairs)
