"""Losses as objectives of the real LightGBM and XGBoost, each on one thread."""

import doctest
import pickle
import socket
import subprocess
import sys
import threading
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from packaging.version import Version
from scipy.optimize import minimize_scalar
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.model_selection import KFold

import xploss
from benchmarks import boosting as contest
from tests.support.user_losses import CauchyLoss
from xploss import boosting, special

pytestmark = pytest.mark.second_tier

DIABETES = load_diabetes(return_X_y=True)
WINE = load_wine(return_X_y=True)
CANCER = load_breast_cancer().data[:, :6], load_breast_cancer().target
SMOOTH = contest.splits("clean")[0][0]
QUIET = {"verbose": -1, "num_threads": 1}


class OwnPoissonLoss(xploss.Pointwise):
    """It declares nothing, has no second derivative, and its minimum is not 0."""

    def formula(self, xp, pred, target):
        return xp.exp(pred) - target * pred

    def derivative(self, xp, pred, target):
        return xp.exp(pred) - target


class OwnSoftmaxLoss(xploss.Multiclass):
    def formula(self, xp, pred, target):
        return -target.expect(special.log_softmax(xp, pred))


class NoLongerSquaredLoss(xploss.MSELoss):
    """Its parent's exact curvature would be 0."""

    def formula(self, xp, r):
        return xp.abs(r)


@pytest.fixture(params=["lightgbm", "xgboost"])
def booster(request):
    return request.param


def adapt(booster, loss):
    return getattr(boosting, booster)(loss)


def weights_for(y):
    return np.random.default_rng(0).integers(4, size=len(y)) * 0.75


def constant(score, y):
    return np.full((len(y), *np.shape(score)), score)


def train(booster, loss, x, y, *, new=None, weight=None, builtin=None, start=None, rounds=100):
    """The raw scores of `new`, or else of `x`, under the booster's defaults."""
    adapter, new = adapt(booster, loss), x if new is None else new
    start = adapter.init_score(y, weight) if start is None else start
    params = dict(builtin or {})
    if booster == "lightgbm":
        params = {"objective": adapter.objective, "num_class": np.size(start), **QUIET, **params}
        data = lightgbm.Dataset(x, y, weight=weight, init_score=constant(start, y))
        return start + lightgbm.train(params, data, rounds).predict(new, raw_score=True)
    if np.ndim(start) == y.ndim:
        params["num_class"] = np.size(start)
    data = xgboost.DMatrix(x, y, weight=weight, base_margin=constant(start, y), nthread=1)
    objective = None if builtin else adapter.objective
    model = xgboost.train({"nthread": 1, **params}, data, rounds, obj=objective)
    new = xgboost.DMatrix(new, base_margin=constant(start, new), nthread=1)
    return model.predict(new, output_margin=True).astype(float)


def share_left(booster, loss, x, y, *, judge=None, **options):
    """The loss on a held-out third of the rows, as a fraction of the best constant's."""
    judge, held = judge or loss, np.arange(len(y)) % 3 == 0
    baseline = judge(constant(adapt(booster, loss).init_score(y[~held]), y[held]), y[held])
    raw = train(booster, loss, x[~held], y[~held], new=x[held], **options)
    return judge(raw, y[held]) / baseline


def name_of(value):
    return type(value).__name__ if isinstance(value, xploss.Loss) else None


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("loss", "data", "names"),
    [
        (xploss.MSELoss(), DIABETES, ("l2", "reg:squarederror")),
        (xploss.BCEWithLogitsLoss(), CANCER, ("binary", "binary:logistic")),
        (xploss.SoftMarginLoss(), CANCER, ("binary", "binary:logistic")),
        (xploss.CrossEntropyLoss(), WINE, ("multiclass", "multi:softprob")),
    ],
    ids=name_of,
)
def test_predictions_match_the_builtin(booster, loss, data, names, weighted):
    run = partial(train, booster, loss, *data, weight=weights_for(data[1]) if weighted else None)
    expected = run(builtin={"objective": names[booster == "xgboost"]})
    np.testing.assert_allclose(run(), expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def is_typical(name, data, scale):
    extreme = name in ("Quantile 0.01", "Quantile 0.99")
    return (data, scale) == ("noisy", 1e-3) or (extreme and (data, scale) == ("diabetes", 1e3))


@pytest.mark.matrix(unless=lambda name, data, scale, **_: is_typical(name, data, scale))
@pytest.mark.parametrize("scale", contest.SCALES)
@pytest.mark.parametrize("data", contest.DATA)
@pytest.mark.parametrize(
    ("booster", "name"),
    [
        (booster, name)
        for name, (_, *built_ins) in contest.contests(1).items()
        for booster, built_in in zip(contest.BOOSTERS, built_ins, strict=True)
        if built_in
    ],
)
def test_the_held_out_loss_is_level_with_the_builtins(booster, name, data, scale, request):
    extreme = name == "Quantile 0.99" or (name == "Quantile 0.01" and scale >= 1)
    if (booster, data, extreme) == ("xgboost", "clean", True) and Version(
        xgboost.__version__
    ) >= Version("3.4"):
        request.applymarker(pytest.mark.xfail(reason="its new objective is 12 to 17% ahead"))
    assert contest.ratio(booster, name, data, scale) <= (1.1 if "Quantile" in name else 1.05)


def test_the_hinge_is_level_with_the_builtin():
    loss, sets = xploss.HingeLoss(), contest.splits("noisy")[0]
    data, valid, test = (xgboost.DMatrix(x, y > 95, nthread=1) for x, y in sets)

    def held_out(params, objective):
        model = xgboost.train({"nthread": 1, **params}, data, 40, obj=objective)

        def after(rounds, rows):
            raw = model.predict(rows, output_margin=True, iteration_range=(0, rounds))
            return loss(raw, rows.get_label())

        return after(min(range(2, 41, 2), key=partial(after, rows=valid)), test)

    ours = boosting.xgboost(loss)
    got = held_out({"base_score": ours.init_score(data.get_label())}, ours.objective)
    assert got <= 1.05 * held_out({"objective": "binary:hinge"}, None)


def test_a_quantile_is_as_good_as_the_builtin_without_early_stopping():
    (x, y), loss, totals = DIABETES, xploss.QuantileLoss(0.9), np.zeros(2)
    built_in = {"objective": "reg:quantileerror", "quantile_alpha": 0.9, "nthread": 1}
    for old, new in KFold(5).split(x):
        ours = train("xgboost", loss, x[old], y[old], new=x[new])
        model = xgboost.train(built_in, xgboost.DMatrix(x[old], y[old], nthread=1), 100)
        totals += [loss(raw, y[new]) for raw in (ours, model.inplace_predict(x[new]))]
    assert totals[0] <= 1.15 * totals[1]


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_unit_of_the_targets_does_not_matter(booster, scale):
    (x, y), left = SMOOTH, partial(share_left, booster, xploss.QuantileLoss(0.9), rounds=30)
    assert left(x, scale * y) < 1.2 * left(x, y)


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (xploss.BinaryFocalLoss(), CANCER),
        (xploss.BinaryFocalLoss(gamma=5, alpha=0.25), CANCER),
        (xploss.HingeLoss(), CANCER),
        (xploss.SquaredHingeLoss(), CANCER),
        (xploss.FocalLoss(), WINE),
        (xploss.GeneralizedCrossEntropyLoss(), WINE),
        (xploss.MulticlassHingeLoss(axis=1), WINE),
        (OwnSoftmaxLoss(), WINE),
        (xploss.EpsilonInsensitiveLoss(3), SMOOTH),
        (xploss.LpLoss(4), SMOOTH),
        (xploss.LogCoshLoss(), SMOOTH),
        (xploss.SumSquaredErrorLoss(), SMOOTH),
        (CauchyLoss(5), SMOOTH),
        (NoLongerSquaredLoss(), SMOOTH),
        (xploss.L1Loss() + 0.1 * xploss.MSELoss(), SMOOTH),
        (xploss.CrossEntropyLoss() + 0.5 * xploss.MultiMarginLoss(), WINE),
        (xploss.QuantileLoss([0.1, 0.9]), SMOOTH),
        (xploss.PeriodicLoss(400), (SMOOTH[0], SMOOTH[1] + 400 * (np.arange(3000) % 5))),
    ],
    ids=name_of,
)
def test_other_losses_end_far_below_the_constant(booster, loss, data):
    assert share_left(booster, loss, *data, rounds=40) < 0.5


def test_the_exponential_loss_learns_the_classes(booster):
    # Without early stopping, a few confident mistakes dominate its own held-out value.
    (x, y), held = CANCER, np.arange(len(CANCER[1])) % 3 == 0
    raw = train(booster, xploss.ExponentialLoss(), x[~held], y[~held], new=x[held], rounds=40)
    assert np.mean((raw > 0) == y[held]) > 0.88


def test_a_redescending_loss_with_a_narrow_well_does_not_diverge(booster):
    assert share_left(booster, CauchyLoss(0.5), *SMOOTH) < 0.5


def test_targets_that_are_mostly_zero(booster):
    x, y = SMOOTH
    left = partial(share_left, booster, xploss.L1Loss(), x, np.where(y > 110, y, 0))
    built_in = {"objective": "l1" if booster == "lightgbm" else "reg:absoluteerror"}
    assert left() < 1.1 * left(builtin=built_in)


def test_huge_outliers_do_not_set_the_step(booster):
    (x, y), _, (new, truth) = contest.splits("clean")[0]
    raw = train(booster, xploss.L1Loss(), x, np.where(np.arange(len(y)) % 5, y, 1e8), new=new)
    assert np.median(np.abs(raw - truth)) < 3


@pytest.mark.parametrize("loss", [xploss.PoissonNLLLoss(), OwnPoissonLoss()], ids=name_of)
def test_large_counts_from_a_start_of_zero(booster, loss):
    x, y = SMOOTH
    assert share_left(booster, loss, x, 1000 * y, judge=xploss.TweedieLoss(1), start=0.0) < 0.2


def test_xgboost_with_several_targets_of_different_scales():
    (x, y), _, (new, truth) = contest.splits("clean")[0]
    scales, loss = np.array([1e-3, 1e3]), xploss.L1Loss()
    raw = train("xgboost", loss, x, np.outer(y, scales), new=new, rounds=40)
    assert (np.abs(raw / scales - truth[:, None]).mean(axis=0) < 3).all()


# Several workers


def on_two_workers(booster, fit):
    """The results of `fit(rank, settings)` in two threads, joined by the booster over loopback."""
    if booster == "lightgbm":
        if sys.platform == "win32":
            pytest.skip("LightGBM does not take the loopback address for this machine's")
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = [each.getsockname()[1] for each in (a, b)]
        network = {"machines": [f"127.0.0.1:{port}" for port in ports], "tree_learner": "data"}

        def work(rank):
            return fit(rank, {**network, "local_listen_port": ports[rank], "time_out": 1})
    else:
        tracker = xgboost.RabitTracker(2, "127.0.0.1", timeout=60)
        tracker.start()

        def work(rank):
            with xgboost.collective.CommunicatorContext(**tracker.worker_args()):
                return fit(rank, {})

    results = {}
    workers = [
        threading.Thread(target=lambda r=rank: results.update({r: work(r)}), daemon=True)
        for rank in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    return results[0], results[1]


def test_two_workers_of_different_scales_find_the_minimiser_that_one_finds(booster):
    rng, loss = np.random.default_rng(0), xploss.QuantileLoss(0.9)
    x = rng.integers(2, size=(4000, 1)).astype(float)
    y = (1 + x[:, 0]) * rng.exponential(size=4000) * np.repeat([1e5, 1e7], 2000)
    groups = np.array([[0.0], [1.0]])

    def fit(rank, settings):
        ours = boosting.lightgbm(loss, distributed=True) if settings else adapt(booster, loss)
        rows = slice(None) if rank is None else slice(2000 * rank, 2000 * rank + 2000)
        settings = {
            "objective": ours.sklearn_objective,
            "learning_rate": 0.5,
            "n_jobs": 1,
            **settings,
        }
        if booster == "lightgbm":
            model = lightgbm.LGBMRegressor(**settings, verbose=-1)
        else:
            model = xgboost.XGBRegressor(**settings, base_score=0.0)
        return model.fit(x[rows], y[rows]).predict(groups)

    best = [np.quantile(y[x[:, 0] == group], 0.9) for group in groups]
    for found in (fit(None, {}), *on_two_workers(booster, fit)):
        np.testing.assert_allclose(found, best, rtol=0.01)


def test_a_distributed_lightgbm_gradient_does_not_depend_on_the_other_rows():
    objective = boosting.lightgbm(xploss.L1Loss(), distributed=True).objective
    small, large = (
        objective(np.zeros(3), lightgbm.Dataset(np.zeros((3, 1)), y, params=QUIET).construct())[0]
        for y in (np.array([-1.0, -2.0, -3.0]), np.array([100.0, 200.0, 300.0]))
    )
    np.testing.assert_allclose(small, -large)


def test_lightgbms_estimator_objective_must_be_told_of_several_machines():
    def fit(rank, settings):
        with pytest.raises(ValueError, match="distributed=True") as error:
            estimator("lightgbm", "Regressor", xploss.L1Loss(), **settings).fit(*DIABETES)
        return error

    assert all(on_two_workers("lightgbm", fit))


def test_an_objective_gives_a_booster_what_it_gives_any_caller(booster):
    objective, (x, y), seen = adapt(booster, xploss.L1Loss()).sklearn_objective, DIABETES, []

    def watched(y, raw):
        seen.append((y.copy(), raw.copy(), found := objective(y, raw)))
        return found

    estimator(booster, "Regressor", xploss.L1Loss()).set_params(objective=watched).fit(x, y)
    np.testing.assert_array_equal(objective(*seen[-1][:2]), seen[-1][2])


def test_lightgbm_refuses_a_penalty_that_several_machines_would_ignore():
    def fit(rank, settings):
        objective = boosting.lightgbm(xploss.L1Loss()).objective
        params = {"objective": objective, "lambda_l2": 1, **QUIET, **settings}
        with pytest.raises(ValueError, match="lambda_l2 would have no effect") as error:
            lightgbm.train(params, lightgbm.Dataset(*DIABETES), 1)
        return error

    assert all(on_two_workers("lightgbm", fit))


# The booster's settings


def estimator(booster, kind, loss, **settings):
    settings |= {"objective": adapt(booster, loss).sklearn_objective, "n_jobs": 1}
    if booster == "lightgbm":
        return getattr(lightgbm, f"LGBM{kind}")(n_estimators=3, verbose=-1, **settings)
    return getattr(xgboost, f"XGB{kind}")(n_estimators=3, **settings)


def test_a_penalty_counts_in_rows_whatever_the_unit(booster):
    (x, y), model = DIABETES, estimator(booster, "Regressor", xploss.L1Loss(), reg_lambda=100)
    model.set_params(**({"base_score": 0.0} if booster == "xgboost" else {}))
    plain, large = (model.fit(x, scale * y).predict(x) / scale for scale in (1, 1024))
    np.testing.assert_allclose(large, plain, rtol=1e-4)
    assert plain.mean() < 0.9 * model.set_params(reg_lambda=0).fit(x, y).predict(x).mean()


def test_scale_pos_weight_is_refused(booster):
    loss = xploss.BinaryFocalLoss()
    estimator(booster, "Classifier", loss, scale_pos_weight=1).fit(*CANCER)
    with pytest.raises(ValueError, match=r"ignores scale_pos_weight .* sample weights"):
        estimator(booster, "Classifier", loss, scale_pos_weight=5).fit(*CANCER)


def test_native_xgboost_refuses_scale_pos_weight():
    objective = boosting.xgboost(xploss.BinaryFocalLoss()).objective
    with pytest.raises(ValueError, match="ignores scale_pos_weight"):
        xgboost.train({"scale_pos_weight": 5}, xgboost.DMatrix(*CANCER), 1, obj=objective)


@pytest.mark.parametrize(
    "run", [lightgbm.train, partial(lightgbm.cv, nfold=2)], ids=["train", "cv"]
)
@pytest.mark.parametrize(
    ("name", "value"), [("is_unbalance", True), ("neg_bagging_fraction", 0.5), ("alpha", 0.9)]
)
def test_lightgbm_refuses_the_settings_of_its_own_objectives(run, name, value):
    params = {"objective": boosting.lightgbm(xploss.HingeLoss()).objective, name: value, **QUIET}
    with pytest.raises(ValueError, match=f"ignores {name}"):
        run(params, lightgbm.Dataset(*CANCER), 1)


def test_a_setting_that_a_builtin_metric_reads_is_allowed():
    model = estimator(
        "lightgbm", "Regressor", xploss.QuantileLoss(0.9), metric="quantile", alpha=0.9
    )
    assert model.fit(*DIABETES).n_iter_ == 3


def test_a_lightgbm_estimator_does_not_stop_early_on_another_loss():
    (x, y), loss = DIABETES, xploss.GammaLoss()
    checks = {"eval_X": x[:50], "eval_y": y[:50]}
    checks["eval_metric"] = boosting.lightgbm(loss).sklearn_metric
    checks["callbacks"] = [lightgbm.early_stopping(2, verbose=False)]
    with pytest.raises(ValueError, match='metric="None"'):
        estimator("lightgbm", "Regressor", loss).fit(x, y, **checks)
    model = estimator("lightgbm", "Regressor", loss, metric="None").fit(x, y, **checks)
    assert [list(log) for log in model.evals_result_.values()] == [["GammaLoss"]]


def test_a_lightgbm_validation_set_needs_the_start():
    (x, y), model = DIABETES, estimator("lightgbm", "Regressor", xploss.L1Loss())
    with pytest.raises(ValueError, match="a validation set has none"):
        model.fit(x, y, init_score=constant(140.0, y), eval_X=x[:50], eval_y=y[:50])


def test_a_metric_refuses_probabilities_in_place_of_raw_scores(booster):
    metric = adapt(booster, xploss.BinaryFocalLoss()).metric
    if booster == "lightgbm":
        data = lightgbm.Dataset(*CANCER)
        run = partial(
            lightgbm.train, {"objective": "binary", **QUIET}, data, 1, [data], feval=metric
        )
    else:
        data = xgboost.DMatrix(*CANCER)
        hooks = {"evals": [(data, "fit")], "custom_metric": metric}
        run = partial(xgboost.train, {"objective": "binary:logistic"}, data, 1, **hooks)
    with pytest.raises(ValueError, match="needs raw scores"):
        run()


def test_a_metric_that_xgboost_would_round_away_warns():
    (x, y), metric = DIABETES, boosting.xgboost(xploss.MSELoss()).sklearn_metric
    model = xgboost.XGBRegressor(n_estimators=1, eval_metric=metric, n_jobs=1)
    with pytest.warns(UserWarning, match="six decimals"):
        model.fit(x, y / 1e6, eval_set=[(x, y / 1e6)], verbose=False)
    model.set_params(eval_metric=boosting.xgboost(1e12 * xploss.MSELoss()).sklearn_metric)
    model.fit(x, y / 1e6, eval_set=[(x, y / 1e6)], verbose=False)
    assert model.evals_result_["validation_0"]["Sum"][0] > 1000


# Gradients, starts and metrics


def test_squared_error_is_halved_and_its_metric_is_not(booster):
    adapter = adapt(booster, xploss.MSELoss(reduction="none"))
    y, raw, weight = [1.0, 2.0, np.nan], [2.0, 5.0, 0.0], [3.0, 1.0, 0.0]
    np.testing.assert_allclose(adapter.sklearn_objective(y, raw, weight), [[3, 3, 0], weight])
    expected = ("MSELoss", 3.0, False) if booster == "lightgbm" else 3.0
    assert adapter.sklearn_metric(y, raw, weight) == expected


SAMPLED = pytest.mark.parametrize(
    ("loss", "data"),
    [
        (xploss.QuantileLoss(0.8), DIABETES),
        (xploss.PseudoHuberLoss(5), DIABETES),
        (xploss.TweedieLoss(3), DIABETES),
        (xploss.MAPELoss(), DIABETES),
        (xploss.BinaryFocalLoss(), CANCER),
        (xploss.HingeLoss(), CANCER),
        (xploss.FocalLoss(), WINE),
        (xploss.CrossEntropyLoss(class_weight=[1, 5, 2], label_smoothing=0.1), WINE),
    ],
    ids=name_of,
)


@SAMPLED
def test_integer_weights_equal_repeated_rows(loss, data):
    y, adapter = data[1], boosting.xgboost(loss)
    rng = np.random.default_rng(0)
    counts, start = rng.integers(4, size=len(y)), constant(adapter.init_score(y), y)
    raw = start + rng.normal(scale=3, size=start.shape)
    weighted = adapter.sklearn_objective(y, raw, counts)
    repeated = adapter.sklearn_objective(y.repeat(counts), raw.repeat(counts, axis=0))
    assert (repeated[1] > 0).all()
    for each, copies in zip(weighted, repeated, strict=True):
        summed = np.zeros_like(each)
        np.add.at(summed, np.arange(len(y)).repeat(counts), copies)
        np.testing.assert_allclose(each, summed, rtol=1e-10)


@SAMPLED
def test_no_constant_is_better_than_init_score(loss, data):
    y, weight = data[1], weights_for(data[1])
    best = boosting.lightgbm(loss).init_score(pd.Series(y), list(weight))
    rng = np.random.default_rng(0)
    rivals = [best + size * rng.normal(size=np.shape(best)) for size in np.logspace(-4, 2, 30)]
    value, *others = (loss(constant(c, y), y, sample_weight=weight) for c in [best, *rivals])
    assert value <= min(others) * (1 + 1e-14)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (xploss.MSELoss(), 1e-9 * DIABETES[1]),
        (xploss.PoissonNLLLoss(), 1e9 * DIABETES[1]),
        (xploss.GammaLoss(), 1e-9 * DIABETES[1]),
        (xploss.BCEWithLogitsLoss(), CANCER[1] == 1),
        (xploss.SoftMarginLoss(), CANCER[1]),
        (xploss.ExponentialLoss(), CANCER[1]),
        (xploss.SquaredHingeLoss(), CANCER[1]),
        (xploss.ModifiedHuberLoss(), CANCER[1]),
        (xploss.CrossEntropyLoss(), WINE[1]),
        (xploss.SparsemaxLoss(), WINE[1]),
        (xploss.FocalLoss(gamma=0), np.eye(3)[WINE[1]]),
        (xploss.BinaryFocalLoss(gamma=2), CANCER[1]),
        (xploss.BCEWithLogitsLoss(pos_weight=3, label_smoothing=0.1), CANCER[1]),
        (xploss.CrossEntropyLoss(class_weight=[1, 5, 2]), WINE[1]),
        (xploss.FocalLoss(), WINE[1]),
        (xploss.GeneralizedCrossEntropyLoss(), WINE[1]),
        (xploss.PolyLoss(), WINE[1]),
    ],
    ids=name_of,
)
def test_the_inverse_link_of_init_score_is_the_mean(loss, y):
    adapter, weight = boosting.lightgbm(loss), weights_for(y)
    dense = np.eye(3)[y] if y is WINE[1] else y
    mean = np.average(dense, axis=0, weights=weight)
    np.testing.assert_allclose(adapter.inverse_link(adapter.init_score(y, weight)), mean, rtol=1e-6)


def test_the_focal_link_gives_the_probability_of_a_rare_event():
    loss = xploss.BinaryFocalLoss(gamma=2.0)
    best = minimize_scalar(lambda z: loss([z, z], [1, 0], sample_weight=[2, 98])).x
    np.testing.assert_allclose(boosting.lightgbm(loss).inverse_link([best]), 0.02, rtol=1e-3)


def test_init_score_finds_the_deepest_minimum():
    y = [-50.0, -49.0, 0.0, 100.0, 100.0, 100.0, 100.0]
    assert boosting.lightgbm(CauchyLoss(0.1)).init_score(y) == pytest.approx(100, abs=0.01)


def test_ignored_labels_count_for_nothing():
    adapter = boosting.xgboost(xploss.FocalLoss(ignore_index=9))
    np.testing.assert_allclose(adapter.init_score([0, 1, 9, 1]), adapter.init_score([0, 1, 1]))
    assert not np.array(adapter.sklearn_objective([0.0, 9.0], np.zeros((2, 2))))[:, 1].any()


@pytest.mark.parametrize(
    ("loss", "data"), [(xploss.HuberLoss(20), DIABETES), (xploss.FocalLoss(), WINE)], ids=name_of
)
def test_native_metric_is_the_weighted_loss(booster, loss, data):
    (x, y), adapter, log = data, adapt(booster, loss), {}
    weight, classes = weights_for(y), {"num_class": 3} if data is WINE else {}
    if booster == "lightgbm":
        rows = lightgbm.Dataset(x, y, weight=weight)
        params = {"objective": adapter.objective, **QUIET, **classes}
        record = [lightgbm.record_evaluation(log)]
        model = lightgbm.train(params, rows, 5, [rows], ["fit"], adapter.metric, callbacks=record)
        raw = model.predict(x, raw_score=True)
    else:
        rows = xgboost.DMatrix(x, y, weight=weight, nthread=1)
        hooks = {"obj": adapter.objective, "custom_metric": adapter.metric, "evals_result": log}
        model = xgboost.train({"nthread": 1, **classes}, rows, 5, evals=[(rows, "fit")], **hooks)
        raw = model.predict(rows, output_margin=True)
    expected = loss(raw.astype(float), y, sample_weight=weight)
    assert log["fit"][name_of(loss)][-1] == pytest.approx(expected, rel=1e-6, abs=1e-6)  # as logged


@pytest.mark.parametrize(
    ("loss", "data"),
    [(CauchyLoss(50), DIABETES), (xploss.BinaryFocalLoss(), CANCER), (xploss.FocalLoss(), WINE)],
    ids=name_of,
)
def test_estimators_clone_pickle_and_honour_weights(booster, loss, data):
    (x, y), adapter = data, adapt(booster, loss)
    weight, kind = weights_for(y), "Regressor" if data is DIABETES else "Classifier"
    start = constant(adapter.init_score(y, weight), y)
    settings = {"objective": adapter.sklearn_objective, "n_estimators": 5, "n_jobs": 1}
    if booster == "lightgbm":
        model = getattr(lightgbm, f"LGBM{kind}")(**settings, verbose=-1)
        model = pickle.loads(pickle.dumps(clone(model)))
        checks = {"eval_X": x, "eval_y": y, "eval_sample_weight": [weight]}
        checks |= {"eval_init_score": [start], "eval_metric": adapter.sklearn_metric}
        model.fit(x, y, sample_weight=weight, init_score=start, **checks)
        raw = start + pickle.loads(pickle.dumps(model)).predict(x, raw_score=True)
    else:
        model = getattr(xgboost, f"XGB{kind}")(**settings, eval_metric=adapter.sklearn_metric)
        model = pickle.loads(pickle.dumps(clone(model)))
        checks = {"eval_set": [(x, y)], "sample_weight_eval_set": [weight]}
        checks |= {"base_margin_eval_set": [start], "verbose": False}
        model.fit(x, y, sample_weight=weight, base_margin=start, **checks)
        raw = pickle.loads(pickle.dumps(model)).predict(x, output_margin=True, base_margin=start)
    native = train(booster, loss, x, y, weight=weight, rounds=5)
    np.testing.assert_allclose(raw, native, rtol=1e-5, atol=1e-5)
    (log,) = model.evals_result_.values()
    assert log[name_of(loss)][-1] == pytest.approx(loss(native, y, sample_weight=weight), rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (xploss.DiceLoss(), "neither a pointwise nor a multiclass"),
        (xploss.RMSELoss(), "neither a pointwise nor a multiclass"),
        (xploss.MarginRankingLoss(), "a booster has one prediction"),
        (xploss.BCELoss(), r"must be in \[0, 1\]"),
        (xploss.PoissonNLLLoss(log_input=False), r"must be in \[0, inf\)"),
        (xploss.NLLLoss(), "Use CrossEntropyLoss"),
        (xploss.KLDivLoss(), "Use CrossEntropyLoss"),
        (xploss.WassersteinCriticLoss(), "no lower bound"),
        (xploss.HingeEmbeddingLoss(), "no lower bound"),
    ],
    ids=name_of,
)
def test_a_loss_that_cannot_be_boosted_is_refused_by_name(booster, loss, reason):
    with pytest.raises(ValueError, match=f"{name_of(loss)} cannot be boosted: .*{reason}"):
        adapt(booster, loss)


def test_a_sum_is_refused_what_its_terms_do_not_share():
    plain, weighted = xploss.FocalLoss(), xploss.CrossEntropyLoss(class_weight=[1, 2])
    with pytest.raises(ValueError, match="denominators differ"):
        boosting.lightgbm(plain + weighted)
    with pytest.raises(ValueError, match="RMSELoss cannot be boosted"):
        boosting.lightgbm(xploss.L1Loss() + xploss.RMSELoss())
    with pytest.raises(ValueError, match="link of a sum"):
        boosting.lightgbm(plain + xploss.CrossEntropyLoss()).inverse_link([[0.0, 1.0]])
    assert boosting.lightgbm(2 * xploss.GammaLoss()).inverse_link([0.0]) == 1


def test_a_class_in_place_of_a_loss_is_refused(booster):
    with pytest.raises(TypeError, match=r"such as xploss.MSELoss\(\)"):
        adapt(booster, xploss.MSELoss)


@pytest.mark.parametrize(
    ("loss", "y", "weight", "message"),
    [
        (xploss.MSELoss(), [1, np.nan], None, "NaN"),
        (xploss.MSELoss(), [1, 2], [1, -1], "sample_weight"),
        (xploss.MSELoss(), [1, 2], [1], "one weight for each row"),
        (xploss.MSELoss(), [1, 2], [0, 0], "weight is not zero"),
        (xploss.MSELoss(), [], None, "needs a sample"),
        (xploss.GammaLoss(), [1, 0], None, "target"),
        (xploss.PoissonNLLLoss(), [0, 0], None, "no constant is best"),
        (xploss.BCEWithLogitsLoss(), [1, 1], None, "no constant is best"),
        (xploss.CrossEntropyLoss(), [0, 2], None, "no constant is best"),
        (xploss.CrossEntropyLoss(), [0, 1.5], None, "must be integers"),
        (xploss.CrossEntropyLoss(), [0, 1, -1], None, "-1"),
    ],
    ids=name_of,
)
def test_init_score_names_the_fault_in_its_data(loss, y, weight, message):
    with pytest.raises(ValueError, match=f"{name_of(loss)}: .*{message}"):
        boosting.lightgbm(loss).init_score(y, weight)


def test_a_nan_target_does_not_reach_the_booster():
    with pytest.raises(ValueError, match="row 1, whose target is nan"):
        boosting.lightgbm(xploss.L1Loss()).sklearn_objective([0, np.nan], [1.0, 1.0])


def test_a_multiclass_loss_in_a_binary_classifier_names_the_fix():
    objective = boosting.xgboost(xploss.FocalLoss()).sklearn_objective
    with pytest.raises(ValueError, match="for two classes use a binary loss"):
        xgboost.XGBClassifier(objective=objective, n_jobs=1).fit(*CANCER)


def test_a_missing_booster_names_its_extra(booster, monkeypatch):
    monkeypatch.setitem(sys.modules, booster, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{booster}\]"'):
        adapt(booster, xploss.MSELoss())


def test_importing_the_adapters_imports_no_booster():
    code = "import sys, xploss.boosting; assert not {'lightgbm', 'xgboost'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pickle_names_no_private_module(booster):
    ours = adapt(booster, xploss.HuberLoss(2.0))
    stored = pickle.dumps((ours.sklearn_objective, ours.sklearn_metric))
    assert b"xploss.boosting" in stored
    assert b"xploss.boosting._" not in stored


def test_docstring_examples(booster):
    (examples,) = doctest.DocTestFinder().find(getattr(boosting, booster), globs={"xploss": xploss})
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0
