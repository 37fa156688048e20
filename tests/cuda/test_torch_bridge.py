"""CUDA tensors. CPU tensors pose as them here, and the emulator runs the kernels."""

import functools

import numpy as np
import pytest
import torch

import xploss
import xploss.torch
from tests.cuda import emulator, posing
from tests.cuda.layouts import CE, MSE, classes, pair, weighted
from tests.support.backends import kernels_at_every_size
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


def training_step(criterion, logits, labels, theirs):
    """Holds a step to torch's in float64, and returns its launches."""
    ours, wide = logits.clone().requires_grad_(), logits.double().requires_grad_()
    with emulator.recording() as record:
        value = criterion(ours, labels)
        value.backward(upstream := torch.rand(value.shape) + 1)
    want = theirs(wide, labels)
    want.backward(upstream.double())
    torch.testing.assert_close(value, want.to(value.dtype))
    torch.testing.assert_close(ours.grad, wide.grad.to(ours.dtype))
    return record.launches


def readings(launches):
    """How often whole rows are read. A finishing kernel shares its source with the main one."""
    return sum(x.source.count("// Pass ") for x in launches if not x.name.endswith("_finish"))


def padded(*shape, dtype=torch.float32):
    logits, labels = map(torch.from_numpy, classes(*shape, axis=1)[0])
    labels[::3] = -100
    return logits.to(dtype), labels


@pytest.fixture
def compiled(monkeypatch):
    """`torch.compile`, where Dynamo too takes a tensor for a CUDA tensor."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    monkeypatch.setattr(TensorVariable, "method_attr_is_cuda", lambda *_: ConstantVariable(True))
    torch.compiler.reset()
    with kernels_at_every_size():
        yield functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("count", "dtype", "options"),
    [
        (301, torch.float32, {}),
        (2100, torch.bfloat16, {}),
        (301, torch.float16, {"reduction": "none"}),
        (301, torch.float64, {"weight": torch.linspace(1, 2, 301).double()}),
    ],
    ids=["warp", "block", "none", "weights"],
)
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_cross_entropy_reads_its_logits_twice_in_three_launches(
    request, mode, count, dtype, options
):
    criterion = xploss.torch.CrossEntropyLoss(**options)
    if mode == "compiled":
        criterion = request.getfixturevalue("compiled")(criterion)
    theirs = torch.nn.CrossEntropyLoss(**options)
    launches = training_step(criterion, *padded(60, count, dtype=dtype), theirs)
    assert readings(launches) == 2
    assert len(launches) == (2 if options.get("reduction") == "none" else 3)


def test_one_compiled_graph_serves_sizes_that_save_different_tensors(compiled):
    criterion = compiled(xploss.torch.CrossEntropyLoss(), dynamic=True)
    for step, shape in enumerate([(50, 70, 9), (40, 80, 7), (30, 5, 11)]):
        logits, labels = padded(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            launches = training_step(criterion, logits, labels, torch.nn.CrossEntropyLoss())
        assert (readings(launches) == 2) == (shape[1] >= 32)


def test_a_compiled_step_follows_a_setting_as_it_changes(compiled):
    criterion = xploss.torch.CrossEntropyLoss()
    step = compiled(criterion)
    for share in (0.0, 0.125, 0.25, 0.375, 0.5):
        criterion.label_smoothing = share
        with torch.compiler.set_stance("fail_on_recompile" if share > 0.25 else "default"):
            training_step(step, *padded(60, 301), torch.nn.CrossEntropyLoss(label_smoothing=share))


def test_inductor_takes_the_halves_of_a_transposed_input(compiled):
    criterion = xploss.torch.CrossEntropyLoss()
    step = compiled(lambda x, y: 2 * criterion(x.transpose(0, 2), y.T), backend="inductor")

    def theirs(x, y):
        return 2 * torch.nn.functional.cross_entropy(x.transpose(0, 2), y.T)

    assert readings(training_step(step, *padded(9, 301, 8), theirs)) == 2


def test_a_second_derivative_does_not_take_saved_numbers_for_constants():
    logits, labels = padded(4, 40, dtype=torch.float64)
    hessians = [
        torch.autograd.functional.hessian(lambda x, f=f: f(x, labels), logits)
        for f in (xploss.torch.CrossEntropyLoss(), torch.nn.CrossEntropyLoss())
    ]
    torch.testing.assert_close(*hessians)


def test_backward_runs_with_kernels_switched_off_since_forward():
    logits, labels = padded(4, 40)
    value = xploss.torch.CrossEntropyLoss()(logits.requires_grad_(), labels)
    with xploss.use_kernels(False):
        (grad,) = torch.autograd.grad(value, logits)
    want = torch.nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(grad, torch.autograd.grad(want, logits)[0])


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
