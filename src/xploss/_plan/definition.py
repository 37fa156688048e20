"""The part of a loss that a plan reads: its declarations, and how to find and call its hooks."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np

from xploss._internals.dynamo import torch_is_compiling
from xploss._plan.declarations import Domain, Field, Input
from xploss._plan.request import HESSIAN, HVP, VALUE, gradient_of, operand_of
from xploss.typing import Array, Namespace

if TYPE_CHECKING:
    from xploss._plan.spec import Spec


class Definition:
    """A loss without the methods that run it."""

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target"))
    """The arrays that the loss takes, in order."""

    _declared: ClassVar[dict[str, Field]]
    _spec_class: ClassVar[type["Spec"]]

    # Set on each instance by `_assemble`. torch.compile may hash an instance before that.
    _spec: ClassVar["Spec"] = cast("Spec", None)
    _parameters: ClassVar[tuple[Any, ...]] = ()
    """The value of each of `Spec.parameters`, which include those of the losses in its fields."""
    _effective: ClassVar[list[Any]]
    """The same values, with None for one that has no effect. It is a list because torch.compile
    would take a tuple of numbers for a constant."""
    _scalars: ClassVar[list[Array | None]]
    """Each parameter that is a float, as an array of one element. torch.compile takes an array as
    an input to its graph, but a float as a constant in it. With all of them in one array, it would
    tie that array's length to any batch size that happened to equal it."""

    def domains(self) -> dict[str, Domain]:
        """A hook: for each input whose domain depends on an option, that domain."""
        return {}

    def denominator(self, xp: Namespace, *inputs: Any, **_: Any) -> Array | None:
        """A hook: what each unit counts in the mean's denominator, before its weight.

        It takes the inputs that are not predicted, and then a `Pooled` loss's `weight`. If it
        returns None, each unit counts 1.
        """
        return None

    # The base classes of `_loss/shapes.py` set these, and say what the public ones mean.

    _has_rows: ClassVar[bool] = False
    """Whether the hooks see whole rows, and not single elements."""
    _masks_elements: ClassVar[bool] = False
    """Whether a mask of the prediction's shape removes elements from within a unit."""
    _extra_arguments: ClassVar[tuple[str, ...]] = ()
    """What the hooks take after the inputs: any of `WEIGHT`, `CLASSES` and `FRAMES`."""
    weights_inside: ClassVar[bool] = False
    binary_form: ClassVar[str | None] = None
    named_axes: ClassVar[tuple[str, ...]] = ()
    compares_items: ClassVar[bool] = False
    longest_row: ClassVar[int | None] = None
    # This has no annotation, because one would fix its place in the order of a subclass's fields.
    ignore_index = cast(Any, None)

    def _declared_inputs(self) -> tuple[Input, ...]:
        """The class's inputs, as this loss's options change them."""
        domains, inputs = self.domains(), type(self).inputs
        return tuple(dataclasses.replace(x, domain=domains.get(x.name, x.domain)) for x in inputs)

    def _row_axes(self, ndim: int) -> tuple[int, ...] | None:
        """The axes within one unit, or None if each element is a unit."""
        return None

    def _options_of_sum(self) -> dict[str, Any]:
        """The options to change, so that the loss gives the numerator of its mean."""
        return {"reduction": "sum"}

    def _hook_name(self, output: str) -> str:
        """The hook that gives `output`."""
        names = {VALUE: "formula", HESSIAN: "second_derivative", HVP: "hessian_product"}
        names[gradient_of(self.inputs[0].name)] = "derivative"
        return names.get(output, f"derivative_{operand_of(output)}")

    def _writes(self, output: str) -> bool:
        """Whether a hook gives `output`, so that it need not be derived."""
        sources = ("formula", "derivative") if output in (HESSIAN, HVP) else ("formula",)
        return self._has_hook(self._hook_name(output), *sources)

    def _has_hook(self, hook: str, *sources: str) -> bool:
        """Whether the loss has the hook, and no later subclass replaces one of its `sources`.

        The sources are the hooks that it must agree with. For example, an inherited `derivative` is
        stale in a subclass that has a new `formula`.
        """
        for cls in type(self).__mro__:
            if vars(cls).keys() & {hook, *sources}:
                return vars(cls).get(hook) is not None
        return False

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        """One output for each unit, from its hook."""
        return getattr(self, self._hook_name(output))(xp, *inputs)

    def _assemble(
        self, spec: "Spec", parameters: tuple[Any, ...], fields: Mapping[str, Any]
    ) -> Self:
        is_scalar = [type(value) is float for value in parameters]
        described = list(zip(parameters, is_scalar, spec.parameters.values(), strict=True))
        derived = {
            "inputs": spec.inputs,
            "_spec": spec,
            "_parameters": parameters,
            "_effective": [None if s and x == p.neutral else x for x, s, p in described],
            "_scalars": [_as_array(x) if scalar else None for x, scalar, _ in described],
        }
        for name, value in {**fields, **derived}.items():
            object.__setattr__(self, name, value)
        return self


def _as_array(x: float) -> Array:
    if not torch_is_compiling():
        return np.array([x])
    import torch

    # Of all the ways to make an array, only a product leaves the float a variable of the graph.
    return torch.ones(1, dtype=torch.float64, device="cpu") * x
