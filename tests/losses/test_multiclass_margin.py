import numpy as np
import optax
import pytest
import torch

import xploss
from tests.support.compare import assert_close

INF = np.inf
HINGE = xploss.MulticlassHingeLoss(reduction="none")
PERCEPTRON = xploss.MulticlassPerceptronLoss(reduction="none")
MULTI_MARGIN = xploss.MultiMarginLoss(reduction="none")
SQUARED = MULTI_MARGIN.replace(p=2)

# The scores, then the value and the gradient for the label 0.
EXACT = {
    HINGE: [
        ([1, 0, 0, -3], 0, [0, 0, 0, 0]),
        ([0, 0, 0, -3], 1, [-1, 0.5, 0.5, 0]),
        ([0, 2, 1, 2], 3, [-1, 0.5, 0, 0.5]),
        ([0.5, 0, 0, -INF], 0.5, [-1, 0.5, 0.5, 0]),
        ([0, -INF, -INF, -INF], 0, [0, 0, 0, 0]),
        ([INF, 0, 1, -INF], 0, [0, 0, 0, 0]),
        ([INF, INF, 1, 0], 1, [-1, 1, 0, 0]),
        ([-INF, 0, 1, -INF], INF, [-1, 0, 1, 0]),
        ([1e30, 1e30, 0, 0], 1, [-1, 1, 0, 0]),
    ],
    PERCEPTRON: [
        ([0, 0, 0, -3], 0, [-1, 0.5, 0.5, 0]),
        ([1e-30, 0, 0, 0], 0, [0, 0, 0, 0]),
        ([0, 2, 1, 2], 2, [-1, 0.5, 0, 0.5]),
        ([INF, 0, 1, -INF], 0, [0, 0, 0, 0]),
        ([0, INF, 1, -INF], INF, [-1, 1, 0, 0]),
    ],
    MULTI_MARGIN: [
        ([1, 0, 0, -3], 0, [0, 0, 0, 0]),
        ([1, 0, 2, -INF], 0.5, [-0.25, 0, 0.25, 0]),
        ([0, 0, 0, 0], 0.75, [-0.75, 0.25, 0.25, 0.25]),
        ([INF, 0, 1, -INF], 0, [0, 0, 0, 0]),
        ([0, INF, -2, -INF], INF, [-0.25, 0.25, 0, 0]),
        ([1e30, 1e30, 0, 0], 0.25, [-0.25, 0.25, 0, 0]),
    ],
    SQUARED: [
        ([1, 0, 2, -INF], 1, [-1, 0, 1, 0]),
        ([INF, 0, 1, -INF], 0, [0, 0, 0, 0]),
        ([0, INF, -2, -INF], INF, [-INF, INF, 0, 0]),
    ],
}
every_loss = pytest.mark.parametrize("loss", EXACT, ids=["hinge", "perceptron", "p=1", "p=2"])

SCORES = np.random.default_rng(0).normal(size=(5, 7)).astype("float32")
LABELS = np.array([3, 0, 6, 2, 2])


@every_loss
@pytest.mark.parametrize("dense", [False, True], ids=["labels", "one-hot"])
def test_kinks_ties_and_infinities(xp, loss, dense):
    scores, value, grad = (np.array(x, dtype="float32") for x in zip(*EXACT[loss], strict=True))
    labels = np.zeros(len(scores), dtype=int)
    target = np.eye(4, dtype="float32")[labels] if dense else labels
    np.testing.assert_equal(xp.run(loss, "value_and_grad", scores, target), (value, grad))


@every_loss
def test_a_lone_class_has_no_rival(loss):
    for target in [0], [[1.0]]:
        np.testing.assert_equal(loss.value_and_grad([[-2.0]], target), ([0], [[0]]))


@pytest.mark.parametrize("loss", [HINGE, PERCEPTRON], ids=["hinge", "perceptron"])
def test_soft_target_is_the_expectation_even_at_ties(xp, loss):
    rng = np.random.default_rng(0)
    scores = rng.integers(4, size=(64, 4)).astype("float32") / 2
    target = rng.dirichlet(np.ones(4), size=64).astype("float32")
    values, grads = zip(*(loss.value_and_grad(scores, [y] * 64) for y in range(4)), strict=True)
    want = np.einsum("nc,cn->n", target, values), np.einsum("nc,cnj->nj", target, grads)
    assert_close(xp.run(loss, "value_and_grad", scores, target), want)


def test_agrees_with_optax():
    assert_close(HINGE(SCORES, LABELS), optax.losses.multiclass_hinge_loss(SCORES, LABELS))
    want = optax.losses.multiclass_perceptron_loss(SCORES, LABELS)
    assert_close(PERCEPTRON(SCORES, LABELS), want)


@pytest.mark.parametrize(("p", "margin"), [(1, 0.5), (2, 1.5), (2, -0.25)])
def test_multi_margin_agrees_with_torch(p, margin):
    weight, scores = np.arange(1, 8, dtype="float32"), torch.tensor(SCORES, requires_grad=True)
    value = torch.nn.MultiMarginLoss(p, margin, torch.tensor(weight), reduction="sum")(
        scores, torch.tensor(LABELS)
    )
    want = value.numpy(force=True), torch.autograd.grad(value, scores)[0].numpy()
    loss = xploss.MultiMarginLoss(p, margin, class_weight=weight, reduction="sum")
    assert_close(loss.value_and_grad(SCORES, LABELS), want)
    assert_close(loss.value_and_grad(SCORES, np.eye(7)[LABELS]), want)
