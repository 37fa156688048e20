"""The frameworks' private names, which any release may remove. Each framework has a module.

Each name is looked up once, with `find`. If it is missing, the code that needs it takes a slower
route through the public API.
"""

import pkgutil
from typing import Any

wanted: list[str] = []
"""Every name that has been looked up, so that the tests can simulate the removal of each."""


def find(name: str, substitute: Any = None) -> Any:
    """The object with a name such as `"torch:_C._has_storage"`, or else the substitute."""
    wanted.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return substitute
