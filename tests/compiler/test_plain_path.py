"""What the plain path does, and leaves undone, when it replays a graph."""

import collections
import io
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import xploss
from tests.support.backends import needs_jit
from tests.support.compare import assert_close

LOGITS, LABELS = torch.linspace(-2, 2, 12).reshape(3, 4), torch.tensor([0, 3, 1])


@pytest.fixture(autouse=True)
def without_kernels():
    with xploss.use_kernels(False):
        yield


class Watch(TorchFunctionMode):
    """Counts the operations that give an array like `LOGITS`, and how many such arrays live."""

    def __init__(self):
        super().__init__()
        self.counts, self.most_alive = collections.Counter(), 0
        self._alive = weakref.WeakValueDictionary()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape == LOGITS.shape:
            self.counts[function.__name__] += 1
            self._alive[id(result)] = result
            self.most_alive = max(self.most_alive, len(self._alive))
        return result


def test_the_hooks_share_their_work():
    with Watch() as watch:
        xploss.CrossEntropyLoss().value_and_grad(LOGITS, LABELS)
    assert watch.counts["exp"] == 1


@pytest.mark.parametrize(
    ("formula", "searches"),
    [
        (lambda _, xp, x, t: xp.exp(x) * t, 0),
        (lambda _, xp, x, t: xp.where(x > 0, 0.0, x) * t, 0),
        (lambda _, xp, x, t: xp.where(x > 0, x, 0.0) * t, 1),
        (lambda _, xp, x, t: x**t, 2),
    ],
)
def test_an_input_is_searched_only_if_its_nan_could_be_lost(formula, searches):
    loss = type("Own", (xploss.Pointwise,), {"formula": formula})(reduction="none")
    with Watch() as watch:
        loss(LOGITS, LOGITS + 1)
    assert watch.counts["ne"] + watch.counts["not_equal"] == searches
    pred, target = torch.tensor([[np.nan, np.nan, 1], [0, 2, np.nan]])
    assert loss(pred, target).isnan().all()


def test_intermediates_do_not_pile_up():
    class Long(xploss.Residual):
        def formula(self, xp, r):
            return sum(xp.sin(r * k) for k in range(30))

    with Watch() as watch:
        Long()(LOGITS, LOGITS)
    assert watch.counts["sin"] == 30
    assert watch.most_alive <= 6


def test_a_result_is_never_an_input_or_another_result():
    class Product(xploss.Pointwise):
        def formula(self, xp, pred, target):
            return pred * target

    grads = Product(reduction="sum").grad(LOGITS, LOGITS, wrt=("pred", "target"))
    assert len({x.data_ptr() for x in (LOGITS, *grads)}) == 3


@pytest.mark.parametrize("length", [1, 3])
def test_torchs_own_functions_keep_the_results_at_infinities(length):
    rows = np.array([[np.inf, 0, np.inf], [-np.inf] * 3, [np.nan, 0, 1], [1, -np.inf, 3e38]], "f")
    pred, target = rows[:, :length], np.full((4, length), 0.25, "f")
    for loss in (xploss.BCEWithLogitsLoss, xploss.HuberLoss, xploss.ListwiseSoftmaxLoss)[:length]:
        run = loss(reduction="none").value_and_grad
        assert_close(tuple(x.numpy() for x in run(torch.tensor(pred), target)), run(pred, target))
    run = xploss.CrossEntropyLoss(reduction="none").value_and_grad
    labels = np.zeros(4, int)
    assert_close(tuple(x.numpy() for x in run(torch.tensor(pred), labels)), run(pred, labels))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@needs_jit
def test_a_condition_on_a_python_number_can_be_traced():
    loss = xploss.CrossEntropyLoss(label_smoothing=0.1)
    traced = torch.jit.trace(lambda *inputs: loss(*inputs), (LOGITS, LABELS))
    torch.jit.save(traced, io.BytesIO())
    assert traced(LOGITS[:2], LABELS[:2]) == pytest.approx(loss(LOGITS[:2], LABELS[:2]))
