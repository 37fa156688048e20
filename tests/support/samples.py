"""One of each kind of object that users store: `python -m tests.support.samples` writes them.

Run it once for a release that stores anything new.
"""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import xploss
import xploss.jax
import xploss.sklearn
import xploss.torch

os.environ.setdefault("KERAS_BACKEND", "jax")

STORED = Path(__file__).parents[1] / "stored"
X = np.linspace(-1, 2, 120).reshape(40, 3) ** np.arange(1, 4)
TIMES = np.exp(X[:, 0])
BOUNDS = np.column_stack([TIMES, np.where(TIMES > 4, np.inf, TIMES)])
NAMES = np.array(["low", "middle", "high"])[np.digitize(X[:, 0], [0, 1])]


def losses():
    both = xploss.CrossEntropyLoss([1, 2, 3], z_loss=0.25) + 0.5 * xploss.MultiMarginLoss(p=2)
    names = [name for name in xploss.__all__ if name.endswith("Loss") and name != "Loss"]
    return {
        "defaults": {name: getattr(xploss, name)() for name in [*names, "Segmentation"]},
        "sum": both,
        "head": xploss.LinearHead(both, block_size=7),
        "segmentation": xploss.Segmentation(xploss.TverskyLoss(0.25, 0.75), ignore_index=255),
        "pairs": xploss.SigLIPLoss(0.5, -2.0, block_size=3),
        "ctc": xploss.CTCLoss(blank=2, zero_infinity=True),
        "labelled": xploss.HuberLoss(pd.Series([0.5, 2.0], ["a", "b"])),
        "statistics": xploss.TokenStatistics(1.0, 2.0, 3.0, 4),
        "taught": xploss.LinearHead(both, teacher_loss=0.5 * xploss.DistillationLoss(softcap=30)),
        "overlaps": xploss.Segmentation(xploss.DiceLoss() + 2 * xploss.JaccardLoss()),
        "restoring": 0.75 * xploss.SSIMLoss(255, 7, channel_axis="band") + 0.25 * xploss.L1Loss(),
        "present": xploss.LovaszSoftmaxLoss(classes="present"),
        "exact": xploss.PoissonNLLLoss(full="exact"),
    }


def adapters():
    made = losses()
    return {
        "jax": [xploss.jax.function(made[name]) for name in ("sum", "head", "pairs")],
        "functions": [xploss.jax.clip_loss, xploss.torch.functional.cross_entropy],
        "scorer": xploss.sklearn.scorer(made["sum"]).set_score_request(sample_weight="weights"),
    }


def modules():
    made = losses()
    return {
        **{name: xploss.torch.module(made[name]) for name in ("sum", "head", "segmentation")},
        "trained": xploss.torch.CLIPLoss(torch.nn.Parameter(torch.tensor(0.25))),
        "ctc": xploss.torch.CTCLoss(2),
        "dice": xploss.torch.DiceCELoss(lambda_ce=0.5),
        "linear": xploss.torch.LinearCrossEntropyLoss(3, 4, label_smoothing=0.25),
        "ssim": xploss.torch.SSIMLoss(2.0),
        "fused": xploss.torch.fuse_head(torch.nn.Linear(3, 4), statistics=True),
        "ranks": xploss.torch.across_ranks(xploss.torch.InfoNCELoss(0.5)),
    }


def objectives():
    made = {}
    for name in ("lightgbm", "xgboost"):
        objective = getattr(xploss.boosting, name)(xploss.AFTLoss("logistic"))
        label = objective.label([1.0, 2.0], [1.0, np.inf])
        made[name] = objective, objective.sklearn_metric, label
    return made


def estimators():
    """Each is fitted, and stands beside what it predicts."""
    made = {}
    for prefix, settings in [("LGBM", {"verbose": -1, "min_child_samples": 5}), ("XGB", {})]:
        for kind, loss, y in [
            ("Regressor", xploss.AFTLoss(), BOUNDS),
            ("Classifier", xploss.FocalLoss(), NAMES),
            ("Regressor", xploss.NormalNLLLoss(), TIMES),
        ]:
            cls = getattr(xploss.boosting, prefix + kind)
            model = cls(loss=loss, n_estimators=2, max_depth=2, n_jobs=1, **settings).fit(X, y)
            name = f"{cls.__name__}-{type(loss).__name__}"
            made[name] = model, model.predict(X), model.predict(X, raw_score=True)
    return made


def keras_model():
    import keras

    import xploss.keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    metrics = [xploss.keras.metric(xploss.FocalLoss(gamma=1.5))]
    model.compile("sgd", xploss.keras.loss(losses()["sum"]), metrics=metrics)
    return model


def main():
    (folder := STORED / xploss.__version__).mkdir()  # a release's files are never rewritten
    for make in (losses, adapters, objectives, estimators):
        (folder / f"{make.__name__}.pkl").write_bytes(pickle.dumps(make()))
    for name, (model, *_) in pickle.loads((folder / "estimators.pkl").read_bytes()).items():
        if name.startswith("XGB"):
            model.save_model(folder / f"{name}.ubj")
    torch.save(modules(), folder / "modules.pt")
    keras_model().save(folder / "model.keras")


if __name__ == "__main__":
    main()
