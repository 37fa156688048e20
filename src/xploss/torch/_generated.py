"""Written by tools/generate_adapters.py from the loss classes. Do not edit."""

from types import MappingProxyType
from typing import Literal

from torch import Tensor, nn

from xploss import losses
from xploss._loss.loss import Loss
from xploss.torch import _conventions
from xploss.torch._module import _Module
from xploss.typing import Array, Param, Reduction

__all__ = [
    "AFTLoss",
    "ArcFaceLoss",
    "AsymmetricLoss",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BinaryFocalLoss",
    "BoxIoU3DLoss",
    "BoxIoULoss",
    "CLIPLoss",
    "CTCLoss",
    "CapsuleMarginLoss",
    "CategoricalCrossEntropyLoss",
    "CauchyLoss",
    "CharbonnierLoss",
    "ClippedPolicyLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "CosineEmbeddingLoss",
    "CosineLoss",
    "CoxLoss",
    "CrossEntropyLoss",
    "DPOLoss",
    "DWDLoss",
    "DiceCELoss",
    "DiceFocalLoss",
    "DiceLoss",
    "DistillationLoss",
    "EnsembleCRPSLoss",
    "EpsilonInsensitiveLoss",
    "ExpectileLoss",
    "ExponentialLoss",
    "FocalLoss",
    "GammaLoss",
    "GaussianNLLLoss",
    "GeneralizedCrossEntropyLoss",
    "GeneralizedDiceLoss",
    "GeneralizedKLLoss",
    "HalfSumSquaredErrorLoss",
    "HingeEmbeddingLoss",
    "HingeLoss",
    "HuberLoss",
    "InfoNCELoss",
    "JaccardLoss",
    "JensenShannonLoss",
    "KLDivLoss",
    "L1Loss",
    "LaplaceNLLLoss",
    "ListMLELoss",
    "ListwiseSoftmaxLoss",
    "LogCoshLoss",
    "LovaszSoftmaxLoss",
    "LpLoss",
    "MAPELoss",
    "MSELoss",
    "MSLELoss",
    "MarginLoss",
    "MarginRankingLoss",
    "ModifiedHuberLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "MulticlassHingeLoss",
    "MulticlassPerceptronLoss",
    "NLLLoss",
    "NTXentLoss",
    "NegativeBinomialNLLLoss",
    "NormalCRPSLoss",
    "NormalNLLLoss",
    "OrdinalLoss",
    "PairwiseLogisticLoss",
    "PerceptronLoss",
    "PeriodicLoss",
    "PoissonNLLLoss",
    "PolyLoss",
    "PseudoHuberLoss",
    "QuantileLoss",
    "RMSELoss",
    "SSIMLoss",
    "ScaleInvariantLogLoss",
    "Segmentation",
    "SigLIPLoss",
    "SigmoidMarginLoss",
    "SmoothHingeLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "SparsemaxLoss",
    "SquaredEpsilonInsensitiveLoss",
    "SquaredHingeLoss",
    "StudentTNLLLoss",
    "SumSquaredErrorLoss",
    "SupConLoss",
    "TripletMarginLoss",
    "TukeyLoss",
    "TverskyLoss",
    "TweedieLoss",
    "WassersteinCriticLoss",
]


class AFTLoss(_Module):
    r"""The negative log-likelihood of a censored time, in the accelerated failure time model.

    Use it to predict how long something takes, when some have not happened yet. It takes
    `pred, lower, upper`, and the logarithm of the time is pred + σZ. Equal bounds are an observed
    time. `upper` is ∞ if the event is still to come, and `lower` is 0 if it came before `upper`.
    Bounds in the wrong order give NaN. With z(t) = (log t − pred) / σ, and Z's density f and
    distribution function F:

    $$ \ell = -\log \frac{f(z(t))}{\sigma t} \qquad \text{or} \qquad
    \ell = -\log \big( F(z(\text{upper})) - F(z(\text{lower})) \big) $$

    Args:
        aft_loss_distribution: That of Z: `"normal"`, `"logistic"` or `"extreme"`, for log-normal,
            log-logistic and Weibull times.
        aft_loss_distribution_scale: σ.
    """

    _loss_class = losses.AFTLoss

    aft_loss_distribution: Literal["normal", "logistic", "extreme"]
    aft_loss_distribution_scale: Param
    reduction: Reduction

    def __init__(
        self,
        aft_loss_distribution: Literal["normal", "logistic", "extreme"] = "normal",
        aft_loss_distribution_scale: Param = 1.0,
        *,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(
            aft_loss_distribution=aft_loss_distribution,
            aft_loss_distribution_scale=aft_loss_distribution_scale,
            reduction=reduction,
        )

    def forward(
        self,
        input: Tensor,
        lower: Array,
        upper: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, lower, upper), sample_weight, where)


class ArcFaceLoss(_Module):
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
    """

    _loss_class = losses.ArcFaceLoss

    margin: Param
    scale: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        margin: Param = 0.5,
        scale: Param = 64.0,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(margin=margin, scale=scale, reduction=reduction, block_size=block_size)

    def forward(
        self,
        embeddings: Tensor,
        weight: Array,
        labels: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((embeddings, weight, labels), sample_weight, where)


class AsymmetricLoss(_Module):
    r"""A focal loss that turns down negative labels more than positive ones, and drops easy ones.

    Use it for multi-label classification with few positives in each row. It takes logits x, with
    p = σ(x). The default reduction sums each sample's labels, and averages over the samples.

    $$ \ell = -t\,(1 - p)^{\gamma_+} \log p - (1 - t)\, m^{\gamma_-} \log(1 - m), \qquad
       m = \max(p - \text{clip}, 0) $$

    Args:
        gamma_neg: How sharply γ₋ the easy negatives are scaled down.
        gamma_pos: How sharply γ₊ the easy positives are.
        clip: The probability below which a negative costs nothing.
    """

    _loss_class = losses.AsymmetricLoss

    gamma_neg: Param
    gamma_pos: Param
    clip: Param
    reduction: Reduction

    def __init__(
        self,
        gamma_neg: Param = 4.0,
        gamma_pos: Param = 1.0,
        clip: Param = 0.05,
        *,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__(gamma_neg=gamma_neg, gamma_pos=gamma_pos, clip=clip, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class BCELoss(_Module, nn.BCELoss):
    r"""The cross-entropy between a target probability and a predicted one.

    Use it where a model gives probabilities and no logits. `BCEWithLogitsLoss` is more accurate
    for confident predictions, which a probability rounds to 1.

    $$ \ell = -t \log p - (1 - t) \log(1 - p) $$

    As in torch, each logarithm is at least −100, and in the gradient (p − t) / p(1 − p) the
    denominator is at least 1e-12. The second derivative is that gradient's slope.

    A drop-in for `torch.nn.BCELoss`, with its arguments and defaults.
    `weight` multiplies the terms, and does not change the mean's denominator.
    """

    _loss_class = _conventions.BCELoss
    _torch_buffers = MappingProxyType({"weight": "weight"})

    weight: Param | None
    reduction: Reduction

    def __init__(self, weight: Param | None = None, reduction: Reduction = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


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
        super().__init__(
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
        return self._loss_value((input, target), sample_weight, where)


class BinaryFocalLoss(_Module):
    r"""The logistic loss, scaled down where the prediction is already good.

    Use it where easy negatives far outnumber the positives, as in dense object detection. It takes
    logits x, and p = σ(x). It is not convex. It pulls p toward one half, so read the probability
    of the event from `inverse_link`.

    $$ \ell = -\left(\alpha t + (1 - \alpha)(1 - t)\right) \left(t (1 - p) + (1 - t) p\right)^\gamma
       \left(t \log p + (1 - t) \log(1 - p)\right) $$

    Args:
        gamma: How sharply good predictions are scaled down. At 0 they are not.
        alpha: The weight α of the positive class. With None, the first factor is left out.
    """

    _loss_class = losses.BinaryFocalLoss

    gamma: Param
    alpha: Param | None
    reduction: Reduction

    def __init__(
        self, gamma: Param = 2.0, alpha: Param | None = None, *, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(gamma=gamma, alpha=alpha, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class BoxIoU3DLoss(_Module):
    r"""`BoxIoULoss` in three dimensions.

    Use it to regress boxes in a volume, such as a CT scan, whose edges are parallel to the axes.
    Each row is `(x1, y1, z1, x2, y2, z2)`: two opposite corners, in either order.

    $$ \ell = 1 - \frac{I}{U + \epsilon} + \text{penalty} $$

    Args:
        kind: `"iou"`, `"giou"` or `"diou"`, as in `BoxIoULoss`, with volumes in place of areas.
        eps: What is added to each denominator. Make it smaller than your smallest volume, as for
            coordinates from 0 to 1.
        axis: The axis of the six coordinates.
    """

    _loss_class = losses.BoxIoU3DLoss

    kind: Literal["iou", "giou", "diou"]
    eps: Param
    reduction: Reduction
    axis: int | str

    def __init__(
        self,
        kind: Literal["iou", "giou", "diou"] = "giou",
        eps: Param = 1e-07,
        *,
        reduction: Reduction = "mean",
        axis: int | str = -1,
    ) -> None:
        super().__init__(kind=kind, eps=eps, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class BoxIoULoss(_Module):
    r"""One minus the intersection over the union of two boxes, plus a term that draws them near.

    Use it to regress bounding boxes. Each row is `(x1, y1, x2, y2)`: two opposite corners, in
    either order. It is finite for equal, disjoint and empty boxes.

    $$ \ell = 1 - \frac{I}{U + \epsilon} + \text{penalty} $$

    Args:
        kind: `"iou"` has no penalty, and so no gradient for disjoint boxes. `"giou"` adds the share
            of the enclosing box that neither covers. `"diou"` adds the squared distance between the
            centres, over the enclosing box's squared diagonal. `"ciou"` also adds
            v² / (1 − IoU + v), where v = (2 Δθ / π)² and θ is the angle of a box's diagonal. Its
            gradient is the true one, where torchvision holds v / (1 − IoU + v) fixed.
        eps: What is added to each denominator.
        axis: The axis of the four coordinates.
    """

    _loss_class = losses.BoxIoULoss

    kind: Literal["iou", "giou", "diou", "ciou"]
    eps: Param
    reduction: Reduction
    axis: int | str

    def __init__(
        self,
        kind: Literal["iou", "giou", "diou", "ciou"] = "giou",
        eps: Param = 1e-07,
        *,
        reduction: Reduction = "mean",
        axis: int | str = -1,
    ) -> None:
        super().__init__(kind=kind, eps=eps, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class CLIPLoss(_Module):
    r"""The mean of `InfoNCELoss` in both directions.

    Use it to align two kinds of embedding, such as of images and their captions. Its inputs are
    those of `InfoNCELoss`. A key after the first N is a negative, but looks for no query.

    $$ \ell_i = -\frac12 \log \frac{\exp s_{ii}}{\sum_j \exp s_{ij}}
       - \frac12 \log \frac{\exp s_{ii}}{\sum_j \exp s_{ji}}, \quad
       s_{ij} = \frac{\cos(q_i, k_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.
    """

    _loss_class = losses.CLIPLoss

    temperature: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        temperature: Param = 0.07,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(temperature=temperature, reduction=reduction, block_size=block_size)

    def forward(
        self,
        queries: Tensor,
        keys: Array,
        key_ids: Array | None = None,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((queries, keys, key_ids), sample_weight, where)


class CTCLoss(_Module, nn.CTCLoss):
    r"""The negative log-likelihood of a label sequence, over all its alignments with the frames.

    Use it for speech or handwriting, where nobody marked when each label occurs. An alignment has
    one class for each frame, and spells the target once repeats are merged and blanks removed.

    $$ \ell = -\log \sum_{\pi \,\to\, \text{target}} \exp \sum_t \text{log\_probs}_{t,\pi_t} $$

    `log_probs` has shape (frames, samples, classes), or (frames, classes) for one sample. `targets`
    has a padded row for each sample, or all their labels end to end. What lies beyond a sample's
    `input_lengths` and `target_lengths` is ignored. The gradient is the true one for `log_probs`,
    whether or not they come from a log-softmax. A target that cannot fit its frames has an infinite
    loss and a gradient of 0.

    A drop-in for `torch.nn.CTCLoss`, with its arguments and defaults.

    Args:
        blank: The class of the blank.
        zero_infinity: Whether a target that cannot fit costs 0 instead.
        batch_first: Whether `log_probs` has shape (samples, frames, classes) instead.
        per_label: Whether each loss is divided by the length of its target. By default it is only
            under `reduction="mean"`, as in torch.
    """

    _loss_class = losses.CTCLoss

    blank: int
    reduction: Reduction
    zero_infinity: bool
    batch_first: bool
    per_label: bool | None

    def __init__(
        self,
        blank: int = 0,
        reduction: Reduction = "mean",
        zero_infinity: bool = False,
        *,
        batch_first: bool = False,
        per_label: bool | None = None,
    ) -> None:
        super().__init__(
            blank=blank,
            reduction=reduction,
            zero_infinity=zero_infinity,
            batch_first=batch_first,
            per_label=per_label,
        )

    def forward(
        self,
        log_probs: Tensor,
        targets: Array,
        input_lengths: Array,
        target_lengths: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value(
            (log_probs, targets, input_lengths, target_lengths), sample_weight, where
        )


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
    axis: int | str

    def __init__(
        self,
        m_plus: Param = 0.9,
        m_minus: Param = 0.1,
        lambda_: Param = 0.5,
        *,
        reduction: Reduction = "mean",
        axis: int | str = -1,
    ) -> None:
        super().__init__(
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
        return self._loss_value((input, target), sample_weight, where)


class CategoricalCrossEntropyLoss(_Module):
    r"""The cross-entropy between a target distribution and predicted probabilities.

    Use it when only probabilities are at hand. `CrossEntropyLoss` on the logits is more accurate.

    $$ \ell = -\sum_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right) \log p_c $$

    It is exact down to the smallest normal number. That number is added to a lower p, which keeps
    the value and the gradient finite at p = 0. Unlike Keras, it does not divide a row by its sum.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.CategoricalCrossEntropyLoss
    _class_axis_option = "axis"

    label_smoothing: Param | None
    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self,
        label_smoothing: Param | None = None,
        *,
        reduction: Reduction = "mean",
        axis: int | str = 1,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(
            label_smoothing=label_smoothing,
            reduction=reduction,
            axis=axis,
            ignore_index=ignore_index,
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
        return self._loss_value((input, target), sample_weight, where)


class CauchyLoss(_Module):
    r"""Quadratic near the target and logarithmic far away, so an outlier's pull fades.

    Use it when some targets are grossly wrong. It is not convex. With r = pred − target:

    $$ \ell = \log \left( 1 + \tfrac12 (r / \text{scale})^2 \right) $$

    Args:
        scale: The size of an ordinary error. The pull is strongest at √2 times this.
    """

    _loss_class = losses.CauchyLoss

    scale: Param
    reduction: Reduction

    def __init__(self, scale: Param = 1.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(scale=scale, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class CharbonnierLoss(_Module):
    r"""A smooth absolute error, which is `epsilon` and not 0 at a perfect fit.

    Use it for image restoration and optical flow, where the squared error blurs edges.

    $$ \ell = \sqrt{(\text{pred} - \text{target})^2 + \varepsilon^2} $$

    Args:
        epsilon: The size of error below which the kink is rounded off.
    """

    _loss_class = losses.CharbonnierLoss

    epsilon: Param
    reduction: Reduction

    def __init__(self, epsilon: Param = 0.001, *, reduction: Reduction = "mean") -> None:
        super().__init__(epsilon=epsilon, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class ClippedPolicyLoss(_Module):
    r"""The policy-gradient objective of PPO and GRPO, which stops rewarding a large change.

    Use it for reinforcement learning. Its inputs are each action's `log_prob`, its `old_log_prob`
    under the policy that drew it, and its `advantage` A, which may be one number for each sequence.
    Mask the prompt and the padding with `where`.

    $$ \ell = -\min\left(\rho A,\ \operatorname{clip}(\rho, 1 - \varepsilon_\text{low},
       1 + \varepsilon_\text{high})\, A\right), \qquad \rho = e^{x - x_\text{old}} $$

    Args:
        epsilon_low: How far the ratio ρ of a bad action may fall before its gradient stops.
        epsilon_high: How far that of a good action may rise.
    """

    _loss_class = losses.ClippedPolicyLoss

    epsilon_low: Param
    epsilon_high: Param
    reduction: Reduction

    def __init__(
        self, epsilon_low: Param = 0.2, epsilon_high: Param = 0.2, *, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(epsilon_low=epsilon_low, epsilon_high=epsilon_high, reduction=reduction)

    def forward(
        self,
        log_prob: Tensor,
        old_log_prob: Array,
        advantage: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((log_prob, old_log_prob, advantage), sample_weight, where)


class ContrastiveLoss(_Module):
    r"""Pulls similar vectors together, and pushes dissimilar ones a margin apart.

    Use it to train a Siamese network on pairs. Its inputs are the vectors `pred` and `other`, and
    a `target` y for each pair: 1 if they are similar, and 0 or −1 if not. At equal vectors the
    gradient is 0. The paper's loss is half of this one, and its labels are the other way round.

    $$ \ell = \begin{cases} \|x_1 - x_2\|^2 & y = 1 \\
       \max(0, m - \|x_1 - x_2\|)^2 & \text{otherwise} \end{cases} $$

    Args:
        margin: The distance m beyond which a dissimilar pair costs nothing.
        axis: The axis along each vector.
    """

    _loss_class = losses.ContrastiveLoss

    margin: Param
    reduction: Reduction
    axis: int | str

    def __init__(
        self, margin: Param = 1.0, *, reduction: Reduction = "mean", axis: int | str = -1
    ) -> None:
        super().__init__(margin=margin, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        other: Array,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, other, target), sample_weight, where)


class CosFaceLoss(_Module):
    r"""The cross-entropy of the cosines to each class, with a margin taken from the label's.

    Use it like `ArcFaceLoss`, whose inputs it takes.

    $$ \ell = -\log \frac{\exp(s (\cos \theta_y - m))}
       {\exp(s (\cos \theta_y - m)) + \sum_{c \ne y} \exp(s \cos \theta_c)} $$

    Args:
        margin: m.
        scale: s.
        block_size: The most rows of cosines that exist at once. By default some hundreds.
    """

    _loss_class = losses.CosFaceLoss

    margin: Param
    scale: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        margin: Param = 0.35,
        scale: Param = 64.0,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(margin=margin, scale=scale, reduction=reduction, block_size=block_size)

    def forward(
        self,
        embeddings: Tensor,
        weight: Array,
        labels: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((embeddings, weight, labels), sample_weight, where)


class CosineEmbeddingLoss(_Module, nn.CosineEmbeddingLoss):
    r"""Turns similar vectors towards each other, and dissimilar ones apart.

    Use it to learn embeddings that are compared by their cosine. Its inputs are the vectors `pred`
    and `other`, and a `target` y for each pair: 1 if they are similar, and −1 or 0 if not. If
    either vector is zero, the cosine and the gradient are 0.

    $$ \ell = \begin{cases} 1 - \cos(x_1, x_2) & y = 1 \\
       \max(0, \cos(x_1, x_2) - m) & \text{otherwise} \end{cases} $$

    A drop-in for `torch.nn.CosineEmbeddingLoss`, with its arguments and defaults.

    Args:
        margin: The cosine m below which a dissimilar pair costs nothing.
        axis: The axis along each vector.
    """

    _loss_class = losses.CosineEmbeddingLoss

    margin: Param
    reduction: Reduction
    axis: int | str

    def __init__(
        self, margin: Param = 0.0, reduction: Reduction = "mean", *, axis: int | str = -1
    ) -> None:
        super().__init__(margin=margin, reduction=reduction, axis=axis)

    def forward(
        self,
        input1: Tensor,
        input2: Array,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input1, input2, target), sample_weight, where)


class CosineLoss(_Module):
    r"""One minus the cosine of the angle between the prediction and the target.

    Use it where only a vector's direction matters. It is the same at every length, however small.
    If either vector is zero, the value is 1 and the gradient 0.

    $$ \ell = 1 - \frac{x \cdot t}{\|x\|\,\|t\|} $$

    Args:
        axis: The axis along each vector.
    """

    _loss_class = losses.CosineLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class CoxLoss(_Module):
    r"""The negative log partial likelihood of Cox's proportional hazards model.

    Use it for the time until an event, when some subjects leave before theirs. `pred` is each
    subject's log hazard, and `event` is 1 if the event happened at `time`, or 0 if observation
    ended then. The mean is over the events. It takes N log N time.

    $$ \ell = \sum_{i:\ \text{event}} \Big(\log \sum_{j:\ t_j \ge t_i} e^{x_j} - x_i\Big) $$

    `sample_weight` and `where` weigh and remove subjects, in the inner sum too. Two inputs are
    optional. With `strata`, which are integer ids, a subject is compared only with those of its own
    stratum. With `entry`, it is at risk only after that time. Those who have not yet entered are
    subtracted from each sum, so use float64 if their hazards dwarf the others'. The result is NaN
    if that leaves no digits, or if an event is not after its entry.

    Args:
        ties_method: How events at the same time share their sum. Efron's way is nearer to exact.
        axis: The axes along which subjects are compared, by default all. Any others are strata.
    """

    _loss_class = losses.CoxLoss

    ties_method: Literal["efron", "breslow"]
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        ties_method: Literal["efron", "breslow"] = "efron",
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
    ) -> None:
        super().__init__(ties_method=ties_method, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        time: Array,
        event: Array,
        strata: Array | None = None,
        entry: Array | None = None,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, time, event, strata, entry), sample_weight, where)


class CrossEntropyLoss(_Module, nn.CrossEntropyLoss):
    r"""The cross-entropy between a target distribution and the softmax of logits.

    Use it for classification into one of C classes. The target is integer labels, or a probability
    for each class. A logit of −∞ rules its class out.

    $$ \ell = -\sum_c w_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right)
       \log \operatorname{softmax}(x)_c $$

    A drop-in for `torch.nn.CrossEntropyLoss`, with its arguments and defaults.
    With a dense target, the mean is over the number of rows, whatever `weight` is.
    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        weight: The weight w of each class.
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        z_loss: The weight of a further term, (log Σ exp x)², which keeps the logits from drifting
            together. It is multiplied by the row's Σ w t.
        softcap: With a number c, each logit is first replaced by c · tanh(x / c), so that even −∞
            rules nothing out.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = _conventions.CrossEntropyLoss
    _torch_buffers = MappingProxyType({"weight": "class_weight"})
    _class_axis_option = "axis"

    weight: Param | None
    reduction: Reduction
    label_smoothing: Param
    axis: int | str
    z_loss: Param
    softcap: Param | None

    def __init__(
        self,
        weight: Param | None = None,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        label_smoothing: Param = 0.0,
        *,
        axis: int | str = 1,
        z_loss: Param = 0.0,
        softcap: Param | None = None,
    ) -> None:
        super().__init__(
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            axis=axis,
            z_loss=z_loss,
            softcap=softcap,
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
        return self._loss_value((input, target), sample_weight, where)


class DPOLoss(_Module):
    r"""Asks a policy to favour the chosen answer over the rejected one, more than a reference does.

    Use it to train on pairs of answers without a reward model. Its inputs are the log-probabilities
    of whole sequences: `chosen`, `rejected`, `reference_chosen` and `reference_rejected`.

    $$ \ell = -(1 - \varepsilon) \log \sigma(\beta z) - \varepsilon \log \sigma(-\beta z), \qquad
       z = (c - r) - (c_\text{ref} - r_\text{ref}) $$

    Args:
        beta: β. The larger it is, the nearer the policy stays to the reference.
        label_smoothing: The chance ε that a pair is labelled the wrong way round.
        loss_type: `"sigmoid"` for the formula above, `"hinge"` for max(0, 1 − βz), or `"ipo"` for
            (z − 1 / 2β)². The last two have no smoothing.
    """

    _loss_class = losses.DPOLoss

    beta: Param
    label_smoothing: Param
    loss_type: Literal["sigmoid", "hinge", "ipo"]
    reduction: Reduction

    def __init__(
        self,
        beta: Param = 0.1,
        label_smoothing: Param = 0.0,
        loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid",
        *,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(
            beta=beta, label_smoothing=label_smoothing, loss_type=loss_type, reduction=reduction
        )

    def forward(
        self,
        chosen: Tensor,
        rejected: Array,
        reference_chosen: Array,
        reference_rejected: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value(
            (chosen, rejected, reference_chosen, reference_rejected), sample_weight, where
        )


class DWDLoss(_Module):
    r"""Distance-weighted discrimination: a hinge in a = score · label, with a power-law tail.

    Use it with many more features than examples, where a support vector machine piles its examples
    onto the margin. The labels are ±1, and 0 counts as −1.

    $$ \ell = \begin{cases} 1 - a & a \le \frac{q}{q + 1} \\
       \frac{q^q}{(q + 1)^{q + 1}}\, a^{-q} & \text{otherwise} \end{cases} $$

    Args:
        q: The power of the tail. As it grows, the loss tends to `HingeLoss`.
    """

    _loss_class = losses.DWDLoss

    q: Param
    reduction: Reduction

    def __init__(self, q: Param = 1.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(q=q, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class DiceCELoss(_Module):
    r"""`Segmentation` with the Dice loss, plus the mean cross-entropy of each sample's pixels.

    Use it as the first choice for segmentation. The defaults are those of MONAI's class with
    `softmax=True, to_onehot_y=True`. The target is labels or masks, as for `Segmentation`.

    $$ \ell = \lambda_\text{Dice}\, \ell_\text{Dice}
       - \lambda_\text{CE} \frac{1}{n} \sum w\, t \log p $$

    Here n is the number of the sample's pixels, or with class weights Σ w t.

    The classes are on axis 1, or on axis 0 of an input without a batch.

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
    """

    _loss_class = losses.DiceCELoss
    _class_axis_option = "class_axis"

    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None
    sigmoid: bool
    include_background: bool
    batch: bool
    class_weight: Param | None
    ignore_index: int | None
    class_axis: int | str
    jaccard: bool
    smooth: Param
    lambda_dice: Param
    lambda_ce: Param

    def __init__(
        self,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
        sigmoid: bool = False,
        include_background: bool = True,
        batch: bool = False,
        class_weight: Param | None = None,
        ignore_index: int | None = None,
        class_axis: int | str = 1,
        jaccard: bool = False,
        smooth: Param = 1e-05,
        lambda_dice: Param = 1.0,
        lambda_ce: Param = 1.0,
    ) -> None:
        super().__init__(
            reduction=reduction,
            axis=axis,
            sigmoid=sigmoid,
            include_background=include_background,
            batch=batch,
            class_weight=class_weight,
            ignore_index=ignore_index,
            class_axis=class_axis,
            jaccard=jaccard,
            smooth=smooth,
            lambda_dice=lambda_dice,
            lambda_ce=lambda_ce,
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
        return self._loss_value((input, target), sample_weight, where)


class DiceFocalLoss(_Module):
    r"""`Segmentation` with the Dice loss, plus the mean `BinaryFocalLoss` of each sample's logits.

    Use it for segmentation where nearly all pixels are easy. The defaults are those of MONAI's
    class with `softmax=True, to_onehot_y=True`. As there, the focal term takes the sigmoid of each
    logit, even beside a softmax. The target is labels or masks, as for `Segmentation`.

    $$ \ell = \lambda_\text{Dice}\, \ell_\text{Dice}
       + \lambda_\text{focal} \operatorname{mean}(w\, \ell_\text{focal}) $$

    The classes are on axis 1, or on axis 0 of an input without a batch.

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
    """

    _loss_class = losses.DiceFocalLoss
    _class_axis_option = "class_axis"

    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None
    sigmoid: bool
    include_background: bool
    batch: bool
    class_weight: Param | None
    ignore_index: int | None
    class_axis: int | str
    jaccard: bool
    smooth: Param
    lambda_dice: Param
    gamma: Param
    alpha: Param | None
    lambda_focal: Param

    def __init__(
        self,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
        sigmoid: bool = False,
        include_background: bool = True,
        batch: bool = False,
        class_weight: Param | None = None,
        ignore_index: int | None = None,
        class_axis: int | str = 1,
        jaccard: bool = False,
        smooth: Param = 1e-05,
        lambda_dice: Param = 1.0,
        gamma: Param = 2.0,
        alpha: Param | None = None,
        lambda_focal: Param = 1.0,
    ) -> None:
        super().__init__(
            reduction=reduction,
            axis=axis,
            sigmoid=sigmoid,
            include_background=include_background,
            batch=batch,
            class_weight=class_weight,
            ignore_index=ignore_index,
            class_axis=class_axis,
            jaccard=jaccard,
            smooth=smooth,
            lambda_dice=lambda_dice,
            gamma=gamma,
            alpha=alpha,
            lambda_focal=lambda_focal,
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
        return self._loss_value((input, target), sample_weight, where)


class DiceLoss(_Module):
    r"""One minus the Dice coefficient: `TverskyLoss` with both prices at one half.

    Use it for segmentation when the region is small beside the background. Both inputs are
    probabilities. It pools all classes into one region; `Segmentation` takes each on its own.

    $$ \ell = 1 - \frac{2 \sum p\,t + 2s}{\sum p + \sum t + 2s} $$

    Args:
        smooth: The count s that is added to the overlap. At 0, two empty regions have loss 0.
        axis: The axes to sum over. By default all but the first, or the only one. Give the spatial
            axes for one loss per class.
    """

    _loss_class = losses.DiceLoss

    smooth: Param
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        smooth: Param = 1.0,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
    ) -> None:
        super().__init__(smooth=smooth, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class DistillationLoss(_Module):
    r"""The Kullback–Leibler divergence between the softmax of a teacher's logits and a student's.

    Use it to train a small model on the outputs of a large one. `pred` holds the student's logits
    and `target` the teacher's. Each row has one loss, so the mean is per token. A logit of −∞ rules
    its class out.

    $$ \ell = T^2 \sum_c q_c \log \frac{q_c}{p_c}, \qquad
       p = \operatorname{softmax}(x / T), \quad q = \operatorname{softmax}(t / T) $$

    Args:
        temperature: T, which flattens both distributions. The factor T² keeps the gradient's size.
        reverse: Whether p and q change places, so that the student seeks the teacher's modes.
        axis: The axis of the classes.
        softcap: If given as c, the student's logits x are first replaced by c · tanh(x / c).
        teacher_softcap: The same for the teacher's, except that −∞ still rules its class out.
    """

    _loss_class = losses.DistillationLoss

    temperature: Param
    reverse: bool
    reduction: Reduction
    axis: int | str
    softcap: Param | None
    teacher_softcap: Param | None

    def __init__(
        self,
        temperature: Param = 1.0,
        reverse: bool = False,
        *,
        reduction: Reduction = "mean",
        axis: int | str = -1,
        softcap: Param | None = None,
        teacher_softcap: Param | None = None,
    ) -> None:
        super().__init__(
            temperature=temperature,
            reverse=reverse,
            reduction=reduction,
            axis=axis,
            softcap=softcap,
            teacher_softcap=teacher_softcap,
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
        return self._loss_value((input, target), sample_weight, where)


class EnsembleCRPSLoss(_Module):
    r"""The continuous ranked probability score of M samples from a forecast.

    Use it for an ensemble, or any model that draws samples. It is least when they are spread as
    the target is, and for one member it is the absolute error, fair or not. It takes M log M time.

    $$ \ell = \frac1M \sum_i |x_i - y| - \frac1{2M^2} \sum_{i,j} |x_i - x_j| $$

    Equal members are ranked in their order, so the gradient can part them. A `where` of the
    prediction's shape leaves out missing members.

    Args:
        fair: Whether M(M − 1) replaces M², so that a small ensemble gains nothing by being narrow.
        axis: The axis of the members. The target lacks it.
    """

    _loss_class = losses.EnsembleCRPSLoss

    fair: bool
    reduction: Reduction
    axis: int | str

    def __init__(
        self, fair: bool = False, *, reduction: Reduction = "mean", axis: int | str = -1
    ) -> None:
        super().__init__(fair=fair, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class EpsilonInsensitiveLoss(_Module):
    r"""The part of the absolute error that exceeds a tolerance.

    Use it for support vector regression, or when small errors do not matter.

    $$ \ell = \max(0, |\text{pred} - \text{target}| - \varepsilon) $$

    Args:
        epsilon: The largest error that costs nothing.
    """

    _loss_class = losses.EpsilonInsensitiveLoss

    epsilon: Param
    reduction: Reduction

    def __init__(self, epsilon: Param = 0.1, *, reduction: Reduction = "mean") -> None:
        super().__init__(epsilon=epsilon, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class ExpectileLoss(_Module):
    r"""The squared error with a weight for each side, whose minimiser is an expectile.

    Use it as a smooth `QuantileLoss`, when too low and too high have different costs.
    With r = pred − target:

    $$ \ell = \begin{cases} \alpha r^2 & r < 0 \\ (1 - \alpha) r^2 & r \ge 0 \end{cases} $$

    Args:
        expectile_alpha: The level α, or a vector of Q levels. With a vector the prediction has
            shape `(..., Q)`, and the target may have shape `(...)`.
    """

    _loss_class = losses.ExpectileLoss

    expectile_alpha: Param
    reduction: Reduction

    def __init__(self, expectile_alpha: Param = 0.5, *, reduction: Reduction = "mean") -> None:
        super().__init__(expectile_alpha=expectile_alpha, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class ExponentialLoss(_Module):
    r"""The exponential of minus the agreement a = score · label.

    Use it for boosting on clean labels: it is what AdaBoost minimises. The labels are ±1, and 0
    counts as −1. The best score is half the log-odds.

    $$ \ell = e^{-a} $$
    """

    _loss_class = losses.ExponentialLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class FocalLoss(_Module):
    r"""The softmax cross-entropy, turned down on the samples that are already classified well.

    Use it on logits when easy samples far outnumber hard ones. With p = softmax(x):

    $$ \ell = -\alpha \sum_c w_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right)
       (1 - p_c)^\gamma \log p_c $$

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        alpha: One number that scales the loss.
        gamma: How strongly easy samples are turned down. 0 gives α times the cross-entropy.
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        class_weight: The weight w of each class.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.FocalLoss
    _class_axis_option = "axis"

    alpha: Param
    gamma: Param
    label_smoothing: Param | None
    class_weight: Param | None
    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self,
        alpha: Param = 0.25,
        gamma: Param = 2.0,
        label_smoothing: Param | None = None,
        class_weight: Param | None = None,
        *,
        reduction: Reduction = "mean",
        axis: int | str = 1,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(
            alpha=alpha,
            gamma=gamma,
            label_smoothing=label_smoothing,
            class_weight=class_weight,
            reduction=reduction,
            axis=axis,
            ignore_index=ignore_index,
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
        return self._loss_value((input, target), sample_weight, where)


class GammaLoss(_Module):
    r"""Half the deviance of a gamma distribution whose mean is μ = exp(pred).

    Use it for positive targets t whose spread grows in proportion to their mean, such as durations
    and costs. It is `TweedieLoss` with a power of 2, and 0 at a perfect fit.

    $$ \ell = \log \frac{\mu}{t} + \frac{t}{\mu} - 1 $$
    """

    _loss_class = losses.GammaLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class GaussianNLLLoss(_Module, nn.GaussianNLLLoss):
    r"""The negative log-likelihood of the target under a Gaussian: mean `pred`, variance `var`.

    Use it when the model predicts its own uncertainty. The variance is a third input, which may
    lack trailing axes or have axes of length 1. With v = max(var, ε):

    $$ \ell = \frac{1}{2} \left( \log v + \frac{(\text{pred} - \text{target})^2}{v} \right) $$

    As in torch, the gradient for a variance below the floor is the one at the floor, and not 0, so
    that a variance that has collapsed can recover.

    A drop-in for `torch.nn.GaussianNLLLoss`, with its arguments and defaults.

    Args:
        full: Whether to add the constant ½ log 2π.
        eps: The floor ε of the variance.
    """

    _loss_class = losses.GaussianNLLLoss

    eps: Param
    reduction: Reduction

    def __init__(
        self, *, full: bool = False, eps: Param = 1e-06, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(full=full, eps=eps, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        var: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target, var), sample_weight, where)


class GeneralizedCrossEntropyLoss(_Module):
    r"""A bounded loss between the cross-entropy, as q tends to 0, and 1 − p, at q = 1.

    Use it on logits when some labels are wrong: a sample that the model finds implausible pulls
    weakly. A dense target t takes the expectation over the labels. With p = softmax(x):

    $$ \ell = \sum_c t_c\, \frac{1 - p_c^{\,q}}{q} $$

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        q: The exponent. The larger it is, the less a wrong label matters.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.GeneralizedCrossEntropyLoss
    _class_axis_option = "axis"

    q: Param
    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self,
        q: Param = 0.5,
        *,
        reduction: Reduction = "mean",
        axis: int | str = 1,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(q=q, reduction=reduction, axis=axis, ignore_index=ignore_index)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class GeneralizedDiceLoss(_Module):
    r"""`DiceLoss` over all classes at once, each weighted by the inverse square of its volume.

    Use it for segmentation into classes of very different sizes. Both inputs are probabilities.

    $$ \ell = 1 - \frac{2 \sum_c w_c \sum p\,t + 2s}{\sum_c w_c \sum (p + t) + 2s},
       \qquad w_c = \left(\frac{V_{\min}}{V_c}\right)^2, \quad V_c = \sum t $$

    The rarest class that is present has weight 1, and so has a class that is absent.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        smooth: The count s, in elements of the rarest class. At 0 this is the paper's loss.
        axis: The axes to sum over within a class. By default all but the first and the classes'.
        class_axis: The axis of the classes.
    """

    _loss_class = losses.GeneralizedDiceLoss
    _class_axis_option = "class_axis"

    smooth: Param
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None
    class_axis: int | str

    def __init__(
        self,
        smooth: Param = 1.0,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
        class_axis: int | str = 1,
    ) -> None:
        super().__init__(smooth=smooth, reduction=reduction, axis=axis, class_axis=class_axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class GeneralizedKLLoss(_Module):
    r"""The Kullback–Leibler divergence between rows that need not sum to 1.

    Use it for intensities, spectra and non-negative matrix factorisation. The prediction x is a
    logarithm and the target t is not. Each term is half a Poisson deviance, so none is negative.

    $$ \ell = \sum_i t_i (\log t_i - x_i) - t_i + e^{x_i} $$

    Args:
        axis: The axis to sum over.
    """

    _loss_class = losses.GeneralizedKLLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class HalfSumSquaredErrorLoss(_Module, nn.MSELoss):
    r"""Half of `SumSquaredErrorLoss`, so that each sample's gradient is its residual.

    Use it where a method's step size assumes this scale: with C outputs it is C/2 times `MSELoss`.

    $$ L = \frac{1}{2N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$
    """

    _loss_class = losses.HalfSumSquaredErrorLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class HingeEmbeddingLoss(_Module, nn.HingeEmbeddingLoss):
    r"""Shrinks the distance of a similar pair, and raises that of a dissimilar one to a margin.

    Use it on distances x that you have computed yourself. The target y is 1 for a similar pair, and
    −1 or 0 for a dissimilar one.

    $$ \ell = \begin{cases} x & y = 1 \\ \max(0, m - x) & \text{otherwise} \end{cases} $$

    A drop-in for `torch.nn.HingeEmbeddingLoss`, with its arguments and defaults.

    Args:
        margin: The distance m beyond which a dissimilar pair costs nothing.
    """

    _loss_class = losses.HingeEmbeddingLoss

    margin: Param
    reduction: Reduction

    def __init__(self, margin: Param = 1.0, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class HingeLoss(_Module):
    r"""Linear in the agreement a = score · label up to a margin of 1, and 0 beyond it.

    Use it to train a support vector machine. The labels are ±1, and 0 counts as −1.

    $$ \ell = \max(0, 1 - a) $$
    """

    _loss_class = losses.HingeLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class HuberLoss(_Module, nn.HuberLoss):
    r"""Quadratic near the target and linear beyond `delta`, so outliers pull with bounded force.

    Use it when errors are mostly Gaussian but a few are gross. With r = pred − target:

    $$ \ell = \begin{cases} r^2 / 2 & |r| \le \delta \\
    \delta (|r| - \delta / 2) & |r| > \delta \end{cases} $$

    A drop-in for `torch.nn.HuberLoss`, with its arguments and defaults.

    Args:
        delta: The size of error at which the loss turns linear, and its slope from there on.
    """

    _loss_class = losses.HuberLoss

    reduction: Reduction
    delta: Param

    def __init__(self, reduction: Reduction = "mean", delta: Param = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class InfoNCELoss(_Module):
    r"""The cross-entropy of finding each query's own key among all the keys.

    Use it to train embeddings for retrieval. `queries` has shape `(N, D)` and `keys` `(M, D)`. Key
    i matches query i, and any keys after the first N are further negatives. A masked pair is no
    negative either, whereas `sample_weight` weighs only its query. The optional `key_ids` has an
    integer for each key, and a key with the id of a query's own key is no negative of that query.

    $$ \ell_i = -\log \frac{\exp s_{ii}}{\sum_j \exp s_{ij}}, \quad
       s_{ij} = \frac{\cos(q_i, k_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.
    """

    _loss_class = losses.InfoNCELoss

    temperature: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        temperature: Param = 0.07,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(temperature=temperature, reduction=reduction, block_size=block_size)

    def forward(
        self,
        queries: Tensor,
        keys: Array,
        key_ids: Array | None = None,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((queries, keys, key_ids), sample_weight, where)


class JaccardLoss(_Module):
    r"""One minus the intersection over the union: `TverskyLoss` with both prices at 1.

    Use it when the model is judged by IoU. Both inputs are probabilities.

    $$ \ell = 1 - \frac{\sum p\,t + s}{\sum p + \sum t - \sum p\,t + s} $$

    Args:
        smooth: The count s that is added above and below. At 0, two empty regions have loss 0.
        axis: The axes to sum over. By default all but the first, or the only one. Give the spatial
            axes for one loss per class.
    """

    _loss_class = losses.JaccardLoss

    smooth: Param
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        smooth: Param = 1.0,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
    ) -> None:
        super().__init__(smooth=smooth, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class JensenShannonLoss(_Module):
    r"""How far the softmaxes of a student's logits and a teacher's are from their mixture.

    Use it for distillation where the loss should stay bounded. `pred` holds the student's logits
    and `target` the teacher's. Each row has one loss, so the mean is per token.

    $$ \ell = \beta \sum_c q_c \log \frac{q_c}{m_c} + (1 - \beta) \sum_c p_c \log \frac{p_c}{m_c},
       \qquad m = \beta q + (1 - \beta) p $$

    Here p = softmax(x / T) and q = softmax(t / T). There is no factor T².

    Args:
        beta: The teacher's share β of the mixture. The loss vanishes at 0 and at 1, which are
            refused. TRL means `DistillationLoss` by 0, and its `reverse` by 1.
        temperature: T, which flattens both distributions.
        axis: The axis of the classes.
        softcap: If given as c, the student's logits x are first replaced by c · tanh(x / c).
        teacher_softcap: The same for the teacher's, except that −∞ still rules its class out.
    """

    _loss_class = losses.JensenShannonLoss

    beta: Param
    temperature: Param
    reduction: Reduction
    axis: int | str
    softcap: Param | None
    teacher_softcap: Param | None

    def __init__(
        self,
        beta: Param = 0.5,
        temperature: Param = 1.0,
        *,
        reduction: Reduction = "mean",
        axis: int | str = -1,
        softcap: Param | None = None,
        teacher_softcap: Param | None = None,
    ) -> None:
        super().__init__(
            beta=beta,
            temperature=temperature,
            reduction=reduction,
            axis=axis,
            softcap=softcap,
            teacher_softcap=teacher_softcap,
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
        return self._loss_value((input, target), sample_weight, where)


class KLDivLoss(_Module, nn.KLDivLoss):
    r"""The terms of the Kullback–Leibler divergence of log-probabilities x from a target t.

    Use it to match a distribution, as in distillation. The default reduction, `"batchmean"`, sums
    each sample's terms, which gives its divergence. One term alone may be negative.

    $$ \ell = t (\log t - x) $$

    A target of 0 adds 0, even where x is −∞.

    A drop-in for `torch.nn.KLDivLoss`, with its arguments and defaults.
    This class therefore has the default reduction `"mean"` instead.

    Args:
        log_target: Whether the target is given as log t.
    """

    _loss_class = losses.KLDivLoss

    reduction: Reduction
    log_target: bool

    def __init__(self, reduction: Reduction = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class L1Loss(_Module, nn.L1Loss):
    r"""The absolute error, whose minimiser is the median of the targets.

    Use it when the targets have outliers: every error pulls with the same force.

    $$ \ell = |\text{pred} - \text{target}| $$

    A drop-in for `torch.nn.L1Loss`, with its arguments and defaults.
    """

    _loss_class = losses.L1Loss

    reduction: Reduction

    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class LaplaceNLLLoss(_Module):
    r"""The negative log-likelihood of a Laplace distribution with a predicted median and scale.

    Use it in place of `NormalNLLLoss` when errors have outliers. Each row is (μ, log b).

    $$ \ell = \frac{|t - \mu|}{b} + \log 2 b $$

    Args:
        axis: The axis that holds the two parameters.
    """

    _loss_class = losses.LaplaceNLLLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class ListMLELoss(_Module):
    r"""The negative log-likelihood of a list's true order, if items are drawn by a softmax.

    Use it to learn a whole order. The target is each item's relevance, and items of equal
    relevance are ranked in their order in the list. Mask the padding of a short list with `where`.
    With the items in falling relevance:

    $$ \ell = \sum_i \Big(\log \sum_{j \ge i} e^{x_j} - x_i\Big) $$

    Args:
        axis: The axis along each list.
    """

    _loss_class = losses.ListMLELoss

    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self, *, reduction: Reduction = "mean", axis: int | str | tuple[int | str, ...] | None = -1
    ) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class ListwiseSoftmaxLoss(_Module):
    r"""The cross-entropy between the relevance of a list's items and the softmax of their scores.

    Use it to learn to rank whole lists. The target y is each item's relevance, which is at least 0
    and need not sum to 1. Pad a short list with scores of −∞ and a relevance of 0.

    $$ \ell = -\sum_i y_i \log \operatorname{softmax}(x)_i $$

    Args:
        axis: The axis along each list.
    """

    _loss_class = losses.ListwiseSoftmaxLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class LogCoshLoss(_Module):
    r"""Half the squared error near the target, and the absolute error less log 2 far away.

    Use it as a smooth robust loss with nothing to tune, when ordinary errors are below about 1.

    $$ \ell = \log \cosh(\text{pred} - \text{target}) $$
    """

    _loss_class = losses.LogCoshLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class LovaszSoftmaxLoss(_Module):
    r"""A convex stand-in for 1 − IoU, from logits and labels, for each sample and class.

    Use it to fine-tune a segmentation for its mean intersection over union. With the errors
    e = |softmax(x) − one-hot target| of a class in falling order, and J(i) its Jaccard loss if the
    first i pixels were wrong:

    $$ \ell = \frac1C \sum_c w_c \sum_i e_{c,i} \left(J_c(i) - J_c(i-1)\right) $$

    Its inputs are those of `Segmentation`, except that a mask for each class holds only 0 and 1. A
    class that a sample lacks costs its largest probability there, unless `classes="present"`.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        class_weight: The weight w of each class, the background included.
        classes: Whether the mean is over `"all"`, or those `"present"` in a sample's target. A
            sample with none of them has a loss of 0.
        axis: The axes of the pixels. By default all but the first and the classes'.
        sigmoid: Whether σ(x) takes the softmax's place, for classes that may overlap or just one.
        include_background: Whether class 0 is among the C classes. It is always in the softmax.
        batch: Whether the whole batch is one sample.
        ignore_index: A label that masks its pixel.
        class_axis: The axis of the classes.
    """

    _loss_class = losses.LovaszSoftmaxLoss
    _class_axis_option = "class_axis"

    class_weight: Param | None
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None
    sigmoid: bool
    include_background: bool
    batch: bool
    ignore_index: int | None
    class_axis: int | str
    classes: Literal["all", "present"]

    def __init__(
        self,
        class_weight: Param | None = None,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
        sigmoid: bool = False,
        include_background: bool = True,
        batch: bool = False,
        ignore_index: int | None = None,
        class_axis: int | str = 1,
        classes: Literal["all", "present"] = "all",
    ) -> None:
        super().__init__(
            class_weight=class_weight,
            reduction=reduction,
            axis=axis,
            sigmoid=sigmoid,
            include_background=include_background,
            batch=batch,
            ignore_index=ignore_index,
            class_axis=class_axis,
            classes=classes,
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
        return self._loss_value((input, target), sample_weight, where)


class LpLoss(_Module):
    r"""A power of the absolute error.

    Use it to move between `L1Loss` and `MSELoss`, or beyond them to stress the worst errors.

    $$ \ell = |\text{pred} - \text{target}|^p $$

    At a perfect fit the gradient is 0, and the second derivative is its limit from either side,
    which is infinite for p < 2 unless p is 1.

    Args:
        p: The exponent. Below 1 the loss is not convex.
    """

    _loss_class = losses.LpLoss

    p: Param
    reduction: Reduction

    def __init__(self, p: Param = 2.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(p=p, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MAPELoss(_Module):
    r"""The absolute error as a fraction of the target: 0.1 means 10%.

    Use it when targets span several magnitudes and stay away from 0. There is no epsilon, so at a
    target of 0 the loss is infinite unless the prediction is 0 too. Leave such targets out with
    `where=target != 0`.

    $$ \ell = \frac{|\text{pred} - \text{target}|}{|\text{target}|} $$
    """

    _loss_class = losses.MAPELoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MSELoss(_Module, nn.MSELoss):
    r"""The squared error, whose minimiser is the mean of the targets.

    Use it for regression when errors are roughly Gaussian and outliers are rare.

    $$ \ell = (\text{pred} - \text{target})^2 $$

    A drop-in for `torch.nn.MSELoss`, with its arguments and defaults.
    """

    _loss_class = losses.MSELoss

    reduction: Reduction

    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MSLELoss(_Module):
    r"""The squared error between the logarithms of 1 + pred and 1 + target.

    Use it for counts and prices, where a ratio matters more than a difference. Both inputs must
    exceed −1, and neither is clipped.

    $$ \ell = \left( \log(1 + \text{pred}) - \log(1 + \text{target}) \right)^2 $$
    """

    _loss_class = losses.MSLELoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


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
        super().__init__(m_plus=m_plus, m_minus=m_minus, lambda_=lambda_, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MarginRankingLoss(_Module, nn.MarginRankingLoss):
    r"""Asks one score of each pair to lead the other by a margin.

    Use it to learn from pairwise preferences. Its inputs are `pred`, `other` and a `target` y,
    which is 1 if `pred` should be the higher, and −1 or 0 if `other` should. A lead of exactly the
    margin still has a gradient, so a model that starts with equal scores can train.

    $$ \ell = \max(0, m - y\,(x_1 - x_2)) $$

    A drop-in for `torch.nn.MarginRankingLoss`, with its arguments and defaults.
    Here a label of 0 is a tie, as in torch: the pair costs the margin and has no gradient.

    Args:
        margin: The lead m beyond which a pair costs nothing.
    """

    _loss_class = _conventions.MarginRankingLoss

    margin: Param
    reduction: Reduction

    def __init__(self, margin: Param = 0.0, reduction: Reduction = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)

    def forward(
        self,
        input1: Tensor,
        input2: Array,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input1, input2, target), sample_weight, where)


class ModifiedHuberLoss(_Module):
    r"""The squared hinge loss of the agreement a = score · label, made linear below −1.

    Use it for a classifier that tolerates outliers and estimates probabilities, as
    (clip(score, −1, 1) + 1) / 2. The labels are ±1, and 0 counts as −1. It is four times
    `SmoothHingeLoss(gamma=2)`, and four times the binary sparsemax loss.

    $$ \ell = \begin{cases} \max(0, 1 - a)^2 & a \ge -1 \\ -4a & \text{otherwise} \end{cases} $$
    """

    _loss_class = losses.ModifiedHuberLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MultiLabelSoftMarginLoss(_Module, nn.MultiLabelSoftMarginLoss):
    r"""The logistic loss of each of C classes, averaged over the classes.

    Use it where an example may belong to several classes and should have one loss. The target has
    a probability for each class. The class weights do not enter the mean's denominator.

    $$ \ell = -\frac{1}{C} \sum_c w_c \left(t_c \log \sigma(x_c)
       + (1 - t_c) \log(1 - \sigma(x_c))\right) $$

    A drop-in for `torch.nn.MultiLabelSoftMarginLoss`, with its arguments and defaults.

    Args:
        weight: The weight w of each class.
        axis: The axis of the classes.
    """

    _loss_class = losses.MultiLabelSoftMarginLoss
    _torch_buffers = MappingProxyType({"weight": "class_weight"})

    weight: Param | None
    reduction: Reduction
    axis: int | str

    def __init__(
        self, weight: Param | None = None, reduction: Reduction = "mean", *, axis: int | str = -1
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MultiMarginLoss(_Module, nn.MultiMarginLoss):
    r"""Asks the label's score to lead that of every other class by a margin.

    Use it on raw scores for a multiclass support vector machine in which every rival that comes too
    close is pushed back, not only the strongest. For the label y:

    $$ \ell = \frac{w_y}{C} \sum_{j \ne y} \max(0,\ m + x_j - x_y)^p $$

    With a dense target t, the label's score and weight are their expectations Σ t·x and Σ t·w, and
    class j is a rival to the degree 1 − tⱼ. A rival exactly at the margin adds no gradient.

    A drop-in for `torch.nn.MultiMarginLoss`, with its arguments and defaults.
    The mean is over the number of rows, whatever `weight` is.
    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        p: The power, 1 or 2.
        margin: The lead m that the label should have.
        weight: The weight w of each class.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = _conventions.MultiMarginLoss
    _torch_buffers = MappingProxyType({"weight": "class_weight"})
    _class_axis_option = "axis"

    p: int
    margin: Param
    weight: Param | None
    reduction: Reduction
    axis: int | str

    def __init__(
        self,
        p: int = 1,
        margin: Param = 1.0,
        weight: Param | None = None,
        reduction: Reduction = "mean",
        *,
        axis: int | str = 1,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(
            p=p,
            margin=margin,
            weight=weight,
            reduction=reduction,
            axis=axis,
            ignore_index=ignore_index,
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
        return self._loss_value((input, target), sample_weight, where)


class MulticlassHingeLoss(_Module):
    r"""Asks the label's score to lead that of its strongest rival by 1.

    Use it on raw scores for a multiclass support vector machine. A dense target t takes the
    expectation over the labels.

    $$ \ell = \sum_c t_c \max\left(0,\ 1 + \max_{j \ne c} x_j - x_c\right) $$

    On a kink the gradient is the subgradient of least norm, so it is 0 at every minimum. It can be
    a longer one only if three or more classes with unequal targets tie for second place.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.MulticlassHingeLoss
    _class_axis_option = "axis"

    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self, *, reduction: Reduction = "mean", axis: int | str = 1, ignore_index: int | None = None
    ) -> None:
        super().__init__(reduction=reduction, axis=axis, ignore_index=ignore_index)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class MulticlassPerceptronLoss(_Module):
    r"""`MulticlassHingeLoss` without a margin: how far the label's score is from the best.

    Use it on raw scores, where a gradient step of 1 is the perceptron's update. A dense target t
    takes the expectation over the labels, of the gradient as of the value.

    $$ \ell = \sum_c t_c \left(\max_j x_j - x_c\right) $$

    A tie with the label counts as a mistake, so that a model that starts at zero can train. Rivals
    that tie share a label's gradient evenly.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.MulticlassPerceptronLoss
    _class_axis_option = "axis"

    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self, *, reduction: Reduction = "mean", axis: int | str = 1, ignore_index: int | None = None
    ) -> None:
        super().__init__(reduction=reduction, axis=axis, ignore_index=ignore_index)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class NLLLoss(_Module, nn.NLLLoss):
    r"""The negative log-likelihood of the target, given the log-probability of each class.

    Use it when the model ends in a log-softmax. On logits, `CrossEntropyLoss` does both steps. A
    dense target t takes the expectation over the labels.

    $$ \ell = -\sum_c w_c\, t_c\, x_c $$

    A drop-in for `torch.nn.NLLLoss`, with its arguments and defaults.
    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        weight: The weight w of each class.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.NLLLoss
    _torch_buffers = MappingProxyType({"weight": "class_weight"})
    _class_axis_option = "axis"

    weight: Param | None
    reduction: Reduction
    axis: int | str

    def __init__(
        self,
        weight: Param | None = None,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        *,
        axis: int | str = 1,
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class NTXentLoss(_Module):
    r"""The cross-entropy of each positive pair against its anchor's negatives.

    Use it for self-supervised learning, with one label for all the views of a sample. Its inputs
    are those of `SupConLoss`, and with two views the losses are equal. The negatives N are the
    samples with another label. The mean is over the positive pairs.

    $$ \ell_i = -\sum_{p \in P_i} \log
       \frac{\exp s_{ip}}{\exp s_{ip} + \sum_{n \in N_i} \exp s_{in}}, \quad
       s_{ij} = \frac{\cos(x_i, x_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.
    """

    _loss_class = losses.NTXentLoss

    temperature: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        temperature: Param = 0.07,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(temperature=temperature, reduction=reduction, block_size=block_size)

    def forward(
        self,
        embeddings: Tensor,
        labels: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((embeddings, labels), sample_weight, where)


class NegativeBinomialNLLLoss(_Module):
    r"""The negative log-likelihood of a count, with a predicted mean and dispersion.

    Use it for counts that vary more than Poisson's. Each row is (log μ, log r), and the variance is
    μ + μ² / r. It tends to Poisson's likelihood as r grows.

    $$ \ell = r \log \left( 1 + \frac{\mu}{r} \right) + t \log \left( 1 + \frac{r}{\mu} \right)
    + \log \frac{\Gamma(r) \, t!}{\Gamma(t + r)} $$

    Args:
        axis: The axis that holds the two parameters.
    """

    _loss_class = losses.NegativeBinomialNLLLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class NormalCRPSLoss(_Module):
    r"""The continuous ranked probability score of a normal distribution, in the target's units.

    Use it for a forecast with an interval, where one wild target must not dominate: it grows like
    the absolute error. Each row is (μ, log σ). With z = (t − μ) / σ:

    $$ \ell = \sigma \left( z (2 \Phi(z) - 1) + 2 \varphi(z) - 1 / \sqrt{\pi} \right) $$

    Args:
        axis: The axis that holds the two parameters.
    """

    _loss_class = losses.NormalCRPSLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class NormalNLLLoss(_Module):
    r"""The negative log-likelihood of a normal distribution with a predicted mean and scale.

    Use it for a forecast with an interval. Each row of the prediction is (μ, log σ).

    $$ \ell = \frac{(t - \mu)^2}{2 \sigma^2} + \log \sigma + \tfrac12 \log 2 \pi $$

    Args:
        axis: The axis that holds the two parameters.
    """

    _loss_class = losses.NormalNLLLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class OrdinalLoss(_Module):
    r"""The negative log-likelihood of one of K ordered classes, from K − 1 logits.

    Use it for grades and ratings. The labels run from 0 to K − 1, and logit k is that of the label
    being above k, given that it is at least k. So the predicted ranks never contradict each other.
    The mean is over these conditional answers, of which a label t has min(t + 1, K − 1).

    $$ \ell = -\sum_{k < t} \log \sigma(x_k) - [t < K - 1] \log \sigma(-x_t) $$

    A dense target holds the answers: 1 for yes, 0 for no, and −1 for one that is not asked.

    Args:
        axis: The axis of the logits.
    """

    _loss_class = losses.OrdinalLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class PairwiseLogisticLoss(_Module):
    r"""The logistic loss of each pair of a list's items that differ in relevance, as in RankNet.

    Use it to learn to rank. The target y is each item's relevance. The mean is over the pairs, and
    `"none"` gives each list's sum. Mask the padding of a short list with `where`. The time grows
    with the number of pairs, so a list may have at most 100,000 items, padding included.

    $$ \ell = \sum_{i,j:\ y_i > y_j} \lambda_{ij} \log\left(1 + e^{x_j - x_i}\right) $$

    Args:
        lambdaweight: None for λ = 1. `"dcg"` and `"ndcg"` give LambdaRank, where λ is the change in
            that metric if the two swapped ranks, with gain 2ʸ − 1 and discount 1 / log₂(1 + rank).
        topn: The last rank that counts in that metric, or None for all.
        axis: The axis along each list.
    """

    _loss_class = losses.PairwiseLogisticLoss

    lambdaweight: str | None
    topn: int | None
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        lambdaweight: str | None = None,
        topn: int | None = None,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = -1,
    ) -> None:
        super().__init__(lambdaweight=lambdaweight, topn=topn, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class PerceptronLoss(_Module):
    r"""Linear in the agreement a = score · label where it is negative, and 0 elsewhere.

    Use it to learn from mistakes alone. The labels are ±1, and 0 counts as −1. A score of exactly
    0 is a mistake and has a gradient, so a model that starts at zero can train.

    $$ \ell = \max(0, -a) $$
    """

    _loss_class = losses.PerceptronLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class PeriodicLoss(_Module):
    r"""The error on a circle, where values a whole period apart are the same.

    Use it for angles, phases and times of day. An infinite error has no phase, and gives NaN.

    $$ \ell = 1 - \cos \frac{2 \pi (\text{pred} - \text{target})}{\text{period}} $$

    Args:
        period: The circumference of the circle, such as 360 for degrees.
    """

    _loss_class = losses.PeriodicLoss

    period: Param
    reduction: Reduction

    def __init__(self, period: Param = 1.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(period=period, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class PoissonNLLLoss(_Module, nn.PoissonNLLLoss):
    r"""The negative log-likelihood of a count t under a Poisson distribution.

    Use it for counts and rates. The prediction x is the logarithm of the rate, or the rate itself:

    $$ \ell = e^x - t x \qquad \text{or} \qquad \ell = x - t \log(x + \varepsilon) $$

    A drop-in for `torch.nn.PoissonNLLLoss`, with its arguments and defaults.

    Args:
        log_input: Whether the prediction is the logarithm of the rate.
        full: Whether to add Stirling's approximation of log t!, which is
            t log t − t + ½ log 2πt, where t > 1. With `"exact"` it adds log t! itself, so that the
            value can be compared with that of `NegativeBinomialNLLLoss`.
        eps: What is added to the rate inside the logarithm, if `log_input` is false.
    """

    _loss_class = losses.PoissonNLLLoss

    log_input: bool
    eps: Param
    reduction: Reduction

    def __init__(
        self,
        log_input: bool = True,
        full: bool | Literal["exact"] = False,
        eps: Param = 1e-08,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(log_input=log_input, full=full, eps=eps, reduction=reduction)

    def forward(
        self,
        log_input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((log_input, target), sample_weight, where)


class PolyLoss(_Module):
    r"""The softmax cross-entropy, with the first term of its series in 1 − p reweighted.

    Use it on logits in place of the cross-entropy, and tune `epsilon`: a positive one asks for more
    confident predictions, and a negative one for less. With p = softmax(x):

    $$ \ell = \sum_c t_c \left(-\log p_c + \varepsilon\, (1 - p_c)\right) $$

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        epsilon: What is added to the first coefficient, which is 1. At −1 that term is gone.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.PolyLoss
    _class_axis_option = "axis"

    epsilon: Param
    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self,
        epsilon: Param = 2.0,
        *,
        reduction: Reduction = "mean",
        axis: int | str = 1,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(epsilon=epsilon, reduction=reduction, axis=axis, ignore_index=ignore_index)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class PseudoHuberLoss(_Module):
    r"""A smooth `HuberLoss`: half the squared error near the target, and slope `delta` far away.

    Use it for robust regression with a method that needs a positive second derivative everywhere.
    With r = pred − target:

    $$ \ell = \delta^2 \left( \sqrt{1 + (r / \delta)^2} - 1 \right) $$

    Args:
        delta: The size of error around which the loss turns linear, and its limiting slope.
    """

    _loss_class = losses.PseudoHuberLoss

    delta: Param
    reduction: Reduction

    def __init__(self, delta: Param = 1.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(delta=delta, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class QuantileLoss(_Module):
    r"""The pinball loss, whose minimiser is a quantile of the targets.

    Use it for prediction intervals, or when too low and too high have different costs.

    $$ \ell = q \max(0, \text{target} - \text{pred})
    + (1 - q) \max(0, \text{pred} - \text{target}) $$

    Args:
        quantile: The level q, or a vector of Q levels. With a vector the prediction has shape
            `(..., Q)`, and the target may have shape `(...)`.
    """

    _loss_class = losses.QuantileLoss

    quantile: Param
    reduction: Reduction

    def __init__(self, quantile: Param = 0.5, *, reduction: Reduction = "mean") -> None:
        super().__init__(quantile=quantile, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class RMSELoss(_Module):
    r"""The root of the mean squared error, in the units of the target.

    Use it where the gradient's size should not depend on the size of the errors. At a perfect fit
    the gradient is 0.

    $$ \ell = \sqrt{\frac{\sum_i w_i (\text{pred}_i - \text{target}_i)^2}{\sum_i w_i}} $$

    A `sample_weight` or `where` that reaches a pooled axis is the w inside the root.

    Args:
        axis: The axis or axes to average over. None means all of them, the first included.
    """

    _loss_class = losses.RMSELoss

    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
    ) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SSIMLoss(_Module):
    r"""One minus the structural similarity of two images or volumes.

    Use it to restore or compress images, often added to `L1Loss`. The inputs have an axis of
    samples first, two or three axes of pixels, and one of channels. Means μ, variances σ² and the
    covariance σₓᵧ are taken in a Gaussian window, and L is `data_range`. A sample's loss is the
    mean over its channels, and over the windows that lie wholly within it, of

    $$ \ell = 1 - \frac{2 \mu_x \mu_y + (0.01 L)^2}{\mu_x^2 + \mu_y^2 + (0.01 L)^2} \cdot
       \frac{2 \sigma_{xy} + (0.03 L)^2}{\sigma_x^2 + \sigma_y^2 + (0.03 L)^2} $$

    That is scikit-image's, with `gaussian_weights=True` and `use_sample_covariance=False`.

    The channels are on axis 1.

    Args:
        data_range: The distance from the least to the greatest possible value: 255 for bytes.
            In float32 the variances lose their digits if the pixels span far more than this.
        window: The window's width in pixels, which is odd. scikit-image takes
            `2 * int(3.5 * sigma + 0.5) + 1`.
        sigma: The standard deviation of its weights, in pixels.
        channel_axis: The axis of the channels, or None if there is none.
    """

    _loss_class = losses.SSIMLoss
    _class_axis_option = "channel_axis"

    data_range: Param
    window: int
    sigma: float
    reduction: Reduction
    channel_axis: int | str | None

    def __init__(
        self,
        data_range: Param = 1.0,
        window: int = 11,
        sigma: float = 1.5,
        *,
        reduction: Reduction = "mean",
        channel_axis: int | str | None = 1,
    ) -> None:
        super().__init__(
            data_range=data_range,
            window=window,
            sigma=sigma,
            reduction=reduction,
            channel_axis=channel_axis,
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
        return self._loss_value((input, target), sample_weight, where)


class ScaleInvariantLogLoss(_Module):
    r"""The squared error of logarithms, which forgives a factor common to a whole sample.

    Use it for depth from a single image, whose overall scale is ambiguous. Both inputs must be
    positive; leave out pixels without a depth by `where=target > 0`. With
    d = log pred − log target, and means over a sample's remaining elements:

    $$ \ell = \operatorname{mean}(d^2) - \lambda \operatorname{mean}(d)^2 $$

    Args:
        lambda_: How much of the common factor is forgiven: none at 0, and all of it at 1.
        axis: The axis or axes to average over. None means all but the first, or the only one.
    """

    _loss_class = losses.ScaleInvariantLogLoss

    lambda_: Param
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        lambda_: Param = 0.5,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
    ) -> None:
        super().__init__(lambda_=lambda_, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class Segmentation(_Module):
    r"""An overlap loss for each class, from logits and labels, averaged over the classes.

    Use it for segmentation into several classes. The target is integer labels, which may keep a
    class axis of length 1, or a mask for each class. With p = softmax(x) at each pixel:

    $$ \ell = \frac{1}{C} \sum_c w_c \operatorname{overlap}(p_c, t_c) $$

    A `GeneralizedDiceLoss` instead gives one overlap for all the classes. A `where` with the shape
    of the labels masks pixels.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        overlap: A `DiceLoss`, `JaccardLoss`, `TverskyLoss` or `GeneralizedDiceLoss`, or a sum.
        axis: The axes of the pixels. By default all but the first and the classes'.
        sigmoid: Whether p = σ(x), for classes that may overlap, or for just one.
        include_background: Whether class 0 is among the C classes. It is always in the softmax.
        batch: Whether the whole batch is one sample, which steadies the loss of a rare class.
        class_weight: The weight w of each class, the background included.
        ignore_index: A label that masks its pixel.
        class_axis: The axis of the classes.
    """

    _loss_class = losses.Segmentation
    _class_axis_option = "class_axis"

    overlap: Loss
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None
    sigmoid: bool
    include_background: bool
    batch: bool
    class_weight: Param | None
    ignore_index: int | None
    class_axis: int | str

    def __init__(
        self,
        overlap: Loss = losses.DiceLoss(smooth=1.0, reduction="mean", axis=None),
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
        sigmoid: bool = False,
        include_background: bool = True,
        batch: bool = False,
        class_weight: Param | None = None,
        ignore_index: int | None = None,
        class_axis: int | str = 1,
    ) -> None:
        super().__init__(
            overlap=overlap,
            reduction=reduction,
            axis=axis,
            sigmoid=sigmoid,
            include_background=include_background,
            batch=batch,
            class_weight=class_weight,
            ignore_index=ignore_index,
            class_axis=class_axis,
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
        return self._loss_value((input, target), sample_weight, where)


class SigLIPLoss(_Module):
    r"""The logistic loss of telling, for every query and key, whether they match.

    Use it like `CLIPLoss`, above all with small batches. Its inputs are those of `InfoNCELoss`.

    $$ \ell_i = -\log \sigma(s_{ii}) - \sum_{j \ne i} \log \sigma(-s_{ij}), \quad
       s_{ij} = \frac{\cos(q_i, k_j)}{\tau} + b $$

    Args:
        temperature: τ, which can be trained.
        bias: b, which can be trained. It starts low, because most pairs do not match.
        block_size: The most rows of scores that exist at once. By default some hundreds.
    """

    _loss_class = losses.SigLIPLoss

    temperature: Param
    bias: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        temperature: Param = 0.1,
        bias: Param = -10.0,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(
            temperature=temperature, bias=bias, reduction=reduction, block_size=block_size
        )

    def forward(
        self,
        queries: Tensor,
        keys: Array,
        key_ids: Array | None = None,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((queries, keys, key_ids), sample_weight, where)


class SigmoidMarginLoss(_Module):
    r"""A smooth step from 2 down to 0 in the agreement a = score · label.

    Use it where some labels are wrong: it is bounded, so no example can cost more than 2. It is
    not convex. The labels are ±1, and 0 counts as −1.

    $$ \ell = 1 - \tanh a $$
    """

    _loss_class = losses.SigmoidMarginLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SmoothHingeLoss(_Module):
    r"""The hinge loss of the agreement a = score · label, with a parabola in place of its corner.

    Use it for a gradient that is both continuous and bounded. The labels are ±1, and 0 counts
    as −1.

    $$ \ell = \begin{cases} \max(0, 1 - a)^2 / 2\gamma & a > 1 - \gamma \\
       1 - a - \gamma / 2 & \text{otherwise} \end{cases} $$

    Args:
        gamma: The width γ of the parabola.
    """

    _loss_class = losses.SmoothHingeLoss

    gamma: Param
    reduction: Reduction

    def __init__(self, gamma: Param = 1.0, *, reduction: Reduction = "mean") -> None:
        super().__init__(gamma=gamma, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SmoothL1Loss(_Module, nn.SmoothL1Loss):
    r"""The absolute error with its kink rounded off: `HuberLoss` divided by its threshold.

    Use it for box regression, or wherever large errors should have slope 1 whatever the threshold.
    With r = pred − target:

    $$ \ell = \begin{cases} r^2 / (2 \beta) & |r| < \beta \\
    |r| - \beta / 2 & |r| \ge \beta \end{cases} $$

    A drop-in for `torch.nn.SmoothL1Loss`, with its arguments and defaults.

    Args:
        beta: The size of error at which the loss turns linear. With 0 it is `L1Loss`.
    """

    _loss_class = losses.SmoothL1Loss

    reduction: Reduction
    beta: Param

    def __init__(self, reduction: Reduction = "mean", beta: Param = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SoftMarginLoss(_Module, nn.SoftMarginLoss):
    r"""The logistic loss of the agreement a = score · label.

    Use it for logistic regression with labels of ±1. A label of 0 counts as −1. For soft targets,
    use `BCEWithLogitsLoss`.

    $$ \ell = \log(1 + e^{-a}) $$

    A drop-in for `torch.nn.SoftMarginLoss`, with its arguments and defaults.
    """

    _loss_class = losses.SoftMarginLoss

    reduction: Reduction

    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SparsemaxLoss(_Module):
    r"""The loss whose gradient is sparsemax(x) − t, as the cross-entropy's is softmax(x) − t.

    Use it on logits when predicted probabilities should be exactly 0 for unlikely classes. It is 0
    once the label leads by 1. With p = sparsemax(x), the nearest point of the probability simplex:

    $$ \ell = \sum_c t_c \left(p \cdot x - \tfrac12 \|p\|^2 - x_c + \tfrac12 t_c\right) $$

    For a target that sums to 1 this is the paper's loss, which is 0 where p = t. A logit of −∞
    rules its class out.

    The classes are on axis 1, or on axis 0 of an input without a batch.

    Args:
        axis: The axis of the classes.
        ignore_index: A label that masks its row.
    """

    _loss_class = losses.SparsemaxLoss
    _class_axis_option = "axis"

    reduction: Reduction
    axis: int | str
    ignore_index: int | None

    def __init__(
        self, *, reduction: Reduction = "mean", axis: int | str = 1, ignore_index: int | None = None
    ) -> None:
        super().__init__(reduction=reduction, axis=axis, ignore_index=ignore_index)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SquaredEpsilonInsensitiveLoss(_Module):
    r"""The square of `EpsilonInsensitiveLoss`, which has a continuous gradient.

    Use it when small errors do not matter and large ones matter more than in proportion.

    $$ \ell = \max(0, |\text{pred} - \text{target}| - \varepsilon)^2 $$

    Args:
        epsilon: The largest error that costs nothing.
    """

    _loss_class = losses.SquaredEpsilonInsensitiveLoss

    epsilon: Param
    reduction: Reduction

    def __init__(self, epsilon: Param = 0.1, *, reduction: Reduction = "mean") -> None:
        super().__init__(epsilon=epsilon, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SquaredHingeLoss(_Module):
    r"""The square of the hinge loss of the agreement a = score · label.

    Use it for a support vector machine whose solver needs a continuous gradient. The labels are
    ±1, and 0 counts as −1.

    $$ \ell = \max(0, 1 - a)^2 $$
    """

    _loss_class = losses.SquaredHingeLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class StudentTNLLLoss(_Module):
    r"""The negative log-likelihood of Student's t, with predicted location, scale and tails.

    Use it for a forecast whose errors have heavy tails. Each row is (μ, log σ, log ν), for ν
    degrees of freedom. It tends to `NormalNLLLoss` as ν grows. With z = (t − μ) / σ:

    $$ \ell = \frac{\nu + 1}{2} \log \left( 1 + \frac{z^2}{\nu} \right) + \log \sigma
    + \log \frac{\sqrt{\nu \pi} \, \Gamma(\nu / 2)}{\Gamma((\nu + 1) / 2)} $$

    Args:
        axis: The axis that holds the three parameters.
    """

    _loss_class = losses.StudentTNLLLoss

    reduction: Reduction
    axis: int | str

    def __init__(self, *, reduction: Reduction = "mean", axis: int | str = -1) -> None:
        super().__init__(reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SumSquaredErrorLoss(_Module, nn.MSELoss):
    r"""The squared error, summed over each sample's outputs and averaged over the samples.

    Use it where a method's step size assumes this scale: with C outputs it is C times `MSELoss`.
    The samples lie along the first axis, so shape `(N,)` is N samples of one output.

    $$ L = \frac{1}{N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$
    """

    _loss_class = losses.SumSquaredErrorLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class SupConLoss(_Module):
    r"""Draws each embedding towards all others of its label, and away from the rest.

    Use it to learn embeddings from class labels. `embeddings` has shape `(N, D)`, and `labels` has
    an integer for each. An anchor's positives P are the other samples with its label, and one that
    has none is left out. A masked sample is no positive or negative either, whereas
    `sample_weight` weighs only its anchor.

    $$ \ell_i = -\frac{1}{|P_i|} \sum_{p \in P_i} \log
       \frac{\exp s_{ip}}{\sum_{j \ne i} \exp s_{ij}}, \quad
       s_{ij} = \frac{\cos(x_i, x_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.
    """

    _loss_class = losses.SupConLoss

    temperature: Param
    reduction: Reduction
    block_size: int | None

    def __init__(
        self,
        temperature: Param = 0.1,
        *,
        reduction: Reduction = "mean",
        block_size: int | None = None,
    ) -> None:
        super().__init__(temperature=temperature, reduction=reduction, block_size=block_size)

    def forward(
        self,
        embeddings: Tensor,
        labels: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((embeddings, labels), sample_weight, where)


class TripletMarginLoss(_Module, nn.TripletMarginLoss):
    r"""Asks an anchor to be nearer to a positive example than to a negative one, by a margin.

    Use it to learn embeddings from relative similarity. Its inputs are the vectors `anchor`,
    `positive` and `negative`.

    $$ \ell = \max(0, d(a, x^+) - d(a, x^-) + m), \qquad d(x, y) = \|x - y + \varepsilon\|_p $$

    A drop-in for `torch.nn.TripletMarginLoss`, with its arguments and defaults.

    Args:
        margin: The lead m beyond which a triplet costs nothing.
        p: The order of the norm, which may be infinite. It is an option, so it has no gradient.
        eps: The ε that torch adds to each component of a difference. It may be 0: the gradient of
            a distance of 0 is 0.
        swap: Whether the negative's distance is from the nearer of the anchor and the positive.
            At a tie, each takes half the gradient.
        axis: The axis along each vector.
    """

    _loss_class = losses.TripletMarginLoss

    margin: Param
    p: float
    eps: Param
    swap: bool
    reduction: Reduction
    axis: int | str

    def __init__(
        self,
        margin: Param = 1.0,
        p: float = 2.0,
        eps: Param = 1e-06,
        swap: bool = False,
        reduction: Reduction = "mean",
        *,
        axis: int | str = -1,
    ) -> None:
        super().__init__(margin=margin, p=p, eps=eps, swap=swap, reduction=reduction, axis=axis)

    def forward(
        self,
        anchor: Tensor,
        positive: Array,
        negative: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((anchor, positive, negative), sample_weight, where)


class TukeyLoss(_Module):
    r"""Tukey's biweight: half the squared error near the target, and constant beyond `c`.

    Use it to ignore outliers altogether, starting from a fit that is already close. It is not
    convex. With r = pred − target:

    $$ \ell = \frac{c^2}{6} \left( 1 - \max(0, 1 - r^2 / c^2)^3 \right) $$

    Args:
        c: The size of error from which a sample has no pull. The default suits errors whose
            standard deviation is 1.
    """

    _loss_class = losses.TukeyLoss

    c: Param
    reduction: Reduction

    def __init__(self, c: Param = 4.685, *, reduction: Reduction = "mean") -> None:
        super().__init__(c=c, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class TverskyLoss(_Module):
    r"""One minus the overlap of two regions, with separate prices for the two kinds of mistake.

    Use it for segmentation when missing a pixel and adding one are not equally bad. Both inputs are
    probabilities.

    $$ \ell = 1 - \frac{\sum p\,t + s}
       {\sum p\,t + \alpha \sum p\,(1 - t) + \beta \sum (1 - p)\,t + s} $$

    Args:
        alpha: The price of a false positive.
        beta: The price of a false negative.
        smooth: The count s that is added above and below. At 0, two empty regions have loss 0.
        axis: The axes to sum over. By default all but the first, or the only one. Give the spatial
            axes for one loss per class.
    """

    _loss_class = losses.TverskyLoss

    alpha: Param
    beta: Param
    smooth: Param
    reduction: Reduction
    axis: int | str | tuple[int | str, ...] | None

    def __init__(
        self,
        alpha: Param = 0.5,
        beta: Param = 0.5,
        smooth: Param = 1.0,
        *,
        reduction: Reduction = "mean",
        axis: int | str | tuple[int | str, ...] | None = None,
    ) -> None:
        super().__init__(alpha=alpha, beta=beta, smooth=smooth, reduction=reduction, axis=axis)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class TweedieLoss(_Module):
    r"""Half the deviance of a Tweedie distribution whose mean is μ = exp(pred).

    Use it with a power between 1 and 2 for amounts that are often exactly 0 and otherwise skewed,
    such as insurance claims or rainfall. It is 0 at a perfect fit.

    $$ \ell = \frac{\max(t, 0)^{2-p}}{(1-p)(2-p)} - \frac{t \mu^{1-p}}{1-p}
    + \frac{\mu^{2-p}}{2-p} $$

    The target t may be any number if p ≤ 0, must be at least 0 if p < 2, and otherwise must be
    positive.

    Args:
        power: The power p of the mean to which the variance is proportional. At 0 the loss is
            (μ − t)² / 2. At 1 and 2 it is the limit, half the Poisson and the gamma deviance.
    """

    _loss_class = losses.TweedieLoss

    power: float
    reduction: Reduction

    def __init__(self, power: float = 1.5, *, reduction: Reduction = "mean") -> None:
        super().__init__(power=power, reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)


class WassersteinCriticLoss(_Module):
    r"""Minus the agreement a = score · label.

    Use it for the critic of a Wasserstein GAN, with the label 1 for real samples and −1 or 0 for
    generated ones. It has no minimum, so the critic needs a Lipschitz constraint of its own.

    $$ \ell = -a $$
    """

    _loss_class = losses.WassersteinCriticLoss

    reduction: Reduction

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(
        self,
        input: Tensor,
        target: Array,
        *,
        sample_weight: Array | None = None,
        where: Array | None = None,
    ) -> Tensor:
        """The value of the loss."""
        return self._loss_value((input, target), sample_weight, where)
