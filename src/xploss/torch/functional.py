"""Every loss as a function of tensors.

Written by tools/generate_adapters.py from the loss classes. Do not edit."""

from typing import Literal

from torch import Tensor

from xploss import losses
from xploss._former_names import resolve_former_names
from xploss._loss.loss import Loss
from xploss.torch._function import both_weights, evaluate, reduction_of
from xploss.torch._head import linear_cross_entropy
from xploss.typing import Array, Param, Reduction

__all__ = [
    "aft_loss",
    "arc_face_loss",
    "asymmetric_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "binary_focal_loss",
    "box_iou_3d_loss",
    "box_iou_loss",
    "capsule_margin_loss",
    "categorical_cross_entropy_loss",
    "cauchy_loss",
    "charbonnier_loss",
    "clip_loss",
    "clipped_policy_loss",
    "contrastive_loss",
    "cos_face_loss",
    "cosine_embedding_loss",
    "cosine_loss",
    "cox_loss",
    "cross_entropy",
    "ctc_loss",
    "dice_ce_loss",
    "dice_focal_loss",
    "dice_loss",
    "distillation_loss",
    "dpo_loss",
    "dwd_loss",
    "ensemble_crps_loss",
    "epsilon_insensitive_loss",
    "expectile_loss",
    "exponential_loss",
    "focal_loss",
    "gamma_loss",
    "gaussian_nll_loss",
    "generalized_cross_entropy_loss",
    "generalized_dice_loss",
    "generalized_kl_loss",
    "half_sum_squared_error_loss",
    "hinge_embedding_loss",
    "hinge_loss",
    "huber_loss",
    "info_nce_loss",
    "jaccard_loss",
    "jensen_shannon_loss",
    "kl_div",
    "l1_loss",
    "laplace_nll_loss",
    "linear_cross_entropy",
    "list_mle_loss",
    "listwise_softmax_loss",
    "log_cosh_loss",
    "lovasz_softmax_loss",
    "lp_loss",
    "mape_loss",
    "margin_loss",
    "margin_ranking_loss",
    "modified_huber_loss",
    "mse_loss",
    "msle_loss",
    "multi_margin_loss",
    "multiclass_hinge_loss",
    "multiclass_perceptron_loss",
    "multilabel_soft_margin_loss",
    "negative_binomial_nll_loss",
    "nll_loss",
    "normal_crps_loss",
    "normal_nll_loss",
    "nt_xent_loss",
    "ordinal_loss",
    "pairwise_logistic_loss",
    "perceptron_loss",
    "periodic_loss",
    "poisson_nll_loss",
    "poly_loss",
    "pseudo_huber_loss",
    "quantile_loss",
    "rmse_loss",
    "scale_invariant_log_loss",
    "segmentation",
    "siglip_loss",
    "sigmoid_margin_loss",
    "smooth_hinge_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "sparsemax_loss",
    "squared_epsilon_insensitive_loss",
    "squared_hinge_loss",
    "ssim_loss",
    "student_t_nll_loss",
    "sum_squared_error_loss",
    "sup_con_loss",
    "triplet_margin_loss",
    "tukey_loss",
    "tversky_loss",
    "tweedie_loss",
    "wasserstein_critic_loss",
]


def aft_loss(
    input: Tensor,
    lower: Array,
    upper: Array,
    *,
    aft_loss_distribution: Literal["normal", "logistic", "extreme"] = "normal",
    aft_loss_distribution_scale: Param = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a censored time, in the accelerated failure time model.

    See `xploss.torch.AFTLoss`.
    """
    return evaluate(
        "AFTLoss",
        (input, lower, upper),
        sample_weight,
        where,
        aft_loss_distribution=aft_loss_distribution,
        aft_loss_distribution_scale=aft_loss_distribution_scale,
        reduction=reduction,
    )


def arc_face_loss(
    embeddings: Tensor,
    weight: Array,
    labels: Array,
    *,
    margin: Param = 0.5,
    scale: Param = 64.0,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy of the cosines to each class, with a margin added to the label's angle.

    See `xploss.torch.ArcFaceLoss`.
    """
    return evaluate(
        "ArcFaceLoss",
        (embeddings, weight, labels),
        sample_weight,
        where,
        margin=margin,
        scale=scale,
        reduction=reduction,
        block_size=block_size,
    )


def asymmetric_loss(
    input: Tensor,
    target: Array,
    *,
    gamma_neg: Param = 4.0,
    gamma_pos: Param = 1.0,
    clip: Param = 0.05,
    reduction: Reduction = "batchmean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A focal loss that turns down negative labels more than positive ones, and drops easy ones.

    See `xploss.torch.AsymmetricLoss`.
    """
    return evaluate(
        "AsymmetricLoss",
        (input, target),
        sample_weight,
        where,
        gamma_neg=gamma_neg,
        gamma_pos=gamma_pos,
        clip=clip,
        reduction=reduction,
    )


def binary_cross_entropy(
    input: Tensor,
    target: Array,
    weight: Param | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy between a target probability and a predicted one.

    See `xploss.torch.BCELoss`.
    A drop-in for `torch.nn.functional.binary_cross_entropy`.
    """
    return evaluate(
        "BCELoss",
        (input, target),
        sample_weight,
        where,
        weight=weight,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Array,
    weight: Param | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    pos_weight: Param | None = None,
    *,
    label_smoothing: Param = 0.0,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy between a target probability and the sigmoid of a logit.

    See `xploss.torch.BCEWithLogitsLoss`.
    A drop-in for `torch.nn.functional.binary_cross_entropy_with_logits`.
    """
    return evaluate(
        "BCEWithLogitsLoss",
        (input, target),
        sample_weight,
        where,
        weight=weight,
        reduction=reduction_of(size_average, reduce, reduction),
        pos_weight=pos_weight,
        label_smoothing=label_smoothing,
    )


def binary_focal_loss(
    input: Tensor,
    target: Array,
    *,
    gamma: Param = 2.0,
    alpha: Param | None = None,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The logistic loss, scaled down where the prediction is already good.

    See `xploss.torch.BinaryFocalLoss`.
    """
    return evaluate(
        "BinaryFocalLoss",
        (input, target),
        sample_weight,
        where,
        gamma=gamma,
        alpha=alpha,
        reduction=reduction,
    )


def box_iou_3d_loss(
    input: Tensor,
    target: Array,
    *,
    kind: Literal["iou", "giou", "diou"] = "giou",
    eps: Param = 1e-07,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""`BoxIoULoss` in three dimensions.

    See `xploss.torch.BoxIoU3DLoss`.
    """
    return evaluate(
        "BoxIoU3DLoss",
        (input, target),
        sample_weight,
        where,
        kind=kind,
        eps=eps,
        reduction=reduction,
        axis=axis,
    )


def box_iou_loss(
    input: Tensor,
    target: Array,
    *,
    kind: Literal["iou", "giou", "diou", "ciou"] = "giou",
    eps: Param = 1e-07,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""One minus the intersection over the union of two boxes, plus a term that draws them near.

    See `xploss.torch.BoxIoULoss`.
    """
    return evaluate(
        "BoxIoULoss",
        (input, target),
        sample_weight,
        where,
        kind=kind,
        eps=eps,
        reduction=reduction,
        axis=axis,
    )


def clip_loss(
    queries: Tensor,
    keys: Array,
    key_ids: Array | None = None,
    *,
    temperature: Param = 0.07,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The mean of `InfoNCELoss` in both directions.

    See `xploss.torch.CLIPLoss`.
    """
    return evaluate(
        "CLIPLoss",
        (queries, keys, key_ids),
        sample_weight,
        where,
        temperature=temperature,
        reduction=reduction,
        block_size=block_size,
    )


def ctc_loss(
    log_probs: Tensor,
    targets: Array,
    input_lengths: Array,
    target_lengths: Array,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
    *,
    batch_first: bool = False,
    per_label: bool | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a label sequence, over all its alignments with the frames.

    See `xploss.torch.CTCLoss`.
    A drop-in for `torch.nn.functional.ctc_loss`.
    """
    return evaluate(
        "CTCLoss",
        (log_probs, targets, input_lengths, target_lengths),
        sample_weight,
        where,
        blank=blank,
        reduction=reduction,
        zero_infinity=zero_infinity,
        batch_first=batch_first,
        per_label=per_label,
    )


def capsule_margin_loss(
    input: Tensor,
    target: Array,
    *,
    m_plus: Param = 0.9,
    m_minus: Param = 0.1,
    lambda_: Param = 0.5,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""`MarginLoss` of the lengths of capsule vectors, which have shape `(..., C, D)`.

    See `xploss.torch.CapsuleMarginLoss`.
    """
    return evaluate(
        "CapsuleMarginLoss",
        (input, target),
        sample_weight,
        where,
        m_plus=m_plus,
        m_minus=m_minus,
        lambda_=lambda_,
        reduction=reduction,
        axis=axis,
    )


def categorical_cross_entropy_loss(
    input: Tensor,
    target: Array,
    *,
    label_smoothing: Param | None = None,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy between a target distribution and predicted probabilities.

    See `xploss.torch.CategoricalCrossEntropyLoss`.
    """
    return evaluate(
        "CategoricalCrossEntropyLoss",
        (input, target),
        sample_weight,
        where,
        label_smoothing=label_smoothing,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def cauchy_loss(
    input: Tensor,
    target: Array,
    *,
    scale: Param = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Quadratic near the target and logarithmic far away, so an outlier's pull fades.

    See `xploss.torch.CauchyLoss`.
    """
    return evaluate(
        "CauchyLoss", (input, target), sample_weight, where, scale=scale, reduction=reduction
    )


def charbonnier_loss(
    input: Tensor,
    target: Array,
    *,
    epsilon: Param = 0.001,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A smooth absolute error, which is `epsilon` and not 0 at a perfect fit.

    See `xploss.torch.CharbonnierLoss`.
    """
    return evaluate(
        "CharbonnierLoss",
        (input, target),
        sample_weight,
        where,
        epsilon=epsilon,
        reduction=reduction,
    )


def clipped_policy_loss(
    log_prob: Tensor,
    old_log_prob: Array,
    advantage: Array,
    *,
    epsilon_low: Param = 0.2,
    epsilon_high: Param = 0.2,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The policy-gradient objective of PPO and GRPO, which stops rewarding a large change.

    See `xploss.torch.ClippedPolicyLoss`.
    """
    return evaluate(
        "ClippedPolicyLoss",
        (log_prob, old_log_prob, advantage),
        sample_weight,
        where,
        epsilon_low=epsilon_low,
        epsilon_high=epsilon_high,
        reduction=reduction,
    )


def contrastive_loss(
    input: Tensor,
    other: Array,
    target: Array,
    *,
    margin: Param = 1.0,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Pulls similar vectors together, and pushes dissimilar ones a margin apart.

    See `xploss.torch.ContrastiveLoss`.
    """
    return evaluate(
        "ContrastiveLoss",
        (input, other, target),
        sample_weight,
        where,
        margin=margin,
        reduction=reduction,
        axis=axis,
    )


def cos_face_loss(
    embeddings: Tensor,
    weight: Array,
    labels: Array,
    *,
    margin: Param = 0.35,
    scale: Param = 64.0,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy of the cosines to each class, with a margin taken from the label's.

    See `xploss.torch.CosFaceLoss`.
    """
    return evaluate(
        "CosFaceLoss",
        (embeddings, weight, labels),
        sample_weight,
        where,
        margin=margin,
        scale=scale,
        reduction=reduction,
        block_size=block_size,
    )


def cosine_embedding_loss(
    input1: Tensor,
    input2: Array,
    target: Array,
    margin: Param = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Turns similar vectors towards each other, and dissimilar ones apart.

    See `xploss.torch.CosineEmbeddingLoss`.
    A drop-in for `torch.nn.functional.cosine_embedding_loss`.
    """
    return evaluate(
        "CosineEmbeddingLoss",
        (input1, input2, target),
        sample_weight,
        where,
        margin=margin,
        reduction=reduction_of(size_average, reduce, reduction),
        axis=axis,
    )


def cosine_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""One minus the cosine of the angle between the prediction and the target.

    See `xploss.torch.CosineLoss`.
    """
    return evaluate(
        "CosineLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def cox_loss(
    input: Tensor,
    time: Array,
    event: Array,
    strata: Array | None = None,
    entry: Array | None = None,
    *,
    ties_method: Literal["efron", "breslow"] = "efron",
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log partial likelihood of Cox's proportional hazards model.

    See `xploss.torch.CoxLoss`.
    """
    return evaluate(
        "CoxLoss",
        (input, time, event, strata, entry),
        sample_weight,
        where,
        ties_method=ties_method,
        reduction=reduction,
        axis=axis,
    )


def cross_entropy(
    input: Tensor,
    target: Array,
    weight: Param | None = None,
    size_average: bool | None = None,
    ignore_index: int | None = -100,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    label_smoothing: Param = 0.0,
    *,
    axis: int | str = 1,
    z_loss: Param = 0.0,
    softcap: Param | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy between a target distribution and the softmax of logits.

    See `xploss.torch.CrossEntropyLoss`.
    A drop-in for `torch.nn.functional.cross_entropy`.
    """
    return evaluate(
        "CrossEntropyLoss",
        (input, target),
        sample_weight,
        where,
        class_weight=weight,
        ignore_index=ignore_index,
        reduction=reduction_of(size_average, reduce, reduction),
        label_smoothing=label_smoothing,
        axis=axis,
        z_loss=z_loss,
        softcap=softcap,
    )


def dpo_loss(
    chosen: Tensor,
    rejected: Array,
    reference_chosen: Array,
    reference_rejected: Array,
    *,
    beta: Param = 0.1,
    label_smoothing: Param = 0.0,
    loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid",
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Asks a policy to favour the chosen answer over the rejected one, more than a reference does.

    See `xploss.torch.DPOLoss`.
    """
    return evaluate(
        "DPOLoss",
        (chosen, rejected, reference_chosen, reference_rejected),
        sample_weight,
        where,
        beta=beta,
        label_smoothing=label_smoothing,
        loss_type=loss_type,
        reduction=reduction,
    )


def dwd_loss(
    input: Tensor,
    target: Array,
    *,
    q: Param = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Distance-weighted discrimination: a hinge in a = score · label, with a power-law tail.

    See `xploss.torch.DWDLoss`.
    """
    return evaluate("DWDLoss", (input, target), sample_weight, where, q=q, reduction=reduction)


def dice_ce_loss(
    input: Tensor,
    target: Array,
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
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""`Segmentation` with the Dice loss, plus the mean cross-entropy of each sample's pixels.

    See `xploss.torch.DiceCELoss`.
    """
    return evaluate(
        "DiceCELoss",
        (input, target),
        sample_weight,
        where,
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


def dice_focal_loss(
    input: Tensor,
    target: Array,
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
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""`Segmentation` with the Dice loss, plus the mean `BinaryFocalLoss` of each sample's logits.

    See `xploss.torch.DiceFocalLoss`.
    """
    return evaluate(
        "DiceFocalLoss",
        (input, target),
        sample_weight,
        where,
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


def dice_loss(
    input: Tensor,
    target: Array,
    *,
    smooth: Param = 1.0,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""One minus the Dice coefficient: `TverskyLoss` with both prices at one half.

    See `xploss.torch.DiceLoss`.
    """
    return evaluate(
        "DiceLoss",
        (input, target),
        sample_weight,
        where,
        smooth=smooth,
        reduction=reduction,
        axis=axis,
    )


def distillation_loss(
    input: Tensor,
    target: Array,
    *,
    temperature: Param = 1.0,
    reverse: bool = False,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    softcap: Param | None = None,
    teacher_softcap: Param | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The Kullback–Leibler divergence between the softmax of a teacher's logits and a student's.

    See `xploss.torch.DistillationLoss`.
    """
    return evaluate(
        "DistillationLoss",
        (input, target),
        sample_weight,
        where,
        temperature=temperature,
        reverse=reverse,
        reduction=reduction,
        axis=axis,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
    )


def ensemble_crps_loss(
    input: Tensor,
    target: Array,
    *,
    fair: bool = False,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The continuous ranked probability score of M samples from a forecast.

    See `xploss.torch.EnsembleCRPSLoss`.
    """
    return evaluate(
        "EnsembleCRPSLoss",
        (input, target),
        sample_weight,
        where,
        fair=fair,
        reduction=reduction,
        axis=axis,
    )


def epsilon_insensitive_loss(
    input: Tensor,
    target: Array,
    *,
    epsilon: Param = 0.1,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The part of the absolute error that exceeds a tolerance.

    See `xploss.torch.EpsilonInsensitiveLoss`.
    """
    return evaluate(
        "EpsilonInsensitiveLoss",
        (input, target),
        sample_weight,
        where,
        epsilon=epsilon,
        reduction=reduction,
    )


def expectile_loss(
    input: Tensor,
    target: Array,
    *,
    expectile_alpha: Param = 0.5,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The squared error with a weight for each side, whose minimiser is an expectile.

    See `xploss.torch.ExpectileLoss`.
    """
    return evaluate(
        "ExpectileLoss",
        (input, target),
        sample_weight,
        where,
        expectile_alpha=expectile_alpha,
        reduction=reduction,
    )


def exponential_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The exponential of minus the agreement a = score · label.

    See `xploss.torch.ExponentialLoss`.
    """
    return evaluate("ExponentialLoss", (input, target), sample_weight, where, reduction=reduction)


def focal_loss(
    input: Tensor,
    target: Array,
    *,
    alpha: Param = 0.25,
    gamma: Param = 2.0,
    label_smoothing: Param | None = None,
    class_weight: Param | None = None,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The softmax cross-entropy, turned down on the samples that are already classified well.

    See `xploss.torch.FocalLoss`.
    """
    return evaluate(
        "FocalLoss",
        (input, target),
        sample_weight,
        where,
        alpha=alpha,
        gamma=gamma,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def gamma_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Half the deviance of a gamma distribution whose mean is μ = exp(pred).

    See `xploss.torch.GammaLoss`.
    """
    return evaluate("GammaLoss", (input, target), sample_weight, where, reduction=reduction)


def gaussian_nll_loss(
    input: Tensor,
    target: Array,
    var: Array,
    full: bool = False,
    eps: Param = 1e-06,
    reduction: Reduction = "mean",
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of the target under a Gaussian: mean `pred`, variance `var`.

    See `xploss.torch.GaussianNLLLoss`.
    A drop-in for `torch.nn.functional.gaussian_nll_loss`.
    """
    return evaluate(
        "GaussianNLLLoss",
        (input, target, var),
        sample_weight,
        where,
        full=full,
        eps=eps,
        reduction=reduction,
    )


def generalized_cross_entropy_loss(
    input: Tensor,
    target: Array,
    *,
    q: Param = 0.5,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A bounded loss between the cross-entropy, as q tends to 0, and 1 − p, at q = 1.

    See `xploss.torch.GeneralizedCrossEntropyLoss`.
    """
    return evaluate(
        "GeneralizedCrossEntropyLoss",
        (input, target),
        sample_weight,
        where,
        q=q,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def generalized_dice_loss(
    input: Tensor,
    target: Array,
    *,
    smooth: Param = 1.0,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    class_axis: int | str = 1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""`DiceLoss` over all classes at once, each weighted by the inverse square of its volume.

    See `xploss.torch.GeneralizedDiceLoss`.
    """
    return evaluate(
        "GeneralizedDiceLoss",
        (input, target),
        sample_weight,
        where,
        smooth=smooth,
        reduction=reduction,
        axis=axis,
        class_axis=class_axis,
    )


def generalized_kl_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The Kullback–Leibler divergence between rows that need not sum to 1.

    See `xploss.torch.GeneralizedKLLoss`.
    """
    return evaluate(
        "GeneralizedKLLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def half_sum_squared_error_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Half of `SumSquaredErrorLoss`, so that each sample's gradient is its residual.

    See `xploss.torch.HalfSumSquaredErrorLoss`.
    """
    return evaluate(
        "HalfSumSquaredErrorLoss", (input, target), sample_weight, where, reduction=reduction
    )


def hinge_embedding_loss(
    input: Tensor,
    target: Array,
    margin: Param = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Shrinks the distance of a similar pair, and raises that of a dissimilar one to a margin.

    See `xploss.torch.HingeEmbeddingLoss`.
    A drop-in for `torch.nn.functional.hinge_embedding_loss`.
    """
    return evaluate(
        "HingeEmbeddingLoss",
        (input, target),
        sample_weight,
        where,
        margin=margin,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def hinge_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Linear in the agreement a = score · label up to a margin of 1, and 0 beyond it.

    See `xploss.torch.HingeLoss`.
    """
    return evaluate("HingeLoss", (input, target), sample_weight, where, reduction=reduction)


def huber_loss(
    input: Tensor,
    target: Array,
    reduction: Reduction = "mean",
    delta: Param = 1.0,
    weight: Param | None = None,
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Quadratic near the target and linear beyond `delta`, so outliers pull with bounded force.

    See `xploss.torch.HuberLoss`.
    A drop-in for `torch.nn.functional.huber_loss`.
    """
    return evaluate(
        "HuberLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction,
        delta=delta,
        weight=weight,
    )


def info_nce_loss(
    queries: Tensor,
    keys: Array,
    key_ids: Array | None = None,
    *,
    temperature: Param = 0.07,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy of finding each query's own key among all the keys.

    See `xploss.torch.InfoNCELoss`.
    """
    return evaluate(
        "InfoNCELoss",
        (queries, keys, key_ids),
        sample_weight,
        where,
        temperature=temperature,
        reduction=reduction,
        block_size=block_size,
    )


def jaccard_loss(
    input: Tensor,
    target: Array,
    *,
    smooth: Param = 1.0,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""One minus the intersection over the union: `TverskyLoss` with both prices at 1.

    See `xploss.torch.JaccardLoss`.
    """
    return evaluate(
        "JaccardLoss",
        (input, target),
        sample_weight,
        where,
        smooth=smooth,
        reduction=reduction,
        axis=axis,
    )


def jensen_shannon_loss(
    input: Tensor,
    target: Array,
    *,
    beta: Param = 0.5,
    temperature: Param = 1.0,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    softcap: Param | None = None,
    teacher_softcap: Param | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""How far the softmaxes of a student's logits and a teacher's are from their mixture.

    See `xploss.torch.JensenShannonLoss`.
    """
    return evaluate(
        "JensenShannonLoss",
        (input, target),
        sample_weight,
        where,
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        axis=axis,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
    )


def kl_div(
    input: Tensor,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    log_target: bool = False,
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The terms of the Kullback–Leibler divergence of log-probabilities x from a target t.

    See `xploss.torch.KLDivLoss`.
    A drop-in for `torch.nn.functional.kl_div`.
    """
    return evaluate(
        "KLDivLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction_of(size_average, reduce, reduction),
        log_target=log_target,
    )


def l1_loss(
    input: Tensor,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    weight: Param | None = None,
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The absolute error, whose minimiser is the median of the targets.

    See `xploss.torch.L1Loss`.
    A drop-in for `torch.nn.functional.l1_loss`.
    """
    return evaluate(
        "L1Loss",
        (input, target),
        both_weights(weight, sample_weight),
        where,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def laplace_nll_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a Laplace distribution with a predicted median and scale.

    See `xploss.torch.LaplaceNLLLoss`.
    """
    return evaluate(
        "LaplaceNLLLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def list_mle_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a list's true order, if items are drawn by a softmax.

    See `xploss.torch.ListMLELoss`.
    """
    return evaluate(
        "ListMLELoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def listwise_softmax_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy between the relevance of a list's items and the softmax of their scores.

    See `xploss.torch.ListwiseSoftmaxLoss`.
    """
    return evaluate(
        "ListwiseSoftmaxLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def log_cosh_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Half the squared error near the target, and the absolute error less log 2 far away.

    See `xploss.torch.LogCoshLoss`.
    """
    return evaluate("LogCoshLoss", (input, target), sample_weight, where, reduction=reduction)


def lovasz_softmax_loss(
    input: Tensor,
    target: Array,
    *,
    class_weight: Param | None = None,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sigmoid: bool = False,
    include_background: bool = True,
    batch: bool = False,
    ignore_index: int | None = None,
    class_axis: int | str = 1,
    classes: Literal["all", "present"] = "all",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A convex stand-in for 1 − IoU, from logits and labels, for each sample and class.

    See `xploss.torch.LovaszSoftmaxLoss`.
    """
    return evaluate(
        "LovaszSoftmaxLoss",
        (input, target),
        sample_weight,
        where,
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


def lp_loss(
    input: Tensor,
    target: Array,
    *,
    p: Param = 2.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A power of the absolute error.

    See `xploss.torch.LpLoss`.
    """
    return evaluate("LpLoss", (input, target), sample_weight, where, p=p, reduction=reduction)


def mape_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The absolute error as a fraction of the target: 0.1 means 10%.

    See `xploss.torch.MAPELoss`.
    """
    return evaluate("MAPELoss", (input, target), sample_weight, where, reduction=reduction)


def mse_loss(
    input: Tensor,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    weight: Param | None = None,
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The squared error, whose minimiser is the mean of the targets.

    See `xploss.torch.MSELoss`.
    A drop-in for `torch.nn.functional.mse_loss`.
    """
    return evaluate(
        "MSELoss",
        (input, target),
        both_weights(weight, sample_weight),
        where,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def msle_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The squared error between the logarithms of 1 + pred and 1 + target.

    See `xploss.torch.MSLELoss`.
    """
    return evaluate("MSLELoss", (input, target), sample_weight, where, reduction=reduction)


def margin_loss(
    input: Tensor,
    target: Array,
    *,
    m_plus: Param = 0.9,
    m_minus: Param = 0.1,
    lambda_: Param = 0.5,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Pushes the capsule of a present class above one length, and the others below another.

    See `xploss.torch.MarginLoss`.
    """
    return evaluate(
        "MarginLoss",
        (input, target),
        sample_weight,
        where,
        m_plus=m_plus,
        m_minus=m_minus,
        lambda_=lambda_,
        reduction=reduction,
    )


def margin_ranking_loss(
    input1: Tensor,
    input2: Array,
    target: Array,
    margin: Param = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Asks one score of each pair to lead the other by a margin.

    See `xploss.torch.MarginRankingLoss`.
    A drop-in for `torch.nn.functional.margin_ranking_loss`.
    """
    return evaluate(
        "MarginRankingLoss",
        (input1, input2, target),
        sample_weight,
        where,
        margin=margin,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def modified_huber_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The squared hinge loss of the agreement a = score · label, made linear below −1.

    See `xploss.torch.ModifiedHuberLoss`.
    """
    return evaluate("ModifiedHuberLoss", (input, target), sample_weight, where, reduction=reduction)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Array,
    weight: Param | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The logistic loss of each of C classes, averaged over the classes.

    See `xploss.torch.MultiLabelSoftMarginLoss`.
    A drop-in for `torch.nn.functional.multilabel_soft_margin_loss`.
    """
    return evaluate(
        "MultiLabelSoftMarginLoss",
        (input, target),
        sample_weight,
        where,
        class_weight=weight,
        reduction=reduction_of(size_average, reduce, reduction),
        axis=axis,
    )


def multi_margin_loss(
    input: Tensor,
    target: Array,
    p: int = 1,
    margin: Param = 1.0,
    weight: Param | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Asks the label's score to lead that of every other class by a margin.

    See `xploss.torch.MultiMarginLoss`.
    A drop-in for `torch.nn.functional.multi_margin_loss`.
    """
    return evaluate(
        "MultiMarginLoss",
        (input, target),
        sample_weight,
        where,
        p=p,
        margin=margin,
        class_weight=weight,
        reduction=reduction_of(size_average, reduce, reduction),
        axis=axis,
        ignore_index=ignore_index,
    )


def multiclass_hinge_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Asks the label's score to lead that of its strongest rival by 1.

    See `xploss.torch.MulticlassHingeLoss`.
    """
    return evaluate(
        "MulticlassHingeLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def multiclass_perceptron_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""`MulticlassHingeLoss` without a margin: how far the label's score is from the best.

    See `xploss.torch.MulticlassPerceptronLoss`.
    """
    return evaluate(
        "MulticlassPerceptronLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def nll_loss(
    input: Tensor,
    target: Array,
    weight: Param | None = None,
    size_average: bool | None = None,
    ignore_index: int | None = -100,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    axis: int | str = 1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of the target, given the log-probability of each class.

    See `xploss.torch.NLLLoss`.
    A drop-in for `torch.nn.functional.nll_loss`.
    """
    return evaluate(
        "NLLLoss",
        (input, target),
        sample_weight,
        where,
        class_weight=weight,
        ignore_index=ignore_index,
        reduction=reduction_of(size_average, reduce, reduction),
        axis=axis,
    )


def nt_xent_loss(
    embeddings: Tensor,
    labels: Array,
    *,
    temperature: Param = 0.07,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The cross-entropy of each positive pair against its anchor's negatives.

    See `xploss.torch.NTXentLoss`.
    """
    return evaluate(
        "NTXentLoss",
        (embeddings, labels),
        sample_weight,
        where,
        temperature=temperature,
        reduction=reduction,
        block_size=block_size,
    )


def negative_binomial_nll_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a count, with a predicted mean and dispersion.

    See `xploss.torch.NegativeBinomialNLLLoss`.
    """
    return evaluate(
        "NegativeBinomialNLLLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction,
        axis=axis,
    )


def normal_crps_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The continuous ranked probability score of a normal distribution, in the target's units.

    See `xploss.torch.NormalCRPSLoss`.
    """
    return evaluate(
        "NormalCRPSLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def normal_nll_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a normal distribution with a predicted mean and scale.

    See `xploss.torch.NormalNLLLoss`.
    """
    return evaluate(
        "NormalNLLLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def ordinal_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of one of K ordered classes, from K − 1 logits.

    See `xploss.torch.OrdinalLoss`.
    """
    return evaluate(
        "OrdinalLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def pairwise_logistic_loss(
    input: Tensor,
    target: Array,
    *,
    lambdaweight: str | None = None,
    topn: int | None = None,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The logistic loss of each pair of a list's items that differ in relevance, as in RankNet.

    See `xploss.torch.PairwiseLogisticLoss`.
    """
    return evaluate(
        "PairwiseLogisticLoss",
        (input, target),
        sample_weight,
        where,
        lambdaweight=lambdaweight,
        topn=topn,
        reduction=reduction,
        axis=axis,
    )


def perceptron_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Linear in the agreement a = score · label where it is negative, and 0 elsewhere.

    See `xploss.torch.PerceptronLoss`.
    """
    return evaluate("PerceptronLoss", (input, target), sample_weight, where, reduction=reduction)


def periodic_loss(
    input: Tensor,
    target: Array,
    *,
    period: Param = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The error on a circle, where values a whole period apart are the same.

    See `xploss.torch.PeriodicLoss`.
    """
    return evaluate(
        "PeriodicLoss", (input, target), sample_weight, where, period=period, reduction=reduction
    )


def poisson_nll_loss(
    input: Tensor,
    target: Array,
    log_input: bool = True,
    full: bool | Literal["exact"] = False,
    size_average: bool | None = None,
    eps: Param = 1e-08,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of a count t under a Poisson distribution.

    See `xploss.torch.PoissonNLLLoss`.
    A drop-in for `torch.nn.functional.poisson_nll_loss`.
    """
    return evaluate(
        "PoissonNLLLoss",
        (input, target),
        sample_weight,
        where,
        log_input=log_input,
        full=full,
        eps=eps,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def poly_loss(
    input: Tensor,
    target: Array,
    *,
    epsilon: Param = 2.0,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The softmax cross-entropy, with the first term of its series in 1 − p reweighted.

    See `xploss.torch.PolyLoss`.
    """
    return evaluate(
        "PolyLoss",
        (input, target),
        sample_weight,
        where,
        epsilon=epsilon,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def pseudo_huber_loss(
    input: Tensor,
    target: Array,
    *,
    delta: Param = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A smooth `HuberLoss`: half the squared error near the target, and slope `delta` far away.

    See `xploss.torch.PseudoHuberLoss`.
    """
    return evaluate(
        "PseudoHuberLoss", (input, target), sample_weight, where, delta=delta, reduction=reduction
    )


def quantile_loss(
    input: Tensor,
    target: Array,
    *,
    quantile: Param = 0.5,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The pinball loss, whose minimiser is a quantile of the targets.

    See `xploss.torch.QuantileLoss`.
    """
    return evaluate(
        "QuantileLoss",
        (input, target),
        sample_weight,
        where,
        quantile=quantile,
        reduction=reduction,
    )


def rmse_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The root of the mean squared error, in the units of the target.

    See `xploss.torch.RMSELoss`.
    """
    return evaluate(
        "RMSELoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def ssim_loss(
    input: Tensor,
    target: Array,
    *,
    data_range: Param = 1.0,
    window: int = 11,
    sigma: float = 1.5,
    reduction: Reduction = "mean",
    channel_axis: int | str | None = 1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""One minus the structural similarity of two images or volumes.

    See `xploss.torch.SSIMLoss`.
    """
    return evaluate(
        "SSIMLoss",
        (input, target),
        sample_weight,
        where,
        data_range=data_range,
        window=window,
        sigma=sigma,
        reduction=reduction,
        channel_axis=channel_axis,
    )


def scale_invariant_log_loss(
    input: Tensor,
    target: Array,
    *,
    lambda_: Param = 0.5,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The squared error of logarithms, which forgives a factor common to a whole sample.

    See `xploss.torch.ScaleInvariantLogLoss`.
    """
    return evaluate(
        "ScaleInvariantLogLoss",
        (input, target),
        sample_weight,
        where,
        lambda_=lambda_,
        reduction=reduction,
        axis=axis,
    )


def segmentation(
    input: Tensor,
    target: Array,
    *,
    overlap: Loss = losses.DiceLoss(smooth=1.0, reduction="mean", axis=None),
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sigmoid: bool = False,
    include_background: bool = True,
    batch: bool = False,
    class_weight: Param | None = None,
    ignore_index: int | None = None,
    class_axis: int | str = 1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""An overlap loss for each class, from logits and labels, averaged over the classes.

    See `xploss.torch.Segmentation`.
    """
    return evaluate(
        "Segmentation",
        (input, target),
        sample_weight,
        where,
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


def siglip_loss(
    queries: Tensor,
    keys: Array,
    key_ids: Array | None = None,
    *,
    temperature: Param = 0.1,
    bias: Param = -10.0,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The logistic loss of telling, for every query and key, whether they match.

    See `xploss.torch.SigLIPLoss`.
    """
    return evaluate(
        "SigLIPLoss",
        (queries, keys, key_ids),
        sample_weight,
        where,
        temperature=temperature,
        bias=bias,
        reduction=reduction,
        block_size=block_size,
    )


def sigmoid_margin_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""A smooth step from 2 down to 0 in the agreement a = score · label.

    See `xploss.torch.SigmoidMarginLoss`.
    """
    return evaluate("SigmoidMarginLoss", (input, target), sample_weight, where, reduction=reduction)


def smooth_hinge_loss(
    input: Tensor,
    target: Array,
    *,
    gamma: Param = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The hinge loss of the agreement a = score · label, with a parabola in place of its corner.

    See `xploss.torch.SmoothHingeLoss`.
    """
    return evaluate(
        "SmoothHingeLoss", (input, target), sample_weight, where, gamma=gamma, reduction=reduction
    )


def smooth_l1_loss(
    input: Tensor,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    beta: Param = 1.0,
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The absolute error with its kink rounded off: `HuberLoss` divided by its threshold.

    See `xploss.torch.SmoothL1Loss`.
    A drop-in for `torch.nn.functional.smooth_l1_loss`.
    """
    return evaluate(
        "SmoothL1Loss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction_of(size_average, reduce, reduction),
        beta=beta,
    )


def soft_margin_loss(
    input: Tensor,
    target: Array,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The logistic loss of the agreement a = score · label.

    See `xploss.torch.SoftMarginLoss`.
    A drop-in for `torch.nn.functional.soft_margin_loss`.
    """
    return evaluate(
        "SoftMarginLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction_of(size_average, reduce, reduction),
    )


def sparsemax_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = 1,
    ignore_index: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The loss whose gradient is sparsemax(x) − t, as the cross-entropy's is softmax(x) − t.

    See `xploss.torch.SparsemaxLoss`.
    """
    return evaluate(
        "SparsemaxLoss",
        (input, target),
        sample_weight,
        where,
        reduction=reduction,
        axis=axis,
        ignore_index=ignore_index,
    )


def squared_epsilon_insensitive_loss(
    input: Tensor,
    target: Array,
    *,
    epsilon: Param = 0.1,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The square of `EpsilonInsensitiveLoss`, which has a continuous gradient.

    See `xploss.torch.SquaredEpsilonInsensitiveLoss`.
    """
    return evaluate(
        "SquaredEpsilonInsensitiveLoss",
        (input, target),
        sample_weight,
        where,
        epsilon=epsilon,
        reduction=reduction,
    )


def squared_hinge_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The square of the hinge loss of the agreement a = score · label.

    See `xploss.torch.SquaredHingeLoss`.
    """
    return evaluate("SquaredHingeLoss", (input, target), sample_weight, where, reduction=reduction)


def student_t_nll_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The negative log-likelihood of Student's t, with predicted location, scale and tails.

    See `xploss.torch.StudentTNLLLoss`.
    """
    return evaluate(
        "StudentTNLLLoss", (input, target), sample_weight, where, reduction=reduction, axis=axis
    )


def sum_squared_error_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""The squared error, summed over each sample's outputs and averaged over the samples.

    See `xploss.torch.SumSquaredErrorLoss`.
    """
    return evaluate(
        "SumSquaredErrorLoss", (input, target), sample_weight, where, reduction=reduction
    )


def sup_con_loss(
    embeddings: Tensor,
    labels: Array,
    *,
    temperature: Param = 0.1,
    reduction: Reduction = "mean",
    block_size: int | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Draws each embedding towards all others of its label, and away from the rest.

    See `xploss.torch.SupConLoss`.
    """
    return evaluate(
        "SupConLoss",
        (embeddings, labels),
        sample_weight,
        where,
        temperature=temperature,
        reduction=reduction,
        block_size=block_size,
    )


def triplet_margin_loss(
    anchor: Tensor,
    positive: Array,
    negative: Array,
    margin: Param = 1.0,
    p: float = 2.0,
    eps: Param = 1e-06,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    *,
    axis: int | str = -1,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Asks an anchor to be nearer to a positive example than to a negative one, by a margin.

    See `xploss.torch.TripletMarginLoss`.
    A drop-in for `torch.nn.functional.triplet_margin_loss`.
    """
    return evaluate(
        "TripletMarginLoss",
        (anchor, positive, negative),
        sample_weight,
        where,
        margin=margin,
        p=p,
        eps=eps,
        swap=swap,
        reduction=reduction_of(size_average, reduce, reduction),
        axis=axis,
    )


def tukey_loss(
    input: Tensor,
    target: Array,
    *,
    c: Param = 4.685,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Tukey's biweight: half the squared error near the target, and constant beyond `c`.

    See `xploss.torch.TukeyLoss`.
    """
    return evaluate("TukeyLoss", (input, target), sample_weight, where, c=c, reduction=reduction)


def tversky_loss(
    input: Tensor,
    target: Array,
    *,
    alpha: Param = 0.5,
    beta: Param = 0.5,
    smooth: Param = 1.0,
    reduction: Reduction = "mean",
    axis: int | str | tuple[int | str, ...] | None = None,
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""One minus the overlap of two regions, with separate prices for the two kinds of mistake.

    See `xploss.torch.TverskyLoss`.
    """
    return evaluate(
        "TverskyLoss",
        (input, target),
        sample_weight,
        where,
        alpha=alpha,
        beta=beta,
        smooth=smooth,
        reduction=reduction,
        axis=axis,
    )


def tweedie_loss(
    input: Tensor,
    target: Array,
    *,
    power: float = 1.5,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Half the deviance of a Tweedie distribution whose mean is μ = exp(pred).

    See `xploss.torch.TweedieLoss`.
    """
    return evaluate(
        "TweedieLoss", (input, target), sample_weight, where, power=power, reduction=reduction
    )


def wasserstein_critic_loss(
    input: Tensor,
    target: Array,
    *,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    where: Array | None = None,
) -> Tensor:
    r"""Minus the agreement a = score · label.

    See `xploss.torch.WassersteinCriticLoss`.
    """
    return evaluate(
        "WassersteinCriticLoss", (input, target), sample_weight, where, reduction=reduction
    )


resolve_former_names(globals())
