"""Devices, streams, transfers and memory, as the stand-in for CuPy sees them."""

import gc
import mmap
import re
import weakref

import numpy as np
import pytest
import torch

import xploss
from tests.cuda import emulator, toolchain
from tests.cuda.layouts import CE, MSE, classes, normal, pair, weighted
from tests.cuda.posing import posing
from tests.support.compare import assert_close
from tests.support.user_losses import MedianGapLoss


def test_a_call_runs_on_the_arrays_device_and_the_current_stream(cupy):
    (pred, target), _ = pair(5000)
    with cupy.cuda.Device(1):
        pred = cupy.asarray(pred)
    with cupy.cuda.Stream(77), emulator.recording() as record:
        results = MSE.value_and_grad(pred, target)
    assert [(launch.device, launch.stream) for launch in record.launches] == [(1, 77)] * 2
    assert [result.device.id for result in results] == [1, 1]
    assert emulator.state.device == 0


@pytest.mark.parametrize("kernels", [True, False])
def test_inputs_on_two_gpus_are_refused(cupy, kernels):
    pred = cupy.asarray(np.ones(3))
    with cupy.cuda.Device(2):
        weight = cupy.asarray(np.ones(3))
    message = "MSELoss: pred is on GPU 0 but sample_weight is on GPU 2"
    with xploss.use_kernels(kernels), pytest.raises(ValueError, match=message):
        MSE(pred, pred, sample_weight=weight)


def test_an_array_parameter_is_uploaded_once_and_freed_with_its_loss(cupy):
    loss, inputs = weighted(4), [cupy.asarray(x) for x in classes(5, 4)[0]]
    with emulator.recording() as record:
        loss(*inputs)
        loss.grad(*inputs)
    (upload,) = record.uploads
    copy = weakref.ref(upload.bytes.base)
    del record, upload
    assert copy() is not None
    del loss
    gc.collect()
    assert copy() is None


def test_host_data_is_read_afresh_even_if_it_is_read_only(cupy):
    pred, target = cupy.asarray(np.zeros(3)), np.zeros(3)
    for number in (1.0, 2.0):
        target.flags.writeable = True
        target[:] = number
        target.flags.writeable = False
        assert MSE(pred, target).get() == number**2


def test_a_cupy_array_can_be_a_parameter(cupy):
    (logits, labels), weight = classes(5, 4)[0], np.arange(4.0)
    loss = xploss.CrossEntropyLoss(cupy.asarray(weight))
    assert_close(
        loss(cupy.asarray(logits), labels).get(), loss.replace(class_weight=weight)(logits, labels)
    )
    with pytest.raises(ValueError, match="class_weight is -3"):
        xploss.CrossEntropyLoss(cupy.asarray(-weight))


def test_new_sizes_and_parameter_values_compile_nothing(cupy):
    with emulator.recording() as record:
        for rows, length, smoothing in [(1, 70, 0.125), (9, 1001, 0.5)]:
            CE.replace(label_smoothing=smoothing)(*map(cupy.asarray, classes(rows, length)[0]))
    assert len({launch.source for launch in record.launches}) == 1


@pytest.mark.parametrize(("smoothing", "passes"), [(0.0, 1), (0.125, 2)])
def test_a_neutral_parameter_costs_no_pass(cupy, smoothing, passes):
    with emulator.recording() as record:
        CE.replace(label_smoothing=smoothing)(*map(cupy.asarray, classes(1, 70)[0]))
    assert record.launches[0].source.count("// Pass ") == passes


@pytest.mark.parametrize(("loss", "make"), [(MSE, pair), (CE, classes)], ids=["elements", "rows"])
def test_memory_is_the_gradient_and_under_one_percent(cupy, loss, make):
    pred, target = map(cupy.asarray, make(16, 4096, dtype="float16")[0])
    with emulator.recording() as record:
        loss.value_and_grad(pred, target, sample_weight=cupy.asarray(np.ones(16, "f")))
    assert 1 <= sum(memory.bytes.size for memory in record.allocations) / (2 * pred.size) < 1.01


def test_explain_says_why_there_is_no_kernel(cupy):
    pred, empty = cupy.asarray(np.ones((2, 3))), cupy.asarray(np.ones(0))
    assert "plain CuPy code, because the formula uses xp.sort" in MedianGapLoss().explain(
        pred, pred
    )
    assert "because the input is empty" in MSE.explain(empty, empty)
    with xploss.use_kernels(False):
        assert "because kernels are switched off" in MSE.explain(pred, pred)
        with pytest.raises(ValueError, match="shape"):
            MSE.explain(pred, empty)


def test_a_kernel_that_cannot_be_loaded_leaves_the_formulas_and_one_warning(cupy, monkeypatch):
    def refuse(self, cubin):
        raise RuntimeError("CUDA_ERROR_INVALID_IMAGE")

    monkeypatch.setattr(cupy.cuda.Module, "load", refuse)
    monkeypatch.setattr("xploss._kernels.switch._warned", set())
    with cupy.cuda.Device(9):  # on which nothing has been loaded
        pred, target = cupy.asarray(np.ones(4)), cupy.asarray(np.zeros(4))
    with pytest.warns(RuntimeWarning, match="CUDA_ERROR_INVALID_IMAGE") as warned:
        value, grad = MSE(pred, target), MSE.grad(pred, target)
    assert (len(warned), value.get(), grad.get().tolist()) == (1, 1, [0.5] * 4)
    assert re.search("plain CuPy code, because .*INVALID_IMAGE", MSE.explain(pred, target))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_gpu_that_computes_wrongly_leaves_the_formulas_and_one_warning(library, monkeypatch):
    monkeypatch.setattr(emulator, "execute", lambda launch: None)
    monkeypatch.setattr("xploss._kernels.switch._warned", set())
    with emulator.installed() as cupy, posing(), cupy.cuda.Device(8):  # a GPU not yet tried
        pred, target = map({"cupy": cupy, "torch": torch}[library].asarray, np.eye(2))
        pred.gpu = target.gpu = 8
        with pytest.warns(RuntimeWarning, match="failed a trial on this GPU") as warned:
            results = MSE(pred, target), MSE.grad(pred, target)
        assert re.search("plain .* because .*came out wrong", MSE.explain(pred, target))
    value, grad = (x.get() if library == "cupy" else x for x in results)
    assert (len(warned), value, grad.tolist()) == (1, 1, [1, -1])


def test_a_kernel_stays_loaded_when_the_caches_are_emptied(cupy, monkeypatch):
    """A CUDA graph may still hold it."""
    pred = cupy.asarray(np.ones(4))
    MSE.value_and_grad(pred, pred)
    xploss._cache.clear()
    monkeypatch.delattr(cupy.cuda, "Module")
    assert "fused CUDA" in MSE.explain(pred, pred)


@pytest.mark.parametrize(
    ("loss", "make", "launches"),
    [
        (CE.replace(ignore_index=1), lambda: classes(40, 70), 2),
        (weighted(70), lambda: classes(40, 70), 2),
        (MSE, lambda: pair(40, 70, where=normal(40, 70) > 0), 2),
        (MSE, lambda: pair(40, 70, sample_weight=normal(40) ** 2), 3),
    ],
    ids=["ignored", "class-weights", "mask", "weights-of-another-shape"],
)
def test_a_mean_totals_its_weight_beside_its_value(cupy, loss, make, launches):
    inputs, keywords = make()
    with emulator.recording() as record:
        value = loss(*map(cupy.asarray, inputs), **keywords)
    assert len(record.launches) == launches
    assert_close(value.get(), loss(*inputs, **keywords), ulps=4)


def untouched(*shape):
    """Zeros that take memory only where they are written."""
    memory = mmap.mmap(-1, 2 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return np.frombuffer(memory, "float16").reshape(shape)


@pytest.mark.parametrize(
    ("loss", "shape", "view"),
    [
        (xploss.MSELoss(reduction="sum"), (2**32 + 5,), np.s_[:]),
        (xploss.MSELoss(reduction="sum"), (2**16 + 1, 2**16 + 1), np.s_[:, :-1]),
        (xploss.SumSquaredErrorLoss(reduction="none"), (2**20 + 1, 2**12), np.s_[:]),
    ],
    ids=["contiguous", "strided", "rows"],
)
def test_indices_beyond_32_bits(cupy, monkeypatch, loss, shape, view):
    """Only the first block of the real grid runs. Its last step starts at element 2³²."""
    monkeypatch.setattr(emulator.state, "most_blocks", 1)
    pred = untouched(*shape)[view]
    pred[np.unravel_index(2**32 + 1, pred.shape)] = 3
    with emulator.recording() as record:
        value = loss(emulator.wrap(pred), emulator.wrap(untouched(*shape)[view]))
    first_share = record.allocations[-1].bytes.view("float64")[0] if value.ndim == 0 else None
    assert (value.get()[-1] if value.ndim else first_share) == 9


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_compiler_skips_unless_it_is_required(monkeypatch, required, outcome):
    monkeypatch.setattr(toolchain, "_COMPILER", "no-such-compiler")
    monkeypatch.setenv("XPLOSS_REQUIRE_EMULATION", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=r"C\+\+20") as raised:
        toolchain.require_compiler()
    assert raised.type is outcome.Exception
