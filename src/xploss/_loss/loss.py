"""The base class of every loss, and its public methods."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform, get_args

import numpy as np

from xploss._backends import Backend, as_graph_inputs, backend_of
from xploss._backends import numpy as numpy_backend
from xploss._backends.blocks import IN_BLOCKS
from xploss._backends.labelled import axes_of, is_labelled, source_of
from xploss._loss.fields import clean, declarations, inherit_declarations, nested, option, param
from xploss._loss.labelled import run_labelled, without_labels
from xploss._loss.out import run_into
from xploss._plan import HESSIAN, HVP, TOTAL_WEIGHT, VALUE, Definition, Operands, Request, Spec
from xploss._plan.declarations import Option, Parameter
from xploss._plan.request import gradient_of
from xploss.typing import Array, Reduction

if TYPE_CHECKING:
    from xploss._loss.sums import Sum

_subclass_observers: list[Callable[[type["Loss"]], None]] = []


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(param, option, nested)
)
class _Declarative(Definition):
    """Makes each subclass a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        inherit_declarations(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)


class Loss(_Declarative):
    """An immutable loss function with closed-form derivatives.

    Every method takes the inputs of the loss, which are `pred, target` unless it says otherwise, by
    position or by name. It also takes these:

    - `sample_weight`: a weight for each unit, aligned with the units' leading axes.
    - `where`: a mask aligned in the same way. A unit where it is false adds nothing.

    Derivatives are those of the reduced value, or of the sum if `reduction` is `"none"`.
    Losses can be added and scaled, as in `a + 0.5 * b`, which gives a `Sum`.
    To write a loss, subclass `Residual`, `Agreement`, `Pointwise`, `Rowwise`, `Multiclass` or
    `Pooled`.
    """

    reduction: Reduction = option(default="mean", choices=get_args(Reduction), kw_only=True)

    _spec_class: ClassVar[type[Spec]] = Spec
    _sum_class: ClassVar[type["Sum"]]
    """The class that the operators make. It is a subclass, so `sums.py` sets this later."""
    _former_names: ClassVar[Mapping[str, str]] = {}
    """For a field that earlier releases stored under another name, today's name."""

    def __call__(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> Array:
        """The value of the loss."""
        operands = self._operands(inputs, named, sample_weight, where)
        return self._run((VALUE,), operands)[0]

    def grad(
        self,
        *inputs: Array,
        wrt: str | Sequence[str] | None = None,
        sample_weight: Array | None = None,
        where: Array | None = None,
        out: Array | tuple[Array, ...] | None = None,
        **named: Array,
    ) -> Array:
        """The gradient for the first input, or for the input or parameter that `wrt` names.

        If `wrt` is a tuple of names, the result is a tuple of gradients. They are written into
        `out` if that is given, which must have their shapes and dtypes.
        """
        operands = self._operands(inputs, named, sample_weight, where)
        grads = self._run(self._gradients(wrt), operands, out)
        return grads[0] if wrt is None or isinstance(wrt, str) else grads

    def value_and_grad(
        self,
        *inputs: Array,
        wrt: str | Sequence[str] | None = None,
        sample_weight: Array | None = None,
        where: Array | None = None,
        out: Array | tuple[Array, ...] | None = None,
        **named: Array,
    ) -> tuple[Array, Array]:
        """The value and what `grad` returns, in one pass. `out` is for the gradient."""
        operands = self._operands(inputs, named, sample_weight, where)
        results = self._run((VALUE, *self._gradients(wrt)), operands, out)
        return results[0], results[1] if wrt is None or isinstance(wrt, str) else results[1:]

    def grad_and_hessian(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        out: Array | tuple[Array, ...] | None = None,
        **named: Array,
    ) -> tuple[Array, Array]:
        """The gradient and the exact diagonal of the Hessian, for the first input.

        `out` is a pair of arrays.
        """
        operands = self._operands(inputs, named, sample_weight, where)
        grad, hessian = self._run((*self._gradients(None), HESSIAN), operands, out)
        return grad, hessian

    def hvp(
        self,
        *inputs: Array,
        vector: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> Array:
        """The exact product of the first input's Hessian with `vector`, which has its shape."""
        operands = self._operands(inputs, named, sample_weight, where, vector)
        return self._run((HVP,), operands)[0]

    def sum_and_weight(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> tuple[Array, Array]:
        """The numerator and the denominator of the mean, or of the `"batchmean"` if that is set.

        Add each up over batches or ranks and divide, to get the exact mean of all the data.
        """
        operands = self._operands(inputs, named, sample_weight, where)
        if self._pools_the_batch:
            raise ValueError(
                f"{self._spec.name} pools the whole batch, so sums over batches do not give its "
                "value for all the data. Take one value for each sample, with `axis` or with "
                "batch=False. For the RMSE, accumulate MSELoss and take the root."
            )
        (weight,) = self._run((TOTAL_WEIGHT,), operands)
        (total,) = self._view_as(self._spec.summing(), self._scalars)._run((VALUE,), operands)
        return total, weight

    def explain(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> str:
        """Says which path would compute the value and gradient for these inputs, and why."""
        loss, operands = self, self._operands(inputs, named, sample_weight, where)
        if backend_of(operands[0]) is numpy_backend and is_labelled(type(operands[0])):
            loss, operands = without_labels(self, operands)
        return loss._explain_call(operands)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed.

        A setting that is not among its own fields goes to each loss in those fields that has it.
        """
        if unknown := [name for name in changes if name not in self._replaceable_settings()]:
            raise TypeError(f"{self._spec.name} has no setting {unknown[0]!r}.")
        own = {name: changes.pop(name, getattr(self, name)) for name in self._declared}

        def changed(x: Any) -> Any:
            if not isinstance(x, Loss):
                return x
            return x.replace(**{k: changes[k] for k in changes.keys() & x._replaceable_settings()})

        for name in self._nested_fields() if changes else ():
            x = own[name]
            own[name] = [*map(changed, x)] if isinstance(x, list | tuple) else changed(x)
        return type(self)(**own)

    def __add__(self, other: "Loss") -> "Sum":
        return self._sum_class((self, other), (1, 1)) if isinstance(other, Loss) else NotImplemented

    def __radd__(self, other: int) -> Self:
        return self if type(other) is int and other == 0 else NotImplemented  # `sum` starts at 0

    def __sub__(self, other: "Loss") -> "Sum":
        return self + -other if isinstance(other, Loss) else NotImplemented

    def __mul__(self, factor: Array) -> "Sum":
        return NotImplemented if isinstance(factor, Loss) else self._sum_class((self,), (factor,))

    __rmul__ = __mul__
    __array_ufunc__ = None  # or an array on the left would make an array of losses

    def __truediv__(self, divisor: Array) -> "Sum":
        return self * (1 / divisor)

    def __neg__(self) -> "Sum":
        return self * -1.0

    # Running

    def _run_on(self, backend: Backend, request: Request, operands: Operands) -> tuple[Array, ...]:
        return backend.run(self, request, operands)

    def _run(self, request: Request, operands: Operands, out: Any = None) -> tuple[Array, ...]:
        backend = backend_of(pred := operands[0])
        if type(pred) is not np.ndarray and backend is numpy_backend and is_labelled(type(pred)):
            return run_labelled(self, request, operands, out)
        if out is None:
            return self._run_on(backend, request, operands)
        return run_into(self, request, operands, out)

    def _explain_call(self, operands: Operands) -> str:
        spec = self._spec
        request = (VALUE, *spec.first_gradient * (spec.input_names[0] in spec.closed_forms))
        backend = backend_of(operands[0])
        way = backend.explain(self, request, operands) if spec.has_plan else IN_BLOCKS
        return f"{' + '.join(term.name for _, term, _ in spec.terms(''))} runs as {way}."

    @staticmethod
    def _view_as(spec: Spec, scalars: list[Array | None]) -> Any:
        """A stand-in for a loss, with only what a backend reads. The operands have the parameters.

        A whole loss would not do, because torch.compile would fix the values of its parameters.
        """
        view = object.__new__(spec.cls)
        object.__setattr__(view, "_spec", spec)
        object.__setattr__(view, "_scalars", scalars)
        return view

    def _gradients(self, wrt: str | Sequence[str] | None) -> Request:
        if wrt is None:
            return self._spec.first_gradient
        names = (wrt,) if isinstance(wrt, str) else wrt
        request = tuple([gradient_of(self._spec.full_name(name)) for name in names])
        if len(set(request)) < len(request):
            raise ValueError(f"{self._spec.name}: wrt is {wrt!r}, which names one thing twice.")
        return request

    def _operands(
        self,
        inputs: tuple[Array, ...],
        named: dict[str, Array],
        sample_weight: Array | None,
        where: Array | None,
        vector: Array | None = None,
    ) -> tuple[Array | None, ...]:
        """Everything that a call depends on, in the order of `Spec.operand_names`."""
        given = self._all_inputs(inputs, named)
        return (*given, *self._effective, sample_weight, where, vector, None)

    def _all_inputs(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        if not named and len(inputs) == len(self.inputs):
            return inputs
        owner, names = self._spec.name, self._spec.input_names
        if "wrt" in named and "wrt" not in names:
            raise TypeError(
                f"{owner}: only grad and value_and_grad take wrt. Second derivatives are for the "
                f"first input, {names[0]}."
            )
        rest = self.inputs[len(inputs) :]
        missing = [x.name for x in rest if x.name not in named and not x.optional]
        if missing or len(inputs) > len(names) or not {*named} <= {x.name for x in rest}:
            takes = ", ".join(x.name + " (optional)" * x.optional for x in self.inputs)
            raise TypeError(
                f"{owner} takes the inputs {takes}, but was given {len(inputs)} by position and "
                f"{list(named) or 'none'} by name. Pass sample_weight and where by name."
            )
        return (*inputs, *[named.get(x.name) for x in rest])

    # The tree of losses

    @property
    def _summed_losses(self) -> Sequence["Loss"]:
        """The terms of this loss without their coefficients. Only a `Sum` has several."""
        return (self,)

    @property
    def _pools_the_batch(self) -> bool:
        return False

    def _nested_fields(self) -> list[str]:
        return [k for k, x in self._declared.items() if not isinstance(x, Option | Parameter)]

    def _replaceable_settings(self) -> dict[str, Any]:
        """What `replace` takes: its own fields, and the settings of the losses in them."""
        fields = {name: getattr(self, name) for name in self._declared}
        found: dict[str, Any] = {}
        for x in [fields[name] for name in self._nested_fields()]:
            for item in x if isinstance(x, tuple) else [x]:
                found |= item._replaceable_settings() if isinstance(item, Loss) else {}
        return found | fields

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        """The loss with these fields, unchecked, since a check would read a tensor off its GPU."""
        spec, parameters = Spec.flatten(cls, fields)
        return object.__new__(cls)._assemble(spec, parameters, fields)

    def _with_fields(self, **changes: Any) -> Self:
        """As `replace`, unchecked and for its own fields alone."""
        return self._from_fields(**{k: changes.get(k, getattr(self, k)) for k in self._declared})

    # Construction and storage

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._declared = declarations(cls)
        if "__post_init__" in vars(cls):
            cls.__post_init__ = _keeping_only_fields(cls.__post_init__)  # type: ignore[assignment, method-assign]
        for observer in _subclass_observers:
            observer(cls)

    def __post_init__(self) -> None:
        cls = type(self)
        fields = {
            k: clean(x, f"{cls.__name__}: {k}", getattr(self, k)) for k, x in cls._declared.items()
        }
        fields = self._fields_to_store(fields)
        self._assemble(*Spec.flatten(cls, fields), fields)
        object.__setattr__(self, "_scalars", as_graph_inputs(self._scalars))

    def _fields_to_store(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields to store, after each has been checked alone.

        A subclass overrides this if its fields depend on each other.
        """
        return fields

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments and nothing else, so that any later release can load them."""
        return {name: _stored(getattr(self, name)) for name in self._declared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **{self._former_names.get(k, k): x for k, x in state.items()})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Loss):
            return NotImplemented
        ours, theirs = ([*map(comparable, x._parameters)] for x in (self, other))
        return self._spec is other._spec and ours == theirs

    def __hash__(self) -> int:
        return hash((self._spec, tuple([comparable(x) for x in self._parameters])))

    def __repr__(self) -> str:
        state = self.__getstate__()
        fields = sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
        settings = ", ".join(f"{field.name}={state[field.name]!r}" for field in fields)
        return f"{type(self).__name__}({settings})"


def _keeping_only_fields(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps a subclass's `__post_init__`, to refuse attributes that the hooks would not see."""

    def checked(loss: Loss) -> None:
        try:
            post_init(loss)
        except dataclasses.FrozenInstanceError as error:
            raise _lost(loss, str(error).split()[-1]) from None
        if loss._spec is None:
            raise TypeError(
                f"{type(loss).__name__}.__post_init__ must call super().__post_init__()."
            )
        rebuilt = vars(loss._spec.bind(loss._parameters))
        for name, value in vars(loss).items():
            if name not in rebuilt:
                raise _lost(loss, repr(name))
            # Equal options share one spec, so an option need not come back as the same object.
            declared, is_other = loss._declared.get(name), value is not rebuilt[name]
            differs = isinstance(declared, Option) and is_other and value != rebuilt[name]
            if differs or (isinstance(declared, Parameter) and is_other):
                raise _lost(loss, repr(name))

    return checked


def _lost(loss: Loss, name: str) -> TypeError:
    return TypeError(
        f"{type(loss).__name__}.__post_init__ sets {name}, which the formula would not see, since "
        "a loss is rebuilt from its fields alone. Compute it in a property."
    )


def comparable(value: Any) -> Any:
    """A hashable form of a parameter. A framework's array may change, so it equals only itself."""
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, float) else (id(value),)
    axes = () if (source := source_of(value)) is None else axes_of(source)
    labels = [(kind, *(() if names is None else names)) for kind, names in axes]
    return value.shape, (value + 0.0).tobytes(), *labels  # adding 0 turns −0 into 0


def _stored(value: Any) -> Any:
    if (source := source_of(value)) is not None:
        return source
    return value.tolist() if isinstance(value, np.ndarray) else value


def observe_subclasses(observer: Callable[[type[Loss]], None]) -> None:
    """Calls `observer` once with every loss class, whether it exists or is defined later."""
    classes: list[type[Loss]] = [Loss]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        observer(cls)
    _subclass_observers.append(observer)
