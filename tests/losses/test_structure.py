"""SSIM, beside scikit-image's."""

import jax
import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity

import xploss
import xploss.torch


def pictures(*shape):
    rng = np.random.default_rng(0)
    clean = np.sin(np.cumsum(rng.random(shape), axis=1) / 3) ** 2
    return np.clip(clean + rng.normal(0, 0.1, shape), 0, 1), clean


def by_scikit_image(pred, target, **settings):
    settings |= {"gaussian_weights": True, "use_sample_covariance": False}
    return [1 - structural_similarity(*x, **settings) for x in zip(pred, target, strict=True)]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 23, 31, 3), -1), ((2, 3, 23, 11), 1), ((2, 17, 19), None), ((2, 12, 13, 14, 2), -1)],
)
def test_images_and_volumes_have_the_value_of_scikit_image(shape, axis):
    pred, target = pictures(*shape)
    want = by_scikit_image(pred, target, data_range=1, channel_axis=0 if axis == 1 else axis)
    got = xploss.SSIMLoss(channel_axis=axis, reduction="none")(pred, target)
    np.testing.assert_allclose(got, want, rtol=1e-11)


def test_bytes_do_not_wrap_around():
    pred, target = ((255 * x).astype("uint8") for x in pictures(2, 20, 20, 3))
    want = by_scikit_image(pred, target, data_range=255, channel_axis=-1)
    np.testing.assert_allclose(xploss.SSIMLoss(255)(pred, target), np.mean(want), rtol=1e-11)


def test_float32_keeps_its_digits_far_from_zero_and_beside_a_hot_pixel():
    pred, target = ((300 + x).astype("float32") for x in pictures(1, 40, 40, 1))
    pred[0, 20, 20] = 1e9
    loss = xploss.SSIMLoss()
    assert loss(pred, target) == pytest.approx(loss(pred.astype(float), target), rel=1e-5)
    assert loss(target, target) == 0


def test_several_blocks_of_images_are_one_batch(monkeypatch):
    (pred, target), loss = pictures(5, 14, 14, 2), xploss.SSIMLoss()
    want = loss.value_and_grad(pred, target, sample_weight=np.arange(5.0))
    monkeypatch.setattr("xploss._loss.windows._ELEMENTS_AT_ONCE", 2 * pred[0].size)
    for x in pred, torch.tensor(pred), jax.numpy.asarray(pred):
        got = loss.value_and_grad(x, target, sample_weight=np.arange(5.0))
        np.testing.assert_allclose(got[0], want[0], rtol=1e-5)
        np.testing.assert_allclose(got[1], want[1], atol=1e-6)


def test_it_adds_to_the_absolute_error():
    pred, target = pictures(2, 3, 16, 16)
    ssim, l1 = xploss.SSIMLoss(channel_axis=1), xploss.L1Loss()
    x = torch.tensor(pred, requires_grad=True)
    xploss.torch.module(0.84 * ssim + 0.16 * l1)(x, torch.tensor(target)).backward()
    want = 0.84 * ssim.grad(pred, target) + 0.16 * l1.grad(pred, target)
    np.testing.assert_allclose(x.grad, want, atol=1e-15)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((16, 16, 3), r"For one image, use pred\[None\]"), ((2, 3, 16, 16), "Check channel_axis")],
)
def test_a_wrong_layout_is_named(shape, message):
    with pytest.raises(ValueError, match=message):
        xploss.SSIMLoss()(*pictures(*shape))


class Gaps(xploss.Moments):
    scale: float = xploss.param(default=1.0)

    def formula(self, xp, total, gap, total_square, gap_square, centre):
        return self.scale * gap_square * (total + centre) ** 2


class Fixed(xploss.Windowed):
    local = Gaps(3.0)

    def taps(self):
        return np.array([6, 3, 1])


class Nested(Fixed):
    local: xploss.Moments = xploss.nested(default=Gaps(3.0))


class Overriding(Fixed):
    local = Gaps()
    scale: float = xploss.param(default=3.0)


@pytest.mark.parametrize("cls", [Fixed, Nested, Overriding])
def test_a_window_of_ones_own_may_be_lopsided_and_have_parameters(cls):
    pred, target = (torch.tensor(x, requires_grad=True) for x in pictures(2, 9, 8))
    taps = torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64)

    def mean(x):
        return torch.nn.functional.conv2d(x[:, None], taps.outer(taps)[None, None])

    want = (3 * mean((pred - target) ** 2) * mean(pred + target) ** 2).mean()
    got = cls(channel_axis=None)(pred, target)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x, (pred, target)) for x in (got, want)))
