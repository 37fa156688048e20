"""Turns losses of a whole matrix product into a job for the loop."""

import math
from collections.abc import Mapping, Sequence

from xploss._backends.blocks.loop import Arrays, Job, Library, Names, Product, Term, dtype_name
from xploss._plan.layout import Layout
from xploss._plan.programs import as_divisor
from xploss._plan.request import TOTAL_WEIGHT
from xploss._plan.spec import Spec
from xploss._plan.stage import SCALAR, ArrayInfo, Shape
from xploss.typing import Array


class Scores:
    """Products whose rows may have any leading axes, and the losses that are taken of them."""

    def __init__(
        self,
        library: Library,
        products: Sequence[Product],
        arrays: Arrays,
        block_size: int | None,
    ) -> None:
        self._library, self._products, self._block_size = library, tuple(products), block_size
        self._given = arrays
        self._arrays: Arrays = {}
        self._terms: list[Term] = []
        self._by_rows = {product.left: None for product in products}
        self._lead = tuple(arrays[products[0].left].shape[:-1])
        self._dtype = library.working_dtype(arrays[products[0].left])
        self._stand_ins = {}
        for name, left, right, bias in products:
            self._arrays |= {x: arrays[x] for x in (right, bias) if x}
            self._arrays[left] = self._flat(arrays[left], len(self._lead))
            shape = (*arrays[left].shape[:-1], arrays[right].shape[0])
            self._stand_ins[name] = library.xp.broadcast_to(self._ones(()), shape)

    def total_weight(self, spec: Spec, names: Mapping[str, str]) -> Array:
        """The denominator of a loss. `names` has the array or product for each of its operands."""
        arrays = self._given | self._stand_ins
        operands = tuple(arrays.get(names.get(name, "")) for name in spec.operand_names)
        return self._library.total_weight(spec, (TOTAL_WEIGHT,), operands)

    def add(
        self, spec: Spec, names: Mapping[str, str], coefficient: Array = 1.0, output: int = 0
    ) -> None:
        """Adds a loss to an output."""
        xp, arrays = self._library.xp, self._given | self._stand_ins
        names = {operand: name for operand, name in names.items() if name in arrays}
        layout = Layout(spec.template, {k: _describe(arrays[name]) for k, name in names.items()})
        self._check(spec, layout, names)
        for operand, name in names.items():
            if name not in self._stand_ins:
                self._place(name, layout.axes[operand], is_parameter=operand in spec.parameters)

        factor, reduction = self._ones(()) * coefficient, spec.options["reduction"]
        if reduction in ("mean", "batchmean"):
            factor = factor / as_divisor(xp, self.total_weight(spec, names))
        self._arrays[key := f"_factor_{len(self._terms)}"] = xp.astype(
            xp.reshape(factor, ()), self._dtype
        )
        labels = names[layout.labels] if layout.labels else ""
        slots = tuple(names.get(operand, "") for operand in spec.operand_names)
        in_block = spec if reduction == "none" else spec.summing()
        self._terms.append(Term(in_block, slots, labels, key, output))

    def outputs(self, *, stationary: Names = (), argmax: bool = False) -> list[Array]:
        """Each output. For the options, see `Job`."""
        job = self._job()._replace(stationary=stationary, argmax=argmax)
        return list(map(self._unflat, self._library.outputs(job, self._arrays)))

    def value_and_gradients(self, wanted: Names) -> tuple[Array, Arrays]:
        """The only output, and the gradients of its sum for arrays of the products."""
        first, shape = self._terms[0], self._stand_ins[self._products[0].name].shape
        rank = first.per_row * (1 if first.spec.template._row_axes(2) else 2)
        upstream = self._library.xp.broadcast_to(
            self._ones(()), (math.prod(self._lead), shape[-1])[:rank]
        )
        (value,), grads = self._library.outputs_and_gradients(
            self._job(), self._arrays, wanted, upstream
        )
        grads = {k: self._unflat(x) if k in self._by_rows else x for k, x in grads.items()}
        return self._unflat(value), grads

    def _job(self) -> Job:
        return Job(self._products, tuple(self._terms), tuple(self._by_rows), self._block_size)

    def _check(self, spec: Spec, layout: Layout, names: Mapping[str, str]) -> None:
        in_block = spec.template._row_axes(2)
        if layout.row_axes not in (None, (len(self._lead),)) or in_block not in (None, (1,)):
            raise ValueError(
                f"{spec.name} pools the axes {layout.row_axes} of scores of shape {layout.space}, "
                "but blocks of rows need a loss along the last axis alone. Set its axis=-1."
            )
        parameters = tuple(name for name in spec.parameters if name in names)
        counted = spec.hooks.counted(layout.labels is not None, parameters) or ()
        if read := [name for name in counted if names.get(name) in self._stand_ins]:
            raise ValueError(
                f"{spec.name}: its denominator reads {read[0]}, which must then be a whole array."
            )

    def _place(self, name: str, axes: Shape, *, is_parameter: bool) -> None:
        """Gives an array one axis for the rows, which has length 1 if it is the same for all."""
        xp, x, rank = self._library.xp, self._given[name], len(self._lead)
        if type(x) is not float and not (is_parameter and all(axis == rank for axis in axes)):
            sizes = dict(zip(axes, x.shape, strict=True))
            lead = tuple(sizes.get(axis, 1) for axis in range(rank))
            row = (sizes[rank],) if rank in sizes else ()
            if lead == self._lead or any(size != 1 for size in lead):
                x = xp.broadcast_to(xp.reshape(x, lead + row), self._lead + row)
                x, self._by_rows[name] = self._flat(x, rank), None
            else:
                x = xp.reshape(x, (1, *row))
        self._arrays[name] = x

    def _ones(self, shape: Shape) -> Array:
        return self._library.xp.ones(shape, dtype=self._dtype, device=self._library.device)

    def _flat(self, x: Array, rank: int) -> Array:
        return self._library.xp.reshape(x, (math.prod(x.shape[:rank]), *x.shape[rank:]))

    def _unflat(self, x: Array) -> Array:
        if not x.ndim or len(self._lead) == 1:
            return x
        return self._library.xp.reshape(x, (*self._lead, *x.shape[1:]))


def _describe(x: Array) -> ArrayInfo:
    return ArrayInfo((), SCALAR) if type(x) is float else ArrayInfo(tuple(x.shape), dtype_name(x))
