from tests.porting.table import Peer, Row


def namespace():
    from sklearn import metrics
    from sklearn._loss import loss

    return {**vars(loss), **vars(metrics)}


def estimator_row(name, arguments, *ours, **details):
    return Row(f"{name}({arguments})", *ours, gradient=f"{name}.gradient({arguments})", **details)


def deviance_less_constant(name, loss):
    return Row(
        f"(loss := {name})(k, x) + loss.constant_to_optimal_zero(k).mean()",
        loss,
        "x, k",
        note="We keep the constant that makes a perfect fit 0.",
        same_function=False,
        gradient=f"{name}.gradient(k, x)",
    )


ROWS = [
    Row("mean_squared_error(y, x)", "MSELoss()", "x, y"),
    Row("mean_squared_error(y, x, sample_weight=k)", "MSELoss()", "x, y, sample_weight=k"),
    Row("root_mean_squared_error(y, x)", "RMSELoss()", "x, y", same_function=False),
    Row("mean_absolute_error(y, x)", "L1Loss()", "x, y"),
    Row(
        "mean_absolute_percentage_error(y, x)",
        "MAPELoss()",
        "x, y",
        note="A target of 0 is divided by eps there, and gives ∞ here.",
    ),
    Row("mean_squared_log_error(k, mu)", "MSLELoss()", "mu, k"),
    Row("root_mean_squared_log_error(k, mu)", "RMSELoss()", "np.log1p(mu), np.log1p(k)"),
    Row("mean_pinball_loss(y, x, alpha=quantile)", "QuantileLoss(quantile)", "x, y"),
    Row("mean_poisson_deviance(k, mu)", "TweedieLoss(power=1)", "np.log(mu), k", factor=2),
    Row("mean_gamma_deviance(k, mu)", "GammaLoss()", "np.log(mu), k", factor=2),
    Row(
        "mean_tweedie_deviance(k, mu, power=power)", "TweedieLoss(power)", "np.log(mu), k", factor=2
    ),
    Row("log_loss(bits, p)", "BCELoss()", "p, bits", same_function=False),
    Row(
        "log_loss(labels, probs)",
        "CategoricalCrossEntropyLoss()",
        "probs, labels",
        same_function=False,
    ),
    Row("brier_score_loss(bits, p)", "MSELoss()", "p, bits", same_function=False),
    Row(
        "brier_score_loss(labels, probs)",
        "SumSquaredErrorLoss()",
        "probs, onehot",
        same_function=False,
    ),
    Row("hinge_loss(signs, x)", "HingeLoss()", "x, signs", same_function=False),
    Row(
        "hinge_loss(labels, logits)", "MulticlassHingeLoss()", "logits, labels", same_function=False
    ),
    estimator_row("HalfSquaredError()", "y, x", "MSELoss()", "x, y", factor=0.5),
    estimator_row("AbsoluteError()", "y, x", "L1Loss()", "x, y"),
    estimator_row("PinballLoss(quantile=quantile)", "y, x", "QuantileLoss(quantile)", "x, y"),
    estimator_row("HuberLoss(delta=delta)", "y, x", "HuberLoss(delta)", "x, y"),
    estimator_row("HalfPoissonLoss()", "k, x", "PoissonNLLLoss()", "x, k"),
    deviance_less_constant("HalfGammaLoss()", "GammaLoss()"),
    deviance_less_constant("HalfTweedieLoss(power=power)", "TweedieLoss(power)"),
    estimator_row(
        "HalfTweedieLossIdentity(power=power)", "k, mu", "TweedieLoss(power)", "np.log(mu), k"
    ),
    estimator_row("HalfBinomialLoss()", "t, x", "BCEWithLogitsLoss()", "x, t"),
    estimator_row(
        "HalfMultinomialLoss(n_classes=logits.shape[1])",
        "labels.astype(logits.dtype), logits",
        "CrossEntropyLoss()",
        "logits, labels",
    ),
    estimator_row(
        "ExponentialLoss()",
        "bits, x",
        "ExponentialLoss()",
        "x, bits",
        note="We take no soft labels.",
    ),
]

PEER = Peer(
    "scikit-learn",
    "The functions of `sklearn.metrics`, and the classes of `sklearn._loss.loss` that its "
    "estimators minimise. Both take the target first. Here the elementwise arrays are vectors.",
    ROWS,
    (
        "coverage_error",
        "hamming_loss",
        "label_ranking_loss",
        "max_error",
        "median_absolute_error",
        "zero_one_loss",
    ),
    namespace=namespace,
    flat=True,
)
