import torch

from tests.porting.table import Peer, Row


def namespace():
    from monai import losses

    return vars(losses)


def row(name, theirs, ours, **details):
    arguments = ", ".join(filter(None, ["softmax=True, to_onehot_y=True", theirs]))
    return Row(f"{name}({arguments})(images, masks[:, None])", ours, "images, masks", **details)


ROWS = [
    row(
        "DiceLoss",
        "include_background=False",
        "Segmentation(xploss.DiceLoss(5e-6), include_background=False, class_axis=1)",
        note="Our `smooth` is half of its `smooth_nr` and `smooth_dr`, which must be equal.",
    ),
    row(
        "TverskyLoss",
        "alpha=alpha, beta=beta, batch=True",
        "Segmentation(xploss.TverskyLoss(alpha, beta, 1e-5), batch=True, class_axis=1)",
    ),
    row(
        "GeneralizedDiceLoss",
        "smooth_nr=0, smooth_dr=0",
        "Segmentation(xploss.GeneralizedDiceLoss(0), class_axis=1)",
    ),
    row(
        "DiceCELoss",
        "",
        "DiceCELoss(class_axis=1)",
        note="For its `weight`, see [Segmentation](segmentation.md#coming-from-monai).",
    ),
    row("DiceFocalLoss", "gamma=gamma", "DiceFocalLoss(gamma=gamma, class_axis=1)"),
]

PEER = Peer(
    "MONAI",
    "The modules of `xploss.torch` have `class_axis=1` by default. `BoxGIoULoss` is `BoxIoULoss` "
    "or `BoxIoU3DLoss`, and `SSIMLoss` is `SSIMLoss(channel_axis=1)`.",
    ROWS,
    lacking=("HausdorffDTLoss", "SoftclDiceLoss", "GeneralizedWassersteinDiceLoss"),
    namespace=namespace,
    asarray=torch.as_tensor,
    dtypes=("float32",),
)
