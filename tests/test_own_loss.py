"""A user's loss gets all that a built-in one does."""

import numpy as np
import pytest

import xploss
from tests.support.compare import assert_close
from tests.support.user_losses import CauchyLoss, MedianGapLoss, ProductLoss

PRED = np.array([[1.0, -2.0, 0.5], [3.0, 0.25, -1.0]], "float32")
TARGET = np.array([[0.0, 1.0, 0.5], [1.0, 2.0, 4.0]], "float32")


def test_a_residual_loss(xp):
    r, loss = PRED - TARGET, CauchyLoss(2.0, reduction="none")
    slope = 2 * r / (4 + r**2)
    got = xp.run(loss, "value_and_grad", PRED, TARGET, wrt=("pred", "target"))
    assert_close(got, (np.log1p(r**2 / 4), (slope, -slope)))
    assert ("fused" in loss.explain(xp.asarray(PRED), TARGET)) == xp.kernels


def test_the_core_restores_a_nan_that_a_formula_swallows(xp):
    results = xp.run(ProductLoss(), "value_and_grad", PRED * np.nan, TARGET)
    assert all(np.isnan(x).all() for x in results)


def test_a_cast_condition_does_not_swallow_nan_either(xp):
    class Step(xploss.Residual):
        def formula(self, xp, r):
            return xp.astype(r > 0, r.dtype)

        derivative = formula

    for reduction in ("none", "sum"):
        results = xp.run(Step(reduction=reduction), "value_and_grad", PRED * np.nan, TARGET)
        assert all(np.isnan(x).all() for x in results)


def test_a_hook_that_cannot_be_derived_is_named(xp):
    with pytest.raises(NotImplementedError, match=r"define `derivative_target`.*xp\.sort"):
        xp.run(MedianGapLoss(), "grad", PRED, TARGET, wrt="target")
    with pytest.raises(NotImplementedError, match="GapLoss does not define `hessian_product`"):
        xp.run(MedianGapLoss(), "hvp", PRED, TARGET, vector=PRED)


def test_a_formula_that_cannot_be_traced_runs_as_plain_code(xp):
    assert xp.run(MedianGapLoss(), "__call__", PRED, TARGET) == (1 + 2) / 2
    if xp.kernels:
        assert "xp.sort" in MedianGapLoss().explain(xp.asarray(PRED), TARGET)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda self, xp, r: r * r if self.scale > 1 else r, "branches on the value"),
        (lambda self, xp, r: np.multiply(r, r), "tracing the formula raised"),
        (lambda self, xp, r: r * r * np.ones(3, "float32"), "not an input or a parameter"),
        (lambda self, xp, r: r * r + 0 * xp.sum(r), "reduces other than"),
    ],
)
def test_explain_says_why_there_is_no_kernel(formula, reason):
    loss = type("Odd", (CauchyLoss,), {"formula": formula})(2.0)
    assert reason in loss.explain(PRED, TARGET)
    assert_close(loss(PRED, TARGET), xploss.MSELoss()(PRED, TARGET))


def test_options_constants_and_a_third_input(xp):
    class Scaled(xploss.Pointwise):
        negate: bool = xploss.option(default=False)
        inputs = (
            xploss.Input("pred", xploss.Domain(gt=-2)),
            xploss.Input("target"),
            xploss.Input("scale", xploss.Domain(gt=0), broadcasts=True),
        )

        def formula(self, xp, pred, target, scale):
            return -pred * scale if self.negate else pred * scale

        def derivative_target(self, xp, pred, target, scale):
            return 0.0

        def derivative_scale(self, xp, pred, target, scale):
            return -pred if self.negate else pred

    loss, pred, scale = Scaled(True, reduction="sum"), abs(PRED), np.array([2, 3], "float32")
    value, grads = xp.run(
        loss, "value_and_grad", pred, TARGET, scale=scale, wrt=("target", "scale")
    )
    assert_close((value, grads), (-scale @ pred.sum(1), (0 * TARGET, -pred.sum(1))))
    assert np.isnan(xp.run(loss, "__call__", PRED, TARGET, scale))  # a prediction never raises


@pytest.mark.parametrize("annotations", [{}, {"scale": float, "reduction": str}])
def test_a_subclass_can_change_a_default_and_keeps_the_checks(annotations):
    body = {"scale": 2.0, "reduction": "sum", "__annotations__": annotations}
    wider = type("Wider", (CauchyLoss,), body)
    assert wider()(PRED, TARGET) == CauchyLoss(2.0, reduction="sum")(PRED, TARGET)
    for settings in ({"scale": -1}, {"reduction": "average"}):
        with pytest.raises(ValueError, match="Wider"):
            wider(**settings)


def test_an_array_is_no_option(xp):
    class Plain(CauchyLoss):
        factor: float = 1.0

    with pytest.raises(TypeError, match="must be declared with xploss"):
        Plain(factor=xp.asarray(PRED))


def test_a_choice_between_two_floats_keeps_their_digits(xp, dtype):
    if xp.name == "strict":
        pytest.skip("the standard needs an array among the two")

    class Tilted(xploss.Residual):
        def formula(self, xp, r):
            return xp.where(r > 0, 0.1, 0.3) * r

    assert xp.run(Tilted(), "__call__", np.ones(1, dtype), np.zeros(1, dtype)) == np.array(
        0.1, dtype
    )
