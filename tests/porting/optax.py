import jax.numpy as jnp

from tests.porting.table import Peer, Row


def namespace():
    import optax

    return vars(optax.losses)


def row(theirs, name, inputs, settings="", **details):
    """A row for a function that does not reduce."""
    arguments = ", ".join(filter(None, [settings, 'reduction="none"']))
    return Row(theirs, f"{name}({arguments})", inputs, **details)


ROWS = [
    row("squared_error(x, y)", "MSELoss", "x, y"),
    row("l2_loss(x, y)", "MSELoss", "x, y", factor=0.5),
    row("huber_loss(x, y, delta=delta)", "HuberLoss", "x, y", "delta"),
    row(
        "ctc_loss(frames.swapaxes(0, 1), frame_padding, text, text_padding)",
        "CTCLoss",
        "frames, text, frame_counts, text_lengths",
        note="We take log-probabilities, not logits. `batch_first=True` takes optax's layout.",
        same_function=False,
    ),
    row("log_cosh(x, y)", "LogCoshLoss", "x, y"),
    row("kl_divergence(x, t)", "KLDivLoss", "x, t", then=".sum(axis=-1)"),
    row(
        "kl_divergence_with_log_targets(x, y)",
        "KLDivLoss",
        "x, y",
        "log_target=True",
        then=".sum(axis=-1)",
    ),
    row(
        "generalized_kl_divergence(x, k)",
        "GeneralizedKLLoss",
        "x, k",
        note="`convex_kl_divergence` is its old name.",
    ),
    row("sigmoid_binary_cross_entropy(x, t)", "BCEWithLogitsLoss", "x, t"),
    row(
        "sigmoid_focal_loss(x, t, alpha=alpha, gamma=gamma)",
        "BinaryFocalLoss",
        "x, t",
        "gamma, alpha",
    ),
    row("hinge_loss(x, signs)", "HingeLoss", "x, signs"),
    row("perceptron_loss(x, signs)", "PerceptronLoss", "x, signs"),
    row("sparsemax_loss(x, bits)", "ModifiedHuberLoss", "x, bits", factor=0.25),
    row("softmax_cross_entropy(logits, dist)", "CrossEntropyLoss", "logits, dist"),
    row("safe_softmax_cross_entropy(logits, dist)", "CrossEntropyLoss", "logits, dist"),
    row(
        "softmax_cross_entropy_with_integer_labels(logits, labels)",
        "CrossEntropyLoss",
        "logits, labels",
    ),
    row(
        "softmax_cross_entropy(logits, smooth_labels(dist, label_smoothing))",
        "CrossEntropyLoss",
        "logits, dist",
        "label_smoothing=label_smoothing",
    ),
    row(
        "poly_loss_cross_entropy(logits, dist, epsilon=epsilon)",
        "PolyLoss",
        "logits, dist",
        "epsilon",
    ),
    row("multiclass_sparsemax_loss(logits, labels)", "SparsemaxLoss", "logits, labels"),
    row("multiclass_hinge_loss(logits, labels)", "MulticlassHingeLoss", "logits, labels"),
    row("multiclass_perceptron_loss(logits, labels)", "MulticlassPerceptronLoss", "logits, labels"),
    Row(
        "ranking_softmax_loss(logits, k)",
        "ListwiseSoftmaxLoss()",
        "logits, k",
        note="For its `where`, give the padding a score of −∞ and a relevance of 0.",
    ),
    row("cosine_distance(x, y)", "CosineLoss", "x, y"),
    row(
        "cosine_similarity(x, y)",
        "CosineLoss",
        "x, y",
        factor=-1,
        then=" + 1",
        same_function=False,
    ),
    row(
        "triplet_margin_loss(x, u, v, margin=margin, eps=0)",
        "TripletMarginLoss",
        "x, u, v",
        "margin, eps=0",
        note="optax adds `eps` under the root, and we add it to each difference.",
    ),
    row(
        "dice_loss(logits[None], dist[None], smooth=smooth, alpha=alpha, beta=beta)",
        "TverskyLoss",
        "scipy.special.softmax(logits, -1)[None], dist[None]",
        "alpha, beta, smooth, axis=1",
        then=".mean(axis=-1)",
        note="`axis` is the spatial axes. With optax's default prices this is `DiceLoss`.",
    ),
    row(
        "binary_dice_loss(x, t, smooth=smooth)",
        "DiceLoss",
        "scipy.special.expit(x), t",
        "smooth",
    ),
    Row("ntxent(x, labels)", "NTXentLoss()", "x, labels", same_function=False),
    Row(
        "multiclass_generalized_dice_loss(logits[None], dist[None], smooth=smooth)",
        "DiceLoss(smooth, axis=1)",
        "scipy.special.softmax(logits, -1)[None], dist[None], "
        "sample_weight=1 / (dist.sum(axis=0)[None] ** 2 + 1e-7)",
        note="A mean of each class's Dice loss, weighted by its volume in the whole batch. "
        "Our `GeneralizedDiceLoss` is Sudre's single ratio, which is another number.",
    ),
]

PEER = Peer(
    "optax",
    "The functions of `optax.losses`. Most do not reduce. Each of our classes is also a function "
    'of `xploss.jax`, such as `huber_loss(x, y, delta=delta, reduction="none")`.',
    ROWS,
    ("ctc_loss_with_forward_probs", "make_fenchel_young_loss"),
    namespace=namespace,
    asarray=jnp.asarray,
    autodiff="jax",
)
