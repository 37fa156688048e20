"""Imports the libraries that only some features need."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """The module, or an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.partition('.')[0]}, from xploss's extra {extra!r}. "
            f'In a clone of xploss, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
