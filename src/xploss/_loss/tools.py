"""What the tools that are built on losses ask of them."""

from typing import Any

from xploss._loss.fields import not_a_loss
from xploss._loss.loss import Loss
from xploss.typing import Array


def require_loss(tool: str, loss: Any) -> None:
    if not isinstance(loss, Loss):
        raise TypeError(f"{tool} needs {not_a_loss(loss)}")


def require_plain_inputs(tool: str, loss: Any) -> None:
    """Raises unless `loss` is a loss whose inputs' shapes all follow from the first's.

    A tool that makes up its own inputs needs that.
    """
    require_loss(tool, loss)
    if any(item.axes for item in loss.inputs):
        name = loss._summed_losses[0]._spec.name
        raise TypeError(
            f"{tool} does not take {name}, whose inputs may differ in shape. For a LinearHead or a "
            "loss over pairs, give it the loss of one row of scores."
        )


def columns_for(loss: Loss, y: Array) -> tuple[Array, ...]:
    """The inputs after the first, from the columns of `y`, for a tool that passes only one target.

    The columns are matched by name if `y` has the inputs' names, and otherwise by position.
    """
    names = [item.name for item in loss.inputs[1:]]
    fields = getattr(getattr(y, "dtype", None), "names", None)
    if set(names) <= set(fields or getattr(y, "columns", ())):
        return tuple(y[name] for name in names)
    if fields or len(y.shape) < 2 or y.shape[-1] != len(names):
        raise ValueError(
            f"{type(loss).__name__}: y needs the columns {', '.join(names)}, but has "
            f"{f'the fields {fields}' if fields else f'shape {tuple(y.shape)}'}. For a booster's "
            f"own interface, pass the objective's label({', '.join(names)})."
        )
    table = y.to_numpy() if hasattr(y, "columns") else y
    return tuple(table[..., index] for index in range(len(names)))
