"""Registers every loss class as a pytree whose leaves are its parameters."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from jax import tree_util

from xploss._loss.loss import observe_subclasses
from xploss._loss.sums import Sum
from xploss._plan.definition import Definition
from xploss._plan.spec import Spec


def _flatten(loss: Definition) -> tuple[list[tuple[Any, Any]], Spec]:
    keys = map(tree_util.GetAttrKey, loss._spec.parameters)
    return list(zip(keys, loss._parameters, strict=True)), loss._spec


def _flatten_sum(loss: Any) -> tuple[list[tuple[Any, Any]], tuple[Spec, ...]]:
    leaves = {}
    for index, term in enumerate(loss.terms):
        leaves[f"coefficients[{index}]"] = loss.coefficients[index]
        leaves |= {f"terms[{index}]{key}": leaf for key, leaf in _flatten(term)[0]}
    keyed = [(tree_util.GetAttrKey(name), leaf) for name, leaf in leaves.items()]
    return keyed, tuple(term._spec for term in loss.terms)


def _unflatten_sum(cls: type[Sum], specs: tuple[Any, ...], leaves: Iterable[Any]) -> Sum:
    rest = iter(leaves)
    pairs = [(next(rest), spec.bind([next(rest) for _ in spec.parameters])) for spec in specs]
    coefficients, terms = zip(*pairs, strict=True)
    return object.__new__(cls)._join(terms, coefficients)


def _register(cls: type[Definition]) -> None:
    if issubclass(cls, Sum):
        tree_util.register_pytree_with_keys(cls, _flatten_sum, partial(_unflatten_sum, cls))
    else:
        tree_util.register_pytree_with_keys(cls, _flatten, Spec.bind)


observe_subclasses(_register)
