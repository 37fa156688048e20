"""Losses of a matrix product that is too large to hold.

For each block of rows, a loop takes the product, runs ordinary losses on it, and multiplies their
gradient back. A mean's denominator is found before the loop, so one pass gives the value and all
the gradients. The loop is array code, and reaches torch and JAX by the same bridges as a kernel.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from xploss._backends.library import KEPT, Arrays, Library
from xploss._cache import cached
from xploss._graph.nodes import NotFusableError
from xploss._plan import MASK, UNROUNDED, UPSTREAM, VALUE, WEIGHT, Layout, gradient_of, operand_of
from xploss._plan.programs import as_divisor
from xploss._plan.request import HESSIAN, HVP, TOTAL_WEIGHT, VECTOR, Operands, Request
from xploss._plan.spec import Spec
from xploss._plan.stage import ArrayInfo, Shape, described
from xploss.typing import Array

IN_BLOCKS = "a loop over blocks of rows, with the array library's matrix products"


class BlockSpec(Spec):
    """The spec of a loss that runs as a `BlockLoop`, and so has no plan of its own."""

    has_plan = False
    multiplies_in_half = False
    """Whether products run in the inputs' precision or autocast's, as a linear layer's do."""

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        """The value, and the gradients for the `wanted` arrays in the working dtype."""
        raise NotImplementedError

    def total_weight(self, library: Library, arrays: Arrays) -> Array:
        """The denominator of the mean."""
        raise NotImplementedError

    def axes(self, arrays: Arrays) -> dict[str, tuple[str, ...]]:
        """The names of the axes of each input that is a factor or the bias of a product."""
        return {x.name: x.axes for x in self.inputs if x.axes and x.name in arrays}

    def factors(self, arrays: Arrays) -> set[str]:
        """The inputs of which the blocks of scores are made."""
        return {name for name in self.axes(arrays) if name in self.differentiable}

    def plan(self, *_: Any, **__: Any) -> NoReturn:
        raise NotFusableError(f"it is {IN_BLOCKS}")

    def run(
        self, library: Library, request: Request, operands: Operands, flag_faults: bool = False
    ) -> tuple[Array, ...]:
        xp, arrays = library.xp, self.named(operands)
        if HVP in request or HESSIAN in request:
            raise NotImplementedError(
                f"{self.name} has no closed form for its second derivatives. Differentiate its "
                "gradient with torch or JAX."
            )
        self._check(library, arrays)
        if request == (TOTAL_WEIGHT,):
            results = [self.total_weight(library, arrays)]
        else:
            wanted = {output: operand_of(output) for output in request if output != VALUE}
            for name in wanted.values():
                if name not in self.differentiable or name not in arrays:
                    possible = tuple(x for x in arrays if x in self.differentiable)
                    raise ValueError(f"{self.name}: wrt is {name!r}, but must be among {possible}.")
                if type(arrays[name]) is float:
                    dtype = library.working_dtype(operands[0])
                    arrays[name] = xp.asarray(arrays[name], dtype=dtype, device=library.device)
            value, grads = self.outputs(library, arrays, [*wanted.values()], VALUE in request)
            results = [value] * (VALUE in request)
            for output, name in wanted.items():
                dtype = arrays[name].dtype
                stays = output.endswith(UNROUNDED) or "float" not in library.name_of(dtype)
                results.append(grads[name] if stays else library.rounded(grads[name], dtype))
        # Within a trace, the losses in the loop give NaN for a value outside its domain.
        return (*results, xp.any(xp.isnan(results[0]))) if flag_faults else tuple(results)

    @property
    def differentiable(self) -> frozenset[str]:
        """The operands whose gradient can be requested.

        For one that is not among `closed_forms`, the loop uses autodiff, one block at a time.
        """
        fixed = [x.name for x in self.inputs if x.integer]
        return frozenset(self.operand_names).difference(fixed, (MASK, VECTOR, UPSTREAM))

    def early_gradients(self, dtypes: Mapping[str, str], first: str, on_gpu: bool) -> Request:
        """The gradients to compute along with the value, so that backward need only scale them.

        Here that saves a matrix product, which is worth it on any device and in bfloat16 too.
        """
        underflows = "float16" in (first, *dtypes.values()) and self.multiplies_in_half
        possible = self.reduction != "none" and not underflows and self.differentiable >= {*dtypes}
        return tuple(gradient_of(name) + UNROUNDED for name in dtypes) if possible else ()

    def _check(self, library: Library, arrays: Arrays) -> None:
        """Checks the inputs that name their axes. The losses in the loop check the others."""
        axes = self.axes(arrays)
        for name in (*(x.name for x in self.inputs if not x.optional), *axes):
            if name not in arrays:
                raise TypeError(f"{self.name}: {name} is None, but must be an array.")
        shapes = {name: tuple(getattr(arrays[name], "shape", ())) for name in axes}
        lengths: dict[str, tuple[str, int]] = {}
        for name, own in axes.items():
            shape, named = shapes[name], [axis for axis in own if axis != "..."]
            if len(shape) < len(named) or (len(shape) > len(named) and "..." not in own):
                raise ValueError(
                    f"{self.name}: {name} has shape {shape}, but must be {_text(own)}."
                )
            if "complex" in library.name_of(arrays[name].dtype):
                raise TypeError(f"{self.name}: {name} is complex, but must be real.")
            for axis, length in zip(named, shape[-len(named) :], strict=True):
                other, needed = lengths.setdefault(axis, (name, length))
                if length != needed:
                    raise ValueError(
                        f"{self.name}: {other} has shape {shapes[other]} but {name} has shape "
                        f"{shape}. They must be {_text(axes[other])} and {_text(own)}"
                        f"{f'; use {name}.T' * (needed in shape)}."
                    )


def _text(axes: Sequence[str]) -> str:
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})"


class Product(NamedTuple):
    """The names of `left @ right.T + bias` and of its arrays. `left` may have any leading axes."""

    name: str
    left: str
    right: str
    bias: str


class Rewrite(NamedTuple):
    """Makes a block in the shape of the first product, or changes that product's block.

    Attributes:
        sources: The arrays that it reads one block of rows at a time.
        make: Gives the block, from all the arrays of that block by name.
        pull_back: Gives gradients for `sources` from that for the block. Without it, the gradient
            for a product's block stays as it is.
    """

    name: str
    sources: tuple[str, ...]
    make: Callable[[Arrays], Array]
    pull_back: Callable[[Array, Arrays], Arrays] | None = None


class Term(NamedTuple):
    """A loss of the products.

    Attributes:
        names: The name of the array or product for each of its operands that has one.
        coefficient: A number that multiplies it, or the name of an array that does.
        upstream: The gradient for its value, or None to take no gradient of it.
    """

    spec: Spec
    names: Mapping[str, str]
    coefficient: str | float = 1.0
    upstream: Array | None = None


class _Placement(NamedTuple):
    """What a loss's layout says of its operands, given the whole product."""

    axes: Mapping[str, Shape]
    ignoring: str | None
    counted: tuple[str, ...]
    """The operands on which the mean's denominator depends."""
    total_weight: int | None
    """That denominator, if the shapes alone decide it."""


def _placement(spec: Spec, *given: tuple[str, ArrayInfo]) -> _Placement:
    layout, loss = Layout(spec.template, arrays := dict(given)), spec.template
    if any(loss._row_axes(rank) not in (None, (rank - 1,)) for rank in (len(layout.space), 2)):
        raise ValueError(
            f"{spec.name} pools the axes {layout.row_axes} of scores of shape {layout.space}, "
            "but blocks of rows need a loss along the last axis alone. Set its axis=-1."
        )
    parameters = tuple(name for name in spec.parameters if name in arrays)
    counted = spec.hooks.counted(layout.labels is not None, parameters) or ()
    total = spec.plan((VALUE,), arrays, "float32", False).constants.get(TOTAL_WEIGHT)
    known = total if type(total) is int else None
    return _Placement(layout.axes, layout.ignoring, (*counted, WEIGHT), known)


_known_placement = cached(2000)(_placement)


class BlockLoop:
    """Runs losses on some products, which are made one block of rows at a time."""

    def __init__(
        self,
        library: Library,
        products: Sequence[Product],
        arrays: Arrays,
        block_size: int | None,
        rewrites: Sequence[Rewrite] = (),
    ) -> None:
        self._library, self._xp, self._products, self._given = library, library.xp, products, arrays
        self._lead = tuple(arrays[products[0].left].shape[:-1])
        self._shapes: dict[str, Shape] = {}
        self._whole: Arrays = {}
        """The arrays that every block reads whole."""
        self._rows: Arrays = {}
        """The arrays that are cut into blocks, with their leading axes merged into one."""
        self._leads: dict[str, Shape] = {}
        """For each of `_rows`, the shape of its leading axes before it was broadcast."""
        for name, left, right, bias in products:
            dtype = library.product_dtype(arrays[left], arrays[right])
            factors = [factor for factor in (left, right, bias) if factor in arrays]
            cast = {x: self._xp.astype(arrays[x], dtype, copy=False) for x in factors}
            self._rows[left], self._leads[left] = self._flat(cast.pop(left)), self._lead
            self._whole |= cast
            _, columns = library.class_range or (0, arrays[right].shape[0])
            self._shapes[name] = (*arrays[left].shape[:-1], columns)
        self._rewrites = rewrites
        for name, sources, *_ in rewrites:
            self._shapes.setdefault(name, (*arrays[sources[0]].shape[:-1], columns))
            self._rows |= {source: self._flat(arrays[source]) for source in sources}
        self._dtype = library.working_dtype(self._rows[products[0].left])
        # Each block reads all of `right` and its gradient, so a block needs some hundreds of rows
        # to be worth that cost. A GPU multiplies in half precision so fast that it needs thousands.
        in_half = self._rows[products[0].left].dtype != self._dtype
        least, elements = (2048 if in_half else 768, 2**23) if library.on_gpu else (512, 2**19)
        filling = elements // max(columns, 1) if isinstance(columns, int) else 0
        self._size = block_size or max(least, filling)

    def total_weight(self, term: Term) -> Array:
        """The denominator of a term's mean, which needs no product."""
        self._place(term)
        return self._library.evaluate(term.spec, (TOTAL_WEIGHT,), self._without_products(term))[0]

    def run(
        self, terms: Sequence[Term], wanted: Sequence[str] = (), with_values: bool = True
    ) -> tuple[list[Array], Arrays]:
        """The value of each term, and the gradients of their sum for the `wanted` arrays."""
        xp, library = self._xp, self._library
        needed = [term for term in terms if with_values or term.upstream is not None]
        by_key = {f"_term_{index}": term for index, term in enumerate(needed)}
        placed = {key: self._place(term) for key, term in by_key.items()}
        divisors = {key: self._divisor(term, placed[key]) for key, term in by_key.items()}
        whole, rows, factors, counted, valued = dict(self._whole), dict(self._rows), {}, {}, []
        for key, term in by_key.items():
            in_divisor = placed[key].counted if "mean" in str(term.spec.reduction) else ()
            counted[key] = [x for x in in_divisor if term.names.get(x) in wanted]
            # The gradient for a coefficient needs the value, as does one for a mean's divisor.
            if with_values or term.coefficient in wanted or counted[key]:
                valued.append(key)
            factors[key] = self._number(term.coefficient) / divisors[key]
            if wanted and term.upstream is not None:
                scale = term.upstream * factors[key]
                if getattr(scale, "ndim", 0):
                    rows[key] = self._flat(scale)
                else:
                    whole[key] = scale
        if (kept := self._kept(by_key, placed, wanted)) is not None:
            rows[KEPT] = kept

        def zeros(name: str) -> Array:
            x = whole.get(name, self._given[name])
            return xp.zeros_like(x, dtype=library.working_dtype(x, rows[self._products[0].left]))

        step = functools.partial(self._step, by_key, valued, wanted, whole, {})
        totals = {name: zeros(name) for name in wanted if name not in rows}
        totals, results = library.scan(step, totals, rows, self._size)
        found = totals | results
        grads = {x: self._unplaced(x, found[x]) if x in found else zeros(x) for x in wanted}

        values = []
        for key in valued:
            term, value = by_key[key], results[key]
            value = self._unflat(value) if term.spec.reduction == "none" else xp.sum(value)
            values.append(value * factors[key])
            if term.upstream is not None and term.coefficient in wanted:
                grads[str(term.coefficient)] = xp.sum(term.upstream * value) / divisors[key]
            if term.upstream is not None and counted[key]:  # the quotient rule
                pull = -term.upstream * values[-1] / divisors[key]
                arguments = term.spec, (TOTAL_WEIGHT,), self._without_products(term), counted[key]
                of_divisor = library.pull_back(*arguments, pull)
                for operand, grad in zip(counted[key], of_divisor, strict=True):
                    grads[term.names[operand]] = grads[term.names[operand]] + grad
        return values, grads

    def _step(
        self,
        terms: Mapping[str, Term],
        valued: Sequence[str],
        wanted: Sequence[str],
        whole: Arrays,
        spare: Arrays,
        totals: Arrays,
        rows: Arrays,
    ) -> tuple[Arrays, Arrays]:
        """The new totals and each row's results, after one block.

        `spare` keeps the first block's products, for later blocks to overwrite.
        """
        xp, library = self._xp, self._library
        given, totals, results = whole | rows, dict(totals), {}
        needed = {*wanted, *(x.name for x in self._products if not {*x[1:]}.isdisjoint(wanted))}
        count = rows[self._products[0].left].shape[0]
        for name, left, right, bias in self._products:
            if KEPT in rows:  # a NaN in a masked row would reach the gradient for `right`
                given[left] = xp.where(rows[KEPT][:, None], given[left], 0.0)
            out = spare[name][:count] if name in spare else None
            given[name] = library.product(given[left], given[right], given.get(bias), out)
            if library.in_place:
                spare.setdefault(name, given[name])
        for name, sources, make, _ in self._rewrites:
            given[name] = make(given)
            needed |= {name} if sources[0] in wanted else set()

        grads: Arrays = {}
        for key, term in terms.items():
            value, found = self._evaluate(term, given, needed, given.get(key), key in valued)
            if key in valued and term.spec.reduction == "none":
                results[key] = value
            elif key in valued:
                # The block's sum is spread evenly over its rows, so that the blocks are added up as
                # accurately as rows are.
                results[key] = xp.broadcast_to(value / max(count, 1), (count,))
            for name, grad in found:
                grads[name] = library.add(grads[name], grad) if name in grads else grad

        for name, _, _, pull_back in self._rewrites:
            if pull_back and name in grads:
                grads |= pull_back(grads.pop(name), given)
        for name, left, right, bias in self._products:
            if (grad := grads.pop(name, None)) is None:
                continue
            if left in wanted:
                grads[left] = library.times(grad, given[right])
            if right in wanted:
                totals[right] = library.add_product(totals[right], grad, given[left])
            if bias in wanted:
                grads[bias] = xp.sum(grad, axis=0, dtype=totals[bias].dtype)
        for name, grad in grads.items():
            grad = xp.astype(grad, library.working_dtype(grad), copy=False)
            if name in rows:
                results[name] = grad
            else:
                totals[name] = library.add(totals[name], grad)
        return totals, results

    def _evaluate(
        self, term: Term, given: Arrays, needed: set[str], scale: Array | None, with_value: bool
    ) -> tuple[Array, list[tuple[str, Array]]]:
        """A term's sum or rows in one block, and its gradient for each array that is `needed`."""
        spec = term.spec if term.spec.reduction == "none" else term.spec.summing()
        spec = self._library.over_classes(spec)
        arrays = {operand: given.get(name) for operand, name in term.names.items()}
        moving = [] if scale is None else [x for x, name in term.names.items() if name in needed]
        closed = [x for x in moving if x in spec.closed_forms]
        others = [x for x in moving if x not in closed]
        results: list[Array] = [] if with_value else [None]
        if request := (VALUE,) * with_value + tuple(map(gradient_of, closed)):
            operands = arrays | {UPSTREAM: scale if closed else None}
            results += self._library.evaluate(spec, request, spec.ordered(operands))
        if others:
            results += self._library.pull_back(spec, (VALUE,), spec.ordered(arrays), others, scale)
        names = [term.names[operand] for operand in closed + others]
        return results[0], list(zip(names, results[1:], strict=True))

    def _place(self, term: Term) -> _Placement:
        """Checks a term's operands as if the products were whole, and cuts them like the rows."""
        xp, rank, dtype = self._xp, len(self._lead), self._library.name_of(self._dtype)
        given = {
            operand: ArrayInfo(self._shapes[name], dtype)
            if name in self._shapes
            else described(self._given[name], self._library.name_of)
            for operand, name in term.names.items()
            if name in self._shapes or name in self._given
        }
        is_static = all(type(n) is int for x in given.values() for n in x.shape)
        placed = (_known_placement if is_static else _placement)(term.spec, *given.items())
        for operand, axes in placed.axes.items():
            if (name := term.names[operand]) in self._shapes:
                if operand in placed.counted:
                    raise ValueError(
                        f"{term.spec.name}: its denominator reads {operand}, which must then be a "
                        "whole array."
                    )
                continue
            x, sizes = self._given[name], dict(zip(axes, given[operand].shape, strict=True))
            lead = tuple(sizes.get(axis, 1) for axis in range(rank))
            row = (sizes[rank],) if rank in sizes else ()
            if type(x) is float or (operand in term.spec.parameters and {*axes} <= {rank}):
                self._whole[name] = x
            elif lead == self._lead:
                self._rows[name], self._leads[name] = self._flat(x), lead
            elif any(size != 1 for size in lead):
                x = xp.broadcast_to(xp.reshape(x, lead + row), self._lead + row)
                self._rows[name], self._leads[name] = self._flat(x), lead
            else:
                self._whole[name] = xp.reshape(x, (1, *row))
        return placed

    def _unplaced(self, name: str, grad: Array) -> Array:
        """The gradient in an array's given shape, undoing the loop's broadcasting and reshaping."""
        if self._leads.get(name, self._lead) != self._lead:
            broadcast = tuple(axis for axis, size in enumerate(self._leads[name]) if size == 1)
            grad = self._xp.sum(self._unflat(grad), axis=broadcast)
        shape = self._given[name].shape
        return grad if grad.shape == shape else self._xp.reshape(grad, shape)

    def _divisor(self, term: Term, placed: _Placement) -> Array:
        if term.spec.reduction not in ("mean", "batchmean"):
            return 1.0
        if placed.total_weight is not None:
            return float(placed.total_weight) or math.inf
        (total,) = self._library.evaluate(term.spec, (TOTAL_WEIGHT,), self._without_products(term))
        return as_divisor(self._xp, total)

    def _without_products(self, term: Term) -> Operands:
        """A term's operands, with one number that is broadcast in the place of each product."""
        one = self._xp.ones((), dtype=self._dtype, device=self._library.device)
        arrays = self._given | {k: self._xp.broadcast_to(one, x) for k, x in self._shapes.items()}
        return tuple(arrays.get(term.names.get(name, "")) for name in term.spec.operand_names)

    def _kept(
        self, terms: Mapping[str, Term], placed: Mapping[str, _Placement], wanted: Sequence[str]
    ) -> Array | None:
        """The rows that add to any term, or None if none can be left out."""
        xp, rows, kept = self._xp, self._rows, []
        for key, (spec, names, *_) in terms.items():
            conditions = []
            if (name := names.get(placed[key].ignoring or "")) in rows:
                conditions.append(self._library.widened(rows[name]) != spec.template.ignore_index)
            if (mask := names.get(MASK)) in rows:
                conditions.append(xp.astype(rows[mask], xp.bool, copy=False))
            if (weight := names.get(WEIGHT)) in rows:
                conditions.append(rows[weight] != 0)
            conditions = [x if x.ndim == 1 else xp.any(x, axis=-1) for x in conditions]
            if weight in rows and weight in wanted:  # the derivative for a weight of 0 is the loss
                conditions[-1] |= xp.all(xp.isfinite(rows[self._products[0].left]), axis=-1)
            if not conditions:
                return None
            kept.append(functools.reduce(operator.and_, conditions))
        return functools.reduce(operator.or_, kept) if kept else None

    def _number(self, coefficient: str | float) -> Array:
        x = self._given[coefficient] if isinstance(coefficient, str) else coefficient
        return x if type(x) is float else self._xp.astype(x, self._dtype, copy=False)

    def _flat(self, x: Array) -> Array:
        rank = len(self._lead)
        return x if rank == 1 else self._xp.reshape(x, (math.prod(x.shape[:rank]), *x.shape[rank:]))

    def _unflat(self, x: Array) -> Array:
        return x if len(self._lead) == 1 else self._xp.reshape(x, (*self._lead, *x.shape[1:]))
