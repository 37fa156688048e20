"""Has a model's own loss run as a `LinearHead`, by changing only its last layer."""

import functools
import logging
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from xploss._internals import torch as internals
from xploss._internals.dynamo import constant
from xploss._locking import load

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("xploss")
_MOST_MADE_WITHOUT_GRAD = 512
"""So many rows are one block, so generation and small evaluations would save no memory."""


def fuse_head(model: Model, *, statistics: bool = False) -> Model:
    """Has a model take its loss without ever holding its logits whole. It changes it in place.

    The last layer then returns logits that are not yet made. If `F.cross_entropy` or one of our
    losses of rows takes them, it runs as a `LinearHead`. Anything else makes them, so the result is
    the model's own either way. The logger "xploss" says at the level INFO which happened, and why.

    Args:
        model: An `nn.Linear`, or a model with `get_output_embeddings()`, as those of Hugging Face
            have. It may be wrapped by PEFT, DDP, FSDP or `torch.compile`, before or afterwards.
        statistics: Whether each fused loss of labels also sets the layer's attribute `statistics`
            to a dict of the `accuracy`, the mean `entropy` and the number of `tokens`.

    Returns:
        The model.

    Examples:
        >>> import torch, xploss.torch
        >>> layer = xploss.torch.fuse_head(torch.nn.Linear(8, 1000, bias=False))
        >>> logits = layer(torch.zeros(2, 8))
        >>> round(torch.nn.functional.cross_entropy(logits, torch.tensor([0, 7])).item(), 4)
        6.9078
    """
    last = _last_layer(model)
    load("xploss.torch._deferred")  # which imports torch's compiler, and so takes a second
    layers: list[Any] = [last] if isinstance(last, nn.Linear) else _copies_within(last)
    if not layers or any(
        type(x).forward not in (nn.Linear.forward, _Fused.forward) for x in layers
    ):
        _log.warning(
            "fuse_head: the last layer is a %s.%s and no plain nn.Linear, so it makes its logits.",
            type(last).__module__,
            type(last).__name__,
        )
        return model
    for layer in layers:
        if not isinstance(layer, _Fused):
            layer.__class__ = _fused_class(layer.__class__)
        vars(layer)["statistics"] = {} if statistics else None
    return model


def _last_layer(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.Linear):
        return model
    parts: Any = model.modules() if isinstance(model, nn.Module) else ()
    owners = (part for part in parts if hasattr(part, "get_output_embeddings"))
    layer = next((x for owner in owners if (x := owner.get_output_embeddings()) is not None), None)
    if layer is None:
        raise TypeError(
            f"fuse_head finds no last layer in a {type(model).__name__}, since no part of it has "
            "one as its get_output_embeddings(). Pass that nn.Linear itself."
        )
    return layer


def _copies_within(wrapper: nn.Module) -> list[nn.Linear]:
    """The layers among which a wrapper chooses, as that for PEFT's `modules_to_save` does."""
    layers = [x for x in wrapper.modules() if isinstance(x, nn.Linear)]
    return layers if len({(x.in_features, x.out_features) for x in layers}) == 1 else []


class _Fused(nn.Linear):
    """A class that inherits from this one is a layer's own, with another `forward`."""

    statistics: dict[str, Tensor] | None
    _stock: type[nn.Linear]

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and not _can_leave_the_graph():
            return super().forward(input)
        if not torch.is_grad_enabled() and self.statistics is None and _is_small(input):
            return super().forward(input)
        import xploss.torch._deferred as deferred

        return deferred.forward(self, input)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle or a copy names only the layer's own class and `fuse_head`."""
        return fuse_head, (object.__new__(self._stock),), self.__getstate__()


@functools.cache
def _fused_class(stock: Any) -> Any:
    bases = (_Fused,) if stock is nn.Linear else (stock, _Fused)
    return type(stock.__name__, bases, {"_stock": stock, "__module__": __name__})


def _is_small(input: Any) -> bool:
    return type(input) is Tensor and input.numel() <= _MOST_MADE_WITHOUT_GRAD * input.shape[-1]


@constant
def _can_leave_the_graph() -> bool:
    if not (possible := internals.allows_graph_breaks()):
        _log.info("fuse_head: the logits are made, because the model must be one graph.")
    return possible
