"""`check_loss` passes what is right, and says where a planted mistake is."""

import re
from typing import ClassVar

import numpy as np
import pytest
import torch

import xploss
from tests.cases import FIRST_CASES, needs, over
from tests.support.user_losses import CauchyLoss, MedianGapLoss, ProductLoss
from xploss.special import Softmax, row_sum
from xploss.testing import check_loss

NUMBER = r"(-?[\d.]+(?:e[-+]\d+)?)"


class AFTByWidthLoss(xploss.AFTLoss):
    """The checker draws each input by itself, so it would put the bounds in the wrong order."""

    def _parts(self, xp, pred, lower, upper):
        return super()._parts(xp, pred, lower, lower + upper)


@over(FIRST_CASES, by_default=lambda case: case.typical)
@needs("any shape")
def test_every_builtin_loss_passes(case):
    check_loss(AFTByWidthLoss() if isinstance(case.loss, xploss.AFTLoss) else case.loss)


def test_optional_inputs_may_be_left_out():
    scores, time = np.linspace(-1, 1, 6), np.arange(1.0, 7)
    check_loss(xploss.CoxLoss(), scores, time, np.ones(6), None, time - 2.5)


class NaiveSoftplusLoss(xploss.Residual):
    """Right, though it loses every digit at one end and overflows at the other."""

    def formula(self, xp, r):
        return xp.log(1 + xp.exp(r))

    def derivative(self, xp, r):
        return 1 - 1 / (1 + xp.exp(r))


class StraightThroughLoss(xploss.Residual):
    """It is capped, but pulls on beyond the cap."""

    def formula(self, xp, r):
        return xp.clip(r * r, None, 1.0)

    def derivative(self, xp, r):
        return 2 * r

    def surrogate_regions(self, xp, pred, target):
        return dict.fromkeys(("pred", "target"), xp.abs(pred - target) >= 1)


class GroupedGaussianLoss(xploss.Rowwise):
    inputs: ClassVar = (
        xploss.Input("pred", components=("mean", "log_scale")),
        xploss.Input("target", per_row=True),
        xploss.Input("group", xploss.Domain(ge=1), per_row=True, integer=True),
    )

    def formula(self, xp, pred, target, group):
        return xp.where(group == 1, pred.log_scale, (pred.mean - target) ** 2)

    def derivative(self, xp, pred, target, group):
        first = xp.astype(group == 1, target.dtype)
        return 2 * (1 - first) * (pred.mean - target), first


@pytest.mark.parametrize(
    "loss",
    [
        CauchyLoss(scale=1e-3),
        CauchyLoss(scale=torch.tensor([1.0, 2.0, 3.0], requires_grad=True)),
        xploss.GaussianNLLLoss(),
        ProductLoss(),
        MedianGapLoss(),
        NaiveSoftplusLoss(),
        StraightThroughLoss(),
        GroupedGaussianLoss(),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_a_right_loss_passes(loss):
    check_loss(loss)


class Huber(xploss.Residual):
    delta: float = xploss.param(default=1.0, gt=0)
    mistake: str = xploss.option(default="")

    def formula(self, xp, r):
        size = xp.abs(r)
        return xp.where(size <= self.delta, r * r / 2, self.delta * (size - self.delta / 2))

    def derivative(self, xp, r):
        right = xp.clip(r, -self.delta, self.delta)
        return {
            "sign": -right,
            "factor": right / 2,
            "slight": right * 1.001,
            "no branch": r,
            "one side": xp.minimum(r, self.delta),
            "threshold": xp.where(xp.abs(r) <= 1.2 * self.delta, r, right),
            "nan": xp.where(r > 0, xp.nan, right),
        }.get(self.mistake, right)

    def second_derivative(self, xp, r):
        inside = xp.abs(r) <= self.delta
        return xp.astype(~inside if self.mistake == "curvature" else inside, r.dtype)


@pytest.mark.parametrize("delta", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize(
    "mistake", ["sign", "factor", "slight", "no branch", "one side", "threshold", "nan"]
)
def test_a_wrong_derivative_is_caught(mistake, delta):
    with pytest.raises(AssertionError, match=r"^Huber\.derivative gives"):
        check_loss(Huber(delta, mistake))


def test_the_error_names_the_hook_the_input_and_both_numbers():
    with pytest.raises(AssertionError) as caught:
        check_loss(Huber(mistake="factor"))
    pattern = (
        rf"Huber\.derivative gives {NUMBER} at pred={NUMBER}, target={NUMBER}, "
        rf"but finite differences of formula give {NUMBER}\."
    )
    got, pred, target, want = map(float, re.fullmatch(pattern, str(caught.value)).groups())
    assert want == pytest.approx(np.clip(pred - target, -1, 1))
    assert got == pytest.approx(want / 2)


def test_a_wrong_second_derivative_is_caught():
    with pytest.raises(AssertionError, match=r"second_derivative gives .* of derivative give"):
        check_loss(Huber(mistake="curvature"))


class WrongForTarget(ProductLoss):
    def derivative_target(self, xp, pred, target):
        return xp.where(pred > 0, pred * target, 0.0)


class WrongProduct(xploss.CrossEntropyLoss):
    def hessian_product(self, xp, pred, target, vector):
        softmax = Softmax(xp, pred)
        return softmax.probability * softmax.complement * vector


class WrongForLabels(xploss.Multiclass):
    def formula(self, xp, pred, target):
        return -target.expect(Softmax(xp, pred).log_probability)

    def derivative(self, xp, pred, target):
        p = Softmax(xp, pred).probability
        return p - target.dense if target.is_label is None else xp.where(target.is_label, -p, p)


class WrongPooling(xploss.Pooled):
    def formula(self, xp, pred, target, weight):
        return row_sum(xp, weight * (pred - target)) ** 2

    def derivative(self, xp, pred, target, weight):
        return 2 * weight * (pred - target)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (WrongForTarget(), r"derivative_target gives"),
        (WrongProduct(), r"hessian_product gives .* vector=\["),
        (WrongForLabels(axis=0), r"derivative gives .* for element \[\d\] at .*, target=\d, but"),
        (WrongPooling(axis=(1, -1)), r"derivative gives .* for element \[0, 0\]"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_every_hook_and_shape_of_loss_is_checked(loss, message):
    with pytest.raises(AssertionError, match=message):
        check_loss(loss)


class OddOneOut(xploss.Residual):
    """Twice as large where its arrays come from the module that `place` names."""

    place: str = xploss.option(default="")

    def formula(self, xp, r):
        if self.place != "xploss":
            r = xp.reshape(r, r.shape)  # which cannot be traced
        return r * (2 if type(r).__module__.startswith(self.place) else 1)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("xploss", "the CPU kernel"),
        ("torch", "torch"),
        ("jax", "JAX"),
        ("array_api_strict", "array-api-strict"),
    ],
)
def test_each_backend_is_compared_with_numpy(place, name):
    with pytest.raises(AssertionError, match=rf"formula gives \S+ in {name} at .* NumPy gives"):
        check_loss(OddOneOut(place))


class NumPyOnly(CauchyLoss):
    def derivative(self, xp, r):
        return 2 * r / (self.scale**2 + xp.power(r, 2))


def test_a_function_outside_the_standard_is_caught():
    with pytest.raises(AssertionError, match=r"derivative runs in plain NumPy, but .*power"):
        check_loss(NumPyOnly())


class LogLoss(xploss.Pointwise):
    def formula(self, xp, pred, target):
        return -target * xp.log(pred)

    def derivative(self, xp, pred, target):
        return -target / pred


class DeclaredLogLoss(LogLoss):
    inputs: ClassVar = (xploss.Input("pred", xploss.Domain(gt=0)), xploss.Input("target"))


def test_inputs_come_from_the_declared_domains():
    with pytest.raises(AssertionError, match=r"formula gives nan at pred=-.*declare the domain"):
        check_loss(LogLoss())
    check_loss(DeclaredLogLoss())


def test_given_inputs_are_checked_instead():
    check_loss(Huber(mistake="no branch"), [0.5, -0.25], [0, 0])
    with pytest.raises(AssertionError, match="gives 7 at pred=9, target=2, but"):
        check_loss(Huber(mistake="no branch"), [0.5, 9], [0, 2])


def test_any_subgradient_passes_at_a_kink():
    check_loss(xploss.QuantileLoss([0.1, 0.9]), [[1.0, 2.0]], [1.0])


def test_a_class_is_not_a_loss():
    with pytest.raises(TypeError, match="needs a loss, such as"):
        check_loss(CauchyLoss)


def test_a_padding_that_changes_its_row_is_caught():
    class PaddedMeanLoss(xploss.Rowwise):
        inputs = (xploss.Input("pred", padding=0), xploss.Input("target", padding=0))

        def formula(self, xp, pred, target):
            return xp.mean((pred - target) ** 2, axis=-1, keepdims=True)

    with pytest.raises(AssertionError, match=r"gives 2 for a row .* but 3 without"):
        check_loss(PaddedMeanLoss(), [[2.0, 2.0**0.5, 7.0]], [[0.0, 0.0, 0.0]])
