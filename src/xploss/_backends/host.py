"""Turns data as users have it into NumPy arrays."""

import sys
from typing import Any, TypeGuard
from weakref import WeakValueDictionary

import numpy as np

_constants: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


def as_numpy(x: Any, label: str) -> np.ndarray:
    """`x` as a plain numeric array in native byte order, copied only if it has to be."""
    if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
        raise TypeError(
            f"{label} is a numpy.ma masked array, whose mask would be ignored. "
            "Pass its .data, with where=~mask."
        )
    if isinstance(x, dict):
        raise TypeError(
            f"{label} is a dict, but must be a list or an array. For a number per class, list them "
            "in the order of the classes: [numbers[c] for c in range(class_count)]."
        )
    try:
        on_dlpack = hasattr(x, "__dlpack__") and not hasattr(x, "__array__")
        array = np.from_dlpack(x) if on_dlpack else np.asarray(x)
        if array.dtype == object:  # as for mixed and nullable columns
            array = np.array(array.tolist())
        if array.dtype == object and array.ndim:
            missing = getattr(sys.modules.get("pandas"), "NA", None)
            values = [np.nan if v is None or v is missing else v for v in array.flat]
            array = np.array(values).reshape(array.shape)
    except ValueError as error:
        raise ValueError(f"{label} is not a rectangular array: {error}") from None
    if array.dtype.kind == "c":
        raise TypeError(f"{label} is complex ({array.dtype}), but must be real.")
    if array.dtype.kind not in "biuf" and "float" not in array.dtype.name:
        raise TypeError(
            f"{label} must hold numbers, but has dtype {array.dtype}. "
            "Encode text and dates as numbers, and fill missing values or make them NaN."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def in_same_order(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Arrays that compare with each other in float32 as these do. Infinities and NaNs stay."""
    joined = np.concatenate([x.ravel() for x in arrays])
    with np.errstate(all="ignore"):
        if np.array_equal(joined.astype(np.float32).astype(joined.dtype), joined, equal_nan=True):
            return arrays
        # Successive floats from 1 on hold far more ranks than float32's whole numbers do.
        bits = np.unique(joined, return_inverse=True)[1] + np.float32(1).view(np.int32)
        ranks = bits.astype(np.int32).view(np.float32)
        ranks = np.where(np.isfinite(joined), ranks, joined.astype(np.float32))
    parts = np.split(ranks, np.cumsum([x.size for x in arrays[:-1]], dtype=int))
    return [part.reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]


def make_constant(x: np.ndarray) -> None:
    """Makes a loss's copy of a parameter read-only, and records it for `is_constant`.

    The read-only flag alone cannot mark the copy, since torch.compile would clear it.
    """
    x.flags.writeable = False
    _constants[id(x)] = x


def is_constant(x: Any) -> TypeGuard[np.ndarray]:
    """Whether a parameter is the copy that a loss made of a list or an array."""
    return type(x) is np.ndarray and id(x) in _constants
