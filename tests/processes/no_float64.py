"""Runs every loss on a stand-in for Apple's MPS: a torch device on which float64 raises.

Its tensors lie in the host's memory, and each operation runs on the CPU's view of that memory.
torch allows one such device in a process, and never forgets it.
"""

import ctypes

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import xploss.torch
from tests.cases import FIRST_CASES
from xploss._backends.torch import namespace

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
namespace.WITHOUT_FLOAT64.add(DEVICE.type)

_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _seen_from(device_type, x):
    """The same memory, as a tensor of another device."""
    capsule = torch.utils.dlpack.to_dlpack(x)
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + 8).value = device_type
    return torch.utils.dlpack.from_dlpack(capsule)


def _to_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return _seen_from(_DLPACK_CPU, x) if torch.is_tensor(x) and not x.is_cpu else x


def _to_device(x):
    if x.dtype == torch.float64:
        raise TypeError("This device has no float64.")
    return _seen_from(_DLPACK_OTHER, x)


def _run(operator, *arguments, **options):
    given, named = pytree.tree_map(_to_host, (arguments, options))
    empty = [x.name for x in operator._schema.arguments if x.is_out and not named[x.name].numel()]
    named |= {name: named[name].clone() for name in empty}  # which can be resized
    results = operator(*given, **named)
    for name in empty:
        options[name].data = _to_device(named[name])
    first = operator._schema.arguments[0].alias_info
    if first and first.is_write:
        return arguments[0]
    return pytree.tree_map_only(torch.Tensor, _to_device, results)


def _copy(source, target, non_blocking=False):
    _to_host(target).copy_(_to_host(source))
    return target


_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_libraries[0].fallback(_run, "PrivateUse1")
_libraries[1].impl("_copy_from", _copy, "PrivateUse1")


def check(criterion, inputs, **keywords):
    """The other inputs stay NumPy arrays, whose floats are float64."""
    results = []
    others = [x.astype(float) if x.dtype.kind == "f" else x for x in inputs[1:]]
    for device in ("cpu", DEVICE):
        pred = torch.tensor(inputs[0]).to(device).requires_grad_()
        getattr(criterion, "to", id)(device)
        (value := criterion(pred, *others, **keywords)).sum().backward()
        assert value.device == pred.device
        results.append([value.detach().cpu().float(), pred.grad.cpu()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    np.testing.assert_raises(TypeError, torch.ones(1).to(DEVICE).double)
    for case in FIRST_CASES:
        print(case, flush=True)
        check(xploss.torch.module(case.loss), case.sample())

    logits, labels, weight = np.eye(3, dtype="float32"), np.arange(3), [0.1, 0.2, 0.7]
    check(xploss.torch.CrossEntropyLoss(weight), [logits, labels], sample_weight=weight)
    summed = xploss.CrossEntropyLoss(label_smoothing=0.1) + 0.5 * xploss.FocalLoss()
    check(summed, [logits, labels], where=[True, False, True])
    check(xploss.CoxLoss(), [logits[0], 1.7e9 + np.arange(3), np.ones(3)])
    huber = xploss.HuberLoss(0.3)
    check(torch.compile(huber.__call__, backend="aot_eager", fullgraph=True), [logits, -logits])
    ours, theirs = (
        library.CrossEntropyLoss(torch.tensor(weight).to(DEVICE))(
            *(torch.tensor(x).to(DEVICE) for x in (logits, labels))
        )
        for library in (xploss.torch, torch.nn)
    )
    torch.testing.assert_close(ours.cpu(), theirs.cpu())
