"""What only a real GPU can show. Without one, all of this is skipped."""

import numpy as np
import pytest
import torch

import xploss
from tests.cuda.layouts import classes, weighted
from tests.support.backends import why_no_gpu
from tests.support.compare import assert_close


@pytest.fixture
def cupy():
    if reason := why_no_gpu():
        pytest.skip(reason)
    return pytest.importorskip("cupy")


def test_a_cupy_call_can_be_captured_in_a_graph(cupy):
    """Capture fails if a call waits for the GPU or leaves the current stream."""
    loss, ((logits, labels), _) = weighted(3000), classes(64, 3000)
    pred, target, pool = cupy.zeros(logits.shape, "f"), cupy.asarray(labels), cupy.cuda.MemoryPool()
    loss.value_and_grad(pred, target)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        results = loss.value_and_grad(pred, target)
        graph = stream.end_capture()
        pred.set(logits)
        graph.launch(stream)
        stream.synchronize()
    assert_close([x.get() for x in results], loss.value_and_grad(logits, labels))


def test_more_than_two_billion_elements(cupy):
    count = 2**31 + 9
    if cupy.cuda.Device().mem_info[0] < 5 * count:
        pytest.skip("this needs 11 GB of GPU memory")
    pred = cupy.zeros(count, "float16")
    pred[0], pred[-1] = 2, 3
    target = cupy.broadcast_to(cupy.zeros(1, "float16"), pred.shape)
    value, grad = xploss.MSELoss(reduction="sum").value_and_grad(pred, target)
    assert (value.get(), grad[0].get(), grad[-1].get()) == (13, 4, 6)


def test_inputs_on_two_gpus(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("this needs two GPUs")
    with cupy.cuda.Device(1):
        pred = cupy.ones(3)
    value = xploss.MSELoss()(pred, np.zeros(3))
    assert (value.device.id, value.get()) == (1, 1)
    with pytest.raises(ValueError, match="pred is on GPU 1 but target is on GPU 0"):
        xploss.MSELoss()(pred, cupy.zeros(3))


def test_torch_trains_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    pred = torch.ones(4, device="cuda:1", requires_grad=True)
    assert "fused CUDA kernel" in xploss.MSELoss().explain(pred, pred)
    xploss.MSELoss()(pred, torch.zeros_like(pred)).backward()
    assert (torch.cuda.current_device(), pred.grad.tolist()) == (0, [0.5] * 4)
