"""torch runs the kernels when compiled, transformed or subclassed, and ordinary programs work."""

import io
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import xploss
import xploss.torch
from tests.cases import every_loss, every_shape
from tests.support.backends import needs_jit
from xploss._backends.torch import custom_op
from xploss._kernels.cpu.executable import CpuExecutable

SEEDED = torch.Generator().manual_seed(0)
LOGITS, LABELS = torch.randn(3, 200, 100, generator=SEEDED), torch.arange(600).view(3, 200) % 100
LOSS = xploss.CrossEntropyLoss(label_smoothing=0.125)


class Tagged(torch.Tensor):
    pass


class WithLoss(torch.nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def forward(self, pred, target):
        return self.criterion(pred, target)


class WithThreeInputs(WithLoss):
    def forward(self, first, second, third):
        return self.criterion(first, second, third)


class WithFourInputs(WithLoss):
    def forward(self, first, second, third, fourth):
        return self.criterion(first, second, third, fourth)


class WithFiveInputs(WithLoss):
    def forward(self, first, second, third, fourth, fifth):
        return self.criterion(first, second, third, fourth, fifth)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def kernel_runs():
    with mock.patch.object(CpuExecutable, "run", autospec=True, side_effect=CpuExecutable.run) as x:
        yield x


def compiled(f, **options):
    return torch.compile(f, **{"fullgraph": True, "backend": "aot_eager", **options})


def backward(f, pred, *others):
    pred = pred.detach().requires_grad_()
    return torch.autograd.grad(f(pred, *others), pred)[0]


def model_of(case):
    inputs = tuple(map(torch.tensor, case.sample()))
    models = {2: WithLoss, 3: WithThreeInputs, 4: WithFourInputs, 5: WithFiveInputs}
    return models[len(inputs)](xploss.torch.module(case.loss)), inputs


def squared(f):
    return lambda *inputs: (f(*inputs) ** 2).sum()


ROUTES = {
    "eager": lambda f: partial(backward, squared(f)),
    "subclass": lambda f: partial(backward, squared(lambda x, y: f(x.as_subclass(Tagged), y))),
    "compile": lambda f: partial(backward, compiled(squared(f))),
    "dynamic": lambda f: partial(backward, compiled(squared(f), dynamic=True)),
    "transposed": lambda f: partial(
        backward, compiled(squared(lambda x, y: f(x.mT.mT[:, ::2], y[:, ::2])))
    ),
    "grad": lambda f: func.grad(squared(f)),
    "vmap(grad)": lambda f: func.vmap(func.grad(squared(f))),
    "grad(vmap)": lambda f: func.grad(squared(func.vmap(f, 1))),
    "backward(vmap)": lambda f: partial(backward, squared(func.vmap(f))),
    "every pair": lambda f: func.grad(squared(func.vmap(func.vmap(f, (0, None)), (None, 0)))),
    "vjp": lambda f: lambda x, y: func.vjp(lambda x: squared(f)(x, y), x)[1](torch.tensor(2.0))[0],
    "compile(grad)": lambda f: compiled(func.grad(squared(f))),
    "jacrev": lambda f: func.jacrev(squared(f)),
    "grad(grad)": lambda f: func.grad(squared(func.grad(squared(f)))),
    "backward(grad)": lambda f: partial(backward, squared(func.grad(squared(f)))),
    "a penalty within grad": lambda f: func.grad(
        squared(lambda x, y: torch.autograd.grad(f(x, y).sum(), x, create_graph=True)[0])
    ),
    "compile(vmap(grad))": lambda f: compiled(func.vmap(func.grad(squared(f)))),
}


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_route_runs_kernels_and_agrees_with_torch(route, reduction, kernel_runs):
    def theirs(x, y):
        log_p = x.log_softmax(-1)
        values = -0.875 * log_p.gather(-1, y[..., None])[..., 0] - 0.125 * log_p.mean(-1)
        return values.sum() if reduction == "sum" else values

    logits = LOGITS.double()
    got = ROUTES[route](LOSS.replace(reduction=reduction))(logits, LABELS)
    assert kernel_runs.called
    with torch.compiler.set_stance("force_eager"):
        assert_close(got, ROUTES[route](theirs)(logits, LABELS))


@pytest.mark.parametrize("route", ["eager", "subclass", "compile", "grad", "backward(vmap)"])
def test_the_backward_pass_takes_the_gradient_of_the_forward_pass(route, kernel_runs):
    if route == "backward(vmap)":
        backward(lambda x: func.vmap(LOSS)(x, LABELS).mean(), LOGITS)
    else:
        ROUTES[route](LOSS)(LOGITS, LABELS)
    assert kernel_runs.call_count == 1


@pytest.mark.parametrize(("name", "fused"), [("MSELoss", False), ("PairwiseLogisticLoss", True)])
def test_a_small_compiled_call_has_kernels_only_if_it_sorts_or_scans(name, fused, kernel_runs):
    loss, inputs = getattr(xploss, name)(), LOGITS[:2, :3, :20]
    got = backward(compiled(loss), *inputs)
    assert kernel_runs.called == fused
    assert_close(got, loss.grad(*inputs))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_kept_graph_gives_the_gradient_again(wrap):
    pred, want = LOGITS.clone().requires_grad_(), LOSS.grad(LOGITS, LABELS)
    with torch._functorch.config.patch(donated_buffer=False):
        value = wrap(LOSS)(pred, LABELS)
        for scale in (1, 3, 1):
            (grad,) = torch.autograd.grad(scale * value, pred, retain_graph=True)
            assert_close(grad, scale * want)
            grad.zero_()


def test_checkpointing_drops_the_early_gradient():
    pred, packed = LOGITS.clone().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        LOSS(pred, LABELS)
    assert sum(x.shape == pred.shape for x in packed) == 2
    checkpoint(LOSS, pred, LABELS, use_reentrant=False).backward()
    assert_close(pred.grad, LOSS.grad(LOGITS, LABELS))


def test_inductor_takes_the_operator_for_any_batch_and_layout(kernel_runs):
    counter = CompileCounterWithBackend("inductor")
    step = compiled(lambda x, y: LOSS(x.T, y), backend=counter, dynamic=True)
    for rows in (200, 150, 7):
        pred, labels = torch.randn(100, rows), torch.arange(rows) % 100
        assert_close(backward(step, pred, labels).T, LOSS.grad(pred.T, labels))
    assert (counter.frame_count, kernel_runs.call_count) == (1, 6)


@pytest.mark.parametrize("rows", [1, 200])
def test_explain_tells_what_a_compiled_function_runs(rows, kernel_runs):
    inputs = LOGITS[0, :rows], LABELS[0, :rows]
    _, text = compiled(lambda *inputs: (LOSS(*inputs), LOSS.explain(*inputs)))(*inputs)
    assert ("fused CPU kernel" in text) == kernel_runs.called == (rows == 200)


def test_the_derivative_of_a_gradient_is_a_kernel_too(kernel_runs):
    pred, (vector, *_) = LOGITS[1].clone().requires_grad_(), LOGITS
    (grad,) = torch.autograd.grad(3 * LOSS(pred, LABELS[0]), pred, create_graph=True)
    kernel_runs.reset_mock()
    (got,) = torch.autograd.grad(grad, pred, vector)
    assert kernel_runs.call_count == 1
    theirs = torch.nn.CrossEntropyLoss(label_smoothing=0.125)
    assert_close(
        got, torch.autograd.functional.vhp(lambda x: 3 * theirs(x, LABELS[0]), pred, vector)[1]
    )


def test_explain_covers_the_backward_pass():
    pred, weight = LOGITS.clone().requires_grad_(), torch.ones(3, requires_grad=True)
    assert "gradient too" in LOSS.explain(pred.as_subclass(Tagged), LABELS)
    assert "backward pass runs another" in LOSS.explain(pred.half(), LABELS)
    assert "plain code for sample_weight" in LOSS.explain(pred, LABELS, sample_weight=weight)
    texts = []
    for transform in (func.grad, func.jacfwd):
        transform(lambda t: texts.append(LOSS.explain(t * LOGITS, LABELS)) or t)(torch.tensor(1.0))
    assert ["fused CPU kernel" in text for text in texts] == [True, False]


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_plain_operations_only(strict):
    criterion = xploss.torch.CrossEntropyLoss()
    program = torch.export.export(WithLoss(criterion), (LOGITS[0], LABELS[0]), strict=strict)
    calls = [node.target for node in program.run_decompositions({}).graph.nodes]
    assert {call.namespace for call in calls if hasattr(call, "namespace")} <= {"aten", "prims"}
    assert_close(program.module()(LOGITS[1], LABELS[1]), criterion(LOGITS[1], LABELS[1]))


def test_a_subclass_decides_the_type_of_the_result():
    assert type(LOSS(LOGITS, LABELS.as_subclass(Tagged))) is Tagged


# Ordinary programs


def test_a_schedule_compiles_once():
    criterion = xploss.torch.CrossEntropyLoss(label_smoothing=0.1)
    step, logits, labels = compiled(criterion), torch.tensor([[math.log(3), 0]]), torch.tensor([0])
    for number in range(4):
        criterion.label_smoothing = share = 0.1 + number / 100
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            value = step(logits, labels)
        assert value.item() == pytest.approx(math.log(4 / 3) + share / 2 * math.log(3))


@every_shape
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")  # in Dynamo's guards
def test_a_schedule_and_the_exact_mean_compile_once(case, monkeypatch):
    monkeypatch.setattr(custom_op, "FEWEST_COMPILED", 0)
    model, inputs = model_of(case)
    criterion = model.criterion

    def parts(*inputs):
        return criterion(*inputs), *criterion.loss.sum_and_weight(*inputs)

    step = compiled(parts, dynamic=True)
    for number in range(3):
        for name in case.loss._declared:
            if name in case.loss._spec.parameters and type(x := getattr(criterion, name)) is float:
                setattr(criterion, name, x * 0.99)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(step(*inputs), parts(*inputs))


@every_shape
def test_rows_picked_by_a_mask_compile(case):
    model, inputs = model_of(case)
    keep = torch.arange(case.shape[0]) != 1
    shared = [item.name in case.shared for item in case.inputs]

    def value(keep, *inputs):
        pairs = zip(inputs, shared, strict=False)
        return model(*(x if is_whole else x[keep] for x, is_whole in pairs))

    grads = (backward(partial(f, keep), *inputs) for f in (compiled(value), value))
    assert_close(*grads)


@every_loss
@pytest.mark.parametrize(("subclass", "reduction"), [(True, "sum"), (False, "none")])
def test_the_result_can_be_scaled_in_place(case, subclass, reduction):
    loss, (pred, *others) = case.loss.replace(reduction=reduction), model_of(case)[1]

    def halved(x):
        value = loss(x.as_subclass(Tagged) if subclass else x, *others)
        value /= 2
        return value.sum()

    with xploss.use_kernels(False):
        assert_close(backward(halved, pred), loss.grad(pred, *others) / 2)


@every_loss
def test_fx_traces_a_model_with_its_loss(case):
    model, inputs = model_of(case)
    with xploss.use_kernels(False):
        assert torch.fx.symbolic_trace(model)(*inputs) == model(*inputs)


def test_fx_traces_a_loss_alone():
    traced = torch.fx.symbolic_trace(xploss.torch.MSELoss(), {"sample_weight": None, "where": None})
    assert traced(torch.tensor([1.0, 3.0]), torch.zeros(2)) == 5


@every_loss
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # as shapes are checked
@needs_jit
@pytest.mark.second_tier
def test_a_traced_model_saves_and_takes_another_batch_size(case):
    model, inputs = model_of(case)
    torch.jit.save(torch.jit.trace(model, inputs, check_trace=False), file := io.BytesIO())
    file.seek(0)
    others = [torch.tensor(x) for x in case.sample(shape=(5, *case.shape[1:]), seed=1)]
    with xploss.use_kernels(False):
        assert_close(torch.jit.load(file)(*others), model(*others))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_is_refused_by_name(layout):
    pred = torch.nested.nested_tensor([torch.ones(2, 1), torch.ones(1, 1)], layout=layout)
    with pytest.raises(TypeError, match="MSELoss: pred is a nested tensor"):
        xploss.torch.MSELoss()(pred, pred)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_numpy_target_refilled_before_backward_changes_nothing(reduction):
    pred, target = torch.ones(2**17, requires_grad=True), np.zeros(2**17, "float32")
    value = xploss.torch.MSELoss(reduction=reduction)(pred, target)
    target += 5
    value.sum().backward()
    assert pred.grad[0] == 2


def test_a_large_gradient_can_be_resized():
    pred = torch.ones(2**20, requires_grad=True)
    xploss.torch.MSELoss()(pred, torch.zeros(2**20)).backward()
    assert pred.grad.untyped_storage().resizable()


@pytest.mark.parametrize("name", ["MarginLoss", "CrossEntropyLoss"])
def test_a_first_batch_of_as_many_rows_as_settings_does_not_recompile(name):
    criterion = xploss.torch.module(getattr(xploss, name)())
    count, step = len(criterion.loss._spec.parameters), compiled(criterion, dynamic=True)
    assert count > 1
    for rows in (count, count + 7):
        inputs = torch.rand(rows, 30), torch.arange(rows)
        with torch.compiler.set_stance("default" if rows == count else "fail_on_recompile"):
            assert_close(step(*inputs), criterion(*inputs))


@pytest.mark.xfail(torch.__version__ < "2.12", reason="Dynamo misreads a dataclass's arguments")
def test_compiled_code_may_make_a_loss_with_a_setting_by_position():
    assert compiled(lambda x: xploss.HuberLoss(0.5)(x, 0 * x))(torch.ones(3)) == 0.375


def test_a_loss_that_a_compiled_function_makes_takes_any_number_of_settings():
    torch.compiler.reset()
    x = torch.full((5,), 3.0)
    step = compiled(lambda x, delta: xploss.HuberLoss(delta)(x, 0 * x))
    for index, delta in enumerate([0.5, 0.75, 1.25, 1.5]):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert step(x, delta) == delta * (3 - delta / 2)
