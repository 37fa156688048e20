"""An array API namespace whose arrays record a graph instead of holding numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from xploss._graph.nodes import FormulaError, Graph, Level, Node, NotFusableError
from xploss._graph.operations import OPERATIONS
from xploss._graph.primitives import STANDARD, Output, primitive
from xploss.typing import Array

_PROMOTION_ORDER = ("bool", "int32", "int64", "float32", "float64", "float128")
_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_INTEGER_ARITHMETIC = frozenset({"add", "sub", "mul", "neg"})
_IDENTITIES = {"mul": 1, "and": True, "or": False}
_LARGEST_UNROLLED_POWER = 4

READS_A_TRAINED_TENSOR = (
    "reads a tensor that needs a gradient, but whatever is not an input or a field is a constant. "
    "Declare it with xploss.param, or detach it."
)
FORGETS_KEEPDIMS = "drops the row's axis. Reduce a row with axis=-1, keepdims=True."

_OPS = {operation.standard: op for op, operation in OPERATIONS.items()}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "positive": operator.pos,
    "pow": operator.pow,
    "remainder": operator.mod,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_xor": operator.xor,
}


def _operator(op: str, *, swap: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return self.xp.apply(op, other, self) if swap else self.xp.apply(op, self, other)

    return method


class Symbol:
    """Stands for an array while a program is traced."""

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the methods below
    device = None

    def __init__(self, xp: "SymbolicNamespace", node: Node) -> None:
        self.xp = xp
        self.node = node
        self.dtype = node.dtype

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("ne")
    __rpow__ = _operator("pow", swap=True)

    def __pos__(self) -> "Symbol":
        return self

    def __neg__(self) -> "Symbol":
        return self.xp.apply("neg", self)

    def __abs__(self) -> "Symbol":
        return self.xp.apply("abs", self)

    def __invert__(self) -> "Symbol":
        return self.xp.apply("not", self)

    def __pow__(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, Symbol) and _is_number(exponent):
            exponent = exponent.node.detail
        if isinstance(exponent, int | float):
            if exponent == 0.5:
                return self.xp.apply("sqrt", self)
            if exponent == -1:
                return 1 / self
            if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
                return self if exponent == 1 else self ** (exponent - 1) * self
        return self.xp.apply("pow", self, exponent)

    def __mod__(self, divisor: Any) -> "Symbol":
        rest = self.xp.apply("fmod", self, divisor)
        return self.xp.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)

    @property
    def shape(self) -> "SymbolicShape":
        return SymbolicShape(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> "SymbolicNamespace":
        return self.xp

    def __bool__(self) -> NoReturn:
        raise NotFusableError("the formula branches on the value of an array or a parameter")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotFusableError("the formula calls NumPy directly instead of xp")


def _is_number(x: Symbol) -> bool:
    """Whether `x` is one constant for all units."""
    return x.node.op == "constant" and x.node.level == Level.UNIFORM


class SymbolicShape:
    """A shape of which only the length of a row can be asked."""

    def __init__(self, like: Symbol) -> None:
        self.like = like

    def __getitem__(self, axis: int) -> Symbol | int:
        xp = self.like.xp
        if axis != -1 or not xp.row_rank:
            raise NotFusableError("the formula depends on the shape of its input")
        return xp.length if self.like.node.level == Level.ELEMENT else 1


class SymbolicNamespace:
    """The elementwise functions of the standard, and its reductions along the last axis."""

    inf, nan, pi, e = math.inf, math.nan, math.pi, math.e
    bool, int32, int64, float32, float64 = _PROMOTION_ORDER[:5]

    def __init__(self, dtype: str, row_rank: int, graph: Graph | None = None) -> None:
        self.graph = graph or Graph()
        self._calls: dict[tuple[primitive, tuple[Node, ...]], Array] = {}
        self._float = dtype
        self.row_rank = row_rank
        self.length = self.symbol("length", (), dtype, Level.UNIFORM)

    def symbol(
        self, op: str, args: tuple[Symbol, ...], dtype: str, level: Level, detail: Any = None
    ) -> Symbol:
        if dtype not in _PROMOTION_ORDER:
            raise NotFusableError(f"kernels do not compute in {dtype}")
        nodes = tuple(arg.node for arg in args)
        return Symbol(self, self.graph.node(op, nodes, dtype, level, detail))

    def operand(self, name: str, dtype: str, level: Level) -> Symbol:
        return self.symbol("operand", (), dtype, level, name)

    def apply(self, op: str, *args: Any) -> Symbol:
        """An elementwise operation, with its arguments promoted to one dtype."""
        dtype = self.result_type(*args)
        if op in ("and", "or", "not"):
            if dtype != "bool":
                raise NotFusableError("the formula uses a bitwise operation on numbers")
        elif op in ("abs", "floor", "rint") and dtype.startswith("int"):
            return self.where(args[0] < 0, -args[0], args[0]) if op == "abs" else args[0]
        elif op in ("fmod", "pow") and dtype.startswith("int"):
            raise NotFusableError("the formula takes a remainder or a power of integers")
        elif op not in _COMPARISONS and not dtype.startswith("float"):
            stays_integer = op in _INTEGER_ARITHMETIC and dtype != "bool"
            dtype = dtype if stays_integer else self._float
        symbols = tuple(self.asarray(arg, dtype=dtype) for arg in args)
        level = max(symbol.node.level for symbol in symbols)
        result = "bool" if op in _COMPARISONS else dtype
        compute = OPERATIONS[op].operator
        if compute and all(symbol.node.op == "constant" for symbol in symbols):
            with np.errstate(all="ignore"):
                value = compute(*(np.array(symbol.node.detail, dtype) for symbol in symbols))
            return self._constant(value, result, level)
        for known, other in (symbols, symbols[::-1]) if op in _IDENTITIES else ():
            is_identity = known.node.op == "constant" and known.node.detail == _IDENTITIES[op]
            if is_identity and other.node.level == level:
                return other
        if op == "neg" and symbols[0].node.op == "neg":
            return Symbol(self, symbols[0].node.args[0])
        return self.symbol(op, symbols, result, level)

    def record_primitive(self, function: primitive, inputs: tuple[Array, ...]) -> Array:
        inputs = tuple(map(self.asarray, inputs))
        key = (function, tuple(x.node for x in inputs))
        if key not in self._calls:
            result = function.function(self, *inputs)
            outputs = tuple(
                self.symbol("primitive", inputs, x.dtype, x.node.level, Output(function, i, x.node))
                for i, x in enumerate(result if isinstance(result, tuple) else [result])
            )
            self._calls[key] = outputs if isinstance(result, tuple) else outputs[0]
        return self._calls[key]

    def _call_standard(self, function: primitive, *args: Any) -> Symbol:
        dtype = self.result_type(*args)
        return function(self, *(self.asarray(arg, dtype=dtype) for arg in args))

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name in _OPERATORS:
            return _OPERATORS[name]
        if name in _OPS:
            return partial(self.apply, _OPS[name])
        if name in STANDARD:
            return partial(self._call_standard, STANDARD[name])
        raise NotFusableError(f"the formula uses xp.{name}, which has no fused form")

    # Data types and creation

    def result_type(self, *args: Any) -> str:
        dtypes = [arg.dtype if isinstance(arg, Symbol) else arg for arg in args]
        dtype = max(
            (d for d in dtypes if isinstance(d, str)), key=_PROMOTION_ORDER.index, default="bool"
        )
        scalars = [d for d in dtypes if not isinstance(d, str | bool)]
        if dtype.startswith("float") or not scalars:
            return dtype
        if dtype.startswith("int") and all(isinstance(scalar, int) for scalar in scalars):
            return dtype
        return self._float

    def finfo(self, dtype: Any) -> Any:
        return np.finfo(self.result_type(dtype))

    def asarray(self, x: Any, *, dtype: str | None = None, device: None = None) -> Symbol:
        if not isinstance(x, Symbol):
            return self._constant(x, dtype or self.result_type(x), Level.UNIFORM)
        if dtype in (None, x.dtype):
            return x
        if x.node.op == "constant" and x.dtype == "bool":
            return self._constant(x.node.detail, str(dtype), x.node.level)
        return self.symbol("cast", (x,), str(dtype), x.node.level)

    def astype(self, x: Symbol, dtype: str, *, copy: Any = True) -> Symbol:
        return self.asarray(x, dtype=dtype)

    def full_like(self, x: Symbol, fill_value: Any, *, dtype: str | None = None) -> Symbol:
        return self._constant(fill_value, dtype or x.dtype, x.node.level)

    def zeros_like(self, x: Symbol, *, dtype: str | None = None) -> Symbol:
        return self.full_like(x, 0, dtype=dtype)

    def ones_like(self, x: Symbol, *, dtype: str | None = None) -> Symbol:
        return self.full_like(x, 1, dtype=dtype)

    def _constant(self, value: Any, dtype: str, level: Level) -> Symbol:
        if getattr(value, "requires_grad", False) or hasattr(value, "primal"):  # torch, JAX
            raise FormulaError(READS_A_TRAINED_TENSOR)
        if not isinstance(value, int | float | np.generic | np.ndarray) or np.ndim(value):
            raise NotFusableError("the formula uses an array that is not an input or a parameter")
        with np.errstate(over="ignore"):
            return self.symbol("constant", (), dtype, level, np.array(value, dtype).item())

    # Elementwise functions that are made of others

    def where(self, condition: Symbol, x: Any, y: Any) -> Symbol:
        dtype = self.result_type(x, y)
        args = (
            self.asarray(condition, dtype="bool"),
            self.asarray(x, dtype=dtype),
            self.asarray(y, dtype=dtype),
        )
        if _is_number(args[0]):
            chosen, other = args[1:] if args[0].node.detail else args[:0:-1]
            if chosen.node.level >= other.node.level:
                return chosen
        return self.symbol("where", args, dtype, max(arg.node.level for arg in args))

    def clip(self, x: Symbol, min: Any = None, max: Any = None) -> Symbol:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def isnan(self, x: Any) -> Any:
        return x != x

    def isinf(self, x: Symbol) -> Symbol:
        return abs(x) == math.inf

    def isfinite(self, x: Symbol) -> Symbol:
        return abs(x) < math.inf

    def signbit(self, x: Symbol) -> Symbol:
        return self.apply("copysign", 1.0, x) < 0

    def square(self, x: Symbol) -> Symbol:
        return x * x

    def reciprocal(self, x: Symbol) -> Symbol:
        return 1 / x

    def ceil(self, x: Symbol) -> Symbol:
        return -self.apply("floor", -x)

    def trunc(self, x: Symbol) -> Symbol:
        return self.apply("copysign", self.apply("floor", abs(x)), x)

    # Along a row

    def _reduce(self, op: str, x: Symbol, axis: Any = None, keepdims: Any = False) -> Symbol:
        if axis != -1 or not self.row_rank:
            raise NotFusableError("the formula reduces other than with axis=-1, keepdims=True")
        if not keepdims:
            raise FormulaError(FORGETS_KEEPDIMS)
        if x.node.level != Level.ELEMENT:
            return x
        if op == "sum" and x.node.op == "constant":
            return x.node.detail * self.length
        return self.symbol(op, (x,), x.dtype, Level.UNIT)

    def sum(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("sum", self._floating(x), **options)

    def mean(self, x: Symbol, **options: Any) -> Symbol:
        return self.sum(x, **options) / x.shape[-1]

    def max(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("max", self._floating(x), **options)

    def min(self, x: Symbol, **options: Any) -> Symbol:
        return -self.max(-x, **options)

    def any(self, x: Symbol, **options: Any) -> Symbol:
        return self._reduce("any", self.astype(x, "bool"), **options)

    def all(self, x: Symbol, **options: Any) -> Symbol:
        return ~self.any(~self.astype(x, "bool"), **options)

    def reduce_over(self, op: str, x: Any, name: str) -> Symbol:
        """Records `op`, one of `NAMED_REDUCTIONS`, over the axes that have this name."""
        row = self._constant(1, self._float, Level.ELEMENT)
        return self.symbol(op, (row * x,), self._float, Level.ELEMENT, name)

    def along(self, name: str) -> "_Along":
        """A view of this namespace that reduces along one of a loss's `named_axes`, not the row."""
        return _Along(self, name)

    def broadcast_arrays(self, *arrays: Symbol) -> list[Symbol]:
        widest = max(arrays, key=lambda x: x.node.level)
        return [self.spread(x, widest) for x in arrays]

    def spread(self, x: Symbol, like: Symbol) -> Symbol:
        """`x`, broadcast to vary at least as often as `like`."""
        if x.node.level >= like.node.level:
            return x
        ones = self.ones_like(like, dtype=x.dtype)
        return x & ones if x.dtype == "bool" else x * ones

    def take_along_axis(self, x: Symbol, indices: Symbol, *, axis: int = -1) -> Symbol:
        if axis != -1 or self.row_rank != 1 or indices.node.level != Level.UNIT:
            raise NotFusableError("the formula takes other than one element of each row")
        return self.symbol("pick", (x, indices), x.dtype, Level.UNIT)

    def _floating(self, x: Symbol) -> Symbol:
        if not x.dtype.startswith("float"):
            raise NotFusableError(f"the formula reduces {x.dtype} values")
        return x


class _Along:
    """A namespace whose `sum` and `max` reduce over named axes."""

    record_primitive = None  # a recorded primitive would be taken to work along the whole row

    def __init__(self, xp: SymbolicNamespace, name: str) -> None:
        self._xp = xp
        self.sum = lambda x, **_: xp.reduce_over("sum_over", x, name)
        self.max = lambda x, **_: xp.reduce_over("max_over", x, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)
