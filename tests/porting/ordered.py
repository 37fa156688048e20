from tests.porting.table import Peer, Row


def namespace():
    import functools

    import rax
    import torch
    from kornia.losses import lovasz_softmax_loss
    from scoringrules import crps_ensemble
    from torchsurv.loss.cox import neg_partial_log_likelihood

    return {
        "rax": rax,
        "tensor": torch.tensor,
        "crps_ensemble": crps_ensemble,
        "lovasz_softmax_loss": lovasz_softmax_loss,
        "neg_partial_log_likelihood": neg_partial_log_likelihood,
        "ndcg": functools.partial(rax.dcg_lambdaweight, normalize=True, topn=3),
    }


SURVIVAL = "tensor(x[:, 0]), tensor(bits[:, 0] == 1), tensor(grades[:, 0])"

ROWS = [
    Row(
        "lovasz_softmax_loss(tensor(images), tensor(masks), tensor(class_weight))",
        "LovaszSoftmaxLoss(class_weight, class_axis=1)",
        "images, masks",
    ),
    Row("crps_ensemble(y[:, 0], x).mean()", "EnsembleCRPSLoss()", "x, y[:, 0]"),
    Row(
        'crps_ensemble(y[:, 0], x, estimator="fair").mean()',
        "EnsembleCRPSLoss(fair=True)",
        "x, y[:, 0]",
    ),
    Row(
        f'neg_partial_log_likelihood({SURVIVAL}, reduction="sum")',
        'CoxLoss(reduction="sum")',
        "x[:, 0], grades[:, 0], bits[:, 0]",
        note="We take the time before the event. With ties, its mean is over the times of events, "
        "and ours over the events.",
    ),
    Row(
        f'neg_partial_log_likelihood({SURVIVAL}, "breslow", "sum")',
        'CoxLoss("breslow", reduction="sum")',
        "x[:, 0], grades[:, 0], bits[:, 0]",
    ),
    Row(
        "rax.listmle_loss(x, grades, where=bits == 1)",
        "ListMLELoss()",
        "x, grades, where=bits",
        note="To break ties at random, as its `key` does, shuffle each list.",
    ),
    Row(
        "rax.pairwise_logistic_loss(x, grades, where=bits == 1)",
        "PairwiseLogisticLoss()",
        "x, grades, where=bits",
    ),
    Row(
        "rax.pairwise_logistic_loss(x, grades, lambdaweight_fn=ndcg)",
        'PairwiseLogisticLoss("ndcg", topn=3)',
        "x, grades",
        then=" * x.shape[-1]",
        note="`ndcg` is `dcg_lambdaweight` with `normalize=True, topn=3`. rax scales it by the "
        "padded length of the lists.",
    ),
]

PEER = Peer(
    "Losses that sort: kornia, scoringrules, torchsurv and rax",
    "Lists and ensembles lie along the last axis.",
    ROWS,
    lacking=("lovasz_hinge_loss", "twcrps_ensemble", "pairwise_hinge_loss", "poly1_softmax_loss"),
    namespace=namespace,
)
