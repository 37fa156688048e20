"""Brings a call's operands to the prediction's GPU, for CuPy and for torch."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeGuard

import numpy as np

from xploss._plan.spec import Spec

_copies: dict[Hashable, Any] = {}


def check_same_gpu(spec: Spec, name: str, gpu: int, first_gpu: int) -> None:
    """Raises unless the operand of this name is on the prediction's GPU."""
    if gpu != first_gpu:
        raise ValueError(
            f"{spec.name}: {spec.operand_names[0]} is on GPU {first_gpu} but {name} is on GPU "
            f"{gpu}. They must be on one; move one of them."
        )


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
