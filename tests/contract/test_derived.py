"""Derivatives that are derived on the graph."""

import numpy as np
import pytest

import xploss
from tests.cases import every_case, needs
from tests.support.compare import assert_close
from xploss._graph.operations import MATH_FUNCTIONS
from xploss.special import Softmax, row_sum, sum_of_others


def stripped(loss, *hooks):
    """The same loss with only these of its hooks."""
    body = {hook: getattr(type(loss), hook) for hook in hooks}
    cls = type("Derived", (type(loss),), body)
    return cls(**loss.__getstate__())


def assert_near(got, want, rtol=1e-9):
    np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * (1 + np.abs(want).max()))


@every_case
@needs("kernel", "adapter")
def test_each_closed_form_is_the_derivative_of_its_formula(case):
    loss, inputs = case.loss, case.sample("float64")
    derived = stripped(loss, "formula")
    if not case.can("derive"):
        with pytest.raises(NotImplementedError, match="cannot be derived"):
            derived.grad(*inputs)
        return
    vector = np.random.default_rng(0).normal(size=inputs[0].shape)
    with xploss.use_kernels(False):
        for name in case.real_inputs:
            assert_near(derived.grad(*inputs, wrt=name), loss.grad(*inputs, wrt=name))
        for twin in (derived, stripped(loss, "formula", "derivative")):
            if not hasattr(loss, "sigmoid"):  # no diagonal is derived through named reductions
                assert_near(twin.grad_and_hessian(*inputs), loss.grad_and_hessian(*inputs))
            assert_near(twin.hvp(*inputs, vector=vector), loss.hvp(*inputs, vector=vector))


@every_case
@needs("kernel", "adapter")
def test_each_closed_form_takes_its_formulas_side_of_a_kink(case):
    loss, inputs = case.loss, case.sample("float64")
    with xploss.use_kernels(False):
        for landmark in case.landmarks * case.can("derive"):
            pred = np.broadcast_to(landmark(loss, *case.dense(inputs)), inputs[0].shape)
            on_kink = pred.astype(float), *inputs[1:]
            derived, written = stripped(loss, "formula").grad(*on_kink), loss.grad(*on_kink)
            regions = getattr(loss, "surrogate_regions", lambda *_: {})(np, *on_kink)
            assert_near(np.where(regions.get("pred", False), written, derived), written)


@every_case
@needs("kernel")
def test_the_gradient_for_each_parameter(case):
    loss, inputs, shape = case.loss, case.sample("float64"), case.unit_shape()
    keywords = {"sample_weight": np.arange(shape[0]) if shape else None}
    given = dict(zip(loss._spec.parameters, loss._parameters, strict=True))
    with xploss.use_kernels(False):
        for name, x in zip(given, loss._effective, strict=True):
            if x is None or not case.can("derive"):
                continue
            step = 1e-7 * np.random.default_rng(0).uniform(0.5, 1, np.shape(x)) * (abs(x) + 1e-2)
            step = np.where(loss._spec.parameters[name].domain.outside(x + 2 * step), -step, step)
            moved = (loss._spec.bind((given | {name: x + k * step}).values()) for k in range(3))
            here, near, far = (each(*inputs, **keywords).sum() for each in moved)
            got = loss.grad(*inputs, wrt=name, **keywords)
            assert got.shape == np.shape(x)
            want = 2 * (near - here) - (far - here) / 2
            np.testing.assert_allclose(np.sum(got * step), want, 1e-5, 1e-14 * abs(here))


@pytest.mark.parametrize(
    ("loss", "target", "name"),
    [
        (xploss.HuberLoss(0.2), "dense", "delta"),
        (xploss.QuantileLoss([0.1, 0.2, 0.6, 0.9], reduction="none"), "dense", "quantile"),
        (xploss.CrossEntropyLoss([1, 2, 3, 4]), "labels", "class_weight"),
        (xploss.DiceLoss(), "masked", "smooth"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_parameters_gradient_on_every_backend(xp, loss, target, name):
    inputs = PRED.astype("float32"), LABELS if target == "labels" else TARGET.astype("float32")
    keywords = {"wrt": name, "where": PRED > 0.2} if target == "masked" else {"wrt": name}
    with xploss.use_kernels(False):
        want = loss.value_and_grad(*inputs, **keywords)
    assert_close(xp.run(loss, "value_and_grad", *inputs, **keywords), want)


def test_a_parameter_that_is_switched_off_has_no_gradient():
    with pytest.raises(ValueError, match="class_weight is switched off"):
        xploss.CrossEntropyLoss().grad(PRED, LABELS, wrt="class_weight")


def of_formula(base, formula):
    return type("Own", (base,), {"formula": lambda self, *args: formula(*args)})(reduction="sum")


def assert_matches_differences(loss, pred, target):
    """Holds every derivative against central differences of the one below it."""
    steps = 1e-6 * np.eye(pred.size).reshape(-1, *pred.shape)

    def slopes(function, x):
        return np.array([function(x + step) - function(x - step) for step in steps]) / 2e-6

    hessian = slopes(lambda x: loss.grad(x, target).ravel(), pred)
    grad, diagonal = loss.grad_and_hessian(pred, target)
    assert_near(grad.ravel(), slopes(lambda x: loss(x, target), pred), 1e-7)
    assert_near(diagonal.ravel(), np.diag(hessian), 1e-7)
    assert_near(loss.hvp(pred, target, vector=pred).ravel(), hessian @ pred.ravel(), 1e-7)
    if target.dtype.kind == "f":
        want = slopes(lambda x: loss(pred, x), target)
        assert_near(loss.grad(pred, target, wrt="target").ravel(), want, 1e-7)


PRED = np.array([[0.3, 0.7, 0.15, 0.55], [0.9, 0.05, 0.4, 0.62]])
TARGET = np.array([[0.22, 0.13, 0.41, 0.24], [0.35, 0.33, 0.12, 0.21]])
LABELS = np.array([2, 0])
BINARY = {"pow", "hypot", "atan2", "nextafter", "copysign", "logaddexp", "maximum", "minimum"}
BINARY |= {"remainder", "divide"}
UNARY = MATH_FUNCTIONS - BINARY - {"fmod"} | {"sqrt", "abs", "sign", "ceil", "trunc", "round"}


@pytest.mark.parametrize("name", sorted(UNARY | BINARY))
def test_the_rule_of_each_function(name):
    def formula(xp, pred, target):
        inputs = (pred, target) if name in BINARY else (pred + 1.5 * (name == "acosh"),)
        return getattr(xp, name)(*inputs) * (pred + target)

    with xploss.use_kernels(False):
        assert_matches_differences(of_formula(xploss.Pointwise, formula), PRED, TARGET)


def brier(xp, pred, target):
    return row_sum(xp, (Softmax(xp, pred).probability - target.dense) ** 2)


def nested(xp, pred, target):
    """Each kind of sum along the row, inside each other kind."""
    top = pred == xp.max(pred, axis=-1, keepdims=True)
    x = pred * xp.mean(pred + xp.min(pred, axis=-1, keepdims=True), axis=-1, keepdims=True)
    for _ in range(2):
        x = xp.sin(sum_of_others(xp, x * pred, top)) + target.expect(x * x)
    return target.expect(x) * row_sum(xp, sum_of_others(xp, x, top) * pred)


@pytest.mark.parametrize("target", [TARGET, LABELS], ids=["dense", "labels"])
@pytest.mark.parametrize("formula", [brier, nested])
def test_sums_along_a_row(formula, target):
    with xploss.use_kernels(False):
        assert_matches_differences(of_formula(xploss.Multiclass, formula), PRED, target)


def test_a_formula_alone_is_a_whole_loss(xp):
    loss, pred = of_formula(xploss.Multiclass, brier), PRED.astype("float32")
    for method, keywords in [("grad_and_hessian", {}), ("hvp", {"vector": pred})]:
        with xploss.use_kernels(False):
            want = getattr(loss, method)(PRED, LABELS, **keywords)
        np.testing.assert_allclose(xp.run(loss, method, pred, LABELS, **keywords), want, atol=1e-6)
    assert ("fused" in loss.explain(xp.asarray(pred), LABELS)) == xp.runs_kernels


@pytest.mark.parametrize(
    "softplus",
    [
        lambda xp, r: xp.logaddexp(xp.zeros_like(r), r),
        lambda xp, r: xp.maximum(r, 0.0) + xp.log1p(xp.exp(-xp.abs(r))),
        lambda xp, r: xp.maximum(0.0, r) + xp.log1p(xp.exp(-xp.abs(r))),
    ],
)
def test_kinks_that_cancel_leave_no_trace(softplus):
    loss = of_formula(xploss.Residual, softplus)
    assert loss.grad_and_hessian([0.0], [0.0]) == (0.5, 0.25)


def test_the_branch_left_out_never_reaches_a_derivative(xp):
    loss = of_formula(xploss.Residual, lambda xp, r: xp.where(r > 0, xp.sqrt(r), 0.0))
    pred = np.array([-1, 0, 4], "float32")
    got = xp.run(loss, "grad_and_hessian", pred, 0 * pred)
    assert_close(got, (np.array([0, 0, 0.25]), np.array([0, 0, -1 / 32])))
