"""Any other library of the array API standard, such as array-api-strict: plain code."""

from typing import Any

import numpy as np

from xploss._backends.formulas import Library, plan_for, run_formulas
from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec
from xploss.typing import Array

to_numpy = as_numpy

_DLPACK_CPU = 1


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    with np.errstate(all="ignore"):  # for the libraries that compute with NumPy
        return run_formulas(loss._spec, request, *_prepare(loss._spec, operands))


def explain(loss: Any, request: Request, operands: Operands) -> str:
    operands, library = _prepare(loss._spec, operands)
    plan_for(loss._spec, request, operands, library)
    return f"plain {library.xp.__name__} code, because that library has no kernels"


def _prepare(spec: Spec, operands: Operands) -> tuple[Operands, Library]:
    pred: Any = operands[0]
    xp, device = pred.__array_namespace__(), pred.device
    info = xp.__array_namespace_info__()
    dtypes = info.dtypes(device=device)
    names = {dtype: name for name, dtype in dtypes.items()}
    default_float = names[info.default_dtypes(device=device)["real floating"]]

    def convert(name: str, x: Any) -> Any:
        if x is None or type(x) is float or isinstance(x, type(pred)):
            return x
        array = as_numpy(x, f"{spec.name}: {name}")
        known = array.dtype.name in dtypes
        return xp.asarray(array if known else array.astype(default_float), device=device)

    library = Library(
        xp,
        dtypes.__getitem__,
        names.__getitem__,
        default_float,
        device,
        concrete=pred.__dlpack_device__()[0] == _DLPACK_CPU,
        sums_in_memory_order=True,
    )
    return tuple(map(convert, spec.operand_names, paired(spec, operands))), library
