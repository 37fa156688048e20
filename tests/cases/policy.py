import numpy as np

import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log


def dpo(s, chosen, rejected, reference_chosen, reference_rejected):
    z = (chosen - reference_chosen) - (rejected - reference_rejected)
    if s.loss_type == "hinge":
        return max(0, 1 - s.beta * z)
    if s.loss_type == "ipo":
        return (z - 1 / (2 * s.beta)) ** 2
    right, wrong = log(1 + exp(-s.beta * z)), log(1 + exp(s.beta * z))
    return (1 - s.label_smoothing) * right + s.label_smoothing * wrong


def clipped_policy(s, new, old, advantage):
    ratio = exp(new - old)
    clipped = min(max(ratio, 1 - s.epsilon_low), 1 + s.epsilon_high)
    return -min(ratio * advantage, clipped * advantage)


def lead_of(z):
    return (lambda s, c, r, ref_c, ref_r: r + ref_c - ref_r + z,)


CASES = [
    Case(xploss.DPOLoss(0.5), dpo, landmarks=lead_of(0)),
    Case(xploss.DPOLoss(0.5, 0.125), dpo, "smoothed", landmarks=lead_of(0)),
    Case(xploss.DPOLoss(0.5, loss_type="hinge"), dpo, "hinge", landmarks=lead_of(2)),
    Case(xploss.DPOLoss(0.25, loss_type="ipo"), dpo, "ipo", landmarks=lead_of(2)),
    Case(
        xploss.ClippedPolicyLoss(0.25, 0.375),
        clipped_policy,
        landmarks=(lambda s, new, old, a: old + np.log(np.where(a > 0, 1.375, 0.75)),),
    ),
]
