"""An input whose row holds a few named numbers, as its loss's hooks see it."""

from collections.abc import Iterator, Sequence

from xploss.special import row_sum
from xploss.typing import Array, Namespace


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
