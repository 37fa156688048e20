"""CUDA tensors. CPU tensors pose as them here, and the emulator runs the kernels."""

import numpy as np
import pytest
import torch

import xploss
import xploss.torch
from tests.cuda import emulator, posing
from tests.cuda.layouts import CE, MSE, classes, pair, weighted
from tests.support.compare import assert_close
from xploss._backends.torch import cuda


@pytest.fixture(autouse=True)
def _posing():
    with posing.posing():
        yield


def test_forward_and_backward_run_on_torchs_memory_and_stream():
    """In half precision even a small call has a backward kernel, which reads the loss scale."""
    (logits, labels), _ = classes(70, 5, axis=0, dtype="float16")
    tensor = torch.from_numpy(logits).T.requires_grad_()
    with emulator.recording() as record, torch.cuda.Stream():
        stream = torch.cuda.current_stream().cuda_stream
        value = xploss.torch.module(CE)(tensor, torch.from_numpy(labels))
        (3 * value).backward()

    want, grad = CE.value_and_grad(logits.T.astype("float32"), labels)
    assert_close(value.detach().numpy(), want)
    assert_close(tensor.grad.numpy(), 3 * grad, ulps=0.51)
    assert [(launch.device, launch.stream) for launch in record.launches] == [(0, stream)] * 2
    for launch in record.launches:
        assert np.frombuffer(launch.arguments, "uint64")[0] == tensor.data_ptr()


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
    assert "not plain memory" in loss.explain(pred, array)


def test_tensors_on_two_gpus_are_refused():
    target = torch.ones(3)
    target.gpu = 1
    with pytest.raises(ValueError, match="pred is on GPU 0 but target is on GPU 1"):
        MSE(torch.ones(3), target)


def test_rocm_gets_the_formulas(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    pred, target = torch.ones(3), torch.zeros(3)
    assert "plain torch code, because there are no kernels for ROCm" in MSE.explain(pred, target)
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
