"""The objects that hooks get in place of some arrays: a class target, and named components."""

from collections.abc import Callable, Iterator, Sequence

from xploss._graph.primitives import at_label
from xploss._locking import cached_property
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

    def __init__(
        self, xp: Namespace, labels: Array, mark: Callable[[], Array], dtype: object
    ) -> None:
        self._xp, self.labels, self._mark, self._dtype = xp, labels, mark, dtype

    @cached_property
    def is_label(self) -> Array:
        """True at each row's class. It is as large as the prediction, so it is made on demand."""
        return self._mark()

    @property
    def dense(self) -> Array:
        return self._xp.astype(self.is_label, self._dtype)

    def expect(self, values: Array) -> Array:
        return at_label(self._xp, values, self.labels, self.is_label)

    def total(self) -> Array:
        return self._xp.ones_like(self.labels, dtype=self._dtype)


class Components:
    """The parts of a row, as attributes or by unpacking. Each is a value for the whole row.

    Attributes:
        dense: The row itself.
    """

    def __init__(self, xp: Namespace, names: Sequence[str], dense: Array, places: Array) -> None:
        self._xp = xp
        self._names = names
        self._places = places
        self.dense = dense

    def __getattr__(self, name: str) -> Array:
        if name not in self._names:
            raise AttributeError(f"{name!r} is not among the components {self._names}.")
        xp, here = self._xp, self._places == self._names.index(name)
        vars(self)[name] = part = row_sum(xp, xp.where(here, self.dense, 0.0))
        return part

    def __iter__(self) -> Iterator[Array]:
        return (getattr(self, name) for name in self._names)

    def _like(self, dense: Array) -> "Components":
        return Components(self._xp, self._names, dense, self._places)

    def _join(self, parts: Sequence[Array]) -> Array:
        """The row that has these parts."""
        row = self._xp.zeros_like(self.dense)
        for place, (_, part) in enumerate(zip(self._names, parts, strict=True)):
            row = self._xp.where(self._places == place, part, row)
        return row
