"""What each loss is timed beside: torch.nn, optax and scikit-learn, or else its plain formula."""

import functools

import jax
import numpy as np
import torch
from optax import losses as optax
from sklearn._loss import loss as sklearn

from benchmarks.formulas import FORMULAS, JAX, TORCH


def _ctc(log_probs, targets, durations, lengths):
    frames, places = np.arange(len(log_probs)), np.arange(targets.shape[1])
    late, spare = frames >= durations[:, None], places >= lengths[:, None]
    return optax.ctc_loss(log_probs.swapaxes(0, 1), 1.0 * late, targets, 1.0 * spare) / lengths


def _cross_entropy(logits, target):
    if target.shape == logits.shape:
        return optax.softmax_cross_entropy(logits, target)
    return optax.softmax_cross_entropy_with_integer_labels(logits, target)


OPTAX = {
    "BCEWithLogitsLoss": optax.sigmoid_binary_cross_entropy,
    "BinaryFocalLoss": optax.sigmoid_focal_loss,
    "CTCLoss": _ctc,
    "CosineLoss": optax.cosine_distance,
    "CrossEntropyLoss": _cross_entropy,
    "GeneralizedKLLoss": optax.generalized_kl_divergence,
    "HingeLoss": optax.hinge_loss,
    "HuberLoss": optax.huber_loss,
    "KLDivLoss": lambda p, t: optax.kl_divergence(p, t, axis=()),
    "ListwiseSoftmaxLoss": functools.partial(optax.ranking_softmax_loss, reduce_fn=None),
    "LogCoshLoss": optax.log_cosh,
    "MSELoss": optax.squared_error,
    "ModifiedHuberLoss": lambda p, t: 4 * optax.sparsemax_loss(p, t > 0),
    "MulticlassHingeLoss": optax.multiclass_hinge_loss,
    "MulticlassPerceptronLoss": optax.multiclass_perceptron_loss,
    "PerceptronLoss": optax.perceptron_loss,
    "PolyLoss": lambda p, y: optax.poly_loss_cross_entropy(p, jax.nn.one_hot(y, p.shape[-1])),
    "SmoothL1Loss": optax.huber_loss,
    "SparsemaxLoss": optax.multiclass_sparsemax_loss,
    "TripletMarginLoss": optax.triplet_margin_loss,
}

SCIKIT_LEARN = {
    "BCEWithLogitsLoss": sklearn.HalfBinomialLoss,
    "CrossEntropyLoss": sklearn.HalfMultinomialLoss,
    "ExponentialLoss": sklearn.ExponentialLoss,
    "GammaLoss": sklearn.HalfGammaLoss,
    "HuberLoss": functools.partial(sklearn.HuberLoss, delta=1.0),
    "L1Loss": sklearn.AbsoluteError,
    "MSELoss": sklearn.HalfSquaredError,
    "PoissonNLLLoss": sklearn.HalfPoissonLoss,
    "QuantileLoss": sklearn.PinballLoss,
    "TweedieLoss": sklearn.HalfTweedieLoss,
}

_TAKE_AXIS_1 = ("CrossEntropyLoss", "NLLLoss")
"""Of torch.nn's losses."""


def in_torch(job):
    """The peer's name, and its mean loss as a function of the job's arrays."""
    name, masked = job.name, job.where is not None
    lacks_derivative = job.vector is not None and name == "MultiMarginLoss"
    lacks_dtype = job.inputs[0].itemsize == 2 and name in ("CTCLoss", "MultiMarginLoss")
    lacks_axis = job.on_axis_1 and name not in _TAKE_AXIS_1
    if not hasattr(torch.nn, name) or lacks_derivative or lacks_dtype or lacks_axis:
        return "formula", _mean(TORCH, _rows_last(TORCH, _formula(TORCH, name), job), job)
    criterion = getattr(torch.nn, name)(reduction="none" if masked else "mean")
    return "torch.nn", _mean(TORCH, criterion, job) if masked else criterion


def in_jax(job):
    """As `in_torch`."""
    lacks_rank = job.on_axis_1 and job.name.startswith(("Multiclass", "Sparsemax"))
    lacks_dtype = job.inputs[0].itemsize == 2 and job.name == "SparsemaxLoss"
    has_it = job.name in OPTAX and not (lacks_rank or lacks_dtype)
    function = OPTAX[job.name] if has_it else _formula(JAX, job.name)
    return "optax" if has_it else "formula", _mean(JAX, _rows_last(JAX, function, job), job)


def _formula(xp, name):
    return lambda *inputs: FORMULAS[name](xp, *inputs)


def _rows_last(xp, function, job):
    def moved(*inputs):
        return function(*(xp.moveaxis(x, 1, -1) if x.ndim == 3 else x for x in inputs))

    return moved if job.on_axis_1 else function


def _mean(xp, function, job):
    def masked(*arrays):
        *inputs, where = arrays
        return xp.where(where, function(*inputs), 0).sum() / where.sum()

    return masked if job.where is not None else lambda *inputs: function(*inputs).mean()
