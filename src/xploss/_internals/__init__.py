"""Every name of a framework that may vanish in its next release, in one module for each.

Each is looked up once, with `find`. If it is missing, what needs it takes a slower public route.
"""

import pkgutil
from typing import Any

wanted: list[str] = []
"""Every name that has been looked up, so that the tests can take each away."""


def find(name: str, substitute: Any = None) -> Any:
    """The object with a name such as `"torch:_C._has_storage"`, or else the substitute."""
    wanted.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return substitute
