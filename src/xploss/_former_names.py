"""Lets a pickle find a function that an earlier release stored under another name."""

from typing import Any

_FUNCTIONS = {
    "box_io_u_loss": "box_iou_loss",
    "sig_lip_loss": "siglip_loss",
    "student_tnll_loss": "student_t_nll_loss",
}


def resolve_former_names(namespace: dict[str, Any]) -> None:
    """Gives a module of functions its `__getattr__`, which editors and type checkers do not see."""

    def former(name: str) -> Any:
        if name not in _FUNCTIONS:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace[_FUNCTIONS[name]]

    namespace["__getattr__"] = former
