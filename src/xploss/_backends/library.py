"""What array code needs of the library that it runs in, beyond the array API standard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from xploss._backends.formulas import GraphRewrite, run_stages
from xploss._plan import FAULT, Operands, Plan, Request, Spec, described
from xploss.typing import Array, Namespace

Arrays = dict[str, Array]
Step = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""From the totals so far and a block of each array, to the new totals and a result for each row."""

KEPT = "_kept"
"""Among the arrays that `scan` cuts into blocks, one that is false for the rows it may skip."""


@lru_cache(typed=True)
def dtype_name(dtype: Any) -> str:
    """A dtype's name, such as "float32". It is cached, as NumPy takes microseconds to give it."""
    return str(dtype).rpartition(".")[2]


@dataclass(frozen=True)
class Library:
    """An array library, by default NumPy. torch and JAX override some of the methods.

    Attributes:
        concrete: Whether values can be read at no cost, so that a bad one can raise.
        in_place: Whether nothing records the operations, so that a loop may overwrite its own
            arrays and look at the data to skip rows.
        detach: Stops a gradient. None if the code will not be differentiated.
        sums_in_memory_order: Whether a sum is accurate only along the axis that is last in memory.
        fused: Computes a loss within a loop, by a kernel if it can. None runs its formulas.
        rewrite: Given the shape of a stage's rows, a function that rewrites its graph for replay.
        class_range: If ranks share the classes, the first that this one holds and their total.
        over_classes: Then also the spec that computes a loss from this rank's classes.
    """

    xp: Namespace = np
    default_float: str = "float64"
    dtype_named: Callable[[str], Any] = np.dtype
    name_of: Callable[[Any], str] = dtype_name
    device: Any = None
    on_gpu: bool = False
    concrete: bool = False
    in_place: bool = False
    detach: Callable[[Array], Array] | None = None
    sums_in_memory_order: bool = True
    fused: Callable[[Spec, Request, Operands], Sequence[Array]] | None = None
    rewrite: Callable[[tuple[int, ...]], GraphRewrite] | None = None
    class_range: tuple[int, int] | None = None
    over_classes: Callable[[Spec], Spec] = lambda spec: spec

    def plan(
        self, spec: Spec, request: Request, operands: Operands, flag_faults: bool = False
    ) -> Plan:
        """Checks a call on this library's arrays, and plans it."""
        given = {name: described(x, self.name_of) for name, x in spec.named(operands).items()}
        return spec.plan(request, given, self.default_float, flag_faults)

    def run_plan(
        self, spec: Spec, request: Request, operands: Operands, flag_faults: bool
    ) -> tuple[Array, ...]:
        """The outputs. With `flag_faults`, one more says if an input was outside its domain."""
        plan = self.plan(spec, request, operands, flag_faults or self.concrete)
        arrays = run_stages(plan, spec.named(operands), self)
        outputs = tuple(arrays[name] for name in plan.outputs)
        if not flag_faults:
            return outputs
        return (*outputs, arrays[FAULT] if FAULT in arrays else self.xp.asarray(False))

    # The rest serves the loop over blocks of rows.

    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        """The outputs of a loss within the loop."""
        if self.fused:
            return self.fused(spec, request, operands)
        return spec.run(self, request, operands)

    def pull_back(
        self,
        spec: Spec,
        request: Request,
        operands: Operands,
        wanted: Sequence[str],
        *upstream: Array,
    ) -> Sequence[Array]:
        """The gradients for the `wanted` operands by autodiff, given one for each output."""
        raise NotImplementedError(
            f"The gradient for {wanted[0]} has no closed form here. Take it with torch or JAX."
        )

    def working_dtype(self, *arrays: Array) -> Any:
        """The widest of their floating dtypes, and at least float32."""
        names = {name for x in arrays if "float" in (name := self.name_of(x.dtype))}
        narrowest = "float32" if names else self.default_float
        return self.dtype_named("float64" if names & {"float64", "float128"} else narrowest)

    def widened(self, labels: Array) -> Array:
        """Integer labels in the widest type, since `ignore_index` would wrap around in another."""
        if "float" in self.name_of(labels.dtype):
            return labels
        return self.xp.astype(labels, self.dtype_named("int64"), copy=False)

    def product_dtype(self, left: Array, right: Array) -> Any:
        """The dtype in which two matrices are multiplied."""
        return self.working_dtype(left, right)

    def rounded(self, grad: Array, dtype: Any) -> Array:
        """A gradient in the dtype of its input.

        NumPy is slow to round to a subnormal float16, as it must for most of a mean's gradient.
        Floats near 0.75 are as far apart as those subnormals, so adding it rounds in the same way.
        """
        if self.xp is np and (grad.dtype, dtype) == (np.float32, np.float16):
            grad = np.where(np.abs(grad) < 2.0**-14, np.copysign(grad + 0.75 - 0.75, grad), grad)
        return self.xp.astype(grad, dtype, copy=False)

    def product(self, left: Array, right: Array, bias: Array | None, spare: Array | None) -> Array:
        """`left @ right.T + bias`. It may overwrite `spare`, whose memory is already mapped."""
        out = {} if spare is None else {"out": spare}
        scores = self.xp.matmul(left, self.xp.matrix_transpose(right), **out)
        return scores if bias is None else self.add(scores, bias)

    def times(self, grad: Array, right: Array) -> Array:
        """`grad @ right`."""
        return grad @ right

    def add(self, total: Array, x: Array) -> Array:
        """`total + x`. It may overwrite `total`, which must belong to the loop."""
        if not self.in_place:
            return total + x
        total += x
        return total

    def add_product(self, total: Array, grad: Array, left: Array) -> Array:
        """`total + grad.T @ left`. In place it goes in pieces, each far smaller than `total`."""
        if not self.in_place:
            return total + self.times(self.xp.matrix_transpose(grad), left)
        elements = 2**26 if self.on_gpu else 2**21  # enough to repay a launch, or to fill a cache
        step = max(1, elements // max(total.shape[1], 1))
        for piece in (slice(start, start + step) for start in range(0, total.shape[0], step)):
            self.add(total[piece], self.xp.matrix_transpose(grad[:, piece]) @ left)
        return total

    def padded(self, x: Array, axes: Sequence[int], width: int) -> Array:
        """`x`, with this many zeros at both ends of each of these axes."""
        if not self.in_place:
            for axis in axes:
                shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
                zeros = self.xp.zeros(shape, dtype=x.dtype, device=self.device)
                x = self.xp.concat([zeros, x, zeros], axis=axis)
            return x
        shape = tuple(n + 2 * width * (axis in axes) for axis, n in enumerate(x.shape))
        result = self.xp.zeros(shape, dtype=x.dtype, device=self.device)
        result[
            tuple(slice(width, -width or None) if a in axes else slice(None) for a in range(x.ndim))
        ] = x
        return result

    def materialised(self, x: Array) -> Array:
        """`x`, which a compiler is to hold in memory, and not compute again for each reader."""
        return x

    def nonzero(self, mask: Array) -> Array | None:
        """The indices at which a vector is true, or None if shapes may not depend on data."""
        return self.xp.nonzero(mask)[0] if self.in_place else None

    def blank(self, like: Array, count: int) -> Array:
        """`count` rows of zeros, each with the shape and dtype of a row of `like`."""
        return self.xp.zeros((count, *like.shape[1:]), dtype=like.dtype, device=self.device)

    def scan(self, step: Step, totals: Arrays, rows: Arrays, size: int) -> tuple[Arrays, Arrays]:
        """Runs `step` on blocks of at most `size` rows. A row that is skipped gets zeros."""
        count, results = next(iter(rows.values())).shape[0], {}
        visited = self.nonzero(rows[KEPT]) if KEPT in rows else None
        if visited is not None:
            rows = {name: x for name, x in rows.items() if name != KEPT}
        end = count if visited is None else visited.shape[0]
        # Python cannot loop over a symbolic number of rows, so those run as one block.
        if not isinstance(count, int) or count == end <= size:
            return step(totals, rows)
        # This keeps the number of blocks, but makes their sizes about equal.
        size = -(-end // -(-end // size)) if end else 1
        for start in range(0, max(end, 1), size):
            block = slice(start, min(start + size, end))
            index = (block if end == count else visited[block], ...)  # type: ignore[index]
            totals, found = step(totals, {name: x[index] for name, x in rows.items()})
            for name, x in found.items():
                if not start:
                    results[name] = self.blank(x, count)
                results[name][index] = x
        return totals, results
