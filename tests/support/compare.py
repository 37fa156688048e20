import jax
import numpy as np

_CONDITION = 8
"""How much of an element's own rounding a typical result magnifies."""


def assert_close(got, want, *, ulps=32, terms=0):
    """Compares results, or tuples of them, that differ only in the order of their roundings.

    Each element is judged by its own size, so that one large element hides no error in the others.
    One below its array's median may be what is left of terms that cancel, and is judged by that,
    or by `terms` if the caller knows that they are larger.
    None may be off by more than `ulps` of the largest.
    """
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert a.shape == b.shape
        info = jax.numpy.finfo(a.dtype)
        a, b = a.astype(float), b.astype(float)
        sizes = np.where(np.isfinite(b), np.abs(b), 0)
        floor = max(np.median(sizes[sizes > 0]), float(info.tiny), terms) if sizes.any() else 0
        scale = np.minimum(_CONDITION * np.maximum(sizes, floor), sizes.max(initial=0))
        right = np.isclose(a, b, rtol=0, atol=ulps * float(info.eps) * scale, equal_nan=True)
        assert right.all(), f"{a[~right]} for {b[~right]}, at {np.argwhere(~right)[:4].tolist()}"
