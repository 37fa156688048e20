"""Losses of the overlap between two regions, as in segmentation."""

__all__: list[str] = []
