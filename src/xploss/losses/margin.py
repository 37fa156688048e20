"""Losses of the agreement between a score and a binary label."""

__all__: list[str] = []
