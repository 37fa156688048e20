"""Registers every loss class as a pytree, whose leaves are its parameters.

A parameter that was given as a list or a NumPy array is no leaf but a constant, since libraries
such as Equinox train every array leaf of a model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import tree_util

from xploss._backends.host import is_constant
from xploss._loss.loss import Loss, comparable, observe_subclasses
from xploss._plan import Spec


@dataclass(frozen=True)
class _Structure:
    """All of a loss but its leaves. JAX traces once for equal structures."""

    spec: Spec
    constants: dict[str, np.ndarray] = field(compare=False)
    values: tuple[Any, ...] = field(repr=False)


def _flatten(loss: Loss) -> tuple[list[tuple[Any, Any]], _Structure]:
    parameters = dict(zip(loss._spec.parameters, loss._parameters, strict=True))
    constants = {name: x for name, x in parameters.items() if is_constant(x) and x.ndim}
    leaves = [(tree_util.GetAttrKey(k), x) for k, x in parameters.items() if k not in constants]
    values = tuple((name, comparable(x)) for name, x in constants.items())
    return leaves, _Structure(loss._spec, constants, values)


def _unflatten(structure: _Structure, leaves: Iterable[Any]) -> Loss:
    rest, constants, spec = iter(leaves), structure.constants, structure.spec
    return spec.bind(constants[x] if x in constants else next(rest) for x in spec.parameters)


observe_subclasses(lambda cls: tree_util.register_pytree_with_keys(cls, _flatten, _unflatten))
