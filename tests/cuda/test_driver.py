"""CUDA tensors through the real `cuda.bindings` and NVRTC, down to a stand-in for the driver.

Each function marked `@under_driver` runs in one other process, which has loaded the stand-in.
"""

import functools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import xploss.torch
from tests.cuda import emulator, nvrtc, toolchain
from tests.cuda.driver import NO_BINARY_FOR_GPU, UNKNOWN, Driver
from tests.cuda.layouts import MSE, classes
from tests.cuda.posing import posing
from xploss._backends.torch import cuda
from xploss._kernels import switch

pytestmark = pytest.mark.second_tier

# A test that needs a GPU on which nothing is loaded yet has one of its own.
HOPPER, AMPERE, FUTURE, ANCIENT, REFUSING, UNBOUND = range(6)
ARCHITECTURES = [90, 80, 990, 35, 90, 90]
LEGACY_STREAM = 1


@pytest.fixture(scope="module")
def process():
    if torch.cuda.is_available():
        pytest.skip("there is a real driver, on which the whole suite runs")
    nvrtc.require()
    toolchain.require_compiler()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def under_driver(test):
    def in_process(process):
        process.submit(_run, test.__name__).result()

    in_process.body = test
    return in_process


@functools.cache
def _driver():
    return Driver(ARCHITECTURES)


def _run(name):
    warnings.simplefilter("error", RuntimeWarning)
    switch._warned.clear()
    driver = _driver()
    with posing(cuda._load), mock.patch.dict(driver.failures):
        globals()[name].body(driver)


def on(gpu, *tensors):
    for x in tensors:
        x.gpu = gpu
    return tensors


def pair_on(gpu):
    return on(gpu, torch.full((5,), 3.0), torch.ones(5))


@under_driver
def test_a_training_step_needs_no_cupy(driver):
    logits, labels = map(torch.from_numpy, classes(40, 301)[0])
    labels[::3] = -100
    ours, theirs = logits.clone().requires_grad_(), logits.double().requires_grad_()
    with emulator.recording() as record:
        value = xploss.torch.CrossEntropyLoss()(ours, labels)
        (3 * value).backward()
    want = torch.nn.CrossEntropyLoss()(theirs, labels)
    (3 * want).backward()
    torch.testing.assert_close(value, want.float())
    torch.testing.assert_close(ours.grad, theirs.grad.float())
    assert {(launch.device, launch.stream) for launch in record.launches} == {(0, LEGACY_STREAM)}
    assert all(module.image.startswith(b"\x7fELF") for module in driver.modules)
    assert "cupy" not in sys.modules


@under_driver
def test_a_call_leaves_other_gpus_and_the_current_context_alone(driver):
    MSE(*pair_on(HOPPER))
    before = set(driver.retained)
    with (
        mock.patch.object(driver.thread, "gpu", HOPPER),
        emulator.Stream(77),
        emulator.recording() as record,
    ):
        assert MSE(*pair_on(AMPERE)) == 4
        assert driver.thread.gpu == HOPPER
    assert [(launch.device, launch.stream) for launch in record.launches] == [(AMPERE, 77)]
    assert driver.retained == before | {AMPERE}


@under_driver
def test_a_thread_without_a_context_can_launch_and_keeps_one(driver):
    """As autograd's are, until torch first calls the runtime in them. cuBLAS warns without one."""
    MSE(*pair_on(AMPERE))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(MSE, *pair_on(AMPERE)).result() == 4
        assert thread.submit(lambda: driver.thread.gpu).result() == AMPERE


@under_driver
def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(driver):
    assert MSE(*pair_on(FUTURE)) == 4
    assert b".entry xploss_value" in driver.modules[-1].image


def assert_falls_back(gpu, reason):
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        value, grad = MSE(*pair_on(gpu)), MSE.grad(*pair_on(gpu))
    assert (len(warned), value) == (1, 4)
    torch.testing.assert_close(grad, torch.full((5,), 0.8))
    explanation = MSE.explain(*pair_on(gpu))
    assert "plain torch code" in explanation
    assert reason in explanation


@under_driver
def test_a_gpu_that_is_too_old_for_nvrtc_gets_the_formulas(driver):
    assert_falls_back(ANCIENT, "invalid value for --gpu-architecture")


@under_driver
def test_a_driver_that_refuses_the_binary_leaves_the_formulas(driver):
    driver.failures["cuModuleLoadData"] = NO_BINARY_FOR_GPU
    assert_falls_back(REFUSING, "CUDA_ERROR_NO_BINARY_FOR_GPU")


@under_driver
def test_without_the_bindings_the_formulas_run(driver):
    with mock.patch.dict(sys.modules, {"cuda.bindings": None}):
        sys.modules.pop("xploss._kernels.cuda.driver", None)
        assert_falls_back(UNBOUND, "cuda.bindings")


@under_driver
def test_a_launch_that_fails_raises(driver):
    MSE(*pair_on(AMPERE))
    driver.failures["cuLaunchKernel"] = UNKNOWN
    with pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN"):
        MSE(*pair_on(AMPERE))
