"""Registers every loss class as a pytree whose leaves are its parameters."""

from typing import Any

from jax import tree_util

from xploss._loss.loss import observe_subclasses
from xploss._plan.definition import Definition
from xploss._plan.spec import Spec


def _flatten(loss: Definition) -> tuple[list[tuple[Any, Any]], Spec]:
    keys = map(tree_util.GetAttrKey, loss._spec.parameters)
    return list(zip(keys, loss._parameters, strict=True)), loss._spec


def _register(cls: type[Definition]) -> None:
    tree_util.register_pytree_with_keys(cls, _flatten, Spec.bind)


observe_subclasses(_register)
