"""The losses of distillation, policies and detection, against their peers.

timm, torchvision and TRL are not installed for the tests. The numbers below were computed by the
functions of timm 1.0.32, torchvision 0.29.1 and TRL 1.21.0.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional

import xploss
from tests.support.compare import assert_close

BOXES = np.array([[[1, 1, 4, 3], [0, 0, 1, 2]], [[2, 0.5, 5, 4], [3, 1, 6, 3]]])
LOGITS, TEACHER = np.array([[[2, -1, 0.5], [-4, 3, 1]], [[0.5, 1.5, -2], [0, 1, 2]]])
TAGS = np.array([[1, 0, 0], [0, 0, 1]])

RECORDED = {
    "generalized_box_iou_loss": (
        xploss.BoxIoULoss("giou"),
        BOXES,
        1.171349,
        [[-0.0657786, 0.102914, -0.08, -0.102914], [0.0185185, -0.0462963, -0.0555556, -0.0277778]],
    ),
    "distance_box_iou_loss": (
        xploss.BoxIoULoss("diou"),
        BOXES,
        1.047694,
        [
            [-0.0379737, 0.0627752, -0.0976991, -0.0716248],
            [0.00592593, 0.0140741, -0.0444444, -0.0111111],
        ],
    ),
    "complete_box_iou_loss": (xploss.BoxIoULoss("ciou"), BOXES, 1.053725, None),
    "AsymmetricLossMultiLabel": (
        xploss.AsymmetricLoss(),
        (LOGITS, TAGS),
        0.8682953,
        [[-0.013768, 0.00130898, 0.104437], [0.0, 0.308569, -0.0669602]],
    ),
    "generalized_jsd_loss-0": (
        xploss.DistillationLoss(2.0) / 4,
        (LOGITS, TEACHER),
        0.4996548,
        [[0.0622771, -0.107525, 0.0452479], [-0.0411811, 0.102018, -0.060837]],
    ),
    "generalized_jsd_loss-1": (
        xploss.DistillationLoss(2.0, reverse=True) / 4,
        (LOGITS, TEACHER),
        0.4052907,
        [[0.0182694, -0.0617244, 0.043455], [-0.0137182, 0.0821658, -0.0684476]],
    ),
    "generalized_jsd_loss-0.3": (
        xploss.JensenShannonLoss(0.3, 2.0),
        (LOGITS, TEACHER),
        0.09228025,
        [[0.00878445, -0.0168975, 0.00811301], [-0.00466582, 0.0179734, -0.0133076]],
    ),
}


@pytest.fixture(autouse=True)
def _without_compiling():
    with xploss.use_kernels(False):
        yield


def by_torch(function, pred, *others):
    return torch.func.grad_and_value(function)(*map(torch.tensor, (pred, *others)))[::-1]


@pytest.mark.parametrize("name", RECORDED)
def test_a_peers_recorded_result(name):
    loss, inputs, value, grad = RECORDED[name]
    np.testing.assert_allclose(loss(*inputs), value, rtol=1e-6)
    if grad is not None:
        np.testing.assert_allclose(loss.grad(*inputs), grad, rtol=1e-5)


def test_giou_is_monais():
    from monai.losses import BoxGIoULoss

    boxes = np.sort(np.random.default_rng(0).uniform(0, 9, (2, 50, 2, 2)), 2).reshape(2, 50, 4)
    for got, want in zip(
        xploss.BoxIoULoss().value_and_grad(*boxes), by_torch(BoxGIoULoss(), *boxes), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-7)  # it works in float32


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
def test_boxes_that_are_equal_disjoint_empty_or_reversed(kind):
    box, point, line, far = [0, 0, 2, 1], [1, 1, 1, 1], [0, 0, 0, 3], [5, 5, 6, 7]
    pairs = [(box, box), (box, far), (point, box), (point, point), (line, line), (line, point)]
    pred, target = np.float32(pairs).swapaxes(0, 1)
    loss = xploss.BoxIoULoss(kind, reduction="none")
    value, grads = loss.value_and_grad(pred, target, wrt=("pred", "target"))
    assert np.isfinite(grads).all()
    assert abs(value[0]) < 1e-6
    assert ((value[1:] >= 1) & (value[1:] < 3)).all()
    assert grads[0][1].any() == (kind != "iou")
    assert_close(loss(pred[:, [2, 1, 0, 3]], target), value)


def test_distillation_is_torchs_kl_divergence():
    def plain(student, teacher):
        logs = ((x / 3).log_softmax(-1) for x in (student, teacher))
        return 9 * functional.kl_div(*logs, reduction="batchmean", log_target=True)

    got = xploss.DistillationLoss(3.0).value_and_grad(LOGITS, TEACHER)
    assert_close(got, by_torch(plain, LOGITS, TEACHER))


@pytest.mark.parametrize(
    "loss",
    [
        xploss.DistillationLoss(2.0),
        xploss.DistillationLoss(reverse=True),
        xploss.JensenShannonLoss(),
    ],
)
def test_a_vocabulary_may_be_padded_with_minus_infinity(loss):
    padded = [np.pad(x, [(0, 0), (0, 2)], constant_values=-np.inf) for x in (LOGITS, TEACHER)]
    value, grad = loss.value_and_grad(*padded)
    assert_close((value, grad[:, :3]), loss.value_and_grad(LOGITS, TEACHER))
    assert not grad[:, 3:].any()


def test_an_advantage_may_be_one_number_for_each_sequence():
    def plain(new, old, advantage):
        ratio = (new - old).exp()
        return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage).mean()

    inputs = LOGITS / 9, TEACHER / 9, np.array([[2.0], [-0.5]])
    loss, want = xploss.ClippedPolicyLoss(epsilon_high=0.28), by_torch(plain, *inputs)
    assert_close(loss.value_and_grad(*inputs), want)
    assert_close(loss.value_and_grad(*inputs[:2], [2.0, -0.5]), want)


def test_the_cross_entropy_with_a_cap_and_a_z_loss():
    def plain(logits, labels):
        capped = 3 * (logits / 3).tanh()
        return functional.cross_entropy(capped, labels) + 0.1 * (capped.logsumexp(-1) ** 2).mean()

    loss = xploss.CrossEntropyLoss(z_loss=0.1, softcap=3.0)
    assert_close(loss.value_and_grad(LOGITS, [2, 0]), by_torch(plain, LOGITS, [2, 0]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: xploss.DPOLoss(label_smoothing=0.1, loss_type="ipo"), "the ipo form has none"),
        (lambda: xploss.DPOLoss()(LOGITS, LOGITS), "chosen, rejected, reference_chosen"),
        (lambda: xploss.JensenShannonLoss(beta=0), r"beta is 0, but must be in \(0, 1\)"),
        (lambda: xploss.DistillationLoss()(LOGITS, TEACHER[:, :2]), "must match"),
        (lambda: xploss.DistillationLoss()(LOGITS[:, :1], TEACHER[:, :1]), "one class"),
        (lambda: xploss.BoxIoULoss()(LOGITS, LOGITS), "4 numbers: x1, y1, x2, y2"),
        (lambda: xploss.AsymmetricLoss()(LOGITS, 2 * TAGS), "target holds 2"),
        (lambda: xploss.CrossEntropyLoss(softcap=0), "softcap is 0"),
    ],
)
def test_an_error_names_its_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
