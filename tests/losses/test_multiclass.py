import jax
import numpy as np
import optax
import pytest
import torch

import xploss
import xploss.jax
from tests.support.compare import assert_close

INF = np.inf
FROM_LOGITS = [
    xploss.FocalLoss(gamma=0.25),
    xploss.GeneralizedCrossEntropyLoss(),
    xploss.PolyLoss(),
    xploss.SparsemaxLoss(),
]
LOGITS = np.random.default_rng(0).normal(size=(5, 7)).astype("float32")
LABELS = np.array([3, 0, 6, 2, 2])
ONE_HOT = np.eye(7, dtype="float32")[LABELS]


def over(losses):
    return pytest.mark.parametrize("loss", losses, ids=lambda loss: type(loss).__name__)


def rows(*values):
    return np.array(values, dtype="float32")


def outputs(xp, loss, pred, target):
    vector = np.broadcast_to(np.arange(pred.shape[-1], dtype=pred.dtype), pred.shape)
    value, grad = xp.run(loss, "value_and_grad", pred, target)
    _, hessian = xp.run(loss, "grad_and_hessian", pred, target)
    return value, grad, hessian, xp.run(loss, "hvp", pred, target, vector=vector)


@over([*FROM_LOGITS, xploss.FocalLoss(label_smoothing=0.25), xploss.NLLLoss(np.arange(7.0))])
def test_one_hot_target_equals_labels(loss):
    for method, keywords in ("value_and_grad", {}), ("hvp", {"vector": LOGITS**2}):
        run = getattr(loss, method)
        assert_close(run(LOGITS, ONE_HOT, **keywords), run(LOGITS, LABELS, **keywords))


@over(FROM_LOGITS)
@pytest.mark.parametrize("target", [np.array([0, 0]), rows([0.75, 0.25, 0], [1, 0, 0])])
def test_infinite_logits_give_the_limit(xp, loss, target):
    pred = rows([0.5, 0.25, -INF], [INF, 1, -INF])
    limit = outputs(xp, loss, np.clip(pred, -1e4, 1e4), target)
    assert all(np.isfinite(x).all() for x in limit)
    assert_close(outputs(xp, loss, pred, target), limit)


@pytest.mark.parametrize(
    ("loss", "value", "slope"),
    list(zip(FROM_LOGITS, [INF, 2, INF, INF], [0.25, 0, 1, 1], strict=True)),
)
def test_label_that_is_ruled_out(xp, loss, value, slope):
    got = outputs(xp, loss, rows([-INF, 0]), np.array([0]))
    assert_close(got, (value, rows([-slope, slope]), rows([0, 0]), rows([0, 0])))


@over(FROM_LOGITS)
@pytest.mark.parametrize("target", [np.zeros(4, int), rows(*[[1, 0, 0]] * 4)])
def test_autodiff_of_saturated_rows(loss, target):
    """Both the Hessian and the parameters' gradients differentiate the formulas themselves."""
    pred = rows([0.5, 0.25, -INF], [60, 0, 1], [200, 0, 1], [0, 200, 1])
    vector = rows(*[[1, -2, 3]] * 4)
    want = loss.hvp(pred, target, vector=vector)
    by_jax = jax.jvp(jax.grad(lambda x: loss(x, target)), [pred], [vector])[1]
    tensors = torch.tensor(pred), torch.tensor(vector)
    by_torch = torch.autograd.functional.vhp(lambda x: loss(x, target), *tensors)[1]
    assert_close((by_jax, by_torch.numpy()), (want, want), terms=1)  # autodiff forms 1 − p

    def by_parameters(x):
        return jax.grad(lambda loss: loss(jax.numpy.asarray(x), target))(loss)

    assert_close(by_parameters(pred), by_parameters(np.clip(pred, -1e4, 1e4)))


def test_nll_skips_impossible_classes_without_weight(xp):
    loss, pred = xploss.NLLLoss([2, 0, 1], reduction="none"), rows(*[[-0.5, -INF, -INF]] * 3)
    for target in np.arange(3), np.eye(3, dtype="float32"):
        value, grad = xp.run(loss, "value_and_grad", pred, target)
        assert value.tolist() == [1, 0, INF]
        assert grad.tolist() == np.diag([-2, 0, -1]).tolist()


def test_probabilities_of_zero_and_one(xp):
    loss, pred = xploss.CategoricalCrossEntropyLoss(reduction="none"), rows([0, 1], [0, 1])
    for target in np.arange(2), np.eye(2, dtype="float32"):
        value, grad, hessian, _ = outputs(xp, loss, pred, target)
        np.testing.assert_allclose(value, [126 * np.log(2), 0], rtol=1e-6)
        assert grad.tolist() == [[-(2.0**126), 0], [0, -1]]
        assert hessian.tolist() == [[INF, 0], [0, 1]]
    assert np.isnan(xp.run(loss, "__call__", rows([0.5, -0.5], [0.5, 2]), np.array([0, 0]))).all()


def test_focal_without_focus_is_cross_entropy():
    settings = {"class_weight": np.arange(7.0), "label_smoothing": 0.25}
    focal, plain = xploss.FocalLoss(1, 0, **settings), xploss.CrossEntropyLoss(**settings)
    for method in "value_and_grad", "grad_and_hessian":
        assert_close(*(getattr(loss, method)(100 * LOGITS, LABELS) for loss in (focal, plain)))


def test_focal_refuses_alpha_per_class():
    with pytest.raises(ValueError, match=r"FocalLoss: alpha has shape \(2,\).*class_weight"):
        xploss.FocalLoss(alpha=[0.25, 0.75])


def test_sparsemax_at_ties_and_at_the_edge_of_the_support(xp):
    pred = rows([3, 3, 3, 3], [1, 0, 0, -5], [INF, INF, 0, 0], [0, 1, 0, 0])
    loss = xploss.SparsemaxLoss(reduction="none")
    value, grad = xp.run(loss, "value_and_grad", pred, np.zeros(4, int))
    assert value.tolist() == [0.375, 0, 0.25, 1]
    assert grad.tolist() == [[-0.75, 0.25, 0.25, 0.25], [0] * 4, [-0.5, 0.5, 0, 0], [-1, 1, 0, 0]]
    assert xp.run(loss, "__call__", rows([7]), np.array([0])).tolist() == [0]


def test_sparsemax_keeps_small_probabilities_of_a_long_row(xp):
    pred = np.zeros((1, 100_000), dtype="float32")
    pred[0, 0] = 0.875
    grad = xp.run(xploss.SparsemaxLoss(), "grad", pred, np.array([0]))
    np.testing.assert_allclose(grad[0, 1:], 0.125 / 100_000, rtol=1e-6)


def test_sparsemax_under_vmap():
    loss = xploss.SparsemaxLoss(reduction="sum")
    by_jax = jax.jit(jax.vmap(jax.grad(loss)))(LOGITS, LABELS)
    by_torch = torch.func.vmap(torch.func.grad(loss))(torch.tensor(LOGITS), torch.tensor(LABELS))
    assert_close((by_jax, by_torch.numpy()), (loss.grad(LOGITS, LABELS),) * 2)


def test_agrees_with_optax():
    poly = optax.losses.poly_loss_cross_entropy(LOGITS, ONE_HOT)
    sparsemax = optax.losses.multiclass_sparsemax_loss(LOGITS, LABELS)
    assert_close(xploss.PolyLoss(reduction="none")(LOGITS, LABELS), poly)
    assert_close(xploss.SparsemaxLoss(reduction="none")(LOGITS, LABELS), sparsemax)


def test_nll_agrees_with_torch():
    weight = np.arange(1, 8, dtype="float32")
    peer = torch.nn.NLLLoss(torch.tensor(weight), ignore_index=2)
    want = peer(torch.tensor(LOGITS), torch.tensor(LABELS)).numpy()
    assert_close(xploss.NLLLoss(weight, ignore_index=2)(LOGITS, LABELS), want)
