"""The losses of a matrix product. Each definition makes the whole product."""

import numpy as np

import xploss
from tests.support.case import Case

CLASSES = 5


def pair_losses(name, first, second, temperature=0.2, bias=-10.0):
    """The loss of each anchor from the whole scores, and what it counts in the mean."""
    import torch  # which the checks of other platforms lack
    from torch.nn.functional import logsigmoid, normalize

    labelled = name in ("NTXentLoss", "SupConLoss")
    scores = (
        normalize(first, dim=1) @ normalize(first if labelled else second, dim=1).T / temperature
    )
    own, ones = torch.eye(*scores.shape, dtype=torch.bool), scores.new_ones(len(scores))
    if name == "SigLIPLoss":
        return -logsigmoid((scores + bias) * (2 * own - 1)).sum(1), ones
    if not labelled:
        rows, columns = (-scores.log_softmax(axis).diagonal() for axis in (1, 0))
        return (rows + columns) / 2 if name == "CLIPLoss" else rows, ones
    same = second[:, None] == second
    positive, left_out = same & ~own, own if name == "SupConLoss" else same
    total, count = scores.masked_fill(left_out, -1e30).logsumexp(1, keepdim=True), positive.sum(1)
    if name == "SupConLoss":
        return ((total - scores) * positive).sum(1) / count.clip(1), ones * (count > 0)
    return (-logsigmoid(scores - total) * positive).sum(1), ones * count


def of_pairs(loss, *inputs):
    bias = getattr(loss, "bias", 0)
    return pair_losses(type(loss).__name__, *inputs, loss.temperature, bias)[0]


def of_logits(head, hidden, weight, labels, bias):
    """The cross-entropy, and in a sum the multiclass hinge loss too."""
    logits, kept = hidden @ weight.T + bias, labels != 100
    own = logits.gather(-1, (labels * kept)[..., None])
    value = logits.logsumexp(-1) - own[..., 0]
    if isinstance(head.loss, xploss.Sum):
        value = value + 0.5 * ((1 + logits - own).clip(min=0).sum(-1) - 1) / CLASSES
    return value * kept


def of_angles(loss, embeddings, weight, labels):
    import torch

    cosines = torch.cosine_similarity(embeddings[:, None], weight[None], dim=-1)
    lowered = cosines - loss.margin
    if isinstance(loss, xploss.ArcFaceLoss):
        turned, beyond = cosines.acos() + loss.margin, loss.margin * np.sin(loss.margin)
        lowered = torch.where(turned <= np.pi, turned.cos(), cosines - beyond)
    logits = loss.scale * torch.where(torch.eye(CLASSES, dtype=bool)[labels], lowered, cosines)
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def faces(rng, shape):
    weight = rng.normal(size=(CLASSES, shape[1]))
    return rng.normal(size=shape), weight, rng.integers(CLASSES, size=shape[0])


def layer(rng, shape):
    labels = rng.integers(CLASSES, size=shape[:-1])
    labels.flat[1::4] = 100
    hidden, weight, bias = (rng.normal(size=n) for n in (shape, (CLASSES, shape[-1]), CLASSES))
    return hidden, weight, labels, bias


def keys(rng, shape):
    return rng.normal(size=(2, *shape))


def groups(rng, shape):
    return rng.normal(size=shape), np.resize([4, 2, 2, 7, 2, 0, 4], shape[0])


PRODUCT = {
    "bound": "it has a matrix product",
    "hessian": "torch and JAX give it",
    "derive": "it has no formula",
    "any shape": "its inputs differ in shape",
    "kernel": "it is a loop over blocks",
    "dask": "it is a loop over blocks",
}
HEAD = {
    "definition": of_logits,
    "make": layer,
    "labels": True,
    "shared": ("weight", "bias"),
    "cannot": PRODUCT
    | {"adapter": "its module holds another", "limit": "∞ times a weight has no one sign"}
    | {"one rounding": "its products are in half precision, as a linear layer's are"},
}
PAIRS = {
    "definition": of_pairs,
    "shape": (7, 4),
    "smooth_at_zero": False,
    "cannot": PRODUCT | {"independence": "each sample is a negative of the others"},
}
FACES = {
    "definition": of_angles,
    "make": faces,
    "shape": (7, 4),
    "labels": True,
    "shared": ("weight",),
    "smooth_at_zero": False,
    "cannot": PRODUCT,
}
ENTROPY = xploss.CrossEntropyLoss(ignore_index=100)
BOTH = ENTROPY + 0.5 * xploss.MultiMarginLoss(ignore_index=100)

CASES = [
    Case(xploss.LinearHead(ENTROPY, block_size=2), None, unusual=True, **HEAD),
    Case(xploss.LinearHead(BOTH), None, "sum", **HEAD),
    Case(xploss.InfoNCELoss(0.25), None, make=keys, **PAIRS),
    Case(xploss.CLIPLoss(0.25, block_size=3), None, make=keys, unusual=True, **PAIRS),
    Case(xploss.SigLIPLoss(0.25, -2.0), None, make=keys, **PAIRS),
    Case(xploss.ArcFaceLoss(1.0, 4, block_size=3), None, unusual=True, **FACES),
    Case(xploss.CosFaceLoss(0.25, 4), None, **FACES),
    Case(xploss.NTXentLoss(0.25), None, make=groups, **PAIRS),
    Case(xploss.SupConLoss(0.25, block_size=3), None, make=groups, unusual=True, **PAIRS),
]
