"""`xploss.sklearn.scorer`, against scikit-learn's own scorers."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import sklearn
from sklearn import metrics
from sklearn.datasets import load_diabetes, load_iris
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, TweedieRegressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import xploss
from xploss.sklearn import scorer

DIABETES = load_diabetes(return_X_y=True)
X, LABELS = load_iris(return_X_y=True)
THREE = X, np.array(["one", "two", "three"])[LABELS]
TWO = X, np.where(LABELS == 1, "middle", "end")


@pytest.fixture(autouse=True)
def _without_compiling():
    with xploss.use_kernels(False):
        yield


def negated(metric, **keywords):
    return metrics.make_scorer(metric, greater_is_better=False, **keywords)


HINGE = negated(metrics.hinge_loss, response_method="decision_function")


@pytest.mark.parametrize(
    ("loss", "theirs", "model", "data"),
    [
        (
            xploss.QuantileLoss(0.9),
            negated(metrics.mean_pinball_loss, alpha=0.9),
            Ridge(),
            DIABETES,
        ),
        (xploss.RMSELoss(), "neg_root_mean_squared_error", Ridge(), DIABETES),
        (2 * xploss.GammaLoss(), "neg_mean_gamma_deviance", TweedieRegressor(power=2), DIABETES),
        (xploss.CrossEntropyLoss(), "neg_log_loss", LogisticRegression(C=0.01), THREE),
        (xploss.CrossEntropyLoss(), "neg_log_loss", AdaBoostClassifier(n_estimators=3), THREE),
        (xploss.CrossEntropyLoss(), "neg_log_loss", DecisionTreeClassifier(random_state=0), TWO),
        (xploss.NLLLoss(), "neg_log_loss", LogisticRegression(C=0.01), THREE),
        (xploss.CategoricalCrossEntropyLoss(), "neg_log_loss", LogisticRegression(C=0.01), THREE),
        (xploss.BCEWithLogitsLoss(), "neg_log_loss", LogisticRegression(), TWO),
        (xploss.BCELoss(), "neg_log_loss", LogisticRegression(), TWO),
        (
            xploss.MSELoss(),
            negated(metrics.brier_score_loss, response_method="predict_proba", pos_label="middle"),
            LogisticRegression(),
            TWO,
        ),
        (xploss.HingeLoss(), HINGE, RidgeClassifier(), TWO),
        (xploss.MulticlassHingeLoss(), HINGE, RidgeClassifier(), THREE),
    ],
    ids=lambda x: type(x).__name__,
)
def test_it_is_scikit_learns_own_scorer(loss, theirs, model, data):
    got, want = (cross_val_score(model, *data, scoring=x, cv=3) for x in (scorer(loss), theirs))
    np.testing.assert_allclose(got, want, rtol=1e-7)


@pytest.mark.parametrize("several", [False, True])
def test_a_search_weighs_the_scores(several):
    weight = np.random.default_rng(0).uniform(size=len(DIABETES[1]))

    def best(scoring):
        keywords = {"scoring": {"a": scoring}, "refit": "a"} if several else {"scoring": scoring}
        search = GridSearchCV(Ridge(), {"alpha": [0.1, 1]}, cv=2, **keywords)
        return pickle.loads(pickle.dumps(search.fit(*DIABETES, sample_weight=weight))).best_score_

    assert best(scorer(xploss.L1Loss())) == pytest.approx(best("neg_mean_absolute_error"))


def test_weights_are_routed():
    params = {"sample_weight": np.random.default_rng(0).uniform(size=len(DIABETES[1]))}
    with sklearn.config_context(enable_metadata_routing=True):
        model = Ridge().set_fit_request(sample_weight=True)
        theirs = metrics.get_scorer("neg_mean_absolute_error").set_score_request(sample_weight=True)
        got, want = (
            cross_val_score(model, *DIABETES, scoring=x, params=params)
            for x in (scorer(xploss.L1Loss()), theirs)
        )
    np.testing.assert_allclose(got, want)


def test_the_ordinal_loss_scores_any_classifiers_probabilities():
    model, loss = LogisticRegression(C=0.01).fit(X, LABELS), xploss.OrdinalLoss(reduction="sum")
    want = metrics.log_loss(LABELS, model.predict_proba(X), normalize=False)
    assert scorer(loss)(model, X, LABELS) == pytest.approx(-want)


@pytest.mark.parametrize(
    ("kind", "loss", "y"),
    [
        ("Classifier", xploss.BinaryFocalLoss(), LABELS == 1),
        ("Regressor", xploss.StudentTNLLLoss(), X[:, 0] - 6),
        ("Regressor", xploss.AFTLoss(), np.c_[X[:, 0], np.where(LABELS, np.inf, X[:, 0])]),
    ],
    ids=["focal", "distribution", "side data"],
)
def test_a_booster_is_scored_on_its_raw_scores(kind, loss, y):
    booster = getattr(xploss.boosting, f"XGB{kind}")(loss=loss, n_estimators=2, n_jobs=1)
    model = make_pipeline(StandardScaler(), booster).fit(X, y)
    want = loss(model.predict(X, raw_score=True), *np.atleast_2d(y.T))
    assert scorer(loss)(model, X, y) == pytest.approx(-want)


def test_what_cannot_be_scored_is_named():
    with pytest.raises(ValueError, match=r"predicts -1.0, which is outside"):
        scorer(xploss.PoissonNLLLoss())(DummyRegressor().fit([[0]], [-1]), [[0]], [1])
    with pytest.raises(ValueError, match="label 'four', which the estimator never saw"):
        scorer(xploss.CrossEntropyLoss())(RidgeClassifier().fit(*THREE), X[:1], ["four"])


def test_xploss_loads_neither_scikit_learn_nor_keras():
    code = "import sys, xploss; assert not {'sklearn', 'keras'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
