"""`LinearHead` is its loss on the whole logits, in every library."""

import pickle
import tracemalloc
from typing import ClassVar

import jax
import ml_dtypes
import numpy as np
import pytest

import xploss
import xploss.jax
from tests.support.compare import assert_close
from xploss import special

CLASSES, FEATURES, LEAD = 70, 5, (3, 7)
CROSS_ENTROPY = xploss.CrossEntropyLoss(ignore_index=-100)
EVERY_ARRAY = ("hidden", "weight", "bias")


class TeacherLoss(xploss.Rowwise):
    """A user's loss of two sets of logits, with derived gradients."""

    inputs: ClassVar = (xploss.Input("pred"), xploss.Input("teacher", predicted=True))

    def formula(self, xp, pred, teacher):
        taught = special.Softmax(xp, teacher).probability
        return -special.row_sum(xp, taught * special.log_softmax(xp, pred))


def layer(dtype="float64", lead=LEAD, features=FEATURES, seed=0):
    """Hidden states, a weight, labels of which some are ignored, and a bias."""
    rng = np.random.default_rng(seed)
    shapes = (*lead, features), (CLASSES, features), (CLASSES,)
    hidden, weight, bias = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    labels = np.where(rng.random(lead) < 0.3, -100, rng.integers(CLASSES, size=lead))
    return hidden, weight, labels.astype("int32"), bias


def whole(loss, hidden, weight, target, bias, **keywords):
    """The value and the three gradients, from the whole logits in float64."""
    hidden, weight, bias = (x.astype(float) for x in (hidden, weight, bias))
    with xploss.use_kernels(False):
        value, grad = loss.value_and_grad(hidden @ weight.T + bias, target, **keywords)
    rows = grad.reshape(-1, len(weight))
    return value, (grad @ weight, rows.T @ hidden.reshape(-1, hidden.shape[-1]), rows.sum(0))


def assert_alike(got, want, ulps=64):
    """To within so many roundings of each array's largest element, as a product's errors are."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b, float)
        assert a.shape == b.shape
        tolerance = ulps * float(jax.numpy.finfo(a.dtype).eps) * np.abs(b).max(initial=0)
        np.testing.assert_allclose(a.astype(float), b, rtol=0, atol=tolerance, equal_nan=False)


WEIGHTED = CROSS_ENTROPY.replace(class_weight=np.linspace(1, 2, CLASSES), label_smoothing=0.1)
LOSSES = {
    "weighted": WEIGHTED,
    "sum": WEIGHTED + 0.5 * xploss.MultiMarginLoss(ignore_index=-100),
    "elementwise": xploss.BCEWithLogitsLoss() + xploss.HuberLoss(delta=np.linspace(1, 2, CLASSES)),
    "own": TeacherLoss(),
}


@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("weights", [None, (3,), (1, 7), (1,)], ids=str)
def test_any_loss_with_any_reduction_and_weights(name, reduction, weights):
    loss, rng = LOSSES[name].replace(reduction=reduction), np.random.default_rng(1)
    hidden, weight, target, bias = layer()
    if name in ("elementwise", "own"):
        target = rng.random((*LEAD, CLASSES))
    keywords = {"sample_weight": weights and rng.integers(3, size=weights) + (weights == (1,))}
    with xploss.use_kernels(False):
        got = xploss.LinearHead(loss, block_size=4).value_and_grad(
            hidden, weight, target, bias=bias, wrt=EVERY_ARRAY, **keywords
        )
    assert_alike(got, whole(loss, hidden, weight, target, bias, **keywords))


@pytest.mark.parametrize("lead", [(), (1,), (0,), (2, 0), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_any_leading_axes(lead, reduction):
    loss, inputs = CROSS_ENTROPY.replace(reduction=reduction), layer(lead=lead, seed=2)
    got = xploss.LinearHead(loss).value_and_grad(*inputs, wrt=EVERY_ARRAY)
    assert_alike(got, whole(loss, *inputs))


@pytest.mark.parametrize("loss", [TeacherLoss(), xploss.DistillationLoss(temperature=2)], ids=repr)
def test_a_teacher_of_hidden_states(loss):
    (hidden, weight, _, bias), (taught, large, _, offset) = layer(), layer(features=9, seed=1)
    head, teacher = xploss.LinearHead(loss, block_size=4), taught @ large.T + offset
    keywords = {"bias": bias, "teacher_weight": large, "teacher_bias": offset}
    got = head.value_and_grad(hidden, weight, taught, wrt=EVERY_ARRAY, **keywords)
    assert_alike(got, whole(head.loss, hidden, weight, teacher, bias))
    name = loss.inputs[1].name
    want = loss.grad(hidden @ weight.T + bias, teacher, wrt=name) @ large
    assert_alike(head.grad(hidden, weight, taught, wrt=name, **keywords), want)


@pytest.mark.matrix(unless=lambda xp: not xp.slow or xp.name == "jax")
def test_statistics(xp):
    hidden, weight, labels, bias = layer("float32")
    logits, kept = hidden.astype(float) @ weight.T + bias, labels != -100
    log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    head = xploss.LinearHead(CROSS_ENTROPY, block_size=7)
    got = xp.run(head, "statistics", hidden, weight, labels, bias)
    at_label = np.take_along_axis(log_p, (labels * kept)[..., None], -1)[..., 0]
    want = CROSS_ENTROPY(logits, labels), at_label * kept, -(np.exp(log_p) * log_p).sum(-1) * kept
    assert_alike(got[:3], want)
    assert (got.predicted == np.where(kept, logits.argmax(-1), -1)).all()


@pytest.mark.matrix(unless=lambda xp: xp.name in ("numpy", "torch", "jax"))
def test_a_narrow_label_is_not_taken_for_the_ignored_one(xp):
    inputs = np.zeros((1, 2), "float32"), np.zeros((200, 2), "float32"), np.uint8([256 - 100])
    assert_alike(
        xp.run(xploss.LinearHead(CROSS_ENTROPY), "statistics", *inputs).entropy, np.log([200])
    )


def test_sums_over_batches_give_the_mean():
    head, (hidden, weight, labels, bias) = xploss.LinearHead(WEIGHTED), layer()
    parts = [head.sum_and_weight(x, weight, y, bias) for x, y in zip(hidden, labels, strict=True)]
    assert_alike(np.divide(*np.sum(parts, axis=0)), head(hidden, weight, labels, bias))
    with pytest.raises(ValueError, match="different denominators"):
        xploss.LinearHead(LOSSES["sum"]).sum_and_weight(hidden, weight, labels)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    inputs = layer(dtype, lead=(600,))
    head = xploss.LinearHead(CROSS_ENTROPY, block_size=2)
    value, grads = head.value_and_grad(*inputs, wrt=EVERY_ARRAY)
    assert (value.dtype, {x.dtype for x in grads}) == (np.float32, {np.dtype(dtype)})
    assert_alike(grads, whole(CROSS_ENTROPY, *inputs)[1], ulps=0.5)


def test_subnormal_gradients_are_rounded_as_numpy_rounds_them():
    *arrays, labels, _ = layer("float16", lead=(4000,))
    head = xploss.LinearHead(CROSS_ENTROPY)
    want = head.grad(*(x.astype("float32") for x in arrays), labels).astype("float16")
    assert np.mean((want != 0) & (abs(want) < np.finfo("float16").smallest_normal)) > 0.05
    assert head.grad(*arrays, labels).tobytes() == want.tobytes()


def test_memory_is_a_few_blocks():
    hidden, weight = np.ones((2, 4000, 8), "float32")
    head, labels = xploss.LinearHead(CROSS_ENTROPY, block_size=100), np.arange(4000)
    head.grad(hidden, weight, labels, wrt=EVERY_ARRAY[:2])
    tracemalloc.start()
    head.grad(hidden, weight, labels, wrt=EVERY_ARRAY[:2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 * 4000 * 4 < peak < 0.1 * 4000 * 4000 * 4


def test_it_pickles_and_compares_as_its_parts():
    head = xploss.LinearHead(LOSSES["sum"], block_size=4)
    stored = pickle.dumps(head)
    assert pickle.loads(stored) == head != head.replace(label_smoothing=0.2)
    assert head.loss == LOSSES["sum"]
    assert b"xploss." not in stored
    assert xploss.LinearHead(CROSS_ENTROPY, reduction="sum").loss.reduction == "sum"


def test_lists_pandas_and_out():
    import pandas as pd  # a GPU check lacks it

    head, (hidden, weight, labels, _) = xploss.LinearHead(CROSS_ENTROPY), layer(lead=(6,))
    want, out = head.grad(hidden, weight, labels), np.empty_like(hidden)
    assert head.grad(hidden.tolist(), weight.tolist(), labels.tolist(), out=out) is out
    frames = pd.DataFrame(hidden), pd.DataFrame(weight), pd.Series(labels)
    assert_close((out, head.grad(*frames)), (want, want))
    with pytest.raises(ValueError, match="hidden and target have the same index labels in another"):
        head(*frames[:2], frames[2][::-1])


HIDDEN, WEIGHT, LABELS, BIAS = layer()
HEAD = xploss.LinearHead(CROSS_ENTROPY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xploss.LinearHead(xploss.CrossEntropyLoss), "loss must be a loss, such as"),
        (lambda: xploss.LinearHead(HEAD), "needs a loss of logits"),
        (lambda: HEAD.replace(block_size=0), "block_size is 0, but must be at least 1"),
        (lambda: HEAD(HIDDEN, WEIGHT), "takes the inputs hidden, weight, target, bias .optional"),
        (lambda: HEAD(HIDDEN, WEIGHT, None), "target is None"),
        (lambda: HEAD(HIDDEN, WEIGHT.T, LABELS), r"use weight\.T"),
        (lambda: HEAD(HIDDEN, WEIGHT, LABELS, BIAS[1:]), "bias has shape"),
        (lambda: HEAD(HIDDEN, WEIGHT, LABELS.T), r"target has shape \(7, 3\)"),
        (lambda: HEAD(HIDDEN, WEIGHT, 0 * LABELS + CLASSES), "holds the label 70"),
        (lambda: HEAD(jax.numpy.asarray(HIDDEN), WEIGHT, 0 * LABELS - 1), "holds the label -1"),
        (lambda: HEAD(HIDDEN, WEIGHT, LABELS, where=[0, 1, 2]), "where holds 2"),
        (lambda: HEAD(HIDDEN, WEIGHT, HIDDEN, teacher_bias=BIAS), "teacher_weight is None"),
        (lambda: HEAD.grad(HIDDEN, WEIGHT, LABELS, wrt="bias"), "wrt is 'bias'"),
        (lambda: xploss.testing.check_loss(HEAD), "the loss of one row"),
        (lambda: xploss.plot(2 * HEAD), "plot does not take LinearHead"),
        (lambda: HEAD.hvp(HIDDEN, WEIGHT, LABELS, vector=HIDDEN), "with torch or JAX"),
        (lambda: HEAD.statistics(HIDDEN, WEIGHT, HIDDEN @ WEIGHT.T), "needs class labels|integer"),
        (
            lambda: xploss.LinearHead(xploss.DiceLoss())(HIDDEN, WEIGHT, HIDDEN @ WEIGHT.T),
            "axis=-1",
        ),
        (lambda: xploss.LinearHead(xploss.RMSELoss())(BIAS[:5], WEIGHT, BIAS), "axis=-1"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call()


# JAX


def on_whole_logits(head, hidden, weight, target, bias, **keywords):
    return head.loss(hidden @ weight.T + bias, target, **keywords)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["sum", "weighted"])
@pytest.mark.matrix(unless=lambda name, reduction: (name, reduction) == ("weighted", "none"))
def test_jax_differentiates_everything_for_any_upstream(name, reduction):
    head = xploss.LinearHead(LOSSES[name], reduction=reduction, block_size=8)
    hidden, weight, labels, bias = layer("float32")
    upstream = np.random.default_rng(0).normal(size=LEAD).astype("float32")

    def gradients(call):
        def total(head, hidden, weight, bias, by_sample):
            value = call(head, hidden, weight, labels, bias, sample_weight=by_sample)
            return (value * upstream).sum()

        arguments = head, hidden, weight, bias, np.float32([1, 0, 2])
        return jax.jit(jax.grad(total, argnums=range(5)))(*arguments)

    assert_alike(gradients(xploss.LinearHead.__call__), gradients(on_whole_logits))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.matrix(unless=lambda reduction: reduction == "mean")
def test_jax_maps_and_differentiates_twice(reduction):
    head = xploss.LinearHead(CROSS_ENTROPY, reduction=reduction, block_size=4)
    hidden, weight, labels, bias = layer("float32")

    def derivatives(call):
        def both(x, y):
            step = jax.value_and_grad(lambda w: (call(head, x, w, y, bias) ** 2).sum())
            return jax.jvp(step, [weight], [weight])

        return jax.jit(jax.vmap(both))(hidden, labels)

    assert_alike(derivatives(xploss.LinearHead.__call__), derivatives(on_whole_logits))


def test_jax_differentiates_the_statistics():
    hidden, weight, labels, _ = layer("float32")
    labels, upstream = abs(labels) % CLASSES, hidden[..., 0]

    def ours(hidden, weight):
        found = xploss.LinearHead(CROSS_ENTROPY, block_size=7).statistics(hidden, weight, labels)
        return (upstream * found.log_probability + found.entropy).sum()

    def plain(hidden, weight):
        log_p = jax.nn.log_softmax(hidden @ weight.T)
        marks = jax.nn.one_hot(labels, CLASSES) * upstream[..., None]
        return ((marks - jax.numpy.exp(log_p)) * log_p).sum()

    assert_alike(*(jax.jit(jax.grad(f, (0, 1)))(hidden, weight) for f in (ours, plain)))


def test_jax_holds_a_few_blocks_and_spares_a_frozen_weight():
    head = xploss.jax.function(xploss.LinearHead(CROSS_ENTROPY, block_size=100))
    arrays = *np.ones((2, 4000, 8), "float32"), np.arange(4000, dtype="int32")
    both, frozen = (jax.jit(jax.grad(head, x)).lower(*arrays) for x in ((0, 1), 0))
    assert [x.as_text().count("dot_general") for x in (both, frozen)] == [3, 2]
    assert both.compile().memory_analysis().temp_size_in_bytes < 0.1 * 4000 * 4000 * 4


def test_the_jax_function_takes_the_settings_of_the_loss():
    inputs = layer("float32")
    got = xploss.jax.function(HEAD)(*inputs[:3], bias=inputs[3], label_smoothing=0.1)
    assert isinstance(got, jax.Array)
    assert_alike(got, HEAD.replace(label_smoothing=0.1)(*inputs))


DISTIL = xploss.DistillationLoss(2.0, softcap=3, teacher_softcap=5)


def teacher_of(kind):
    """The inputs that give a teacher, and its logits."""
    hidden, weight, _, bias = layer("float32", features=3, seed=1)
    logits = hidden @ weight.T + bias
    if kind == "hidden states":
        return {"teacher": hidden, "teacher_weight": weight, "teacher_bias": bias}, logits
    if kind == "logits":
        return {"teacher": logits}, logits
    indices = np.argsort(-logits, axis=-1)[..., :4].astype("int16")
    values = np.take_along_axis(logits, indices, -1)
    sparse = np.where(logits < values[..., 2:3], -np.inf, logits)
    values[..., 3], indices[..., 3] = -np.inf, np.where(indices[..., 3] % 2, -1, indices[..., 0])
    return {"teacher": values, "teacher_indices": indices}, sparse


@pytest.mark.parametrize("kind", ["hidden states", "logits", "top classes"])
def test_labels_and_a_teacher_share_one_pass(xp, kind):
    """A token whose label is ignored is left out of both losses, whatever the teacher has there."""
    (hidden, weight, labels, bias), (named, logits) = layer("float32"), teacher_of(kind)
    where = np.array([True, False, True])
    kept = (labels != -100) & where[:, None]
    parts = (
        whole(CROSS_ENTROPY, hidden, weight, labels, bias, where=where),
        whole(0.5 * DISTIL, hidden, weight, logits, bias, where=kept),
    )
    named["teacher"][~kept] = np.nan
    head = xploss.LinearHead(CROSS_ENTROPY, teacher_loss=0.5 * DISTIL, block_size=8)
    inputs, want = (hidden, weight, labels, bias), jax.tree.map(np.add, *parts)
    assert_alike(
        xp.run(head, "value_and_grad", *inputs, wrt=EVERY_ARRAY, where=where, **named), want
    )
    total, count = xp.run(head, "sum_and_weight", *inputs, where=where, **named)
    assert_alike((total / count, count), (want[0], kept.sum()))


def test_the_top_classes_of_a_teacher_have_a_gradient(xp):
    (hidden, weight, _, bias), (named, logits) = layer("float32"), teacher_of("top classes")
    values, indices = named.values()
    want, grad = DISTIL.value_and_grad(hidden @ weight.T + bias, logits, wrt="target")
    grad = np.take_along_axis(grad, indices, -1) * np.isfinite(values)
    inputs, head = (hidden, weight, values, bias), xploss.LinearHead(DISTIL)
    got = xp.run(head, "value_and_grad", *inputs, teacher_indices=indices, wrt="target")
    assert_alike(got, (want, grad))
    indices[0, 0, 0] = CLASSES
    if xp.raises_on_bad_values:
        with pytest.raises(ValueError, match=f"teacher_indices holds {CLASSES}, but there are"):
            xp.run(head, "__call__", *inputs, teacher_indices=indices)
    else:
        assert np.isnan(xp.run(head, "__call__", *inputs, teacher_indices=indices))


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({}, "needs the input `teacher`"),
        (
            {"teacher": np.zeros((*LEAD, 4)), "teacher_indices": np.zeros((*LEAD, 3), int)},
            r"\(\.\.\., k\)",
        ),
        (
            {**teacher_of("hidden states")[0], "teacher_indices": np.zeros((*LEAD, 3), int)},
            "not both",
        ),
    ],
)
def test_a_teacher_that_is_given_wrongly_is_named(named, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xploss.LinearHead(CROSS_ENTROPY, teacher_loss=DISTIL)(*layer(), **named)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_detached_statistics_in_jax(reduction):
    hidden, *others = layer("float32")
    head = xploss.LinearHead(CROSS_ENTROPY, reduction=reduction, block_size=8)

    def logged(hidden):
        found = head.statistics(hidden, *others, detach=True)
        return 3 * found.value.sum() + found.entropy.sum(), found

    grad, found = jax.jit(jax.grad(logged, has_aux=True))(hidden)
    want = head.statistics(hidden, *others)
    assert_alike((grad, found[:3]), (3 * head.grad(hidden, *others), want[:3]))
    assert (found.predicted == want.predicted).all()
    _, change = jax.jvp(lambda x: logged(x)[0], [hidden], [hidden])
    assert_alike(change, np.sum(grad * hidden))
