"""Modules for any loss object. One that holds other losses has a module for each of them."""

from typing import Any, cast

from torch import Tensor, fx, nn

from xploss import _head
from xploss._loss import Loss, Sum
from xploss._loss.tools import require_loss
from xploss.torch._module import _Module, as_one_node


class LossModule(_Module):
    """Any loss as a Module. Its parameters and options are attributes that can be assigned."""

    def __init__(self, loss: Loss) -> None:
        require_loss("xploss.torch.module", loss)
        if isinstance(loss, Sum | _head.LinearHead):
            raise TypeError(
                "LossModule takes one loss. For a sum or a head, use xploss.torch.module."
            )
        vars(self)["loss_class"] = type(loss)
        super().__init__(**{name: getattr(loss, name) for name in loss._declared})

    @property
    def _loss_class(self) -> type[Loss]:  # type: ignore[override]
        return vars(self)["loss_class"]

    def forward(
        self,
        input: Tensor,
        *others: Any,
        sample_weight: Any = None,
        where: Any = None,
        **named: Any,
    ) -> Tensor:
        """The value of the loss."""
        if "target" in named and not others:  # torch's name for the second input, whatever ours is
            others = (named.pop("target"),)
        return self._loss_value((input, *others), sample_weight, where, **named)

    def _get_name(self) -> str:
        return self._loss_class.__name__


class SumModule(nn.Module):
    """A sum of losses as a Module, with a module for each of its `terms`.

    The attributes `coefficient_0`, `coefficient_1` and so on can be assigned, as can `reduction`.
    """

    def __init__(self, loss: Sum) -> None:
        super().__init__()
        self.terms = nn.ModuleList(map(module, loss.terms))
        for index, x in enumerate(loss.coefficients):
            if isinstance(x, Tensor) and not isinstance(x, nn.Parameter):
                self.register_buffer(f"coefficient_{index}", x)
            else:
                setattr(self, f"coefficient_{index}", x)

    @property
    def loss(self) -> Sum:
        """The loss with the current settings, for `grad`, `hvp`, `explain` and so on."""
        terms = tuple([cast(Loss, term.loss) for term in self.terms])
        return Sum._from_fields(terms=terms, coefficients=tuple(self._coefficients()))

    @property
    def reduction(self) -> str | None:
        """That of the terms, or None if they differ."""
        return self.loss.reduction

    def __setattr__(self, name: str, value: Any) -> None:
        terms: Any = self._modules.get("terms") or []
        owners = [index for index, term in enumerate(terms) if name in term.loss._declared]
        if name == "reduction":
            for term in terms:
                term.reduction = value
        elif owners:
            raise AttributeError(f"{name} belongs to a term. Assign to terms[{owners[0]}].{name}.")
        else:
            is_coefficient = name.startswith("coefficient_")
            checked = Sum([terms[0].loss], [value]).coefficients[0] if is_coefficient else value
            super().__setattr__(name, checked)

    def forward(self, input: Tensor, *others: Any, **named: Any) -> Tensor:
        """The value of the loss."""
        if isinstance(input, fx.Proxy):
            return as_one_node(self, input.tracer, "forward", (input, *others), named)
        if "target" in named and not others:
            others = (named.pop("target"),)
        return self.loss(input, *others, **named)

    def _coefficients(self) -> list[Any]:
        return [getattr(self, f"coefficient_{index}") for index in range(len(self.terms))]


class LinearHead(nn.Module):
    """`xploss.LinearHead` as a Module. It has no weight of its own, so that one can be shared.

    Args:
        loss: A loss, or a module of `xploss.torch`, whose classes are then on the last axis.
        block_size: The most rows of logits that exist at once.
        teacher_loss: A loss or module of the logits and a teacher's, to add to `loss`.

    Attributes:
        criterion: The loss of the logits as a module, whose settings can be assigned.
        teacher_criterion: The same for `teacher_loss`, or None.

    Examples:
        >>> import torch, xploss.torch
        >>> head = xploss.torch.LinearHead(xploss.torch.CrossEntropyLoss())
        >>> head(torch.ones(1, 2, 3), torch.ones(4, 3), torch.tensor([[0, -100]]))
        tensor(1.3863)
    """

    teacher_criterion: Any

    def __init__(
        self,
        loss: Loss | nn.Module,
        *,
        block_size: int | None = None,
        teacher_loss: Loss | nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.criterion: Any = as_module(loss)
        self.teacher_criterion = None if teacher_loss is None else as_module(teacher_loss)
        self.block_size = block_size
        self.block_size = self.loss.replace().block_size  # which checks the settings

    @property
    def loss(self) -> _head.LinearHead:
        """The head with the current settings, for `grad`, `sum_and_weight` and so on."""
        loss, of_teacher = _along_last_axis(self.criterion), None
        if self.teacher_criterion is not None:
            of_teacher = _along_last_axis(self.teacher_criterion)
            if loss.reduction not in (None, of_teacher.reduction):
                of_teacher = of_teacher.replace(reduction=loss.reduction)
        return _head.LinearHead._from_fields(
            loss=loss, reduction=loss.reduction, block_size=self.block_size, teacher_loss=of_teacher
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        has_teacher = "teacher_criterion" in state["_modules"]
        super().__setstate__(state if has_teacher else {**state, "teacher_criterion": None})

    @property
    def reduction(self) -> str | None:
        """That of the criterion."""
        return self.criterion.reduction

    def __setattr__(self, name: str, value: Any) -> None:
        criterion: Any = self._modules.get("criterion")
        if name == "reduction":
            criterion.reduction = value
        elif criterion is not None and name in criterion.loss._replaceable_settings():
            raise AttributeError(f"{name} belongs to the criterion. Assign to criterion.{name}.")
        else:
            super().__setattr__(name, value)

    def forward(self, hidden: Tensor, weight: Tensor, *others: Any, **named: Any) -> Tensor:
        """The value of the loss."""
        if isinstance(hidden, fx.Proxy):
            return as_one_node(self, hidden.tracer, "forward", (hidden, weight, *others), named)
        return self.loss(hidden, weight, *others, **named)

    def statistics(
        self, hidden: Tensor, weight: Tensor, *others: Any, **named: Any
    ) -> _head.TokenStatistics:
        """As `xploss.LinearHead.statistics`."""
        return self.loss.statistics(hidden, weight, *others, **named)


def _along_last_axis(criterion: Any) -> Any:
    is_on_axis_1 = getattr(criterion, "_class_axis_option", None) == "axis"
    return criterion.loss._with_fields(axis=-1) if is_on_axis_1 else criterion.loss


def as_module(loss: Any) -> Any:
    """One of our modules as it is, or else the module of a loss."""
    return loss if isinstance(loss, _Module | SumModule | LinearHead) else module(loss)


def module(loss: Loss) -> Any:
    """Wraps any loss, such as one of your own, as a `torch.nn.Module`. It keeps the loss's axis.

    Examples:
        >>> import torch, xploss.torch
        >>> criterion = xploss.torch.module(xploss.MSELoss())
        >>> criterion.reduction = "sum"
        >>> criterion(torch.tensor([1.0, 3.0]), torch.zeros(2))
        tensor(10.)
    """
    if isinstance(loss, _head.LinearHead):
        return LinearHead(loss.loss, block_size=loss.block_size, teacher_loss=loss.teacher_loss)
    return SumModule(loss) if isinstance(loss, Sum) else LossModule(loss)
