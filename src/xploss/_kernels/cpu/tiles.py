"""Transposes short rows on the stack, so that each lane of a vector has a row of its own."""

from collections.abc import Callable

from xploss._kernels.cpu.frame import Frame
from xploss._kernels.cpu.ir import Carried, Value
from xploss._kernels.cpu.signature import LONGEST_TILED_ROW
from xploss._kernels.cpu.storage import Place
from xploss._kernels.stage import ITEM_SIZES


class Tile:
    """The `count` rows of one array that start at `origin`, as one vector for each column."""

    def __init__(self, frame: Frame, name: str, dtype: str, origin: Value, count: Value) -> None:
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

    def _copy(self, sources: list[Place], destinations: list[Place]) -> None:
        vectors = _transpose([place.read(self._dtype) for place in sources])
        for place, vector in reversed(list(zip(destinations, vectors, strict=True))):
            place.write(vector)

    def _for_each_square(self, copy: Callable[[list[Place], list[Place]], None]) -> None:
        frame, lanes = self._frame, self._frame.lanes
        access, width = frame.access[self._name], frame.row_sizes[-1]
        *_, unit_stride, stride = frame.strides[self._name]
        last_row = self._count - 1

        def emit_square(first: Value, _: Carried) -> Carried:
            mask = frame.first_lanes(width - first)
            start = self._origin + first * stride
            # Rows past the end fall on the last one. Writing backwards leaves its own values there.
            addresses = [start + last_row.at_most(row) * unit_stride for row in range(lanes)]
            rows = [Place(access.storage, a, access.along, stride, lanes, mask) for a in addresses]
            copy(rows, [self.column(first + column) for column in range(lanes)])
            return []

        frame.function.loop(0, width, [], emit_square, step=lanes)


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
