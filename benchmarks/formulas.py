"""Each loss as a user would write it in torch or JAX, where that framework lacks it.

A formula takes `TORCH` or `JAX` and the inputs, with rows on the last axis. The mean of its result
is the loss with default settings.
"""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import torch
from torch.nn import functional as F

_SHARED = ("abs", "amax", "amin", "argsort", "cos", "exp", "log", "log1p", "logaddexp")
_SHARED += ("arccos", "maximum", "minimum", "moveaxis", "sqrt", "tanh", "where")


def _namespace(module, **others):
    return SimpleNamespace(**{name: getattr(module, name) for name in _SHARED}, **others)


TORCH = _namespace(
    torch,
    arange=lambda count, like: torch.arange(count, dtype=like.dtype),
    cumlogsumexp=torch.logcumsumexp,
    lgamma=torch.lgamma,
    log_sigmoid=F.logsigmoid,
    log_softmax=F.log_softmax,
    logsumexp=torch.logsumexp,
    ndtr=torch.special.ndtr,
    norm=torch.linalg.vector_norm,
    relu=F.relu,
    sigmoid=torch.sigmoid,
    softmax=F.softmax,
    softplus=F.softplus,
    sort=lambda x: x.sort(-1).values,
    take=lambda x, indices: x.gather(-1, indices),
    to=lambda x, like: x.to(like.dtype),
)
JAX = _namespace(
    jnp,
    arange=lambda count, like: jnp.arange(count, dtype=like.dtype),
    cumlogsumexp=lambda x, axis: jax.lax.cumlogsumexp(x, axis % x.ndim),
    lgamma=jax.lax.lgamma,
    log_sigmoid=jax.nn.log_sigmoid,
    log_softmax=jax.nn.log_softmax,
    logsumexp=jax.nn.logsumexp,
    ndtr=lambda x: jax.lax.erfc(-x / math.sqrt(2)) / 2,
    norm=jnp.linalg.vector_norm,
    relu=jax.nn.relu,
    sigmoid=jax.nn.sigmoid,
    softmax=jax.nn.softmax,
    softplus=jax.nn.softplus,
    sort=jnp.sort,
    take=lambda x, indices: jnp.take_along_axis(x, indices, -1),
    to=lambda x, like: x.astype(like.dtype),
)


def at_label(xp, x, labels):
    return xp.take(x, labels[..., None])[..., 0]


def is_label(xp, x, labels):
    return xp.arange(x.shape[-1], labels) == labels[..., None]


# Regression and likelihoods


def huber(xp, p, t):
    size = xp.abs(p - t)
    return xp.where(size < 1, size * size / 2, size - 0.5)


def scale_invariant(xp, p, t):
    gaps = xp.log(p) - xp.log(t)
    return (gaps**2).mean(-1) - 0.5 * gaps.mean(-1) ** 2


def of_standard_score(formula):
    """The prediction is a location, the logarithm of a scale, and perhaps more."""

    def loss(xp, p, t):
        more = [p[..., index] for index in range(1, p.shape[-1])]
        return formula(xp, (t - p[..., 0]) * xp.exp(-more[0]), *more)

    return loss


def normal_crps(xp, z, log_scale):
    density = xp.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return xp.exp(log_scale) * (z * (2 * xp.ndtr(z) - 1) + 2 * density - 1 / math.sqrt(math.pi))


def student(xp, z, log_scale, log_df):
    df = xp.exp(log_df)
    constant = xp.lgamma(df / 2) - xp.lgamma((df + 1) / 2) + (log_df + math.log(math.pi)) / 2
    return (df + 1) / 2 * xp.log1p(z * z / df) + log_scale + constant


def negative_binomial(xp, p, t):
    odds, r = p[..., 0] - p[..., 1], xp.exp(p[..., 1])
    ways = xp.lgamma(t + r) - xp.lgamma(r) - xp.lgamma(t + 1)
    return r * xp.softplus(odds) + t * xp.softplus(-odds) - ways


def aft(xp, x, lower, upper):
    exact, ends = lower == upper, upper < math.inf
    a, b = xp.log(lower) - x, xp.log(xp.where(ends & ~exact, upper, 2 * lower)) - x
    between = xp.ndtr(-a) - xp.where(ends, xp.ndtr(-b), 0)
    density = a * a / 2 + math.log(2 * math.pi) / 2 + xp.log(lower)
    return xp.where(exact, density, -xp.log(between))


# Classes


def logistic(xp, p, t):
    return xp.softplus(p) - t * p


def binary_focal(xp, p, t):
    probability = xp.sigmoid(p)
    return logistic(xp, p, t) * (t * (1 - probability) + (1 - t) * probability) ** 2


def asymmetric(xp, x, t):
    p = xp.sigmoid(x)
    m = xp.relu(p - 0.05)
    return -(t * (1 - p) * xp.log(p) + (1 - t) * m**4 * xp.log(1 - m))


def margin(xp, v, t):
    return t * xp.relu(0.9 - v) ** 2 + 0.5 * (1 - t) * xp.relu(v - 0.1) ** 2


def of_log_probability(penalty):
    return lambda xp, p, y: penalty(xp, at_label(xp, xp.log_softmax(p, -1), y))


def lead_of_rival(xp, p, y):
    return xp.amax(xp.where(is_label(xp, p, y), -math.inf, p), -1) - at_label(xp, p, y)


def multi_margin(xp, p, y):
    return (xp.relu(1 + p - at_label(xp, p, y)[..., None]).sum(-1) - 1) / p.shape[-1]


def sparsemax(xp, x, y):
    sums = (-xp.sort(-x)).cumsum(-1)
    threshold = xp.amax((sums - 1) / (1 + xp.arange(x.shape[-1], x)), -1)
    p = xp.relu(x - threshold[..., None])
    return (p * x - p * p / 2).sum(-1) - at_label(xp, x, y) + 0.5


def ordinal(xp, x, y):
    ranks, y = xp.arange(x.shape[-1], y), y[..., None]
    each = xp.where(ranks <= y, xp.softplus(xp.where(ranks < y, -x, x)), 0)
    return each.sum() / (y + 1).clip(max=x.shape[-1]).sum()


def divergence(xp, log_q, log_p):
    return (xp.exp(log_q) * (log_q - log_p)).sum(-1)


def jensen_shannon(xp, student, teacher):
    log_p, log_q = xp.log_softmax(student, -1), xp.log_softmax(teacher, -1)
    log_m = xp.logaddexp(log_p, log_q) - math.log(2)
    return (divergence(xp, log_p, log_m) + divergence(xp, log_q, log_m)) / 2


def clipped_policy(xp, new, old, advantage):
    ratio = xp.exp(new - old)
    return -xp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)


# Embeddings


def cosine(xp, a, b):
    return (a * b).sum(-1) / xp.sqrt((a * a).sum(-1) * (b * b).sum(-1))


def cosine_embedding(xp, a, b, y):
    similarity = cosine(xp, a, b)
    return xp.where(y > 0, 1 - similarity, xp.relu(similarity))


def contrastive(xp, a, b, y):
    distance = xp.norm(a - b, axis=-1)
    return xp.where(y > 0, distance, xp.relu(1 - distance)) ** 2


def triplet(xp, anchor, positive, negative):
    return xp.relu(xp.norm(anchor - positive, axis=-1) - xp.norm(anchor - negative, axis=-1) + 1)


def scores(xp, a, b, temperature):
    a, b = (x / xp.norm(x, axis=-1, keepdims=True) for x in (a, b))
    return a / temperature @ b.T


def clip(xp, queries, keys):
    s = scores(xp, queries, keys, 0.07)
    return (xp.logsumexp(s, 0) + xp.logsumexp(s, 1)) / 2 - s.diagonal()


def siglip(xp, queries, keys):
    s = scores(xp, queries, keys, 0.1) - 10
    return xp.softplus(s).sum(-1) - s.diagonal()


def in_groups(xp, x, labels, temperature):
    """The scores, which are of one group, and which are of one sample."""
    places = xp.arange(len(labels), labels)
    return scores(xp, x, x, temperature), labels[:, None] == labels, places[:, None] == places


def supervised_contrastive(xp, x, labels):
    s, same, own = in_groups(xp, x, labels, 0.1)
    log_p, positive = xp.log_softmax(xp.where(own, -1e4, s), -1), same & ~own
    return -xp.where(positive, log_p, 0).sum(-1) / positive.sum(-1)


def nt_xent(xp, x, labels):
    s, same, own = in_groups(xp, x, labels, 0.07)
    negatives, positive = xp.logsumexp(xp.where(same, -1e4, s), -1)[:, None], same & ~own
    return xp.where(positive, xp.softplus(negatives - s), 0).sum() / positive.sum()


# Regions


def giou(xp, a, b):
    def area(low, high):
        sides = xp.relu(high - low)
        return math.prod(sides[..., axis] for axis in range(rank))

    rank = a.shape[-1] // 2
    (a_low, a_high), (b_low, b_high) = ((x[..., :rank], x[..., rank:]) for x in (a, b))
    both = area(xp.maximum(a_low, b_low), xp.minimum(a_high, b_high))
    hull = area(xp.minimum(a_low, b_low), xp.maximum(a_high, b_high))
    union = area(a_low, a_high) + area(b_low, b_high) - both
    return 1 - both / (union + 1e-7) + (hull - union) / (hull + 1e-7)


def ssim(xp, x, y):
    """By shifted slices, which compile to something quicker than a convolution."""
    bell = [math.exp(-((i - 5) ** 2) / 4.5) for i in range(11)]

    def mean(z):
        z = sum(w / sum(bell) * z[..., i : z.shape[-2] - 10 + i, :] for i, w in enumerate(bell))
        return sum(w / sum(bell) * z[..., i : z.shape[-1] - 10 + i] for i, w in enumerate(bell))

    a, b = mean(x), mean(y)
    luminance = (2 * a * b + 1e-4) / (a**2 + b**2 + 1e-4)
    return 1 - luminance * (2 * (mean(x * y) - a * b) + 9e-4) / (
        mean(x**2 + y**2) - a**2 - b**2 + 9e-4
    )


def tversky(p, t, price, smooth=1.0):
    hits = (p * t).sum(1)
    return 1 - (hits + smooth) / (hits + price * (p.sum(1) + t.sum(1) - 2 * hits) + smooth)


def generalized_dice(xp, p, t):
    volumes = t.sum(1)
    weights = (xp.amin(volumes, -1)[:, None] / volumes) ** 2
    hits, sizes = (weights * (p * t).sum(1)).sum(-1), (weights * (p.sum(1) + volumes)).sum(-1)
    return 1 - 2 * (hits + 1) / (sizes + 2)


def dice_and(term, smooth=5e-6):
    def loss(xp, x, labels):
        t = xp.to(is_label(xp, x, labels), x)
        return tversky(xp.softmax(x, -1), t, 0.5, smooth).mean(-1) + term(xp, x, t)

    return loss


def class_margin(lowered):
    def formula(xp, x, weight, labels):
        cosines = scores(xp, x, weight, 1.0)
        own = lowered(xp, at_label(xp, cosines, labels))[:, None]
        logits = 64 * xp.where(is_label(xp, cosines, labels), own, cosines)
        return -at_label(xp, xp.log_softmax(logits, -1), labels)

    return formula


def turned(xp, cosine):
    beyond = cosine < -math.cos(0.5)
    return xp.where(beyond, cosine - 0.5 * math.sin(0.5), xp.cos(xp.arccos(cosine) + 0.5))


# Orders


def lovasz(xp, x, labels):
    own = xp.moveaxis(xp.to(is_label(xp, x, labels), x), -1, 1)
    errors = xp.abs(own - xp.moveaxis(xp.softmax(x, -1), -1, 1))
    order = xp.argsort(-errors, -1)
    own, size = xp.take(own, order), own.sum(-1)[..., None]
    jaccard = 1 - (size - own.cumsum(-1)) / (size + (1 - own).cumsum(-1))
    errors = xp.take(errors, order)
    later = (errors[..., 1:] * (jaccard[..., 1:] - jaccard[..., :-1])).sum(-1)
    return (errors[..., 0] * jaccard[..., 0] + later).mean(-1)


def ensemble_crps(xp, x, y):
    count = x.shape[-1]
    spread = (xp.sort(x) * (2 * xp.arange(count, x) - count + 1)).sum(-1) / count**2
    return xp.abs(x - y[..., None]).mean(-1) - spread


def surprise_of_order(xp, x, order):
    """Each element is drawn from itself and those before it."""
    x = xp.take(x, order)
    return xp.cumlogsumexp(x, -1) - x


def cox(xp, x, time, event):
    order = xp.argsort(-time)
    return (surprise_of_order(xp, x, order) * xp.take(event, order)).sum() / event.sum()


def pairwise_logistic(xp, x, y):
    wins = y[..., None] > y[..., None, :]
    return xp.where(wins, xp.softplus(x[..., None, :] - x[..., None]), 0).sum() / wins.sum()


FORMULAS = {
    "AFTLoss": aft,
    "ArcFaceLoss": class_margin(turned),
    "AsymmetricLoss": asymmetric,
    "BCELoss": lambda xp, p, t: -t * xp.log(p) - (1 - t) * xp.log1p(-p),
    "BinaryFocalLoss": binary_focal,
    "BoxIoU3DLoss": giou,
    "BoxIoULoss": giou,
    "CLIPLoss": clip,
    "CapsuleMarginLoss": lambda xp, p, t: margin(xp, xp.norm(p, axis=-1), t),
    "CategoricalCrossEntropyLoss": lambda xp, p, y: -xp.log(at_label(xp, p, y)),
    "CauchyLoss": lambda xp, p, t: xp.log1p((p - t) ** 2 / 2),
    "CharbonnierLoss": lambda xp, p, t: xp.sqrt((p - t) ** 2 + 1e-6),
    "ClippedPolicyLoss": clipped_policy,
    "ContrastiveLoss": contrastive,
    "CosFaceLoss": class_margin(lambda xp, cosine: cosine - 0.35),
    "CosineEmbeddingLoss": cosine_embedding,
    "CosineLoss": lambda xp, p, t: 1 - cosine(xp, p, t),
    "CoxLoss": cox,
    "DPOLoss": lambda xp, c, r, ref_c, ref_r: -xp.log_sigmoid(0.1 * (c - r - ref_c + ref_r)),
    "DWDLoss": lambda xp, p, y: xp.where(p * y <= 0.5, 1 - p * y, 0.25 / (p * y).clip(min=0.5)),
    "DiceCELoss": dice_and(lambda xp, x, t: -(xp.log_softmax(x, -1) * t).sum(-1).mean(1)),
    "DiceFocalLoss": dice_and(lambda xp, x, t: binary_focal(xp, x, t).mean((1, 2))),
    "DiceLoss": lambda xp, p, t: tversky(p, t, 0.5),
    "DistillationLoss": lambda xp, s, t: divergence(xp, *(xp.log_softmax(x, -1) for x in (t, s))),
    "EnsembleCRPSLoss": ensemble_crps,
    "EpsilonInsensitiveLoss": lambda xp, p, t: xp.relu(xp.abs(p - t) - 0.1),
    "ExpectileLoss": lambda xp, p, t: xp.abs(0.8 - xp.to(p > t, p)) * (p - t) ** 2,
    "ExponentialLoss": lambda xp, p, y: xp.exp(-p * y),
    "FocalLoss": of_log_probability(lambda xp, x: -0.25 * (1 - xp.exp(x)) ** 2 * x),
    "GammaLoss": lambda xp, p, t: p - xp.log(t) + t * xp.exp(-p) - 1,
    "GaussianNLLLoss": lambda xp, p, t, var: (xp.log(var) + (p - t) ** 2 / var) / 2,
    "GeneralizedCrossEntropyLoss": of_log_probability(lambda xp, x: 2 - 2 * xp.exp(x / 2)),
    "GeneralizedDiceLoss": generalized_dice,
    "GeneralizedKLLoss": lambda xp, p, t: (t * (xp.log(t) - p) - t + xp.exp(p)).sum(-1),
    "HalfSumSquaredErrorLoss": lambda xp, p, t: ((p - t) ** 2).sum(-1) / 2,
    "HingeEmbeddingLoss": lambda xp, p, y: xp.where(y > 0, p, xp.relu(1 - p)),
    "HingeLoss": lambda xp, p, y: xp.relu(1 - p * y),
    "InfoNCELoss": lambda xp, q, k: -xp.log_softmax(scores(xp, q, k, 0.07), -1).diagonal(),
    "JaccardLoss": lambda xp, p, t: tversky(p, t, 1.0),
    "JensenShannonLoss": jensen_shannon,
    "L1Loss": lambda xp, p, t: xp.abs(p - t),
    "LaplaceNLLLoss": of_standard_score(lambda xp, z, s: xp.abs(z) + s + math.log(2)),
    "LinearHead": lambda xp, x, w, y: -at_label(xp, xp.log_softmax(x @ w.T, -1), y),
    "ListMLELoss": lambda xp, x, y: surprise_of_order(xp, x, xp.argsort(y, -1)).sum(-1),
    "ListwiseSoftmaxLoss": lambda xp, p, t: -(t * xp.log_softmax(p, -1)).sum(-1),
    "LogCoshLoss": lambda xp, p, t: xp.softplus(2 * (p - t)) - (p - t) - math.log(2),
    "LovaszSoftmaxLoss": lovasz,
    "LpLoss": lambda xp, p, t: xp.abs(p - t) ** 1.5,
    "MAPELoss": lambda xp, p, t: xp.abs((p - t) / t),
    "MSLELoss": lambda xp, p, t: (xp.log1p(p) - xp.log1p(t)) ** 2,
    "MarginLoss": margin,
    "MarginRankingLoss": lambda xp, a, b, y: xp.relu(y * (b - a)),
    "ModifiedHuberLoss": lambda xp, p, y: xp.where(p * y > -1, xp.relu(1 - p * y) ** 2, -4 * p * y),
    "MultiLabelSoftMarginLoss": lambda xp, p, t: logistic(xp, p, t).mean(-1),
    "MultiMarginLoss": multi_margin,
    "MulticlassHingeLoss": lambda xp, p, y: xp.relu(1 + lead_of_rival(xp, p, y)),
    "MulticlassPerceptronLoss": lambda xp, p, y: xp.amax(p, -1) - at_label(xp, p, y),
    "NLLLoss": lambda xp, p, y: -at_label(xp, p, y),
    "NTXentLoss": nt_xent,
    "NegativeBinomialNLLLoss": negative_binomial,
    "NormalCRPSLoss": of_standard_score(normal_crps),
    "NormalNLLLoss": of_standard_score(lambda xp, z, s: z * z / 2 + s + math.log(2 * math.pi) / 2),
    "OrdinalLoss": ordinal,
    "PairwiseLogisticLoss": pairwise_logistic,
    "PerceptronLoss": lambda xp, p, y: xp.relu(-p * y),
    "PeriodicLoss": lambda xp, p, t: 1 - xp.cos(2 * math.pi * (p - t)),
    "PoissonNLLLoss": lambda xp, p, t: xp.exp(p) - t * p,
    "PolyLoss": of_log_probability(lambda xp, x: 2 * (1 - xp.exp(x)) - x),
    "PseudoHuberLoss": lambda xp, p, t: xp.sqrt(1 + (p - t) ** 2) - 1,
    "QuantileLoss": lambda xp, p, t: xp.maximum(0.5 * (t - p), 0.5 * (p - t)),
    "RMSELoss": lambda xp, p, t: xp.sqrt(((p - t) ** 2).mean()),
    "SSIMLoss": ssim,
    "ScaleInvariantLogLoss": scale_invariant,
    "Segmentation": dice_and(lambda xp, x, t: 0, smooth=1.0),
    "SigLIPLoss": siglip,
    "SigmoidMarginLoss": lambda xp, p, y: 1 - xp.tanh(p * y),
    "SmoothHingeLoss": lambda xp, p, y: huber(xp, xp.relu(1 - p * y), 0),
    "SoftMarginLoss": lambda xp, p, y: xp.softplus(-p * y),
    "SparsemaxLoss": sparsemax,
    "SquaredEpsilonInsensitiveLoss": lambda xp, p, t: xp.relu(xp.abs(p - t) - 0.1) ** 2,
    "SquaredHingeLoss": lambda xp, p, y: xp.relu(1 - p * y) ** 2,
    "StudentTNLLLoss": of_standard_score(student),
    "SumSquaredErrorLoss": lambda xp, p, t: ((p - t) ** 2).sum(-1),
    "SupConLoss": supervised_contrastive,
    "TripletMarginLoss": triplet,
    "TukeyLoss": lambda xp, p, t: 4.685**2 / 6 * (1 - xp.relu(1 - ((p - t) / 4.685) ** 2) ** 3),
    "TverskyLoss": lambda xp, p, t: tversky(p, t, 0.5),
    "TweedieLoss": lambda xp, p, t: 2 * t * xp.exp(-p / 2) + 2 * xp.exp(p / 2) - 4 * xp.sqrt(t),
    "WassersteinCriticLoss": lambda xp, p, y: -p * y,
}
