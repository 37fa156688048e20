"""Every loop shape and operation, against plain NumPy code in float64."""

import ml_dtypes
import numpy as np
import pytest

import xploss
from tests.cases import CASES, needs, over
from tests.cuda.layouts import (
    BLOCK,
    CE,
    LAYOUTS,
    MSE,
    THREAD,
    classes,
    pair,
    with_long_rows,
)
from tests.support.compare import assert_close
from tests.support.user_losses import EveryOperation
from xploss._graph.operations import MATH_FUNCTIONS


def plain(loss, method, *inputs, **keywords):
    inputs = [x if x.dtype.kind in "biu" else x.astype(float) for x in inputs]
    with xploss.use_kernels(False):
        return getattr(loss, method)(*inputs, **keywords)


def assert_like_plain(xp, loss, inputs, keywords):
    got = xp.run(loss, "value_and_grad", *inputs, **keywords)
    for result, want in zip(got, plain(loss, "value_and_grad", *inputs, **keywords), strict=True):
        assert_close(result, want, ulps=8 if result.itemsize > 2 else 0.51)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_layout(xp, layout):
    inputs, keywords = layout.make()
    arrays = {name: xp.asarray(x) for name, x in keywords.items()}
    assert layout.loops in layout.loss.explain(*map(xp.asarray, inputs), **arrays)
    assert_like_plain(xp, layout.loss, inputs, keywords)


@pytest.mark.parametrize("case", CASES, ids=str)
@needs("kernel")
def test_every_loss_runs_on_a_kernel(xp, case):
    assert "fused CUDA kernel" in case.loss.explain(*map(xp.asarray, case.sample()))


@over(
    [c for c in CASES if c.can("bound", "derive") and c.loss._has_rows and not c.has_components],
    by_default=lambda case: case.typical,
)
def test_every_row_loss_when_threads_share_a_row(xp, case):
    """The rows of the other tests are so short that each has one thread."""
    loss, inputs = with_long_rows(case, 75)
    assert THREAD not in loss.explain(*map(xp.asarray, inputs))
    got = xp.run(loss, "value_and_grad", *inputs, wrt=case.real_inputs)
    assert_close(got, plain(loss, "value_and_grad", *inputs, wrt=case.real_inputs))


@pytest.mark.parametrize("count", [1, 2, 3, 32, 33, 127, 128, 129, 2048, 2049, 50257, 256_000])
def test_any_number_of_classes(xp, count):
    assert_like_plain(xp, CE, *classes(3, count))


@pytest.mark.parametrize("length", [70, 2100])
def test_second_derivatives_when_threads_share_a_row(xp, length):
    inputs, _ = classes(2, length)
    vector = inputs[0][::-1].copy()
    assert_close(xp.run(CE, "grad_and_hessian", *inputs), plain(CE, "grad_and_hessian", *inputs))
    assert_close(
        xp.run(CE, "hvp", *inputs, vector=vector), plain(CE, "hvp", *inputs, vector=vector)
    )


def test_many_rows_across_memory_get_a_thread_each(xp):
    loss, (inputs, _) = CE.replace(axis=1), classes(2, 40, 4100, axis=1)
    assert THREAD in loss.explain(*map(xp.asarray, inputs))
    assert_like_plain(xp, loss, inputs, {})


@pytest.mark.parametrize("length", [3, 70, 2100])
def test_more_work_than_the_grid_has_blocks(xp, length, monkeypatch):
    monkeypatch.setattr("xploss._kernels.cuda.signature._MOST_BLOCKS", 2)
    rows = 2103 // length + 4  # a shape that no other test has planned with the real limit
    assert_like_plain(xp, CE, *classes(rows, length))
    assert_like_plain(xp, MSE, *pair(rows, length + 7))


def test_every_length_and_alignment_of_a_view(xp):
    (pred, target), _ = pair(24)
    for start in range(5):
        for stop in range(start + 1, start + 14):
            views = [xp.asarray(x)[start:stop] for x in (pred, target)]
            want = plain(MSE, "value_and_grad", pred[start:stop], target[start:stop])
            assert_close(xp.to_numpy(MSE(*views)), want[0], ulps=4)
            assert_close(xp.to_numpy(MSE.grad(*views)), want[1], ulps=4)


@pytest.mark.parametrize("length", [3, 70, 2100])
def test_a_bad_label_spoils_only_its_row(xp, length):
    (logits, _), _ = classes(5, length)
    labels = np.array([-1, length, 2**32, -(2**63), 1])
    value, grad = xp.run(CE.replace(reduction="none"), "value_and_grad", logits, labels)
    assert np.isnan(value[:4]).all()
    assert np.isnan(grad[:4]).all()
    assert np.isfinite([value[4], *grad[4]]).all()


def test_every_operation(xp, dtype):
    loss = EveryOperation(reduction="none")
    assert MATH_FUNCTIONS - {*loss.UNARY, *loss.BINARY} == {"acosh", "fmod"}  # which it has too
    pred, number = np.meshgrid(np.array([0.125, 0.6875], dtype), np.arange(31, dtype=dtype))
    assert "fused CUDA" in loss.explain(xp.asarray(pred), xp.asarray(number))
    got, want = xp.run(loss, "__call__", pred, number), plain(loss, "__call__", pred, number)
    np.testing.assert_allclose(got, want, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_read_exactly_and_rounded_to_nearest_even(xp, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    loss = xploss.HalfSumSquaredErrorLoss(reduction="sum")  # whose gradient is pred - target
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        for share in (0, 0.25, 0.5, 0.75):
            shift = (share * np.nan_to_num(wide - np.roll(wide, -1), posinf=0, neginf=0)).astype(
                "f"
            )
            got = xp.run(loss, "grad", every, shift)
            np.testing.assert_array_equal(got.astype("f"), (wide - shift).astype(half).astype("f"))


def test_subnormal_inputs_are_not_flushed(xp):
    loss = xploss.CapsuleMarginLoss(reduction="sum")
    grad = xp.run(loss, "grad", np.array([[3, 4]], "f") * 2.0**-140, np.ones(1, "f"))
    assert_close(grad, -1.8 * np.array([[0.6, 0.8]]))


@pytest.mark.parametrize("shape", [(2**19 + 3,), (1, 2**19 - 3), (1, 2**19 + 3)], ids=str)
def test_long_sums_are_accurate_and_repeat_exactly(xp, dtype, shape):
    pred = np.full(shape, 0.1, dtype)
    loss = xploss.SumSquaredErrorLoss(reduction="sum" if len(shape) == 1 else "none")
    assert (BLOCK in loss.explain(xp.asarray(pred), xp.asarray(pred))) == (len(shape) > 1)
    first, second = (xp.run(loss, "__call__", pred, 0 * pred) for _ in range(2))
    assert first.tobytes() == second.tobytes()
    assert_close(first, np.full(first.shape, float(pred.flat[0] ** 2) * pred.size), ulps=1)
