"""Reads and writes vectors of any stored dtype, at any stride."""

import math
from typing import NamedTuple

from xploss._kernels.cpu.ir import Type, Value
from xploss._kernels.geometry import Step
from xploss._plan.stage import ITEM_SIZES, POSITION

_CACHE_LINE = 64
_HALF_EXPONENT_SHIFT = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = 2.0**-14


class Place(NamedTuple):
    """Where the lanes of a vector lie."""

    storage: str
    address: Value
    """The address of the first lane, or a vector with the address of each."""
    step: Step
    stride: Value
    lanes: int
    mask: Value | None = None

    def per_lane(self) -> Value:
        """The address of each lane."""
        if self.address.type.lanes:
            return self.address
        addresses = self.address.splat(self.lanes)
        indices = addresses.like(list(range(self.lanes)))
        return addresses + indices * self.stride.splat(self.lanes)

    @property
    def _addresses(self) -> Value:
        return self.per_lane() if self.step == "strided" else self.address

    def prefetch(self, distance: Value) -> None:
        """Prefetches one contiguous vector's worth of memory, `distance` bytes further on."""
        for offset in range(0, self.lanes * ITEM_SIZES[self.storage], _CACHE_LINE):
            self.address.function.prefetch(self.address + distance + offset)

    def read(self, dtype: str) -> Value:
        function = self.address.function
        if self.storage == POSITION:
            if self.step == "strided":
                return self.per_lane().to(dtype)
            first = self.address.to(dtype).splat(self.lanes)
            return first if self.step == "same" else first + list(range(self.lanes))
        raw = _raw_dtype(self.storage)
        if self.step == "same":
            value = function.load(Type(raw), self.address).splat(self.lanes)
        else:
            value = function.load(Type(raw, self.lanes), self._addresses, self.mask)
        if self.storage == "bool":
            value = value.to("bool")
        elif self.storage == "bfloat16":
            value = (value.to("int32", unsigned=True) << 16).view("float32")
        elif self.storage == "float16":
            value = _from_float16(value)
        return value.to(dtype, unsigned=self.storage.startswith("u"))

    def write(self, value: Value, streams: Value | None = None) -> None:
        """Stores a vector. If `streams` is true, a whole aligned vector goes past the caches."""
        if self.storage == "bfloat16":
            value = _to_bfloat16(value.to("float32"))
        elif self.storage == "float16":
            value = _to_float16(value.to("float32"))
        value = value.to(_raw_dtype(self.storage))
        if self.step == "same":
            value.function.store(value.lane(0), self.address)
        elif streams is None or self.step != "dense" or self.mask is not None:
            value.function.store(value, self._addresses, self.mask)
        else:
            streams &= (self.address & 15).compare("eq", 0)
            with value.function.only_if(streams):
                value.function.stream(value, self.address)
            with value.function.only_if(~streams):
                value.function.store(value, self.address)


def _raw_dtype(storage: str) -> str:
    return storage if storage in ("float32", "float64") else f"int{8 * ITEM_SIZES[storage]}"


# Where the CPU has no instruction for it, half precision is converted with integer code.


def _from_float16(half: Value) -> Value:
    if half.function.has_float16:
        return half.view("float16").to("float32")
    bits = half.to("int32", unsigned=True)
    magnitude = bits & 0x7FFF
    shift = (magnitude < 0x7C00).select(bits.like(_HALF_EXPONENT_SHIFT), 2 * _HALF_EXPONENT_SHIFT)
    normal = ((magnitude << 13) + shift).view("float32")
    value = (magnitude < 0x400).select(magnitude.to("float32") * 2.0**-24, normal)
    return (value.view("int32") | ((bits ^ magnitude) << 16)).view("float32")


def _round_off(bits: Value, dropped: int) -> Value:
    """Drops the lowest bits, rounding to nearest and ties to even."""
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _to_float16(x: Value) -> Value:
    if x.function.has_float16:
        return x.to("float16").view("int16")
    size = abs(x)
    normal = _round_off(size.at_most(65536.0).view("int32") - _HALF_EXPONENT_SHIFT, 13)
    # Just above 0.5, float32 numbers are as far apart as subnormal float16 numbers, so adding 0.5
    # does the rounding.
    subnormal = (size + 0.5).view("int32") & 0x7FF
    bits = x.is_nan.select(0x7E00, (size < _SMALLEST_NORMAL_HALF).select(subnormal, normal))
    return bits | ((x.view("int32") >> 16) & 0x8000)


def _to_bfloat16(x: Value) -> Value:
    return _round_off(x.is_nan.select(math.nan, x).view("int32"), 16)
