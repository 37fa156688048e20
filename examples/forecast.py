"""Forecasts daily demand as a distribution, and plots its 90% interval.

Run it as `python examples/forecast.py [picture]`. It needs the extras lightgbm, sklearn and plot.
"""

import sys

import lightgbm
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import xploss

SHOWN_DAYS = 120


def generated_demand(days):
    """Counts that follow the season and the week, and that scatter most at weekends."""
    rng, day = np.random.default_rng(0), np.arange(days)
    weekend, promotion = day % 7 >= 5, rng.random(days) < 0.1
    mean = 40 * np.exp(0.5 * np.sin(2 * np.pi * day / 365) + 0.4 * weekend + 0.6 * promotion)
    r = np.where(weekend, 6, 60)
    return np.c_[day % 365, day % 7, promotion], rng.negative_binomial(r, r / (r + mean))


def main(path="forecast.png"):
    """Returns the share of the last two years' days that fall within their interval."""
    x, y = generated_demand(10 * 365)
    train, valid, test = slice(6 * 365), slice(6 * 365, 8 * 365), slice(8 * 365, None)

    model = xploss.boosting.LGBMRegressor(
        loss=xploss.NegativeBinomialNLLLoss(), n_estimators=500, num_leaves=6, n_jobs=1, verbose=-1
    )
    stop = lightgbm.early_stopping(20, verbose=False)
    model.fit(x[train], y[train], eval_X=x[valid], eval_y=y[valid], callbacks=[stop])

    mean, r = model.predict(x[test]).T
    low, high = stats.nbinom.interval(0.9, r, r / (r + mean))
    covered = np.mean((low <= y[test]) & (y[test] <= high))

    figure, shown = Figure(figsize=(9, 3.5), layout="constrained"), np.arange(SHOWN_DAYS)
    axes = figure.subplots()
    axes.fill_between(shown, low[shown], high[shown], step="mid", alpha=0.25, label="90% interval")
    axes.step(shown, mean[shown], where="mid", label="predicted mean")
    axes.plot(shown, y[test][shown], "k.", label="observed")
    axes.set(xlabel="held-out day", ylabel="demand")
    axes.legend(ncols=3)
    figure.savefig(path)
    print(f"The interval holds {covered:.1%} of the held-out days. The picture is {path}.")
    return covered


if __name__ == "__main__":
    main(*sys.argv[1:])
