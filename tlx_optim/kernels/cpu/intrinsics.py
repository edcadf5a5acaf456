"""What generated kernels call: loads and stores at raw addresses, rounding, and exact operations.

Numba calls an `@intrinsic` with the types of its arguments. It returns a signature, and a function
that adds the LLVM instructions.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.types import Type
from numba.extending import intrinsic

from tlx_optim.common.aliases import Number
from tlx_optim.ir.operations import nearest_bfloat16
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR

#: What an `@intrinsic` returns.
Lowering: TypeAlias = tuple[Any, Callable[..., ir.Value]]

_nearest_bfloat16 = njit(forceinline=True)(nearest_bfloat16)
_I16, _I32, _I64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def lowering(signature: object, emit: Callable[..., ir.Value]) -> Lowering:
    """`emit(builder, *arguments)` adds the instructions, and returns the result or None."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def _accessors(kind: Type, stored: ir.Type) -> tuple[Callable[..., Number], Callable[..., None]]:
    def element(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)

    @intrinsic
    def load(typing: object, address: Type, index: Type) -> Lowering:
        def emit(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
            return builder.load(element(builder, address, index), align=1)

        return lowering(kind(types.int64, types.int64), emit)

    @intrinsic
    def store(typing: object, address: Type, index: Type, value: Type) -> Lowering:
        def emit(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, x: ir.Value) -> None:
            builder.store(x, element(builder, address, index), align=1)

        return lowering(types.none(types.int64, types.int64, kind), emit)

    return load, store


load_float32, store_float32 = _accessors(types.float32, _FLOAT)
load_float64, store_float64 = _accessors(types.float64, ir.DoubleType())
load_bits, store_bits = _accessors(types.uint16, _I16)
load_int8, store_int8 = _accessors(types.int8, ir.IntType(8))
load_uint8, store_uint8 = _accessors(types.uint8, ir.IntType(8))


@intrinsic
def _bits_of(typing: object, value: Type) -> Lowering:
    return lowering(types.uint32(types.float32), lambda builder, x: builder.bitcast(x, _I32))


@intrinsic
def _float_of(typing: object, bits: Type) -> Lowering:
    return lowering(types.float32(types.uint32), lambda builder, x: builder.bitcast(x, _FLOAT))


@intrinsic
def accumulate(typing: object, total: Type, term: Type) -> Lowering:
    """The only addition that LLVM may reorder, so that a sum can use vector lanes."""
    signature = types.float64(types.float64, types.float64)
    return lowering(signature, lambda builder, a, b: builder.fadd(a, b, flags=("reassoc",)))


@intrinsic
def take_next(typing: object, counter: Type) -> Lowering:
    """Add one to `counter[0]` atomically, and return what it held."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def select(typing: object, condition: Type, a: Type, b: Type) -> Lowering:
    return lowering(a(types.boolean, a, a), ir.IRBuilder.select)


# The noise of `ir/rounding.py`, in integers of 32 bits. Numba's own arithmetic would have 64.


@intrinsic
def place(typing: object, index: Type) -> Lowering:
    def emit(builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
        return builder.mul(builder.trunc(index, _I32), _I32(PLACE_FACTOR))

    return lowering(types.int32(types.int64), emit)


@intrinsic
def next_place(typing: object, last: Type) -> Lowering:
    """`place` of the next index. As a running sum, it is one addition for a whole vector."""
    return lowering(last(last), lambda builder, x: builder.add(x, _I32(PLACE_FACTOR)))


@intrinsic
def noise(typing: object, place: Type, offset: Type) -> Lowering:
    def emit(builder: ir.IRBuilder, place: ir.Value, offset: ir.Value) -> ir.Value:
        total = builder.add(place, builder.fptosi(offset, _I32))
        return builder.sitofp(builder.and_(total, _I32(NOISE_RANGE - 1)), offset.type)

    return lowering(offset(types.int32, offset), emit)


@intrinsic
def round_with_noise(typing: object, value: Type, noise: Type) -> Lowering:
    """Round to bfloat16: the noise is added to the bits that are then cut off."""

    def emit(builder: ir.IRBuilder, x: ir.Value, noise: ir.Value) -> ir.Value:
        bits = builder.add(builder.bitcast(x, _I32), builder.fptosi(noise, _I32))
        bits = builder.select(builder.fcmp_unordered("uno", x, x), _I32(0x7FC00000), bits)
        return builder.bitcast(builder.and_(bits, _I32(-NOISE_RANGE)), _FLOAT)

    return lowering(types.float32(types.float32, noise), emit)


@intrinsic
def upper_bits(typing: object, value: Type) -> Lowering:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return builder.trunc(builder.lshr(builder.bitcast(x, _I32), _I32(16)), _I16)

    return lowering(types.uint16(types.float32), emit)


@njit(forceinline=True)
def from_bfloat16(bits: Number) -> Number:
    return _float_of(np.uint32(np.uint32(bits) << 16))


@njit(forceinline=True)
def to_bfloat16(value: Number) -> Number:
    return select(value != value, np.uint16(0x7FC0), np.uint16(_nearest_bfloat16(_bits_of(value))))


# float16 is converted by hand: LLVM's own conversion needs a runtime library on some processors.
@njit(forceinline=True)
def from_float16(bits: Number) -> Number:
    magnitude = np.uint32(bits & 0x7FFF)
    normal = np.uint32((magnitude << 13) + ((127 - 15) << 23))
    special = np.uint32((magnitude << 13) | 0x7F800000)
    subnormal = _bits_of(np.float32(np.int32(magnitude)) * np.float32(2.0**-24))
    widened = select(magnitude >= 0x7C00, special, select(magnitude < 0x400, subnormal, normal))
    return _float_of(np.uint32(widened | ((np.uint32(bits) & 0x8000) << 16)))


@njit(forceinline=True)
def to_float16(value: Number) -> Number:
    size = abs(value)
    bits = _bits_of(size)
    normal = np.uint16((bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13)
    # Next to 0.5, a float32's last bit is worth 2**-24, so the addition does the rounding.
    subnormal = np.uint16(_bits_of(size + np.float32(0.5)) - 0x3F000000)
    magnitude = select(size < np.float32(2.0**-14), subnormal, normal)
    magnitude = select(size >= np.float32(65520), np.uint16(0x7C00), magnitude)
    magnitude = select(value != value, np.uint16(0x7E00), magnitude)
    return np.uint16(magnitude | ((_bits_of(value) >> 16) & 0x8000))
