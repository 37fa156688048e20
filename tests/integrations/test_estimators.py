"""The estimators of `xploss.boosting`, and boosting of several parameters and with side data."""

import pickle
import runpy
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import xploss
from benchmarks import boosted_distributions as contest
from xploss import boosting
from xploss.sklearn import scorer

pytestmark = pytest.mark.second_tier

DIABETES = load_diabetes(return_X_y=True)
IRIS, SPECIES = load_iris(return_X_y=True)


class OwnNormalLoss(xploss.Rowwise):
    inputs = (
        xploss.Input("pred", components=("mean", "log_scale")),
        xploss.Input("target", per_row=True),
    )

    def formula(self, xp, pred, target):
        z = (pred.mean - target) * xp.exp(-pred.log_scale)
        return z * z / 2 + pred.log_scale


class OwnLifetimeLoss(xploss.Pointwise):
    """Of an exponential time, which is censored where `event` is 0."""

    inputs = (xploss.Input("pred"), xploss.Input("time"), xploss.Input("event"))

    def formula(self, xp, pred, time, event):
        return event * pred + time * xp.exp(-pred)


@pytest.fixture(params=contest.BOOSTERS)
def booster(request):
    return request.param


def make(booster, kind, loss=None, source=boosting, **settings):
    settings = {"n_estimators": 10, "learning_rate": 0.3, "n_jobs": 1, **settings}
    settings |= {"loss": loss} if source is boosting else {}
    if booster == "lightgbm":
        return getattr(source, f"LGBM{kind}")(verbose=-1, **settings)
    return getattr(source, f"XGB{kind}")(**settings)


def plain(booster, kind, **settings):
    return make(booster, kind, source=globals()[booster], **settings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["Regressor", "Classifier"])
def test_it_passes_the_checks_that_the_boosters_own_passes(booster, kind):
    ours, theirs = (
        {x["check_name"] for x in check_estimator(model, on_fail=None) if x["status"] == "passed"}
        for model in (make(booster, kind), plain(booster, kind))
    )
    assert len(theirs) > 30
    assert theirs - ours == set()


def test_the_default_is_the_boosters_own_model(booster):
    want = plain(booster, "Regressor").fit(*DIABETES).predict(DIABETES[0])
    assert_allclose(make(booster, "Regressor").fit(*DIABETES).predict(DIABETES[0]), want, 1e-4)


def test_it_keeps_its_start_and_link_through_pipelines_searches_and_pickles(booster):
    x, y = DIABETES
    model = make_pipeline(StandardScaler(), make(booster, "Regressor", xploss.TweedieLoss()))
    assert cross_val_score(model, x, y, cv=2).min() > 0.2
    name = f"{model.steps[-1][0]}__loss__power"
    best = GridSearchCV(model, {name: [1.1, 1.9]}, cv=2).fit(x, y).best_estimator_
    assert best[-1].loss_ in (xploss.TweedieLoss(1.1), xploss.TweedieLoss(1.9))
    assert model[-1].loss == xploss.TweedieLoss()
    stored = pickle.dumps(best)
    assert b"xploss.boosting._" not in stored
    assert_allclose(pickle.loads(stored).predict(x), np.exp(best.predict(x, raw_score=True)))


def test_it_stops_early_on_the_loss_itself(booster):
    (x, y), loss = DIABETES, xploss.GammaLoss()
    model = contest.regressor(booster, loss, (x[:300], y[:300]), (x[300:], y[300:]))
    ((name, history),) = (item for log in model.evals_result_.values() for item in log.items())
    assert name == "GammaLoss"
    assert len(history) < 200
    assert loss(model.predict(x[300:], raw_score=True), y[300:]) == pytest.approx(
        min(history), 1e-4
    )


@pytest.mark.parametrize(
    "loss", [xploss.PoissonNLLLoss(), xploss.NegativeBinomialNLLLoss()], ids=repr
)
def test_an_offset_is_an_exposure(booster, loss):
    rng = np.random.default_rng(0)
    x, exposure = rng.integers(2, size=(3000, 1)), rng.uniform(10, 200, 3000)
    y, offset = rng.poisson(exposure * (0.1 + 0.2 * x[:, 0])), np.log(exposure)
    model = make(booster, "Regressor", loss, n_estimators=30).fit(x, y, offset=offset)
    assert np.exp(model.init_score_.flat[0]) == pytest.approx(0.2, 0.05)
    assert_allclose(model.predict([[0], [1]]).reshape(2, -1)[:, 0], [0.1, 0.3], 0.02)
    assert_allclose(model.predict([[1]], offset=np.log([50])).flat[0], 15, 0.02)
    with pytest.raises(ValueError, match="needs eval_offset"):
        model.fit(x, y, offset=offset, eval_set=[(x, y)])


def test_weights_reach_the_start_and_the_trees(booster):
    x, y = np.arange(200)[:, None] % 2, np.arange(200.0) % 4 + 1
    model = make(booster, "Regressor", xploss.GammaLoss(), n_estimators=40)
    model.fit(x, y, sample_weight=np.where(y > 2, 3, 1))
    assert np.exp(model.init_score_) == pytest.approx(3)
    assert_allclose(model.predict([[0], [1]]), [2.5, 3.5], 1e-3)


def test_quantiles_do_not_cross(booster):
    model = make(booster, "Regressor", xploss.QuantileLoss([0.55, 0.45, 0.5])).fit(*DIABETES)
    raw, found = (model.predict(DIABETES[0], raw_score=x)[:, [1, 2, 0]] for x in (True, False))
    assert (np.diff(raw) < 0).any()
    assert_array_equal(found, np.sort(raw))
    assert model.score(*DIABETES) < 0


@pytest.mark.parametrize(
    ("loss", "classes"),
    [
        (xploss.BinaryFocalLoss(), 2),
        (xploss.HingeLoss(), 2),
        (xploss.FocalLoss(), 2),
        (xploss.FocalLoss(), 3),
        (xploss.OrdinalLoss(), 2),
        (xploss.OrdinalLoss(), 3),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, xploss.Loss) else x,
)
def test_labels_of_any_kind(booster, loss, classes):
    names = [-1, 5, 7] if isinstance(loss, xploss.OrdinalLoss) else ["b", "c", "a"]
    x, y = pd.DataFrame(IRIS, columns=list("wxyz")), pd.Series(np.take(names, SPECIES % classes))
    model = make(booster, "Classifier", loss).fit(x, y, eval_set=[(x, y)])
    assert model.score(x, y) > 0.9
    assert list(model.classes_) == sorted(names[:classes])
    assert hasattr(model, "predict_proba") == hasattr(loss, "inverse_link")
    if hasattr(model, "predict_proba"):
        assert_allclose(model.predict_proba(x).sum(axis=1), 1)
        assert_array_equal(model.classes_[model.predict_proba(x).argmax(axis=1)], model.predict(x))


def test_ordered_classes_may_be_an_ordered_categorical(booster):
    y = pd.Series(
        pd.Categorical.from_codes(SPECIES, ["low", "mid", "high", "unseen"], ordered=True)
    )
    model = make(booster, "Classifier", xploss.OrdinalLoss()).fit(IRIS, y)
    by_number = make(booster, "Classifier", xploss.OrdinalLoss()).fit(IRIS, SPECIES)
    assert model.score(IRIS, y) > 0.95
    for scoring in (get_scorer("neg_log_loss"), scorer(xploss.OrdinalLoss())):
        assert scoring(model, IRIS, y) == pytest.approx(scoring(by_number, IRIS, SPECIES))


@pytest.mark.parametrize(
    "loss", [xploss.GammaLoss(), xploss.TweedieLoss(), xploss.L1Loss()], ids=repr
)
def test_an_objectives_metric_gets_what_its_loss_takes(booster, loss):
    (x, y), metric = DIABETES, {"eval_metric": getattr(boosting, booster)(loss).sklearn_metric}
    settings, keywords = (metric, {}) if booster == "xgboost" else ({}, metric)
    model = make(booster, "Regressor", xploss.GammaLoss(), **settings)
    (log,) = model.fit(x, y, eval_set=[(x, y)], **keywords).evals_result_.values()
    assert log[type(loss).__name__][-1] == pytest.approx(-scorer(loss)(model, x, y), 1e-4)


def test_an_offset_in_another_order_or_without_exposure_is_refused():
    model, y = make("lightgbm", "Regressor", xploss.GammaLoss()), pd.Series(DIABETES[1])
    with pytest.raises(ValueError, match="y and offset have the same index labels in another"):
        model.fit(DIABETES[0], y, offset=y[::-1] / 100)
    with pytest.raises(ValueError, match="-inf in row 1"):
        model.fit(DIABETES[0], y, offset=np.where(y.index == 1, -np.inf, 0))


def test_a_distributions_start_is_the_same_in_any_unit():
    start = boosting.lightgbm(xploss.StudentTNLLLoss()).init_score
    (location, log_scale, _), small = start(DIABETES[1]), start(1e-12 * DIABETES[1])
    assert_allclose([1e12 * small[0], 1e12 * np.exp(small[1])], [location, np.exp(log_scale)], 0.02)


@pytest.mark.parametrize(
    ("loss", "rest"),
    [
        (xploss.BCEWithLogitsLoss(pos_weight=3), 0.5),
        (xploss.BinaryFocalLoss(gamma=0, alpha=0.75), 0.5),
        (xploss.CrossEntropyLoss([1, 3]), 0.5),
        (xploss.BCEWithLogitsLoss(label_smoothing=0.2), 0.3),
        (xploss.BinaryFocalLoss(gamma=2), 0.25),
    ],
    ids=repr,
)
def test_probabilities_keep_weights_and_smoothing_and_undo_focus(booster, loss, rest):
    """A quarter of the rows are positive, and the feature says nothing."""
    model = make(booster, "Classifier", loss).fit(
        np.arange(80)[:, None] // 40, np.arange(80) % 4 == 0
    )
    assert model.predict_proba([[0.0]])[0, 1] == pytest.approx(rest, 1e-4)


def test_a_positive_weight_finds_more_positives(booster):
    x, y = IRIS[:, 1:2], SPECIES == 2
    models = [make(booster, "Classifier", xploss.BCEWithLogitsLoss(w)).fit(x, y) for w in (1, 25)]
    assert models[1].predict(x).sum() > models[0].predict(x).sum()
    assert_array_equal(models[1].predict(x), models[1].decision_function(x) > 0)


def test_lightgbms_class_weights_reach_the_start():
    model = make("lightgbm", "Classifier", class_weight="balanced").fit(IRIS, SPECIES == 1)
    assert model.init_score_ == pytest.approx(0, abs=1e-9)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("loss", [xploss.GammaLoss(), xploss.NormalNLLLoss()], ids=repr)
def test_lightgbms_contributions_add_up_to_the_raw_scores(loss, form):
    model, x = make("lightgbm", "Regressor", loss).fit(*DIABETES), form(DIABETES[0][:5])
    parts = model.predict(x, pred_contrib=True, offset=(offset := np.arange(5.0)))
    if form is not np.asarray:
        parts = scipy.sparse.hstack(parts if type(parts) is list else [parts]).toarray()
    want = model.predict(x, raw_score=True, offset=offset)
    assert_allclose(parts.reshape(5, -1, 11).sum(-1).squeeze(), want)


@pytest.mark.parametrize(
    "settings", [{}, {"linear_tree": True}, {"boosting_type": "dart"}], ids=str
)
@pytest.mark.parametrize("loss", [xploss.GammaLoss(), xploss.NormalNLLLoss()], ids=repr)
def test_lightgbms_own_file_has_the_start(loss, settings, tmp_path):
    model = make("lightgbm", "Regressor", loss, **settings).fit(*DIABETES)
    model.booster_.save_model(path := tmp_path / "model.txt")
    raw = lightgbm.Booster(model_file=path).predict(DIABETES[0])
    assert_allclose(raw, model.predict(DIABETES[0], raw_score=True))
    assert raw.reshape(len(raw), -1)[:, 0].mean() == pytest.approx(model.init_score_.flat[0], 0.1)


@pytest.mark.parametrize(
    ("kind", "loss", "y"),
    [
        ("Regressor", xploss.TweedieLoss(1.2), IRIS[:, 0]),
        ("Regressor", OwnNormalLoss(), IRIS[:, 0]),
        ("Classifier", xploss.FocalLoss(), np.array(list("cab"))[SPECIES]),
    ],
    ids=["link", "own distribution", "labels"],
)
def test_xgboosts_own_file_loads_whole(kind, loss, y, tmp_path):
    model = make("xgboost", kind, loss).fit(IRIS, y)
    model.save_model(path := tmp_path / "model.ubj")
    loaded = make("xgboost", kind, loss if isinstance(loss, OwnNormalLoss) else None)
    loaded.load_model(path)
    assert loaded.loss == loss
    assert_array_equal(loaded.predict(IRIS), model.predict(IRIS))
    parts = xgboost.Booster(model_file=path).predict(xgboost.DMatrix(IRIS), pred_contribs=True)
    assert_allclose(parts.sum(-1), model.predict(IRIS, raw_score=True), atol=1e-4)


def test_a_file_of_one_of_xgboosts_own_objectives_is_refused(tmp_path):
    plain("xgboost", "Regressor", objective="reg:gamma").fit(*DIABETES).save_model(
        path := tmp_path / "m.ubj"
    )
    with pytest.raises(ValueError, match="own objective 'reg:gamma'"):
        make("xgboost", "Regressor", xploss.GammaLoss()).load_model(path)


def counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    offset = -1.5 * x[:, 0] + 0.3 * rng.normal(size=len(x))
    return x, rng.poisson(np.exp(offset + 0.8 * x[:, 0] + 0.5 * x[:, 1])), offset


@pytest.mark.parametrize(
    "scoring", [None, scorer(xploss.PoissonNLLLoss())], ids=["score", "scorer"]
)
def test_a_search_scores_with_the_offset_or_raises(booster, scoring):
    x, y, offset = counts()
    model = make(booster, "Regressor", xploss.PoissonNLLLoss(), max_depth=2)
    grid, keywords = {"last__n_estimators": [2, 30]}, {"cv": 2, "error_score": "raise"}
    steps = Pipeline([("scaled", StandardScaler()), ("last", model)])
    search = GridSearchCV(steps, grid, scoring=scoring, **keywords)
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(x, y, offset=offset).best_index_ == 1
    with pytest.raises(ValueError, match=r"fitted with an offset.*enable_metadata_routing"):
        search.fit(x, y, last__offset=offset)


@pytest.mark.parametrize(
    ("fitted", "scored"),
    [
        (xploss.NormalNLLLoss(), xploss.QuantileLoss([0.1, 0.9])),
        (xploss.NormalNLLLoss(), xploss.LaplaceNLLLoss()),
        (xploss.QuantileLoss([0.1, 0.9]), xploss.QuantileLoss([0.05, 0.95])),
        (xploss.QuantileLoss([0.1, 0.9]), xploss.NormalCRPSLoss()),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_scorer_refuses_another_kind_of_prediction(fitted, scored):
    model = make("lightgbm", "Regressor", fitted).fit(*DIABETES)
    with pytest.raises(ValueError, match=r"scores the .* but LGBMRegressor predicts the"):
        scorer(scored)(model, *DIABETES)


def test_a_scorer_tells_a_hazard_ratio_from_its_logarithm():
    (x, time, event, _), loss = lifetimes(), xploss.CoxLoss()
    model = plain("xgboost", "Regressor", objective="survival:cox").fit(
        x, np.where(event, time, -time)
    )
    want, y = loss(model.predict(x, output_margin=True), time, event), np.c_[time, event]
    assert scorer(loss)(model, x, y) == pytest.approx(-want, 1e-5)
    unknown = plain("xgboost", "Regressor").fit(x, -time)
    with pytest.raises(ValueError, match="raw=True"):
        scorer(loss)(unknown, x, y)
    assert scorer(loss, raw=True)(unknown, x, y) == pytest.approx(
        -loss(unknown.predict(x), time, event)
    )


@pytest.mark.parametrize(
    "columns",
    [["time", "event", "ward"], ["event", "duration"], ["T", "E", "entry"], ["T", "E", "start"]],
    ids=str,
)
def test_an_unknown_or_misplaced_column_of_the_target_is_refused(columns):
    y = pd.DataFrame(np.ones((len(IRIS), len(columns))), columns=columns)
    with pytest.raises(ValueError, match=columns[-1]):
        make("lightgbm", "Regressor", xploss.CoxLoss()).fit(IRIS, y)


def test_early_stopping_sees_the_loss_of_tiny_targets_in_full():
    x, y = DIABETES[0], DIABETES[1] * 1e-7
    model = contest.regressor("xgboost", xploss.L1Loss(), (x[:300], y[:300]), (x[300:], y[300:]))
    assert model.best_score == pytest.approx(xploss.L1Loss()(model.predict(x[300:]), y[300:]), 1e-5)


@pytest.mark.parametrize(
    ("kind", "loss", "settings", "message"),
    [
        ("Regressor", None, {"objective": "poisson"}, "takes no objective"),
        (
            "Regressor",
            xploss.NormalNLLLoss(),
            {"monotone_constraints": (1, 0, 0, 0)},
            "log_scale as well",
        ),
        ("Regressor", None, {"scale_pos_weight": 2}, "ignores scale_pos_weight"),
        ("Regressor", None, {"tweedie_variance_power": 1.2}, "ignores tweedie_variance_power"),
        ("Regressor", None, {"num_class": 2}, "follows from the loss"),
        ("Regressor", None, {"validation_fraction": 2}, "must be in"),
        ("Classifier", xploss.HingeLoss(), {}, "for two classes, but y has 3"),
        ("Classifier", xploss.GammaLoss(), {}, "Use the regressor"),
        ("Regressor", xploss.AFTLoss(), {}, "y needs the columns lower, upper"),
        (
            "Regressor",
            xploss.PoissonNLLLoss(),
            {"metric": "mae", "eval_metric": "mae"},
            "raw scores",
        ),
    ],
)
def test_what_would_go_wrong_is_refused(booster, kind, loss, settings, message):
    with pytest.raises(ValueError, match=message):
        make(booster, kind, loss, **settings).fit(IRIS, SPECIES)


def test_a_fitted_estimator_takes_new_settings(booster):
    model = make(booster, "Regressor", xploss.TweedieLoss()).fit(*DIABETES)
    want = model.predict(DIABETES[0])
    assert_array_equal(model.set_params(n_jobs=1, loss__power=1.2).predict(DIABETES[0]), want)
    assert clone(model).loss == xploss.TweedieLoss(1.2)


# Several parameters, and side data


@pytest.mark.matrix(unless=lambda booster, loss, run: booster == "xgboost" and "max_depth" in run)
@pytest.mark.parametrize("run", [{"max_depth": 2}, {"rows": 20_000}], ids=["shallow", "defaults"])
@pytest.mark.parametrize("loss", contest.DISTRIBUTIONS, ids=lambda x: type(x).__name__)
def test_a_distribution_is_within_005_nats_of_the_true_one(booster, loss, run):
    assert contest.excess_nats(booster, loss, **run) < 0.05


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_a_distribution_of_your_own_in_any_unit(booster, unit):
    loss = OwnNormalLoss()
    assert contest.excess_nats(booster, loss, "NormalNLLLoss", unit, max_depth=2) < 0.05


@pytest.mark.matrix(unless=lambda loss, **_: type(loss) is xploss.NormalNLLLoss)
@pytest.mark.parametrize("data", contest.FORECASTS)
@pytest.mark.parametrize("loss", contest.DISTRIBUTIONS[:4], ids=lambda x: type(x).__name__)
def test_a_default_forecast_is_calibrated_and_no_worse_than_a_constant(booster, loss, data):
    coverage, excess = contest.default_forecast(booster, loss, data, rows=300)
    assert 0.75 <= coverage <= 0.97
    assert excess <= 0.05


def test_without_held_out_rows_every_round_is_kept(booster):
    model = make(
        booster, "Regressor", xploss.NormalNLLLoss(), n_estimators=40, validation_fraction=None
    )
    assert (
        model.fit(*DIABETES).score(*DIABETES)
        > model.set_params(validation_fraction="auto").fit(*DIABETES).score(*DIABETES) + 0.5
    )


def test_a_constant_target_shrinks_the_scale_at_a_finite_pace():
    model = make("xgboost", "Regressor", xploss.NormalNLLLoss(), validation_fraction=None)
    model.fit(IRIS, np.zeros(len(IRIS)))
    mean, scale = model.predict(IRIS[:1])[0]
    assert mean == 0
    assert np.log(scale) - model.init_score_[1] == pytest.approx(-10 * 0.3 / 2, 0.02)


def test_the_start_stays_finite_where_the_best_constant_is_a_limit():
    y = np.random.default_rng(0).uniform(size=500)  # lighter tails than any t has
    start = boosting.lightgbm(xploss.StudentTNLLLoss()).init_score(y)
    assert_allclose(start[:2], [y.mean(), np.log(y.std())], 0.01)
    assert 3 < start[2] < 12


@pytest.mark.parametrize("loss", contest.SURVIVAL, ids=["Cox", "normal", "logistic", "extreme"])
def test_survival_is_within_2_percent_of_xgboosts_own(booster, loss):
    assert contest.over_xgboosts_own(booster, loss) < 1.02


def lifetimes():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(2000, 1))
    time = rng.exponential(1 + 2 * x[:, 0])
    time, event = np.minimum(time, 2), time < 2
    return x, time, event, [time[x[:, 0] == k].sum() / event[x[:, 0] == k].sum() for k in (0, 1)]


@pytest.mark.parametrize("form", ["columns", "frame", "fields"])
def test_side_data_of_your_own(booster, form):
    x, time, event, means = lifetimes()
    frame = pd.DataFrame({"event": event, "time": time})
    y = {"columns": np.c_[time, event], "frame": frame, "fields": frame.to_records(index=False)}
    model = make(booster, "Regressor", OwnLifetimeLoss(), n_estimators=60).fit(x, y[form])
    assert_allclose(np.exp(model.predict([[0], [1]])), means, 0.01)


def test_side_data_follows_its_rows_through_the_boosters_own_folds(booster):
    x, time, event, means = lifetimes()
    objective = getattr(boosting, booster)(loss := OwnLifetimeLoss())
    label, keywords = objective.label(time, event), {"nfold": 2, "stratified": False}
    assert objective.init_score(label) == pytest.approx(np.log(time.sum() / event.sum()))
    if booster == "lightgbm":
        params = {"objective": objective.objective, "verbose": -1, "num_threads": 1}
        log = lightgbm.cv(
            params, lightgbm.Dataset(x, label), 60, feval=objective.metric, **keywords
        )
        found = log["valid OwnLifetimeLoss-mean"][-1]
    else:
        keywords |= {"obj": objective.objective, "custom_metric": objective.metric}
        log = xgboost.cv({"nthread": 1}, xgboost.DMatrix(x, label), 30, **keywords)
        found = log["test-OwnLifetimeLoss-mean"].iloc[-1]
    assert found == pytest.approx(loss(np.log(means)[x[:, 0]], time, event), 0.01)


def test_the_forecast_example_covers_what_it_claims(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "forecast.py"))
    assert 0.86 < example["main"](picture := tmp_path / "forecast.png") < 0.94
    assert picture.read_bytes().startswith(b"\x89PNG")
