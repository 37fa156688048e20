"""What makes a loss a JAX function."""

import inspect
from inspect import Parameter
from typing import Any

import jax

from xploss._backends import jax as jax_backend
from xploss._loss import Loss
from xploss._loss.tools import require_loss
from xploss._plan.request import VALUE

_KEYWORD, _EITHER = Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_REQUIRED = Parameter.empty


def evaluate(loss: Loss, *inputs: Any, sample_weight: Any, where: Any) -> jax.Array:
    """The value as a JAX array, whichever library the prediction came from."""
    return loss._run_on(jax_backend, (VALUE,), loss._operands(inputs, {}, sample_weight, where))[0]


class LossFunction:
    """Any loss as a function whose keywords override the loss's parameters and options."""

    def __init__(self, loss: Loss) -> None:
        require_loss("xploss.jax.function", loss)
        self.loss = loss
        self.__name__ = type(loss).__name__
        self.__doc__ = type(loss).__doc__
        keywords = loss._replaceable_settings() | {"sample_weight": None, "where": None}
        self.__signature__ = inspect.Signature(
            [
                Parameter(x.name, _EITHER, default=None if x.optional else _REQUIRED)
                for x in loss.inputs
            ]
            + [Parameter(name, _KEYWORD, default=value) for name, value in keywords.items()]
        )

    def __call__(
        self, *inputs: Any, sample_weight: Any = None, where: Any = None, **settings: Any
    ) -> jax.Array:
        given = self.__signature__.bind(*inputs, **settings).arguments
        inputs = tuple(given.pop(x.name, None) for x in self.loss.inputs)
        loss = self.loss.replace(**given) if given else self.loss
        return evaluate(loss, *inputs, sample_weight=sample_weight, where=where)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.loss,)

    def __repr__(self) -> str:
        return f"xploss.jax.function({self.loss!r})"


def function(loss: Loss) -> LossFunction:
    """Wraps any loss, such as one of your own, as a function like those of this module.

    Examples:
        >>> import xploss.jax
        >>> margin = xploss.jax.function(xploss.MarginLoss(m_minus=0.0))
        >>> margin([0.5, 0.5], [0, 0], lambda_=2.0, reduction="sum")
        Array(1., dtype=float32)
    """
    return LossFunction(loss)
