"""The target of a multiclass loss, as its formulas see it."""

from xploss._graph.composites import at_label
from xploss.special import row_sum, times
from xploss.typing import Array, Namespace


class ClassTarget:
    """Integer labels or a dense target, behind one interface.

    Attributes:
        is_label: For integer labels, true at each row's class. None for a dense target.
        dense: The target with one value per class. A kernel never stores it for labels.
    """

    def __init__(self, xp: Namespace, dense: Array) -> None:
        self._xp = xp
        self.dense = dense
        self.is_label: Array | None = None

    def expect(self, values: Array) -> Array:
        """Σ target · values for each row, where 0 · ∞ is 0."""
        return row_sum(self._xp, times(self._xp, self.dense, values))

    def total(self) -> Array:
        """Σ target for each row."""
        return row_sum(self._xp, self.dense)


class Labels(ClassTarget):
    """Labels that are known to be in range, for which a sum over the classes is one look-up."""

    def __init__(self, xp: Namespace, labels: Array, is_label: Array, dtype: object) -> None:
        self._xp = xp
        self._dtype = dtype
        self.labels = labels
        self.is_label = is_label

    @property
    def dense(self) -> Array:
        return self._xp.astype(self.is_label, self._dtype)

    def expect(self, values: Array) -> Array:
        return at_label(self._xp, values, self.labels, self.is_label)

    def total(self) -> Array:
        return self._xp.ones_like(self.labels, dtype=self._dtype)
