from tests.porting.table import Peer, Row


def namespace():
    import numpy as np
    import scoringrules
    import torch
    from coral_pytorch.losses import corn_loss
    from kornia.losses import cauchy_loss
    from scipy import stats

    return {
        "np": np,
        "stats": stats,
        "crps_normal": scoringrules.crps_normal,
        "cauchy_loss": cauchy_loss,
        "corn_loss": corn_loss,
        "tensor": torch.tensor,
    }


PAIRS = "np.stack([x, np.log(mu)], -1), y"

ROWS = [
    Row("-stats.norm.logpdf(y, x, mu).mean()", "NormalNLLLoss()", PAIRS, note="As in NGBoost."),
    Row("-stats.laplace.logpdf(y, x, mu).mean()", "LaplaceNLLLoss()", PAIRS),
    Row(
        "-stats.t.logpdf(y, k, x, mu).mean()",
        "StudentTNLLLoss()",
        "np.stack([x, np.log(mu), np.log(k)], -1), y",
    ),
    Row(
        "-stats.nbinom.logpmf(k // 1, np.exp(u), np.exp(u) / (np.exp(u) + mu)).mean()",
        "NegativeBinomialNLLLoss()",
        "np.stack([np.log(mu), u], -1), k // 1",
        note="glum's `theta` is 1 / r.",
    ),
    Row("crps_normal(y, x, mu).mean()", "NormalCRPSLoss()", PAIRS),
    Row('cauchy_loss(tensor(x), tensor(y), "mean")', "CauchyLoss()", "x, y"),
    Row(
        "corn_loss(tensor(logits[:, 1:]), tensor(labels), 4)",
        "OrdinalLoss()",
        "logits[:, 1:], labels",
    ),
]

PEER = Peer(
    "SciPy, scoringrules, kornia and coral-pytorch",
    "A distribution's parameters lie along the last axis, with the positive ones as logarithms.",
    ROWS,
    lacking=("welsch_loss", "geman_mcclure_loss", "coral_loss"),
    namespace=namespace,
)

XGBOOST = Peer(
    "XGBoost",
    "`tests/losses/test_statistics.py` compares the first with XGBoost's metric, and the second "
    "with a result recorded from XGBoost 3.4.",
    [
        Row(
            'objective="survival:aft", aft_loss_distribution="logistic"',
            'AFTLoss("logistic")',
            "x, k, k + mu",
            note="XGBoost floors a probability at 1e-12, and clips the gradient.",
        ),
        Row(
            'objective="reg:expectileerror", expectile_alpha=alpha', "ExpectileLoss(alpha)", "x, y"
        ),
    ],
    lacking=("rank:ndcg", "rank:map"),
)
