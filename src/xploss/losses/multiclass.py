"""Further losses of the probabilities of classes."""

__all__: list[str] = []
