"""The base class of every loss, and its public methods."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, dataclass_transform, get_args

import numpy as np

from xploss._backends import as_graph_inputs, backend_of
from xploss._backends.labelled import axes_of, source_of
from xploss._backends.protocol import Backend
from xploss._loss.fields import clean, declarations, inherit_declarations, option, param
from xploss._loss.out import run_into
from xploss._plan.declarations import Parameter
from xploss._plan.definition import Definition, keeping_only_fields
from xploss._plan.request import HESSIAN, HVP, TOTAL_WEIGHT, VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss.typing import Array, Reduction

if TYPE_CHECKING:
    from xploss._loss.sums import Sum

_subclass_observers: list[Callable[[type["Loss"]], None]] = []


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(param, option))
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

    def __call__(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> Array:
        """The value of the loss."""
        operands = self._operands(inputs, named, sample_weight, where)
        return backend_of(operands[0]).run(self, (VALUE,), operands)[0]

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
        return backend_of(operands[0]).run(self, (HVP,), operands)[0]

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
        # Without the parameters, which are operands. torch.compile would fix their values.
        summing = object.__new__(type(self))
        object.__setattr__(summing, "_scalars", self._scalars)
        object.__setattr__(summing, "_spec", self._spec.summing())
        (total,) = backend_of(operands[0]).run(summing, (VALUE,), operands)
        return total, *self._run((TOTAL_WEIGHT,), operands, None)

    def explain(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> str:
        """Says which path would compute the value and gradient for these inputs, and why."""
        operands = self._operands(inputs, named, sample_weight, where)
        differentiable = self.inputs[0].name in self._spec.closed_forms
        request = (VALUE, *self._gradients(None)) if differentiable else (VALUE,)
        return (
            f"{self._spec.name} runs as {backend_of(operands[0]).explain(self, request, operands)}."
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some parameters or options changed."""
        return dataclasses.replace(self, **changes)

    def __add__(self, other: "Loss") -> "Sum":
        return _sum((self, other), (1.0, 1.0)) if isinstance(other, Loss) else NotImplemented

    def __radd__(self, other: int) -> Self:
        return self if type(other) is int and other == 0 else NotImplemented  # where `sum` starts

    def __sub__(self, other: "Loss") -> "Sum":
        return _sum((self, other), (1.0, -1.0)) if isinstance(other, Loss) else NotImplemented

    def __mul__(self, coefficient: Array) -> "Sum":
        return NotImplemented if isinstance(coefficient, Loss) else _sum((self,), (coefficient,))

    __rmul__ = __mul__
    __array_ufunc__ = None  # or an array on the left would make an array of losses

    def __truediv__(self, divisor: Array) -> "Sum":
        return self * (1 / divisor)

    def __neg__(self) -> "Sum":
        return self * -1.0

    def _run_on(self, backend: Backend, request: Request, operands: Operands) -> tuple[Array, ...]:
        return backend.run(self, request, operands)

    def _run(self, request: Request, operands: tuple[Any, ...], out: Any) -> tuple[Array, ...]:
        if out is None:
            return backend_of(operands[0]).run(self, request, operands)
        return run_into(self, request, operands, out)

    def _gradients(self, wrt: str | Sequence[str] | None) -> Request:
        if wrt is None:
            return self._spec.first_gradient
        return tuple(gradient_of(name) for name in ((wrt,) if isinstance(wrt, str) else wrt))

    def _operands(
        self,
        inputs: tuple[Array, ...],
        named: dict[str, Array],
        sample_weight: Array | None,
        where: Array | None,
        vector: Array | None = None,
    ) -> tuple[Array | None, ...]:
        """Everything that a call depends on, in the order of `Spec.operand_names`."""
        return (
            *self._all_inputs(inputs, named),
            *self._effective,
            sample_weight,
            where,
            vector,
            None,
        )

    @classmethod
    def _all_inputs(cls, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        if not named and len(inputs) == len(cls.inputs):
            return inputs
        names = [item.name for item in cls.inputs]
        if "wrt" in named and "wrt" not in names:
            raise TypeError(
                f"{cls.__name__}: only grad and value_and_grad take wrt. Second derivatives are "
                f"for the first input, {names[0]}."
            )
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            raise TypeError(
                f"{cls.__name__} takes the inputs {', '.join(names)}, but was given "
                f"{len(inputs)} by position and {list(named) or 'none'} by name. "
                "Pass sample_weight and where by name."
            )
        return (*inputs, *(named[name] for name in names[len(inputs) :]))

    # Construction and storage

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._declared = declarations(cls)
        if "__post_init__" in vars(cls):
            cls.__post_init__ = keeping_only_fields(cls.__post_init__)  # type: ignore[assignment, method-assign]
        for observer in _subclass_observers:
            observer(cls)

    def __post_init__(self) -> None:
        cls = type(self)
        options: list[Any] = []
        parameters: list[Any] = []
        for name, declared in cls._declared.items():
            value = clean(declared, f"{cls.__name__}: {name}", getattr(self, name))
            (parameters if isinstance(declared, Parameter) else options).append(value)
        self._assemble(Spec.of(cls, tuple(options)), tuple(parameters))
        object.__setattr__(self, "_scalars", as_graph_inputs(self._scalars))

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments and nothing else, so that any later release can load them."""
        return {name: _stored(getattr(self, name)) for name in self._declared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Loss):
            return NotImplemented
        return self._spec is other._spec and self._comparable() == other._comparable()

    def __hash__(self) -> int:
        return hash((self._spec, self._comparable()))

    def _comparable(self) -> tuple[Any, ...]:
        # A framework's array may be traced or trained, so it equals only itself.
        return tuple(
            (np.shape(value), *np.ravel(value).tolist(), *_label_key(value))
            if isinstance(value, float | np.ndarray)
            else id(value)
            for value in self._parameters
        )

    def __repr__(self) -> str:
        state = self.__getstate__()
        fields = sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
        settings = ", ".join(f"{field.name}={state[field.name]!r}" for field in fields)
        return f"{type(self).__name__}({settings})"


def _sum(terms: Sequence[Loss], coefficients: Sequence[Array]) -> "Sum":
    from xploss._loss.sums import Sum  # a subclass, so it cannot be imported sooner

    return Sum(terms, coefficients)


def _label_key(value: Any) -> list[tuple[Any, ...]]:
    axes = () if (source := source_of(value)) is None else axes_of(source)
    return [(kind, *(() if labels is None else labels)) for kind, labels in axes]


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
