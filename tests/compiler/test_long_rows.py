"""The kernels for long rows against mpmath. Short rows take other loops, and sum few terms."""

import dataclasses
import functools

import numpy as np
import pytest

import xploss
from tests.cases import CASES, FIRST_CASES, needs, over
from tests.support.oracle import Oracle
from tests.support.sweep import outputs_of, vector_for

VECTORS, BLOCK, PARTS = 131, 2053, 2111
"""Lengths for the CPU's vector loop and a GPU's warp, for a GPU's block, and for a row in parts."""

REPEATING = 5
"""How many elements repeat along a row. Equal terms round alike, which is a sum's worst case."""


@functools.lru_cache(maxsize=4)
def long_row(case, length):
    """The case with such rows, its oracle, its vector, and the unit with the largest loss."""
    rows = case.row_axes(len(case.shape))
    axis = rows[0] if hasattr(case.loss, "class_axis") else rows[-1]  # the definition fixes those
    source, label = np.arange(length) % REPEATING, length // 2
    source[[label, -1]] = REPEATING, REPEATING + 1

    def shape(size):
        return (*case.shape[:axis], size, *case.shape[axis + 1 :])

    short = case.sample(shape=shape(REPEATING + 2))
    inputs = [x.take(source, axis) if x.shape == short[0].shape else x for x in short]
    loss = case.loss
    if isinstance(loss, xploss.Multiclass) and case.labels:
        inputs[1] = np.full_like(inputs[1], label)
    elif case.labels and hasattr(loss, "class_axis"):
        classes = loss.class_axis % len(case.shape)
        inputs[1] = inputs[1].take(source, axis - (axis > classes))
    if getattr(loss, "class_weight", None) is not None:
        loss = loss.replace(class_weight=np.take(loss.class_weight, source, mode="wrap"))
    case = dataclasses.replace(case, loss=loss, shape=shape(length))
    vector = vector_for(short[0]).take(source, axis)
    with xploss.use_kernels(False):
        unit = loss.replace(reduction="none")(*inputs).argmax()
    return case, Oracle(case, inputs, vector), vector, unit


def by_default(xp, case, dtype, length):
    if length != VECTORS:
        return xp.name == "numpy" and str(case) == "SumSquaredErrorLoss" and dtype == "float32"
    return dtype == "float32" and (case.typical or (not xp.slow and case in FIRST_CASES))


@pytest.mark.matrix(unless=by_default)
@pytest.mark.parametrize("length", [VECTORS, BLOCK, PARTS])
@over(c for c in CASES if c.row_axes(len(c.shape)) and not c.loss.inputs[0].components)
@needs("bound")
@pytest.mark.second_tier
def test_long_rows(xp, case, dtype, length, monkeypatch):
    if length == PARTS:  # a row that is really cut would take mpmath minutes
        monkeypatch.setattr("xploss._kernels.long_rows._LONG_ROW", PARTS)
        monkeypatch.setattr("xploss._kernels.long_rows._PART", 1024)
    case, oracle, vector, unit = long_row(case, length)
    inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in oracle.inputs]
    for name, got in outputs_of(xp, case, inputs, vector.astype(dtype)):
        oracle.assert_long_row_within_contract(unit, name, got)


def test_an_error_in_a_long_row_is_caught():
    (case,) = (case for case in CASES if str(case) == "CrossEntropyLoss-labels")
    case, oracle, _, unit = long_row(case, VECTORS)
    grad = case.loss.replace(reduction="none").grad(*oracle.inputs)
    grad[..., -1] *= 1 + 1e-4
    with pytest.raises(AssertionError, match="pred is"):
        oracle.assert_long_row_within_contract(unit, "pred", grad)
