"""The loop over blocks of rows: a matrix product, the losses of its rows, and the products back."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xploss._plan.definition import Definition
from xploss._plan.layout import MASK, WEIGHT
from xploss._plan.request import VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss.typing import Array, Namespace

Arrays = dict[str, Array]
Names = tuple[str, ...]
Block = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""From the totals so far and a block of each array, to the new totals and a result for each row."""

_KEPT = "_kept"
_LARGEST = "_largest"


class Product(NamedTuple):
    """The names of `left @ right.T + bias` and of its arrays."""

    name: str
    left: str
    right: str
    bias: str = ""


class Term(NamedTuple):
    """A loss of each block's rows, whose reduction is `"sum"` or `"none"`."""

    spec: Spec
    operands: Names
    """The name of the array or product for each of the spec's operands, or ""."""
    labels: str
    """The name of its labels, or ""."""
    factor: str
    """The number that multiplies it."""
    output: int
    """The output that it adds to."""

    @property
    def per_row(self) -> bool:
        return self.spec.options["reduction"] == "none"

    def name_of(self, operand: str) -> str:
        return self.operands[self.spec.operand_names.index(operand)]


class Job(NamedTuple):
    """All that the loop is told beside its arrays, which it knows by name."""

    products: tuple[Product, ...]
    terms: tuple[Term, ...]
    by_rows: Names
    """The arrays that are cut into blocks along their first axis."""
    block_size: int | None
    stationary: Names = ()
    """Arrays for which the gradient is known to be 0, though not its derivatives."""
    argmax: bool = False
    """Whether one more output has the place of each row's largest score, or −1 if it is masked."""

    @property
    def is_one_number(self) -> bool:
        return not self.argmax and not any(term.per_row or term.output for term in self.terms)


class Library(ABC):
    """What the loop needs of an array library. These methods change no array."""

    xp: Namespace
    device: object = None
    on_gpu = False

    @abstractmethod
    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        """The outputs of an ordinary loss."""

    def pull_back(
        self, function: Callable[..., Array], arrays: Sequence[Array], upstream: Array
    ) -> Sequence[Array]:
        """A function's gradients by autodiff, for what has no closed form."""
        raise NotImplementedError("This gradient has no closed form. Take it with torch or JAX.")

    def outputs(self, job: Job, arrays: Arrays) -> list[Array]:
        """The job's outputs, which the library can differentiate."""
        return sweep(job, self, arrays)[0]

    def outputs_and_gradients(
        self, job: Job, arrays: Arrays, wanted: Names, upstream: Array
    ) -> tuple[list[Array], Arrays]:
        """The job's only output, and the gradients."""
        return sweep(job, self, arrays, wanted, [upstream])

    def total_weight(self, spec: Spec, request: Request, operands: Operands) -> Array:
        """As `evaluate`, where each product is a stand-in that must not be stored."""
        return self.evaluate(spec, request, operands)[0]

    def for_product(self, *arrays: Array) -> list[Array]:
        """The arrays, in the dtype that their product is to have."""
        dtype = self.working_dtype(*arrays)
        return [self.xp.astype(x, dtype, copy=False) for x in arrays]

    def narrowed(self, grad: Array, dtype: Any) -> Array:
        """A gradient, in the dtype of its input."""
        return self.xp.astype(grad, dtype, copy=False)

    def product(self, name: str, left: Array, right: Array, bias: Array | None) -> Array:
        """`left @ right.T + bias`. It need last only until the next product of that name."""
        scores = left @ self.xp.matrix_transpose(right)
        return scores if bias is None else scores + bias

    def times(self, grad: Array, right: Array) -> Array:
        """`grad @ right`."""
        return grad @ right

    def add_product(self, total: Array, grad: Array, left: Array) -> Array:
        """`total + grad.T @ left`, in the dtype of `total`."""
        return total + self.times(self.xp.matrix_transpose(grad), left)

    def add(self, total: Array, x: Array) -> Array:
        """`total + x`, where `total` is the loop's own."""
        return total + x

    def rows_to_visit(self, kept: Array) -> Array | None:
        """The indices of the kept rows, or None to visit all."""
        return None

    def blank(self, like: Array, count: int) -> Array:
        """So many rows of zeros."""
        return self.xp.zeros((count, *like.shape[1:]), dtype=like.dtype, device=self.device)

    def scan(self, block: Block, totals: Arrays, rows: Arrays, size: int) -> tuple[Arrays, Arrays]:
        """Runs `block` on each block of rows. A row that is not visited gets zeros."""
        count, results = next(iter(rows.values())).shape[0], {}
        visited = self.rows_to_visit(rows[_KEPT]) if _KEPT in rows else None
        if visited is not None:
            rows = {name: x for name, x in rows.items() if name != _KEPT}
        end = count if visited is None else visited.shape[0]
        visited = None if end == count else visited
        size = -(-end // -(-end // size)) if end else 1  # as many blocks, but about equal
        for start in range(0, max(end, 1), size):
            part = slice(start, min(start + size, end))
            index = (part if visited is None else visited[part], ...)
            totals, found = block(totals, {name: x[index] for name, x in rows.items()})
            for name, x in found.items():
                if not start:
                    results[name] = self.blank(x, count)
                results[name][index] = x
        return totals, results

    def working_dtype(self, *arrays: Array) -> Any:
        """The widest of their floating dtypes, and at least float32."""
        names = {name for x in arrays if "float" in (name := dtype_name(x))}
        if not names:
            return self.xp.zeros((), device=self.device).dtype
        return self.xp.float64 if names & {"float64", "float128"} else self.xp.float32


class InBlocks(Definition):
    """A loss that runs on this loop."""

    @classmethod
    def _compute(
        cls, spec: Spec, library: Library, request: Request, arrays: Arrays
    ) -> Sequence[Array]:
        """The requested outputs, from the operands that were given."""
        raise NotImplementedError


def dtype_name(x: Array) -> str:
    return _name_of(x.dtype)


@functools.lru_cache(typed=True)
def _name_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def sweep(
    job: Job,
    library: Library,
    arrays: Arrays,
    wanted: Names = (),
    upstreams: Sequence[Array | None] = (),
    with_outputs: bool = True,
) -> tuple[list[Array], Arrays]:
    """The outputs, and the gradients for the `wanted` arrays, in float32 at least.

    `upstreams` has the gradient for each output, or None for one that is not used.
    """
    xp, products = library.xp, job.products
    terms = {
        f"_term_{index}": term
        for index, term in enumerate(job.terms)
        if with_outputs or upstreams[term.output] is not None
    }
    arrays = dict(arrays)
    rows = {name: arrays[name] for name in job.by_rows}
    for key, term in terms.items() if wanted else ():
        (rows if term.per_row else arrays)[key] = upstreams[term.output] * arrays[term.factor]
    if (kept := _kept(xp, job, [*terms.values()], rows, wanted)) is not None:
        rows[_KEPT] = kept
    needed = {*wanted, *(product.name for product in products if {*product[1:]} & {*wanted})}

    def block(totals: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
        given, totals, results = {**arrays, **rows}, dict(totals), {}
        for name, left, right, bias in products:
            if _KEPT in rows:  # a NaN in a masked row would reach the gradient for `right`
                given[left] = xp.where(rows[_KEPT][:, None], given[left], 0.0)
            given[name] = library.product(name, given[left], given[right], given.get(bias))
        scores = given[products[0].name]
        if job.argmax and with_outputs:
            results[_LARGEST] = xp.argmax(scores, axis=-1)

        grads: Arrays = {}
        for key, term in terms.items():
            with_value = with_outputs or term.factor in wanted
            value, found = _differentiate(library, term, given, needed, given.get(key), with_value)
            if with_value:
                # Spread over the rows, a sum is added up as accurately as one value for each is.
                count = scores.shape[:1]
                results[key] = (
                    value if term.per_row else xp.broadcast_to(value / max(*count, 1), count)
                )
            for name, grad in found:
                grads[name] = library.add(grads[name], grad) if name in grads else grad

        for name, left, right, bias in products:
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

    def zeros(name: str) -> Array:
        return xp.zeros_like(arrays[name], dtype=library.working_dtype(arrays[name]))

    totals = {name: zeros(name) for name in wanted if name not in rows}
    size = job.block_size or _block_size(arrays[products[0].right].shape[0], library.on_gpu)
    totals, results = library.scan(block, totals, rows, size)

    outputs: dict[int, Array] = {}
    for key, term in terms.items():
        if key in results:
            value = results.pop(key) if term.per_row else xp.sum(results.pop(key))
            if term.factor in wanted:
                totals[term.factor] = totals[term.factor] + xp.sum(upstreams[term.output] * value)
            value = value * arrays[term.factor]
            outputs[term.output] = outputs[term.output] + value if term.output in outputs else value
    if (largest := results.pop(_LARGEST, None)) is not None:
        outputs[-1] = largest if kept is None else xp.where(kept, largest, -1)
    found = totals | results
    grads = {name: found[name] if name in found else zeros(name) for name in wanted}
    return [*outputs.values()] * with_outputs, grads


def _block_size(columns: int, on_gpu: bool) -> int:
    """Each block reads all of `right` and its gradient, which takes some hundred rows to repay."""
    return max(768, 2**23 // max(columns, 1)) if on_gpu else max(512, 2**19 // max(columns, 1))


def _differentiate(
    library: Library, term: Term, given: Arrays, needed: set[str], upstream: Array, with_value: bool
) -> tuple[Array, list[tuple[str, Array]]]:
    """A term's value in one block, and its gradient for each array that is `needed`."""
    spec, operands = term.spec, [given.get(name) for name in term.operands]
    moving = {index: name for index, name in enumerate(term.operands) if name in needed}
    closed = [index for index in moving if spec.operand_names[index] in spec.closed_forms]
    others = [index for index in moving if index not in closed]

    def value_at(*changed: Array) -> Array:
        replaced = dict(zip(others, changed, strict=True))
        current = tuple(replaced.get(index, x) for index, x in enumerate(operands))
        return library.evaluate(spec, (VALUE,), current)[0]

    results: list[Array] = [] if with_value else [None]
    if request := (VALUE,) * with_value + tuple(gradient_of(spec.operand_names[i]) for i in closed):
        results += library.evaluate(spec, request, (*operands[:-1], upstream if closed else None))
    if others:
        results += library.pull_back(value_at, [operands[index] for index in others], upstream)
    names = [moving[index] for index in closed + others]
    return results[0], list(zip(names, results[1:], strict=True))


def _kept(
    xp: Namespace, job: Job, terms: Sequence[Term], rows: Mapping[str, Array], wanted: Names
) -> Array | None:
    """The rows that add to any term, or None if none can be left out."""
    kept = []
    for term in terms:
        conditions, ignored = [], term.spec.template.ignore_index
        if term.labels in rows and ignored is not None:
            labels = rows[term.labels]
            if "float" not in dtype_name(labels):  # in a narrow type, `ignored` would wrap around
                labels = xp.astype(labels, xp.arange(0).dtype, copy=False)
            conditions.append(labels != ignored)
        if (mask := term.name_of(MASK)) in rows:
            conditions.append(xp.astype(rows[mask], xp.bool, copy=False))
        if (weight := term.name_of(WEIGHT)) in rows:
            conditions.append(rows[weight] != 0)
        conditions = [x if x.ndim == 1 else xp.any(x, axis=-1) for x in conditions]
        if weight in rows and weight in wanted:  # the derivative for a weight of 0 is the loss
            conditions[-1] |= xp.all(xp.isfinite(rows[job.products[0].left]), axis=-1)
        if not conditions:
            return None
        kept.append(functools.reduce(operator.and_, conditions))
    return functools.reduce(operator.or_, kept)
