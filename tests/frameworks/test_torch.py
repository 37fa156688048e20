"""The torch adapter: autograd in every mode, compilation, and life as a Module."""

import copy
import inspect
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import func, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import xploss
import xploss.torch
from tests.cases import typical_cases
from tests.support.user_losses import CauchyLoss, PlantedLoss, ProductLoss


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def randn(*shape, grad=False):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def backward(f, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x), x)[0]


def forward_mode(f, x):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, row) for row in torch.eye(len(x), dtype=x.dtype)]
        return torch.stack([forward_ad.unpack_dual(f(dual)).tangent for dual in duals])


def compiled(f, backend="aot_eager"):
    return torch.compile(f, fullgraph=True, backend=backend)


def exported(f, x):
    wrapper = type("Wrapper", (nn.Module,), {"forward": lambda self, x: f(x)})()
    return torch.export.export(wrapper, (x,)).module()


GRADIENTS = {
    "backward": backward,
    "forward_ad": forward_mode,
    "grad": lambda f, x: func.grad(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap(grad)": lambda f, x: func.vmap(func.grad(f))(x[None])[0],
    "grad(vmap)": lambda f, x: func.grad(lambda x: func.vmap(f)(x[None]).sum())(x),
    "backward(vmap)": lambda f, x: backward(lambda x: func.vmap(f)(x[None]).sum(), x),
    "batched": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "checkpoint": lambda f, x: backward(partial(checkpoint, f, use_reentrant=False), x),
    "make_fx": lambda f, x: make_fx(lambda x: backward(f, x))(x + 1)(x),
    "compile": lambda f, x: backward(compiled(f), x),
    "compile(grad)": lambda f, x: compiled(func.grad(f))(x),
    "compile(jacfwd)": lambda f, x: compiled(func.jacfwd(f))(x),
    "compile(vmap(grad))": lambda f, x: compiled(func.vmap(func.grad(f)))(x[None])[0],
}

HESSIANS = {
    "double backward": lambda f: partial(torch.autograd.functional.hessian, f),
    "hessian": func.hessian,
    "jacfwd(jacfwd)": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev(jacfwd)": lambda f: func.jacrev(func.jacfwd(f)),
    "jacrev(jacrev)": lambda f: func.jacrev(func.jacrev(f)),
    "compile(hessian)": lambda f: compiled(func.hessian(f)),
}


@pytest.mark.parametrize("mode", GRADIENTS)
def test_the_closed_form_is_the_gradient(mode):
    criterion = xploss.torch.module(PlantedLoss(reduction="sum"))
    pred, target = randn(3), randn(3)
    assert_close(GRADIENTS[mode](lambda x: criterion(x, target), pred), 7 * (pred - target))


@pytest.mark.parametrize("mode", HESSIANS)
def test_the_hessian_differentiates_the_closed_form(mode):
    loss, target = PlantedLoss(reduction="sum"), randn(3)
    assert_close(HESSIANS[mode](lambda x: loss(x, target))(randn(3)), 7 * torch.eye(3).double())


@pytest.mark.parametrize("differentiate", [func.grad, func.jacfwd])
def test_higher_derivatives_of_the_logistic_loss_at_zero(differentiate):
    loss = partial(xploss.BCEWithLogitsLoss(), target=torch.tensor(1.0))
    for want in (-1 / 2, 1 / 4, 0, -1 / 8):
        loss = differentiate(loss)
        assert loss(torch.tensor(0.0, dtype=torch.float64)).item() == pytest.approx(want)


def test_an_exported_program_can_be_trained():
    """Export keeps no custom backward, so this is the formula's own autodiff."""
    loss = partial(xploss.BCEWithLogitsLoss(reduction="sum"), target=torch.ones(2))
    program = exported(loss, torch.ones(2))
    assert_close(backward(program, torch.zeros(2)), torch.full((2,), -0.5))


@typical_cases
@pytest.mark.parametrize("reduction", ["none", "batchmean"])
def test_gradcheck_of_inputs_and_weights(case, reduction):
    loss = case.loss.replace(reduction=reduction)
    inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.sample("float64")]
    inputs.append(torch.tensor([0.5, 2.0, 1.0], dtype=torch.float64, requires_grad=True))

    def value(*args):
        return loss(*args[:-1], sample_weight=args[-1])

    assert torch.autograd.gradcheck(value, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(value, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_what_has_no_closed_form_gets_autodiff():
    pred, target, scale = randn(4, grad=True), randn(4, grad=True), randn().abs().requires_grad_()
    assert torch.autograd.gradcheck(ProductLoss(), (pred, target))
    assert torch.autograd.gradgradcheck(lambda x, s: CauchyLoss(s)(x, target.data), (pred, scale))


def test_a_dense_target_also_moves_the_class_weighted_denominator():
    logits, target = randn(3, 4), torch.rand(3, 4).double().requires_grad_()
    weight = torch.tensor([0.5, 2, 1, 3], dtype=torch.float64, requires_grad=True)
    for reduction in ("mean", "batchmean"):
        loss = partial(xploss.CrossEntropyLoss, label_smoothing=0.1, reduction=reduction)
        assert torch.autograd.gradcheck(lambda t, w, f=loss: f(w)(logits, t), (target, weight))


def test_a_zero_weight_has_its_true_derivatives():
    pred = torch.tensor([1.0, 3.0, torch.nan], requires_grad=True)
    weight = torch.tensor([1.0, 0.0, 0.0], requires_grad=True)
    value = xploss.MSELoss(reduction="sum")(pred, torch.zeros(3), sample_weight=weight)
    by_pred, by_weight = torch.autograd.grad(value, (pred, weight), create_graph=True)
    assert by_pred.tolist() == [2, 0, 0]
    assert by_weight.tolist() == [1, 9, 0]
    assert torch.autograd.grad(by_pred.sum(), weight)[0].tolist() == [2, 6, 0]


def test_a_masked_nan_does_not_reach_a_parameter():
    criterion = xploss.torch.module(CauchyLoss(nn.Parameter(torch.tensor(1.0)), reduction="sum"))
    criterion(torch.tensor([1.0, torch.nan]), torch.zeros(2), where=[True, False]).backward()
    assert [p.grad.item() for p in criterion.parameters()] == [-1]


def test_derivative_methods_are_differentiable_too():
    pred = randn(3, grad=True)
    value, grad = xploss.MSELoss(reduction="sum").value_and_grad(pred, torch.zeros(3))
    assert_close(torch.autograd.grad(value + grad.sum(), pred)[0], 2 * pred + 2)


def test_a_loss_scale_is_applied_before_rounding_to_half():
    pred = torch.full((4096,), 2.0**-14, dtype=torch.float16, requires_grad=True)
    (xploss.torch.MSELoss()(pred, torch.zeros(4096)) * 2.0**16).backward()
    assert (pred.grad == 2.0**-9).all()  # unscaled it would be 2**-25, which is 0


def test_changing_an_input_before_backward_raises():
    pred, target = randn(3, grad=True), randn(3)
    value = xploss.MSELoss()(pred, target)
    target += 1
    with pytest.raises(RuntimeError, match="inplace"):
        value.backward()


def test_results_can_be_changed_in_place():
    pred = torch.ones(2**21, requires_grad=True)
    values = xploss.MSELoss(reduction="none")(pred, torch.zeros(2**21))
    values *= 3
    values.sum().backward()
    assert (pred.grad == 6).all()


@pytest.mark.parametrize("kernels", [True, False])
def test_autocast_and_inference_mode(kernels):
    layer, x, labels = nn.Linear(4, 3), torch.randn(5, 4), torch.arange(5) % 3
    with xploss.use_kernels(kernels), torch.autocast("cpu", dtype=torch.bfloat16):
        logits = layer(x)
        value = xploss.torch.CrossEntropyLoss()(logits, labels)
    assert (logits.dtype, value.dtype) == (torch.bfloat16, torch.float32)
    assert_close(value, nn.functional.cross_entropy(logits.float(), labels))
    value.backward()
    assert layer.weight.grad.dtype == torch.float32
    with xploss.use_kernels(kernels), torch.inference_mode():
        assert_close(xploss.torch.CrossEntropyLoss()(logits, labels), value)


def test_a_schedule_compiles_nothing_more():
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(lambda loss: loss(torch.zeros(1), [1.0]), fullgraph=True, backend=counter)
    assert [step(xploss.MarginLoss(m_plus)) for m_plus in (0.5, 1.0, 2.0)] == [0.25, 1, 4]
    assert counter.frame_count == 1


def test_compile_refuses_a_masked_array_too():
    with pytest.raises(TypeError, match="masked array"):
        torch.compile(xploss.torch.MSELoss(), backend="eager")(torch.ones(2), np.ma.ones(2))


@pytest.mark.parametrize("size", [4, 2**17])
def test_a_masked_unit_ignores_an_infinite_upstream_gradient(size):
    pred = torch.ones(size, requires_grad=True)
    xploss.MSELoss()(pred, torch.zeros(size), where=pred < 0).sqrt().backward()
    assert not pred.grad.any()


def test_a_subclass_written_for_torch_keeps_its_own_names():
    def build(library):
        class Both(library.MSELoss):
            def __init__(self):
                super().__init__()
                self.loss, self._loss = nn.L1Loss(), nn.HuberLoss()

            def forward(self, a, b):
                return super().forward(a, b) + self.loss(a, b) + self._loss(a, b)

        return Both()

    inputs = randn(3), randn(3)
    assert_close(build(xploss.torch)(*inputs), build(nn)(*inputs))


def test_inductor_compiles_one_graph_for_a_schedule_and_any_batch():
    criterion = xploss.torch.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    counter = CompileCounterWithBackend("inductor")
    fast = torch.compile(criterion, fullgraph=True, dynamic=True, backend=counter)
    for rows, smoothing in [(9, 0.0), (10, 0.1), (11, 0.2)]:
        criterion.label_smoothing = smoothing
        logits, labels = torch.randn(rows, 3, requires_grad=True), torch.arange(rows) % 3
        labels[0] = -100
        assert_close(fast(logits, labels), criterion(logits, labels))
        assert_close(*(backward(partial(f, target=labels), logits) for f in (fast, criterion)))
    assert counter.frame_count == 1
    assert fast(logits, labels + 5).isnan()


@typical_cases
def test_compile_with_numpy_targets_and_lists(case):
    pred, target = case.sample()

    def value(x):
        return case.loss(x, target, sample_weight=[1.0, 0.0, 2.5])

    assert_close(backward(compiled(value), torch.tensor(pred)), backward(value, torch.tensor(pred)))


def test_compile_a_function_that_builds_its_losses():
    def value(logits, labels, library):
        first = library.CrossEntropyLoss(torch.ones(3), ignore_index=-7, label_smoothing=0.1)
        return first(logits, labels) + library.CrossEntropyLoss(ignore_index=-8)(logits, labels)

    logits, labels = torch.randn(2, 3), torch.arange(2)
    assert_close(compiled(value)(logits, labels, xploss.torch), value(logits, labels, nn))


def test_a_meta_tensor_gives_a_shape():
    pred = torch.empty(4, 3, device="meta")
    assert xploss.CrossEntropyLoss(reduction="none")(pred, [0, 1, 2, 0]).shape == (4,)


def test_settings_are_validated_and_take_effect():
    criterion, pred, target = xploss.torch.MarginLoss(), torch.zeros(1, 2), torch.tensor([0])
    criterion.m_plus, criterion.reduction = torch.tensor(0.5), "sum"
    assert criterion(pred, target) == 0.25
    assert type(criterion.m_plus) is float
    for name, value in [("m_plus", -1.0), ("reduction", "average")]:
        with pytest.raises(ValueError, match=f"MarginLoss: {name} is"):
            setattr(criterion, name, value)
    assert criterion.loss == xploss.MarginLoss(0.5, reduction="sum")


def test_scalars_survive_casts_and_stay_out_of_the_state_dict():
    criterion = xploss.torch.MarginLoss().half().to(torch.bfloat16)
    assert (criterion.m_plus, criterion.state_dict()) == (0.9, {})
    assert criterion(torch.zeros(1).double(), torch.ones(1)) == 0.9**2


def test_a_buffer_is_read_afresh():
    criterion = xploss.torch.CrossEntropyLoss(torch.ones(2), reduction="sum")
    logits, labels = torch.zeros(1, 2), torch.tensor([1])
    criterion.load_state_dict({"weight": torch.tensor([1.0, 3.0])})
    assert_close(criterion(logits, labels), torch.tensor(3 * np.log(2), dtype=torch.float32))
    swapped = func.functional_call(criterion, {"weight": torch.zeros(2)}, (logits, labels))
    assert swapped == 0
    criterion.weight[1] = -1
    with pytest.raises(ValueError, match="weight holds -1"):
        criterion(logits, labels)


def test_the_class_axis():
    logits, labels = randn(2, 3, 3), torch.tensor([[0, 1, 2], [2, 2, 0]])
    criterion = xploss.torch.CrossEntropyLoss()
    assert_close(criterion(logits, labels), xploss.CrossEntropyLoss(axis=1)(logits, labels))
    assert_close(criterion(logits[0, 0], labels[0, 1]), -logits[0, 0].log_softmax(0)[1])
    wrapped = xploss.torch.module(xploss.CrossEntropyLoss())
    assert_close(wrapped(logits, labels), criterion(logits.mT, labels))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    with torch.serialization.safe_globals([type(module), CauchyLoss]):
        return torch.load(file)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
@pytest.mark.parametrize(
    "criterion",
    [
        xploss.torch.MarginLoss(0.75, lambda_=[1, 2, 3]),
        xploss.torch.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.25),
        xploss.torch.module(CauchyLoss(2.0)),
    ],
)
def test_copies_are_equal_and_independent(criterion, clone):
    pred, target, other = torch.rand(2, 3), torch.rand(2, 3), clone(criterion)
    assert other(pred, target) == criterion(pred, target)
    other.reduction = "sum"
    assert other(pred, target) > criterion(pred, target)
    assert b"xploss._" not in pickle.dumps(criterion)
    assert b"xploss.torch._" not in pickle.dumps(criterion)


def test_a_setting_that_a_checkpoint_lacks_takes_its_default():
    state = xploss.torch.MarginLoss(m_plus=0.8).__getstate__()
    del state["lambda_"]
    restored = xploss.torch.MarginLoss.__new__(xploss.torch.MarginLoss)
    restored.__setstate__(state)
    assert restored.loss == xploss.MarginLoss(m_plus=0.8)


def test_signatures_and_docstrings_are_real():
    names = list(inspect.signature(xploss.torch.MarginLoss).parameters)
    assert names == ["m_plus", "m_minus", "lambda_", "reduction"]
    assert "m_plus: The length" in xploss.torch.MarginLoss.__doc__
    assert repr(xploss.torch.module(CauchyLoss())) == "CauchyLoss(reduction='mean', scale=1.0)"
