"""Runs one call in several ways, and compares each with the formulas on contiguous copies."""

import jax
import numpy as np
import torch

import xploss
from tests.fuzz.layouts import lay_out
from tests.support.backends import kernels_at_every_size

TOLERANCES = {2: 4e-3, 4: 3e-4, 8: 1e-9}
"""By a result's bytes. They catch a wrong element, and leave the last digits to the oracle."""

REFUSALS = (ValueError, TypeError)


def outcome(function, *args, **keywords):
    """The results as a list of arrays, or the error."""
    try:
        results = jax.tree.leaves(function(*args, **keywords))
    except Exception as error:
        return error
    return [x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in results]


def difference(got, plain, wide, *, cancelling=0):
    """What is wrong with `got`, which may follow the formulas in its own dtype or in float64.

    It may also be off by the rounding of terms of the size `cancelling`.
    """
    if isinstance(got, Exception) or isinstance(plain, Exception):
        return None if type(got) is type(plain) else f"{got!r:.200} for {plain!r:.200}"
    for index, (x, a) in enumerate(zip(got, plain, strict=True)):
        if (x.shape, x.dtype) != (a.shape, a.dtype):
            return f"output {index} is {x.dtype}{x.shape}, not {a.dtype}{a.shape}"
        b = a if isinstance(wide, Exception) else wide[index]
        tolerance, tiny = TOLERANCES[min(x.itemsize, got[0].itemsize)], np.finfo(x.dtype).tiny
        noise = cancelling * float(np.finfo(np.promote_types(x.dtype, "float32")).eps)
        x, a, b = (y.astype(float) for y in (x, a, b))
        sizes = np.abs(a[np.isfinite(a)])
        # Terms of about this size may have cancelled. A few numbers say little about it.
        terms = (np.quantile(sizes, 0.9, method="lower") if sizes.size else 0) + 0.02 * (
            sizes.size < 8
        )
        floor = tiny + noise + np.nan_to_num(tolerance * terms + np.abs(a - b), posinf=0)
        right = np.any([np.isclose(x, y, tolerance, floor, equal_nan=True) for y in (a, b)], axis=0)
        if not right.all():
            at = tuple(np.argwhere(~right)[0].tolist())
            found = f"{x[at]} for {a[at]}, or {b[at]} in float64"
            return f"output {index} is wrong in {(~right).sum()} of {x.size}, at {at}: {found}"
    return None


def _to_torch(x):
    usable = x.flags.aligned and all(s >= 0 and s % x.itemsize == 0 for s in x.strides)
    return torch.from_numpy(x if usable else x.copy())


def _by_autograd(call):
    names = [item.name for item in call.loss.inputs]
    tensors = dict(zip(names, map(_to_torch, call.inputs), strict=False))
    leaves = [tensors[name].requires_grad_() for name in call.options["wrt"]]
    value = call.loss(*tensors.values(), **{k: _to_torch(x) for k, x in call.arrays.items()})
    return value, torch.autograd.grad(value.sum(), leaves)


def _by_jax(call):
    @jax.jit
    def jitted(inputs, arrays):
        return getattr(call.loss, call.method)(*inputs, **arrays, **call.options)

    with jax.enable_x64(), kernels_at_every_size():
        return jitted(*jax.tree.map(np.array, (call.inputs, call.arrays)))


def check(rng, call):
    """The routes that ran, or none if the call was refused, and what was wrong."""
    given = [*call.inputs, *call.arrays.values()]
    before, results = [x.tobytes() for x in given], {}
    with xploss.use_kernels(False):
        plain = outcome(call.run, np.copy)
        wide = outcome(call.run, lambda x: x.astype(float) if x.dtype.kind == "f" else x)
        refused = isinstance(plain, Exception)
        results["formulas"] = outcome(call.run)
        if rng.random() < 0.2:
            results["torch formulas"] = outcome(call.run, _to_torch)
        if not refused and rng.random() < 0.05:  # under jit, a bad value gives NaN
            results["JAX formulas"] = outcome(_by_jax, call)
    results["kernel"] = outcome(call.run)
    if not refused and call.method in ("grad", "grad_and_hessian") and rng.random() < 0.6:
        tidy = rng.random() < 0.7
        out = tuple(lay_out(rng, np.zeros_like(x), tidy=tidy, writable=True) for x in plain)
        results["out"] = outcome(call.run, out=out)
    if rng.random() < 0.5:
        results["torch"] = outcome(call.run, _to_torch)
    if call.method == "value_and_grad" and rng.random() < 0.7:
        results["autograd"] = outcome(_by_autograd, call)
    if not refused and rng.random() < 0.15:
        results["JAX"] = outcome(_by_jax, call)

    found = {k: difference(x, plain, wide, cancelling=call.cancelling) for k, x in results.items()}
    faults = [f"{route}: {fault}" for route, fault in found.items() if fault]
    if refused and not isinstance(plain, REFUSALS):
        faults.append(f"the formulas raised {plain!r}")
    if [x.tobytes() for x in given] != before:
        faults.append("an input was changed")
    return [] if refused else list(results), faults
