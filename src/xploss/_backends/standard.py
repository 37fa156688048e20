"""Any other library of the array API standard, such as array-api-strict: plain code."""

from typing import Any

import numpy as np

from xploss._backends.host import as_numpy
from xploss._backends.labelled import converted
from xploss._backends.library import Library
from xploss._graph.nodes import FormulaError
from xploss._graph.symbolic import Symbol
from xploss._plan import Definition, Operands, Request, Spec
from xploss.typing import Array

to_numpy = as_numpy

_DLPACK_CPU = 1


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    operands, library = _prepare(loss._spec, operands)
    with np.errstate(all="ignore"):  # for the libraries that compute with NumPy
        return loss._spec.run(library, request, operands)


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    operands, library = _prepare(loss._spec, operands)
    library.plan(loss._spec, request, operands)
    return f"plain {library.xp.__name__} code, because that library has no kernels"


def _prepare(spec: Spec, operands: Operands) -> tuple[Operands, Library]:
    pred: Any = operands[0]
    if isinstance(pred, Symbol) and spec.reduction != "none":
        raise FormulaError(f"calls {spec.name}, which would reduce the batch. Use its elementwise.")
    xp, device = pred.__array_namespace__(), pred.device
    info = xp.__array_namespace_info__()
    dtypes = info.dtypes(device=device)
    names = {dtype: name for name, dtype in dtypes.items()}
    default_float = names[info.default_dtypes(device=device)["real floating"]]

    def convert(x: Any, label: str) -> Any:
        if isinstance(x, type(pred)):
            return x
        array = as_numpy(x, label)
        known = array.dtype.name in dtypes
        return xp.asarray(array if known else array.astype(default_float), device=device)

    concrete = pred.__dlpack_device__()[0] == _DLPACK_CPU
    library = Library(
        xp, default_float, dtypes.__getitem__, names.__getitem__, device, concrete=concrete
    )
    return converted(spec, operands, convert), library
