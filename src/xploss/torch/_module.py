"""What makes a loss a Module: mutable settings, buffers, and storage."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, fx, nn

from xploss._backends import backend_of
from xploss._backends import torch as torch_backend
from xploss._backends.torch.namespace import on_device, widest_float
from xploss._loss.fields import clean
from xploss._loss.loss import Loss
from xploss._loss.sums import Sum, clean_coefficient
from xploss._plan.request import VALUE
from xploss.losses.linear_head import LinearHead

_VALUE_ONLY = (VALUE,)
_PRIVATE = "_Module__"


class _Module(nn.Module):
    """Keeps each setting as an ordinary attribute, and a loss that is rebuilt when one changes.

    Its private names are mangled, because a subclass written for `torch.nn` may use any others.
    """

    _loss_class: type[Loss]
    _torch_buffers: ClassVar[Mapping[str, str]] = {}
    """The settings that torch's class keeps as buffers, and their fields in the loss."""
    _class_axis_option: ClassVar[str | None] = None
    """The option that is 1 by default, which stands for axis 0 of an input without a batch."""

    def __init__(self, /, **settings: Any) -> None:
        super().__init__()
        self.__update(settings)

    @property
    def loss(self) -> Loss:
        """The loss with the current settings, for `grad`, `hvp`, `explain` and so on."""
        own = vars(self).get("loss", self._modules.get("loss"))
        if own is not None:
            return own
        loss = self.__loss
        if all(getattr(self, name) is loss._parameters[i] for i, name in self.__tensor_slots):
            return loss
        return cast(Loss, loss._spec.bind(self.__with_tensors(loss._parameters)))

    @loss.setter
    def loss(self, value: Any) -> None:
        vars(self)["loss"] = value  # a subclass may want the name for itself

    def _loss_value(self, inputs: tuple[Any, ...], sample_weight: Any, where: Any) -> Tensor:
        pred, loss = inputs[0], self.__loss
        if type(pred) is not Tensor and isinstance(pred, fx.Proxy):
            return self.__as_one_node(pred.tracer, inputs, sample_weight, where)
        if self._class_axis_option and getattr(pred, "ndim", None) == 1:
            inputs = unbatched(type(self), *inputs)
            loss = self.__unbatched_loss if inputs[0].ndim == 1 else loss
        operands = (
            *inputs,
            *self.__with_tensors(loss._effective),
            sample_weight,
            where,
            None,
            None,
        )
        backend = torch_backend if type(pred) is Tensor else backend_of(pred)
        return loss._run_on(backend, _VALUE_ONLY, operands)[0]

    def __with_tensors(self, parameters: Sequence[Any]) -> list[Any]:
        """Read afresh, because `.to`, `load_state_dict` and `functional_call` replace them."""
        current = list(parameters)
        for index, name in self.__tensor_slots:
            current[index] = self._buffers[name] if name in self._buffers else getattr(self, name)
        return current

    def __as_one_node(self, tracer: Any, *arguments: Any) -> Any:
        """torch.fx traces without shapes, so it records the call as it does a leaf module's."""
        if self is tracer.root:  # which has no name to be called by
            vars(self)[path := _PRIVATE + "traced"] = copy.deepcopy(self)
        else:
            path = tracer.path_of_module(self)
        module = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "_loss_value", (module, *arguments), {})

    def __fields(self) -> dict[str, str]:
        """The field of the loss for each setting."""
        names = {field: name for name, field in self._torch_buffers.items()}
        return {names.get(field, field): field for field in self._loss_class._declared}

    def __build(self, changes: Mapping[str, Any]) -> Loss:
        settings = {
            field: changes[name] if name in changes else getattr(self, name)
            for name, field in self.__fields().items()
        }
        return self._loss_class(**settings)

    def __update(self, changes: Mapping[str, Any]) -> None:
        loss = self.__build({name: self.__plain(name, value) for name, value in changes.items()})
        fields = self.__fields()
        for name in changes:
            self.__store(name, getattr(loss, fields[name]))
        parameters = list(loss._spec.parameters)
        self.__tensor_slots = tuple(
            (parameters.index(field), name)
            for name, field in fields.items()
            if name in self._torch_buffers or isinstance(getattr(self, name), Tensor)
        )
        self.__loss = loss
        self.__unbatched_loss = loss
        if (option := self._class_axis_option) and loss._spec.options[option] == 1:
            self.__unbatched_loss = loss.replace(**{option: 0})

    def __plain(self, name: str, value: Any) -> Any:
        """A buffer's value as a tensor, and another constant scalar as a float, for its digits."""
        if name in self._torch_buffers and value is not None and not isinstance(value, Tensor):
            declared = self._loss_class._declared[self._torch_buffers[name]]
            numbers = np.array(clean(declared, f"{self._get_name()}: {name}", value))
            return on_device(torch.tensor(numbers, device="cpu"), torch.get_default_device())
        scalar = isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad
        fixed = scalar and not isinstance(value, nn.Parameter) and name not in self._torch_buffers
        return value.item() if fixed else value

    def __store(self, name: str, value: Any) -> None:
        self._buffers.pop(name, None)
        self._parameters.pop(name, None)
        # torch 2.11 cannot compile a deletion from `vars`, so there is none in `__init__`.
        if isinstance(value, Tensor) and name in vars(self):
            del vars(self)[name]
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        elif isinstance(value, Tensor) or name in self._torch_buffers:
            self.register_buffer(name, value)
        else:
            vars(self)[name] = value

    def _apply(self, fn: Callable[[Tensor], Tensor], *others: Any, **options: Any) -> Any:
        """What `.to` calls. A buffer that was made from a list is float64, which MPS lacks."""

        def move(x: Tensor) -> Tensor:
            if x.dtype != torch.float64:
                return fn(x)
            return fn(x.to(widest_float(fn(x.new_empty(0, dtype=torch.float32)).device)))

        return super()._apply(move, *others, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if _PRIVATE + "loss" in vars(self) and name in self.__fields():
            self.__update({name: value})
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__fields():
            raise AttributeError(
                f"{self._get_name()} needs its {name}. Assign a new value instead."
            )
        super().__delattr__(name)

    def extra_repr(self) -> str:
        settings = {name: getattr(self, name) for name in self.__fields()}
        shown = {k: v for k, v in settings.items() if v is not None and not isinstance(v, Tensor)}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

    def __getstate__(self) -> dict[str, Any]:
        """What torch keeps of any Module, and the settings. Nothing private to xploss."""
        state = {k: v for k, v in super().__getstate__().items() if not k.startswith(_PRIVATE)}
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in state.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A setting that is newer than the checkpoint takes its default.
        defaults = inspect.signature(self._loss_class).parameters
        self.__update(
            {
                name: getattr(self, name, defaults[field].default)
                for name, field in self.__fields().items()
            }
        )


def unbatched(module: type[_Module], pred: Any, target: Any) -> tuple[Any, Any]:
    """The inputs for a single row, whose label torch also takes in shape (1,)."""
    is_integer = isinstance(target, Tensor) and not target.is_floating_point()
    if not (module._loss_class._takes_class_target and is_integer and target.shape == (1,)):
        return pred, target
    # The result of this one has the label's shape.
    return (pred[None], target) if issubclass(module, nn.MultiMarginLoss) else (pred, target[0])


class LossModule(_Module):
    """Any loss as a Module. Its parameters and options are attributes that can be assigned."""

    def __init__(self, loss: Loss) -> None:
        if not isinstance(loss, Loss):
            raise TypeError(
                f"xploss.torch.module needs a loss such as xploss.MSELoss(), not {loss!r}."
            )
        if isinstance(loss, Sum | LinearHead):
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
        inputs = self._loss_class._all_inputs((input, *others), named)
        return self._loss_value(inputs, sample_weight, where)

    def _get_name(self) -> str:
        return self._loss_class.__name__


class SumModule(nn.Module):
    """A sum of losses as a Module, with a `LossModule` for each of its `terms`.

    The attributes `coefficient_0`, `coefficient_1` and so on can be assigned, as can `reduction`.
    """

    def __init__(self, loss: Sum) -> None:
        super().__init__()
        self.terms = nn.ModuleList(map(LossModule, loss.terms))
        for index, x in enumerate(loss.coefficients):
            if isinstance(x, Tensor) and not isinstance(x, nn.Parameter):
                self.register_buffer(f"coefficient_{index}", x)
            else:
                setattr(self, f"coefficient_{index}", x)

    @property
    def loss(self) -> Sum:
        """The loss with the current settings, for `grad`, `hvp`, `explain` and so on."""
        terms = [cast(Loss, term.loss) for term in self.terms]
        return object.__new__(Sum)._join(terms, self._coefficients())

    @property
    def reduction(self) -> str | None:
        """That of the terms, or None if they differ."""
        return self.loss.reduction

    def __setattr__(self, name: str, value: Any) -> None:
        terms = cast(list[LossModule], self._modules.get("terms") or [])
        owners = [index for index, term in enumerate(terms) if name in term._loss_class._declared]
        if name == "reduction":
            for term in terms:
                term.reduction = value
        elif owners:
            raise AttributeError(f"{name} belongs to a term. Assign to terms[{owners[0]}].{name}.")
        else:
            is_coefficient = name.startswith("coefficient_")
            super().__setattr__(name, clean_coefficient(value) if is_coefficient else value)

    def forward(self, input: Tensor, *others: Any, **named: Any) -> Tensor:
        """The value of the loss."""
        if isinstance(input, fx.Proxy):
            pairs = zip(self._coefficients(), self.terms, strict=True)
            return sum(x * term(input, *others, **named) for x, term in pairs)
        if "target" in named and not others:
            others = (named.pop("target"),)
        return self.loss(input, *others, **named)

    def _coefficients(self) -> list[Any]:
        return [getattr(self, f"coefficient_{index}") for index in range(len(self.terms))]


def module(loss: Loss) -> Any:
    """Wraps any loss, such as one of your own, as a `torch.nn.Module`. It keeps the loss's axis.

    Examples:
        >>> import torch, xploss.torch
        >>> criterion = xploss.torch.module(xploss.MSELoss())
        >>> criterion.reduction = "sum"
        >>> criterion(torch.tensor([1.0, 3.0]), torch.zeros(2))
        tensor(10.)
    """
    if isinstance(loss, LinearHead):
        from xploss.torch import _head  # whose criterion this function makes

        return _head.LinearHead(loss.loss, block_size=loss.block_size)
    return SumModule(loss) if isinstance(loss, Sum) else LossModule(loss)
