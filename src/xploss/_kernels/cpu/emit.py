"""Writes the kernel of a sweep: the loops over chunks and over units.

The kernel is `kernel(block, chunk, worker)`. Any thread may run any chunk of units, and leaves that
chunk's share of each total in the argument block. A last call, with `chunk` equal to the number of
chunks, adds those shares in order, so the result does not depend on which thread ran which chunk.
"""

import operator
from collections.abc import Callable
from functools import reduce

from xploss._kernels.cpu.frame import Frame
from xploss._kernels.cpu.ir import Carried, Function, Type, Value
from xploss._kernels.cpu.materialised import MaterialisedRows, buffers_of
from xploss._kernels.cpu.reductions import Reductions
from xploss._kernels.cpu.rows import UnitGroup, group_size, ways_for
from xploss._kernels.cpu.signature import Signature

KERNEL_NAME = "kernel"
_DOUBLE = Type("float64")


def emit(signature: Signature, vector_bytes: int, *, has_float16: bool = False) -> Function:
    """A kernel for vector registers of this size."""
    masks = None if vector_bytes == 64 else f"int{Type(signature.schedule.dtype).bits}"
    arguments = ["block", "chunk", "worker"]
    function = Function(KERNEL_NAME, arguments, has_float16=has_float16, mask_dtype=masks)
    address, chunk, worker = function.arguments
    frame = Frame(function, signature, address, vector_bytes)
    frame.load_arguments()
    chunks = frame.words[frame.block.chunks]
    with function.only_if(chunk < chunks):
        if signature.extents:
            _emit_materialised_chunk(frame, chunk, worker)
        else:
            _emit_chunk(frame, chunk)
    with function.only_if(chunk >= chunks):
        _emit_finals(frame, chunks)
    return function.finish()


def _share(frame: Frame, chunk: Value, total: int) -> Value:
    """The address of a chunk's share of a total."""
    return frame.words.address(chunk * frame.block.record_size + (frame.block.records + total))


def _emit_chunk(frame: Frame, chunk: Value) -> None:
    """Emits the work for one chunk, which is a range of units in loop order.

    A *line* is one run of the innermost loop over units.
    """
    function, schedule = frame.function, frame.signature.schedule
    *outer_sizes, line_size = frame.unit_sizes
    count = line_size
    for size in outer_sizes:
        count *= size
    start = chunk * frame.words[frame.block.chunk_size]
    stop = (start + frame.words[frame.block.chunk_size]).at_most(count)
    totals = Reductions(function, schedule.totals, frame.lanes, lanes_apart=False)
    ways = ways_for(frame)

    def emit_line(line: Value, state: Carried) -> Carried:
        indices, rest = [], line
        for size in reversed(outer_sizes[1:]):
            indices.append(rest % size)
            rest //= size
        origins = frame.advance(frame.origins, [rest, *reversed(indices)], first_loop=0)

        def emit_units(index: Value, count: Value | None, state: Carried) -> Carried:
            group = UnitGroup(ways[0], origins, index, count)
            return totals.add(state, group.emit(*ways[1:]), group.mask)

        begin = (start - line * line_size).at_least(0)
        end = (stop - line * line_size).at_most(line_size)
        return _loop_over_units(frame, begin, end, state, emit_units)

    state = function.loop(start // line_size, (stop - 1) // line_size + 1, totals.start, emit_line)
    for index, share in enumerate(totals.over_lanes(state)):
        function.store(share.to("float64"), _share(frame, chunk, index))
    with function.only_if(frame.streams):
        function.fence()


def _emit_materialised_chunk(frame: Frame, chunk: Value, worker: Value) -> None:
    function, words, block = frame.function, frame.words, frame.block
    workspace = words[block.workspace] + worker * words[block.workspace_size]
    rows = MaterialisedRows(frame, workspace, buffers_of(frame.signature))
    size = words[block.chunk_size]
    totals = Reductions(function, frame.signature.schedule.totals, lanes=0, lanes_apart=True)

    def emit_unit(unit: Value, state: Carried) -> Carried:
        indices = []
        for count in reversed(frame.unit_sizes[1:]):
            indices.append(unit % count)
            unit //= count
        terms = rows.emit_unit(frame.advance(frame.origins, [unit, *indices[::-1]], first_loop=0))
        return totals.add(
            state, [x.lane(0).to("float64" if x.type.is_float else "bool") for x in terms], None
        )

    stop = ((chunk + 1) * size).at_most(reduce(operator.mul, frame.unit_sizes))
    state = function.loop(chunk * size, stop, totals.start, emit_unit)
    assert rows.taken == buffers_of(frame.signature), "the workspace would be overrun"
    for index, share in enumerate(totals.per_lane(state)):
        function.store(share.to("float64"), _share(frame, chunk, index))


def _loop_over_units(
    frame: Frame,
    begin: Value,
    end: Value,
    state: Carried,
    body: Callable[[Value, Value | None, Carried], Carried],
) -> Carried:
    if frame.signature.lanes == "across":
        return frame.vector_loop(begin, end, state, body)
    size = group_size(frame) if frame.signature.lanes == "along" else end.like(frame.lanes)
    return frame.function.loop(
        begin, end, state, lambda i, state: body(i, (end - i).at_most(size), state), step=size
    )


def _emit_finals(frame: Frame, chunks: Value) -> None:
    function, schedule = frame.function, frame.signature.schedule
    totals = Reductions(function, schedule.totals, lanes=0, lanes_apart=True)

    def add_record(chunk: Value, state: Carried) -> Carried:
        shares = [
            function.load(_DOUBLE, _share(frame, chunk, index))
            for index in range(frame.block.record_size)
        ]
        pairs = zip(shares, schedule.totals, strict=True)
        return totals.add(state, [x.to("bool") if n.dtype == "bool" else x for x, n in pairs], None)

    sums = totals.per_lane(function.loop(0, chunks, totals.start, add_record))
    known = dict(frame.uniforms)
    for node, total in zip(schedule.totals, sums, strict=True):
        known[node] = total.to(node.dtype).splat(frame.lanes)
    for name, node in schedule.final_results.items():
        frame.scalar(name).write(*frame.evaluate([node], known))
