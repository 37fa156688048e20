"""torch's private names. Each saves at least 5% of a small call, or has no public equivalent.

The saving of `raw_stream` alone has not been timed, since that needs a GPU. Inductor's own code
uses the same function to launch kernels.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from xploss._internals import find

# These names tell whether a transform, a dispatch mode or forward-mode autodiff is watching torch's
# operations. None of those would see the work that a kernel does.

_transforms_active = find("torch:_C._are_functorch_transforms_active")
_dispatch_modes = find("torch:_C._len_torch_dispatch_stack")
_interpreters = find("torch._functorch.pyfunctorch:retrieve_all_functorch_interpreters")
_forward_level = find("torch.autograd.forward_ad:_current_level")
set_forward_mode = find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
unwrap_if_dead = find("torch:_C._functorch.unwrap_if_dead")

BLIND = None in (
    _transforms_active,
    _dispatch_modes,
    _interpreters,
    _forward_level,
    set_forward_mode,
    unwrap_if_dead,
)
"""Whether any name above is missing. We then cannot tell what is watching, so every call runs as
plain torch code that autograd differentiates, which is right under any transform."""

transforms_active: Callable[[], bool] = (lambda: True) if BLIND else _transforms_active
dispatch_modes: Callable[[], int] = (lambda: 1) if BLIND else _dispatch_modes


def in_forward_mode() -> bool:
    return BLIND or forward_ad._current_level >= 0


def transforms() -> set[str]:
    """The kinds of the active transforms of `torch.func`, such as "Grad" and "Vmap"."""
    return {"Unknown"} if BLIND else {x.key().name for x in _interpreters()}


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


empty_on_cpu = find("torch:_C._dynamo.guards._empty_strided_cpu", _empty)
"""Allocates a strided CPU tensor. Unlike its substitute, it returns a plain tensor even inside a
`torch.func` transform."""

# With these names, a call whose only transform is `torch.func.grad` can skip torch's slow general
# handling of an `autograd.Function`.

_names = ["peek_interpreter_stack", "get_dynamic_layer_stack_depth", "TransformType"]
_names += ["_unwrap_for_grad", "_wrap_for_grad"]
_names += [f"{verb}_single_level_autograd_function_allowed" for verb in ("get", "set")]
functorch = SimpleNamespace(**{x.lstrip("_"): find(f"torch:_C._functorch.{x}") for x in _names})
SingleLevelFunction = find("torch.autograd.function:_SingleLevelFunction", object)
HAS_SINGLE_LEVEL = not (
    BLIND
    or None in vars(functorch).values()
    or SingleLevelFunction is object
    or empty_on_cpu is _empty
)

# Each of the rest has a substitute of its own.

keeps_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph", lambda: True)
"""Whether the backward pass in progress may run again, and so needs what was saved for it."""
may_be_view = find("torch:Tensor._is_view", lambda x: True)
raw_stream = find(
    "torch:_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
EXTENSION_PATH = find("torch:_C.__file__")
"""The path of a shared library in which torch's C interface can be looked up."""
TRACED_TYPES = (
    find("torch._subclasses.functional_tensor:FunctionalTensor"),
    find("torch._subclasses:FakeTensor"),
)
"""What `torch.compile` traces with in place of a plain tensor."""

_unregister = find("torch.library:Library._destroy", lambda library: None)
_libraries: dict[str, torch.library.Library] = {}


def library_of(module: str) -> torch.library.Library:
    """A new `Library` in which a module can register its operators.

    If Ctrl-C interrupted an earlier import of the module, what that import registered is removed.
    """
    if module in _libraries:
        _unregister(_libraries.pop(module))
    return _libraries.setdefault(module, torch.library.Library("xploss", "FRAGMENT"))


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the checks for `torch.func` that it is wrapped in."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def size_hint(size: Any) -> int | None:
    """A size as it is in this trace, or None if it depends on the data."""
    try:
        return size if isinstance(size, int) else size.node.hint
    except AttributeError:
        return int(size)  # this specialises the traced graph on the size


# `fuse_head` needs the first two of these, and without either it makes the logits.

make_wrapper = find("torch:Tensor._make_wrapper_subclass")
"""Makes an instance of a subclass that has a shape and no memory."""
without_subclasses = find("torch:_C.DisableTorchFunctionSubclass")
HAS_WRAPPERS = not BLIND and None not in (make_wrapper, without_subclasses)


refuse_address = find("torch:_C._set_throw_on_mutable_data_ptr", lambda x: None)
"""Has native code raise where it would take the address of a tensor that has no memory."""


def version_of(x: torch.Tensor) -> int | None:
    """How often a tensor has been changed in place, if it counts that."""
    return None if x.is_inference() else getattr(x, "_version", None)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """The hooks that run around a module's forward or backward pass."""
    return [x for name, hooks in vars(module).items() if _is_hooks(name) for x in hooks.values()]


def _is_hooks(name: str) -> bool:
    return name.endswith("hooks") and ("forward" in name or "backward" in name)


def is_under_fsdp(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def allows_graph_breaks() -> bool:
    """Whether the function that Dynamo is tracing may be cut in two, unlike with `fullgraph`."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except (ImportError, AttributeError):
        return False
