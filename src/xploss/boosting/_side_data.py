"""Carries several columns through a booster, which has one float32 label for each row."""

import numpy as np

from xploss.typing import Array

_FIRST = int(np.float32(2.0**-120).view(np.int32))
"""Rows are numbered by the floats from here on: more than 2²⁴ of them, and like no real label."""


class KeptRows:
    """Rows of side data under their numbers, which follow them through subsets and folds."""

    def __init__(self) -> None:
        self.rows: Array = ()

    def add(self, rows: Array) -> Array:
        """Keeps these, and returns their numbers."""
        first = _FIRST + len(self.rows)
        self.rows = np.concatenate([self.rows, rows]) if len(self.rows) else rows
        return np.arange(first, first + len(rows), dtype=np.int32).view(np.float32)

    def look_up(self, y: Array) -> Array:
        """The rows that `y` numbers, or `y` itself if it is not such numbers."""
        if y.ndim != 1 or not len(self.rows):
            return y
        index = y.astype(np.float32).view(np.int32).astype(np.int64) - _FIRST
        return self.rows[index] if ((index >= 0) & (index < len(self.rows))).all() else y
