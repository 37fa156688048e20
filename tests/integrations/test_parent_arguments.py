"""Every argument of the boosters' own estimators does in ours what it does there, or raises."""

import inspect
from typing import NamedTuple

import lightgbm
import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose

import xploss
from xploss import boosting

pytestmark = [
    pytest.mark.second_tier,
    pytest.mark.filterwarnings("ignore:.*(deprecated|feature names)"),
]

RNG = np.random.default_rng(0)
X, HELD = RNG.integers(12, size=(2, 400, 3)).astype(float)
COUNTS, HELD_COUNTS = (RNG.poisson(np.exp(x[:, 0] / 6 - x[:, 1] / 8)) + 1.0 for x in (X, HELD))
WEIGHT, OFFSET = RNG.uniform(0.5, 2, 400), RNG.normal(size=400) / 4


class Raises(NamedTuple):
    value: object


class Draws(NamedTuple):
    """LightGBM draws other random numbers for it under any custom objective."""

    value: object


class Offset(NamedTuple):
    """It is another name for the offset, to which our start is fitted and added."""


class With(dict):
    """Further arguments, without which this one has no effect."""


def worst_error(y, pred):
    return float(np.abs(y - pred).max())


CATEGORIES = With(feature_types=[*"cqq"], enable_categorical=True)
# Under a custom objective, LightGBM's draws for DART depend on uninitialised memory, so every tree
# is dropped. There is no start, since only its own objectives drop that with the first tree.
DART = With(boosting_type="dart", skip_drop=0, drop_rate=1, uniform_drop=True)
DART |= {"boost_from_average": False}
LIGHTGBM = {
    "__init__": {
        "boosting_type": DART, "num_leaves": 3, "max_depth": 1, "learning_rate": 0.5,
        "n_estimators": 2, "subsample_for_bin": 50, "objective": Raises("huber"),
        "class_weight": {1: 3}, "min_split_gain": 5.0, "min_child_weight": 30.0,
        "min_child_samples": 90, "subsample": With(subsample=0.5, subsample_freq=1),
        "subsample_freq": With(subsample=0.5, subsample_freq=2), "colsample_bytree": Draws(0.4),
        "reg_alpha": 5.0, "reg_lambda": 50.0,
        "random_state": With(random_state=3, subsample=0.5, subsample_freq=1),
        "n_jobs": 2, "importance_type": "gain",
        # Those below go through `**kwargs`.
        "boost_from_average": False, "monotone_constraints": [-1, 0, 0], "metric": "auc",
        "early_stopping_round": 1, "linear_tree": True, "application": Raises("huber"),
        "boosting": Raises("rf"), "is_unbalance": Raises(True),
    },
    "fit": {
        "sample_weight": WEIGHT, "init_score": Offset(), "eval_init_score": Offset(),
        "eval_set": None, "eval_X": None, "eval_y": None, "eval_names": ["own"],
        "eval_sample_weight": [WEIGHT], "eval_class_weight": [{1: 3}],
        "eval_metric": lambda y, pred: ("worst", worst_error(y, pred), False),
        "feature_name": list("abc"), "categorical_feature": [0],
        "callbacks": [lightgbm.reset_parameter(learning_rate=lambda i: 0.5 / (i + 1))],
        "init_model": Raises("model.txt"),
    },
    "predict": {
        "raw_score": True, "start_iteration": 2, "num_iteration": 2, "pred_leaf": True,
        "pred_contrib": True, "validate_features": True,
    },
}  # fmt: skip
XGBOOST = {
    "__init__": {
        "max_depth": 1, "max_leaves": 3, "max_bin": 4, "grow_policy": "lossguide",
        "learning_rate": 0.5, "n_estimators": 2, "verbosity": 0, "objective": Raises("reg:gamma"),
        "booster": "gblinear", "tree_method": "exact", "n_jobs": 2, "gamma": 5.0,
        "min_child_weight": 30.0, "max_delta_step": 0.1, "subsample": 0.5,
        "sampling_method": "uniform", "colsample_bytree": 0.4, "colsample_bylevel": 0.4,
        "colsample_bynode": 0.4, "reg_alpha": 5.0, "reg_lambda": 50.0,
        "scale_pos_weight": Raises(2.0), "base_score": 0.25,
        "random_state": With(random_state=3, subsample=0.5), "missing": 3.0,
        "num_parallel_tree": With(num_parallel_tree=3, subsample=0.5),
        "monotone_constraints": (-1, 0, 0), "interaction_constraints": "[[0], [1, 2]]",
        "importance_type": "weight", "device": "cpu", "validate_parameters": True,
        "enable_categorical": True, "feature_types": CATEGORIES,
        "feature_weights": With(feature_weights=[9.0, 1, 1], colsample_bynode=0.4),
        "max_cat_to_onehot": With(CATEGORIES, max_cat_to_onehot=20),
        "max_cat_threshold": With(CATEGORIES, max_cat_threshold=2),
        "multi_strategy": "one_output_per_tree", "eval_metric": worst_error,
        "early_stopping_rounds": 1,
        "callbacks": [xgboost.callback.LearningRateScheduler(lambda i: 0.5 / (i + 1))],
    },
    "fit": {
        "sample_weight": WEIGHT, "base_margin": Offset(), "base_margin_eval_set": Offset(),
        "eval_set": None, "verbose": False, "xgb_model": Raises("model.ubj"),
        "sample_weight_eval_set": [WEIGHT], "feature_weights": [1.0, 1, 1],
    },
    "predict": {
        "output_margin": True, "validate_features": False, "base_margin": Offset(),
        "iteration_range": (0, 2),
    },
}  # fmt: skip
ESTIMATORS = [
    (getattr(module, prefix + kind), table)
    for module, prefix, table in [(lightgbm, "LGBM", LIGHTGBM), (xgboost, "XGB", XGBOOST)]
    for kind in ("Regressor", "Classifier")
]


def arguments_of(cls, method):
    owners = [x for x in cls.__mro__ if x.__module__.startswith(("lightgbm", "xgboost"))]
    functions = [getattr(x, method) for x in (owners if method == "__init__" else [cls])]
    found = [x for f in functions for x in inspect.signature(f).parameters.values()]
    return {x.name for x in found if x.kind < x.VAR_POSITIONAL or x.kind == x.KEYWORD_ONLY} - {
        "self",
        "X",
        "y",
    }


@pytest.mark.parametrize(("parent", "table"), ESTIMATORS, ids=lambda x: getattr(x, "__name__", ""))
def test_the_tables_have_every_argument(parent, table):
    for method, known in table.items():
        assert arguments_of(parent, method) <= known.keys()
    assert arguments_of(parent, "score") == {"sample_weight"}
    if hasattr(parent, "predict_proba"):
        assert arguments_of(parent, "predict_proba") <= table["predict"].keys()


def run(cls, method, given, **settings):
    """A fit's predictions, weighted score, importances and logs, with these arguments."""
    by_method = {"__init__": {}, "fit": {}, "predict": {}} | {method: given}
    classifies, is_lightgbm = "Classifier" in cls.__name__, "LGBM" in cls.__name__
    y, truth = (x > 2 if classifies else x for x in (COUNTS, HELD_COUNTS))
    settings = {
        "n_estimators": 6,
        "n_jobs": 1,
        **settings,
        **({"verbose": -1} if is_lightgbm else {}),
    }
    model = cls(**settings | by_method["__init__"])
    keywords = {"eval_set": [(HELD, truth)]} | ({} if is_lightgbm else {"verbose": False})
    model.fit(X, y, **keywords | {k: x for k, x in by_method["fit"].items() if x is not None})
    predicted = (model.predict_proba if classifies and method != "predict" else model.predict)(
        HELD, **by_method["predict"]
    )
    logs = {name: [*log.values()][-1] for name, log in model.evals_result_.items()}
    return predicted, model.score(HELD, truth, WEIGHT), model.feature_importances_, logs


@pytest.mark.parametrize(
    ("parent", "method", "name", "value"),
    [
        pytest.param(parent, method, name, value, id=f"{parent.__name__}-{name}")
        for parent, table in ESTIMATORS
        for method in table
        for name, value in table[method].items()
        if name in arguments_of(parent, method)
        or (method == "__init__" and "Classifier" in parent.__name__)
        if not isinstance(value, Offset)
    ],
)
def test_an_argument_does_what_it_does_in_the_parent(parent, method, name, value):
    ours, classifies = getattr(boosting, parent.__name__), "Classifier" in parent.__name__
    if isinstance(value, Raises):
        with pytest.raises(ValueError, match=r"objective|ignores|would replace"):
            run(ours, method, {name: value.value})
        return
    if isinstance(value, Draws):
        loss = xploss.SoftMarginLoss() if classifies else xploss.GammaLoss()
        changed, usual = (run(ours, method, x, loss=loss)[2] for x in ({name: value.value}, {}))
        assert changed.tolist() != usual.tolist()
        return
    # This is the squared error, but not the object that the booster's own objective stands in for.
    loss, given = (
        {} if classifies else {"loss": 1.0 * xploss.MSELoss()},
        value if isinstance(value, With) else {name: value},
    )
    got, want = run(ours, method, given, **loss), run(parent, method, given)
    for x, y in zip(got[:3], want[:3], strict=True):
        assert_allclose(np.asarray(x, float), np.asarray(y, float), rtol=2e-3, atol=1e-4)
    assert got[3].keys() == want[3].keys()
    for key, log in got[3].items():
        # XGBoost's default metric is the root of the loss.
        power = 2 if "XGB" in parent.__name__ and not classifies and name != "eval_metric" else 1
        assert_allclose(log, np.power(want[3][key], power), rtol=2e-3)


@pytest.mark.parametrize(("parent", "table"), ESTIMATORS[::2], ids=["lightgbm", "xgboost"])
def test_the_parents_names_for_an_offset(parent, table):
    (name, held_name), cls = (
        [k for k, x in table["fit"].items() if isinstance(x, Offset)],
        getattr(boosting, parent.__name__),
    )
    theirs = run_with_offset(cls, {name: OFFSET, held_name: [OFFSET]})
    assert_allclose(theirs, run_with_offset(cls, {"offset": OFFSET, "eval_offset": [OFFSET]}))


def run_with_offset(cls, keywords):
    model = cls(
        loss=xploss.GammaLoss(),
        n_estimators=3,
        n_jobs=1,
        verbosity=-1 if "LGBM" in cls.__name__ else 0,
    )
    return model.fit(X, COUNTS, eval_set=[(HELD, HELD_COUNTS)], **keywords).predict(HELD)


def test_base_score_is_a_prediction():
    model = boosting.XGBRegressor(loss=xploss.PoissonNLLLoss(), base_score=50, n_estimators=1)
    assert model.fit(X, COUNTS).init_score_ == pytest.approx(np.log(50))
    with pytest.raises(ValueError, match="each row has 2 scores"):
        model.set_params(loss=xploss.NormalNLLLoss()).fit(X, COUNTS)


def test_lightgbm_does_not_stop_early_on_the_training_set():
    model = boosting.LGBMRegressor(loss=xploss.GammaLoss(), n_estimators=2, verbose=-1)
    assert [*model.fit(X, COUNTS, eval_set=[(X, COUNTS)]).evals_result_] == ["training"]
