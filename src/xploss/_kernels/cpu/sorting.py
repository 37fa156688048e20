"""Writes the code that ranks a row in memory. Equal elements keep their order."""

from collections.abc import Callable
from typing import NamedTuple

from xploss._kernels.cpu.ir import Carried, Type, Value
from xploss._plan.stage import ITEM_SIZES

_LONGEST_COUNTED = 384
"""Up to this length, it is quickest to compare every pair of elements."""
_NARROW_DIGIT, _WIDE_DIGIT, _WIDE_FROM = 8, 11, 2**12


class Buffer(NamedTuple):
    """Dense memory, with room for a vector to overshoot either end."""

    address: Value
    dtype: str

    @property
    def stored(self) -> str:
        return "int32" if self.dtype == "bool" else self.dtype

    def at(self, index: Value) -> Value:
        lanes = index.type.lanes
        start = self.address.splat(lanes) if lanes else self.address
        return start + index.to("int64") * ITEM_SIZES[self.stored]

    def load(self, index: Value, lanes: int = 0) -> Value:
        """Loads the element at `index`, `lanes` elements from there on, or a vector of indices."""
        kind = Type(self.stored, lanes or index.type.lanes)
        return index.function.load(kind, self.at(index)).to(self.dtype)

    def store(self, index: Value, x: Value) -> None:
        index.function.store(x.to(self.stored), self.at(index))


def as_key(x: Value) -> Value:
    """An integer that sorts in the same order as the float `x`."""
    bits = (x + 0.0).view(f"int{x.type.bits}")  # adding 0.0 turns −0.0 into 0.0
    return bits ^ ((bits >> (x.type.bits - 1)) & (2 ** (x.type.bits - 1) - 1))


def rank(keys: Buffer, length: Value, lanes: int, new: Callable[[str], Buffer]) -> Buffer:
    """The ranks of integer keys, which are overwritten. `new` gives a buffer of their length."""
    function, ranks = length.function, new("int32")
    with function.only_if(length <= _LONGEST_COUNTED):
        _by_counting(keys, ranks, length, lanes)
    with function.only_if(length > _LONGEST_COUNTED):
        order = _by_digits(keys, length, new)
        function.each(length, lambda i: ranks.store(order.load(i), i))
    return ranks


def _by_counting(keys: Buffer, ranks: Buffer, length: Value, lanes: int) -> None:
    function = length.function
    lane = function.constant(Type("int32", lanes), list(range(lanes)))

    def block(first: Value, _: Carried) -> Carried:
        own, end = keys.load(first, lanes), (first + lanes).at_most(length)

        def count(
            start: Value | int, stop: Value, below: Carried, precedes: Callable[..., Value]
        ) -> Carried:
            def step(i: Value, below: Carried) -> Carried:
                return [precedes(keys.load(i).splat(lanes), i).select(below[0] + 1, below[0])]

            return function.loop(start, stop, below, step)

        def within(key: Value, i: Value) -> Value:
            return (key < own) | ((key <= own) & ((i - first).to("int32").splat(lanes) < lane))

        below = count(0, first, [lane.like(0)], lambda key, _: key <= own)
        below = count(first, end, below, within)
        ranks.store(first, count(end, length, below, lambda key, _: key < own)[0])
        return []

    function.loop(0, length, [], block, step=lanes)


def _by_digits(keys: Buffer, length: Value, new: Callable[[str], Buffer]) -> Buffer:
    """Emits a radix sort. Returns a buffer with the original index of the element at each rank."""
    function, width = length.function, Type(keys.dtype).bits
    bits = (length < _WIDE_FROM).select(length.like(_NARROW_DIGIT), _WIDE_DIGIT)
    digits = length.like(1) << bits
    counts = Buffer(function.allocate(4 << _WIDE_DIGIT), "int32")
    order = new("int32")
    function.each(length, lambda i: order.store(i, i))

    def one_digit(state: Carried) -> Carried:
        shift, *addresses = state
        source, origins, target, moved = map(Buffer, addresses, (keys.dtype, "int32") * 2)

        def digit(key: Value) -> Value:
            unsigned = (key ^ -(2 ** (width - 1))).to("int64", unsigned=True)
            return (unsigned >> shift) & (digits - 1)

        def claim(key: Value) -> Value:
            counts.store(bucket := digit(key), (place := counts.load(bucket)) + 1)
            return place

        def accumulate(bucket: Value, total: Carried) -> Carried:
            following = total[0] + counts.load(bucket)
            counts.store(bucket, total[0])
            return [following]

        def move(i: Value) -> None:
            target.store(place := claim(key := source.load(i)), key)
            moved.store(place, origins.load(i))

        def distribute(_: Carried) -> Carried:
            function.loop(0, digits, [length.like(0).to("int32")], accumulate)
            function.each(length, move)
            return [*addresses[2:], *addresses[:2]]

        function.invoke("memset", counts.address, 0, digits * 4)
        function.each(length, lambda i: claim(source.load(i)))
        differs = counts.load(digit(source.load(length.like(0)))).to("int64") < length
        return [shift + bits, *function.when(differs, addresses, distribute)]

    start = [length.like(0), *(x.address for x in (keys, order, new(keys.dtype), new("int32")))]
    return Buffer(function.repeat(start, lambda state: state[0] < width, one_digit)[2], "int32")
