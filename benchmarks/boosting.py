"""Held-out loss of our boosting objectives, over that of the boosters' own.

`python -m benchmarks.boosting` prints the table of docs/boosting.md. Both sides run under the
booster's defaults, with early stopping, and are judged on rows that neither has seen.
"""

import functools

import lightgbm
import numpy as np
import xgboost
from sklearn.datasets import load_diabetes

import xploss
from xploss import boosting

BOOSTERS = ("lightgbm", "xgboost")
DATA = ("diabetes", "clean", "noisy", "lognormal")
SCALES = (1e-3, 1.0, 1e3)
QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
ROUNDS, PATIENCE = 1000, 20


@functools.cache
def splits(data):
    """Triples of training, validation and test sets, whose targets are positive and about 100."""
    rng = np.random.default_rng(0)
    if data == "diabetes":
        x, y = load_diabetes(return_X_y=True)
        folds = np.array_split(rng.permutation(len(y)), 5)
        turns = [folds[i:] + folds[:i] for i in range(5)]
        return [[(x[r], y[r]) for r in (np.concatenate(f[2:]), f[1], f[0])] for f in turns]

    def draw(rows):
        x, noise = rng.random((rows, 5)), rng.normal(size=rows)
        mean = 60 + 50 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 100 * (x[:, 2] - 0.5) ** 2
        if data == "lognormal":
            return x, mean * np.exp(noise)
        return x, np.abs(mean + (1 if data == "clean" else 5 + 15 * x[:, 3]) * noise)

    return [[draw(rows) for rows in (3000, 2000, 10_000)]]


def contests(scale):
    """For each name: the loss, and the settings of LightGBM's and of XGBoost's own version."""
    delta = 20 * scale
    return {
        "L1": (xploss.L1Loss(), {"objective": "l1"}, {"objective": "reg:absoluteerror"}),
        "Huber": (xploss.HuberLoss(delta), {"objective": "huber", "alpha": delta}, None),
        "Pseudo-Huber": (
            xploss.PseudoHuberLoss(delta),
            None,
            {"objective": "reg:pseudohubererror", "huber_slope": delta},
        ),
        "MAPE": (xploss.MAPELoss(), {"objective": "mape"}, None),
        # The deviance, since 5% of a likelihood with an arbitrary constant says nothing.
        "Poisson": (
            xploss.TweedieLoss(1),
            {"objective": "poisson"},
            {"objective": "count:poisson"},
        ),
        "Gamma": (xploss.GammaLoss(), {"objective": "gamma"}, {"objective": "reg:gamma"}),
        "Tweedie": (xploss.TweedieLoss(), {"objective": "tweedie"}, {"objective": "reg:tweedie"}),
    } | {
        f"Quantile {q}": (
            xploss.QuantileLoss(q),
            {"objective": "quantile", "alpha": q},
            {"objective": "reg:quantileerror", "quantile_alpha": q},
        )
        for q in QUANTILES
    }


def held_out(booster, loss, sets, built_in=None):
    """The loss on the last set, after training on the first and stopping early on the second."""
    ours, (x, y) = getattr(boosting, booster)(loss), sets[2]
    start = ours.init_score(sets[0][1])
    if booster == "lightgbm":
        start = 0.0 if built_in else start
        train, valid = (
            lightgbm.Dataset(*rows, init_score=None if built_in else np.full(len(rows[1]), start))
            for rows in sets[:2]
        )
        params = {"num_threads": 1, "verbose": -1, "early_stopping_round": PATIENCE}
        params |= built_in or {"objective": ours.objective}
        model = lightgbm.train(
            params, train, ROUNDS, [valid], feval=None if built_in else ours.metric
        )
        return loss(start + model.predict(x, raw_score=True, num_threads=1), y)

    def metric(raw, data):  # times a large number, since XGBoost keeps only six decimals
        return "loss", 1e9 * loss(raw.astype(float), data.get_label())

    params = built_in or {"base_score": start, "disable_default_eval_metric": True}
    if isinstance(loss, xploss.PseudoHuberLoss):  # XGBoost's own diverges from its own start
        params = {**params, "base_score": start}
    train, valid, test = (xgboost.DMatrix(*rows, nthread=1) for rows in sets)
    model = xgboost.train(
        {"nthread": 1, **params},
        train,
        ROUNDS,
        evals=[(valid, "valid")],
        early_stopping_rounds=PATIENCE,
        verbose_eval=False,
        **({} if built_in else {"obj": ours.objective, "custom_metric": metric}),
    )
    rounds = (0, model.best_iteration + 1)
    return loss(model.predict(test, output_margin=True, iteration_range=rounds).astype(float), y)


def ratio(booster, name, data, scale):
    """Our held-out loss over the built-in objective's, or None if the booster has none."""
    loss, *built_ins = contests(scale)[name]
    if (built_in := built_ins[BOOSTERS.index(booster)]) is None:
        return None
    scaled = [[(x, scale * y) for x, y in sets] for sets in splits(data)]
    ours = sum(held_out(booster, loss, sets) for sets in scaled)
    return ours / sum(held_out(booster, loss, sets, built_in) for sets in scaled)


def main():
    columns = [(booster, data) for booster in BOOSTERS for data in DATA]
    print(f"LightGBM {lightgbm.__version__}, XGBoost {xgboost.__version__}\n")
    print("| Loss |", " | ".join(f"{booster}, {data}" for booster, data in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name in contests(1.0):
        cells = [[ratio(b, name, data, scale) for scale in SCALES] for b, data in columns]
        print(f"| {name} |", " | ".join(f"{max(c):.2f}" if c[0] else "" for c in cells), "|")


if __name__ == "__main__":
    main()
