"""Formulas as graphs of operations."""
