"""CTCLoss as a drop-in, and what it does with bad or impossible input."""

import contextlib
import inspect
from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

import xploss
import xploss.jax
import xploss.torch
from tests.cuda.posing import posing
from tests.support.compare import assert_close

rng = np.random.default_rng(0)
LOGITS = rng.normal(size=(40, 4, 6))
TARGETS = rng.integers(1, 6, (4, 17))
DURATIONS, LENGTHS = np.array([40, 25, 30, 1]), np.array([17, 3, 0, 1])
JOINED = np.concatenate([row[:n] for row, n in zip(TARGETS, LENGTHS, strict=True)])


def step(criterion, logits, *others, wrap=lambda function: function):
    logits = torch.tensor(logits, requires_grad=True)
    others = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in others]
    value = wrap(lambda x, *others: criterion(x.log_softmax(-1), *others))(logits, *others)
    return value.detach().numpy(), torch.autograd.grad(value.sum(), logits)[0].numpy()


FORMS = {
    "padded": (LOGITS, TARGETS, DURATIONS, LENGTHS),
    "joined": (LOGITS, JOINED.astype("int32"), DURATIONS, LENGTHS),
    "tuples": (LOGITS, JOINED, tuple(DURATIONS.tolist()), tuple(LENGTHS.tolist())),
    "unbatched": (LOGITS[:, 0], TARGETS[0], np.array(35), np.array(17)),
    "unbatched-tuples": (LOGITS[:, 0], TARGETS[:1], (35,), (9,)),
    "no-labels": (LOGITS, TARGETS[:, :0], DURATIONS, 0 * LENGTHS),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.matrix(unless=lambda form, reduction: reduction == "mean" or form == "padded")
def test_is_a_drop_in(form, reduction):
    got, want = (step(x.CTCLoss(0, reduction), *FORMS[form]) for x in (xploss.torch, nn))
    assert_close(got, want, terms=1, ulps=1024)  # torch's own sums lose that much


def test_has_torch_s_arguments():
    ours, theirs = (inspect.signature(x.CTCLoss).parameters for x in (xploss.torch, nn))
    assert [(k, x.default) for k, x in ours.items()][:3] == [
        (k, x.default) for k, x in theirs.items()
    ]
    assert isinstance(xploss.torch.CTCLoss(), nn.CTCLoss)


@pytest.mark.parametrize("form", ["padded", "tuples"])
def test_compiles_as_one_graph(form):
    criterion = xploss.torch.CTCLoss()
    logits, *others = FORMS[form]
    logits = np.pad(logits, [(0, 0), (0, 0), (0, 2000)])  # enough for a kernel
    compiler = partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_close(step(criterion, logits, *others, wrap=compiler), step(criterion, logits, *others))


def test_joined_targets_under_jit_match_optax():
    def ours(logits, *others):
        return xploss.jax.ctc_loss(jax.nn.log_softmax(logits), *others, per_label=False)

    def theirs(logits):
        late, spare = np.arange(40) >= DURATIONS[:, None], np.arange(17) >= LENGTHS[:, None]
        return optax.losses.ctc_loss(logits.swapaxes(0, 1), 1.0 * late, TARGETS, 1.0 * spare).mean()

    with jax.enable_x64():
        got = jax.jit(jax.value_and_grad(ours))(LOGITS, JOINED, DURATIONS, LENGTHS)
        assert_close(got, jax.jit(jax.value_and_grad(theirs))(LOGITS), terms=1, ulps=1024)


def test_a_long_sequence_is_no_less_accurate_than_in_torch():
    logits = rng.normal(size=(600, 4, 30)).astype("float32")
    others = rng.integers(1, 30, (4, 90)), np.full(4, 600), np.full(4, 90)
    exact = step(nn.CTCLoss(reduction="none"), logits.astype(float), *others)
    ours, theirs = (step(x.CTCLoss(reduction="none"), logits, *others) for x in (xploss.torch, nn))
    for want, a, b in zip(exact, ours, theirs, strict=True):
        assert abs(a - want).max() <= abs(b - want).max()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_target_that_cannot_fit_spoils_no_other(zero_infinity, kernels):
    """One is too long, one repeats a label, and one needs a class of probability 0."""
    loss = xploss.CTCLoss(zero_infinity=zero_infinity, reduction="none")
    log_probs, targets = LOGITS.copy(), np.array([[1, 2, 3], [1, 1, 2], [5, 2, 3], [1, 2, 3]])
    log_probs[:, :, 5] = -np.inf
    log_probs[9:] = np.nan  # as attention leaves the frames of padding
    with xploss.use_kernels(kernels):
        value, grad = loss.value_and_grad(log_probs, targets, [2, 3, 9, 9], [3] * 4)
        alone = loss.value_and_grad(LOGITS[:9, 3], targets[3], 9, 3)
    assert value[:3].tolist() == [0 if zero_infinity else np.inf] * 3
    assert not grad[:, :3].any()
    assert not grad[9:].any()
    assert_close((value[3], grad[:9, 3]), alone)


def test_the_mean_adds_up_over_batches():
    for loss in (xploss.CTCLoss(), 2 * xploss.CTCLoss()):
        total, weight = loss.sum_and_weight(*FORMS["padded"])
        assert_close(total / weight, loss(*FORMS["padded"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": 0 * TARGETS}, "targets holds 0, but that is the blank"),
        ({"targets": 0 * TARGETS + 6}, "targets holds 6, but there are 6 classes"),
        ({"input_lengths": DURATIONS + 1}, "input_lengths holds 41, but there are 40 frames"),
        ({"target_lengths": LENGTHS + 1}, "target_lengths holds 18, but a target has 0 to 17"),
        ({"targets": JOINED[1:]}, "20 labels end to end, but target_lengths add up to 21"),
        ({"log_probs": LOGITS.swapaxes(0, 1)}, "see also batch_first"),
        ({"log_probs": LOGITS[None]}, r"must be \(frames, samples, classes\)"),
        ({"input_lengths": DURATIONS / 40}, "input_lengths holds .*must hold integers"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    names = [item.name for item in xploss.CTCLoss.inputs]
    with pytest.raises((ValueError, TypeError), match=message):
        xploss.CTCLoss()(**dict(zip(names, FORMS["padded"], strict=True)) | change)


@pytest.mark.parametrize("place", [contextlib.nullcontext, posing])
def test_trains_in_half_precision_on_either_device(place):
    """There the backward pass runs a kernel of its own."""
    log_probs = torch.tensor(LOGITS).bfloat16().requires_grad_()
    others = [torch.tensor(x) for x in FORMS["padded"][1:]]
    want = xploss.CTCLoss().grad(log_probs.detach().float(), *others)
    with place():
        assert "fused" in xploss.CTCLoss().explain(log_probs, *others)
        (3 * xploss.torch.CTCLoss()(log_probs, *others)).backward()
    torch.testing.assert_close(log_probs.grad, (3 * want).bfloat16())


def joined_inputs():
    rng = np.random.default_rng(0)
    return rng.normal(size=(60, 16, 6)).astype("float32"), rng.integers(1, 6, 320), np.full(16, 60)


@pytest.mark.parametrize("narrow", ["int8", "uint8"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray])
def test_joined_targets_may_have_narrow_lengths(convert, narrow):
    got = xploss.CTCLoss()(*map(convert, (*joined_inputs(), np.full(16, 20, narrow))))
    assert float(got) == pytest.approx(xploss.CTCLoss()(*joined_inputs(), [20] * 16), rel=1e-5)


@pytest.mark.parametrize("length", [19, 21])
def test_traced_lengths_that_do_not_add_up_give_nan(length):
    assert np.isnan(jax.jit(xploss.CTCLoss().__call__)(*joined_inputs(), np.full(16, length)))
