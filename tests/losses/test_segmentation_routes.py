"""Segmentation from labels, which the cases' definitions do not take, on every route."""

import numpy as np
import pytest

import xploss
from tests.support.backends import BACKENDS, COMPILED_TORCH, over_backends
from tests.support.compare import assert_close


@pytest.mark.every_route
@pytest.mark.matrix(unless=lambda xp, batch: not batch or xp.name == "numpy")
@pytest.mark.parametrize("batch", [False, True])
@over_backends([*BACKENDS, COMPILED_TORCH])
def test_labels_with_every_setting(xp, batch):
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 2, 255], (2, 1, 9, 5))
    logits = np.where(labels == 255, np.nan, rng.normal(size=(2, 3, 9, 5))).astype("float32")
    loss = xploss.DiceCELoss(
        include_background=False,
        batch=batch,
        class_weight=[0.5, 2.0, 1.25],
        ignore_index=255,
        class_axis=1,
    )
    with xploss.use_kernels(False):
        want = loss.value_and_grad(logits.astype(float), labels)
    assert np.isfinite(want[1]).all()
    assert_close(xp.run(loss, "value_and_grad", logits, labels), want)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_sample_without_a_pixel_axis_is_one_pixel(kernels):
    logits, labels = np.random.default_rng(0).normal(size=(5, 3)), np.array([0, 1, 2, 1, 0])
    loss = xploss.DiceCELoss(class_axis=1, ignore_index=1)
    with xploss.use_kernels(kernels):
        value, grad = loss.value_and_grad(logits[..., None], labels[:, None])
        assert_close(loss.value_and_grad(logits, labels), (value, grad[..., 0]))
