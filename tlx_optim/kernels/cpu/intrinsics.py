"""What generated kernels call: loads and stores at raw addresses, and a few exact operations."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from tlx_optim.ir.operations import nearest_bfloat16

_nearest_bfloat16 = njit(forceinline=True)(nearest_bfloat16)
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


def _accessors(kind: Any, stored: Any) -> tuple[Any, Any]:
    def element(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)

    @intrinsic
    def load(typing: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(element(builder, *args), align=1)

        return kind(types.int64, types.int64), emit

    @intrinsic
    def store(typing: Any, address: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.store(args[2], element(builder, *args[:2]), align=1)
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, kind), emit

    return load, store


load_float32, store_float32 = _accessors(types.float32, ir.FloatType())
load_float64, store_float64 = _accessors(types.float64, ir.DoubleType())
load_bits, store_bits = _accessors(types.uint16, _I16)
load_int8, store_int8 = _accessors(types.int8, ir.IntType(8))
load_uint8, store_uint8 = _accessors(types.uint8, ir.IntType(8))


@intrinsic
def _bits_of(typing: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda c, builder, s, args: builder.bitcast(args[0], _I32)


@intrinsic
def _float_of(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.uint32), emit


@intrinsic
def accumulate(typing: Any, total: Any, term: Any) -> Any:
    """An addition that may be reordered, so that a sum can use vector lanes. No other may."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc",))

    return types.float64(types.float64, types.float64), emit


@intrinsic
def take_next(typing: Any, counter: Any) -> Any:
    """Add one to `counter[0]` atomically, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    return a(types.boolean, a, a), lambda context, builder, signature, args: builder.select(*args)


@njit(forceinline=True)
def from_bfloat16(bits: Any) -> Any:
    return _float_of(np.uint32(np.uint32(bits) << 16))


@njit(forceinline=True)
def to_bfloat16(value: Any) -> Any:
    return select(value != value, np.uint16(0x7FC0), np.uint16(_nearest_bfloat16(_bits_of(value))))


# float16 is converted by hand: LLVM's own conversion needs a runtime library on some processors.
@njit(forceinline=True)
def from_float16(bits: Any) -> Any:
    magnitude = np.uint32(bits & 0x7FFF)
    normal = np.uint32((magnitude << 13) + ((127 - 15) << 23))
    special = np.uint32((magnitude << 13) | 0x7F800000)
    subnormal = _bits_of(np.float32(np.int32(magnitude)) * np.float32(2.0**-24))
    widened = select(magnitude >= 0x7C00, special, select(magnitude < 0x400, subnormal, normal))
    return _float_of(np.uint32(widened | ((np.uint32(bits) & 0x8000) << 16)))


@njit(forceinline=True)
def to_float16(value: Any) -> Any:
    size = abs(value)
    bits = _bits_of(size)
    normal = np.uint16((bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13)
    # Next to 0.5, a float32's last bit is worth 2**-24, so the addition does the rounding.
    subnormal = np.uint16(_bits_of(size + np.float32(0.5)) - 0x3F000000)
    magnitude = select(size < np.float32(2.0**-14), subnormal, normal)
    magnitude = select(size >= np.float32(65520), np.uint16(0x7C00), magnitude)
    magnitude = select(value != value, np.uint16(0x7E00), magnitude)
    return np.uint16(magnitude | ((_bits_of(value) >> 16) & 0x8000))
