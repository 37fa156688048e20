"""The linear models of the SciPy example, against scikit-learn and SciPy's own Huber fit."""

import numpy as np
import pytest
from scipy.optimize import least_squares
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.preprocessing import scale

import xploss
from examples import scipy_linear_models as example

pytestmark = pytest.mark.second_tier

TIGHT = {"solver": "newton-cholesky", "tol": 1e-10}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("family", ["poisson", "logistic"])
def test_coefficients_match_scikit_learn(family, weighted):
    x, y = (load_diabetes if family == "poisson" else load_breast_cancer)(return_X_y=True)
    x = scale(x)
    weight = np.random.default_rng(0).uniform(0, 3, len(y)) if weighted else None
    if family == "poisson":
        loss, peer = xploss.PoissonNLLLoss(), PoissonRegressor(alpha=0.1, **TIGHT)
    else:
        total = weight.sum() if weighted else len(y)
        loss, peer = xploss.BCEWithLogitsLoss(), LogisticRegression(C=1 / (0.1 * total), **TIGHT)
    peer.fit(x, y, sample_weight=weight)
    expected = np.append(peer.coef_, peer.intercept_)
    np.testing.assert_allclose(example.fit(loss, x, y, 0.1, weight), expected, rtol=0, atol=1e-5)


def test_huber_matches_robust_least_squares():
    x, y = load_diabetes(return_X_y=True)
    x = scale(x)
    y[::20] += 5000
    design = np.column_stack([x, np.ones(len(x))])
    tight = {"ftol": None, "xtol": 1e-14, "gtol": 1e-12}
    peer = least_squares(
        lambda w: design @ w - y, np.ones(11), lambda w: design, loss="huber", f_scale=50, **tight
    )
    w = example.fit(xploss.HuberLoss(delta=50), x, y, alpha=0)
    np.testing.assert_allclose(w, peer.x, rtol=0, atol=1e-4)


def test_the_script_reports_each_model(capsys):
    example.main()
    lines = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert max(float(lines[name].split()[0]) for name in ("Poisson", "Logistic")) < 1e-5
    assert float(lines["Huber"].split()[-1]) < float(lines["Squared error"].split()[-1]) / 10
