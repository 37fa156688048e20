"""Transposes short rows on the stack, so that each lane of a vector has a row of its own."""

from collections.abc import Callable

from xploss._kernels.cpu.frame import Frame
from xploss._kernels.cpu.ir import Carried, Value
from xploss._kernels.cpu.signature import LONGEST_TILED_ROW
from xploss._kernels.cpu.storage import Place
from xploss._plan.stage import ITEM_SIZES, POSITION


class Tile:
    """The rows of one array from `origin` on, all lanes or `count`, as a vector for each column."""

    def __init__(
        self, frame: Frame, name: str, dtype: str, origin: Value, count: Value | None
    ) -> None:
        self._frame = frame
        self._name = name
        self._dtype = dtype
        self._origin = origin
        self._count = count
        self._column_bytes = frame.lanes * ITEM_SIZES[dtype]
        self._address = frame.function.allocate(LONGEST_TILED_ROW * self._column_bytes)

    def column(self, index: Value) -> Place:
        address = self._address + index * self._column_bytes
        return Place(self._dtype, address, "dense", address, self._frame.lanes)

    def load(self) -> None:
        self._for_each_square(self._copy)

    def unload(self) -> None:
        self._for_each_square(lambda rows, columns: self._copy(columns, rows))

    def prefetch_next(self, index: Value) -> None:
        """Asks for one column's worth of the next tile, which would else be awaited all at once."""
        frame, storage = self._frame, self._frame.access[self._name].storage
        if storage != POSITION:
            start = self._origin + index * (frame.lanes * ITEM_SIZES[storage])
            place = Place(storage, start, "dense", start, frame.lanes)
            place.prefetch(frame.strides[self._name][-2] * frame.lanes)

    def _copy(self, sources: list[Place], destinations: list[Place]) -> None:
        vectors = _transpose([place.read(self._dtype) for place in sources])
        for place, vector in reversed(list(zip(destinations, vectors, strict=True))):
            place.write(vector)

    def _for_each_square(self, copy: Callable[[list[Place], list[Place]], None]) -> None:
        """A square has the side of one register, which is half of a vector."""
        frame, function, side = self._frame, self._frame.function, self._frame.lanes // 2
        access, width = frame.access[self._name], frame.row_sizes[-1]
        *_, unit_stride, stride = frame.strides[self._name]

        def emit_square(top: Value, left: Value) -> Carried:
            indices = [top + row for row in range(side)]
            if self._count is not None:
                # Rows past the end fall on the last one, whose own values are written last.
                indices = [index.at_most(self._count - 1) for index in indices]
            mask, start = frame.first_lanes(width - left, side), self._origin + left * stride
            addresses = [start + index * unit_stride for index in indices]
            rows = [Place(access.storage, a, access.along, stride, side, mask) for a in addresses]
            columns = [self.column(left + column) for column in range(side)]
            offset = top * ITEM_SIZES[self._dtype]
            copy(rows, [c._replace(address=c.address + offset, lanes=side) for c in columns])
            return []

        def emit_half(half: Value, _: Carried) -> Carried:
            top = (1 - half) * side
            return function.loop(0, width, [], lambda left, _: emit_square(top, left), step=side)

        function.loop(0, width.like(2), [], emit_half)


def _transpose(vectors: list[Value]) -> list[Value]:
    """Swaps the off-diagonal blocks of every size, as the recursive transposition does."""
    size = len(vectors)
    vectors = list(vectors)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for row in (row for row in range(size) if not row & bit):
            upper, lower = vectors[row], vectors[row + bit]
            vectors[row], vectors[row + bit] = upper.shuffle(low, lower), upper.shuffle(high, lower)
    return vectors
