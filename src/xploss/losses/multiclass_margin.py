"""Margin losses for one class out of several."""

__all__: list[str] = []
