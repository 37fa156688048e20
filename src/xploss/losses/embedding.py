"""Losses of the distances and angles between vectors."""

__all__: list[str] = []
