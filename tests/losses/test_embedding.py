"""The embedding losses on their kinks, at zero and infinite vectors, and for each kind of norm."""

import jax
import numpy as np
import pytest
import torch
from numpy import inf

import xploss
from tests.support.compare import assert_close


def results(xp, loss, *inputs):
    """The value of each unit, then the gradient for each input."""
    arrays, names = map(np.float32, inputs), tuple(item.name for item in loss.inputs)
    value, grads = xp.run(loss.replace(reduction="none"), "value_and_grad", *arrays, wrt=names)
    return [x.tolist() for x in (value, *grads)]


def test_cosine_of_a_zero_vector(xp):
    zeros = [[0, 0]] * 3
    got = results(xp, xploss.CosineLoss(), [[0, 0], [1, 2], [0, 0]], [[1, 2], [0, 0], [0, 0]])
    assert got == [[1, 1, 1], zeros, zeros]


def test_cosine_embedding_on_its_margin_and_at_zero(xp):
    pred, zeros = [[0, 2], [0, 0], [0, 0]], [[0, 0]] * 3
    got = results(xp, xploss.CosineEmbeddingLoss(), pred, [[4, 0]] * 3, [-1, 1, 0])
    assert got == [[0, 1, 0], zeros, zeros, [0, 0, 0]]


def test_contrastive_at_equal_vectors_on_its_margin_and_at_infinity(xp):
    pred, zeros = [[0, 0], [0, 0], [3, 4], [inf, 1]], [[0, 0]] * 4
    got = results(xp, xploss.ContrastiveLoss(5), pred, zeros, [1, 0, -1, 0])
    assert got == [[0, 25, 0, 0], zeros, zeros, [0] * 4]


def test_hinge_embedding_on_its_margin_and_at_infinity(xp):
    got = results(xp, xploss.HingeEmbeddingLoss(2), [2, 2, inf, inf], [-1, 1, 0, 1])
    assert got == [[0, 2, 0, inf], [0, 1, 0, 1], [0] * 4]


@pytest.mark.parametrize("swap", [False, True])
def test_triplet_on_its_margin_collapsed_and_at_infinity(xp, swap):
    loss, zeros = xploss.TripletMarginLoss(2, eps=0, swap=swap), [[0, 0]] * 3
    got = results(xp, loss, zeros, [[-2, 0], [0, 0], [1, 1]], [[4, 0], [0, 0], [inf, 0]])
    assert got == [[0, 2, 0], zeros, zeros, zeros]


def test_triplet_swap_shares_a_tie(xp):
    got = results(xp, xploss.TripletMarginLoss(4, eps=0, swap=True), [0, 0], [0, 0], [2, 0])
    assert got == [2, [0.5, 0], [0.5, 0], [-1, 0]]


@pytest.mark.parametrize("p", [1, 2, 2.5, inf])
def test_triplet_with_a_distant_anchor(xp, p):
    """Both distances round to the same number."""
    value, *_ = results(xp, xploss.TripletMarginLoss(p=p), [2.0**40, 0], [1, 0], [3, 0])
    assert value == pytest.approx(3, rel=1e-6)


@pytest.mark.parametrize("p", [-inf, -1.5, 0, 0.5, 1, 1.5, 4, inf])
def test_triplet_has_every_norm_that_torch_has(xp, p):
    inputs = np.random.default_rng(0).normal(size=(3, 8, 3)).astype("float32")
    inputs[2, :4] = inputs[1, :4] + inputs[2, :4] / 16  # a negative beside its positive
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    want = torch.nn.TripletMarginLoss(2.0, p, reduction="none")(*tensors)
    if p != 0:
        want.sum().backward()
    grads = [np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in tensors]
    got = results(xp, xploss.TripletMarginLoss(2.0, p), *inputs)
    assert_close([np.float32(x) for x in got], [want.numpy(force=True), *grads])


def test_triplet_refuses_an_order_that_is_no_number():
    with pytest.raises(ValueError, match="TripletMarginLoss: p is nan"):
        xploss.TripletMarginLoss(p=np.nan)
    with pytest.raises(TypeError, match="p is 'fro', but must be a number"):
        xploss.TripletMarginLoss(p="fro")


def test_cosine_of_parallel_and_nearly_parallel_vectors(xp):
    """The rounding of the first component's share is far larger than the second angle."""
    pred, target = [[0.1, 0.7], [0.3, 0.3e-12]], [[0.1 * 4, 0.7 * 4], [1.7, 3.4e-12]]
    value, *_ = results(xp, xploss.CosineLoss(), pred, target)
    np.testing.assert_allclose(value, [0, 0.5e-24], rtol=1e-5)


def test_an_infinite_component_sets_the_direction(xp):
    value, grad, _ = results(xp, xploss.CosineLoss(), [[inf, 5]], [[3, 4]])
    np.testing.assert_allclose([*value, *grad[0]], [0.4, 0, 0], rtol=1e-6)
    got = results(xp, xploss.TripletMarginLoss(eps=0), [0, 0], [inf, 1], [0, 2])
    np.testing.assert_allclose(np.hstack(got), [inf, -1, 1, 1, 0, 0, -1], rtol=1e-6)
    loss = xploss.CapsuleMarginLoss()
    value, grad, _ = results(xp, loss, [[inf, 3], [inf, 3]], [1, 0])
    assert [value, grad] == [[0, inf], [[0, 0], [inf, 3]]]


def test_a_high_order_does_not_magnify_the_rounding_of_a_distant_anchor():
    """The gradient's two terms are below 1, so it may be off by 8 eps at most."""
    inputs = np.random.default_rng(0).normal(size=(3, 2000, 3)).astype("float32")
    inputs[0] *= 1e4
    loss = xploss.TripletMarginLoss(50, p=24, reduction="sum")
    with xploss.use_kernels(False):
        got, want = (loss.grad(*x) for x in (inputs, inputs.astype(float)))
    np.testing.assert_allclose(got, want, rtol=0, atol=8 * 2.0**-23)


@pytest.mark.every_route
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_a_swap_tells_tiny_distances_apart(xp, eps):
    inputs = 1e-20 * np.random.default_rng(0).standard_normal((3, 4, 5)).astype("float32")
    loss = xploss.TripletMarginLoss(swap=True, eps=eps, reduction="sum")
    want = loss.grad(*inputs.astype(float), wrt="negative")
    np.testing.assert_allclose(xp.run(loss, "grad", *inputs, wrt="negative"), want, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize(
    ("loss", "others"),
    [
        (xploss.CosineEmbeddingLoss(), lambda x: (-x, [-1])),
        (xploss.ContrastiveLoss(0.0), lambda x: (-x, [0])),
        (xploss.TripletMarginLoss(1e-30, eps=0.0), lambda x: (2 * x, -x)),
    ],
    ids=["cosine", "contrastive", "triplet"],
)
def test_forward_mode_finds_no_curvature_where_the_loss_is_flat(loss, others, scale):
    x = np.float32([[3, 4]]) * np.float32(scale)
    slope = jax.grad(lambda pred: loss(pred, *others(x)))
    assert not np.asarray(jax.jvp(slope, (x,), (np.ones_like(x),))[1]).any()
