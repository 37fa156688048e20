"""Transposes short rows on the stack, so that each lane of a vector has a row of its own."""

from collections.abc import Callable, Iterable

from xploss._kernels.cpu.frame import Frame
from xploss._kernels.cpu.ir import Carried, Value
from xploss._kernels.cpu.signature import LONGEST_TILED_ROW
from xploss._kernels.cpu.storage import Place
from xploss._plan.stage import ITEM_SIZES

WithRows = Callable[[Callable[[list[Place]], Carried]], Carried]
"""Emits a function of where a block's rows lie, and returns its results."""


class Tile:
    """`count` rows of one array from `origin` on, as a vector for each column."""

    def __init__(self, frame: Frame, name: str, dtype: str, origin: Value, count: Value) -> None:
        self._frame = frame
        self._name = name
        self._dtype = dtype
        self._origin = origin
        self._column_bytes = frame.lanes * ITEM_SIZES[dtype]
        self._address = frame.function.allocate(LONGEST_TILED_ROW * self._column_bytes)
        self._count = count

    def column(self, index: Value) -> Place:
        address = self._address + index * self._column_bytes
        return Place(self._dtype, address, "dense", address, self._frame.lanes)

    def load(self) -> None:
        def copy(with_rows: WithRows, columns: list[Place]) -> None:
            def read(rows: list[Place]) -> Carried:
                parts, side = [row.read(self._dtype) for row in rows], len(columns)
                return [_join(parts[first::side]) for first in range(side)]

            for column, vector in zip(columns, _transpose(with_rows(read)), strict=True):
                column.write(vector)

        self._for_each_block(copy)

    def unload(self) -> None:
        def copy(with_rows: WithRows, columns: list[Place]) -> None:
            vectors, side = _transpose([x.read(self._dtype) for x in columns]), len(columns)

            def write(rows: list[Place]) -> Carried:
                for index in reversed(range(len(rows))):
                    first = index - index % side
                    rows[index].write(vectors[index % side].shuffle(range(first, first + side)))
                return []

            with_rows(write)

        self._for_each_block(copy)

    def prefetch_next(self, index: Value) -> None:
        """Asks for one column's worth of the next tile, which would else be awaited all at once."""
        frame, storage = self._frame, self._frame.access[self._name].storage
        start = self._origin + index * (frame.lanes * ITEM_SIZES[storage])
        place = Place(storage, start, "dense", start, frame.lanes)
        place.prefetch(frame.strides[self._name][frame.unit_loop] * frame.lanes)

    def _for_each_block(self, copy: Callable[[WithRows, list[Place]], None]) -> None:
        """A block has the rows of one register, half of a vector, and at most as many columns."""
        frame, function, height = self._frame, self._frame.function, self._frame.lanes // 2
        side = min(frame.signature.loop_size or height, height)
        access, width = frame.access[self._name], frame.row_sizes[-1]
        *_, unit_stride, stride = frame.strides[self._name]

        def emit_block(top: Value, left: Value) -> Carried:
            mask, start = frame.first_lanes(width - left, side), self._origin + left * stride

            def rows(indices: Iterable[Value]) -> list[Place]:
                addresses = (start + index * unit_stride for index in indices)
                return [
                    Place(access.storage, a, access.along, stride, side, mask) for a in addresses
                ]

            def with_rows(use: Callable[[list[Place]], Carried]) -> Carried:
                # Rows past the end fall on the last one, whose own values are written last.
                return function.choose_many(
                    top + height <= self._count,
                    lambda: use(rows(top + row for row in range(height))),
                    lambda: use(
                        rows((top + row).at_most(self._count - 1) for row in range(height))
                    ),
                )

            columns = [self.column(left + column) for column in range(side)]
            offset = top * ITEM_SIZES[self._dtype]
            copy(with_rows, [c._replace(address=c.address + offset, lanes=height) for c in columns])
            return []

        def emit_half(half: Value, _: Carried) -> Carried:
            top = (1 - half) * height
            return function.loop(0, width, [], lambda left, _: emit_block(top, left), step=side)

        function.loop(0, width.like(2), [], emit_half)


def _join(parts: list[Value]) -> Value:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.lanes)
        parts = [a.shuffle(lanes, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _transpose(vectors: Carried) -> list[Value]:
    """Transposes each square along the vectors, by swapping off-diagonal blocks of every size."""
    side, size = len(vectors), vectors[0].type.lanes
    vectors = list(vectors)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for row in (row for row in range(side) if not row & bit):
            upper, lower = vectors[row], vectors[row + bit]
            vectors[row], vectors[row + bit] = upper.shuffle(low, lower), upper.shuffle(high, lower)
    return vectors
