"""Losses for putting items in order."""

__all__: list[str] = []
