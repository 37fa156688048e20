"""What holds for every loss, on every backend."""

import pickle

import numpy as np
import pytest

import xploss
from tests.cases import CASES, every_case
from tests.support import calls
from tests.support.backends import BACKENDS, COMPILED_TORCH, CudaTorch, CuPy, over_backends
from tests.support.compare import assert_close
from tests.support.cpu import compiled_signatures
from tests.support.sweep import outputs_of


def test_every_exported_loss_has_a_case():
    assert {type(case.loss).__name__ for case in CASES} == set(xploss.losses.__all__)


@every_case
@pytest.mark.matrix(unless=lambda xp, case: case.typical or "numpy" in xp.name)
def test_nan_reaches_value_and_derivatives_of_its_unit_only(xp, case):
    clean = case.sample()
    (_, want), *_ = outputs_of(xp, case, clean)
    for index, item in enumerate(case.loss.inputs):
        if item.name not in case.real_inputs:
            continue
        inputs = [x.copy() for x in clean]
        inputs[index].flat[0] = np.nan
        (_, value), *derivatives = outputs_of(xp, case, inputs)
        assert np.isnan(value.flat[0]), item.name
        assert [name for name, x in derivatives if not np.isnan(x.flat[0])] == [], item.name
        if value.size > 1:
            assert value.flat[-1] == want.flat[-1]


@every_case
@pytest.mark.matrix(unless=lambda xp, case: case.typical or not (xp.slow or xp.kernels))
def test_masked_and_weightless_samples_add_nothing(xp, case):
    """Even if they hold NaN, or a label that does not exist."""
    inputs = case.sample()
    weight = np.linspace(0, 2, case.shape[0], dtype="float32")
    where = np.arange(case.shape[0]) != 1
    keywords = {"wrt": case.real_inputs, "sample_weight": weight, "where": where}
    with xploss.use_kernels(False):
        kept = [x[2:].astype(float) if x.dtype.kind == "f" else x[2:] for x in inputs]
        want = case.loss.value_and_grad(*kept, wrt=case.real_inputs, sample_weight=weight[2:])
    for x in inputs:
        x[:2] = np.nan if x.dtype.kind == "f" else 10**6

    value, grads = xp.run(case.loss, "value_and_grad", *inputs, **keywords)
    assert all((grad[:2] == 0).all() for grad in grads)
    assert_close((value, [grad[2:] for grad in grads]), want)


@every_case
def test_runs_on_a_kernel(case):
    assert "fused CPU kernel" in case.loss.explain(*case.sample())


@every_case
def test_pickles_as_its_public_name_and_settings(case):
    stored = pickle.dumps(case.loss)
    assert pickle.loads(stored) == case.loss
    assert b"xploss." not in stored
    assert b"numpy" not in stored


@pytest.mark.every_route
@over_backends([*BACKENDS, COMPILED_TORCH])
def test_each_backend_runs_kernels_or_formulas_as_it_claims(xp):
    """Or the suite's small arrays would test one thing under two names."""
    loss, inputs = xploss.MSELoss(), [np.ones((3, 7), "float32")] * 2
    with compiled_signatures() as signatures:
        xp.run(loss, "grad", *inputs)
    assert bool(signatures) == (xp.kernels and not isinstance(xp, CuPy | CudaTorch))


def test_the_platforms_are_checked_with_every_public_loss():
    public = {x for x in xploss.__all__ if x.endswith("Loss") and x != "Loss"}
    called = {type(loss).__name__ for loss, _ in calls.every_loss()}
    assert called == {*public, "LinearHead", "Segmentation"}
