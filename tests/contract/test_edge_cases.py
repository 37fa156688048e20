"""Small inputs of the kinds on which other loss libraries fail, with the right results.

In `edge_cases.json`, `labels` marks an integer target, `repeat` tiles the inputs along axis 0,
`upstream_grad` multiplies each unit's gradient, and `pred_shape` shapes an empty input.
"""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import xploss
from tests.support.backends import Jax, Torch

EDGE_CASES = [
    pytest.param(entry, id=entry["id"])
    for entry in json.loads(Path(__file__).with_name("edge_cases.json").read_text())
]


def numbers(entry, key, dtype=float):
    array = np.array(entry[key], dtype=object).astype(float).astype(dtype)
    return np.tile(array, (entry["repeat"], 1)) if "repeat" in entry and array.ndim else array


def assert_right(got, want):
    """To 8 eps, which is the contract's bound for κ = 0, and one rounding for half precision."""
    info = ml_dtypes.finfo(got.dtype)
    tolerance = 8 * float(info.eps) if info.bits > 16 else float(info.eps) / 2 + 8 * 2.0**-23
    np.testing.assert_allclose(got.astype(float), want, rtol=tolerance, atol=float(info.tiny))


def backpropagate(xp, loss, pred, target, upstream):
    pred, target, upstream = map(xp.asarray, (pred, target, upstream))
    if isinstance(xp, Torch):
        return torch.autograd.grad(loss(pred.requires_grad_(), target), pred, upstream)[0]
    if isinstance(xp, Jax):
        return jax.vjp(lambda x: loss(x, target), pred)[1](upstream)[0]
    return loss.grad(pred, target) * upstream[:, None]


@pytest.mark.parametrize("entry", EDGE_CASES)
def test_edge_case(xp, entry):
    if "16" in entry["dtype"] and not xp.has_half_precision:
        pytest.skip("the array API standard has no half precision")
    loss = getattr(xploss, entry["loss"])(**entry["params"])
    pred = numbers(entry, "pred", entry["dtype"])
    pred = pred.reshape(entry.get("pred_shape", pred.shape))
    target = numbers(entry, "target", "int64" if entry["labels"] else entry["dtype"])
    keywords = {"where": np.array(entry["where"])} if "where" in entry else {}

    with xp.activate(float64=entry["dtype"] == "float64"):
        if "want_error" in entry:
            if xp.raises_on_bad_values or not entry["labels"]:
                with pytest.raises(ValueError, match=entry["loss"]):
                    xp.run(loss, "__call__", pred, target)
            else:
                assert np.isnan(xp.run(loss, "__call__", pred, target)).all()
            return
        value, grad = xp.run(loss, "value_and_grad", pred, target, **keywords)
        if "upstream_grad" in entry:
            upstream = numbers(entry, "upstream_grad", entry["dtype"])
            grad = xp.to_numpy(backpropagate(xp, loss, pred, target, upstream))

    assert (value.dtype, grad.dtype) == (np.promote_types(pred.dtype, "float32"), pred.dtype)
    assert_right(value, numbers(entry, "want_value"))
    assert_right(grad, numbers(entry, "want_grad").reshape(pred.shape))
