"""What the tools that are built on losses ask of them."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from xploss._loss.fields import not_a_loss
from xploss._loss.loss import Loss
from xploss.typing import Array

# The names in snake case that do not follow from where the capital letters are.
_SPELLED = {
    "BoxIoU3DLoss": "box_iou_3d_loss",
    "BoxIoULoss": "box_iou_loss",
    "SigLIPLoss": "siglip_loss",
    "StudentTNLLLoss": "student_t_nll_loss",
}


def snake_case(name: str) -> str:
    """A loss class's name as that of a function or a metric."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return _SPELLED.get(name, words.lower())


def require_loss(tool: str, loss: Any) -> None:
    if not isinstance(loss, Loss):
        raise TypeError(f"{tool} needs {not_a_loss(loss)}")


def has_plain_inputs(loss: Loss) -> bool:
    """Whether its inputs' shapes all follow from the first's, so that a tool can make some up."""
    has_plans = all(x._spec.has_plan for x in loss._summed_losses)
    return has_plans and not any(x.axes for x in loss.inputs)


def require_plain_inputs(tool: str, loss: Any) -> None:
    require_loss(tool, loss)
    if not has_plain_inputs(loss):
        name = loss._summed_losses[0]._spec.name
        raise TypeError(
            f"{tool} does not take {name}, whose inputs may differ in shape. For a LinearHead or a "
            "loss over pairs, give it the loss of one row of scores, and for a windowed one "
            "its `local`."
        )


def columns_for(loss: Loss, y: Array) -> tuple[Array, ...]:
    """The inputs after the first, from the columns of `y`, for a tool that passes only one target.

    The columns are matched by name if `y` has the inputs' names, and otherwise by position.
    """
    names = [item.name for item in loss.inputs[1:] if not item.optional]
    fields = getattr(getattr(y, "dtype", None), "names", None)
    labels = [*(fields or getattr(y, "column_names", None) or getattr(y, "columns", ()))]
    known = [item.name for item in loss.inputs[1:]]
    # Only its name can say which of the optional inputs a further column is.
    has_further = any(isinstance(x, str) for x in labels[len(names) :])
    if has_further or not {*known}.isdisjoint(labels):
        if {*names} <= {*labels} <= {*known}:
            return tuple(y[name] if name in labels else None for name in known)
        is_misplaced = any(x in known and x != name for x, name in zip(labels, names, strict=False))
        if is_misplaced or len(labels) != len(names):
            raise ValueError(
                f"{type(loss).__name__}: y has the columns {labels}, but takes only {known}."
            )
    if fields or len(y.shape) < 2 or not len(names) <= y.shape[-1] < len(loss.inputs):
        wanted = ", ".join(names)
        optional = ", ".join(known[len(names) :])
        further = f" (and then optionally {optional})" if optional else ""
        found = f"the fields {fields}" if fields else f"shape {tuple(y.shape)}"
        message = f"{type(loss).__name__}: y needs the columns {wanted}{further}, but has {found}."
        if len(y.shape) < 2:
            message += f" For a booster's own interface, pass the objective's label({wanted})."
        raise ValueError(message)
    table = y.to_numpy() if hasattr(y, "columns") else y
    return tuple(table[..., index] for index in range(y.shape[-1]))


def has_side_data(loss: Loss) -> bool:
    """Whether it needs more than one input after the prediction."""
    return sum(not item.optional for item in loss.inputs) > 2


def raw_scores_for(loss: Any, pred: Array, source: str) -> Array:
    """The raw scores for which a loss's link gives `pred`. `source` says where that is from."""
    if not hasattr(term := loss._summed_losses[0], "inverse_link"):
        return pred
    # Bisects over all floats, whose bits are in their order. A link rises with each score.
    bits = np.zeros(pred.shape, np.int64)
    with np.errstate(all="ignore"):
        sign = np.where(term.inverse_link(np, np.zeros_like(pred)) > pred, -1.0, 1.0)
        for bit in reversed(range(63)):
            trial = bits | (1 << bit)
            short = sign * term.inverse_link(np, sign * trial.view(np.float64)) <= sign * pred
            bits = np.where(short, trial, bits)
        raw = sign * bits.view(np.float64)
        missed = ~np.isclose(term.inverse_link(np, raw), pred, rtol=1e-6, atol=1e-300)
    if missed.any():
        raise ValueError(
            f"{type(loss).__name__}: {source} {pred[missed][0]}, which is outside the range of the "
            "loss's link."
        )
    return raw


def as_json(
    x: Any, name_of: Callable[[type], str], to_numpy: Callable[[Any], Any] = np.asarray
) -> Any:
    """A loss or one of its settings in JSON's types, for another library's model file."""
    if isinstance(x, Loss):
        state = {k: as_json(value, name_of, to_numpy) for k, value in x.__getstate__().items()}
        return {"loss_class": name_of(type(x)), "settings": state}
    if isinstance(x, list | tuple):
        return [as_json(item, name_of, to_numpy) for item in x]
    return np.asarray(to_numpy(x)).tolist() if hasattr(x, "shape") else x


def from_json(x: Any, own_class: Callable[[str], Any], advice: str) -> Any:
    """The inverse of `as_json`. It imports nothing by name, so a file cannot make it run code.

    `own_class` finds a user's class by its name, and `advice` says how a user supplies one.
    """
    if isinstance(x, list | tuple):
        return tuple(from_json(item, own_class, advice) for item in x)
    if not isinstance(x, dict):
        return x
    cls = own_class(name := x["loss_class"]) or vars(sys.modules["xploss"]).get(name)
    if not (isinstance(cls, type) and issubclass(cls, Loss)):
        raise TypeError(f"The loss {name} is not one of xploss's. {advice}.")
    loss = object.__new__(cls)
    loss.__setstate__(
        {k: from_json(value, own_class, advice) for k, value in x["settings"].items()}
    )
    return loss


def require_offset(estimator: Any, offset: Array | None) -> None:
    """Raises if an estimator that was fitted with an offset is about to be scored without."""
    if offset is None and getattr(estimator, "has_offset_", False):
        raise ValueError(
            f"{type(estimator).__name__} was fitted with an offset, and so needs one to be scored. "
            "A search passes it on after sklearn.set_config(enable_metadata_routing=True)."
        )
