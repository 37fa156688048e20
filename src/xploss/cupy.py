"""The CUDA kernels that CuPy arrays run. This module itself needs neither CuPy nor a GPU."""

from typing import Any

from xploss._backends import backend_of
from xploss._graph.nodes import NotFusableError
from xploss._kernels.cuda import emit
from xploss._kernels.cuda.materialised import check_worthwhile
from xploss._kernels.cuda.signature import CUTTING, Signature
from xploss._kernels.sweeps import plan_sweeps
from xploss._loss import Loss
from xploss._loss.tools import require_loss
from xploss._plan import SCALAR, VALUE, ArrayInfo
from xploss.typing import Array

__all__ = ["kernel_source"]


def kernel_source(
    loss: Loss,
    *inputs: Array,
    sample_weight: Array | None = None,
    where: Array | None = None,
    **named_inputs: Array,
) -> str:
    """The CUDA source that `loss.value_and_grad` runs for CuPy arrays like these.

    It includes no header, and NVRTC compiles it as it stands.

    Args:
        loss: Any loss.
        *inputs: NumPy examples of its inputs. Only their shapes, dtypes and strides matter.
        sample_weight: An example of the weights, if the call has any.
        where: An example of the mask, if the call has one.
        **named_inputs: Further inputs, by name.

    Raises:
        ValueError: If the call would run as plain array code. The message says why.

    Examples:
        >>> import numpy as np, xploss.cupy
        >>> logits, labels = np.zeros((8, 1000), "float32"), np.zeros(8, "int64")
        >>> source = xploss.cupy.kernel_source(xploss.CrossEntropyLoss(), logits, labels)
        >>> "a warp per row" in source
        True
    """
    require_loss("kernel_source", loss)
    spec, operands = loss._spec, loss._operands(inputs, named_inputs, sample_weight, where)
    if spec.calls:
        raise ValueError("Sum combines the results of its terms' kernels. Ask for each term.")
    given = {k: _describe(x, f"{spec.name}: {k}") for k, x in spec.named(operands).items()}
    try:
        plan = spec.plan((VALUE, *spec.first_gradient), given, "float64", flag_faults=False)
        check_worthwhile(sweeps := plan_sweeps(plan, given, CUTTING))
        return emit.source(map(Signature.of, sweeps))
    except NotFusableError as error:
        raise ValueError(f"{spec.name} has no kernel for these inputs, because {error}.") from None


def _describe(x: Any, label: str) -> ArrayInfo:
    if type(x) is float:
        return ArrayInfo((), SCALAR)
    array = backend_of(x).to_numpy(x, label)
    if array is None:
        raise TypeError(f"{label} holds no numbers. Give a NumPy array of its shape and dtype.")
    return ArrayInfo(array.shape, str(array.dtype), array.strides)
