"""A call of every loss, for the checks that run where there is little but NumPy."""

import numpy as np

import xploss
from tests.cases import FIRST_CASES


def sorts_and_scans(rng):
    x = rng.normal(size=(3, 37)).astype("float32")
    grades, events = (rng.integers(n, size=x.shape).astype("float32") for n in (4, 2))
    frames, logits = (rng.normal(size=shape).astype("float32") for shape in [(9, 3, 5), (2, 3, 37)])
    speech = [frames, rng.integers(1, 5, (3, 4)), np.array([9, 8, 5]), np.array([4, 2, 0])]
    return [
        (xploss.CTCLoss(), speech),
        (xploss.LovaszSoftmaxLoss(), [logits, rng.integers(3, size=(2, 37))]),
        (xploss.EnsembleCRPSLoss(), [x, grades[:, 0] / 3]),
        (xploss.CoxLoss(axis=1), [x, grades, events]),
        (xploss.ListMLELoss(), [x, grades]),
        (xploss.PairwiseLogisticLoss("ndcg"), [x, grades]),
    ]


def products(rng):
    left, right = rng.normal(size=(2, 70, 6)).astype("float32")
    labels = rng.integers(9, size=70)
    pairs = (xploss.InfoNCELoss(), xploss.CLIPLoss(), xploss.SigLIPLoss())
    return [
        *((loss, [left, right]) for loss in pairs),
        *((loss, [left, labels]) for loss in (xploss.NTXentLoss(), xploss.SupConLoss())),
        (xploss.LinearHead(xploss.CrossEntropyLoss()), [left, right, labels]),
    ]


def every_loss():
    """Each with ordinary inputs in float32."""
    rng = np.random.default_rng(0)
    return [*((x.loss, x.sample()) for x in FIRST_CASES), *sorts_and_scans(rng), *products(rng)]


def of_dtype(inputs, dtype):
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
