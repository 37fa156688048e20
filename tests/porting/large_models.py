from tests.porting.table import Peer, Row

ROWS = [
    Row(
        "trl: generalized_jsd_loss(x, y, beta=beta, temperature=period)",
        "JensenShannonLoss(beta, period)",
        "x, y",
    ),
    Row(
        "trl: generalized_jsd_loss(x, y, beta=0)",
        "DistillationLoss()",
        "x, y",
        note="For `beta=1`, set `reverse=True`. At a temperature T, ours is T² times TRL's.",
    ),
    Row(
        'trl: DPOConfig(beta=beta, loss_type="hinge")',
        'DPOLoss(beta, loss_type="hinge")',
        "x, y, u, v",
        note='For `"ipo"`, first divide each log-probability by its length, as TRL does. TRL 1.21 '
        'leaves `label_smoothing` out of its `"sigmoid"` form.',
    ),
    Row(
        'trl: GRPOConfig(epsilon=alpha, epsilon_high=epsilon, loss_type="bnpo")',
        "ClippedPolicyLoss(alpha, epsilon)",
        "x, y, pair_signs",
        note="Give the completion mask as `where`. There is no KL term.",
    ),
    Row(
        "liger: LigerCrossEntropyLoss(lse_square_scale=eps, softcap=period)(logits, labels)",
        "CrossEntropyLoss(z_loss=eps, softcap=period)",
        "logits, labels",
        note="Class weights also weigh our z-loss, but not Liger's.",
    ),
    Row(
        "timm: AsymmetricLossMultiLabel(gamma, beta, eps)(x, bits)",
        "AsymmetricLoss(gamma, beta, eps)",
        "x, bits",
        note="For a target between 0 and 1, ours mixes the two labels' losses, as the paper does.",
    ),
    *(
        Row(
            f'torchvision: {name}_box_iou_loss(x, y, "mean")',
            f'BoxIoULoss("{kind}")',
            "x, y",
            note=note,
        )
        for name, kind, note in [
            ("generalized", "giou", "Ours puts each box's corners in order first."),
            ("distance", "diou", ""),
            ("complete", "ciou", "Our gradient does not hold the weight α fixed."),
        ]
    ),
]

PEER = Peer(
    "TRL, Liger, timm and torchvision",
    "These rows come from the source of TRL 1.21, Liger-Kernel 0.8, timm 1.0 and torchvision 0.29. "
    "`tests/losses/test_large_models.py` holds recorded results of the functions among them.",
    ROWS,
    lacking=("AsymmetricLossSingleLabel", "LigerTVDLoss"),
)
