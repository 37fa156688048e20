"""What every loop of a kernel shares: its arguments, and the evaluation of graph nodes."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Self

from xploss._graph.nodes import Node, ancestry
from xploss._kernels.cpu import operations
from xploss._kernels.cpu.fast_paths import find_fast_path
from xploss._kernels.cpu.ir import Carried, Function, Type, Value, Words
from xploss._kernels.cpu.signature import Block, Signature
from xploss._kernels.cpu.storage import Place
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, SCALAR

Addresses = Mapping[str, Value]
Known = dict[Node, Value]
Read = Callable[[Node], Value]

FEWEST_STREAMED = 2**23
"""A result of this many elements would not stay in a cache, so it is *streamed*: stored past the
caches. The elements must all be in one run of the innermost loop, because each run ends with a
plain store, which is slow beside streamed ones."""
_PAGE, _RECENT_BYTES = 4096, 256


class Frame:
    """A kernel's arguments, and the methods that emit graph nodes and loops with them.

    Every value of the graph is a vector of `lanes`, even if all its lanes are the same.
    """

    def __init__(
        self, function: Function, signature: Signature, block: Value, vector_bytes: int
    ) -> None:
        self.function = function
        self.signature = signature
        self.block = Block(signature)
        self.lanes, self.row_lanes = signature.widths(vector_bytes)
        self.unit_loop = signature.unit_rank - 1
        self.element_loop = self.unit_loop + signature.row_rank
        self.access = {access.name: access for access in signature.arrays}
        self.words = Words(block)

    def with_lanes(self, lanes: int) -> Self:
        """A copy of this frame for vectors of another width. The copy cannot use `uniforms`."""
        frame = copy.copy(self)
        frame.lanes = lanes
        return frame

    def with_schedule(self, schedule: Schedule) -> Self:
        """A copy of this frame for another way to compute the same results."""
        frame = copy.copy(self)
        frame.signature, frame.uniforms = self.signature._replace(schedule=schedule), {}
        frame.evaluate(schedule.uniforms, frame.uniforms, self._read_uniform)
        return frame

    def load_arguments(self) -> None:
        """Reads the kernel arguments, and computes the uniform nodes."""
        block, unit_rank = self.block, self.signature.unit_rank
        rank = unit_rank + self.signature.row_rank
        sizes = [self.words[block.sizes + loop] for loop in range(rank)]
        self.unit_sizes, self.row_sizes = sizes[:unit_rank], sizes[unit_rank:]
        self.origins = {name: self.words[index] for name, index in block.arrays.items()}
        self.streams = self._streaming_pays()
        """Whether results go past the caches, which then need not read what they overwrite."""
        self.strides = {
            name: [self.words[first + loop] for loop in range(rank)]
            for name, first in block.strides.items()
        }
        for access in self.signature.arrays:
            # A stride that is known lets LLVM fold it into the addressing mode.
            for step, loop in ((access.across, unit_rank - 1), (access.along, rank - 1)):
                if step == "dense":
                    self.strides[access.name][loop] = sizes[0].like(ITEM_SIZES[access.storage])
        self.uniforms: Known = {}
        self.evaluate(self.signature.schedule.uniforms, self.uniforms, self._read_uniform)

    def _streaming_pays(self) -> Value:
        """Whether the results should be streamed: they are large, and streaming would not stall.

        A load waits for any recent streamed store at the same offset within a page, even in another
        page. That happens at every step if a result's offset is just after an operand's.
        """
        schedule, pays = self.signature.schedule, self.unit_sizes[-1] >= FEWEST_STREAMED
        dense = [x.name for x in self.signature.arrays if x.across == "dense"]
        for result, operand in itertools.product(dense, repeat=2):
            if result in schedule.results and operand in schedule.operands:
                lead = (self.origins[result] - self.origins[operand] - 1) & (_PAGE - 1)
                pays &= lead >= _RECENT_BYTES
        return pays

    def _read_uniform(self, node: Node) -> Value:
        if self.access[node.detail].storage == SCALAR:
            return self.origins[node.detail].view("float64").to(node.dtype).splat(self.lanes)
        return self.scalar(node.detail).read(node.dtype)

    def scalar(self, name: str) -> Place:
        """Where an array of one element lies."""
        address = self.origins[name]
        return Place(self.access[name].storage, address, "same", address, self.lanes)

    def advance(self, addresses: Addresses, indices: Sequence[Value], first_loop: int) -> Addresses:
        """The addresses after `indices` steps of the loops from `first_loop` on."""
        moved = dict(addresses)
        for name in moved:
            for loop, index in enumerate(indices, first_loop):
                moved[name] += index * self.strides[name][loop]
        return moved

    def evaluate(
        self, roots: Iterable[Node], known: Known, read: Read | None = None
    ) -> list[Value]:
        """Emits what `roots` need and `known` lacks. `read` emits the nodes that touch memory."""
        roots = list(roots)
        for node in ancestry(roots, known, _always_needed):
            if node.op == "constant":
                known[node] = self.function.constant(Type(node.dtype, self.lanes), node.detail)
            elif node.op == "length":
                known[node] = self.words[self.block.length].to(node.dtype).splat(self.lanes)
            elif node.op == "operand":
                assert read is not None
                known[node] = read(node)
            elif gate := _gate(node):
                known[node] = self._short_circuit(node, gate, known, read)
            else:
                known[node] = operations.apply(node, [known[arg] for arg in node.args])
        return [known[node] for node in roots]

    def evaluate_body(self, roots: Sequence[Node], known: Known, read: Read) -> Carried:
        """As `evaluate`, for the body of a hot loop, which may get a fast path.

        The caller must not rely on finding the roots in `known` afterwards.
        """
        if (fast_path := find_fast_path(roots, known)) is None:
            return self.evaluate(roots, known, read)
        values = self.evaluate(fast_path.bounds, known, read)
        checked = zip(values, fast_path.bounds.values(), strict=True)
        ordinary = reduce(operator.and_, (abs(x) <= bound for x, bound in checked)).all()
        return self.function.choose_many(
            ordinary,
            lambda: self.evaluate(fast_path.roots, dict(known), read),
            lambda: self.evaluate(roots, dict(known), read),
        )

    def _short_circuit(self, where: Node, gate: Node, known: Known, read: Read | None) -> Value:
        """Emits a `where` behind a branch, which skips it if its `_gate` is false in every lane."""

        def select(_: Carried) -> Carried:
            return [Value.select(*self.evaluate(where.args, dict(known), read))]

        return self.function.when(known[gate].any(), [known[where.args[2]]], select)[0]

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes, where `count` is small."""
        counts = count.to("int32").splat(lanes)
        return counts > list(range(lanes))

    def vector_loop(
        self,
        begin: Value,
        end: Value,
        state: Carried,
        body: Callable[[Value, Value | None, Carried], Carried],
    ) -> Carried:
        """Emits `body(index, count, state)` in a loop over whole vectors, and once for the rest.

        `count` is None for a whole vector, and otherwise the number of elements left over.
        """
        rest = (end - begin) & (self.lanes - 1)
        whole = end - rest
        state = self.function.loop(
            begin, whole, state, lambda index, state: body(index, None, state), step=self.lanes
        )
        return self.function.when(rest > 0, state, lambda state: body(whole, rest, state))


def _gate(node: Node) -> Node | None:
    """For `where(a & b, x, y)`, whichever of `a` and `b` changes less often than the other.

    While that *gate* is false, the result is `y`. Returns None if the node has no gate.
    """
    if node.op != "where" or node.args[0].op != "and":
        return None
    return next((term for term in node.args[0].args if term.level < node.args[0].level), None)


def _always_needed(node: Node) -> tuple[Node, ...]:
    """A node's arguments, without those that are needed only when its gate is true."""
    return (gate, node.args[2]) if (gate := _gate(node)) else node.args
