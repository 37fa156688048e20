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
from xploss._loss import Loss, Multiclass
from xploss._loss.fields import clean
from xploss._plan.request import VALUE

_VALUE_ONLY = (VALUE,)
_PRIVATE = "_Module__"


class _Module(nn.Module):
    """Keeps each setting as an ordinary attribute, and a loss that is rebuilt when one changes.

    Its private names are mangled, because a subclass written for `torch.nn` may use any others.
    """

    _version = 2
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

    def _loss_value(
        self, inputs: tuple[Any, ...], sample_weight: Any, where: Any, **named: Any
    ) -> Tensor:
        pred, loss = inputs[0], self.__loss
        if type(pred) is not Tensor and isinstance(pred, fx.Proxy):
            arguments = inputs, sample_weight, where
            return as_one_node(self, pred.tracer, "_loss_value", arguments, named)
        inputs = loss._all_inputs(inputs, named)
        if self._class_axis_option and getattr(pred, "ndim", None) == 1:
            inputs = unbatched(type(self), *inputs)
            loss = self.__unbatched_loss if inputs[0].ndim == 1 else loss
        parameters = self.__with_tensors(loss._effective)
        operands = (*inputs, *parameters, sample_weight, where, None, None)
        backend = torch_backend if type(pred) is Tensor else backend_of(pred)
        return loss._run_on(backend, _VALUE_ONLY, operands)[0]

    def __with_tensors(self, parameters: Sequence[Any]) -> list[Any]:
        """Read afresh, because `.to`, `load_state_dict` and `functional_call` replace them."""
        current = list(parameters)
        for index, name in self.__tensor_slots:
            current[index] = self._buffers[name] if name in self._buffers else getattr(self, name)
        return current

    def __fields(self) -> dict[str, str]:
        """The field of the loss for each setting."""
        names = {field: name for name, field in self._torch_buffers.items()}
        return {names.get(field, field): field for field in self._loss_class._declared}

    def __build(self, changes: Mapping[str, Any]) -> Loss:
        settings = {
            field: changes[name] if name in changes else self.__current(name)
            for name, field in self.__fields().items()
        }
        return self._loss_class(**settings)

    def __current(self, name: str, *default: Any) -> Any:
        """A setting. The tensors within a nested loss are read afresh, as the others are."""
        value = getattr(self, name, *default)
        if not isinstance(value, Loss):
            return value
        own = {**self._buffers, **self._parameters}
        pairs = zip(value._spec.parameters, value._parameters, strict=True)
        return value._spec.bind([own.get(_attribute(f"{name}.{path}"), x) for path, x in pairs])

    def __update(self, changes: Mapping[str, Any]) -> None:
        loss = self.__build({name: self.__plain(name, value) for name, value in changes.items()})
        fields = self.__fields()
        for name in changes:
            self.__store(name, getattr(loss, fields[name]))
        parameters, nested = list(loss._spec.parameters), []
        for _, name in vars(self).get(_PRIVATE + "nested_slots", ()):
            self._buffers.pop(name, None)
            self._parameters.pop(name, None)
        for index, (path, x) in enumerate(zip(parameters, loss._parameters, strict=True)):
            if "." in path and isinstance(x, Tensor):
                self.__store(_attribute(path), x)
                nested.append((index, _attribute(path)))
        self.__nested_slots = tuple(nested)
        self.__tensor_slots = self.__nested_slots + tuple(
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

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        if metadata.get("version") == 1:  # which left out the tensors within nested losses
            for _, name in self.__nested_slots:
                state.setdefault(prefix + name, getattr(self, name))
        for old, new in self._loss_class._former_names.items():
            if prefix + old in state:
                state[prefix + new] = state.pop(prefix + old)
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def __setattr__(self, name: str, value: Any) -> None:
        loss = vars(self).get(_PRIVATE + "loss")
        if loss is not None and name in self.__fields():
            return self.__update({name: value})
        for field in () if loss is None else loss._nested_fields():
            if (inner := getattr(loss, field)) and name in inner._replaceable_settings():
                raise AttributeError(f"{name} belongs to {field}. Assign a new {field} instead.")
        return super().__setattr__(name, value)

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
        former = (state.get("loss_class") or self._loss_class)._former_names
        for names in (state, state["_buffers"], state["_parameters"]):
            names.update({new: names.pop(old) for old, new in former.items() if old in names})
        super().__setstate__(state)
        # A setting that is newer than the checkpoint takes its default.
        defaults = inspect.signature(self._loss_class).parameters
        self.__update(
            {
                name: self.__current(name, defaults[field].default)
                for name, field in self.__fields().items()
            }
        )


def _attribute(path: str) -> str:
    """The name for a nested tensor, such as `each_delta`. torch allows no dot in it."""
    return path.replace(".", "_").replace("[", "_").replace("]", "")


def unbatched(module: type[_Module], pred: Any, target: Any) -> tuple[Any, Any]:
    """The inputs for a single row, whose label torch also takes in shape (1,)."""
    is_integer = isinstance(target, Tensor) and not target.is_floating_point()
    if not (issubclass(module._loss_class, Multiclass) and is_integer and target.shape == (1,)):
        return pred, target
    # The result of this one has the label's shape.
    return (pred[None], target) if issubclass(module, nn.MultiMarginLoss) else (pred, target[0])


def as_one_node(module: nn.Module, tracer: Any, method: str, arguments: Any, named: Any) -> Any:
    """torch.fx traces without shapes, so it records the call as it does a leaf module's."""
    if module is tracer.root:  # which has no name to be called by
        vars(module)[path := _PRIVATE + "traced"] = copy.deepcopy(module)
    else:
        path = tracer.path_of_module(module)
    proxy = tracer.create_proxy("get_attr", path, (), {})
    return tracer.create_proxy("call_method", method, (proxy, *arguments), named)
