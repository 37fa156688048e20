"""The training and validation sets of an estimator's `fit`."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_sample_weight

from xploss.typing import Array

_SHARE_HELD_OUT, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.2, 5000, 10


class Rows(NamedTuple):
    """A training or validation set."""

    x: Array
    y: Array
    weight: Array | None
    offset: Array | None


def weighed(rows: Rows, class_weight: Any) -> Rows:
    """With the classes' weights in those of the rows, so that the start is fitted to them too."""
    if class_weight is None:
        return rows
    weight = compute_sample_weight(class_weight, rows.y)
    return rows._replace(weight=weight if rows.weight is None else weight * np.asarray(rows.weight))


def validation_sets(pairs: Any, weights: Any, offsets: Any, train: Rows) -> list[Rows]:
    """From a `fit`'s lists of pairs, of weights and of offsets."""
    lone = isinstance(pairs, tuple) and not isinstance(pairs[0], tuple)
    pairs = [pairs] if lone else list(pairs or ())
    if pairs and train.offset is not None and offsets is None:
        raise ValueError(
            "The training set has an offset, so each validation set needs eval_offset."
        )
    extras = ([None] * len(pairs) if x is None else x for x in (weights, offsets))
    return [Rows(*pair, *rest) for pair, *rest in zip(pairs, *extras, strict=True)]


def hold_out(rows: Rows, fraction: Any, random_state: Any) -> list[Rows]:
    """A training and a validation set, or for "auto" just the first if there are too few rows."""
    size = fraction
    if fraction == "auto":
        if (size := min(int(_SHARE_HELD_OUT * len(rows.y)), _MOST_HELD_OUT)) < _FEWEST_HELD_OUT:
            return [rows]
    elif not (isinstance(fraction, float) and 0 < fraction < 1):
        raise ValueError(
            f'validation_fraction is {fraction!r}, but must be in (0, 1), "auto" or None.'
        )
    # Like the boosters, it gives the same model each time unless it is given a seed.
    if isinstance(random_state, np.random.Generator):
        random_state = random_state.integers(2**31)
    given = {name: x for name, x in rows._asdict().items() if x is not None}
    parts = train_test_split(*given.values(), test_size=size, random_state=random_state or 0)
    return [rows._replace(**dict(zip(given, parts[side::2], strict=True))) for side in (0, 1)]


def either(ours: Array | None, kwargs: dict[str, Any], theirs: str) -> Array | None:
    """An offset, under our name or the booster's."""
    if (given := kwargs.pop(theirs, None)) is not None and ours is not None:
        raise TypeError(f"{theirs} is another name for the offset. Give only one of them.")
    return ours if given is None else given
