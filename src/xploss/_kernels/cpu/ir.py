"""A small writer of LLVM IR in which values have Python's operators.

It writes text, in SSA form and with no fast-math flags. Every version of LLVM that llvmlite has
shipped reads this text alike, and it needs no optimiser before code generation.
"""

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

_SCALAR_TYPES = {
    "bool": "i1",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTEGER_PREDICATES = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}


class Type(NamedTuple):
    """A vector of `lanes` values, or a scalar if that is 0."""

    dtype: str
    lanes: int = 0

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def bits(self) -> int:
        return 1 if self.dtype == "bool" else np.dtype(self.dtype).itemsize * 8

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the name of an LLVM intrinsic, such as `v8f32`."""
        return f"v{self.lanes}" * bool(self.lanes) + f"{'f' if self.is_float else 'i'}{self.bits}"

    def of(self, dtype: str) -> "Type":
        return Type(dtype, self.lanes)

    def __str__(self) -> str:
        scalar = _SCALAR_TYPES[self.dtype]
        return f"<{self.lanes} x {scalar}>" if self.lanes else scalar


INDEX = Type("int64")
WORD = 8


def _arithmetic(on_floats: str, on_integers: str, *, swap: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        left, right = (self.like(other), self) if swap else (self, self.like(other))
        if self.type.dtype == "bool" and (wide := left.as_mask()) is not left:
            return method(wide, right.as_mask()).from_mask()
        instruction = on_floats if self.type.is_float else on_integers
        return self.function.emit(self.type, f"{instruction} {left}, {right.name}")

    return method


class Value:
    """A register or a constant. Python numbers in an expression take its type."""

    def __init__(self, function: "Function", type: Type, name: str) -> None:
        self.function = function
        self.type = type
        self.name = name
        self._mask: Value | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def as_mask(self) -> "Value":
        """Booleans in the form that the function combines and carries. See its `mask_dtype`."""
        if not (self.type.lanes and self.function.mask_dtype):
            return self
        wide = self.type.of(self.function.mask_dtype)
        return self._mask or self.function.emit(wide, f"sext {self} to {wide}")

    def from_mask(self) -> "Value":
        """The inverse of `as_mask`."""
        if self.type.dtype == "bool":
            return self
        booleans = self < 0
        booleans._mask = self
        return booleans

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")
    __and__, __or__ = _arithmetic("", "and"), _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")

    def __neg__(self) -> "Value":
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __lt__(self, other: Any) -> "Value":
        return self.compare("lt", other)

    def __le__(self, other: Any) -> "Value":
        return self.compare("le", other)

    def __gt__(self, other: Any) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Value":
        return self.like(other) <= self

    def compare(self, relation: str, other: Any) -> "Value":
        if self.type.is_float:
            instruction = "fcmp " + _FLOAT_PREDICATES[relation]
        else:
            instruction = "icmp " + _INTEGER_PREDICATES[relation]
        text = f"{instruction} {self}, {self.like(other).name}"
        return self.function.emit(self.type.of("bool"), text)

    @property
    def is_nan(self) -> "Value":
        return self.compare("ne", self)

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def select(self, if_true: Any, if_false: Any) -> "Value":
        model = if_true if isinstance(if_true, Value) else if_false
        text = f"select {self}, {model.like(if_true)}, {model.like(if_false)}"
        return self.function.emit(model.type, text)

    def at_least(self, bound: Any) -> "Value":
        """The larger of this value and `bound`, or this value if either is NaN."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Any) -> "Value":
        return (self > bound).select(bound, self)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        args = [self, *map(self.like, others)]
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", *args)

    def fma(self, factor: Any, addend: Any) -> "Value":
        """self * factor + addend, in one instruction where the CPU has one."""
        return self.intrinsic("fmuladd", factor, addend)

    def to(self, dtype: str, *, unsigned: bool = False) -> "Value":
        old, new = self.type, self.type.of(dtype)
        if old == new:
            return self
        if dtype == "bool":
            return self.compare("ne", 0)
        unsigned = unsigned or old.dtype == "bool"
        if old.is_float and not new.is_float:  # plain fptosi is undefined out of range
            return self.function.call(new, f"llvm.fptosi.sat.{new.suffix}.{old.suffix}", self)
        if old.is_float:
            instruction = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            instruction = "uitofp" if unsigned else "sitofp"
        else:
            instruction = "trunc" if new.bits < old.bits else "zext" if unsigned else "sext"
        return self.function.emit(new, f"{instruction} {self} to {new}")

    def view(self, dtype: str) -> "Value":
        new = self.type.of(dtype)
        return self.function.emit(new, f"bitcast {self} to {new}")

    def splat(self, lanes: int) -> "Value":
        return (
            self.function.constant(Type(self.type.dtype, 1), 0).insert(0, self).shuffle([0] * lanes)
        )

    def lane(self, index: "int | Value") -> "Value":
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.function.emit(Type(self.type.dtype), f"extractelement {self}, {position}")

    def insert(self, index: "int | Value", scalar: "Value") -> "Value":
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.function.emit(self.type, f"insertelement {self}, {scalar}, {position}")

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        order = self.function.constant(Type("int32", len(lanes)), list(lanes))
        text = f"shufflevector {self}, {other or self}, {order}"
        return self.function.emit(Type(self.type.dtype, len(lanes)), text)

    def halves(self) -> tuple["Value", "Value"]:
        half = self.type.lanes // 2
        return self.shuffle(range(half)), self.shuffle(range(half, 2 * half))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines all lanes, as a tree, into a scalar."""
        value = self
        while value.type.lanes > 1:
            value = combine(*value.halves())
        return value.lane(0)

    def any(self) -> "Value":
        return self._over_lanes("or", operator.or_)

    def all(self) -> "Value":
        return self._over_lanes("and", operator.and_)

    def _over_lanes(self, name: str, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        x = self
        if self.function.mask_dtype and self.type.lanes * Type(self.function.mask_dtype).bits > 256:
            x = combine(*self.as_mask().halves()).from_mask()
        return self.function.call(Type("bool"), f"llvm.vector.reduce.{name}.{x.type.suffix}", x)


Carried = Sequence[Value]


class Function:
    """An LLVM function being written. Its arguments, its result and all addresses are `i64`."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        *,
        has_float16: bool = False,
        mask_dtype: str | None = None,
    ) -> None:
        self.name = name
        self.mask_dtype = mask_dtype
        """For a CPU with no registers for masks, the integer type in which a comparison leaves its
        result. Booleans are combined in that type, or LLVM would pack and unpack them each time."""
        self.has_float16 = has_float16
        """Whether the CPU has instructions that convert to and from float16."""
        self.arguments = [Value(self, INDEX, f"%{argument}") for argument in arguments]
        self._header = f"define i64 @{name}({', '.join(map(str, self.arguments))}) nounwind #0"
        self.declarations: dict[str, str] = {}
        self._allocations: dict[str, str] = {}
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0

    def finish(self, result: Value | None = None) -> "Function":
        """Ends the function by returning `result`, or 0."""
        self._lines.append(f"ret {result or self.constant(INDEX, 0)}")
        return self

    def __str__(self) -> str:
        lines = [*self._allocations.values(), *self._lines]
        return "\n".join([self._header + " {", "entry:", *lines, "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, type: Type, instruction: str) -> Value:
        return Value(self, type, self._define(instruction))

    def _define(self, instruction: str) -> str:
        name = self._fresh("%v")
        self._lines.append(f"{name} = {instruction}")
        return name

    def constant(self, type: Type, value: Any) -> Value:
        """A number in every lane, or a list with one for each."""

        def literal(number: Any) -> str:
            if type.is_float:
                return "0x" + struct.pack(">d", np.dtype(type.dtype).type(number)).hex()
            return str(bool(number)).lower() if type.dtype == "bool" else str(int(number))

        if not type.lanes:
            return Value(self, type, literal(value))
        scalar = Type(type.dtype)
        if isinstance(value, list):
            return Value(self, type, "<" + ", ".join(f"{scalar} {literal(x)}" for x in value) + ">")
        # This shuffle repeats one number in every lane, and LLVM's parser folds it to a constant.
        # With each lane spelled out, constants would be most of the text.
        one = f"<1 x {scalar}> <{scalar} {literal(value)}>, <1 x {scalar}> undef"
        return Value(self, type, f"shufflevector ({one}, <{type.lanes} x i32> zeroinitializer)")

    def call(self, returns: Type | None, name: str, *args: Value | str) -> Value:
        """Calls an LLVM intrinsic or a C function. A string argument is IR, such as `"i32 1"`."""
        types = ", ".join(a.rsplit(" ", 1)[0] if isinstance(a, str) else str(a.type) for a in args)
        self.declarations[name] = f"declare {returns or 'void'} @{name}({types})"
        text = f"call {returns or 'void'} @{name}({', '.join(map(str, args))})"
        if returns is None:
            self._lines.append(text)
            return self.constant(INDEX, 0)
        return self.emit(returns, text)

    def invoke(self, callee: Value | int | str, *args: Value | int) -> Value:
        """Calls a function of integers, by its address or its name."""
        values = [x if isinstance(x, Value) else self.constant(INDEX, x) for x in args]
        if isinstance(callee, str):
            return self.call(INDEX, callee, *values)
        address = callee if isinstance(callee, Value) else self.constant(INDEX, callee)
        pointer = self._define(f"inttoptr {address} to {_function_pointer(len(args))}")
        return self.emit(INDEX, f"call i64 {pointer}({', '.join(map(str, values))})")

    def address_of(self, name: str, arguments: int) -> Value:
        """The address of a function of this module."""
        return self.emit(INDEX, f"ptrtoint {_function_pointer(arguments)} @{name} to i64")

    # Memory

    def stack(self, count: Value) -> "Words":
        """`count` new words on the stack.

        They stay allocated until the function returns, so this must not be used inside a loop.
        """
        pointer = self._define(f"alloca i64, {count}, align 8")
        return Words(self.emit(INDEX, f"ptrtoint i64* {pointer} to i64"))

    def words(self, values: Sequence[Value | int]) -> "Words":
        """Words on the stack that hold these values."""
        words = Words(self.allocate(WORD * len(values)))
        for index, value in enumerate(values):
            words.put(index, value)
        return words

    def allocate(self, size: int, name: str | None = None) -> Value:
        """The address of `size` bytes on the stack. Calls with the same `name` share them."""
        name = name or self._fresh("memory")
        self._allocations[name] = (
            f"%{name}.pointer = alloca i8, i64 {size}, align 64\n"
            f"%{name} = ptrtoint i8* %{name}.pointer to i64"
        )
        return Value(self, INDEX, f"%{name}")

    def _pointer(self, type: Type, address: Value) -> str:
        lanes = address.type.lanes
        pointer = f"<{lanes} x {Type(type.dtype)}*>" if lanes else f"{type}*"
        return f"{pointer} {self._define(f'inttoptr {address} to {pointer}')}"

    def _masked(self, contiguous: str, scattered: str, type: Type, address: Value) -> str:
        if address.type.lanes:
            return f"llvm.masked.{scattered}.{type.suffix}.v{type.lanes}p0{Type(type.dtype).suffix}"
        return f"llvm.masked.{contiguous}.{type.suffix}.p0{type.suffix}"

    def load(self, type: Type, address: Value, mask: Value | None = None) -> Value:
        """Reads from one address, or from one per lane.

        A lane outside `mask` touches no memory, and is 0.
        """
        pointer = self._pointer(type, address)
        if mask is None and not address.type.lanes:
            return self.emit(type, f"load {type}, {pointer}, align 1")
        mask = mask or self.constant(type.of("bool"), True)
        name = self._masked("load", "gather", type, address)
        return self.call(type, name, pointer, "i32 1", mask, self.constant(type, 0))

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        pointer = self._pointer(value.type, address)
        if mask is None and not address.type.lanes:
            self._lines.append(f"store {value}, {pointer}, align 1")
        else:
            mask = mask or self.constant(value.type.of("bool"), True)
            name = self._masked("store", "scatter", value.type, address)
            self.call(None, name, value, pointer, "i32 1", mask)

    def stream(self, value: Value, address: Value) -> None:
        """Stores a vector past the caches, at an address that is a multiple of 16.

        A `fence` must follow before another thread reads it.
        """
        pointer = self._pointer(value.type, address)
        self._lines.append(f"store {value}, {pointer}, align 16, !nontemporal !1")

    def fence(self) -> None:
        self._lines.append("fence seq_cst")

    def prefetch(self, address: Value) -> None:
        """Prefetches a cache line into every level of the cache. No address can make it fault."""
        pointer = self._pointer(Type("int8"), address)
        self.call(None, "llvm.prefetch.p0i8", pointer, "i32 0", "i32 3", "i32 1")

    def atomic(self, operation: str, address: Value, operand: Value | int) -> Value:
        """Applies `add`, `or` or `xchg` to a word that threads share, and returns what it held."""
        pointer = self._pointer(INDEX, address)
        return self.emit(INDEX, f"atomicrmw {operation} {pointer}, {address.like(operand)} acq_rel")

    def atomic_load(self, address: Value) -> Value:
        return self.emit(
            INDEX, f"load atomic i64, {self._pointer(INDEX, address)} acquire, align 8"
        )

    # Control flow. SSA values cannot be reassigned, so a body takes the values that it changes as
    # `carried`, and returns their new values.

    def _start(self, block: str) -> None:
        self._block = block
        self._lines.append(f"{block}:")

    def repeat(
        self,
        carried: Carried,
        condition: Callable[[Carried], Value],
        body: Callable[[Carried], Carried],
    ) -> Carried:
        """A while loop."""
        before, head, inside, after = (
            self._block,
            *(self._fresh(n) for n in ("head", "body", "end")),
        )
        self._lines.append(f"br label %{head}")
        self._start(head)
        first_phi = len(self._lines)
        current = [self.emit(v.type, f"phi {v.type} [{v.name}, %{before}]") for v in carried]
        self._lines.append(f"br {condition(current)}, label %{inside}, label %{after}")
        self._start(inside)
        for line, value in enumerate(body(current), first_phi):
            self._lines[line] += f", [{value.name}, %{self._block}]"
        self._lines.append(f"br label %{head}")
        self._start(after)
        return current

    def loop(
        self,
        start: Value | int,
        stop: Value,
        carried: Carried,
        body: Callable[[Value, Carried], Carried],
        step: Value | int = 1,
    ) -> Carried:
        """A loop over `range(start, stop, step)`."""

        def advance(state: Carried) -> Carried:
            updated = body(state[0], state[1:])
            return [state[0] + step, *updated]

        return self.repeat([stop.like(start), *carried], lambda state: state[0] < stop, advance)[1:]

    def each(self, count: Value, body: Callable[[Value], object]) -> None:
        """A loop over `range(count)` that carries nothing."""

        def step(index: Value, _: Carried) -> Carried:
            body(index)
            return []

        self.loop(0, count, [], step)

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        """A `with` block whose instructions run only if the condition holds."""
        inside, after = self._fresh("then"), self._fresh("end")
        self._lines.append(f"br {condition}, label %{inside}, label %{after}")
        self._start(inside)
        yield
        self._lines.append(f"br label %{after}")
        self._start(after)

    def when(
        self, condition: Value, carried: Carried, body: Callable[[Carried], Carried]
    ) -> Carried:
        before = self._block
        with self.only_if(condition):
            changed, last = body(carried), self._block
        return [
            self.emit(old.type, f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{last}]")
            for old, new in zip(carried, changed, strict=True)
        ]

    def choose(
        self, condition: Value, usual: Callable[[], Value], rare: Callable[[], Value]
    ) -> Value:
        """Runs `usual` if the condition holds, and otherwise `rare`."""
        return self.choose_many(condition, lambda: [usual()], lambda: [rare()])[0]

    def choose_many(
        self, condition: Value, usual: Callable[[], Carried], rare: Callable[[], Carried]
    ) -> Carried:
        then, otherwise, after = (self._fresh(n) for n in ("then", "else", "end"))
        self._lines.append(f"br {condition}, label %{then}, label %{otherwise}, !prof !0")
        sources = []
        for block, body in ((then, usual), (otherwise, rare)):
            self._start(block)
            results = body()
            sources.append([f"[{x.name}, %{self._block}]" for x in results])
            self._lines.append(f"br label %{after}")
        self._start(after)
        pairs = zip(results, *sources, strict=True)
        return [self.emit(x.type, f"phi {x.type} {one}, {other}") for x, one, other in pairs]


def _function_pointer(arguments: int) -> str:
    return f"i64 ({', '.join(['i64'] * arguments)})*"


def module_text(functions: Sequence[Function]) -> str:
    """The IR of finished functions, which may call each other by name."""
    declarations = {name: line for f in functions for name, line in f.declarations.items()}
    for function in functions:
        declarations.pop(function.name, None)
    # Without this, x86 splits each 512-bit vector in two.
    attributes = 'attributes #0 = { "min-legal-vector-width"="512" }'
    metadata = ['!0 = !{!"branch_weights", i32 1000, i32 1}', "!1 = !{i32 1}"]
    return "\n".join([*declarations.values(), *map(str, functions), attributes, *metadata])


class Words:
    """An array of 64-bit words at the address `base`. The first few can be indexed by `names`."""

    def __init__(self, base: Value, names: Sequence[str] = ()) -> None:
        self.base = base
        self._names = names

    @property
    def rest(self) -> "Words":
        """The words after the named ones."""
        return Words(self.address(len(self._names)))

    def address(self, word: Value | int | str) -> Value:
        return self.base + (self._names.index(word) if isinstance(word, str) else word) * WORD

    def __getitem__(self, word: Value | int | str) -> Value:
        return self.base.function.load(INDEX, self.address(word))

    def put(self, word: Value | int | str, value: Value | int) -> None:
        self.base.function.store(self.base.like(value), self.address(word))
