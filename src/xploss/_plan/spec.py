"""The static part of a loss: its class and options, without its parameters' values."""

import hashlib
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from xploss._internals.dynamo import constant, torch_is_compiling
from xploss._locking import cached_property, lock
from xploss._plan.declarations import Option
from xploss._plan.definition import Definition
from xploss._plan.hooks import Hooks
from xploss._plan.layout import MASK, VECTOR, WEIGHT
from xploss._plan.planning import plan_call
from xploss._plan.request import UPSTREAM, Request, gradient_of
from xploss._plan.stage import ArrayInfo, Plan
from xploss.typing import Array

_by_key: WeakValueDictionary[str, "Spec"] = WeakValueDictionary()
_by_options: WeakValueDictionary[tuple[int, tuple[Any, ...]], "Spec"] = WeakValueDictionary()
"""By the `id` of the class, which is free to go with its last spec."""

_COMPILED = SimpleNamespace()
"""Keeps each spec that compiled torch code knows by its key alone, as the attribute of that name.

torch.compile finds an attribute that was added while it traces, but would miss an item of a dict.
"""


class Spec:
    """What compiled code may depend on. Equal specs are one object, so they compare by identity."""

    def __init__(self, cls: type[Definition], options: Mapping[str, Any]) -> None:
        self.cls = cls
        self.name: str = cls.__name__
        content = f"{cls.__module__}.{cls.__qualname__}{options}"
        self.key = f"{self.name}_{hashlib.sha256(content.encode()).hexdigest()[:12]}"
        """Names it for a compiler that can pass only a string."""
        while self.key in _by_key:  # the class was defined again
            self.key += "_"
        self.options = options
        self.inputs, self.parameters = cls._operands_for(options)
        self.input_names = tuple(declared.name for declared in self.inputs)
        in_formula = [name for name, x in self.parameters.items() if not x.multiplies]
        self.variables = (*self.input_names, *in_formula)
        """What the formula is a function of."""
        self.operand_names = (*self.input_names, *self.parameters, WEIGHT, MASK, VECTOR, UPSTREAM)
        self.first_gradient = (gradient_of(self.input_names[0]),)
        self.template = self.bind([None] * len(self.parameters))
        """The loss without values, for what depends on its options alone."""
        # Found now, because torch.compile would take a float among the options for a variable.
        of_sum = {**options, **self.template._options_of_sum()}
        self._summing = None if of_sum == options else self.of(cls, tuple(of_sum.values()))
        self.hooks: Hooks = Hooks(self) if self._summing is None else self._summing.hooks
        """Shared, since `sum_and_weight` must read the same constants as the other methods."""
        _by_key[self.key] = self

    @cached_property
    def closed_forms(self) -> frozenset[str]:
        """The operands whose gradient can be requested, because it is written or derived."""
        return frozenset(name for name in self.variables if self.hooks.gives(gradient_of(name)))

    @staticmethod
    def of(cls: type[Definition], options: tuple[Any, ...]) -> "Spec":
        """The spec of a class with these values of its options, in the order of its fields."""
        if torch_is_compiling():
            return getattr(_COMPILED, _compiled_key(cls, options))
        return _by_options.get((id(cls), options)) or _make(cls, options)

    @staticmethod
    def find(key: str) -> "Spec":
        """The spec with this key."""
        return _by_key[key]

    def keep(self) -> "Spec":
        """Makes it last as long as the process, for compiled code that holds only its key."""
        setattr(_COMPILED, self.key, self)
        return self

    def summing(self) -> "Spec":
        """The same with `reduction="sum"`."""
        return self if self._summing is None else self._summing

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
        """Includes the key, so that two classes of the same name have different texts."""
        return f"{self.key}{dict(self.options)}"


def named(spec: Spec, operands: Iterable[Array]) -> dict[str, Array]:
    """The operands that are not None, by name."""
    pairs = zip(spec.operand_names, operands, strict=True)
    return {name: x for name, x in pairs if x is not None}


def _make(cls: type[Definition], options: tuple[Any, ...]) -> Spec:
    names = [name for name, declared in cls._declared.items() if isinstance(declared, Option)]
    with lock:
        spec = _by_options.get((id(cls), options)) or Spec(
            cls, dict(zip(names, options, strict=True))
        )
        return _by_options.setdefault((id(cls), options), spec)


@constant  # a compiled function may construct its loss, as much model code does
def _compiled_key(cls: type[Definition], options: tuple[Any, ...]) -> str:
    return _make(cls, options).keep().key
