"""A user's loss that reduces over one named axis and then over another."""

import jax
import numpy as np
import pytest
import torch

import xploss
import xploss.torch
from tests.support.compare import assert_close
from xploss import Input
from xploss.special import row_sum

RNG = np.random.default_rng(0)
LOGITS, VECTOR = RNG.normal(size=(2, 2, 3, 4, 5)).astype("float32")
LABELS = RNG.integers(3, size=(2, 4, 5))
DENSE = np.moveaxis(np.eye(3, dtype="float32")[LABELS], -1, 1)
MASK = np.broadcast_to(RNG.random((2, 1, 4, 5)) > 0.3, LOGITS.shape).copy()


class SoftmaxDiceLoss(xploss.Pooled):
    """A softmax over the classes, an overlap over the pixels, and a mean over the classes."""

    smooth: float = xploss.param(default=0.5, gt=0)
    class_axis: int = xploss.option(default=1)

    named_axes = ("axis", "class_axis")
    inputs = (Input("pred"), Input("target", xploss.Domain(ge=0, le=1), classes=True))

    def formula(self, xp, pred, target, weight):
        exp = xp.exp(pred - self.max_over(xp, pred, "class_axis"))
        p = exp / self.sum_over(xp, exp, "class_axis")
        both = self.sum_over(xp, weight * p * target, "axis")
        sizes = self.sum_over(xp, weight * (p + target), "axis")
        return 1 - xp.mean(2 * both / (sizes + self.smooth), axis=-1, keepdims=True)


def softmax_dice(logits, target, smooth=0.5, mask=True):
    p, weight = logits.softmax(1), torch.tensor(mask)
    both, sizes = ((weight * x).sum((2, 3)) for x in (p * target, p + target))
    return 1 - (2 * both / (sizes + smooth)).mean()


def wide(*arrays):
    return tuple(torch.tensor(x, dtype=torch.float64) for x in arrays)


def test_the_value_and_derivatives_come_from_the_formula(xp):
    loss, (logits, target, vector) = SoftmaxDiceLoss(), wide(LOGITS, DENSE, VECTOR)
    grads, value = torch.func.grad_and_value(softmax_dice, (0, 1))(logits, target)
    assert_close(
        xp.run(loss, "value_and_grad", LOGITS, DENSE, wrt=("pred", "target")), (value, grads)
    )
    _, product = torch.autograd.functional.hvp(lambda x: softmax_dice(x, target), logits, vector)
    assert_close(xp.run(loss, "hvp", LOGITS, DENSE, vector=VECTOR), product)


def test_labels_lie_across_the_class_axis_and_can_be_masked(xp):
    want = torch.func.grad_and_value(softmax_dice)(*wide(LOGITS, DENSE), mask=MASK)[::-1]
    inputs = np.where(MASK, LOGITS, np.nan), np.where(MASK[:, 0], LABELS, 255)
    assert_close(xp.run(SoftmaxDiceLoss(), "value_and_grad", *inputs, where=MASK), want)


def test_it_is_fused_and_lazy(da):
    loss = SoftmaxDiceLoss(class_axis=-1)
    inputs = np.moveaxis(LOGITS, 1, -1), LABELS
    assert "fused" in loss.explain(*inputs)
    lazy = loss.value_and_grad(da.from_array(inputs[0], 2), LABELS)
    assert_close(da.compute(*lazy, scheduler="sync"), loss.value_and_grad(*inputs))
    assert_close(loss(*inputs), softmax_dice(*wide(LOGITS, DENSE)))


def test_a_parameter_gets_no_nan_from_a_masked_sample():
    logits, mask = LOGITS * np.float32([1, np.nan])[:, None, None, None], [True, False]
    want = torch.func.grad(softmax_dice, 2)(*wide(LOGITS[:1], DENSE[:1], 0.5))
    assert_close(
        jax.grad(lambda s: SoftmaxDiceLoss(s)(jax.numpy.array(logits), DENSE, where=mask))(0.5),
        want,
    )
    smooth = torch.tensor(0.5, requires_grad=True)
    SoftmaxDiceLoss(smooth)(torch.tensor(logits), DENSE, where=mask).backward()
    assert_close(smooth.grad, want)


def test_a_diagonal_through_a_named_reduction_must_be_written():
    with pytest.raises(NotImplementedError, match="second_derivative"):
        SoftmaxDiceLoss().grad_and_hessian(LOGITS, DENSE)


def test_a_total_that_varies_along_no_axis_is_counted_for_each_element(xp):
    class Twice(SoftmaxDiceLoss):
        def formula(self, xp, pred, target, weight):
            per_class = self.sum_over(xp, self.sum_over(xp, pred, "axis"), "axis")
            return row_sum(xp, per_class * self.sum_over(xp, self.smooth, "class_axis"))

    value, grad = xp.run(Twice(reduction="sum"), "value_and_grad", DENSE, DENSE)
    assert (value, set(grad.flat)) == (40 * 600, {600})


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)])
def test_a_reduction_that_is_also_the_slope_of_another(shape):
    class Product(SoftmaxDiceLoss):
        def formula(self, xp, pred, target, weight):
            first = self.sum_over(xp, pred, "class_axis")
            return row_sum(xp, first + pred * self.sum_over(xp, xp.exp(pred), "class_axis"))

    def product(x):
        return (x.sum(1, keepdim=True) + x * x.exp().sum(1, keepdim=True)).sum()

    pred = RNG.random(shape)
    want = torch.func.grad_and_value(product)(*wide(pred))[::-1]
    assert_close(Product(reduction="sum").value_and_grad(pred, pred), want)


def test_a_name_must_be_declared():
    class Misnamed(SoftmaxDiceLoss):
        def formula(self, xp, pred, target, weight):
            return row_sum(xp, self.sum_over(xp, pred, "pixels"))

    with pytest.raises(TypeError, match=r"'pixels'.* named_axes"):
        Misnamed()(LOGITS, DENSE)


def test_check_loss_takes_it():
    xploss.testing.check_loss(SoftmaxDiceLoss())


class ClassTotals(xploss.Pooled):
    """Its sum is of a number for each class, which does not vary over the pixels."""

    cost: list = xploss.param(default=(1, 2, 4), per_class=True)
    class_axis: int = xploss.option(default=1)

    named_axes = ("axis", "class_axis")
    inputs = (Input("pred"),)

    def formula(self, xp, pred, weight):
        return row_sum(xp, pred * self.sum_over(xp, self.cost, "axis"))


def test_a_number_for_each_class_counts_once_for_each_pixel(xp):
    value, grad = xp.run(ClassTotals(reduction="sum"), "value_and_grad", DENSE, wrt="cost")
    assert_close((value, grad), (20 * DENSE.sum((0, 2, 3)) @ [1, 2, 4], 20 * DENSE.sum((0, 2, 3))))


@pytest.mark.parametrize("kind", [xploss.Segmentation, xploss.LovaszSoftmaxLoss])
def test_the_gradient_for_a_class_weight_is_that_class_s_loss(xp, kind):
    loss = kind(class_weight=[1, 2, 3], class_axis=1)
    want = [loss.replace(class_weight=x)(LOGITS, LABELS, where=MASK) for x in np.eye(3)]
    got = xp.run(loss, "grad", LOGITS, LABELS, wrt="class_weight", where=MASK)
    assert_close(got.astype("float32"), np.array(want))


def test_a_loss_with_a_check_of_its_own_takes_a_tuple_of_axes():
    first, second = (xploss.Segmentation(axis=[2, 3], class_axis=1) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("kind", [xploss.DiceCELoss, xploss.LovaszSoftmaxLoss])
def test_the_batch_is_pooled_whether_or_not_the_pixels_are_named(kind):
    pooled = kind(batch=True, class_axis=1)
    assert pooled.replace(axis=(2, 3))(LOGITS, LABELS) == pooled(LOGITS, LABELS)
    assert pooled.replace(batch=False)(LOGITS, LABELS) != pooled(LOGITS, LABELS)


def test_the_cross_entropy_of_a_confident_pixel_keeps_its_digits(xp):
    logits, labels = np.float32([[[21, 1, -2]]]), np.array([[0]])
    got = xp.run(xploss.DiceCELoss(lambda_dice=0), "value_and_grad", logits, labels)
    rest = np.exp([-20.0, -23.0])
    np.testing.assert_allclose(np.append(*got), [rest.sum(), -rest.sum(), *rest], rtol=1e-5)


@pytest.mark.matrix(unless=lambda xp, batch: not batch or xp.name == "numpy")
@pytest.mark.parametrize("batch", [False, True])
def test_a_segmentation_with_every_setting(xp, batch):
    settings = {"include_background": False, "class_weight": [0.5, 1, 2], "ignore_index": 255}
    loss = xploss.DiceCELoss(class_axis=1, batch=batch, **settings)
    logits, labels = np.where(MASK, LOGITS, np.nan), np.where(MASK[:, 0], LABELS, 255)
    with xploss.use_kernels(False):
        want = loss.value_and_grad(logits.astype(float), labels)
    assert np.isfinite(want[1]).all()
    assert_close(xp.run(loss, "value_and_grad", logits, labels), want)
