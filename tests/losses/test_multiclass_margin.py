import itertools

import numpy as np
import optax
import pytest
import torch
from scipy.optimize import nnls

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


def tied_scores_and_soft_targets(classes):
    rng = np.random.default_rng(0)
    scores = rng.integers(4, size=(96, classes)).astype("float32") / 2
    return scores, rng.dirichlet(np.full(classes, 0.7), size=96).astype("float32")


def test_the_perceptron_of_a_soft_target_is_the_expectation_even_at_ties(xp):
    scores, target = tied_scores_and_soft_targets(4)
    by_label = (PERCEPTRON.value_and_grad(scores, [y] * len(scores)) for y in range(4))
    values, grads = zip(*by_label, strict=True)
    want = np.einsum("nc,cn->n", target, values), np.einsum("nc,cnj->nj", target, grads)
    assert_close(xp.run(PERCEPTRON, "value_and_grad", scores, target), want)


def corners_of_the_subdifferential(x, t):
    """Each label is charged for one of the classes that attain its maximum, itself included."""
    eye = np.eye(len(x))
    choices = [np.flatnonzero(y == y.max()) for y in x + 1 - eye]
    return np.array([t @ (eye[list(picked)] - eye) for picked in itertools.product(*choices)])


def distance_to_hull(corners, point):
    """The point of the corners' convex hull that is nearest to `point`, less `point`."""
    system = np.vstack([(corners - point).T, np.full(len(corners), 1e3)])
    weights, _ = nnls(system, [*(0 * point), 1e3])
    return weights @ corners - point


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_the_hinge_of_a_soft_target_has_the_subgradient_of_least_norm(xp, classes):
    scores, target = tied_scores_and_soft_targets(classes)
    values, grads = xp.run(HINGE, "value_and_grad", scores, target)
    by_label = [HINGE(scores, [y] * len(scores)) for y in range(classes)]
    assert_close(values, np.einsum("nc,cn->n", target, by_label))
    for x, t, grad in zip(scores, target, grads, strict=True):
        corners = corners_of_the_subdifferential(x, t)
        np.testing.assert_allclose(distance_to_hull(corners, grad), 0, atol=1e-5)
        if (x == x.max()).sum() > 1 or (x == np.sort(x)[-2]).sum() < 3:
            np.testing.assert_allclose(grad, distance_to_hull(corners, 0 * x), atol=1e-5)


def test_a_part_of_an_infinite_score_does_not_hide_the_whole(xp):
    inputs = np.float32([[INF, 0], [-INF, 0]]), np.full((2, 2), 0.5, "float32")
    value, grad = xp.run(SQUARED, "value_and_grad", *inputs)
    assert (value.tolist(), grad.tolist()) == ([INF, INF], [[INF, -INF], [-INF, INF]])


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
