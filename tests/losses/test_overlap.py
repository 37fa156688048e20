import numpy as np
import pytest

import xploss
from tests.support.compare import assert_close

RNG = np.random.default_rng(0)
PRED = RNG.random((2, 5, 3), "float32")
TARGET = np.eye(3, dtype="float32")[[[0, 0, 0, 1, 1], [2, 1, 0, 0, 0]]]


@pytest.mark.parametrize("cls", [xploss.DiceLoss, xploss.GeneralizedDiceLoss])
def test_two_empty_regions_agree_without_smoothing(xp, cls):
    value, grad = xp.run(cls(smooth=0), "value_and_grad", 0 * PRED, 0 * TARGET)
    assert (value, grad.any()) == (0, False)


@pytest.mark.parametrize("loss", [xploss.DiceLoss(axis=1), xploss.GeneralizedDiceLoss()])
def test_a_mask_of_elements_equals_cropping(xp, loss):
    where = np.broadcast_to(np.arange(5)[:, None] > 0, PRED.shape)
    pred = np.where(where, PRED, np.nan)
    value, grads = xp.run(loss, "value_and_grad", pred, TARGET, where=where, wrt=("pred", "target"))
    want = loss.value_and_grad(PRED[:, 1:], TARGET[:, 1:], wrt=("pred", "target"))
    assert_close((value, [grad[:, 1:] for grad in grads]), want)
    assert not any(grad[:, 0].any() for grad in grads)


def test_generalized_dice_is_the_papers_on_any_class_axis(xp):
    weights = np.array([[1 / 9, 1 / 4, 1 / 4], [1 / 9, 1, 1]])  # the absent class as the rarest
    both, sizes = ((weights * x.sum(1)).sum(1) for x in (PRED * TARGET, PRED + TARGET))
    loss = xploss.GeneralizedDiceLoss(smooth=0, reduction="none")
    assert_close(xp.run(loss, "__call__", PRED, TARGET), 1 - 2 * both / sizes)
    first = xp.run(loss.replace(class_axis=1), "__call__", PRED.mT, TARGET.mT)
    assert_close(first, 1 - 2 * both / sizes)


def test_a_prediction_that_is_no_probability_gives_nan(xp):
    assert np.isnan(xp.run(xploss.DiceLoss(), "__call__", PRED - 0.5, TARGET))


def test_an_axis_named_twice_raises():
    with pytest.raises(ValueError, match="twice"):
        xploss.DiceLoss(axis=(2, -1))(PRED, TARGET)
    with pytest.raises(ValueError, match="twice"):
        xploss.GeneralizedDiceLoss(axis=(1, 2))(PRED, TARGET)
