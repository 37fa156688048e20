"""How a loss's parameters reach a GPU: neutral ones not at all, and arrays only once."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeGuard

import numpy as np

_copies: dict[Hashable, Any] = {}


def without_neutral(spec: Any, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands, with None for each parameter whose value has no effect.

    It costs one more kernel, and can save a pass over every row, as for `label_smoothing=0`.
    """
    neutral, pairs = spec.neutral_values, zip(spec.operand_names, operands, strict=True)
    return tuple([None if type(x) is float and x == neutral.get(name) else x for name, x in pairs])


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
