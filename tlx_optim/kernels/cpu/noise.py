"""What generated kernels call to round stochastically. Numba's own integers have 64 bits."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR

_I16, _I32, _I64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


@intrinsic
def place(typing: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.mul(builder.trunc(args[0], _I32), _I32(PLACE_FACTOR))

    return types.int32(types.int64), emit


@intrinsic
def next_place(typing: Any, last: Any) -> Any:
    """As a running sum, it takes one addition for all the lanes of a vector."""
    return last(last), lambda c, builder, s, args: builder.add(args[0], _I32(PLACE_FACTOR))


@intrinsic
def noise(typing: Any, place: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = builder.add(args[0], builder.fptosi(args[1], _I32))
        return builder.sitofp(builder.and_(total, _I32(NOISE_RANGE - 1)), args[1].type)

    return offset(types.int32, offset), emit


@intrinsic
def round_with_noise(typing: Any, value: Any, noise: Any) -> Any:
    """To bfloat16: the noise goes into the bits that are then cut off."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, added = args[0], builder.fptosi(args[1], _I32)
        bits = builder.add(builder.bitcast(x, _I32), added)
        bits = builder.select(builder.fcmp_unordered("uno", x, x), _I32(0x7FC00000), bits)
        return builder.bitcast(builder.and_(bits, _I32(-NOISE_RANGE)), _FLOAT)

    return types.float32(types.float32, noise), emit


@intrinsic
def upper_bits(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.trunc(builder.lshr(builder.bitcast(args[0], _I32), _I32(16)), _I16)

    return types.uint16(types.float32), emit
