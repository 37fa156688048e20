"""Draws a loss and its derivative along one path through its inputs."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xploss import losses as builtin
from xploss._backends import backend_of
from xploss._extras import require
from xploss._loss import Agreement, Domain, Loss, Multiclass, Pooled, Residual, Sum
from xploss._loss.tools import require_plain_inputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot"]

_POINTS = 601
_SPAN = 3.0
_OFF_THE_BOUND = 0.02
"""How far a curve stays from an end of the domain, where many losses are infinite."""
_JUST_ABOVE_0 = 1e-3
"""Where a length starts. At 0 it has no direction, so its gradient is 0."""


class _Path(NamedTuple):
    """A prediction that moves with x, and the inputs that stay fixed for each curve."""

    label: str
    limits: tuple[float, float]
    pred: Callable[[np.ndarray], Sequence[Any]]
    """The elements of one unit's prediction."""
    curves: Mapping[str, Sequence[Any]]
    """For each curve's note in the legend, one unit of each of the other inputs."""


def plot(*losses: Loss, limits: tuple[float, float] | None = None) -> "Figure":
    """Draws the value and the derivative of each loss, side by side.

    The x axis is the residual, the agreement or the prediction. A loss of a whole row is drawn
    along a path through one small row, which the axis's label gives. Losses that share an x axis
    share a pair of panels.

    Args:
        losses: The losses. One with a vector for a parameter gets a curve for each element.
        limits: The lowest and the highest x.

    Returns:
        A matplotlib figure. It needs no display, and pyplot does not hold on to it.

    Examples:
        >>> figure = xploss.plot(xploss.L1Loss(), xploss.HuberLoss(delta=0.5))
        >>> [axes.get_ylabel() for axes in figure.axes]
        ['loss', 'derivative']
    """
    for loss in losses or [None]:
        require_plain_inputs("plot", loss)
    groups: dict[str, list[tuple[Loss, _Path, str]]] = {}
    for index, loss in enumerate(single for each in losses for single in _with_scalars(each)):
        path = _path(loss._summed_losses[0])
        groups.setdefault(path.label, []).append((loss, path, f"C{index}"))

    figure: Figure = require("matplotlib.figure", extra="plot").Figure(
        figsize=(9, 3.4 * len(groups)), layout="constrained"
    )
    panels = figure.subplots(len(groups), 2, squeeze=False)
    for (label, members), (left, right) in zip(groups.items(), panels, strict=True):
        ends = [end for _, path, _ in members for end in path.limits]
        x = np.linspace(*(limits or (min(ends), max(ends))), _POINTS)
        for loss, path, color in members:
            for (note, others), style in zip(path.curves.items(), ("-", "--"), strict=False):
                value, slope = _trace(loss, path, others, x)
                left.plot(x, value, style, color=color, label=_title(loss) + note)
                right.plot(x, slope, style, color=color)
        for axes, quantity in ((left, "loss"), (right, "derivative")):
            axes.set(xlabel=label, ylabel=quantity)
            axes.grid(alpha=0.3)
            axes.update_datalim([(x[0], 0)])  # or a constant's rounding noise would fill the panel
        left.legend(fontsize="small")
    return figure


def _with_scalars(loss: Loss) -> Iterator[Loss]:
    """The loss once for each element of its array parameters. Class weights stay whole."""
    scalars, sweeps = [], []
    for (name, declared), x in zip(loss._spec.parameters.items(), loss._parameters, strict=True):
        numbers = backend_of(x).to_numpy(x, name) if hasattr(x, "shape") else None
        scalars.append(x if numbers is None else numbers.astype(float))
        sweeps += [len(scalars) - 1] if numbers is not None and not declared.per_class else []
    for _, *values in np.broadcast(0, 0, *(scalars[index] for index in sweeps)):
        changed = dict(zip(sweeps, map(float, values[1:]), strict=True))
        yield loss._spec.bind(changed.get(index, x) for index, x in enumerate(scalars))


def _title(loss: Loss) -> str:
    """The class, with the settings that shape the curve and differ from their defaults."""
    if isinstance(loss, Sum):
        pairs = zip(loss.coefficients, loss.terms, strict=True)
        return " + ".join(f"{_number(x)} × " * (x != 1) + _title(term) for x, term in pairs)
    state, unseen = loss.__getstate__(), ("reduction", "axis", "class_axis", "ignore_index")
    settings = ", ".join(
        f"{field.name}={_number(state[field.name])}"
        for field in dataclasses.fields(loss)
        if field.name not in unseen and state[field.name] != field.default
    )
    return f"{type(loss).__name__}({settings})" if settings else type(loss).__name__


def _number(x: Any) -> str:
    if isinstance(x, list | tuple):
        return f"({', '.join(map(_number, x))})"
    return f"{x:.4g}" if isinstance(x, float) else str(x)


def _trace(loss: Loss, path: _Path, others: Sequence[Any], x: np.ndarray) -> tuple[Any, Any]:
    """The value and the derivative with respect to x, each point being one sample."""

    def pred_at(x: np.ndarray) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*path.pred(x)), axis=-1)

    inputs = [pred_at(x), *(np.broadcast_to(unit, (len(x), *np.shape(unit))) for unit in others)]
    terms = loss._summed_losses
    options: dict[str, Any] = {"axis": -1} if terms[0]._has_rows else {}
    if isinstance(terms[0], Multiclass):
        options["ignore_index"] = None
    if "class_axis" in terms[0].named_axes:
        inputs, options = [array[:, None] for array in inputs], {"axis": 1, "class_axis": 2}
    loss = loss.replace(reduction="none", **options)

    value = loss(*inputs).reshape(len(x), -1)[:, 0]
    if any(loss.inputs[0].name not in term._spec.closed_forms for term in terms):
        return value, np.full_like(x, math.nan)
    step = 1e-6 * np.ptp(x)
    velocity = (pred_at(x + step) - pred_at(x - step)) / (2 * step)
    grad = loss.grad(*inputs).reshape(velocity.shape)
    return value, (np.where(velocity == 0, 0, grad) * velocity).sum(axis=-1)


def _path(loss: Loss) -> _Path:
    pairs = zip(loss._spec.parameters.values(), loss._parameters, strict=True)
    lengths = [len(x) for declared, x in pairs if declared.per_class and x is not None]
    if path := _path_by_meaning(loss, max(lengths, default=2)):
        return path
    if loss._has_rows:
        return _through_row(loss, max(lengths, default=len(loss.inputs[0].components) or 2))
    return _through_element(loss, max(lengths, default=1))


def _path_by_meaning(loss: Loss, width: int) -> _Path | None:
    """A path for the built-in losses whose input is a length, a direction or a log-probability."""
    if isinstance(loss, builtin.MarginLoss | builtin.CapsuleMarginLoss):
        target = np.ones(() if loss._has_rows else 1)
        curves: dict[str, list[Any]] = {", present": [target], ", absent": [0 * target]}
        return _Path("capsule length", (_JUST_ABOVE_0, 1.2), lambda x: [x], curves)
    if isinstance(loss, builtin.CosineLoss | builtin.CosineEmbeddingLoss):
        along = [1.0, 0.0]
        pairs = _pairs(along) if len(loss.inputs) > 2 else {"": [along]}
        return _Path("angle between the vectors", (0, math.pi), _unit_vector, pairs)
    if isinstance(loss, builtin.ContrastiveLoss):
        return _Path("distance", (_JUST_ABOVE_0, _span(loss)), lambda x: [x], _pairs([0.0]))
    if isinstance(loss, builtin.HingeEmbeddingLoss):
        curves = {", similar": [[1.0]], ", dissimilar": [[-1.0]]}
        return _Path("distance", (_JUST_ABOVE_0, _span(loss)), lambda x: [x], curves)
    if isinstance(loss, builtin.TripletMarginLoss):
        label = "anchor, with the positive at 0 and the negative at 2"
        return _Path(label, (-1, 3), lambda x: [x], {"": [[0.0], [2.0]]})
    if isinstance(loss, builtin.BoxIoULoss):
        more = len(loss.inputs[0].components) // 2 - 1
        label, box = (
            "shift of a unit box, beside one twice as high",
            [0.0] * (more + 1) + [1.0] * more,
        )

        def shifted(x: np.ndarray) -> list[Any]:
            return [x, *[0] * more, x + 1, *[1] * more]

        return _Path(label, (_OFF_THE_BOUND, _SPAN), shifted, {"": [[*box, 2.0]]})
    if isinstance(loss, builtin.PairwiseLogisticLoss):
        label = "score of the more relevant item, with the other at 0"
        return _Path(label, (-_SPAN, _SPAN), lambda x: [x, 0], {"": [[1.0, 0.0]]})
    if isinstance(loss, builtin.NLLLoss):
        label, rest = "log-probability of the true class", [-1.0] * (width - 1)
        return _Path(label, (-_SPAN, 0), lambda x: [x, *rest], {"": [0]})
    if isinstance(loss, builtin.KLDivLoss):
        half = math.log(0.5) if loss.log_target else 0.5
        label = "predicted log-probability, for a true probability of 0.5"
        return _Path(label, (-_SPAN, 0), lambda x: [x], {"": [[half]]})
    return None


def _unit_vector(angle: np.ndarray) -> list[np.ndarray]:
    return [np.cos(angle), np.sin(angle)]


def _pairs(other: list[float]) -> dict[str, Sequence[Any]]:
    return {", similar": [other, 1.0], ", dissimilar": [other, -1.0]}


def _through_element(loss: Loss, width: int) -> _Path:
    first, *others = loss.inputs
    limits, rest = _limits(first.domain, _SPAN), [first.domain.example] * (width - 1)

    def fixed(values: Sequence[float]) -> list[list[float]]:
        return [[value] * width for value in values]

    def pred(x: np.ndarray) -> list[Any]:
        return [x, *rest]

    unbounded = limits == (-_SPAN, _SPAN)
    if isinstance(loss, Agreement) and unbounded:
        return _Path("pred × label", limits, pred, {"": fixed([1.0])})
    if isinstance(loss, Residual) and unbounded and not others[0].domain.outside(0.0):
        return _Path("pred − target", (-_span(loss), _span(loss)), pred, {"": fixed([0.0])})

    values = {
        item.name: _rest(item.domain) if item.predicted else _one(item.domain) for item in others
    }
    binary = next((item for item in others if _is_binary(item.domain)), None)
    settings = [values]
    if binary is not None:
        settings = [values | {binary.name: end} for end in reversed(binary.domain.bounds)]
    curves = {
        "".join(f", {name} {value:g}" for name, value in each.items()): fixed([*each.values()])
        for each in settings
    }
    return _Path(
        first.name if unbounded else f"{first.name} in {first.domain}", limits, pred, curves
    )


def _through_row(loss: Loss, width: int) -> _Path:
    first, *others = (item for item in loss.inputs if not item.optional)
    shares = first.domain.bounds == (0, 1) and not isinstance(loss, Pooled)

    def pred(x: np.ndarray) -> list[Any]:
        return [x, *[(1 - x) / max(width - 1, 1) if shares else _rest(first.domain)] * (width - 1)]

    limits = _limits(first.domain, _SPAN)
    if isinstance(loss, Multiclass) and len(others) == 1:
        score = f"score of the true class, with the others at {_rest(first.domain):g}"
        return _Path("probability of the true class" if shares else score, limits, pred, {"": [0]})

    fixed: dict[str, Any] = {}
    for item in others:
        # An unbounded target leaves an error in the rest of the row, to show how errors combine.
        rest = _rest(item.domain) if item.domain.bounds[0] > -math.inf else _one(item.domain)
        row = [_one(item.domain), *[rest] * (width - 1)]
        fixed[item.name] = row[0] if item.per_row else row
    share = "1 − x" if width == 2 else f"(1 − x) / {width - 1}"
    moving = ["x", *[share if shares else _rest(first.domain)] * (width - 1)]
    label = ", ".join(f"{k} = {_number(v)}" for k, v in {first.name: moving, **fixed}.items())
    return _Path(f"x in {label}", limits, pred, {"": list(fixed.values())})


def _is_binary(domain: Domain) -> bool:
    return bool(domain.among) or (domain.ge, domain.le) == (0, 1)


def _one(domain: Domain) -> float:
    return domain.example if domain.outside(1.0) else 1.0


def _rest(domain: Domain) -> float:
    """The value of an element that plays no part."""
    return domain.example if domain.outside(0.0) else 0.0


def _span(loss: Loss) -> float:
    """Far enough to show a bend that lies at a parameter, such as a threshold."""
    sizes = [abs(x) for x in loss._parameters if type(x) is float and math.isfinite(x)]
    return max(_SPAN, 1.5 * max(sizes, default=0))


def _limits(domain: Domain, span: float) -> tuple[float, float]:
    low, high = domain.bounds
    start = low if low > -math.inf else min(-span, high - span)
    stop = high if high < math.inf else max(span, low + span)
    margin = _OFF_THE_BOUND * (stop - start)
    return start + margin * (start == low), stop - margin * (stop == high)
