"""Transposes short rows on the stack, so that each lane of a vector has a row of its own."""

from collections.abc import Callable, Iterable, Sequence

from xploss._kernels.cpu.frame import Frame
from xploss._kernels.cpu.ir import Carried, Value
from xploss._kernels.cpu.signature import LONGEST_TILED_ROW, Signature
from xploss._kernels.cpu.storage import Place
from xploss._plan.stage import ITEM_SIZES

WithRows = Callable[[Callable[[list[Place]], Carried]], Carried]
"""Calls a function with the places of a block's rows, and returns its results. A *block* here is
the rectangle of a tile that is transposed at one time."""
CopyBlock = Callable[[WithRows, list[Place]], None]
CopyPacked = Callable[[list[Place], list[Place]], None]
"""Copies a whole tile, given the vectors of memory that its rows fill, and the tile's columns."""

_PACKED_WIDTHS = (2, 3, 4)


def block_width(signature: Signature, height: int) -> int:
    """The number of columns in a block of a tile.

    It is a power of two, and no more than the rows have, unless they have fewer than 4 elements.

    A wider block would need masks, which on NEON are a branch for each lane.
    """
    return min(1 << ((signature.loop_size or height).bit_length() - 1), height)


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

        def copy_packed(vectors: list[Place], columns: list[Place]) -> None:
            whole = _join([vector.read(self._dtype) for vector in vectors])
            for first, column in enumerate(columns):
                column.write(whole.shuffle(range(first, column.lanes * len(columns), len(columns))))

        self._copy(copy_packed, copy)

    def unload(self) -> None:
        def copy(with_rows: WithRows, columns: list[Place]) -> None:
            vectors, side = _transpose([x.read(self._dtype) for x in columns]), len(columns)

            def write(rows: list[Place]) -> Carried:
                for index in reversed(range(len(rows))):
                    first = index - index % side
                    rows[index].write(vectors[index % side].shuffle(range(first, first + side)))
                return []

            with_rows(write)

        def copy_packed(vectors: list[Place], columns: list[Place]) -> None:
            whole, lanes = _join([x.read(self._dtype) for x in columns]), self._frame.lanes
            order = [column * lanes + row for row in range(lanes) for column in range(len(columns))]
            for index, vector in enumerate(vectors):
                vector.write(whole.shuffle(order[index * lanes : (index + 1) * lanes]))

        self._copy(copy_packed, copy)

    def prefetch_next(self, index: Value) -> None:
        """Prefetches one column's worth of the next tile, so that its load does not stall."""
        frame, storage = self._frame, self._frame.access[self._name].storage
        start = self._origin + index * (frame.lanes * ITEM_SIZES[storage])
        place = Place(storage, start, "dense", start, frame.lanes)
        place.prefetch(frame.strides[self._name][frame.unit_loop] * frame.lanes)

    def _copy(self, copy_packed: CopyPacked, copy: CopyBlock) -> None:
        """Copies the tile by blocks.

        A full tile of very short rows with no gaps between them is moved in whole vectors instead.
        """
        frame, access = self._frame, self._frame.access[self._name]
        size, unit_stride = ITEM_SIZES[access.storage], frame.strides[self._name][-2]

        def among(widths: Sequence[int]) -> Carried:
            if not widths:
                self._for_each_block(copy)
                return []
            width, *others = widths

            def packed() -> Carried:
                starts = [self._origin + index * frame.lanes * size for index in range(width)]
                vectors = [Place(access.storage, x, "dense", x, frame.lanes) for x in starts]
                copy_packed(vectors, [self.column(self._count.like(i)) for i in range(width)])
                return []

            fits = frame.row_sizes[-1].compare("eq", width) & unit_stride.compare(
                "eq", width * size
            )
            full = self._count.compare("eq", frame.lanes)
            return frame.function.choose_many(fits & full, packed, lambda: among(others))

        is_narrow = frame.signature.loop_size == _PACKED_WIDTHS[-1] and access.along == "dense"
        among(_PACKED_WIDTHS if is_narrow else ())

    def _for_each_block(self, copy: CopyBlock) -> None:
        """Emits `copy` for each block of the tile.

        A block has one row for each lane of a register, which is half of a vector, and at most as
        many columns.
        """
        frame, function, height = self._frame, self._frame.function, self._frame.lanes // 2
        side = block_width(frame.signature, height)
        access, width = frame.access[self._name], frame.row_sizes[-1]
        *_, unit_stride, stride = frame.strides[self._name]

        def emit_block(top: Value, left: Value) -> Carried:
            # Masked stores are slow on some CPUs, so the last block overlaps the one before.
            left = left.at_most(width - side).at_least(0)
            mask, start = frame.first_lanes(width, side), self._origin + left * stride

            def rows(indices: Iterable[Value], mask: Value | None) -> list[Place]:
                addresses = (start + index * unit_stride for index in indices)
                return [
                    Place(access.storage, a, access.along, stride, side, mask) for a in addresses
                ]

            def with_rows(use: Callable[[list[Place]], Carried]) -> Carried:
                def all_present() -> Carried:
                    indices = [top + row for row in range(height)]
                    return function.choose_many(
                        width >= side,
                        lambda: use(rows(indices, None)),
                        lambda: use(rows(indices, mask)),
                    )

                def past_the_end() -> Carried:
                    """Handles a block with rows past the end, by pointing them at the last row.

                    The last row's own values are written last, so they overwrite the others.
                    """
                    last = self._count - 1
                    return use(rows(((top + row).at_most(last) for row in range(height)), mask))

                return function.choose_many(top + height <= self._count, all_present, past_the_end)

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
        parts = parts + parts[-1:] * (len(parts) % 2)
        lanes = range(2 * parts[0].type.lanes)
        parts = [a.shuffle(lanes, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _transpose(vectors: Carried) -> list[Value]:
    """Transposes n vectors as a series of n × n squares, by swapping off-diagonal blocks."""
    side, size = len(vectors), vectors[0].type.lanes
    vectors = list(vectors)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for row in (row for row in range(side) if not row & bit):
            upper, lower = vectors[row], vectors[row + bit]
            vectors[row], vectors[row + bit] = upper.shuffle(low, lower), upper.shuffle(high, lower)
    return vectors
