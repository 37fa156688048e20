"""The kernels that hold whole rows: at odd sizes, for other CPUs, and in CUDA."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import xploss
from tests.cases import FIRST_CASES, ordered, over
from tests.cuda import emulator, nvrtc
from tests.cuda import test_sanitizers as sanitizers
from tests.support.backends import BACKENDS, over_backends
from tests.support.compare import assert_close
from tests.support.cpu import compiled_signatures, compiling_for
from xploss._graph.ordered import scan
from xploss._kernels.cpu.emit import emit
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.cuda.emit import prelude
from xploss._plan.request import VALUE
from xploss._plan.stage import ArrayInfo
from xploss.cupy import kernel_source

CASES = [case for case in ordered.CASES if case in FIRST_CASES]
each_loss = over(CASES)
SKIP_STEPS = ("numpy", "numpy-plain", "torch-plain", "jax-jit", "jax-kernels", "cuda-emulated")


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
def test_with_narrower_vectors(case, dtype):
    with compiling_for("haswell"):
        got = case.loss.value_and_grad(*case.sample(dtype))
    with xploss.use_kernels(False):
        assert_close(got, case.loss.value_and_grad(*case.sample("float64")))


@pytest.mark.matrix(unless=lambda case: case.unusual)
@each_loss
def test_nvrtc_compiles_it_without_atomics(case):
    source = kernel_source(case.loss, *case.sample())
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
    calls = [(case.loss, case.sample("float64")) for case in CASES[1:]]
    inputs = speech(np.random.default_rng(1), 9, 2, 5, 6)
    calls.append((xploss.CTCLoss(), xploss.CTCLoss()._all_inputs(inputs, {})))
    # A recording holds only the arrays that were uploaded, so these targets are padded already.
    with mock.patch("xploss.losses.ordered.ctc.with_padded_targets", lambda _, *inputs: inputs):
        recordings = [sanitizers.record(loss, inputs, {}) for loss, inputs in calls]
    kernels = sanitizers.kernels_of(*recordings)
    program = sanitizers.executable(checks, kernels, prelude())
    for recorded in recordings:
        assert sanitizers.replay(program, kernels, recorded) == (0, "")


@each_loss
def test_a_kernel_allocates_nothing(case):
    with compiled_signatures() as signatures:
        case.loss.value_and_grad(*case.sample())
    called = {x for signature in signatures for x in emit(signature, 64).declarations}
    assert any(signature.extents for signature in signatures)
    assert not [x for x in called if "alloc" in x]


@pytest.mark.parametrize("shape", [(300, 400), (2, 150, 400), (150, 2, 400)])
def test_each_thread_has_rows_of_its_own_also_under_vmap(shape):
    """Threads share the lists in the first two shapes, and the examples in the last."""
    x, grades = torch.randn(2, *shape, dtype=torch.float64)
    loss, before = xploss.ListMLELoss(reduction="sum"), torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        got = (torch.vmap(loss.grad) if len(shape) == 3 else loss.grad)(x, grades)
    finally:
        torch.set_num_threads(before)
    with xploss.use_kernels(False):
        assert_close(got, loss.grad(x, grades), terms=1)


def test_the_workspace_grows_with_the_threads_and_not_with_the_samples(monkeypatch):
    monkeypatch.setattr("xploss._kernels.cpu.executable._MOST_WORKERS", 2)
    loss, sizes = xploss.ListMLELoss(), []
    for lists in (100, 1000):
        x = ArrayInfo.contiguous((lists, 1000), "float32", 4)
        plan = loss._spec.plan((VALUE,), given := {"pred": x, "target": x}, "float32", True)
        executable = CpuExecutable.arrange(plan, given)()
        sizes += [y.scratch[-1].shape for y in (executable, executable.repeated(50, [0, 0]))]
    assert len(set(sizes)) == 1
    assert sizes[0][0] == 2


class StepCount(xploss.Rowwise):
    """How many steps of a scan run, where only those with a positive target are needed."""

    def formula(self, xp, pred, target):
        def step(index, counts):
            return [counts[0] + 1], []

        (counts,), _ = scan(xp, step, [0 * pred], like=pred, over=pred, needed=target > 0)
        return xp.max(counts, axis=-1, keepdims=True)


@pytest.mark.every_route
@over_backends([x for x in BACKENDS if x.name in SKIP_STEPS])
def test_a_scan_skips_the_steps_that_are_not_needed(xp):
    target = np.array([[0, 1, 0, 0, 1, 1, 0]], "float32")
    assert xp.run(StepCount(), "__call__", target, target) == 3


@pytest.mark.parametrize("kernels", [True, False])
def test_the_longest_list_may_be_nearly_all_padding(kernels):
    """If every item took a step, the formulas would need many minutes."""
    x, grades = np.random.default_rng(0).normal(size=(2, 2, 100_000))
    real, loss = np.arange(100_000) % 10_000 == 7, xploss.PairwiseLogisticLoss("ndcg")
    with xploss.use_kernels(kernels):
        value, grad = loss.value_and_grad(x, abs(grades), where=np.stack([real, real]))
    assert_close((value, grad[:, real]), loss.value_and_grad(x[:, real], abs(grades[:, real])))
    assert not grad[:, ~real].any()


def test_a_longer_list_is_refused(xp):
    x = np.zeros(100_001, "float32")
    with pytest.raises(ValueError, match="each row has 100001 items, but the limit is 100000"):
        xp.run(xploss.PairwiseLogisticLoss(), "__call__", x, x)


class FibonacciLoss(xploss.Rowwise):
    def formula(self, xp, pred, target):
        def step(index, carried):
            return [carried[0] + carried[1], carried[0]], []

        (a, b), _ = scan(xp, step, [pred, target], like=pred, over=pred)
        return xp.sum(a + b, axis=-1, keepdims=True)


def test_a_carried_row_may_take_the_place_of_another(xp):
    ones = np.ones((2, 3), "float32")
    assert xp.run(FibonacciLoss(), "__call__", ones, ones) == 24
