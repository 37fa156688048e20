"""The time of a whole boosted fit, beside a peer's: `python -m benchmarks.boosted_fits`."""

import statistics
import time

import lightgbm
import numpy as np
import xgboost

import xploss
from tools.pages import table

ROWS, FEATURES, ROUNDS = 100_000, 20, 5

# For each: our loss, and the settings of LightGBM's and of XGBoost's own objective.
BUILT_IN = {
    "Squared error": (xploss.MSELoss(), {}, {}),
    "Tweedie": (xploss.TweedieLoss(), {"objective": "tweedie"}, {"objective": "reg:tweedie"}),
    "Quantile 0.9": (
        xploss.QuantileLoss(0.9),
        {"objective": "quantile", "alpha": 0.9},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
    ),
}


def draw(seed):
    """Features, and a positive target whose mean and spread depend on them."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, FEATURES))
    mean = 10 + 2 * np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + np.abs(x[:, 3])
    return x, np.abs(mean + np.exp(x[:, 4] / 2 - 0.5) * rng.normal(size=ROWS))


def fisher(y, raw):
    """The objective of a normal distribution, as one would write it in NumPy."""
    error, precision = raw[:, 0] - y, np.exp(-2 * raw[:, 1])
    slope = np.stack([error * precision, 1 - error**2 * precision], axis=1)
    return slope, np.stack([precision, np.full(len(y), 2.0)], axis=1)


def by_fisher(booster, x, y):
    start = np.array([y.mean(), np.log(y.std())])
    if booster == "LightGBM":
        model = lightgbm.LGBMRegressor(objective=fisher, num_class=2, metric="None", verbose=-1)
        model.fit(x, y, init_score=np.tile(start, (len(y), 1)))
        return lambda x: model.predict(x, raw_score=True) + start
    model = xgboost.XGBRegressor(objective=fisher, num_class=2, base_score=start.tolist()).fit(x, y)
    return lambda x: model.predict(x, output_margin=True)


def by_built_in(booster, settings, x, y):
    if booster == "LightGBM":
        model = lightgbm.LGBMRegressor(verbose=-1, **settings).fit(x, y)
        return lambda x: model.predict(x, raw_score=True)
    model = xgboost.XGBRegressor(**settings).fit(x, y)
    return lambda x: model.predict(x, output_margin=True)


def by_xploss(booster, loss, x, y):
    if booster == "LightGBM":
        model = xploss.boosting.LGBMRegressor(loss=loss, verbose=-1).fit(x, y)
    else:
        model = xploss.boosting.XGBRegressor(loss=loss).fit(x, y)
    return lambda x: model.predict(x, raw_score=True)


def race(loss, booster, peer, train, held):
    """The median of the peer's time over ours, after a round to warm up, and the losses."""
    fits, ratios = [peer, lambda *rows: by_xploss(booster, loss, *rows)], []
    for _ in range(ROUNDS + 1):
        seconds, models = [], []
        for fit in fits:
            start = time.perf_counter()
            models.append(fit(*train))
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
    losses = [f"{loss(predict(held[0]).astype(float), held[1]):.4g}" for predict in models]
    return f"{statistics.median(ratios[1:]):.2f}", *losses


def main():
    train, held, rows = draw(0), draw(1), []
    for index, booster in enumerate(("LightGBM", "XGBoost")):
        contests = {
            name: (loss, lambda *rows, b=booster, s=own[index]: by_built_in(b, s, *rows))
            for name, (loss, *own) in BUILT_IN.items()
        }
        contests["Normal"] = xploss.NormalNLLLoss(), lambda *rows, b=booster: by_fisher(b, *rows)
        rows += [
            (booster, k, *race(x, booster, peer, train, held)) for k, (x, peer) in contests.items()
        ]
    print(table(("Booster", "Loss", "Peer's time over ours", "Held out: peer", "ours"), rows))


if __name__ == "__main__":
    main()
