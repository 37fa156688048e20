"""Reductions, weights and masks, for each shape of loss on every backend."""

import numpy as np
import pytest

import xploss
from tests.cases import typical_cases
from tests.support.compare import assert_close
from tests.support.sweep import vector_for


def floats(values):
    return np.array(values, "float32")


@typical_cases
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
def test_weighted_reductions_follow_from_the_units(xp, case, reduction):
    inputs, weight = case.sample(), floats([0.5, 3, 1.25])
    vector, per_unit = vector_for(inputs[0]), case.loss.replace(reduction="none")
    with xploss.use_kernels(False):
        values, grad = per_unit.value_and_grad(*inputs)
        hvp = per_unit.hvp(*inputs, vector=vector)
    values, grad, hvp = ((weight * x.T).T for x in (values, grad, hvp))
    divisor = {"mean": weight.sum() * values[0].size, "batchmean": weight.sum()}.get(reduction, 1)

    loss = case.loss.replace(reduction=reduction)
    got = xp.run(loss, "value_and_grad", *inputs, sample_weight=weight)
    assert_close(got, (values if reduction == "none" else values.sum() / divisor, grad / divisor))
    assert_close(xp.run(loss, "hvp", *inputs, vector=vector, sample_weight=weight), hvp / divisor)


@pytest.mark.parametrize("padding", [0, 4])
def test_padding_does_not_change_a_batchmean(xp, padding):
    pred = np.log(np.full((2, 4 + padding, 2), 0.5, "float32"))
    target = np.ones_like(pred) * floats([1, 0])
    mask = np.arange(4 + padding) < np.array([[4], [1]])
    assert_close(xp.run(xploss.KLDivLoss(), "__call__", pred, target, where=mask), 2.5 * np.log(2))


KEPT = np.array([[True, True], [False, False], [False, True]])


@pytest.mark.parametrize(
    ("keywords", "total", "weight"),
    [
        ({}, 6, 3),
        ({"where": KEPT}, 3, 2),
        ({"where": np.array(True)}, 6, 3),
        ({"where": KEPT[2:]}, 3, 3),
        ({"sample_weight": floats(5 * KEPT)}, 15, 2),
        ({"sample_weight": floats([[2, 3]])}, 15, 3),
        ({"sample_weight": floats(2)}, 12, 6),
        ({"sample_weight": floats([2, 3, 4]), "where": KEPT}, 8, 6),
        ({"sample_weight": floats([[2], [3], [4]]), "where": KEPT}, 8, 6),
    ],
)
def test_a_batchmean_is_over_the_weight_of_the_samples_left(xp, keywords, total, weight):
    loss, ones = xploss.MSELoss(reduction="batchmean"), np.ones((3, 2), "float32")
    assert xp.run(loss, "sum_and_weight", ones, 0 * ones, **keywords) == (total, weight)
    assert_close(xp.run(loss, "__call__", ones, 0 * ones, **keywords), total / weight)


@pytest.mark.parametrize("class_weight", [None, [3, 3]])
def test_a_sample_of_ignored_labels_does_not_count_in_a_batchmean(xp, class_weight):
    loss = xploss.CrossEntropyLoss(class_weight, ignore_index=-100, reduction="batchmean")
    logits, labels = np.zeros((3, 2, 2), "float32"), np.where(KEPT, 1, -100)
    assert_close(
        xp.run(loss, "__call__", logits, labels), np.log(2) * (4.5 if class_weight else 1.5)
    )


@pytest.mark.parametrize("reduction", ["mean", "batchmean"])
def test_a_huge_total_weight_never_gives_zero(xp, reduction):
    loss, pred = xploss.MSELoss(reduction=reduction), np.full((4, 1), 0.5, "float32")
    for size, want in [(2e37, 0.25), (5e37, np.nan), (1e38, np.nan)]:
        weight = np.full(4, size, "float32")
        got = xp.run(loss, "value_and_grad", pred, 0 * pred, sample_weight=weight)
        np.testing.assert_allclose(np.append(*got), want, rtol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "batchmean"])
def test_a_tiny_total_weight_never_gives_zero(xp, reduction):
    loss, pred = xploss.MSELoss(reduction=reduction), np.full((4, 1), 0.5, "float32")
    for weight, want in [(np.full(4, 1e-30, "float32"), 0.25), (np.full(4, 1e-60), np.nan)]:
        if xp.to_numpy(xp.asarray(weight)).any():  # JAX without x64 has no such numbers
            got = xp.run(loss, "__call__", pred, 0 * pred, sample_weight=weight)
            np.testing.assert_allclose(got, want, rtol=1e-6)
    one_counts = np.array([1, 1e-60, 1e-60, 0])
    assert xp.run(loss, "__call__", pred, 0 * pred, sample_weight=one_counts) == 0.25


def test_the_scales_of_the_summed_errors_and_the_capsule_loss(xp):
    pred, target = np.arange(12, dtype="float32").reshape(3, 4) / 12, np.eye(3, 4, dtype="float32")
    mse, summed, half, margin, paper = (
        xp.run(loss, "value_and_grad", pred, target)
        for loss in (
            xploss.MSELoss(),
            xploss.SumSquaredErrorLoss(),
            xploss.HalfSumSquaredErrorLoss(),
            xploss.MarginLoss(),
            xploss.MarginLoss(reduction="batchmean"),
        )
    )
    assert_close(summed, [4 * x for x in mse])
    assert_close(half, [2 * x for x in mse])
    assert_close(paper, [4 * x for x in margin])
    column = xp.run(xploss.SumSquaredErrorLoss(reduction="none"), "__call__", pred[0], target[0])
    assert_close(column, (pred[0] - target[0]) ** 2)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
def test_capsule_vectors_equal_their_lengths(xp, reduction):
    vectors = np.random.default_rng(0).normal(size=(4, 3, 5)).astype("float32") / 4
    vectors[0, 1] = 0
    labels, lengths = np.array([1, 0, 2, 1]), np.linalg.norm(vectors, axis=-1)
    loss = xploss.CapsuleMarginLoss(reduction=reduction)
    value, grad = xp.run(loss, "value_and_grad", vectors, labels)
    assert_close(value, xploss.MarginLoss(reduction=reduction)(lengths, labels))
    assert not grad[0, 1].any()


def test_a_mask_of_elements_removes_them_from_a_sample(xp):
    pred = floats([[1, np.nan, 2], [np.inf, 3, np.nan], [np.nan] * 3])
    inputs, where = (pred, np.zeros_like(pred)), np.isfinite(pred)
    value, grad = xp.run(xploss.SumSquaredErrorLoss(), "value_and_grad", *inputs, where=where)
    assert value == (5 + 9) / 2  # a sample with nothing left does not count
    assert grad.tolist() == [[1, 0, 2], [0, 3, 0], [0, 0, 0]]
    per_sample = xploss.SumSquaredErrorLoss(reduction="none")
    assert xp.run(per_sample, "__call__", *inputs, where=where).tolist() == [5, 9, 0]


def test_weights_align_with_leading_axes_even_when_square(xp):
    loss, ones = xploss.MSELoss(reduction="none"), np.ones((2, 2), "float32")
    for weight, want in [([2, 3], [[2, 2], [3, 3]]), ([[2, 3]], [[2, 3], [2, 3]]), (2, 2 * ones)]:
        assert (
            xp.run(loss, "__call__", ones, 0 * ones, sample_weight=floats(weight)) == want
        ).all()


def test_a_row_counts_with_the_class_weight_of_its_unsmoothed_target(xp):
    loss = xploss.CrossEntropyLoss(class_weight=[1, 3], label_smoothing=0.5)
    logits, labels, weight = floats([[0, 1], [2, 0]]), np.array([0, 1]), floats([2, 5])
    total = loss.replace(reduction="sum")(logits, labels, sample_weight=weight)
    for target in (labels, np.eye(2, dtype="float32")):
        assert_close(xp.run(loss, "__call__", logits, target, sample_weight=weight), total / 17)


@pytest.mark.parametrize("shape", [(2**21,), (2**20, 2), (2, 2**20)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_long_sums_stay_accurate(xp, dtype, shape, order):
    if xp.name == "cuda-emulated":
        pytest.skip("too large to emulate")
    pred = np.full(shape, 0.1, dtype, order)
    value = xp.run(xploss.MSELoss(), "__call__", pred, 0 * pred)
    assert_close(value, pred.flat[0] ** 2, ulps=8)
    rows = xp.run(xploss.SumSquaredErrorLoss(reduction="none"), "__call__", pred, 0 * pred)
    assert_close(rows, np.full(len(pred), pred.flat[0] ** 2 * pred[0].size), ulps=8)


def test_an_rmse_is_not_accumulated_over_batches_unasked():
    with pytest.raises(ValueError, match="accumulate MSELoss and take the root"):
        xploss.RMSELoss().sum_and_weight([3.0], [0.0])
    assert xploss.RMSELoss(axis=0).sum_and_weight([3.0], [0.0]) == (3, 1)


@pytest.mark.parametrize("column", [0, 1000, -1])
@pytest.mark.parametrize("cls", [xploss.MulticlassHingeLoss, xploss.CrossEntropyLoss])
def test_a_nan_anywhere_in_a_long_row_is_found(xp, cls, column):
    """XLA's maximum skips NaN in an array this large."""
    pred = np.zeros((32, 2051), "float32")
    pred[7, column] = np.nan
    values = xp.run(cls(reduction="none"), "__call__", pred, np.full(32, 5))
    assert np.isnan(values).nonzero()[0].tolist() == [7]


@pytest.mark.every_route
def test_a_nan_reaches_only_what_depends_on_it(xp):
    pred, labels = floats([[np.nan, -1], [-2, np.nan]]), np.array([0, 0])
    value, grad = xp.run(xploss.NLLLoss(reduction="none"), "value_and_grad", pred, labels)
    np.testing.assert_array_equal(value, [np.nan, 2])
    np.testing.assert_array_equal(grad, [[-1, 0], [-1, 0]])

    grad, hessian = xp.run(xploss.MSELoss(reduction="sum"), "grad_and_hessian", pred, 0 * grad)
    np.testing.assert_array_equal(grad, 2 * pred)
    np.testing.assert_array_equal(hessian, np.full((2, 2), 2))

    loss = xploss.MultiLabelSoftMarginLoss(reduction="none")
    value, grad = xp.run(loss, "value_and_grad", pred, 0 * hessian)
    assert np.isnan(value).all()
    np.testing.assert_array_equal(np.isnan(grad), np.isnan(pred))


def test_a_weight_that_is_constant_inside_a_root_weighs_the_unit(xp):
    pred, loss = floats([[1, 3], [1, 3]]), xploss.RMSELoss(axis=0)
    assert xp.run(loss, "__call__", pred, 0 * pred, sample_weight=floats([[1, 3]])) == 2.5


def test_a_class_weight_times_a_sample_weight_that_underflows_gives_nan(xp):
    logits, labels = np.array([[10, 20, 30], [30, 0, 10]], "float32"), np.array([0, 1])
    loss, weight = xploss.CrossEntropyLoss([1e-25] * 3), np.full(2, 1e-25, "float32")
    assert np.isnan(xp.run(loss, "__call__", logits, labels, sample_weight=weight))
