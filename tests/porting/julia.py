from tests.porting.table import Peer, Row

ROWS = [
    Row("L2DistLoss()", "MSELoss()", "x, y"),
    Row("L1DistLoss()", "L1Loss()", "x, y"),
    Row("LPDistLoss(power)", "LpLoss(power)", "x, y"),
    Row("HuberLoss(delta)", "HuberLoss(delta)", "x, y"),
    Row("L1EpsilonInsLoss(epsilon)", "EpsilonInsensitiveLoss(epsilon)", "x, y"),
    Row("L2EpsilonInsLoss(epsilon)", "SquaredEpsilonInsensitiveLoss(epsilon)", "x, y"),
    Row("PeriodicLoss(period)", "PeriodicLoss(period)", "x, y"),
    Row("QuantileLoss(quantile)", "QuantileLoss(quantile)", "x, y"),
    Row("LogCoshLoss()", "LogCoshLoss()", "x, y"),
    Row("LogitDistLoss()", "LogCoshLoss()", "x / 2, y / 2", factor=2),
    Row("PoissonLoss()", "PoissonNLLLoss()", "x, k"),
    Row("CrossEntropyLoss()", "BCELoss()", "p, t", note="Our logarithms stop at −100."),
    Row("LogitMarginLoss()", "SoftMarginLoss()", "x, signs"),
    Row("L1HingeLoss()", "HingeLoss()", "x, signs"),
    Row("L2HingeLoss()", "SquaredHingeLoss()", "x, signs"),
    Row("SmoothedL1HingeLoss(gamma)", "SmoothHingeLoss(gamma)", "x, signs"),
    Row("ModifiedHuberLoss()", "ModifiedHuberLoss()", "x, signs"),
    Row(
        "PerceptronLoss()",
        "PerceptronLoss()",
        "x, signs",
        note="At a score of 0 its derivative is 0, and ours is not.",
    ),
    Row("L2MarginLoss()", "MSELoss()", "x, signs"),
    Row("ExpLoss()", "ExponentialLoss()", "x, signs"),
    Row("SigmoidLoss()", "SigmoidMarginLoss()", "x, signs"),
    Row("DWDMarginLoss(q)", "DWDLoss(q)", "x, signs"),
    Row(
        "WeightedMarginLoss(L1HingeLoss(), alpha)",
        'HingeLoss(reduction="none")',
        "x, signs, sample_weight=np.where(signs > 0, alpha, 1 - alpha)",
        then=".mean()",
        note="Likewise for any margin loss.",
    ),
]

PEER = Peer(
    "LossFunctions.jl",
    "Each row gives `mean(loss, outputs, targets)`. The rows follow its source at commit 680c10d.",
    ROWS,
    ("MisclassLoss", "ZeroOneLoss"),
)
