import os

import jax.numpy as jnp

from tests.porting.table import Peer, Row


def namespace():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return vars(keras.losses)


RENORMALISES = "Keras first divides each row by its sum."

ROWS = [
    Row("MeanSquaredError()(y, x)", "MSELoss()", "x, y"),
    Row("MeanAbsoluteError()(y, x)", "L1Loss()", "x, y"),
    Row("Huber(delta)(y, x)", "HuberLoss(delta)", "x, y"),
    Row("LogCosh()(y, x)", "LogCoshLoss()", "x, y"),
    Row("MeanAbsolutePercentageError()(y, x)", "MAPELoss()", "x, y", factor=100),
    Row(
        "MeanSquaredLogarithmicError()(k, mu)",
        "MSLELoss()",
        "mu, k",
        note="Keras clips negative inputs.",
        same_function=False,
    ),
    Row(
        "CTC()(text * (text_padding == 0), frames.swapaxes(0, 1))",
        'CTCLoss(reduction="none")',
        "frames, text, np.full(len(text), len(frames)), text_lengths",
        then=".mean()",
        note="We take log-probabilities, not logits.",
        same_function=False,
    ),
    Row("Poisson()(k, mu)", "PoissonNLLLoss(log_input=False, eps=1e-7)", "mu, k"),
    Row("KLDivergence()(dist, probs)", "KLDivLoss()", "np.log(probs), dist"),
    Row("BinaryCrossentropy()(t, p)", "BCELoss()", "p, t"),
    Row(
        "BinaryCrossentropy(from_logits=True, label_smoothing=label_smoothing)(t, x)",
        "BCEWithLogitsLoss(label_smoothing=label_smoothing)",
        "x, t",
    ),
    Row(
        "BinaryFocalCrossentropy(gamma=gamma, from_logits=True)(t, x)",
        "BinaryFocalLoss(gamma)",
        "x, t",
    ),
    Row(
        "BinaryFocalCrossentropy(apply_class_balancing=True, alpha=alpha, gamma=gamma)(t, p)",
        "BinaryFocalLoss(gamma, alpha)",
        "scipy.special.logit(p), t",
    ),
    Row("Hinge()(signs, x)", "HingeLoss()", "x, signs", note="Both take labels of 0 and 1 too."),
    Row("SquaredHinge()(signs, x)", "SquaredHingeLoss()", "x, signs"),
    Row(
        "CategoricalCrossentropy(from_logits=True, label_smoothing=label_smoothing)(dist, logits)",
        "CrossEntropyLoss(label_smoothing=label_smoothing)",
        "logits, dist",
    ),
    Row(
        "CategoricalCrossentropy(label_smoothing=label_smoothing)(dist, probs)",
        "CategoricalCrossEntropyLoss(label_smoothing)",
        "probs, dist",
        note=RENORMALISES,
        same_function=False,
    ),
    Row(
        "SparseCategoricalCrossentropy(from_logits=True)(labels, logits)",
        "CrossEntropyLoss()",
        "logits, labels",
    ),
    Row(
        "SparseCategoricalCrossentropy(from_logits=True, ignore_class=2)(labels, logits)",
        "CrossEntropyLoss(ignore_index=2)",
        "logits, labels",
        same_function=False,
    ),
    Row(
        "SparseCategoricalCrossentropy()(labels, probs)",
        "CategoricalCrossEntropyLoss()",
        "probs, labels",
        note=RENORMALISES,
        same_function=False,
    ),
    Row(
        "CategoricalFocalCrossentropy(alpha, gamma, from_logits=True)(dist, logits)",
        "FocalLoss(alpha, gamma)",
        "logits, dist",
    ),
    Row(
        "CategoricalFocalCrossentropy(class_weight, gamma, from_logits=True)(dist, logits)",
        'FocalLoss(1, gamma, class_weight=class_weight, reduction="none")',
        "logits, dist",
        then=".mean()",
        note="An `alpha` for each class.",
    ),
    Row(
        "SparseCategoricalFocalCrossentropy(alpha, gamma, from_logits=True)(labels, logits)",
        "FocalLoss(alpha, gamma)",
        "logits, labels",
    ),
    Row(
        "CategoricalGeneralizedCrossEntropy(q)(labels, probs)",
        "GeneralizedCrossEntropyLoss(q)",
        "np.log(probs), labels",
    ),
    Row(
        "CategoricalHinge()(onehot, logits)",
        "MulticlassHingeLoss()",
        "np.pad(logits, [(0, 0), (0, 1)]), labels",
        note="Keras counts a rival of score 0. Scores of at least 0 need no padding.",
    ),
    Row("CosineSimilarity()(y, x)", "CosineLoss()", "x, y", then=" - 1", same_function=False),
    Row(
        "Dice()(t, p)",
        "DiceLoss(smooth=0, axis=(0, 1))",
        "p, t",
        note="Keras pools the batch too. Two empty regions give 1 there and 0 here.",
        same_function=False,
    ),
    Row(
        "Tversky(alpha, beta)(t, p)",
        "TverskyLoss(alpha, beta, smooth=0, axis=(0, 1))",
        "p, t",
        note="As for `Dice`.",
        same_function=False,
    ),
    Row(
        "MeanSquaredError()(y, x, sample_weight=k[:, 0])",
        'MSELoss(reduction="none")',
        "x, y, sample_weight=k[:, 0]",
        then=".mean()",
        note="Likewise for any loss: our own mean divides by the total weight.",
    ),
    Row(
        'MeanSquaredError(reduction="mean_with_sample_weight")(y, x, sample_weight=k[:, 0])',
        "MSELoss()",
        "x, y, sample_weight=k[:, 0]",
    ),
]

PEER = Peer(
    "Keras",
    "The classes of `keras.losses`, which take the target first. Keras keeps probabilities and "
    "denominators 1e-7 away from 0, so the numbers differ beyond that.",
    ROWS,
    ("Circle",),
    namespace=namespace,
    asarray=jnp.asarray,
    dtypes=("float32",),
    autodiff="jax",
)
