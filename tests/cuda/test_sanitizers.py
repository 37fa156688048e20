"""Each loop shape under the address, alignment and thread sanitizers."""

import struct
import subprocess

import numpy as np
import pytest

import xploss
from tests.cuda import emulator, toolchain
from tests.cuda.layouts import CE, LAYOUTS, MSE, ONE_OF_EACH_SHAPE, LogSumSquares, classes, pair
from tests.cuda.toolchain import SHIM, build
from xploss._kernels.cuda.emit import prelude

pytestmark = pytest.mark.second_tier

MEMORY, THREAD = "address,alignment", "thread"


def record(loss, inputs, keywords):
    with emulator.installed() as cupy, emulator.recording() as recorded:
        arrays = {name: cupy.asarray(x) for name, x in keywords.items()}
        # A new loss, whose parameters have yet to be uploaded.
        loss.replace().value_and_grad(*map(cupy.asarray, inputs), **arrays)
    return recorded


def executable(sanitizers, kernels, header):
    """`kernels` are pairs of source and name, in the order of the table of entries."""
    lines, sources = ['#include "cuda.h"', header], list(dict(kernels))
    for number, source in enumerate(sources):
        lines += [f"namespace source{number} {{", toolchain.without_prelude(source), "}"]
    entries = [toolchain.entry(f"source{sources.index(text)}::{name}") for text, name in kernels]
    lines.append(f"extern const Entry entries[] = {{{', '.join(entries)}}};")
    text = "\n".join(lines).replace('extern "C" __global__', "__global__")  # names repeat

    flags = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-pthread")
    objects = [build(*flags, "-c", SHIM / name) for name in ("threads.cpp", "float16.cpp")]
    return build(*flags, *objects, "-xc++", "-", source=text)


def kernels_of(*recordings):
    launches = [launch for recorded in recordings for launch in recorded.launches]
    return list(dict.fromkeys((launch.source, launch.name) for launch in launches))


def replay(program, kernels, recorded):
    def words(*numbers):
        return struct.pack(f"{len(numbers)}q", *numbers)

    buffers = [(1, x) for x in recorded.uploads] + [(0, x) for x in recorded.allocations]
    script = [words(len(buffers))]
    for is_input, memory in buffers:
        script += [words(memory.ptr, is_input, memory.bytes.size), memory.bytes.tobytes()]
    script.append(words(len(recorded.launches)))
    for launch in recorded.launches:
        index = kernels.index((launch.source, launch.name))
        script += [words(index, launch.blocks, launch.threads, len(launch.arguments))]
        script += [launch.arguments]
    done = subprocess.run([program], input=b"".join(script), capture_output=True, timeout=300)
    return done.returncode, done.stderr.decode()


def bad_labels(length):
    return (
        xploss.CrossEntropyLoss(np.ones(length)),
        [np.zeros((3, length), "f"), np.array([-1, length, 2**40])],
        {},
    )


@pytest.mark.parametrize("sanitizers", [MEMORY, THREAD])
def test_every_layout_is_clean(sanitizers, monkeypatch, pytestconfig):
    every = pytestconfig.getoption("matrix")
    calls = {x.name: (x.loss, *x.make()) for x in LAYOUTS if every or x.name in ONE_OF_EACH_SHAPE}
    # Real parts would take thousands of threads, so a short row is cut into three.
    monkeypatch.setattr("xploss._kernels.long_rows._LONG_ROW", 4400)
    monkeypatch.setattr("xploss._kernels.long_rows._PART", 2100)
    calls["block-parts"] = (LogSumSquares(), *pair(4405))
    calls |= {f"bad-labels-{length}": bad_labels(length) for length in (3, 301)}
    recordings = {name: record(*call) for name, call in calls.items()}
    assert "a.last_row_count" in recordings["block-parts"].launches[0].source
    kernels = kernels_of(*recordings.values())
    program = executable(sanitizers, kernels, prelude())
    for name, recorded in recordings.items():
        assert replay(program, kernels, recorded) == (0, ""), name


@pytest.mark.parametrize(
    ("sanitizers", "call", "right", "wrong", "report"),
    [
        (MEMORY, (MSE, *pair(9)), "i < count - spanned", "i <= count - spanned", "heap-buffer"),
        (MEMORY, (MSE, *pair(9, view=lambda x: x[1:])), "? head : count", "? 0 : 0", "misaligned"),
        (THREAD, (CE, *classes(1, 2051)), "__syncthreads();  // the next", "//", "data race"),
    ],
    ids=["tail", "alignment", "barrier"],
)
def test_a_planted_fault_is_caught(sanitizers, call, right, wrong, report):
    recorded = record(*call)
    kernels = kernels_of(recorded)
    program = executable(sanitizers, kernels, prelude().replace(right, wrong))
    status, errors = replay(program, kernels, recorded)
    assert status != 0
    assert report in errors
