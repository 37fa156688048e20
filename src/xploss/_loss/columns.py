"""For tools that carry one `y`: the table whose columns are a loss's inputs after the first."""

from xploss._loss.loss import Loss
from xploss.typing import Array


def columns_for(loss: Loss, y: Array) -> tuple[Array, ...]:
    """The columns of `y`: by name if it has those of the inputs, and otherwise by position."""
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
