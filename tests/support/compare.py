import jax
import numpy as np


def assert_close(got, want, *, ulps=32):
    """Compares results, or tuples of them, that differ only in the order of their roundings.

    The tolerance is relative to each array's largest finite element.
    """
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert a.shape == b.shape
        tolerance = ulps * float(jax.numpy.finfo(a.dtype).eps)
        a, b = a.astype(float), b.astype(float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
