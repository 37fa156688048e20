"""Segmentation and its presets, against MONAI."""

import pickle

import jax
import numpy as np
import pytest
import torch
from monai import losses as monai
from monai.data import MetaTensor

import xploss
import xploss.jax
import xploss.torch
from tests.support.compare import assert_close
from tests.support.cpu import compiled_signatures
from xploss import DiceCELoss, DiceFocalLoss, DiceLoss, Segmentation

RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(2, 3, 4, 5))
LABELS = RNG.integers(3, size=(2, 1, 4, 5))
LABELS[0][LABELS[0] == 2] = 0  # a class that one sample lacks
MASKS = RNG.integers(2, size=LOGITS.shape).astype(float)
IGNORED = np.where(RNG.random(LABELS.shape) < 0.3, 255, LABELS)
WEIGHT = torch.tensor([0.5, 2.0, 1.25], dtype=torch.float64)
SOFTMAX = {"softmax": True, "to_onehot_y": True}
DICE = DiceLoss(smooth=5e-6)

PAIRS = {
    "dice": (Segmentation(DICE), monai.DiceLoss(**SOFTMAX), LABELS),
    "batch": (Segmentation(DICE, batch=True), monai.DiceLoss(**SOFTMAX, batch=True), LABELS),
    "foreground": (
        Segmentation(DICE, include_background=False, class_weight=WEIGHT),
        monai.DiceLoss(False, **SOFTMAX, weight=WEIGHT[1:]),
        LABELS,
    ),
    "ignored": (
        Segmentation(DICE, ignore_index=255),
        monai.DiceLoss(**SOFTMAX, ignore_index=255),
        IGNORED,
    ),
    "masks": (
        Segmentation(DICE, sigmoid=True, include_background=False),
        monai.DiceLoss(False, sigmoid=True),
        MASKS,
    ),
    "jaccard": (
        Segmentation(xploss.JaccardLoss(5e-6)),
        monai.DiceLoss(**SOFTMAX, jaccard=True),
        LABELS,
    ),
    "tversky": (
        Segmentation(xploss.TverskyLoss(0.3, 0.7, 1e-5)),
        monai.TverskyLoss(**SOFTMAX, alpha=0.3, beta=0.7),
        LABELS,
    ),
    "generalized": (
        Segmentation(xploss.GeneralizedDiceLoss(0), include_background=False),
        monai.GeneralizedDiceLoss(False, **SOFTMAX, smooth_nr=0, smooth_dr=0),
        LABELS,
    ),
    "ce": (DiceCELoss(), monai.DiceCELoss(**SOFTMAX), LABELS),
    "ce-masks": (DiceCELoss(), monai.DiceCELoss(softmax=True), MASKS),
    "ce-settings": (
        DiceCELoss(include_background=False, batch=True, class_weight=WEIGHT, lambda_ce=0.3),
        monai.DiceCELoss(False, **SOFTMAX, batch=True, weight=WEIGHT, lambda_ce=0.3),
        LABELS,
    ),
    "focal": (DiceFocalLoss(), monai.DiceFocalLoss(**SOFTMAX), LABELS),
    "focal-settings": (
        DiceFocalLoss(sigmoid=True, include_background=False, gamma=1.5, alpha=0.3, jaccard=True),
        monai.DiceFocalLoss(False, sigmoid=True, gamma=1.5, alpha=0.3, jaccard=True),
        MASKS,
    ),
}


def by_torch(criterion, logits, target):
    logits = torch.tensor(logits, requires_grad=True)
    value = criterion(logits, torch.tensor(target))
    return value.detach(), *torch.autograd.grad(value, logits)


def assert_as_monai(got, want):
    for ours, theirs in zip(got, want, strict=True):  # it computes some parts in float32
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-8)


@pytest.fixture
def _without_compiling():
    with xploss.use_kernels(False):
        yield


plainly = pytest.mark.usefixtures("_without_compiling")


@plainly
@pytest.mark.parametrize("name", PAIRS)
def test_the_value_and_gradient_are_monais(name):
    loss, peer, target = PAIRS[name]
    got = by_torch(loss.replace(class_axis=1), LOGITS, target)
    assert_as_monai(got, by_torch(peer, LOGITS, target))


@plainly
def test_one_class_takes_the_logistic_loss():
    inputs = LOGITS[:, :1], MASKS[:, :1]
    got = by_torch(xploss.torch.DiceCELoss(sigmoid=True), *inputs)
    assert_as_monai(got, by_torch(monai.DiceCELoss(sigmoid=True), *inputs))


@plainly
def test_a_sum_weighs_the_pixels_of_the_whole_batch_as_monai_does():
    weight = WEIGHT.tolist()
    dice = Segmentation(DICE, class_weight=weight, class_axis=1)
    got = (dice + xploss.CrossEntropyLoss(weight, axis=1)).value_and_grad(LOGITS, LABELS[:, 0])
    assert_as_monai(got, by_torch(monai.DiceCELoss(**SOFTMAX, weight=WEIGHT), LOGITS, LABELS))


def plain_dice_ce(logits, labels):
    dice = monai.DiceLoss(False, **SOFTMAX, ignore_index=255, weight=WEIGHT[1:])(logits, labels)
    entropy = torch.nn.CrossEntropyLoss(WEIGHT, ignore_index=255)
    return dice + sum(entropy(x[None], y) for x, y in zip(logits, labels, strict=True)) / 2


EVERYTHING = DiceCELoss(
    include_background=False, class_weight=WEIGHT.tolist(), ignore_index=255, class_axis=1
)


@plainly
def test_labels_with_every_setting():
    got = EVERYTHING.value_and_grad(LOGITS, IGNORED)
    assert_as_monai(got, by_torch(plain_dice_ce, LOGITS, IGNORED))


@plainly
def test_every_form_of_target_and_mask_agrees(
    da,
):
    want, loss = EVERYTHING.value_and_grad(LOGITS, IGNORED), EVERYTHING.replace(ignore_index=None)
    kept, one_hot = IGNORED != 255, np.arange(3)[:, None, None] == LABELS
    for labels in IGNORED[:, 0], IGNORED.astype("uint8"), IGNORED.astype("float32"):
        assert_close(EVERYTHING.value_and_grad(LOGITS, labels), want)
    for target in IGNORED, LABELS[:, 0], one_hot:
        for where in kept, kept[:, 0], np.broadcast_to(kept, LOGITS.shape):
            assert_close(loss.value_and_grad(LOGITS, target, where=where), want)
    value, grad = EVERYTHING.replace(class_axis=-1).value_and_grad(
        *(np.moveaxis(x, 1, -1) for x in (LOGITS, IGNORED))
    )
    assert_close((value, np.moveaxis(grad, -1, 1)), want)
    lazy = EVERYTHING.value_and_grad(da.from_array(LOGITS, 2), IGNORED)
    assert_close(da.compute(*lazy, scheduler="sync"), want)


@plainly
@pytest.mark.parametrize("batch", [False, True])
def test_a_sample_with_no_labelled_pixel_counts_for_nothing(batch):
    loss, labels = EVERYTHING.replace(batch=batch), IGNORED.copy()
    labels[0] = 255
    value, grad = loss.value_and_grad(LOGITS, labels)
    assert_close((value, grad[1:]), loss.value_and_grad(LOGITS[1:], labels[1:]))
    assert not grad[0].any()
    assert_close(loss(LOGITS, IGNORED, where=[False, True]), value)
    assert loss(LOGITS[:1], labels[:1]) == 0


@plainly
def test_the_hessians_diagonal_with_every_setting():
    hessian = torch.autograd.functional.hessian(
        lambda x: plain_dice_ce(x, torch.tensor(IGNORED)), torch.tensor(LOGITS), vectorize=True
    )
    diagonal = hessian.reshape(LOGITS.size, -1).diagonal().reshape(LOGITS.shape)
    assert_as_monai(EVERYTHING.grad_and_hessian(LOGITS, IGNORED)[1:], [diagonal])


def test_monais_own_tensor_runs_a_kernel():
    logits = MetaTensor(torch.tensor(LOGITS, dtype=torch.float32)).requires_grad_()
    labels, criterion = MetaTensor(torch.tensor(LABELS).float()), xploss.torch.DiceCELoss()
    assert "fused CPU kernel" in criterion.loss.explain(logits, labels)
    with compiled_signatures() as signatures:
        value = criterion(logits, labels)
    value.backward()
    assert signatures
    assert_as_monai((value.detach(), logits.grad), by_torch(PAIRS["ce"][1], LOGITS, LABELS))


@plainly
def test_the_overlaps_parameters_are_the_losss_own():
    loss = Segmentation(xploss.TverskyLoss(0.25, 0.75, 2.0), class_axis=1)
    assert pickle.loads(pickle.dumps(loss)) == loss != loss.replace(overlap=xploss.TverskyLoss())
    assert jax.tree.leaves(loss) == [0.25, 0.75, 2.0]
    slopes = jax.jit(jax.grad(lambda loss: loss(jax.numpy.asarray(LOGITS), LABELS)))(loss)

    alpha = torch.nn.Parameter(torch.tensor(0.25))
    criterion = xploss.torch.Segmentation(xploss.TverskyLoss(alpha, 0.75, 2.0))
    criterion(torch.tensor(LOGITS), torch.tensor(LABELS)).backward()
    assert_as_monai([slopes.overlap.alpha], [alpha.grad])


@plainly
def test_it_compiles_whole_and_takes_a_new_overlap():
    criterion = xploss.torch.Segmentation(DiceLoss(smooth=3.0))
    criterion.overlap = DICE

    def functional(*inputs):
        return xploss.torch.functional.segmentation(*inputs, overlap=DiceLoss(5e-6))

    for function in criterion, functional:
        if function is functional and torch.__version__ < "2.12":
            pytest.skip("this Dynamo cannot make a dataclass whose default is another")
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        want = by_torch(PAIRS["dice"][1], LOGITS, LABELS)
        assert_as_monai(by_torch(compiled, LOGITS, LABELS), want)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Segmentation(xploss.MSELoss()), "must be a DiceLoss"),
        (lambda: Segmentation(DiceLoss), "overlap must be a loss"),
        (lambda: Segmentation(DiceLoss(reduction="sum")), "give reduction to Segmentation"),
        (lambda: Segmentation(xploss.GeneralizedDiceLoss(), class_weight=[1, 2]), "its own"),
        (lambda: DiceCELoss()(LOGITS, LABELS), "set class_axis=1"),
        (lambda: DiceCELoss()(LOGITS, LABELS[:, 0]), "set class_axis=1"),
        (lambda: DiceCELoss(class_axis=1)(LOGITS, IGNORED), "the label 255, but 3 classes"),
        (lambda: DiceCELoss(class_axis=1)(LOGITS[:, :1], MASKS[:, :1]), "use sigmoid=True"),
        (lambda: DiceCELoss(class_axis=1)(LOGITS[:, :1], MASKS[:, 0]), "use sigmoid=True"),
        (lambda: DiceCELoss(class_axis=1, sigmoid=True)(LOGITS[:, :1], MASKS[:, 0]), "class axis"),
        (lambda: EVERYTHING.replace(ignore_index=1)(LOGITS, MASKS), "needs integer labels"),
        (lambda: EVERYTHING.replace(class_weight=[1, 2])(LOGITS, LABELS), r"in shape \(3,\)"),
    ],
)
@plainly
def test_an_error_names_its_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.mark.parametrize("kernels", [True, False])
def test_a_sample_without_a_pixel_axis_is_one_pixel(kernels):
    logits, labels = np.random.default_rng(0).normal(size=(5, 3)), np.array([0, 1, 2, 1, 0])
    loss = DiceCELoss(class_axis=1, ignore_index=1)
    with xploss.use_kernels(kernels):
        value, grad = loss.value_and_grad(logits[..., None], labels[:, None])
        assert_close(loss.value_and_grad(logits, labels), (value, grad[..., 0]))


@pytest.mark.every_route
@pytest.mark.parametrize("cls", [Segmentation, DiceCELoss, DiceFocalLoss, xploss.LovaszSoftmaxLoss])
@pytest.mark.parametrize(("kind", "ignored"), [("uint8", 255), ("float32", -1)])
def test_a_mask_for_each_class_may_hold_the_ignored_label(cls, kind, ignored):
    mask = np.where(IGNORED == 255, ignored, MASKS[:, :1]).astype(kind)
    mask[1] = ignored
    loss = cls(sigmoid=True, class_axis=1)
    with xploss.use_kernels(False):
        want = loss.value_and_grad(LOGITS[:, :1], MASKS[:, :1], where=mask != ignored)
    assert_close(loss.replace(ignore_index=ignored).value_and_grad(LOGITS[:, :1], mask), want)
