"""Laws that hold for any data, on seeded random shapes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import xploss
from tests.cases import every_loss, every_shape
from tests.support.compare import assert_close
from tests.support.sweep import vector_for

seeded = settings(max_examples=6, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**16)


def sample(case, samples, seed):
    return case.sample("float64", (samples, *case.shape[1:]), seed)


@every_shape
@seeded
@given(counts=st.lists(st.integers(0, 3), min_size=1, max_size=40), seed=seeds)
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
def test_masks_equal_deletion(case, mask, seed):
    inputs = sample(case, len(mask), seed)
    value, grad = case.loss.value_and_grad(*inputs, where=mask)
    assert_close((value, grad[mask]), case.loss.value_and_grad(*(x[mask] for x in inputs)))
    assert not grad[~mask].any()


@every_loss
@seeded
@given(samples=st.integers(1, 70), order=st.sampled_from("CF"), seed=seeds)
def test_kernel_equals_formula(case, samples, order, seed):
    inputs = [np.asarray(x, order=order) for x in sample(case, samples, seed)]

    def results():
        hvp = case.loss.hvp(*inputs, vector=vector_for(inputs[0]))
        return case.loss.value_and_grad(*inputs), hvp

    with xploss.use_kernels(False):
        want = results()
    assert_close(results(), want, ulps=256)
