"""Every loss against mpmath, to the contract's 8 (1 + κ) eps."""

import functools
import os

import numpy as np

from tests.cases import CASES, every_case
from tests.support.oracle import MOST_SKIPPED, MOST_SKIPPED_OF_ONE_CASE, Oracle
from tests.support.sweep import hard_oracle, outputs_of, vector_for

SWEEP_BATCHES = int(os.environ.get("XPLOSS_SWEEP_BATCHES", "1"))


@functools.cache
def ordinary_oracle(case):
    inputs = case.sample()
    return Oracle(case, inputs, vector_for(inputs[0]))


@every_case
def test_ordinary_inputs(xp, case, dtype):
    oracle, inputs = ordinary_oracle(case), case.sample(dtype)
    assert not any(oracle.skipped(dtype))
    for name, got in outputs_of(xp, case, inputs):
        assert got.dtype == dtype
        oracle.assert_within_contract(name, got)


@every_case
def test_hard_inputs(xp, case, dtype):
    for seed in range(SWEEP_BATCHES):
        oracle = hard_oracle(case, dtype, seed)
        for name, got in outputs_of(xp, case, oracle.inputs):
            oracle.assert_within_contract(name, got)


def test_few_results_go_unchecked(dtype):
    skipped = {str(case): hard_oracle(case, dtype, 0).skipped(dtype) for case in CASES}
    assert np.concatenate(list(skipped.values())).mean() <= MOST_SKIPPED
    assert [name for name, x in skipped.items() if np.mean(x) > MOST_SKIPPED_OF_ONE_CASE] == []
