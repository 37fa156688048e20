"""Held-out likelihoods of boosted distributions: `python -m benchmarks.boosted_distributions`."""

import lightgbm
import numpy as np
import xgboost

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
