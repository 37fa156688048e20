"""A user's loss gets all that a built-in one does."""

import jax
import numpy as np
import pytest
import torch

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
    assert ("fused" in loss.explain(xp.asarray(PRED), TARGET)) == xp.runs_kernels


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
    if xp.runs_kernels:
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


ONE, ZERO = np.ones(1, "float32"), np.zeros(1, "float32")


class Steeper(xploss.MSELoss):
    def formula(self, xp, r):
        return 10 * r * r


def test_a_new_formula_inherits_no_derivative(xp):
    assert xp.run(Steeper(), "grad_and_hessian", ONE, ZERO) == (20, 20)
    assert xp.run(Steeper(), "grad", ONE, ZERO, wrt="target") == -20

    class Doubled(xploss.CrossEntropyLoss):
        def formula(self, xp, pred, target):
            return 2 * super().formula(xp, pred, target)

    want = xploss.CrossEntropyLoss().hvp(PRED, [0, 2], vector=TARGET)
    got = xp.run(Doubled(), "hvp", PRED, np.array([0, 2]), vector=TARGET)
    np.testing.assert_allclose(got, 2 * want, rtol=1e-5)


def test_autodiff_follows_a_new_formula():
    pred = torch.ones(1, requires_grad=True)
    Steeper()(pred, ZERO).backward()
    assert pred.grad == jax.grad(lambda x: Steeper()(x, ZERO))(jax.numpy.ones(1))[0].item() == 20


def test_a_new_derivative_inherits_no_second_derivative():
    class Pulled(CauchyLoss):
        def second_derivative(self, xp, r):
            return 0.0

    class Harder(Pulled):
        def derivative(self, xp, r):
            return 3 * r

    assert Harder().grad_and_hessian(ONE, ZERO) == (3, 3)


def reading(settings, written):
    """A loss whose hooks read a dict."""
    body = {"formula": lambda self, xp, r: settings["scale"] * r * r}
    if written:
        body["derivative"] = lambda self, xp, r: settings["scale"] * 2 * r
    return type("Scaled", (xploss.Residual,), body)


@pytest.mark.parametrize("written", [False, True])
def test_all_methods_read_the_same_constant(xp, written):
    settings = {"scale": 1.0}
    cls = reading(settings, written)
    xp.run(cls(), "__call__", ONE, ZERO)
    settings["scale"] = 10.0
    value = xp.run(cls(), "__call__", ONE, ZERO)
    assert xp.run(cls(), "grad_and_hessian", ONE, ZERO) == (2 * value, 2 * value)
    assert xp.run(cls(), "sum_and_weight", ONE, ZERO, sample_weight=ONE) == (value, 1)


def test_a_constant_that_has_changed_is_not_read_again():
    settings = {"scale": 1.0}
    loss = reading(settings, written=False)()
    loss(ONE, ZERO)
    settings["scale"] = 10.0
    with pytest.raises(TypeError, match=r"Scaled\.formula reads something that has changed.*param"):
        loss([1.0], [0.0])


@pytest.mark.parametrize(
    "formula",
    [
        lambda xp, r, scale: scale * r * r,
        lambda xp, r, scale: r * r * scale.exp(),
        lambda xp, r, scale: xp.sort(r) * scale,
    ],
)
@pytest.mark.parametrize("tracked", [False, True])
def test_a_trained_tensor_that_a_formula_reads_is_refused(formula, tracked):
    scale = torch.tensor(2.0, requires_grad=True)
    loss = type("Own", (xploss.Residual,), {"formula": lambda _, *args: formula(*args, scale)})()
    with pytest.raises(TypeError, match=r"xploss\.param"):
        loss(torch.ones(3, requires_grad=tracked), torch.zeros(3))


def test_so_is_a_value_that_jax_differentiates():
    def value(scale):
        loss = type("Own", (xploss.Residual,), {"formula": lambda _, xp, r: scale * r})()
        return loss(jax.numpy.ones(1), ZERO)

    with pytest.raises(TypeError, match=r"xploss\.param"):
        jax.grad(value)(2.0)


def test_a_tensor_that_is_not_trained_is_a_constant():
    class Weighted(xploss.Residual):
        def formula(self, xp, r):
            return torch.tensor([1.0, 2.0]) * r * r

    pred = torch.ones(2, requires_grad=True)
    Weighted(reduction="sum")(pred, torch.zeros(2)).backward()
    assert pred.grad.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("formula", "problem"),
    [
        (lambda _, xp, x, t: xp.sum(x * t, axis=-1), "drops the row's axis.*keepdims=True"),
        (lambda _, xp, x, t: xp.sum(xp.sort(x), axis=-1), "drops the row's axis.*keepdims=True"),
        (lambda _, xp, x, t: x * t, "gives a value for each element"),
    ],
)
def test_a_formula_of_the_wrong_shape_is_named(xp, formula, problem):
    loss, square = type("Own", (xploss.Rowwise,), {"formula": formula})(), PRED[:, :2]
    with pytest.raises(TypeError, match=rf"Own\.formula {problem}"):
        xp.run(loss, "__call__", square, square)


def test_a_derivative_that_forgets_keepdims_is_named():
    class Centered(xploss.Rowwise):
        def formula(self, xp, pred, target):
            return xp.sum(pred, axis=-1, keepdims=True) ** 2 / 2

        def derivative(self, xp, pred, target):
            return xp.sum(pred, axis=-1) * xp.ones_like(pred)

    with pytest.raises(TypeError, match=r"Centered\.derivative drops"):
        Centered().grad(PRED[:, :2], PRED[:, :2])


@pytest.mark.parametrize("assign", [setattr, object.__setattr__])
@pytest.mark.parametrize("name", ["width", "factor", "scale"])
def test_an_attribute_set_after_construction_is_refused(assign, name):
    class Wide(CauchyLoss):
        factor = 1.0

        def __post_init__(self):
            super().__post_init__()
            assign(self, name, 2 * self.scale)

    with pytest.raises(TypeError, match=f"Wide.__post_init__ sets '{name}'.*property"):
        Wide()


def test_kernels_off_runs_a_formula_on_the_numpy_arrays_themselves():
    seen = []

    class Watched(xploss.Residual):
        def formula(self, xp, r):
            seen.append(r)
            return r * r

    with xploss.use_kernels(False):
        Watched()(PRED, TARGET)
    np.testing.assert_array_equal(seen, [PRED - TARGET])
