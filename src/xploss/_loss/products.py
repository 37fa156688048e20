"""The base class of the losses of a matrix product, which is only ever held in blocks of rows."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

from xploss._backends import backend_of, blocks
from xploss._backends.blocks.loop import InBlocks
from xploss._backends.host import as_numpy
from xploss._backends.labelled import _check_order, axes_of, is_labelled
from xploss._backends.protocol import Backend
from xploss._loss.fields import integer, option
from xploss._loss.loss import Loss
from xploss._loss.out import run_into
from xploss._plan.request import TOTAL_WEIGHT, VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec, named
from xploss.typing import Array


def _block_size(value: Any) -> int | None:
    if value is not None and integer(value) < 1:
        raise ValueError("must be at least 1")
    return None if value is None else integer(value)


class OfProducts(Loss, InBlocks):
    """A loss that gives `_compute` in place of a formula."""

    block_size: int | None = option(default=None, convert=_block_size, kw_only=True)

    _unpaired: ClassVar[tuple[str, ...]] = ()
    """The inputs whose first axis is not that of the samples."""

    def __call__(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> Array:
        return self._run((VALUE,), self._operands(inputs, named, sample_weight, where), None)[0]

    def sum_and_weight(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> tuple[Array, Array]:
        operands = self._operands(inputs, named, sample_weight, where)
        (weight,) = self._run((TOTAL_WEIGHT,), operands, None)
        return self.replace(reduction="sum")._run((VALUE,), operands, None)[0], weight

    def hvp(self, *inputs: Array, **keywords: Array) -> NoReturn:
        """Not available: torch and JAX can differentiate the gradient."""
        raise NotImplementedError(
            f"{self._spec.name} has no closed form for its second derivatives. Differentiate its "
            "gradient with torch or JAX."
        )

    grad_and_hessian = hvp

    def explain(self, *inputs: Array, **keywords: Array) -> str:
        """Says how it runs, which is the same for all inputs."""
        return (
            f"{self._spec.name} runs as a loop over blocks of rows, with the array library's "
            "matrix products around the loss of each block."
        )

    def _run_on(self, backend: Backend, request: Request, operands: Operands) -> tuple[Array, ...]:
        plain = all(x is None or type(x) is float or hasattr(x, "device") for x in operands)
        return blocks.run(backend, self, request, operands if plain else self._unlabelled(operands))

    def _run(self, request: Request, operands: Operands, out: Any) -> tuple[Array, ...]:
        if out is None:
            return self._run_on(backend_of(operands[0]), request, operands)
        return run_into(self, request, operands, out)

    def _unlabelled(self, operands: Operands) -> Operands:
        spec = self._spec
        labelled = {k: x for k, x in named(spec, operands).items() if is_labelled(type(x))}
        others = (*self._unpaired, *spec.parameters)
        for a, b in itertools.combinations([name for name in labelled if name not in others], 2):
            _check_rows(f"{spec.name}: {a} and {b}", labelled[a], labelled[b])
        return tuple(
            as_numpy(x, f"{spec.name}: {name}") if name in labelled else x
            for name, x in zip(spec.operand_names, operands, strict=True)
        )


def _check_rows(names: str, a: Any, b: Any) -> None:
    """Two labelled containers are paired by position, so their labels must not say otherwise."""
    ours, theirs = (getattr(type(x), "dims", None) and x.dims for x in (a, b))
    if ours and theirs and any(ours.index(x) != theirs.index(x) for x in {*ours} & {*theirs}):
        raise ValueError(f"{names} have the dimensions {ours} and {theirs}. Transpose one.")
    _check_order(names, *(dict(enumerate(axes_of(x)[:1])) for x in (a, b)))


def refuse_products(tool: str, *losses: Loss) -> None:
    """For a tool that needs one formula of arrays that are paired element by element."""
    for loss in (term for x in losses for term in getattr(x, "terms", [x])):
        if isinstance(loss, OfProducts):
            raise TypeError(
                f"{tool} does not take {loss._spec.name}, which runs a matrix product. For a "
                "LinearHead, give it the head's .loss."
            )


def differentiated(spec: Spec, request: Request, possible: Sequence[str]) -> tuple[str, ...]:
    """The inputs whose gradients are requested."""
    prefix = gradient_of("")
    names = tuple(output.removeprefix(prefix) for output in request if output.startswith(prefix))
    for name in set(names) - set(possible):
        raise ValueError(f"{spec.name}: wrt is {name!r}, but must be among {tuple(possible)}.")
    return names
