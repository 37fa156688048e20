"""Regression losses of relative or pooled error."""

__all__: list[str] = []
