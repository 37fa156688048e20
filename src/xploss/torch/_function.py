"""What makes a loss a torch function: settings that come with each call."""

import functools
from typing import Any

from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from xploss import losses
from xploss._backends import backend_of
from xploss._backends import torch as torch_backend
from xploss._loss.loss import Loss
from xploss._plan import VALUE, Parameter
from xploss.torch import _conventions, _generated
from xploss.torch._module import unbatched


class HuberLoss(_conventions._Rescaled, losses.HuberLoss):
    """torch's function has a `weight` that its module lacks."""


_HASHABLE = frozenset({type(None), bool, int, float, str})
_OWN_CLASSES = {"HuberLoss": HuberLoss}


def evaluate(
    name: str, inputs: tuple[Any, ...], sample_weight: Any, where: Any, **settings: Any
) -> Tensor:
    """What the module of this name would give, from the settings of its loss."""
    pred, module = inputs[0], getattr(_generated, name)
    if type(pred) is not Tensor and isinstance(pred, fx.Proxy):  # it has no shape, so one node
        arguments = name, inputs, sample_weight, where
        return pred.tracer.create_proxy("call_function", evaluate, arguments, settings)  # type: ignore[return-value]

    cls, option = _OWN_CLASSES.get(name, module._loss_class), module._class_axis_option
    if option and getattr(pred, "ndim", None) == 1:
        inputs = unbatched(module, *inputs)
        if inputs[0].ndim == 1 and settings[option] == 1:
            settings[option] = 0

    if is_dynamo_compiling():
        loss = cls(**settings)
        parameters = loss._effective
    elif _HASHABLE.issuperset(map(type, settings.values())):
        loss = remembered(cls, **settings)
        parameters = loss._effective
    else:
        loss, parameters = _with_arrays(cls, settings)
    backend = torch_backend if type(pred) is Tensor else backend_of(pred)
    operands = (*loss._all_inputs(inputs, {}), *parameters, sample_weight, where, None, None)
    return loss._run_on(backend, (VALUE,), operands)[0]


@functools.lru_cache(maxsize=256, typed=True)
def remembered(cls: type[Loss], **settings: Any) -> Loss:
    return cls(**settings)


def _with_arrays(cls: Any, settings: dict[str, Any]) -> tuple[Loss, list[Any]]:
    """The call checks a tensor of weights. The constructor would read it back from its GPU."""
    weights = {
        name: x
        for name, x in settings.items()
        if isinstance(x, Tensor) and isinstance(y := cls._declared[name], Parameter) and y.optional
    }
    rest = {name: x for name, x in settings.items() if name not in weights}
    plain = _HASHABLE.issuperset(map(type, rest.values()))
    loss = remembered(cls, **rest) if plain else cls(**rest)
    pairs = zip(loss._spec.parameters, loss._effective, strict=True)
    return loss, [weights.get(name, x) for name, x in pairs]


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """torch's two deprecated arguments override the reduction."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def both_weights(weight: Any, sample_weight: Any) -> Any:
    """The `weight` of torch's `mse_loss` and `l1_loss` is our `sample_weight`."""
    if weight is not None and sample_weight is not None:
        raise TypeError("weight and sample_weight mean the same here. Give their product as one.")
    return sample_weight if weight is None else weight
