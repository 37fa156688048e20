import torch

from tests.porting.table import Peer, Row

ROWS = [
    Row(
        "nn.CTCLoss()(frames, text, frame_counts, text_lengths)",
        "CTCLoss()",
        "frames, text, frame_counts, text_lengths",
        note="Our gradient is right without a log-softmax too, and 0 for a target that cannot fit.",
        same_function=False,
    ),
    Row("nn.MSELoss()(x, y)", "MSELoss()", "x, y"),
    Row("nn.L1Loss()(x, y)", "L1Loss()", "x, y"),
    Row("nn.HuberLoss(delta=delta)(x, y)", "HuberLoss(delta)", "x, y"),
    Row("nn.SmoothL1Loss(beta=beta)(x, y)", "SmoothL1Loss(beta)", "x, y"),
    Row("nn.PoissonNLLLoss()(x, k)", "PoissonNLLLoss()", "x, k"),
    Row(
        "nn.PoissonNLLLoss(log_input=False, full=True, eps=eps)(mu, k)",
        "PoissonNLLLoss(log_input=False, full=True, eps=eps)",
        "mu, k",
    ),
    Row("nn.GaussianNLLLoss(eps=eps)(x, y, mu)", "GaussianNLLLoss(eps=eps)", "x, y, mu"),
    Row(
        'nn.KLDivLoss(reduction="batchmean")(x, t)',
        "KLDivLoss()",
        "x, t",
        note='torch\'s default is `reduction="mean"`.',
    ),
    Row(
        'nn.KLDivLoss(reduction="batchmean", log_target=True)(x, y)',
        "KLDivLoss(log_target=True)",
        "x, y",
    ),
    Row("nn.BCELoss()(p, t)", "BCELoss()", "p, t"),
    Row(
        "nn.BCELoss(weight=k)(p, t)",
        'BCELoss(reduction="none")',
        "p, t, sample_weight=k",
        then=".mean()",
        note="Our own mean would divide by the total weight.",
    ),
    Row("nn.BCEWithLogitsLoss()(x, t)", "BCEWithLogitsLoss()", "x, t"),
    Row(
        "nn.BCEWithLogitsLoss(pos_weight=pos_weight)(x, t)",
        "BCEWithLogitsLoss(pos_weight)",
        "x, t",
        same_function=False,
    ),
    Row("nn.SoftMarginLoss()(x, signs)", "SoftMarginLoss()", "x, signs"),
    Row(
        "nn.MultiLabelSoftMarginLoss(class_weight)(x, t)",
        "MultiLabelSoftMarginLoss(class_weight)",
        "x, t",
    ),
    Row(
        "nn.CrossEntropyLoss()(logits, labels)",
        "CrossEntropyLoss(axis=1, ignore_index=-100)",
        "logits, labels",
    ),
    Row(
        "nn.CrossEntropyLoss(class_weight, label_smoothing=label_smoothing)(logits, labels)",
        "CrossEntropyLoss(class_weight, label_smoothing, axis=1, ignore_index=-100)",
        "logits, labels",
        same_function=False,
    ),
    Row(
        "nn.CrossEntropyLoss(class_weight, label_smoothing=label_smoothing)(logits, dist)",
        'CrossEntropyLoss(class_weight, label_smoothing, axis=1, reduction="none")',
        "logits, dist",
        then=".mean()",
        note="With a dense target torch divides by the number of rows.",
    ),
    Row(
        'nn.NLLLoss(class_weight, reduction="sum")(logits, labels)',
        'NLLLoss(class_weight, axis=1, ignore_index=-100, reduction="sum")',
        "logits, labels",
        note="The means agree too.",
    ),
    Row(
        "nn.MultiMarginLoss(margin=margin, weight=class_weight)(logits, labels)",
        'MultiMarginLoss(margin=margin, class_weight=class_weight, reduction="none")',
        "logits, labels",
        then=".mean()",
        note="Without weights the means agree.",
    ),
    Row("nn.MarginRankingLoss(margin)(x, u, signs)", "MarginRankingLoss(margin)", "x, u, signs"),
    Row("nn.HingeEmbeddingLoss(margin)(x, signs)", "HingeEmbeddingLoss(margin)", "x, signs"),
    Row(
        "nn.CosineEmbeddingLoss(margin)(x, u, pair_signs)",
        "CosineEmbeddingLoss(margin)",
        "x, u, pair_signs",
    ),
    Row(
        "nn.TripletMarginLoss(margin, eps=eps)(x, u, v)",
        "TripletMarginLoss(margin, eps=eps)",
        "x, u, v",
    ),
    Row(
        "nn.TripletMarginWithDistanceLoss(margin=margin)(x, u, v)",
        "TripletMarginLoss(margin)",
        "x, u, v",
        note="We take no `distance_function`.",
        same_function=False,
    ),
    Row(
        "nn.CrossEntropyLoss()(x @ y.T, labels)",
        "LinearHead(xploss.CrossEntropyLoss())",
        "x, y, labels",
        note="This is `nn.LinearCrossEntropyLoss`, with `y` for its layer's weight.",
        same_function=False,
    ),
]

PEER = Peer(
    "torch.nn",
    "On torch tensors, use the [drop-ins](torch-drop-ins.md), which need no translation. These "
    "rows are for the loss objects, which take any array.",
    ROWS,
    ("AdaptiveLogSoftmaxWithLoss", "MultiLabelMarginLoss"),
    namespace=lambda: {"nn": torch.nn},
    asarray=torch.tensor,
    autodiff="torch",
)
