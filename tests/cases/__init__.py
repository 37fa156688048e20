"""Every case of the suite. A loss joins by one `Case` in the module of its family."""

import importlib
import pkgutil

import pytest

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in importlib.import_module(f"{__name__}.{module.name}").CASES
]

FIRST_CASES = list({type(case.loss): case for case in reversed(CASES)}.values())[::-1]
"""One case of each loss, which stands for it where the default run cannot afford them all."""


def over(cases, *, by_default=lambda case: True):
    """Parametrizes a test. A case stays with one worker, which has compiled its kernels."""

    def marks(case):
        return [pytest.mark.xdist_group(str(case))] + [pytest.mark.matrix] * (not by_default(case))

    params = [pytest.param(case, id=str(case), marks=marks(case)) for case in cases]
    return pytest.mark.parametrize("case", params)


def needs(*abilities):
    """Skips the cases that lack one of `Case`'s abilities, with the reason that they give."""
    return pytest.mark.needs(*abilities)


every_case = over(CASES)
typical_cases = over(case for case in CASES if case.typical)
# These two are `every_case` under `pytest --matrix`.
every_loss = over(CASES, by_default=lambda case: case.typical or case in FIRST_CASES)
every_shape = over(CASES, by_default=lambda case: case.typical)
