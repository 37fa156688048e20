"""What each loss is timed beside: the peers that have it, or else its plain formula."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from optax import losses as optax
from sklearn._loss import loss as sklearn

import xploss
import xploss.torch


def margin(xp, v, t):
    return t * (0.9 - v).clip(min=0) ** 2 + 0.5 * (1 - t) * (v - 0.1).clip(min=0) ** 2


def log_softmax(xp, x):
    return x.log_softmax(-1) if xp is torch else jax.nn.log_softmax(x)


def log_sigmoid(xp, x):
    return (torch.nn.functional.logsigmoid if xp is torch else jax.nn.log_sigmoid)(x)


def divergence(xp, log_q, log_p):
    return (xp.exp(log_q) * (log_q - log_p)).sum(-1)


def jensen_shannon(xp, student, teacher):
    log_p, log_q = log_softmax(xp, student), log_softmax(xp, teacher)
    log_m = xp.logaddexp(log_p, log_q) - np.log(2)
    return (divergence(xp, log_p, log_m) + divergence(xp, log_q, log_m)) / 2


def clipped_policy(xp, new, old, advantage):
    ratio = xp.exp(new - old)
    return -xp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)


def asymmetric(xp, x, t):
    p = 1 / (1 + xp.exp(-x))
    m = (p - 0.05).clip(min=0)
    return -(t * (1 - p) * xp.log(p) + (1 - t) * m**4 * xp.log(1 - m)).sum(-1)


def giou(xp, a, b):
    def area(low, high):
        sides = (high - low).clip(min=0)
        return sides[:, 0] * sides[:, 1]

    both = area(xp.maximum(a[:, :2], b[:, :2]), xp.minimum(a[:, 2:], b[:, 2:]))
    hull = area(xp.minimum(a[:, :2], b[:, :2]), xp.maximum(a[:, 2:], b[:, 2:]))
    union = area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - both
    return 1 - both / (union + 1e-7) + (hull - union) / (hull + 1e-7)


PLAIN = {
    "DistillationLoss": lambda xp, s, t: divergence(xp, log_softmax(xp, t), log_softmax(xp, s)),
    "JensenShannonLoss": jensen_shannon,
    "DPOLoss": lambda xp, c, r, ref_c, ref_r: -log_sigmoid(xp, 0.1 * (c - r - ref_c + ref_r)),
    "ClippedPolicyLoss": clipped_policy,
    "AsymmetricLoss": asymmetric,
    "BoxIoULoss": giou,
    "SumSquaredErrorLoss": lambda xp, p, t: ((p - t) ** 2).sum(-1),
    "HalfSumSquaredErrorLoss": lambda xp, p, t: ((p - t) ** 2).sum(-1) / 2,
    "MarginLoss": margin,
    "CapsuleMarginLoss": lambda xp, p, t: margin(xp, xp.linalg.vector_norm(p, axis=-1), t),
}
"""Plain formulas, timed in both torch and JAX."""

OPTAX = {
    "MSELoss": optax.squared_error,
    "HuberLoss": optax.huber_loss,
    "SmoothL1Loss": optax.huber_loss,
    "LogCoshLoss": optax.log_cosh,
    "KLDivLoss": optax.kl_divergence,
    "GeneralizedKLLoss": optax.generalized_kl_divergence,
    "BCEWithLogitsLoss": optax.sigmoid_binary_cross_entropy,
    "BinaryFocalLoss": optax.sigmoid_focal_loss,
    "HingeLoss": optax.hinge_loss,
    "PerceptronLoss": optax.perceptron_loss,
    "ModifiedHuberLoss": lambda p, t: 4 * optax.sparsemax_loss(p, t > 0),
    "CrossEntropyLoss": optax.softmax_cross_entropy_with_integer_labels,
    "PolyLoss": lambda p, y: optax.poly_loss_cross_entropy(p, jax.nn.one_hot(y, p.shape[-1])),
    "SparsemaxLoss": optax.multiclass_sparsemax_loss,
    "MulticlassHingeLoss": optax.multiclass_hinge_loss,
    "MulticlassPerceptronLoss": optax.multiclass_perceptron_loss,
    "ListwiseSoftmaxLoss": lambda p, t: optax.ranking_softmax_loss(p, t, reduce_fn=None),
    "CosineLoss": optax.cosine_distance,
    "TripletMarginLoss": optax.triplet_margin_loss,
}

SCIKIT_LEARN = {
    "MSELoss": sklearn.HalfSquaredError,
    "L1Loss": sklearn.AbsoluteError,
    "QuantileLoss": sklearn.PinballLoss,
    "HuberLoss": lambda: sklearn.HuberLoss(delta=1.0),
    "PoissonNLLLoss": sklearn.HalfPoissonLoss,
    "GammaLoss": sklearn.HalfGammaLoss,
    "TweedieLoss": sklearn.HalfTweedieLoss,
    "BCEWithLogitsLoss": sklearn.HalfBinomialLoss,
    "CrossEntropyLoss": sklearn.HalfMultinomialLoss,
    "ExponentialLoss": sklearn.ExponentialLoss,
}


def at_label(x, labels):
    return jnp.take_along_axis(x, labels[:, None], axis=-1)


def tversky(p, t, price):
    hits = (p * t).sum(-1)
    return 1 - (hits + 1) / (hits + price * (p.sum(-1) + t.sum(-1) - 2 * hits) + 1)


def generalized_dice(p, t):
    volumes = t.sum(1)
    weights = (volumes.min(-1, keepdims=True) / volumes) ** 2
    hits, sizes = (weights * (p * t).sum(1)).sum(-1), (weights * (p.sum(1) + volumes)).sum(-1)
    return 1 - 2 * (hits + 1) / (sizes + 2)


def scale_invariant(p, t):
    gaps = jnp.log(p) - jnp.log(t)
    return (gaps**2).mean(-1) - 0.5 * gaps.mean(-1) ** 2


def contrastive(a, b, y):
    distance = jnp.linalg.norm(a - b, axis=-1)
    return jnp.where(y > 0, distance, jax.nn.relu(1 - distance)) ** 2


def focal(p, y):
    log_p = at_label(jax.nn.log_softmax(p), y)
    return -0.25 * (1 - jnp.exp(log_p)) ** 2 * log_p


def smooth_hinge(p, y):
    return jnp.where(p * y > 0, jax.nn.relu(1 - p * y) ** 2 / 2, 0.5 - p * y)


PLAIN_JAX = {
    "PseudoHuberLoss": lambda p, t: jnp.sqrt(1 + (p - t) ** 2) - 1,
    "CharbonnierLoss": lambda p, t: jnp.sqrt((p - t) ** 2 + 1e-6),
    "QuantileLoss": lambda p, t: jnp.maximum(0.5 * (t - p), 0.5 * (p - t)),
    "LpLoss": lambda p, t: jnp.abs(p - t) ** 1.5,
    "EpsilonInsensitiveLoss": lambda p, t: jax.nn.relu(jnp.abs(p - t) - 0.1),
    "SquaredEpsilonInsensitiveLoss": lambda p, t: jax.nn.relu(jnp.abs(p - t) - 0.1) ** 2,
    "PeriodicLoss": lambda p, t: 1 - jnp.cos(2 * np.pi * (p - t)),
    "MAPELoss": lambda p, t: jnp.abs((p - t) / t),
    "MSLELoss": lambda p, t: (jnp.log1p(p) - jnp.log1p(t)) ** 2,
    "RMSELoss": lambda p, t: jnp.sqrt(((p - t) ** 2).mean()),
    "ScaleInvariantLogLoss": scale_invariant,
    "GammaLoss": lambda p, t: p - jnp.log(t) + t * jnp.exp(-p) - 1,
    "TweedieLoss": lambda p, t: 2 * t * jnp.exp(-p / 2) + 2 * jnp.exp(p / 2) - 4 * jnp.sqrt(t),
    "SquaredHingeLoss": lambda p, y: jax.nn.relu(1 - p * y) ** 2,
    "SmoothHingeLoss": smooth_hinge,
    "ExponentialLoss": lambda p, y: jnp.exp(-p * y),
    "SigmoidMarginLoss": lambda p, y: 1 - jnp.tanh(p * y),
    "DWDLoss": lambda p, y: jnp.where(p * y <= 0.5, 1 - p * y, 0.25 / jnp.maximum(p * y, 0.5)),
    "WassersteinCriticLoss": lambda p, y: -p * y,
    "CategoricalCrossEntropyLoss": lambda p, y: -jnp.log(at_label(p, y)),
    "FocalLoss": focal,
    "GeneralizedCrossEntropyLoss": lambda p, y: 2 - 2 * jnp.sqrt(at_label(jax.nn.softmax(p), y)),
    "ContrastiveLoss": contrastive,
    # optax's Dice loss cannot take probabilities under jit.
    "TverskyLoss": lambda p, t: tversky(p, t, 0.5),
    "DiceLoss": lambda p, t: tversky(p, t, 0.5),
    "JaccardLoss": lambda p, t: tversky(p, t, 1.0),
    "GeneralizedDiceLoss": generalized_dice,
}
"""For the losses that neither torch nor optax has."""

SETTINGS = {"LpLoss": {"p": 1.5}}
"""Where the default would be a special case."""


def timed_losses():
    """The names of those that have a peer."""
    known = {*PLAIN, *OPTAX, *PLAIN_JAX, *vars(torch.nn)}
    return sorted(known.intersection(xploss.losses.__all__))


def loss_named(name):
    return getattr(xploss, name)(**SETTINGS.get(name, {}))


def module_for(loss):
    """Ours in torch: the class of `xploss.torch`, with the same settings."""
    name = type(loss).__name__
    classes = {"class_axis": loss.class_axis} if hasattr(loss, "class_axis") else {}
    return getattr(xploss.torch, name)(
        reduction=loss.reduction, **classes, **SETTINGS.get(name, {})
    )


def in_torch(loss):
    """The peer's mean loss as a function of tensors, or None."""
    name = type(loss).__name__
    if name in PLAIN:
        return lambda *inputs: PLAIN[name](torch, *inputs).mean()
    return getattr(torch.nn, name)(reduction=loss.reduction) if hasattr(torch.nn, name) else None


def in_jax(loss, inputs):
    """The peer's name, and its mean loss as a function of JAX arrays, or None."""
    name = type(loss).__name__
    if name == "CrossEntropyLoss" and inputs[1].shape == inputs[0].shape:
        return "optax", lambda *inputs: optax.softmax_cross_entropy(*inputs).mean()
    if name in PLAIN:
        return "JAX", lambda *inputs: PLAIN[name](jnp, *inputs).mean()
    for peer, table in [("optax", OPTAX), ("JAX", PLAIN_JAX)]:
        if name in table:
            return peer, lambda *inputs, formula=table[name]: formula(*inputs).mean()
    return None
