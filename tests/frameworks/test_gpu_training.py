"""What a training loop does with CUDA tensors, on a GPU and on the emulator."""

import numpy as np
import pytest
import torch

import xploss
import xploss.torch
from tests.cases import every_shape
from tests.cuda.layouts import CE, MSE, classes, normal, weighted
from tests.support.backends import BACKENDS, CudaTorch, CuPy, over_backends
from tests.support.compare import assert_close

pytestmark = pytest.mark.every_route

on_torch = over_backends([xp for xp in BACKENDS if isinstance(xp, CudaTorch)])


def plainly(loss, *inputs, **keywords):
    with xploss.use_kernels(False):
        wide = [x.astype(float) if x.dtype.kind == "f" else x for x in inputs]
        return loss.value_and_grad(*wide, **keywords)


def step(xp, criterion, pred, *others, scale=3):
    leaf = xp.asarray(pred).requires_grad_()
    value = criterion(leaf, *map(xp.asarray, others))
    (scale * value).backward()
    return xp.to_numpy(value), xp.to_numpy(leaf.grad) / np.float32(scale)


@on_torch
@every_shape
def test_backward_through_a_module(xp, case):
    inputs = case.sample()
    has_kernels = case.can("kernel") or isinstance(case.loss, xploss.Sum)
    route = "fused CUDA kernel" if has_kernels else "a loop over blocks"
    assert route in case.loss.explain(*map(xp.asarray, inputs))
    module = xploss.torch.module(case.loss).to(xp.device)
    assert_close(step(xp, module, *inputs), plainly(case.loss, *inputs))


@on_torch
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_large_batch_with_class_weights_and_padding_is_as_in_torch(xp, reduction):
    (logits, labels), _ = classes(300, 301)
    labels[::7] = -100
    weight, upstream = torch.linspace(0.5, 2, 301), xp.asarray(np.linspace(1, 2, 300, dtype="f"))

    def results(cls):
        module = cls(weight, reduction=reduction).to(xp.device)
        return step(xp, lambda *inputs: (module(*inputs) * upstream).sum(), logits, labels)

    assert_close(results(xploss.torch.CrossEntropyLoss), results(torch.nn.CrossEntropyLoss))


@on_torch
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_loss_scale(xp, half):
    (features, labels), _ = classes(64, 16)
    layer = torch.nn.Linear(16, 16, device=xp.device)
    with torch.autocast(xp.device, half):
        logits = layer(xp.asarray(features))
        value = xploss.torch.CrossEntropyLoss()(logits, xp.asarray(labels))
    (grad,) = torch.autograd.grad(1024 * value, logits)
    assert (value.dtype, grad.dtype) == (torch.float32, half)
    want, want_grad = plainly(xploss.CrossEntropyLoss(), xp.to_numpy(logits.float()), labels)
    assert_close(xp.to_numpy(value), want)
    assert_close(xp.to_numpy(grad), 1024 * want_grad, ulps=0.51)


VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "unaligned": lambda x: x[1:, 1:],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


@over_backends([xp for xp in BACKENDS if isinstance(xp, CuPy | CudaTorch)])
@pytest.mark.parametrize("view", VIEWS)
def test_views_reach_the_kernel_as_views(xp, view):
    base = normal(40, 132)
    pred = VIEWS[view](base)
    there = xp.asarray(pred)
    if torch.is_tensor(there):
        strides, address = tuple(4 * stride for stride in there.stride()), there.data_ptr()
    else:
        strides, address = there.strides, there.data.ptr
    assert (strides, address % 16) == (pred.strides, (pred.ctypes.data - base.ctypes.data) % 16)
    for loss, target in (MSE, normal(*pred.shape, seed=1)), (CE, np.arange(len(pred)) % 40):
        assert "fused CUDA kernel" in loss.explain(there, xp.asarray(target))
        assert_close(xp.run(loss, "value_and_grad", pred, target), plainly(loss, pred, target))


@on_torch
def test_a_side_stream(xp):
    """The logits arrive late on it, so a kernel on another stream would read zeros."""
    (logits, labels), _ = classes(64, 3000)
    module, source, target = xploss.torch.module(CE), xp.asarray(logits), xp.asarray(labels)
    step(xp, module, logits, labels)  # compiles
    pred = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        if xp.device == "cuda":
            torch.cuda._sleep(10**8)  # clock cycles
        value = module(pred.copy_(source).requires_grad_(), target)
        (grad,) = torch.autograd.grad(value, pred)
    torch.cuda.synchronize()
    assert_close([xp.to_numpy(x) for x in (value, grad)], plainly(CE, logits, labels))


@on_torch
def test_graph_capture(xp):
    """It fails if a call waits for the GPU or leaves the current stream."""
    loss, ((logits, labels), _) = weighted(3000), classes(64, 3000)
    pred, target = xp.asarray(0 * logits), xp.asarray(labels)
    loss.value_and_grad(pred, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = loss.value_and_grad(pred, target)
    pred.copy_(xp.asarray(logits))
    graph.replay()
    assert_close(list(map(xp.to_numpy, results)), plainly(loss, logits, labels))


@on_torch
@pytest.mark.parametrize("loss", [CE, MSE], ids=["rows", "elements"])
def test_torch_compile_as_one_graph_with_dynamic_shapes(xp, loss):
    torch.compiler.reset()
    module = xp.compile(xploss.torch.module(loss), fullgraph=True, dynamic=True)
    for rows in (520, 530):
        (pred, labels), _ = classes(rows, 1030)
        target = labels if loss is CE else normal(rows, 1030, seed=1)
        assert_close(step(xp, module, pred, target), plainly(loss, pred, target))
