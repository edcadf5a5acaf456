"""What generated kernels call for 8-bit slots: `ir/blocks.py`, run on LLVM's vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tlx_optim.ir import blocks
from tlx_optim.ir.blocks import BLOCK
from tlx_optim.ir.rounding import NOISE_RANGE

#: The values that go through all stages of an update together, in scratch memory.
TILE = 4 * BLOCK

_I8, _I32, _I64, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_TYPES = {"int32": _I32, "float32": _FLOAT}


def _operator(on_integers: str, on_floats: str, *sign: str) -> Callable[..., "_Value"]:
    def method(self: "_Value", other: Any) -> "_Value":
        build = getattr(self.builder, on_floats if self.element == _FLOAT else on_integers)
        return _Value(self.builder, build(*sign, *self.alike(self, other)))

    return method


@dataclass
class _Value:
    """A block as a vector, or a number for the whole block. Its operators add instructions."""

    builder: Any
    value: Any

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv", ""), _operator("urem", "")
    __lt__, __le__, __gt__ = (_operator("icmp_signed", "fcmp_ordered", x) for x in ("<", "<=", ">"))

    def __rtruediv__(self, other: float) -> "_Value":
        return _Value(self.builder, _FLOAT(other)) / self

    def __neg__(self) -> "_Value":
        negate = self.builder.fneg if self.element == _FLOAT else self.builder.neg
        return _Value(self.builder, negate(self.value))

    @property
    def is_block(self) -> bool:
        return isinstance(self.value.type, ir.VectorType)

    @property
    def element(self) -> Any:
        return self.value.type.element if self.is_block else self.value.type

    def alike(self, *operands: Any) -> list[Any]:
        """All as vectors, if one is. A Python number gets this value's type."""
        values = [x.value if isinstance(x, _Value) else self.element(x) for x in operands]
        if not any(isinstance(x.type, ir.VectorType) for x in values):
            return values
        return [x if isinstance(x.type, ir.VectorType) else self._repeated(x) for x in values]

    def converted(self, instruction: Callable[..., Any], element: Any) -> "_Value":
        kind = ir.VectorType(element, BLOCK) if self.is_block else element
        return _Value(self.builder, instruction(self.value, kind))

    def call(self, name: str, result: Any) -> "_Value":
        name = f"llvm.{name}.{f'v{BLOCK}' * self.is_block}{self.element.intrinsic_name}"
        kind = ir.FunctionType(result, [self.value.type])
        function = self.builder.module.declare_intrinsic(name, (), kind)
        return _Value(self.builder, self.builder.call(function, [self.value]))

    def _repeated(self, x: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, _I32(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(_I32, BLOCK)(None))


class _VectorOps(blocks.BlockOps):
    def apply(self, name: str, *operands: Any) -> _Value:
        x = operands[0]
        if name == "where":
            return _Value(x.builder, x.builder.select(*operands[1].alike(*operands)))
        if name == "abs":
            is_float = x.element == _FLOAT
            return x.call("fabs", x.value.type) if is_float else self.with_sign(x, x < 0)
        return self.apply(
            "where", x < operands[1] if name == "minimum" else x > operands[1], *operands
        )

    def cast(self, x: _Value, dtype: str) -> _Value:
        if x.element == _TYPES[dtype]:
            return x
        return x.converted(
            x.builder.fptosi if dtype == "int32" else x.builder.sitofp, _TYPES[dtype]
        )

    def reinterpret(self, x: _Value, dtype: str) -> _Value:
        return x.converted(x.builder.bitcast, _TYPES[dtype])

    def row_maxima(self, rows: _Value) -> _Value:
        return rows.call("vector.reduce.smax", _I32)

    def masked(self, condition: _Value, x: _Value) -> _Value:
        return self.apply("where", condition, x, 0)


def _block_at(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, ir.VectorType(element, BLOCK).as_pointer())


@intrinsic
def new_tile(typing: Any) -> Any:
    """The address of room for `TILE` float32 values, on the stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(_FLOAT, TILE))
        room.align = 64
        return builder.ptrtoint(room, _I64)

    return types.int64(), emit


def _decoder(dtype: str) -> Any:
    @intrinsic
    def decode(typing: Any, source: Any, scale: Any, target: Any) -> Any:
        """Write the values of the block of codes at `source` to `target`."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            stored = _Value(builder, builder.load(_block_at(builder, args[0], _I8), align=1))
            codes = stored.converted(builder.sext if dtype == "int8" else builder.zext, _I32)
            scale = _Value(builder, args[1])
            with builder.if_else((scale < 0.0).value, likely=True) as branches:
                for branch, function in zip(branches, (blocks.decode, blocks.decode_version_2)):
                    with branch:
                        values = function(_VectorOps(), codes, scale, dtype).value
                        builder.store(values, _block_at(builder, args[2], _FLOAT), align=64)
            return context.get_dummy_value()

        return types.none(types.int64, types.float32, types.int64), emit

    return decode


def _encoder(dtype: str) -> Any:
    @intrinsic
    def encode(typing: Any, source: Any, place: Any, offset: Any, target: Any) -> Any:
        """Write the codes of the block of values at `source` to `target`. Returns its scale."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = _Value(builder, builder.load(_block_at(builder, args[0], _FLOAT), align=64))
            noise = _Value(builder, builder.add(args[1], builder.fptosi(args[2], _I32)))
            codes, scale = blocks.encode(_VectorOps(), values, noise % NOISE_RANGE, dtype)
            stored = codes.converted(builder.trunc, _I8).value
            builder.store(stored, _block_at(builder, args[3], _I8), align=1)
            return scale.value

        return types.float32(types.int64, place, offset, types.int64), emit

    return encode


decode_int8, decode_uint8 = map(_decoder, ("int8", "uint8"))
encode_int8, encode_uint8 = map(_encoder, ("int8", "uint8"))
