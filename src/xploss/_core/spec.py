"""The static part of a loss: its class and options, without its parameters' values."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from xploss._backends.protocol import SPECS, UPSTREAM, Request, gradient_of
from xploss._core.fields import Parameter
from xploss._core.layout import MASK, VECTOR, WEIGHT
from xploss._core.planning import plan_call
from xploss._kernels.stage import ArrayInfo, Plan

_serial_numbers = itertools.count()


class Spec:
    """What compiled code may depend on. Equal specs are one object, so they compare by identity."""

    def __init__(self, cls: Any, options: Mapping[str, Any]) -> None:
        self.cls = cls
        self.name: str = cls.__name__
        self.key = f"{self.name}_{next(_serial_numbers)}"
        self.options = options
        self.parameters = {
            name: declared
            for name, declared in cls._declared.items()
            if isinstance(declared, Parameter)
        }
        self.neutral_values = {name: declared.neutral for name, declared in self.parameters.items()}
        self.input_names = tuple(declared.name for declared in cls.inputs)
        self.operand_names = (*self.input_names, *self.parameters, WEIGHT, MASK, VECTOR, UPSTREAM)
        self.first_gradient = (gradient_of(self.input_names[0]),)
        self.template = self.bind([None] * len(self.parameters))
        """The loss without values, for what depends on its options alone."""
        self.closed_forms = frozenset(
            name
            for name in self.input_names
            if hasattr(cls, self.template._hook_name(gradient_of(name)))
        )
        SPECS[self.key] = self

    def bind(self, parameters: Iterable[Any]) -> Any:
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
