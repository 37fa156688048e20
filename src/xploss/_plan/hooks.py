"""Gives each output of a loss: by its hook where it has one, and otherwise by derivation."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

from xploss._graph.derive import along, derivative, multiplied_last
from xploss._graph.nans import Reach, reach
from xploss._graph.nodes import FormulaError, Level, Node, NotFusableError, ancestry, sorts_or_scans
from xploss._graph.primitives import copy_into, primitive
from xploss._graph.replay import Replay
from xploss._graph.symbolic import FORGETS_KEEPDIMS, Symbol, SymbolicNamespace
from xploss._plan.arguments import ClassTarget, Components, Labels
from xploss._plan.declarations import Span
from xploss._plan.definition import Definition
from xploss._plan.request import (
    FRAMES,
    HESSIAN,
    HVP,
    VALUE,
    VECTOR,
    Request,
    gradient_of,
    operand_of,
)
from xploss.special._rows import softmax
from xploss.typing import Array, Namespace

if TYPE_CHECKING:
    from xploss._plan.spec import Spec

_IS_LABEL = "_is_label"
_PLACES = "_places"

_Arguments = dict[str, Array]
"""What the hooks see: the parameters by name, their own arguments by position, and the vector."""

_Signature = tuple[tuple[str, str, Level], ...]
_Traced = dict[str, Node | NotFusableError | FormulaError]


def evaluate(
    loss: Definition, output: str, xp: Namespace, inputs: Sequence[Array], vector: Array = None
) -> Array:
    """One output for each unit, before weights and reduction."""
    if output == HVP and not loss._has_rows:
        return evaluate(loss, HESSIAN, xp, inputs) * vector
    hooks, arguments = loss._spec.hooks, flatten(loss, xp, inputs, vector)
    if isinstance(xp, SymbolicNamespace):
        return hooks.on_symbols(output, xp, arguments)
    if loss._writes(output):
        return hooks.call(output, xp, arguments)
    try:
        # Written hooks run as Python here, so they see the current values of any globals. A derived
        # output must agree with them, so it is traced anew.
        fresh = Hooks(loss._spec)
        return _through_graph(loss, xp, arguments, lambda *args: fresh.on_symbols(output, *args))
    except NotFusableError as error:
        raise NotImplementedError(
            f"{loss._spec.name} does not define `{loss._hook_name(output)}`, which this call "
            f"needs. It cannot be derived, because {error}."
        ) from None


def derive(
    loss: Definition,
    function: Callable[..., Array],
    name: str,
    xp: Namespace,
    inputs: Sequence[Array],
) -> Array:
    """For each unit, the derivative of `function(loss, xp, *inputs)` for an input or parameter."""

    def on_symbols(xp: SymbolicNamespace, arguments: _Arguments) -> Symbol:
        bound, inputs = _unflatten(loss._spec, xp, arguments)
        return derivative(function(bound, xp, *inputs), _variable(loss._spec, arguments, name))

    arguments = flatten(loss, xp, inputs, None)
    if isinstance(xp, SymbolicNamespace):
        return on_symbols(xp, arguments)
    return _through_graph(loss, xp, arguments, on_symbols)


def denominator(loss: Definition, xp: Namespace, *inputs: Array) -> Array | None:
    """The result of the loss's hook `denominator`.

    `inputs` are the arguments that the other hooks take. The predicted ones are left out.
    """
    pairs = itertools.zip_longest(inputs[1:], loss.inputs[1:])
    return loss.denominator(xp, *(x for x, item in pairs if not (item and item.predicted)))


class Hooks:
    """The hooks of one spec. They are traced together, so they all read the same constants."""

    def __init__(self, spec: "Spec") -> None:
        self._spec = spec
        self._traced: dict[_Signature, _Traced] = {}
        self._traceable: dict[str, bool] = {}
        self._reach: dict[tuple[str, bool, tuple[str, ...]], dict[str, Reach]] = {}
        self._counted: dict[tuple[bool, tuple[str, ...]], frozenset[str] | None] = {}

    def call(self, output: str, xp: Namespace, arguments: _Arguments) -> Array:
        """The result of a hook's own code."""
        loss, inputs = _unflatten(self._spec, xp, arguments)
        pred, hook = arguments["0"], f"{self._spec.name}.{loss._hook_name(output)}"
        if output == HVP:
            vector = arguments[VECTOR]
            inputs.append(inputs[0]._like(vector) if loss.inputs[0].components else vector)
        try:
            x = loss._evaluate(output, xp, *inputs)
        except FormulaError as error:
            raise FormulaError(f"{hook} {error}") from None
        if isinstance(x, tuple):
            x = next(row for row in inputs if isinstance(row, Components))._join(x)
        if isinstance(x, int | float):
            return xp.asarray(x, dtype=pred.dtype, device=getattr(pred, "device", None))
        if output == VALUE and loss._has_rows:
            symbolic = isinstance(x, Symbol)
            if not symbolic and x.ndim < pred.ndim:
                raise FormulaError(f"{hook} {FORGETS_KEEPDIMS}")
            if x.node.level == Level.ELEMENT if symbolic else x.shape[-1] != 1:
                raise FormulaError(f"{hook} gives a value for each element, but needs one per row.")
        return x

    def on_symbols(
        self, output: str, xp: SymbolicNamespace, arguments: _Arguments, one_sided: bool = False
    ) -> Symbol:
        """An output, added to the graph of its arguments."""
        spec, pred = self._spec, arguments["0"]
        if spec.template._writes(output):
            traced = self._for(_signature(spec, arguments))[output]
            if not isinstance(traced, Node):
                raise type(traced)(*traced.args)
            operands = (node for node in ancestry([traced]) if node.op == "operand")
            copies = {node: arguments[node.detail].node for node in operands}
            return Symbol(xp, copy_into(xp.graph, traced, copies))
        if output in (HESSIAN, HVP):
            gradient = self.on_symbols(spec.first_gradient[0], xp, arguments, one_sided=True)
            if output == HVP:
                y = along(gradient, pred, arguments[VECTOR], one_sided=True)
            else:
                y = derivative(gradient, pred, one_sided=True)
            for node in ancestry([y.node]):
                is_softmax = node.op == "primitive" and node.detail.primitive is softmax
                if is_softmax and pred.node in ancestry([node]):
                    y = multiplied_last(y, node)
            return y
        x = _variable(spec, arguments, operand_of(output))
        return derivative(self.on_symbols(VALUE, xp, arguments), x, one_sided=one_sided)

    def as_function(self, output: str, *parameters: str) -> Callable[..., Array]:
        """An elementwise output, as a function of a namespace, the inputs and these parameters.

        The value is a primitive, so that a formula which uses it keeps the written derivatives.
        """
        spec, count = self._spec, len(self._spec.inputs)

        def _nested_loss(xp: Namespace, *arrays: Array, output: str = output) -> Array:
            given = dict(zip(parameters, arrays[count:], strict=True))
            return evaluate(spec.bind(map(given.get, spec.parameters)), output, xp, arrays[:count])

        def rule(name: str, xp: Namespace, t: Array, _: Array, *arrays: Array) -> Array:
            return t * _nested_loss(xp, *arrays, output=gradient_of(name))

        if output != VALUE or not spec.template._writes(spec.first_gradient[0]):
            return _nested_loss
        function = primitive(_nested_loss)
        for index, name in enumerate((*spec.input_names, *parameters)):
            function.rule(index)(partial(rule, name))
        return function

    def graph_of(self, outputs: Request, parameters: Iterable[str], dtype: str) -> dict[str, Node]:
        """Some outputs for a dense target, in a graph of their own."""
        declared = _declared_signature(self._spec, False, parameters)
        signature = [(name, kind.replace("float32", dtype), at) for name, kind, at in declared]
        xp, arguments = _symbols(self._spec, (*signature, (VECTOR, dtype, Level.ELEMENT)))
        return {output: self.on_symbols(output, xp, arguments).node for output in outputs}

    def gives(self, output: str) -> bool:
        """Whether an output is written, or can be derived for any kind of call."""
        loss = self._spec.template
        if output == HVP and not loss._has_rows:
            return self.gives(HESSIAN)
        if loss._writes(output):
            return True
        if output in (HESSIAN, HVP) and loss._writes(self._spec.first_gradient[0]):
            return self.is_arithmetic(self._spec.first_gradient[0])
        return self.is_arithmetic(VALUE)

    def counted(self, labels: bool, parameters: tuple[str, ...]) -> frozenset[str] | None:
        """The operands that the hook `denominator` reads, or None if it returns None.

        That depends on whether the call's target is `labels`, and on which `parameters` it has.
        """
        if (labels, parameters) not in self._counted:
            spec = self._spec
            xp, arguments = _symbols(spec, _declared_signature(spec, labels, parameters))
            loss, inputs = _unflatten(spec, xp, arguments)
            names = {str(index): name for index, name in enumerate(spec.input_names)}
            names |= {name: name for name in parameters}
            try:
                count = denominator(loss, xp, *inputs)
                nodes = ancestry([xp.asarray(0 if count is None else count).node])
                read = [node.detail for node in nodes if node.op == "operand"]
            except Exception:  # the hook cannot be traced, so it may read any of its arguments
                predicted = [str(index) for index, x in enumerate(loss.inputs) if x.predicted]
                count, read = 1, list(names.keys() - {"0", *predicted})
            found = frozenset(names[name] for name in read if name in names)
            self._counted[labels, parameters] = None if count is None else found
        return self._counted[labels, parameters]

    def reach(self, output: str, labels: bool, parameters: tuple[str, ...]) -> dict[str, Reach]:
        """For each input that an output depends on, the elements of its row that it depends on."""
        if (key := (output, labels, parameters)) not in self._reach:
            spec, names = self._spec, self._spec.input_names
            found: dict[str, Reach] = dict.fromkeys(names, "row")
            signature = _declared_signature(spec, labels, parameters)
            level = next(level for name, _, level in signature if name == "0")
            xp, arguments = _symbols(spec, (*signature, (VECTOR, "float32", level)))
            own = HESSIAN if output == HVP and not spec.cls._has_rows else output
            with contextlib.suppress(NotFusableError, FormulaError):
                if not sorts_or_scans([root := self.on_symbols(own, xp, arguments).node]):
                    ways = reach(root)
                    found = {x: ways[str(i)] for i, x in enumerate(names) if str(i) in ways}
            self._reach[key] = found
        return self._reach[key]

    def is_arithmetic(self, output: str) -> bool:
        """Whether a written output can be traced, and has no sort or scan.

        A multiclass loss is traced with integer labels, since one that reads `is_label` cannot take
        a dense target.
        """
        if output not in self._traceable:
            traced = (self._trace(x, [output])[output] for x in _typical_signatures(self._spec))
            self._traceable[output] = all(
                isinstance(x, Node) and not sorts_or_scans([x]) for x in traced
            )
        return self._traceable[output]

    def _for(self, signature: _Signature) -> _Traced:
        if signature not in self._traced:
            self._check_unchanged()
            spec = self._spec
            outputs = [VALUE, *map(gradient_of, spec.variables), HESSIAN]
            outputs += [HVP] * spec.cls._has_rows
            self._traced[signature] = self._trace(signature, filter(spec.template._writes, outputs))
        return self._traced[signature]

    def _check_unchanged(self) -> None:
        """Raises if `formula` no longer traces to the graph that it first gave.

        Each signature has a trace of its own, and all of them must see the same constants.
        """
        for signature, first in list(self._traced.items())[:1]:
            if _content(first.get(VALUE)) != _content(self._trace(signature, [VALUE])[VALUE]):
                raise FormulaError(
                    f"{self._spec.name}.formula reads something that has changed since its first "
                    "call, but whatever is not an input or a field is a constant. Declare it with "
                    "xploss.param."
                )

    def _trace(self, signature: _Signature, outputs: Iterable[str]) -> _Traced:
        _, dtype, level = next(item for item in signature if item[0] == "0")
        xp, arguments = _symbols(self._spec, (*signature, (VECTOR, dtype, level)))
        traced: _Traced = {}
        for output in outputs:
            try:
                traced[output] = self.call(output, xp, arguments).node
            except (NotFusableError, FormulaError) as error:
                traced[output] = type(error)(*error.args)  # a copy keeps no stack frames alive
            except Exception as error:
                # If the formula is wrong rather than unusual, it raises again on real arrays.
                traced[output] = NotFusableError(f"tracing the formula raised {error!r}")
        return traced


def _variable(spec: "Spec", arguments: _Arguments, name: str) -> Symbol:
    return arguments[str(spec.input_names.index(name)) if name in spec.input_names else name]


def _content(traced: object) -> list[str]:
    nodes = ancestry([traced]) if isinstance(traced, Node) else []
    return [f"{node.op} {node.detail}" for node in nodes]


def flatten(loss: Definition, xp: Namespace, inputs: Sequence[Array], vector: Array) -> _Arguments:
    """The arrays that the hooks see, by their names as operands of the hooks' graph."""
    arguments = dict(zip(loss._spec.parameters, loss._parameters, strict=True))
    for index, (x, declared) in enumerate(itertools.zip_longest(inputs, loss.inputs)):
        if x is None:
            continue
        if isinstance(x, Labels):
            x, arguments[_IS_LABEL] = x.labels, x.is_label
        elif isinstance(x, Components):
            x, arguments[_PLACES] = x.dense, x._places
        elif isinstance(x, ClassTarget):
            x = x.dense
        elif loss._has_rows and declared and declared.broadcasts and not declared.per_row:
            x = xp.broadcast_arrays(x, arguments["0"])[0]
        arguments[str(index)] = x
    for name, declared in loss._spec.parameters.items() if loss._has_rows else ():
        if declared.per_element and arguments[name] is not None:
            arguments[name] = xp.broadcast_arrays(arguments[name], arguments["0"])[0]
    return {name: x for name, x in (*arguments.items(), (VECTOR, vector)) if x is not None}


def _unflatten(
    spec: "Spec", xp: Namespace, arguments: _Arguments
) -> tuple[Definition, list[Array]]:
    loss = spec.bind(map(arguments.get, spec.parameters))
    count = max(len(loss.inputs), *(int(name) + 1 for name in arguments if name.isdigit()))
    inputs: list[Array] = [arguments.get(str(index)) for index in range(count)]
    for index, declared in enumerate(loss.inputs):
        if declared.components:
            inputs[index] = Components(xp, declared.components, inputs[index], arguments[_PLACES])
        elif declared.as_class_target:
            labels = Labels(xp, inputs[index], lambda: arguments[_IS_LABEL], arguments["0"].dtype)
            inputs[index] = labels if _IS_LABEL in arguments else ClassTarget(xp, inputs[index])
    return loss, inputs


def _signature(spec: "Spec", arguments: _Arguments) -> _Signature:
    """Each argument's name, dtype and level, which is all that a trace of the hooks depends on.

    The level says only whether the argument varies along the row, since a hook can tell no more.
    """
    return tuple(
        (
            name,
            x.dtype.replace("int32", "int64"),
            max(x.node.level, Level.UNIT) if spec.cls._has_rows else Level.UNIT,
        )
        for name, x in arguments.items()
        if name != VECTOR
    )


def _typical_signatures(spec: "Spec") -> set[_Signature]:
    """The signatures with and without the optional parameters, for labels if the loss takes any."""
    required = [name for name, x in spec.parameters.items() if not x.optional and x.neutral is None]
    return {_declared_signature(spec, True, names) for names in (required, spec.parameters)}


def _declared_signature(spec: "Spec", labels: bool, parameters: Iterable[str]) -> _Signature:
    loss = spec.template
    row = Level.ELEMENT if loss._has_rows else Level.UNIT
    levels = {name: Level.UNIT if span == Span.UNITS else row for name, span in spec.spans.items()}
    signature = [(name, "float32", levels[name]) for name in parameters]
    for index, declared in enumerate(loss.inputs):
        if labels and declared.as_class_target:
            signature += [(_IS_LABEL, "bool", row), (str(index), "int64", Level.UNIT)]
        else:
            dtype = "int64" if declared.integer else "float32"
            signature.append((str(index), dtype, levels[declared.name]))
        signature += [(_PLACES, "float32", row)] * bool(declared.components)
    last = ["int64" if name == FRAMES else "float32" for name in loss._extra_arguments]
    return (*signature, *[(str(i), dtype, row) for i, dtype in enumerate(last, len(loss.inputs))])


def _symbols(spec: "Spec", signature: _Signature) -> tuple[SymbolicNamespace, _Arguments]:
    dtype = next(dtype for name, dtype, _ in signature if name == "0")
    xp = SymbolicNamespace(dtype, row_rank=int(spec.cls._has_rows))
    return xp, {name: xp.operand(name, kind, level) for name, kind, level in signature}


def _through_graph(
    loss: Definition,
    xp: Namespace,
    arrays: Mapping[str, Array],
    function: Callable[[SymbolicNamespace, _Arguments], Symbol],
) -> Array:
    """Traces a function of symbols, and replays it on these arrays."""
    pred = arrays["0"]
    dtype = f"float{xp.finfo(pred.dtype).bits}"

    def describe(name: str, x: Array) -> tuple[str, str, Level]:
        kind = dtype if x.dtype == pred.dtype else "bool" if x.dtype == xp.bool else "int64"
        is_row = loss._has_rows and x.ndim and x.shape[-1] != 1
        return name, kind, Level.ELEMENT if is_row else Level.UNIT

    traced = function(*_symbols(loss._spec, tuple(itertools.starmap(describe, arrays.items()))))
    place = SimpleNamespace(
        xp=xp,
        reusable=None,
        device=getattr(pred, "device", None),
        length=pred.shape[-1] if loss._has_rows else 1,
        dtype_named=lambda name: getattr(xp, name),
    )
    return Replay({VALUE: traced.node})(place, arrays.__getitem__)[VALUE]
