"""Negative log-likelihoods and divergences."""

__all__: list[str] = []
