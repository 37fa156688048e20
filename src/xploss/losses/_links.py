"""From a score to the probability of the labels at which that score is the best one.

There the expected gradient is 0, which is a linear equation in that probability.
"""

import math

from xploss.special import Softmax, relu, row_sum
from xploss.typing import Array, Namespace


def event_probability(xp: Namespace, if_no: Array, if_yes: Array) -> Array:
    """From the derivative of a binary loss for each label. It is 1/2 if they do not differ."""
    same = if_no == if_yes
    return xp.where(same, 0.5, xp.clip(if_no / xp.where(same, 1.0, if_no - if_yes), 0.0, 1.0))


def class_probabilities(
    xp: Namespace, logits: Array, class_weight: Array | None, smoothing: Array | None
) -> Array:
    """The target that class weights and smoothing turn into a multiple of softmax(logits)."""
    if class_weight is not None:
        counts = class_weight > 0  # nothing was learnt of a class without weight
        logits = xp.where(counts, logits - xp.log(xp.where(counts, class_weight, 1.0)), -math.inf)
    smoothed = Softmax(xp, logits).probability
    if smoothing is None:
        return smoothed
    excess = relu(xp, smoothed - smoothing / logits.shape[-1])
    total = row_sum(xp, excess)
    return xp.where(total == 0, smoothed, excess / xp.where(total == 0, 1.0, total))
