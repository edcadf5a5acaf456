"""What generated kernels call for 8-bit slots. Each works on a whole block, in explicit vectors.

Left to itself, LLVM would find a maximum of floats one value at a time.
"""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tlx_optim.ir.blocks import BLOCK, LEAST_SCALE, MOST_SCALE, codes_of
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR

#: The values that go through all stages of an update together, in scratch memory.
TILE = 4 * BLOCK
_LANES = 32

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


@dataclass
class _Lanes:
    """A vector, with operators that add instructions."""

    builder: Any
    value: Any

    def __add__(self, other: "_Lanes") -> "_Lanes":
        return self._with(self.builder.fadd(self.value, other.value))

    def __mul__(self, other: "_Lanes") -> "_Lanes":
        return self._with(self.builder.fmul(self.value, other.value))

    def __lt__(self, other: "_Lanes") -> "_Lanes":
        return self._with(self.builder.fcmp_ordered("<", self.value, other.value))

    def __neg__(self) -> "_Lanes":
        return self._with(self.builder.fneg(self.value))

    def __abs__(self) -> "_Lanes":
        return self._call("fabs")

    def sqrt(self) -> "_Lanes":
        return self._call("sqrt")

    def where(self, a: "_Lanes", b: "_Lanes") -> "_Lanes":
        return self._with(self.builder.select(self.value, a.value, b.value))

    def larger(self, other: "_Lanes") -> "_Lanes":
        """`other` where this is a NaN."""
        return (other < self).where(self, other)

    def shuffled(self, lanes: Any) -> "_Lanes":
        order = ir.VectorType(_I32, len(lanes))(list(lanes))
        return self._with(self.builder.shuffle_vector(self.value, self.value, order))

    def _call(self, name: str) -> "_Lanes":
        kind = self.value.type
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = self.builder.module.declare_intrinsic(name, (), ir.FunctionType(kind, [kind]))
        return self._with(self.builder.call(function, [self.value]))

    def _with(self, value: Any) -> "_Lanes":
        return _Lanes(self.builder, value)


def _repeated(builder: Any, value: Any) -> _Lanes:
    one = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _I32(0))
    return _Lanes(builder, one).shuffled([0] * _LANES)


def _vectors(builder: Any, address: Any, first: Any, element: Any) -> list[Any]:
    """Pointers to the vectors of the block that starts at the index `first`."""
    start = builder.gep(builder.inttoptr(address, element.as_pointer()), [first])
    start = builder.bitcast(start, ir.VectorType(element, _LANES).as_pointer())
    return [builder.gep(start, [_I64(number)]) for number in range(BLOCK // _LANES)]


def _block(builder: Any, tile: Any, first: Any, element: Any) -> list[_Lanes]:
    pointers = _vectors(builder, tile, first, element)
    return [_Lanes(builder, builder.load(pointer, align=1)) for pointer in pointers]


@intrinsic
def new_tile(typing: Any, like: Any) -> Any:
    """The address of room for `TILE` numbers, on the stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(args[0].type, TILE))
        room.align = 64
        return builder.ptrtoint(room, _I64)

    return types.int64(like), emit


@intrinsic
def fill_block(typing: Any, tile: Any, first: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for pointer in _vectors(builder, args[0], args[1], args[2].type):
            builder.store(_repeated(builder, args[2]).value, pointer, align=1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, value), emit


@intrinsic
def block_scale(typing: Any, tile: Any, first: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = args[2].type
        peak = _repeated(builder, element(LEAST_SCALE))
        for vector in _block(builder, args[0], args[1], element):
            peak = abs(vector).larger(peak)
        while half := peak.value.type.count // 2:
            peak = peak.shuffled(range(half)).larger(peak.shuffled(range(half, 2 * half)))
        found, most = builder.extract_element(peak.value, _I32(0)), element(MOST_SCALE)
        return builder.select(builder.fcmp_ordered("<", found, most), found, most)

    return like(types.int64, types.int64, like), emit


def _encoder(dtype: str) -> Any:
    @intrinsic
    def encode(
        typing: Any, target: Any, tile: Any, first: Any, inverse: Any, place: Any, offset: Any
    ) -> Any:
        """Write a block's codes at `target`. `place` is that of its first value."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            target, tile, first, inverse, place, offset = args
            floats, integers = (ir.VectorType(x, _LANES) for x in (inverse.type, _I32))
            start = _repeated(builder, builder.add(place, builder.fptosi(offset, _I32))).value
            ops = SimpleNamespace(sqrt=_Lanes.sqrt, where=_Lanes.where)
            encode = partial(
                codes_of,
                ops,
                dtype=dtype,
                number=lambda x: _Lanes(builder, floats([float(x)] * _LANES)),
            )
            vectors = _block(builder, tile, first, inverse.type)
            for number, pointer in enumerate(_vectors(builder, target, _I64(0), _I8)):
                steps = [(number * _LANES + lane) * PLACE_FACTOR for lane in range(_LANES)]
                noise = builder.and_(
                    builder.add(start, integers(steps)), integers([NOISE_RANGE - 1] * _LANES)
                )
                shares = vectors[number] * _repeated(builder, inverse)
                codes = encode(shares, _Lanes(builder, builder.sitofp(noise, floats)))
                narrow = builder.fptosi if dtype == "int8" else builder.fptoui
                builder.store(narrow(codes.value, ir.VectorType(_I8, _LANES)), pointer, align=1)
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, types.int64, inverse, place, offset), emit

    return encode


encode_int8, encode_uint8 = map(_encoder, ("int8", "uint8"))
