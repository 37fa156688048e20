"""The kernels that hold whole rows: at odd sizes, for other CPUs, and in CUDA."""

import re
from unittest import mock

import numpy as np
import pytest

import xploss
from tests.cuda import emulator, nvrtc
from tests.cuda import test_sanitizers as sanitizers
from tests.ordered.test_every_loss import CASES, value_and_grad
from tests.support.compare import assert_close
from tests.support.cpu import compiling_for
from xploss._kernels.cuda.emit import prelude
from xploss.cupy import kernel_source

each_loss = pytest.mark.parametrize("name", list(CASES)[:6])


def speech(rng, frames, samples, classes, width):
    return [
        rng.normal(size=(frames, samples, classes)),
        rng.integers(1, classes, (samples, width)),
        rng.integers(frames + 1, size=samples),
        rng.integers(width + 1, size=samples),
    ]


def test_ctc_matches_its_formulas_at_any_size():
    """Among these, the targets are longer than a whole sample, and samples share a chunk."""
    rng, loss = np.random.default_rng(0), xploss.CTCLoss(reduction="none")
    for sizes in [(1, 1, 2, 0), (2, 3, 2, 40), (33, 2, 17, 15), (40, 3, 3, 16), (3, 700, 4, 2)]:
        inputs = speech(rng, *sizes)
        with xploss.use_kernels(False):
            want = loss.value_and_grad(*inputs)
        assert_close(loss.value_and_grad(*inputs), want, terms=1)


@pytest.mark.matrix
@each_loss
def test_with_narrower_vectors(name, dtype):
    with compiling_for("haswell"):
        got = CASES[name].loss.value_and_grad(*CASES[name].arrays(dtype))
    assert_close(got, value_and_grad(CASES[name]))


@pytest.mark.matrix(unless=lambda name: name == "ctc")
@each_loss
def test_nvrtc_compiles_it_without_atomics(name):
    source = kernel_source(
        CASES[name].loss.replace(reduction="mean"), *CASES[name].arrays("float32")
    )
    assert not re.search(r"\b(atom|red)\.", nvrtc.compile_for("sm_90", source).ptx)


def test_a_gpu_leaves_long_rows_to_its_library_s_sort():
    x, time = np.random.default_rng(0).normal(size=(2, 300))
    loss, inputs = xploss.CoxLoss(), [x, time.round(1), time % 0.2 > 0.1]
    with emulator.installed() as cupy:
        arrays = list(map(cupy.asarray, inputs))
        assert "sorts rows of more than 256" in loss.explain(*arrays)
        assert_close(loss.grad(*arrays).get(), loss.grad(*inputs))


@pytest.mark.matrix
@pytest.mark.parametrize("checks", [sanitizers.MEMORY, sanitizers.THREAD])
def test_cuda_has_no_race_and_no_stray_access(checks):
    calls = [(case.loss, case.inputs) for case in list(CASES.values())[1:6]]
    inputs = speech(np.random.default_rng(1), 9, 2, 5, 6)
    calls.append((xploss.CTCLoss(), xploss.CTCLoss._all_inputs(inputs, {})))
    # A recording holds only the arrays that were uploaded, so these targets are padded already.
    with mock.patch("xploss.losses.ordered.ctc.with_padded_targets", lambda _, *inputs: inputs):
        recordings = [sanitizers.record(loss, inputs, {}) for loss, inputs in calls]
    kernels = sanitizers.kernels_of(*recordings)
    program = sanitizers.executable(checks, kernels, prelude())
    for recorded in recordings:
        assert sanitizers.replay(program, kernels, recorded) == (0, "")
