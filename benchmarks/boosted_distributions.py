"""Held-out likelihoods of boosted distributions: `python -m benchmarks.boosted_distributions`."""

import lightgbm
import numpy as np
import xgboost
from scipy import stats
from sklearn import datasets

import xploss
from tools.pages import table

BOOSTERS = ("lightgbm", "xgboost")
ROWS = 4000
"""In each of the training, validation and test sets."""


def regressor(booster, loss, train, valid, **settings):
    """Fitted under the booster's defaults, with early stopping."""
    settings = {"loss": loss, "n_estimators": 500, "n_jobs": 1, **settings}
    if booster == "xgboost":
        model = xploss.boosting.XGBRegressor(early_stopping_rounds=10, **settings)
        return model.fit(*train, eval_set=[valid], verbose=False)
    model = xploss.boosting.LGBMRegressor(verbose=-1, **settings)
    return model.fit(
        *train, eval_set=[valid], callbacks=[lightgbm.early_stopping(10, verbose=False)]
    )


def thirds(*arrays):
    return list(zip(*(np.split(x, 3) for x in arrays), strict=True))


def of_known_distribution(name, unit=1.0, rows=ROWS):
    """Features, targets, and the true raw scores."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (3 * rows, 4))
    first, second = np.sin(2 * x[:, 0]) + x[:, 1], 0.8 * x[:, 2] - 0.3
    if name == "NegativeBinomialNLLLoss":
        mean, r = np.exp(1.5 + first / 2), np.exp(1 + second)
        return x, rng.negative_binomial(r, r / (r + mean)), np.log([mean, r]).T
    noise = {"LaplaceNLLLoss": rng.laplace, "StudentTNLLLoss": lambda size: rng.standard_t(4, size)}
    y = first + np.exp(second) * noise.get(name, rng.normal)(size=len(x))
    true = [unit * first, second + np.log(unit), np.full(len(x), np.log(4))]
    return x, unit * y, np.transpose(true[: 3 if name == "StudentTNLLLoss" else 2])


def excess_nats(booster, loss, like=None, unit=1.0, rows=ROWS, **settings):
    """The held-out negative log-likelihood, less the true model's."""
    name = like or type(loss).__name__
    train, valid, (x, y, true) = thirds(*of_known_distribution(name, unit, rows))
    raw = regressor(booster, loss, train[:2], valid[:2], **settings).predict(x, raw_score=True)
    judge = getattr(xploss, name.replace("CRPS", "NLL"))()
    return judge(raw, y) - judge(true, y)


def over_xgboosts_own(booster, loss):
    """Our held-out loss, over that of XGBoost's own objective."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (3 * ROWS, 4))
    time = np.exp(3 + np.sin(2 * x[:, 0]) + x[:, 1]) * rng.exponential(size=len(x))
    end = rng.exponential(80, len(x))
    event, time = time <= end, np.minimum(time, end)
    if cox := isinstance(loss, xploss.CoxLoss):
        y, own = np.c_[time, event], {"objective": "survival:cox"}
    else:
        y, own = np.c_[time, np.where(event, time, np.inf)], {"objective": "survival:aft"}
        own |= {name: value for name, value in loss.__getstate__().items() if name != "reduction"}
    train, valid, (x, y) = thirds(x, y)

    def matrix(x, y):
        if cox:
            return xgboost.DMatrix(x, np.where(y[:, 1], y[:, 0], -y[:, 0]))
        return xgboost.DMatrix(x, label_lower_bound=y[:, 0], label_upper_bound=y[:, 1])

    stop = [xgboost.callback.EarlyStopping(rounds=10, save_best=True)]
    keywords = {"evals": [(matrix(*valid), "valid")], "callbacks": stop, "verbose_eval": False}
    model = xgboost.train({**own, "nthread": 1}, matrix(*train), 500, **keywords)
    ours = regressor(booster, loss, train, valid).predict(x, raw_score=True)
    return loss(ours, *y.T) / loss(model.predict(matrix(x, y), output_margin=True), *y.T)


def _generated(mean, noise):
    def draw(rows):
        rng = np.random.default_rng(rows)
        x = rng.uniform(-1, 1, (rows + 3000, 8))
        return x, mean(x) + noise(x, rng), rows

    return draw


def _real(load, column=None):
    """One of scikit-learn's data sets. With `column`, that feature is the target."""

    def draw(rows):
        x, y = load(return_X_y=True)
        x, y = (x, y) if column is None else (np.delete(x, column, 1), x[:, column])
        order = np.random.default_rng(0).permutation(len(y))
        return x[order], y[order], min(rows, max(300, len(y) * 2 // 3))

    return draw


def _wave(x):
    return np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2]


FORECASTS = {
    "noise alone": _generated(lambda x: 0, lambda x, rng: rng.normal(size=len(x))),
    "little noise": _generated(_wave, lambda x, rng: 0.01 * rng.normal(size=len(x))),
    "varying noise": _generated(_wave, lambda x, rng: np.exp(x[:, 3]) * rng.normal(size=len(x))),
    "skewed": _generated(lambda x: 1e4 * _wave(x), lambda x, rng: rng.gamma(3, 3e3, len(x))),
    "diabetes": _real(datasets.load_diabetes),
    "breast cancer, texture": _real(datasets.load_breast_cancer, 1),
    "breast cancer, area": _real(datasets.load_breast_cancer, 3),
    "digits, a pixel": _real(datasets.load_digits, 36),
}


def default_forecast(booster, loss, data, rows):
    """With default settings: the 90% interval's coverage, and the loss less a constant's."""
    x, y, rows = FORECASTS[data](rows)
    model = xploss.boosting.XGBRegressor(loss=loss, n_jobs=1)
    if booster == "lightgbm":
        model = xploss.boosting.LGBMRegressor(loss=loss, n_jobs=1, verbose=-1)
    raw = model.fit(x[:rows], y[:rows]).predict(x[rows:], raw_score=True)
    start = np.full(raw.shape, xploss.boosting.lightgbm(loss).init_score(y[:rows]))
    reach = (
        stats.laplace.ppf(0.95) if isinstance(loss, xploss.LaplaceNLLLoss) else stats.norm.ppf(0.95)
    )
    reach = stats.t.ppf(0.95, np.exp(raw[:, 2])) if raw.shape[1] == 3 else reach
    covered = np.abs(y[rows:] - raw[:, 0]) < reach * np.exp(raw[:, 1])
    judge = xploss.NormalNLLLoss() if isinstance(loss, xploss.NormalCRPSLoss) else loss
    return covered.mean(), judge(raw, y[rows:]) - judge(start, y[rows:])


DISTRIBUTIONS = [
    xploss.NormalNLLLoss(),
    xploss.LaplaceNLLLoss(),
    xploss.NormalCRPSLoss(),
    xploss.StudentTNLLLoss(),
    xploss.NegativeBinomialNLLLoss(),
]
RUNS = {"20,000 rows": {"rows": 20_000}, "4,000 rows": {}, "4,000, depth 2": {"max_depth": 2}}
SURVIVAL = [xploss.CoxLoss(), *map(xploss.AFTLoss, ("normal", "logistic", "extreme"))]


def main():
    rows = [
        (
            type(loss).__name__,
            *(
                f"{excess_nats(booster, loss, **each):.3f}"
                for each in RUNS.values()
                for booster in BOOSTERS
            ),
        )
        for loss in DISTRIBUTIONS
    ]
    heads = [head for run in RUNS for head in (f"{run}: LightGBM", "XGBoost")]
    print(table(("Nats above the true model", *heads), rows), flush=True)
    rows = [
        (
            f"{type(loss).__name__} {getattr(loss, 'aft_loss_distribution', '')}".strip(),
            *(f"{over_xgboosts_own(booster, loss):.3f}" for booster in BOOSTERS),
        )
        for loss in SURVIVAL
    ]
    print(table(("Over XGBoost's own objective", "LightGBM", "XGBoost"), rows))


if __name__ == "__main__":
    main()
