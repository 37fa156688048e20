"""A value and its gradients as a forward and a backward half, on the CPU and in CUDA emulation."""

import numpy as np
import pytest

import xploss
from tests.cases import every_shape, needs
from tests.cuda import emulator
from tests.cuda.layouts import classes, normal, pair, weighted, with_long_rows
from tests.support.compare import assert_close
from xploss._backends import backend_of
from xploss._backends import numpy as numpy_backend
from xploss._kernels.executable import Unfused
from xploss._kernels.halves import BACKWARD, FORWARD
from xploss._plan.request import VALUE, gradient_of


@pytest.fixture(params=["cpu", "cuda-emulated"])
def device(request):
    """The way to its arrays, the way back, and its memory."""
    if request.param == "cpu":
        yield np.asarray, np.asarray, numpy_backend._MEMORY
        return
    with emulator.installed() as cupy:
        yield cupy.asarray, cupy.ndarray.get, backend_of(cupy.asarray(np.ones(1)))._memory_on(0)


def run_halves(device, loss, inputs, wrt=("pred",), sample_weight=None, where=None):
    """Holds the halves to the whole call, and returns what was saved between them."""
    there, back, memory = device
    request = (VALUE, *map(gradient_of, wrt))
    operands = loss._operands(tuple(inputs), {}, sample_weight, where)
    moved = [there(x) if isinstance(x, np.ndarray) else x for x in operands]

    def run(request, operands):
        call, words = memory.prepare(loss._spec, request, tuple(operands))
        return call.run(words)

    value, *saved = run((FORWARD, *request), moved)
    moved[-1] = there(np.random.default_rng(2).normal(size=value.shape).astype(value.dtype))
    grads = run((BACKWARD, *request), [*moved, *saved])
    assert_close(tuple(map(back, (value, *grads))), tuple(map(back, run(request, moved))), ulps=4)
    return saved


@every_shape
@needs("kernel", "bound")
def test_the_halves_give_what_the_whole_does(device, case):
    loss, inputs = with_long_rows(case, 75)
    if not case.can("derive"):
        pytest.skip("it has no kernel")
    weighs_target = getattr(loss, "class_weight", None) is not None
    run_halves(device, loss, inputs, case.real_inputs[:1] if weighs_target else case.real_inputs)


def test_a_gradient_that_needs_the_value_has_no_halves():
    """Saving the value would make `loss /= steps` an error in the backward pass."""
    loss, inputs = weighted(40), (normal(3, 40), np.full((3, 40), 1 / 40, "f"))
    request, operands = (
        (FORWARD, VALUE, gradient_of("target")),
        loss._operands(inputs, {}, None, None),
    )
    call, _ = numpy_backend._MEMORY.prepare(loss._spec, request, operands)
    assert call == Unfused("the gradient depends on the value")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_across_memory_with_weights_and_ignored_labels(device, reduction):
    loss = weighted(40, axis=1, ignore_index=3, label_smoothing=0.25, reduction=reduction)
    inputs, _ = classes(3, 40, 9, axis=1)
    run_halves(device, loss, inputs, sample_weight=normal(3, 9) ** 2)


def test_class_weights_that_both_the_mean_and_the_gradient_look_up(device):
    run_halves(device, weighted(40, ignore_index=3), classes(9, 40)[0])


def test_a_gradient_lies_like_a_prediction_that_the_backward_half_does_not_read():
    """Or autograd would copy it."""
    loss, memory = xploss.NLLLoss(), numpy_backend._MEMORY
    operands = loss._operands(tuple(classes(9, 40)[0]), {}, None, None)
    request = (VALUE, gradient_of("pred"))
    call, words = memory.prepare(loss._spec, (FORWARD, *request), operands)
    call, _ = memory.prepare(loss._spec, (BACKWARD, *request), (*operands, *call.run(words)[1:]))
    assert call.executable.outputs[0].strides == operands[0].strides


def test_a_broadcast_input_is_summed_in_the_backward_half(device):
    inputs = [normal(5, 40), normal(5, 40, seed=1), normal(5, seed=2) ** 2]
    run_halves(device, xploss.GaussianNLLLoss(), inputs, ("pred", "var"), where=np.arange(5) > 0)


def test_rows_that_are_cut_into_parts(device, monkeypatch):
    monkeypatch.setattr("xploss._kernels.long_rows._LONG_ROW", 4400)
    monkeypatch.setattr("xploss._kernels.long_rows._PART", 2100)
    (logits, target), _ = pair(1, 4407)
    run_halves(device, xploss.CrossEntropyLoss(), [logits, np.exp(target) / np.exp(target).sum()])


@pytest.mark.parametrize(("count", "arrays"), [(5, 1), (100, 4)])
def test_only_long_rows_save_their_reductions(device, count, arrays):
    saved = run_halves(device, xploss.CrossEntropyLoss(ignore_index=1), classes(7, count)[0])
    assert [x.shape for x in saved] == [(), (7,), (7,), (7,)][:arrays]
