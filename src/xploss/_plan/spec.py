"""The static part of a loss: its class and options, without its parameters' values."""

import itertools
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from xploss._plan.declarations import Option, Parameter
from xploss._plan.definition import Definition
from xploss._plan.hooks import Hooks
from xploss._plan.layout import MASK, VECTOR, WEIGHT
from xploss._plan.planning import plan_call
from xploss._plan.request import UPSTREAM, Request, gradient_of
from xploss._plan.stage import ArrayInfo, Plan
from xploss.typing import Array

SPECS = SimpleNamespace()
"""Every spec, as the attribute named by its key, for a compiler that can pass only a string.

torch.compile finds an attribute that was added while it traces, but would miss an item of a dict.
"""

_serial_numbers = itertools.count()
_keys: dict[tuple[type, tuple[Any, ...]], str] = {}


class Spec:
    """What compiled code may depend on. Equal specs are one object, so they compare by identity."""

    def __init__(self, cls: type[Definition], options: Mapping[str, Any]) -> None:
        self.cls = cls
        self.name: str = cls.__name__
        self.key = f"{self.name}_{next(_serial_numbers)}"
        self.options = options
        self.parameters = {
            name: declared
            for name, declared in cls._declared.items()
            if isinstance(declared, Parameter)
        }
        self.input_names = tuple(declared.name for declared in cls.inputs)
        self.operand_names = (*self.input_names, *self.parameters, WEIGHT, MASK, VECTOR, UPSTREAM)
        self.first_gradient = (gradient_of(self.input_names[0]),)
        self.template = self.bind([None] * len(self.parameters))
        """The loss without values, for what depends on its options alone."""
        self.hooks = Hooks(self)
        setattr(SPECS, self.key, self)

    @cached_property
    def closed_forms(self) -> frozenset[str]:
        """The operands whose gradient can be requested, because it is written or derived."""
        return frozenset(name for name in self.input_names if self.hooks.gives(gradient_of(name)))

    @staticmethod
    def of(cls: type[Definition], options: tuple[Any, ...]) -> "Spec":
        """The spec of a class with these values of its options, in the order of its fields."""
        return getattr(SPECS, _key_of(cls, options))

    def summing(self) -> "Spec":
        """The same with `reduction="sum"`."""
        return self.of(self.cls, tuple({**self.options, "reduction": "sum"}.values()))

    def bind(self, parameters: Iterable[Array]) -> Definition:
        """The loss with these values, unchecked: they may be traced, or not numbers at all."""
        return object.__new__(self.cls)._assemble(self, tuple(parameters))

    def plan(
        self,
        request: Request,
        given: Mapping[str, ArrayInfo],
        default_float: str,
        flag_faults: bool,
    ) -> Plan:
        return plan_call(self.template, request, given, default_float, flag_faults)

    def __repr__(self) -> str:
        return f"{self.name}{dict(self.options)}"


def named(spec: Spec, operands: Iterable[Array]) -> dict[str, Array]:
    """The operands that are not None, by name."""
    pairs = zip(spec.operand_names, operands, strict=True)
    return {name: x for name, x in pairs if x is not None}


def _key_of(cls: type[Definition], options: tuple[Any, ...]) -> str:
    if (cls, options) not in _keys:
        names = [name for name, declared in cls._declared.items() if isinstance(declared, Option)]
        _keys.setdefault((cls, options), Spec(cls, dict(zip(names, options, strict=True))).key)
    return _keys[cls, options]


# A compiled function may construct its loss, as much model code does. This mark, which is what
# `torch.compiler.assume_constant_result` sets, has Dynamo run the function instead of tracing it.
vars(_key_of)["_dynamo_marked_constant"] = True
