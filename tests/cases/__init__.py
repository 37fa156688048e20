"""Every case of the suite. A loss joins by one `Case` in the module of its family."""

import importlib
import pkgutil

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]
TYPICAL = [case for case in CASES if case.typical]
