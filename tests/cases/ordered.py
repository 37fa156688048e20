"""The losses that sort or scan. Each definition is for one sample."""

import itertools
import math

import numpy as np

import xploss
from tests.support.case import Case


def ctc(loss, log_probs, target, duration, length):
    """A sum over every alignment."""
    wanted, paths = target[:length].tolist(), []
    for path in itertools.product(range(log_probs.shape[1]), repeat=int(duration)):
        if [c for c, _ in itertools.groupby(path) if c != loss.blank] == wanted:
            paths.append(log_probs[range(duration), path].sum())
    return -stack(paths).logsumexp(0)


def lovasz(loss, logits, labels):
    """The integral over thresholds of the Jaccard loss of the pixels whose error exceeds each."""
    kept, total, absent = labels.ravel() != loss.ignore_index, 0 * logits.sum(), 0
    for c, p in enumerate(logits.softmax(0).flatten(1)[:, kept]):
        own = labels.ravel()[kept] == c
        errors = (p - own.double()).abs()
        if loss.classes == "present" and not own.any():
            absent += 1
            continue
        levels = [*errors.sort(descending=True).values, 0]
        for high, low in itertools.pairwise(levels):
            wrong = errors >= high
            total += loss.class_weight[c] * (high - low) * wrong.sum() / (own | wrong).sum()
    return total / (len(logits) - absent)


def crps(loss, x, y):
    return (x - y).abs().mean() - (x[:, None] - x).abs().sum() / (2 * len(x) * (len(x) - loss.fair))


def cox(loss, x, time, event, strata=None, entry=None, *, weight=None):
    weight, total = x.new_ones(len(x)) if weight is None else weight, 0 * x.sum()
    strata = x.new_zeros(len(x)) if strata is None else strata
    for t, stratum in {*zip(time[event == 1].tolist(), strata[event == 1].tolist(), strict=True)}:
        tied, risk = (time == t) & (event == 1) & (strata == stratum), weight * x.exp()
        at_risk = (time >= t) & (strata == stratum) & (True if entry is None else entry < t)
        for gone in range(count := int(tied.sum())):
            share = (loss.ties_method == "efron") * gone / count
            total += weight[tied].mean() * (risk[at_risk].sum() - risk[tied].sum() * share).log()
        total -= (weight * x)[tied].sum()
    return total


def listmle(loss, x, y):
    x = x[y.argsort(descending=True, stable=True)]
    return sum(x[i:].logsumexp(0) - x[i] for i in range(len(x)))


def pairwise(loss, x, y):
    def ndcg(order):
        return sum((2 ** y[i] - 1) / math.log2(2 + k) for k, i in enumerate(order[: loss.topn]))

    order, total = x.argsort(descending=True).tolist(), 0 * x.sum()
    for i, j in (y[:, None] > y).nonzero().tolist():
        swapped = [{i: j, j: i}.get(k, k) for k in order]
        change = abs(ndcg(swapped) - ndcg(order)) / ndcg(y.argsort(descending=True).tolist())
        total += (change if loss.lambdaweight else 1) * (x[j] - x[i]).exp().log1p()
    return total


def stack(tensors):
    import torch  # which the checks of other platforms lack

    return torch.stack(tensors)


def speech(rng, shape):
    """Targets of 3, 2 and 0 labels, of which the first repeats one. The padding is anything."""
    kinds = np.arange(shape[0]) % 3
    targets = np.array([[2, 2, 0], [0, 2, 77], [7, 7, 7]])[kinds]
    return rng.normal(size=shape), targets, shape[1] - kinds, np.array([3, 2, 0])[kinds]


def graded(scores, grades, *others):
    """Whole grades from 0 to 3, so that some are tied."""
    return scores, np.floor(np.abs(2 * grades)) % 4, *others


def in_wards(scores, time, event, strata, *entry):
    """Three strata, and entries that are often at the time of another's event."""
    scores, time, event = graded(scores, time, event)
    wards = np.floor(9 * strata).astype(int) % 3 - 1
    return scores, time, event, wards, *(time - 1 - np.floor(abs(x)) for x in entry)


def with_ignored_pixels(logits, labels):
    return logits, np.where(np.arange(labels.size).reshape(labels.shape) % 4 == 1, 100, labels)


SORTS = {"bound": "it sorts or scans", "derive": "it sorts or scans"}


def case(loss, definition, variant="", cannot=SORTS, **keywords):
    def each_sample(loss, *inputs):
        return stack([definition(loss, *unit) for unit in zip(*inputs, strict=True)])

    return Case(loss, None, variant, definition=each_sample, cannot=cannot, **keywords)


LISTS = {"shape": (3, 19), "adjust": graded, "constant": ("target",)}
TIMES = {**LISTS, "constant": ("time", "event")}

CASES = [
    case(
        xploss.CTCLoss(1, batch_first=True, per_label=False),
        ctc,
        shape=(3, 5, 3),
        make=speech,
        unusual=True,
        cannot=SORTS
        | {"hessian": "torch and JAX give it", "any shape": "its targets have their own length"}
        | {"limit": "a log-probability cannot be infinitely large"},
    ),
    case(
        xploss.LovaszSoftmaxLoss([0.5, 2, 1], class_axis=1, ignore_index=100),
        lovasz,
        shape=(3, 3, 2, 5),
        labels=True,
        adjust=with_ignored_pixels,
        unusual=True,
        cannot={"bound": "it sorts"},
    ),
    case(
        xploss.LovaszSoftmaxLoss([0.5, 2, 1], classes="present", class_axis=1, ignore_index=100),
        lovasz,
        "present",
        shape=(3, 3, 2, 5),
        labels=True,
        adjust=lambda logits, labels: (logits, labels // 2 * 2),
        cannot={"bound": "it sorts"},
    ),
    case(xploss.EnsembleCRPSLoss(), crps, shape=(3, 19)),
    case(xploss.EnsembleCRPSLoss(fair=True), crps, "fair", shape=(3, 19)),
    case(xploss.CoxLoss(axis=1), cox, "efron", unusual=True, **TIMES),
    case(xploss.CoxLoss("breslow", axis=1), cox, "breslow", **TIMES),
    case(
        xploss.CoxLoss(axis=1),
        cox,
        "strata",
        shape=(3, 19),
        adjust=in_wards,
        constant=("time", "event", "strata"),
    ),
    case(
        xploss.CoxLoss(axis=1),
        cox,
        "entry",
        shape=(3, 19),
        adjust=in_wards,
        constant=("time", "event", "strata", "entry"),
        cannot=SORTS | {"limit": "an infinite hazard cannot be subtracted from a sum"},
    ),
    case(xploss.ListMLELoss(), listmle, **LISTS),
    case(xploss.PairwiseLogisticLoss("ndcg", 5), pairwise, "lambdarank", unusual=True, **LISTS),
    case(xploss.PairwiseLogisticLoss(), pairwise, "ranknet", **LISTS),
]
