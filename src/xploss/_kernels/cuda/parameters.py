"""Uploads each of a loss's array parameters to a GPU only once."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeGuard

import numpy as np

_copies: dict[Hashable, Any] = {}


def is_constant(x: Any) -> TypeGuard[np.ndarray]:
    """Whether a parameter is the read-only copy that a loss made of what it was given."""
    return type(x) is np.ndarray and x.flags.owndata and not x.flags.writeable


def resident(x: np.ndarray, device: Hashable, upload: Callable[[np.ndarray], Any]) -> Any:
    """The copy of a constant on a device, which lasts as long as the constant does.

    Any stream may read the copy later, so `upload` must wait until it has arrived.
    """
    key = id(x), device
    if key not in _copies:
        _copies.setdefault(key, upload(x))
        weakref.finalize(x, _copies.pop, key, None)
    return _copies[key]
