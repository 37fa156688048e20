"""Times the losses that sort, beside their peers.

    python -m benchmarks.ordered [--only NAME ...]

Each figure is for the value and gradient, in float32, on two threads. scoringrules has no gradient
in NumPy, so there both sides give the value alone.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import optax
import rax
import torch
from kornia.losses import lovasz_softmax_loss
from scoringrules import crps_ensemble
from torchsurv.loss.cox import neg_partial_log_likelihood

import xploss
from benchmarks.large import STEPS, THREADS, labels, normal
from benchmarks.timing import Ratio, race

STEPS = STEPS | {"numpy": lambda function, arrays: lambda: [function(*arrays)]}


def ensembles():
    return [normal(10**6, 20), normal(10**6)]


def subjects(times):
    return [normal(10**6), np.random.default_rng(1).integers(times, size=10**6), labels(10**6, 2)]


def lists():
    return [normal(10**4, 100), labels((10**4, 100), 5)]


def crps(x, y, backend):
    return crps_ensemble(y, x, backend=backend).mean()


def cox(x, time, event):
    return neg_partial_log_likelihood(x, event == 1, time.float(), reduction="sum")


def sparsemax(x, y):
    return optax.losses.multiclass_sparsemax_loss(x, y).mean()


CASES = [
    (
        "Lovász, 4 × 21 × 256 × 256",
        "torch",
        "kornia",
        xploss.LovaszSoftmaxLoss(),
        lovasz_softmax_loss,
        lambda: [normal(4, 21, 256, 256), labels((4, 256, 256), 21)],
    ),
    *(
        (
            "CRPS, 1M × 20 members",
            x,
            "scoringrules",
            xploss.EnsembleCRPSLoss(),
            partial(crps, backend=x),
            ensembles,
        )
        for x in ("numpy", "torch")
    ),
    *(
        (
            f"Cox, 1M subjects at up to {n} times",
            "torch",
            "torchsurv",
            xploss.CoxLoss(reduction="sum"),
            cox,
            partial(subjects, n),
        )
        for n in (3650, 10**7)
    ),
    ("ListMLE, 10,000 × 100", "jax", "rax", xploss.ListMLELoss(), rax.listmle_loss, lists),
    (
        "Pairwise logistic, 10,000 × 100",
        "jax",
        "rax",
        xploss.PairwiseLogisticLoss(),
        rax.pairwise_logistic_loss,
        lists,
    ),
    (
        "Sparsemax, 1M × 10",
        "jax",
        "optax",
        xploss.SparsemaxLoss(),
        sparsemax,
        lambda: [normal(10**6, 10), labels(10**6, 10)],
    ),
    (
        "Sparsemax, 1000 × 1000",
        "jax",
        "optax",
        xploss.SparsemaxLoss(),
        sparsemax,
        lambda: [normal(1000, 1000), labels(1000, 1000)],
    ),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    warnings.filterwarnings("ignore", "Ties in `time`")
    print("| Case | In | xploss | Peer | Its time over ours (quartiles) |\n|---|---|---|---|---|")
    for name, library, peer, loss, function, make in CASES:
        if any(x in name for x in options.only):
            steps = [STEPS[library](f, make()) for f in (loss, function)]
            np.testing.assert_allclose(*(np.asarray(step()[0]) for step in steps), rtol=1e-3)
            ours, theirs = race(dict(enumerate(steps)), options.rounds).values()
            print(f"| {name} | {library} | {ours} | {peer}, {theirs} | {Ratio.of(theirs, ours)} |")


if __name__ == "__main__":
    main()
