"""Every loss against mpmath, to the contract's 8 (1 + κ) eps."""

import dataclasses
import functools
import os

import numpy as np
import pytest

import xploss
from tests.cases import CASES, every_case, needs
from tests.support.backends import BACKENDS, COMPILED_TORCH, over_backends
from tests.support.oracle import BOUND, MOST_SKIPPED, MOST_SKIPPED_OF_ONE_CASE, Oracle
from tests.support.sweep import hard_oracle, outputs_of, vector_for

SWEEP_BATCHES = int(os.environ.get("XPLOSS_SWEEP_BATCHES", "1"))
EVERY_BACKEND = [*BACKENDS, COMPILED_TORCH]

pytestmark = needs("bound")


def flushed_terms(case, inputs):
    """What JAX may drop from a sum of several calls: each term's results that are subnormal."""
    if not isinstance(case.loss, xploss.Sum) or case.can("kernel"):
        return {}
    lost = {}
    for factor, term in zip(case.loss.coefficients, case.loss._summed_losses, strict=True):
        alone = dataclasses.replace(case, loss=factor * term)
        for name, x in dict(outputs_of(BACKENDS[0], alone, inputs)).items():
            lost[name] = lost.get(name, 0) + np.where(abs(x) < np.finfo(x.dtype).tiny, x, 0)
    return lost


@functools.cache
def ordinary_oracle(case):
    inputs = case.sample()
    return Oracle(case, inputs, vector_for(inputs[0]))


@every_case
@pytest.mark.matrix(unless=lambda xp, case, dtype: case.typical or "numpy" in xp.name)
def test_ordinary_inputs(xp, case, dtype):
    oracle, inputs = ordinary_oracle(case), case.sample(dtype)
    assert not any(oracle.skipped(dtype))
    for name, got in outputs_of(xp, case, inputs):
        assert got.dtype == dtype
        oracle.assert_within_contract(name, got)


@every_case
@pytest.mark.every_route
@over_backends(EVERY_BACKEND)
def test_hard_inputs(xp, case, dtype):
    for seed in range(SWEEP_BATCHES):
        oracle = hard_oracle(case, dtype, seed)
        lost = flushed_terms(case, oracle.inputs) if xp.name.startswith("jax") else {}
        for name, got in outputs_of(xp, case, oracle.inputs):
            is_flushed = name in lost and max(oracle.errors(name, got))[0] > BOUND
            oracle.assert_within_contract(name, got + lost[name] if is_flushed else got)


@every_case
@pytest.mark.every_route
@pytest.mark.matrix(unless=lambda xp, case, dtype: case.typical and dtype == "float32")
@over_backends([xp for xp in EVERY_BACKEND if xp.is_route and "cuda" not in xp.name])
def test_hard_inputs_by_autodiff(xp, case, dtype):
    """A sum's gradient comes from the value's own kernel, and passes through backward."""
    oracle, names = hard_oracle(case, dtype, 0), case.real_inputs
    loss = case.loss.replace(reduction="sum")
    grads = xp.gradients("__call__", loss, *oracle.inputs, of=case.real_indices)
    for name, got in zip(names, grads, strict=True):
        oracle.assert_within_contract(name, got)


def test_few_results_go_unchecked(dtype):
    skipped = {str(x): hard_oracle(x, dtype, 0).skipped(dtype) for x in CASES if x.can("bound")}
    assert np.concatenate(list(skipped.values())).mean() <= MOST_SKIPPED
    assert [name for name, x in skipped.items() if np.mean(x) > MOST_SKIPPED_OF_ONE_CASE] == []
