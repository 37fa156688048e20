"""Writes the kernel of a sweep: the loops over chunks and over units.

The kernel is `kernel(block, first, patience)`. Any number of threads may call it with one block.
Each claims chunks of units, starting at chunk `first`. Whichever finishes the last chunk adds up
the chunks' totals in order, so the result does not depend on who ran what. Each then looks up to
`patience` times whether all is done, and returns that.
"""

from collections.abc import Callable

from xploss._kernels.cpu.frame import Frame
from xploss._kernels.cpu.ir import INDEX, Carried, Function, Type, Value
from xploss._kernels.cpu.reductions import Reductions
from xploss._kernels.cpu.rows import UnitGroup
from xploss._kernels.cpu.signature import WORD, Signature

KERNEL_NAME = "kernel"
_DOUBLE = Type("float64")


def emit(signature: Signature, vector_bytes: int) -> str:
    """The LLVM IR of a kernel, for vector registers of this size."""
    function = Function(KERNEL_NAME, ["block", "first", "patience"])
    address, first, patience = function.arguments
    frame = Frame(function, signature, address, vector_bytes)
    chunks, done = frame.word(frame.block.chunks), frame.address_of(frame.block.done)

    def try_chunk(offset: Value, _: Carried) -> Carried:
        chunk = first + offset
        chunk = (chunk < chunks).select(chunk, chunk - chunks)
        unclaimed = function.atomic_add(_record(frame, chunk), 1).compare("eq", 0)
        return function.when(unclaimed, [], lambda _: run_chunk(chunk))

    def run_chunk(chunk: Value) -> Carried:
        _emit_chunk(frame, chunk)
        last = function.atomic_add(done, 1).compare("eq", chunks - 1)
        return function.when(last, [], finish)

    def finish(_: Carried) -> Carried:
        _emit_finals(frame, chunks)
        function.atomic_add(done, 1)
        return []

    function.loop(0, chunks, [], try_chunk)
    function.repeat(
        [patience],
        lambda left: (left[0] > 0) & (function.atomic_load(done) <= chunks),
        lambda left: [left[0] - 1],
    )
    return function.finish((function.atomic_load(done) > chunks).to(INDEX.dtype))


def _record(frame: Frame, chunk: Value) -> Value:
    return frame.address_of(frame.block.records) + chunk * (frame.block.record_size * WORD)


def _emit_chunk(frame: Frame, chunk: Value) -> None:
    """A chunk is a range of units in loop order, and a line is one run of the innermost loop."""
    function, schedule = frame.function, frame.signature.schedule
    frame.load_arguments()
    *outer_sizes, line_size = frame.unit_sizes
    count = line_size
    for size in outer_sizes:
        count *= size
    start = chunk * frame.word(frame.block.chunk_size)
    stop = (start + frame.word(frame.block.chunk_size)).at_most(count)
    along = frame.signature.lanes == "along"  # and then every lane holds the same unit
    totals = Reductions(function, schedule.totals, frame.lanes, lanes_apart=along)

    def emit_line(line: Value, state: Carried) -> Carried:
        indices, rest = [], line
        for size in reversed(outer_sizes[1:]):
            indices.append(rest % size)
            rest //= size
        origins = frame.advance(frame.origins, [rest, *reversed(indices)], first_loop=0)

        def emit_units(index: Value, count: Value | None, state: Carried) -> Carried:
            group = UnitGroup(frame, origins, index, count)
            return totals.add(state, group.emit(), group.mask)

        begin = (start - line * line_size).at_least(0)
        end = (stop - line * line_size).at_most(line_size)
        return _loop_over_units(frame, begin, end, state, emit_units)

    state = function.loop(start // line_size, (stop - 1) // line_size + 1, totals.start, emit_line)
    shares = [x.lane(0) for x in totals.per_lane(state)] if along else totals.over_lanes(state)
    for index, share in enumerate(shares, 1):
        function.store(share.to("float64"), _record(frame, chunk) + index * WORD)


def _loop_over_units(
    frame: Frame,
    begin: Value,
    end: Value,
    state: Carried,
    body: Callable[[Value, Value | None, Carried], Carried],
) -> Carried:
    if frame.signature.lanes == "along":
        return frame.function.loop(begin, end, state, lambda index, state: body(index, None, state))
    return frame.vector_loop(begin, end, state, body)


def _emit_finals(frame: Frame, chunks: Value) -> None:
    function, schedule = frame.function, frame.signature.schedule
    totals = Reductions(function, schedule.totals, lanes=0, lanes_apart=True)

    def add_record(chunk: Value, state: Carried) -> Carried:
        shares = [
            function.load(_DOUBLE, _record(frame, chunk) + index * WORD)
            for index in range(1, frame.block.record_size)
        ]
        pairs = zip(shares, schedule.totals, strict=True)
        return totals.add(state, [x.to("bool") if n.dtype == "bool" else x for x, n in pairs], None)

    sums = totals.per_lane(function.loop(0, chunks, totals.start, add_record))
    known = dict(frame.uniforms)
    for node, total in zip(schedule.totals, sums, strict=True):
        known[node] = total.to(node.dtype).splat(frame.lanes)
    for index, node in enumerate(schedule.final_results.values(), frame.block.finals):
        (result,) = frame.evaluate([node], known)
        function.store(result.lane(0).to("float64"), frame.address_of(index))
