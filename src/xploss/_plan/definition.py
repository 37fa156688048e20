"""The part of a loss that a plan reads: its declarations, and the way to its hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np

from xploss._plan.declarations import Domain, Input, Option, Parameter
from xploss._plan.request import HESSIAN, HVP, VALUE, gradient_of
from xploss.typing import Array, Namespace

if TYPE_CHECKING:
    from xploss._plan.spec import Spec


class Definition:
    """A loss without the methods that run it."""

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target"))
    """The arrays that the loss takes, in order."""

    _declared: ClassVar[dict[str, Parameter | Option]]

    # Set on each instance by `_assemble`. torch.compile may hash one before that.
    _spec: ClassVar["Spec"] = cast("Spec", None)
    _parameters: ClassVar[tuple[Any, ...]] = ()
    _effective: ClassVar[list[Any]]
    """The parameters, with None for one at its neutral value. torch.compile would take a tuple of
    numbers for a constant."""
    _scalars: ClassVar[list[Array | None]]
    """Each parameter that is a float, as an array of one element. torch.compile takes an array as
    an input to its graph, but a float as a constant in it. With all of them in one array, it would
    tie that array's length to any batch size that happened to equal it."""

    def domains(self) -> dict[str, Domain]:
        """A hook: the domains, by input, that this loss's options set in place of the class's."""
        return {}

    def denominator(self, xp: Namespace, *inputs: Any, **_: Any) -> Array | None:
        """A hook: what each unit counts in the mean's denominator, before its weight. None is 1.

        It takes the inputs that are not predicted, and then a `Pooled` loss's `weight`.
        """
        return None

    # How a plan reaches the hooks. The shapes of loss fill these in.

    _has_rows: ClassVar[bool] = False
    """Whether the hooks see whole rows."""
    _masks_elements: ClassVar[bool] = False
    """Whether a mask of the prediction's shape removes elements from a unit."""
    _pools: ClassVar[bool] = False
    """Whether the hooks take each element's weight as a last argument."""
    _has_frames: ClassVar[bool] = False
    """Whether a row is a run of equal frames, beside which each other array has its own row."""
    _takes_class_target: ClassVar[bool] = False
    """Whether the hooks take the target as a `ClassTarget`."""
    _takes_places: ClassVar[bool] = False
    """Whether the hooks take, after the weight, each element's place along `class_axis`."""
    weights_inside: ClassVar[bool] = False
    binary_form: ClassVar[str | None] = None
    named_axes: ClassVar[tuple[str, ...]] = ()
    # Without an annotation, which would fix its place among a subclass's fields.
    ignore_index = cast(Any, None)

    def _row_axes(self, ndim: int) -> tuple[int, ...] | None:
        """The axes within one unit, or None if each element is a unit."""
        return None

    def _misfit(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """What is wrong with the shapes of the given arrays, beyond what their declarations say."""
        return None

    def _faults(self, xp: Namespace, *inputs: Array) -> list[tuple[str, Array, str]]:
        """For a loss with frames: an input's name, where it is wrong, and the rule it breaks."""
        return []

    def _options_of_sum(self) -> dict[str, Any]:
        """The options that change, to give the numerator of its mean."""
        return {"reduction": "sum"}

    def _hook_name(self, output: str) -> str:
        """The hook that gives `output`."""
        names = {VALUE: "formula", HESSIAN: "second_derivative", HVP: "hessian_product"}
        names[gradient_of(self.inputs[0].name)] = "derivative"
        return names.get(output, output.replace(gradient_of(""), "derivative_", 1))

    def _writes(self, output: str) -> bool:
        """Whether a hook gives `output`, so that it need not be derived."""
        sources = ("formula", "derivative") if output in (HESSIAN, HVP) else ("formula",)
        return self._has_hook(self._hook_name(output), *sources)

    def _has_hook(self, hook: str, *sources: str) -> bool:
        """Whether it has the hook, and no subclass has since replaced what that was written for."""
        for cls in type(self).__mro__:
            if vars(cls).keys() & {hook, *sources}:
                return vars(cls).get(hook) is not None
        return False

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        """One output for each unit, from its hook."""
        return getattr(self, self._hook_name(output))(xp, *inputs)

    @classmethod
    def _operands_for(
        cls, options: Mapping[str, Any]
    ) -> tuple[tuple[Input, ...], dict[str, Parameter]]:
        """The inputs and the parameters that it has with these options."""
        return cls.inputs, {k: v for k, v in cls._declared.items() if isinstance(v, Parameter)}

    def _assemble(self, spec: "Spec", parameters: tuple[Any, ...]) -> Self:
        is_scalar = [type(value) is float for value in parameters]
        described = list(zip(parameters, is_scalar, spec.parameters.values(), strict=True))
        derived = {
            "_spec": spec,
            "_parameters": parameters,
            "_effective": [None if s and x == p.neutral else x for x, s, p in described],
            "_scalars": [np.array([x]) if scalar else None for x, scalar, _ in described],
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


def keeping_only_fields(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps a subclass's `__post_init__`. The hooks would not see anything that it set."""

    def checked(loss: Definition) -> None:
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
            if name not in rebuilt or (name in loss._declared and value is not rebuilt[name]):
                raise _lost(loss, repr(name))

    return checked


def _lost(loss: Definition, name: str) -> TypeError:
    return TypeError(
        f"{type(loss).__name__}.__post_init__ sets {name}, which the formula would not see, since "
        "a loss is rebuilt from its fields alone. Compute it in a property."
    )
