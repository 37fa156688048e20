"""Whole programs, each in a fresh process with the default threads."""
