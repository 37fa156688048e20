"""Fits Poisson, logistic and Huber linear models by Newton's method, with SciPy.

The losses supply the gradient and the Hessian-vector product. It needs SciPy, and scikit-learn for
the data:

    python examples/scipy_linear_models.py
"""

import numpy as np
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.preprocessing import scale

import xploss

ALPHA = 0.01


def fit(
    loss: xploss.Loss,
    x: np.ndarray,
    y: np.ndarray,
    alpha: float = ALPHA,
    sample_weight: np.ndarray | None = None,
) -> np.ndarray:
    """The coefficients, then the intercept, that minimise the loss plus alpha · |coef|² / 2."""
    design = np.column_stack([x, np.ones(len(x))])
    ridge = np.append(np.full(x.shape[1], alpha), 0.0)

    def value_and_grad(w: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = loss.value_and_grad(design @ w, y, sample_weight=sample_weight)
        return value + w @ (ridge * w) / 2, design.T @ grad + ridge * w

    def hvp(w: np.ndarray, v: np.ndarray) -> np.ndarray:
        product = loss.hvp(design @ w, y, vector=design @ v, sample_weight=sample_weight)
        return design.T @ product + ridge * v

    # A trust region copes with the start, where Huber's Hessian is 0 and Poisson's step overflows.
    start = np.zeros(design.shape[1])
    result = minimize(
        value_and_grad, start, jac=True, hessp=hvp, method="trust-ncg", options={"gtol": 1e-9}
    )
    # Status 2 means that the value's rounding hides any further gain.
    if result.status not in (0, 2):
        raise RuntimeError(result.message)
    return result.x


def distance(w: np.ndarray, model: PoissonRegressor | LogisticRegression) -> float:
    """The largest difference from a scikit-learn model's coefficients and intercept."""
    return np.abs(w - np.append(model.coef_, model.intercept_)).max()


def main() -> None:
    x, y = load_diabetes(return_X_y=True)
    x = scale(x)
    peer = PoissonRegressor(alpha=ALPHA, solver="newton-cholesky", tol=1e-10).fit(x, y)
    print(f"Poisson: {distance(fit(xploss.PoissonNLLLoss(), x, y), peer):.1e} from scikit-learn")

    cells, benign = load_breast_cancer(return_X_y=True)
    cells = scale(cells)
    peer = LogisticRegression(C=1 / (ALPHA * len(cells)), solver="newton-cholesky", tol=1e-10)
    w = fit(xploss.BCEWithLogitsLoss(), cells, benign)
    print(f"Logistic: {distance(w, peer.fit(cells, benign)):.1e} from scikit-learn")

    spoiled = y.copy()
    spoiled[::20] += 5000
    for name, loss in [("Huber", xploss.HuberLoss(delta=50)), ("Squared error", xploss.MSELoss())]:
        shift = np.abs(fit(loss, x, spoiled) - fit(loss, x, y)).max()
        print(f"{name}: outliers move a coefficient by up to {shift:.1f}")


if __name__ == "__main__":
    main()
