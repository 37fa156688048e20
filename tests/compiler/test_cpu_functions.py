"""Each function of the standard in a kernel, against NumPy in extended precision."""

import numpy as np
import pytest

import xploss
from tests.support.cpu import X86_TARGETS, compiling_for

INLINE = ["exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos", "pow"]
INLINE += ["atan", "atan2"]
UNARY = "abs acos acosh asin asinh atanh ceil cosh floor negative positive reciprocal round"
UNARY += " sign signbit sinh sqrt square tan trunc isfinite isinf"
BINARY = "pow atan2 copysign hypot logaddexp maximum minimum remainder less_equal greater not_equal"


def numbers(dtype, seed):
    info, rng = np.finfo(dtype), np.random.default_rng(seed)
    special = [0, 0.5, 1, 2, 2.5, 3, np.inf, info.max, info.tiny, info.smallest_subnormal]
    edges = np.log([float(info.max), float(info.tiny)])[:, None] + np.linspace(-1, 1, 99)
    sizes = np.concatenate(
        [
            np.repeat(special, 100),
            edges.ravel(),
            np.arange(1, 200) * np.pi / 2,
            rng.uniform(0, 3, 4000),
            2 ** rng.uniform(-30, 10, 4000),
            2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1e-3, 2000),
        ]
    )
    return rng.permutation(np.concatenate([sizes, -sizes])).astype(dtype)


def assert_matches_numpy(name, dtype):
    arity = 2 if name in BINARY.split() else 1

    class Function(xploss.Pointwise):
        def formula(self, xp, *inputs):
            return xp.astype(getattr(xp, name)(*inputs[:arity]), inputs[0].dtype)

    loss, inputs = Function(reduction="none"), [numbers(dtype, 0), numbers(dtype, 1)]
    assert "fused" in loss.explain(*inputs)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(*(x.astype(np.longdouble) for x in inputs[:arity]))
        want = exact.astype(dtype)
    info = np.finfo(dtype)
    # Near 0, logaddexp cancels in any implementation, and a sine shows that π has 106 bits here.
    floors = {"logaddexp": info.eps, "sin": 1e-30, "cos": 1e-30}
    floor = floors.get(name, info.smallest_subnormal)
    np.testing.assert_allclose(loss(*inputs), want, rtol=2 * info.eps, atol=floor)

    # Sorted, most vectors hold no extreme number, and so take the shorter path.
    order = np.argsort(inputs[0])
    np.testing.assert_array_equal(loss(*(x[order] for x in inputs)), loss(*inputs)[order])


@pytest.mark.parametrize("cpu", [None, *X86_TARGETS])
@pytest.mark.parametrize("name", INLINE)
def test_inline_functions_are_within_two_eps(name, dtype, cpu):
    with compiling_for(cpu):
        assert_matches_numpy(name, dtype)


@pytest.mark.parametrize("name", UNARY.split() + BINARY.split())
def test_the_other_functions(name, dtype):
    assert_matches_numpy(name, dtype)
