"""Turns data as users have it into NumPy arrays."""

import sys
from typing import Any

import numpy as np


def as_numpy(x: Any, label: str) -> np.ndarray:
    """`x` as a plain numeric array in native byte order, copied only if it has to be."""
    if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
        raise TypeError(
            f"{label} is a numpy.ma masked array, whose mask would be ignored. "
            "Pass its .data, with where=~mask."
        )
    try:
        on_dlpack = hasattr(x, "__dlpack__") and not hasattr(x, "__array__")
        array = np.from_dlpack(x) if on_dlpack else np.asarray(x)
        if array.dtype == object:  # pandas gives this for mixed and nullable columns
            array = np.array(array.tolist())
        if array.dtype == object and hasattr(x, "to_numpy"):
            array = np.array(x.to_numpy(object, na_value=np.nan).tolist())
    except ValueError as error:
        raise ValueError(f"{label} is not a rectangular array: {error}") from None
    if array.dtype.kind == "c":
        raise TypeError(f"{label} is complex ({array.dtype}), but must be real.")
    if array.dtype.kind not in "biuf" and "float" not in array.dtype.name:
        raise TypeError(
            f"{label} must hold numbers, but has dtype {array.dtype}. "
            "Encode text as numbers, and fill missing values or make them NaN."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
