"""The static part of a loss: its class and options, without its parameters' values."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from xploss._cache import cached
from xploss._internals.dynamo import constant, torch_is_compiling
from xploss._locking import cached_property, lock
from xploss._plan.declarations import Parameter, Span
from xploss._plan.definition import Definition
from xploss._plan.hooks import Hooks
from xploss._plan.planning import Planner
from xploss._plan.request import MASK, UPSTREAM, VECTOR, WEIGHT, Operands, Request, gradient_of
from xploss._plan.stage import ArrayInfo, Plan, Shape
from xploss.typing import Array

_by_key: WeakValueDictionary[str, "Spec"] = WeakValueDictionary()
_by_options: WeakValueDictionary[tuple[int, tuple[Any, ...]], "Spec"] = WeakValueDictionary()
"""Keyed by the `id` of the class, so that the class is freed along with its last spec."""

_COMPILED = SimpleNamespace()
"""Keeps alive each spec that compiled torch code knows only by its key, as an attribute so named.

torch.compile finds an attribute that was added while it traces, but would miss an item of a dict.
"""
_KEY = "_key_of_a_spec"


class Spec:
    """All of a loss that compiled code may depend on. Equal specs are one object.

    It is also all that a bridge to torch or JAX knows of a loss: the shape of its value, which
    gradients it has, and how to compute them. This class computes them by a `plan`, and a subclass
    may do so in another way.

    Attributes:
        options: The static part of each field that has one. For a loss, that is its spec.
        parameters: The declaration of each parameter, those of the losses in its fields included.
        variables: The inputs and parameters that the formula is a function of.
        spans: For each operand, the axes of the prediction along which it runs.
        key: Names it for a compiler that can pass only a string.
        template: The loss with None for each parameter, to ask what depends on its options alone.
    """

    has_plan = True
    calls: Sequence[Any] = ()
    """For a sum that is not one formula, the calls whose results are added up."""

    def __init__(self, cls: type[Definition], options: Mapping[str, Any]) -> None:
        self.cls, self.name, self.options, self.inputs = cls, cls.__name__, options, cls.inputs
        content = f"{cls.__module__}.{cls.__qualname__}{options}"
        self.key = f"{self.name}_{hashlib.sha256(content.encode()).hexdigest()[:12]}"
        while self.key in _by_key:  # the class was defined again
            self.key += "_"
        self.parameters: dict[str, Parameter] = {}
        for name, declared in cls._declared.items():
            self.parameters |= declared.parameters(name, options.get(name))
        self.inputs = self.bind([None] * len(self.parameters))._declared_inputs()
        self.template: Any = self.bind([None] * len(self.parameters))
        self.reduction: str | None = self.template.reduction

        self.input_names = tuple(declared.name for declared in self.inputs)
        in_formula = [name for name, x in self.parameters.items() if not x.multiplies]
        self.variables = (*self.input_names, *in_formula)
        self.operand_names = (*self.input_names, *self.parameters, WEIGHT, MASK, VECTOR, UPSTREAM)
        self.first_gradient = (gradient_of(self.input_names[0]),)
        of_unit = Span.UNITS if self.template._has_rows else Span.ELEMENTS
        self.spans = {
            **{declared.name: declared.span for declared in self.inputs},
            **{k: x.span(of_unit) for k, x in self.parameters.items()},
            **dict.fromkeys(
                (WEIGHT, MASK), Span.ELEMENTS if self.template.weights_inside else Span.UNITS
            ),
            VECTOR: Span.ELEMENTS,
        }

        # The spec that `summing` returns is made now and not on demand, because torch.compile would
        # treat a float among the options as a variable.
        of_sum = {**options, **self.template._options_of_sum()}
        self._summing = None if of_sum == options else _make(cls, tuple(of_sum.values()))
        # The two specs share their hooks, since `sum_and_weight` must read the same constants as
        # the other methods.
        self.hooks: Hooks = Hooks(self) if self._summing is None else self._summing.hooks
        _by_key[self.key] = self

    # The tree of fields

    @staticmethod
    def of(cls: type[Definition], options: tuple[Any, ...]) -> "Spec":
        """The spec of a class with these `options`, in the order of its fields."""
        if torch_is_compiling():
            return getattr(_COMPILED, _compiled_key(cls, _with_keys(options)))
        return _by_options.get((id(cls), options)) or _make(cls, options)

    @staticmethod
    def flatten(cls: type[Definition], fields: Mapping[str, Any]) -> tuple["Spec", tuple[Any, ...]]:
        """The spec of a loss with these fields, and the values of its parameters."""
        options: list[Any] = []
        parameters: list[Any] = []
        for name, declared in cls._declared.items():
            static, values = declared.split(fields[name])
            options += [] if isinstance(declared, Parameter) else [static]
            parameters += values
        return Spec.of(cls, tuple(options)), tuple(parameters)

    def bind(self, parameters: Iterable[Array]) -> Any:
        """The inverse of `flatten`. The values are not checked, so they may be traced, or None."""
        parameters = tuple(parameters)
        values, declared = iter(parameters), self.cls._declared
        fields = {name: x.join(self.options.get(name), values) for name, x in declared.items()}
        return object.__new__(self.cls)._assemble(self, parameters, fields)

    def terms(self, path: str) -> list[tuple[str, "Spec", str | float]]:
        """What adds up to the loss at this path: each term's path, spec and coefficient."""
        return [(path, self, 1.0)]

    def summing(self) -> "Spec":
        """The spec that gives the numerator of this one's mean."""
        return self if self._summing is None else self._summing

    @cached(100)
    def with_reduction(self, reduction: str | None) -> "Spec":
        return Spec.of(self.cls, tuple({**self.options, "reduction": reduction}.values()))

    @staticmethod
    def find(key: str) -> "Spec":
        """The spec with this key."""
        return _by_key[key]

    def variant(self, kind: type["Spec"], suffix: str) -> Any:
        """A copy with a key of its own, whose methods are overridden by those of `kind`."""
        found: Spec = object.__new__(type(kind.__name__, (kind, type(self)), {}))
        vars(found).update(vars(self), key=f"{self.key}_{suffix}")
        _by_key[found.key] = found
        return found

    def keep(self) -> "Spec":
        """Keeps this spec alive for good, for compiled code that holds only its key."""
        setattr(_COMPILED, self.key, self)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles a spec, for Dask to send to its workers. No pickle that users store holds one."""
        return Spec.of, (self.cls, tuple(self.options.values()))

    def __repr__(self) -> str:
        return self.key

    # Operands

    def named(self, operands: Iterable[Array]) -> dict[str, Array]:
        """The operands that are not None, by name."""
        pairs = zip(self.operand_names, operands, strict=True)
        return {name: x for name, x in pairs if x is not None}

    def ordered(self, arrays: Mapping[str, Array]) -> Operands:
        """The inverse of `named`."""
        return tuple(map(arrays.get, self.operand_names))

    def full_name(self, name: str) -> str:
        """The full name of an operand.

        `name` may omit the path of a nested parameter, if no other operand has the same name.
        """
        nested = [path for path in self.parameters if path.endswith("." + name)]
        if name in self.operand_names or not nested:
            return name
        if len(nested) > 1:
            raise ValueError(f"{self.name}: wrt is {name!r}, which could be any of {nested}.")
        return nested[0]

    def replacing(self, operands: Operands, changes: Mapping[str, Array]) -> Operands:
        """The operands, with others in place of those that `changes` names."""
        return tuple(map(changes.get, self.operand_names, operands))

    # What a bridge asks

    def plan(
        self,
        request: Request,
        given: Mapping[str, ArrayInfo],
        default_float: str,
        flag_faults: bool,
    ) -> Plan:
        """Checks a call, and plans it. With `flag_faults`, its results include `FAULT`."""
        return Planner(self.template, given, default_float, flag_faults).plan(request)

    def run(
        self, library: Any, request: Request, operands: Operands, flag_faults: bool = False
    ) -> tuple[Array, ...]:
        """The outputs, by a `Library`'s array code. With `flag_faults`, `FAULT` follows them."""
        return library.run_plan(self, request, operands, flag_faults)

    def unit_axes(self, ndim: int) -> Shape:
        """The axes of the first input that its value has, with `reduction="none"`."""
        rows = self.template._row_axes(ndim) or ()
        return tuple(axis for axis in range(ndim) if axis not in rows)

    def value_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The shape of the value, from those of the operands, which may be symbolic."""
        axes = self.unit_axes(len(shapes[0])) if self.reduction == "none" else ()
        return tuple(shapes[0][axis] for axis in axes)

    @cached_property
    def closed_forms(self) -> frozenset[str]:
        """The operands whose gradient needs no autodiff, because it is written or derived."""
        return frozenset(name for name in self.variables if self.hooks.gives(gradient_of(name)))

    @property
    def differentiable(self) -> frozenset[str]:
        """The operands whose gradient can be requested. A bridge finds any other by autodiff."""
        return self.closed_forms

    def early_gradients(self, dtypes: Mapping[str, str], first: str, on_gpu: bool) -> Request:
        """The gradients to compute along with the value, so that backward need only scale them.

        `dtypes` has the operands that need a gradient, and `first` is the first input's dtype.
        This saves a pass over the data, but only a value that is one number has a single scale.
        A reduced value may also be a vector, of which only the first element has a gradient.
        In half precision a gradient could underflow before a loss scale reached it. On a GPU,
        scaling costs a pass too, since the host cannot see that the scale is 1 without waiting.
        """
        wide = all(dtype in ("float32", "float64") for dtype in dtypes.values())
        possible = not on_gpu and self.reduction != "none" and self.closed_forms >= {*dtypes}
        return tuple(map(gradient_of, dtypes)) if wide and possible else ()


def _make(cls: type[Definition], options: tuple[Any, ...]) -> Spec:
    names = [name for name, x in cls._declared.items() if not isinstance(x, Parameter)]
    with lock:
        found = _by_options.get((id(cls), options))
        spec = found or cls._spec_class(cls, dict(zip(names, options, strict=True)))
        return _by_options.setdefault((id(cls), options), spec)


@constant  # a compiled function may construct its loss, as much model code does
def _compiled_key(cls: type[Definition], options: tuple[Any, ...]) -> str:
    def with_specs(x: Any) -> Any:
        if type(x) is not tuple:
            return x
        return _by_key[x[1]] if x[:1] == (_KEY,) else tuple(map(with_specs, x))

    return _make(cls, with_specs(options)).keep().key


def _with_keys(x: Any) -> Any:
    """Options with a key in place of each spec, which torch.compile cannot pass as a constant."""
    if isinstance(x, Spec):
        return _KEY, x.key
    return tuple([_with_keys(item) for item in x]) if type(x) is tuple else x
