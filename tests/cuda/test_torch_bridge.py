"""CUDA tensors. CPU tensors pose as them here, and the stand-in for CuPy launches the kernels."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import xploss
import xploss.torch
from tests.cuda import emulator
from tests.cuda.layouts import CE, MSE, classes, pair, weighted
from tests.support.compare import assert_close
from xploss._backends.torch import cuda

STREAM = 1234


@pytest.fixture(autouse=True)
def posing(cupy, monkeypatch):
    """Each tensor is on GPU 1, or on the one that its attribute `gpu` names."""

    def current_stream(device):
        return SimpleNamespace(__cuda_stream__=lambda: (0, STREAM + device))

    def get_device(x):
        return getattr(x, "gpu", 1)

    monkeypatch.setattr(torch.Tensor, "get_device", get_device)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: get_device(x) >= 0))
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    cuda._obstacle.cache_clear()
    yield
    cuda._obstacle.cache_clear()


def test_forward_and_backward_run_on_torchs_memory_and_stream():
    """In half precision even a small call has a backward kernel, which reads the loss scale."""
    (logits, labels), _ = classes(70, 5, axis=0, dtype="float16")
    tensor = torch.from_numpy(logits).T.requires_grad_()
    with emulator.recording() as record:
        value = xploss.torch.module(CE)(tensor, torch.from_numpy(labels))
        (3 * value).backward()

    want, grad = CE.value_and_grad(logits.T.astype("float32"), labels)
    assert_close(value.detach().numpy(), want)
    assert_close(tensor.grad.numpy(), 3 * grad, ulps=0.51)
    assert [(launch.device, launch.stream) for launch in record.launches] == [(1, STREAM + 1)] * 2
    for launch in record.launches:
        assert np.frombuffer(launch.arguments, "uint64")[0] == tensor.data_ptr()
    assert record.uploads == record.allocations == []
    assert (emulator.state.device, emulator.state.stream) == (0, 0)


def test_bfloat16_with_a_host_target():
    (pred, target), _ = pair(99)
    tensor = torch.from_numpy(pred).bfloat16()
    assert "a fused CUDA kernel in float32" in MSE.explain(tensor, target)
    value, grad = MSE.value_and_grad(tensor, target)
    want, want_grad = MSE.value_and_grad(tensor.float().numpy(), target)
    assert_close(value.numpy(), want)
    assert torch.equal(grad, torch.from_numpy(want_grad).bfloat16())


def test_a_scalar_on_the_cpu_is_passed_by_value_and_an_array_is_not():
    pred, scalar, array = torch.ones(3), torch.tensor(4.0), torch.ones(3)
    scalar.gpu = array.gpu = -1
    loss = MSE.replace(reduction="sum")
    assert "fused CUDA" in loss.explain(pred, 0 * pred, sample_weight=scalar)
    assert loss(pred, 0 * pred, sample_weight=scalar) == 12
    assert "not plain memory on the GPU" in loss.explain(pred, array)


def test_tensors_on_two_gpus_are_refused():
    target = torch.ones(3)
    target.gpu = 0
    with pytest.raises(ValueError, match="pred is on GPU 1 but target is on GPU 0"):
        MSE(torch.ones(3), target)


def test_without_cupy_the_formulas_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "xploss._backends.cupy")
    pred, target = torch.ones(3), torch.zeros(3)
    assert "plain torch code, because the CUDA kernels need CuPy" in MSE.explain(pred, target)
    assert MSE(pred, target) == 1


def test_an_array_parameter_has_one_lasting_copy():
    loss, labels = weighted(4), np.zeros(5, int)
    labels.flags.writeable = False
    operands = loss._operands((torch.ones(5, 4), labels), {}, None, None)
    with torch.inference_mode():
        first = cuda.with_resident_parameters(loss._spec, operands)
    second = cuda.with_resident_parameters(loss._spec, operands)
    assert first[1] is labels
    assert first[2] is second[2]
    assert first[2].tolist() == loss.class_weight.tolist()
    assert not first[2].is_inference()
