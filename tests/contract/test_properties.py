"""Laws that hold for any data, on seeded random shapes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import xploss
from tests.cases import CASES, every_loss, every_shape, needs, over
from tests.support.case import sample_domain
from tests.support.compare import assert_close
from tests.support.sweep import vector_for

seeded = settings(max_examples=6, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**16)


def sample(case, samples, seed):
    return case.sample("float64", (samples, *case.shape[1:]), seed)


@every_shape
@seeded
@given(counts=st.lists(st.integers(0, 3), min_size=1, max_size=40), seed=seeds)
@needs("independence", "any shape")
def test_weights_equal_repeats(case, counts, seed):
    inputs = sample(case, len(counts), seed)
    value, grad = case.loss.value_and_grad(*inputs, sample_weight=np.array(counts, float))
    want, repeated = case.loss.value_and_grad(*(np.repeat(x, counts, axis=0) for x in inputs))
    summed = np.zeros_like(grad)
    np.add.at(summed, np.repeat(np.arange(len(counts)), counts), repeated)
    assert_close((value, grad), (want, summed))


@every_shape
@seeded
@given(mask=st.lists(st.booleans(), min_size=1, max_size=40).map(np.array), seed=seeds)
@needs("any shape")
def test_masks_equal_deletion(case, mask, seed):
    inputs = sample(case, len(mask), seed)
    value, grad = case.loss.value_and_grad(*inputs, where=mask)
    assert_close((value, grad[mask]), case.loss.value_and_grad(*(x[mask] for x in inputs)))
    assert not grad[~mask].any()


@every_shape
@seeded
@given(samples=st.integers(1, 70), order=st.sampled_from("CF"), seed=seeds)
@needs("hessian")
def test_kernel_equals_formula(case, samples, order, seed):
    inputs = [np.asarray(x, order=order) for x in sample(case, samples, seed)]

    def results():
        hvp = case.loss.hvp(*inputs, vector=vector_for(inputs[0]))
        return case.loss.value_and_grad(*inputs), hvp

    with xploss.use_kernels(False):
        want = results()
    assert_close(results(), want, ulps=256)


@pytest.fixture
def _without_compiling():
    """For the laws of the plan, which is the same with and without kernels."""
    with xploss.use_kernels(False):
        yield


of_the_plan = pytest.mark.usefixtures("_without_compiling")


@of_the_plan
@over(case for case in CASES if isinstance(case.loss, xploss.Pooled))
@pytest.mark.parametrize("length", [2, 3, 9])
def test_a_lone_vector_is_one_sample(case, length):
    loss, rng = type(case.loss)(), np.random.default_rng(0)
    inputs = [sample_domain(x.domain, rng, length) for x in loss.inputs if not x.optional]
    value, grad = loss.value_and_grad(*(x[None] for x in inputs))
    assert_close(loss.value_and_grad(*inputs), (value, grad[0]))


@of_the_plan
@every_loss
@needs("any shape")
def test_relabelling_never_changes_a_result_in_silence(case):
    rng, dims = np.random.default_rng(0), "abcd"[: len(case.shape)]
    inputs = [*case.sample("float64"), rng.uniform(1, 2, case.shape[0])]

    def call(arrays):
        return case.loss.value_and_grad(*arrays[:-1], sample_weight=arrays[-1])

    def named(x, item):
        own = [
            d for a, d in enumerate(dims) if not (item.per_row and a in case.row_axes(len(dims)))
        ]
        if item.classes and case.labels:
            del own[case.class_axis(len(dims))]
        return xr.DataArray(x, list(zip(own, map(np.arange, x.shape), strict=False)))

    labelled, want = list(map(named, inputs, [*case.inputs, xploss.Input("")])), call(inputs)
    shuffled = [labelled[0], *(x.transpose(*rng.permutation(x.dims)) for x in labelled[1:])]
    assert_close(call(shuffled), want)
    for index, x in enumerate(labelled):
        for dim in x.dims if index else ():
            with pytest.raises(ValueError, match=f"differ in their coordinate '{dim}'"):
                call(
                    [*labelled[:index], x.roll({dim: 1}, roll_coords=True), *labelled[index + 1 :]]
                )


@of_the_plan
@every_loss
@needs("any shape")
def test_a_frame_in_another_order_is_refused(case):
    if np.size(getattr(case.loss, "axis", 0)) > 1 or (case.labels and case.loss.inputs[1].per_row):
        pytest.skip("it needs more than two axes")
    inputs = case.sample(
        "float64", (case.shape[0], case.shape[getattr(case.loss, "class_axis", -1)])
    )
    frames = [pd.DataFrame(x) if x.ndim == 2 else pd.Series(x) for x in inputs]
    assert case.loss(*frames) == case.loss(*inputs)
    for index, frame in enumerate(frames[1:], 1):
        for axis in range(frame.ndim):
            backwards = frame.sort_index(axis=axis, ascending=False)
            with pytest.raises(ValueError, match="in another order"):
                case.loss(*frames[:index], backwards, *frames[index + 1 :])
