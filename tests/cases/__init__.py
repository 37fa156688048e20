"""Every case of the suite. A loss joins by one `Case` in the module of its family."""

import importlib
import pkgutil

import pytest

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]


def over(cases):
    """Parametrizes a test. A case stays with one worker, which has compiled its kernels."""
    params = [pytest.param(c, id=str(c), marks=pytest.mark.xdist_group(str(c))) for c in cases]
    return pytest.mark.parametrize("case", params)


every_case = over(CASES)
typical_cases = over(case for case in CASES if case.typical)
