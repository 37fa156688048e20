"""The base class of every loss, and its public methods."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, cast, dataclass_transform, get_args

import numpy as np

from xploss._backends import backend_of
from xploss._backends.protocol import HESSIAN, HVP, TOTAL_WEIGHT, VALUE, Request, gradient_of
from xploss._core.domains import Domain
from xploss._core.fields import (
    Input,
    Option,
    Parameter,
    declarations,
    inherit_declarations,
    option,
    param,
)
from xploss._core.out import run_into
from xploss._core.spec import Spec
from xploss.typing import Array, Namespace, Reduction

_subclass_observers: list[Callable[[type["Loss"]], None]] = []


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(param, option))
class _Declarative:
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
    To write a loss, subclass `Residual`, `Agreement`, `Pointwise`, `Rowwise`, `Multiclass` or
    `Pooled`.
    """

    reduction: Reduction = option(default="mean", choices=get_args(Reduction), kw_only=True)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target"))
    """The arrays that the loss takes, in order."""

    _declared: ClassVar[dict[str, Parameter | Option]]

    # Set on each instance by `_assemble`. torch.compile may hash one before that.
    _spec: ClassVar[Spec] = cast(Spec, None)
    _parameters: ClassVar[tuple[Any, ...]] = ()
    _effective: ClassVar[tuple[Any, ...]]
    """The parameters, with None for one at its neutral value."""
    _is_scalar: ClassVar[tuple[bool, ...]]
    _scalars: ClassVar[np.ndarray]
    """torch.compile takes an array as an input to its graph, but a float as a constant in it."""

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
        """The gradient for the first input, or for the one that `wrt` names.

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
        (total,) = self._spec.summing().bind(self._parameters)._run((VALUE,), operands, None)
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
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            raise TypeError(
                f"{cls.__name__} takes the inputs {', '.join(names)}, but was given "
                f"{len(inputs)} by position and {list(named) or 'none'} by name. "
                "Pass sample_weight and where by name."
            )
        return (*inputs, *(named[name] for name in names[len(inputs) :]))

    def domains(self) -> dict[str, Domain]:
        """A hook: the domains, by input, that this loss's options set in place of the class's."""
        return {}

    # How the core reaches the hooks. The classes in `shapes` fill these in.

    _has_rows: ClassVar[bool] = False
    """Whether the hooks see whole rows."""
    _masks_elements: ClassVar[bool] = False
    """Whether a mask of the prediction's shape removes elements from a unit."""
    _pools: ClassVar[bool] = False
    """Whether the hooks take each element's weight as a last argument."""
    _takes_class_target: ClassVar[bool] = False
    """Whether the hooks take the target as a `ClassTarget`."""
    weights_inside: ClassVar[bool] = False
    class_term_count: ClassVar[int] = 0
    # Without annotations, which would fix their place among a subclass's fields.
    class_weight = cast(Any, None)
    ignore_index = cast(Any, None)

    def _row_axes(self, ndim: int) -> tuple[int, ...] | None:
        """The axes within one unit, or None if each element is a unit."""
        return None

    def _hook_name(self, output: str) -> str:
        """The hook without which `output` cannot be computed."""
        names = {gradient_of(item.name): f"derivative_{item.name}" for item in self.inputs[1:]}
        names[gradient_of(self.inputs[0].name)] = "derivative"
        product = "hessian_product" if self._has_rows else "second_derivative"
        return {VALUE: "formula", HESSIAN: "second_derivative", HVP: product, **names}[output]

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        """One output for each unit, before weights and reduction."""
        return getattr(self, self._hook_name(output))(xp, *inputs)

    def _nan_witnesses(self, xp: Namespace, *inputs: Array) -> dict[str, Array | None]:
        """For an input, a per-unit value of the formula's own that is NaN whenever the input is.

        It saves the core a search of that input. None says that none is needed.
        """
        return {}

    def _counts_class_weights(self, labels: bool) -> bool:
        """Whether `class_weight` enters the mean's denominator."""
        return True

    _rescaled_by: ClassVar[str | None] = None
    """A parameter that multiplies each unit but not the mean's denominator, as torch's `weight`."""

    # Construction and storage

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._declared = declarations(cls)
        for observer in _subclass_observers:
            observer(cls)

    def __post_init__(self) -> None:
        cls = type(self)
        options: list[Any] = []
        parameters: list[Any] = []
        for name, declared in cls._declared.items():
            value = declared.clean(f"{cls.__name__}: {name}", getattr(self, name))
            (parameters if isinstance(declared, Parameter) else options).append(value)
        self._assemble(Spec.of(cls, tuple(options)), tuple(parameters))

    def _assemble(self, spec: Spec, parameters: tuple[Any, ...]) -> Self:
        is_scalar = tuple([type(value) is float for value in parameters])
        described = list(zip(parameters, is_scalar, spec.parameters.values(), strict=True))
        derived = {
            "_spec": spec,
            "_parameters": parameters,
            "_effective": tuple([None if s and x == p.neutral else x for x, s, p in described]),
            "_is_scalar": is_scalar,
            "_scalars": np.array([x if scalar else 0.0 for x, scalar, _ in described]),
        }
        fields = {**spec.options, **dict(zip(spec.parameters, parameters, strict=True))}
        for name, value in {**fields, **derived}.items():
            object.__setattr__(self, name, value)
        if domains := self.domains():
            inputs = (
                dataclasses.replace(x, domain=domains.get(x.name, x.domain)) for x in self.inputs
            )
            object.__setattr__(self, "inputs", tuple(inputs))
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments and nothing else, so that any later release can load them."""
        values = {name: getattr(self, name) for name in self._declared}
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}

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
            (np.shape(value), *np.ravel(value).tolist())
            if isinstance(value, float | np.ndarray)
            else id(value)
            for value in self._parameters
        )

    def __repr__(self) -> str:
        state = self.__getstate__()
        fields = sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))
        settings = ", ".join(f"{field.name}={state[field.name]!r}" for field in fields)
        return f"{type(self).__name__}({settings})"


def observe_subclasses(observer: Callable[[type[Loss]], None]) -> None:
    """Calls `observer` once with every loss class, whether it exists or is defined later."""
    classes: list[type[Loss]] = [Loss]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        observer(cls)
    _subclass_observers.append(observer)
