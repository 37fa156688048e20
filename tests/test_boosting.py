"""Losses as objectives of the real LightGBM and XGBoost, each on one thread."""

import doctest
import pickle
import subprocess
import sys
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from packaging.version import Version
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine

import xploss
from tests.support.user_losses import CauchyLoss
from xploss import boosting, special

DIABETES = load_diabetes(return_X_y=True)
WINE = load_wine(return_X_y=True)
CANCER = load_breast_cancer().data[:, :6], load_breast_cancer().target
QUIET = {"verbose": -1, "num_threads": 1}

each_scale = pytest.mark.parametrize("scale", [1e-3, 1, 1e3])


class OwnPoissonLoss(xploss.Pointwise):
    """It declares nothing, has no second derivative, and its minimum is not 0."""

    def formula(self, xp, pred, target):
        return xp.exp(pred) - target * pred

    def derivative(self, xp, pred, target):
        return xp.exp(pred) - target


class OwnSoftmaxLoss(xploss.Multiclass):
    def formula(self, xp, pred, target):
        return -target.expect(special.log_softmax(xp, pred))

    def derivative(self, xp, pred, target):
        return xp.exp(special.log_softmax(xp, pred)) - target.dense


class ValueOnlyLoss(xploss.Residual):
    def formula(self, xp, r):
        return r * r


class UnlimitedLoss(CauchyLoss):
    max_newton_step = np.inf


@pytest.fixture(params=["lightgbm", "xgboost"])
def booster(request):
    return request.param


def adapt(booster, loss):
    return getattr(boosting, booster)(loss)


def weights_for(y):
    return np.random.default_rng(0).integers(4, size=len(y)) * 0.75


def constant(score, y):
    return np.full((len(y), *np.shape(score)), score)


def train(booster, loss, x, y, *, weight=None, builtin=None, start=None, rounds=100):
    """The raw training scores under the booster's defaults, from the loss or a built-in."""
    adapter = adapt(booster, loss)
    start = constant(adapter.init_score(y, weight) if start is None else start, y)
    params = dict(builtin or {})
    if booster == "lightgbm":
        params = {"objective": adapter.objective, "num_class": start[0].size, **QUIET, **params}
        data = lightgbm.Dataset(x, y, weight=weight, init_score=start)
        return start + lightgbm.train(params, data, rounds).predict(x, raw_score=True)
    if start.ndim > y.ndim:
        params["num_class"] = start[0].size
    data = xgboost.DMatrix(x, y, weight=weight, base_margin=start, nthread=1)
    objective = None if builtin else adapter.objective
    model = xgboost.train({"nthread": 1, **params}, data, rounds, obj=objective)
    return model.predict(data, output_margin=True).astype(float)


def share_left(booster, loss, x, y, *, judge=None, **options):
    """The training loss, as a fraction of the best constant's."""
    judge = judge or loss
    baseline = judge(constant(adapt(booster, loss).init_score(y), y), y)
    return judge(train(booster, loss, x, y, **options), y) / baseline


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


def regression_loss(name, scale):
    """The loss, and the settings of each booster's own version."""
    delta = 20 * scale
    return {
        "l1": (xploss.L1Loss(), {"objective": "l1"}, {"objective": "reg:absoluteerror"}),
        "quantile": (
            xploss.QuantileLoss(0.9),
            {"objective": "quantile", "alpha": 0.9},
            {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        ),
        "huber": (xploss.HuberLoss(delta), {"objective": "huber", "alpha": delta}, None),
        "pseudo-huber": (
            xploss.PseudoHuberLoss(delta),
            None,
            {"objective": "reg:pseudohubererror", "huber_slope": delta},
        ),
        "log-cosh": (xploss.LogCoshLoss(), None, None),
        "poisson": (
            xploss.PoissonNLLLoss(),
            {"objective": "poisson"},
            {"objective": "count:poisson"},
        ),
        "gamma": (xploss.GammaLoss(), {"objective": "gamma"}, {"objective": "reg:gamma"}),
        "tweedie": (xploss.TweedieLoss(), {"objective": "tweedie"}, {"objective": "reg:tweedie"}),
    }[name]


@each_scale
@pytest.mark.parametrize(
    "name", ["l1", "quantile", "huber", "pseudo-huber", "log-cosh", "poisson", "gamma", "tweedie"]
)
def test_regression_trains_as_well_as_the_builtin(booster, name, scale, request):
    if (booster, name) == ("xgboost", "l1") and Version(xgboost.__version__) >= Version("3.4"):
        request.applymarker(pytest.mark.xfail(reason="a known miss: see docs/boosting.md"))
    loss, *builtins = regression_loss(name, scale)
    builtin = builtins[booster == "xgboost"]
    # The deviance, since 5% of a likelihood with an arbitrary constant says nothing.
    judge = xploss.TweedieLoss(1) if name == "poisson" else loss
    left = partial(share_left, booster, loss, DIABETES[0], scale * DIABETES[1], judge=judge)
    assert left() <= (1.05 * left(builtin=builtin) if builtin else 0.3)


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (xploss.BinaryFocalLoss(), CANCER),
        (xploss.BinaryFocalLoss(gamma=5, alpha=0.25), CANCER),
        (xploss.HingeLoss(), CANCER),
        (xploss.SquaredHingeLoss(), CANCER),
        (xploss.ExponentialLoss(), CANCER),
        (xploss.FocalLoss(), WINE),
        (xploss.GeneralizedCrossEntropyLoss(), WINE),
        (xploss.MulticlassHingeLoss(axis=1), WINE),
        (OwnSoftmaxLoss(), WINE),
        (xploss.EpsilonInsensitiveLoss(30), DIABETES),
        (xploss.LpLoss(4), DIABETES),
        (xploss.MAPELoss(), DIABETES),
        (xploss.SumSquaredErrorLoss(), DIABETES),
        (CauchyLoss(20), DIABETES),
        (xploss.QuantileLoss([0.1, 0.9]), DIABETES),
        (xploss.PeriodicLoss(400), (DIABETES[0], DIABETES[1] + 400 * (np.arange(442) % 5))),
    ],
    ids=name_of,
)
def test_other_losses_end_far_below_the_constant(booster, loss, data):
    assert share_left(booster, loss, *data) < 0.35


def test_a_redescending_loss_with_a_narrow_well_does_not_diverge(booster):
    assert share_left(booster, CauchyLoss(1), *DIABETES) < 0.75


@pytest.mark.parametrize("quantile", [0.02, 0.99])
def test_an_extreme_quantile_does_not_oscillate(booster, quantile):
    assert share_left(booster, xploss.QuantileLoss(quantile), *DIABETES) < 0.55


def test_targets_that_are_mostly_zero(booster):
    x, y = DIABETES
    assert share_left(booster, xploss.L1Loss(), x, np.where(y > 200, y, 0)) < 0.35


def test_huge_outliers_do_not_set_the_step(booster):
    x, y = DIABETES
    raw = train(booster, xploss.L1Loss(), x, np.where(np.arange(len(y)) % 5, y, 1e8))
    assert np.median(np.abs(raw - y)) < 30


@pytest.mark.parametrize("loss", [xploss.PoissonNLLLoss(), OwnPoissonLoss()], ids=name_of)
def test_large_counts_from_a_start_of_zero(booster, loss):
    x, y = DIABETES
    assert share_left(booster, loss, x, 1000 * y, judge=xploss.TweedieLoss(1), start=0.0) < 0.2


def test_xgboost_with_several_targets_of_different_scales():
    x, y = DIABETES
    y = np.column_stack([y / 1000, 1000 * y[::-1]])
    loss = xploss.L1Loss(reduction="none")
    baseline = loss(constant(adapt("xgboost", loss).init_score(y), y), y).sum(axis=0)
    assert (loss(train("xgboost", loss, x, y), y).sum(axis=0) < 0.3 * baseline).all()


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
        (xploss.BinaryFocalLoss(gamma=0), CANCER[1]),
    ],
    ids=name_of,
)
def test_the_inverse_link_of_init_score_is_the_mean(loss, y):
    adapter, weight = boosting.lightgbm(loss), weights_for(y)
    dense = np.eye(3)[y] if y is WINE[1] else y
    mean = np.average(dense, axis=0, weights=weight)
    np.testing.assert_allclose(adapter.inverse_link(adapter.init_score(y, weight)), mean, rtol=1e-6)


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
        (xploss.GaussianNLLLoss(), "pred, target, var"),
        (xploss.BCELoss(), r"must be in \[0, 1\]"),
        (xploss.PoissonNLLLoss(log_input=False), r"must be in \[0, inf\)"),
        (xploss.NLLLoss(), "Use CrossEntropyLoss"),
        (xploss.KLDivLoss(), "Use CrossEntropyLoss"),
        (xploss.WassersteinCriticLoss(), "no lower bound"),
        (xploss.HingeEmbeddingLoss(), "no lower bound"),
        (ValueOnlyLoss(), "`derivative`"),
        (UnlimitedLoss(), "`second_derivative`"),
    ],
    ids=name_of,
)
def test_a_loss_that_cannot_be_boosted_is_refused_by_name(booster, loss, reason):
    with pytest.raises(ValueError, match=f"{name_of(loss)} cannot be boosted: .*{reason}"):
        adapt(booster, loss)


def test_a_class_in_place_of_a_loss_is_refused(booster):
    with pytest.raises(TypeError, match=r"such as xploss.MSELoss\(\)"):
        adapt(booster, xploss.MSELoss)


@pytest.mark.parametrize(
    ("loss", "y", "weight", "message"),
    [
        (xploss.MSELoss(), [1, np.nan], None, "NaN"),
        (xploss.MSELoss(), [1, 2], [1, -1], "sample_weight"),
        (xploss.MSELoss(), [1, 2], [1], "one weight for each row"),
        (xploss.MSELoss(), [1, 2], [0, 0], "weight is not 0"),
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


def test_docstring_examples():
    failed, attempted = doctest.testmod(boosting, globs={"xploss": xploss})
    assert attempted > 0
    assert failed == 0
