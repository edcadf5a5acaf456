"""What generated kernels call for 8-bit slots: `ir/blocks.py`, run on LLVM's vectors.

Each call takes a tile of blocks. What is worked out once for a block, such as its scale, is then
one vector for the whole tile, and no block waits for the end of another's long chain of steps.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types import Type
from numba.extending import intrinsic

from tlx_optim.ir import blocks
from tlx_optim.ir.blocks import BLOCK
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR
from tlx_optim.kernels.cpu.intrinsics import Lowering, lowering

#: With more blocks, the scratch memory of Adam would not fit the first cache.
_BLOCKS = 8
#: A row is folded to this many lanes on its own, and the rest of the way with the others.
_LANES = 8
#: The values that go through all stages of an update together, in scratch memory.
TILE = _BLOCKS * BLOCK

_I8, _I32, _I64, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_TYPES = {"int32": _I32, "float32": _FLOAT}
_ZEROS = ir.VectorType(_FLOAT, BLOCK)(0.0)


def _operator(on_integers: str, on_floats: str, *sign: str) -> Callable[..., "_Value"]:
    def method(self: "_Value", *others: Any) -> "_Value":
        build = getattr(self.builder, on_floats if self.element == _FLOAT else on_integers)
        return self.computed(partial(build, *sign), self, *others)

    return method


@dataclass
class _Value:
    """A tile's rows, or a column with a value for each. Its operators add LLVM instructions."""

    builder: ir.IRBuilder
    element: ir.Type
    #: A column's vector.
    column: ir.Value = None
    #: For rows: adds the instructions that give one of them, inside a loop over the blocks.
    row: Any = None

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv", ""), _operator("urem", "")
    __lt__, __le__, __gt__ = (_operator("icmp_signed", "fcmp_ordered", x) for x in ("<", "<=", ">"))
    __neg__ = _operator("neg", "fneg")

    def __rtruediv__(self, other: float) -> "_Value":
        return self.computed(self.builder.fdiv, other, self)

    def computed(
        self, build: Callable[..., ir.Value], *operands: Any, element: ir.Type = None
    ) -> "_Value":
        """`build` of the operands' vectors. A Python number gets this value's type."""
        builder, element = self.builder, element or self.element
        if not any(isinstance(x, _Value) and x.row for x in operands):
            constant = ir.VectorType(self.element, _BLOCKS)
            columns = [x.column if isinstance(x, _Value) else constant(x) for x in operands]
            return _Value(builder, element, build(*columns))
        rows = [self._rows_of(x) for x in operands]
        return _Value(builder, element, row=lambda block: build(*(row(block) for row in rows)))

    def converted(self, instruction: Callable[..., ir.Value], element: ir.Type) -> "_Value":
        def build(x: ir.Value) -> ir.Value:
            return instruction(x, ir.VectorType(element, x.type.count))

        return self.computed(build, self, element=element)

    def _rows_of(self, x: Any) -> Callable[[ir.Value], ir.Value]:
        builder = self.builder
        if not isinstance(x, _Value):
            return lambda block: ir.VectorType(self.element, BLOCK)(x)
        if x.row:
            return x.row
        # Through memory: from a register, LLVM would work out each number again inside the loop.
        scratch = _scratch(builder, _BLOCKS)
        builder.store(x.column, _vector_at(builder, scratch, x.element, _BLOCKS), align=4)
        first = builder.inttoptr(scratch, x.element.as_pointer())
        return lambda block: _repeated(builder, builder.load(builder.gep(first, [block])), BLOCK)


class _VectorOps(blocks.BlockOps):
    """`BlockOps` whose loops also prefetch the tile at `ahead`, as the memory would be idle.

    A block of float32 has four cache lines, and coding a slot takes four loops. Each loop fetches
    one line of each block, starting with line number `line`.
    """

    def __init__(self, builder: ir.IRBuilder, ahead: ir.Value, line: int) -> None:
        self._builder, self._ahead, self._lines = builder, ahead, itertools.count(line)

    def store(self, rows: _Value, address: ir.Value) -> None:
        with self._each_block() as block:
            place = _vector_at(self._builder, address, rows.element, BLOCK, block)
            self._builder.store(rows.row(block), place, align=1)

    @contextmanager
    def _each_block(self) -> Iterator[ir.Value]:
        builder, pointer = self._builder, _I8.as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", (), signature)
        first = builder.add(self._ahead, _I64(64 * next(self._lines)))
        with cgutils.for_range(builder, _I64(_BLOCKS)) as loop:
            line = builder.bitcast(_vector_at(builder, first, _FLOAT, BLOCK, loop.index), pointer)
            builder.call(prefetch, [line, _I32(0), _I32(3), _I32(1)])
            yield loop.index

    def apply(self, name: str, *operands: Any) -> _Value:
        x = operands[0]
        if name == "where":
            return operands[1].computed(x.builder.select, *operands)
        if name == "abs" and x.element == _FLOAT:
            return x.computed(partial(_call, x.builder, "fabs"), x)
        if name == "abs":
            return self.with_sign(x, x < 0)
        return x.computed(partial(_call, x.builder, f"s{name[:3]}"), *operands)

    def cast(self, x: _Value, dtype: str) -> _Value:
        if x.element == _TYPES[dtype]:
            return x
        convert = x.builder.fptosi if dtype == "int32" else x.builder.sitofp
        return x.converted(convert, _TYPES[dtype])

    def reinterpret(self, x: _Value, dtype: str) -> _Value:
        return x.converted(x.builder.bitcast, _TYPES[dtype])

    def row_maxima(self, rows: _Value) -> _Value:
        """It also stores the rows in scratch memory, since later steps read them again."""
        builder = rows.builder
        kept, partials = _scratch(builder), _scratch(builder, _BLOCKS * _LANES)
        with self._each_block() as block:
            row = rows.row(block)
            builder.store(row, _vector_at(builder, kept, _I32, BLOCK, block), align=64)
            place = _vector_at(builder, partials, _I32, _LANES, block)
            builder.store(_folded(builder, row, BLOCK, _LANES), place, align=32)
        rows.row = _rows_at(builder, kept, _I32).row
        folded = builder.load(_vector_at(builder, partials, _I32, _BLOCKS * _LANES), align=64)
        return _Value(builder, _I32, _folded(builder, folded, _LANES, 1))

    def masked(self, condition: _Value, x: _Value) -> _Value:
        return self.apply("where", condition, x, 0)

    def positive(self, x: _Value) -> _Value:
        zeros = _Value(x.builder, _FLOAT, row=lambda _: _opaque(x.builder, _ZEROS))
        return self.apply("where", x > zeros, x, zeros)

    def times_sign(self, sizes: _Value, codes: _Value) -> _Value:
        signs = self.apply("minimum", self.apply("maximum", codes, -1), 1)
        return sizes * self.cast(signs, "float32")

    def multiply_add(self, rows: _Value, factors: _Value, terms: _Value, dtype: str) -> _Value:
        if dtype == "int32":
            return rows * factors + terms
        fused = partial(_call, rows.builder, "fmuladd")
        return terms.computed(fused, self.cast(rows, dtype), factors, terms)


def _opaque(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """`vector` behind a fence, so that LLVM does not merge the operations on its two sides."""
    floats = builder.bitcast(vector, _ZEROS.type)
    return builder.bitcast(_call(builder, "arithmetic.fence", floats), vector.type)


def _folded(builder: ir.IRBuilder, vector: ir.Value, length: int, wanted: int) -> ir.Value:
    """Each run of `length` lanes becomes `wanted` lanes, which have the same maximum."""
    while length > wanted:
        length //= 2
        first = [lane for lane in range(vector.type.count) if lane // length % 2 == 0]
        halves = [_lanes(builder, vector, [x + shift for x in first]) for shift in (0, length)]
        vector = _call(builder, "smax", *halves)
    return vector


def _lanes(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(lanes))


def _repeated(builder: ir.IRBuilder, x: ir.Value, count: int) -> ir.Value:
    one = builder.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, _I32(0))
    return _lanes(builder, one, [0] * count)


def _call(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    kind = vectors[0].type
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    return builder.call(builder.module.declare_intrinsic(name, (), signature), vectors)


def _vector_at(
    builder: ir.IRBuilder, address: ir.Value, element: ir.Type, count: int, index: ir.Value = None
) -> ir.Value:
    first = builder.inttoptr(address, ir.VectorType(element, count).as_pointer())
    return first if index is None else builder.gep(first, [index])


def _rows_at(builder: ir.IRBuilder, address: ir.Value, element: ir.Type) -> _Value:
    def row(block: ir.Value) -> ir.Value:
        return builder.load(_vector_at(builder, address, element, BLOCK, block), align=1)

    return _Value(builder, element, row=row)


def _scratch(builder: ir.IRBuilder, size: int = TILE) -> ir.Value:
    with builder.goto_entry_block():
        scratch = builder.alloca(ir.ArrayType(_FLOAT, size))
    scratch.align = 64
    return builder.ptrtoint(scratch, _I64)


@intrinsic
def new_tile(typing: object) -> Lowering:
    """The address of scratch memory for `TILE` float32 values, on the stack."""
    return lowering(types.int64(), _scratch)


def _decoder(dtype: str) -> Callable[..., None]:
    @intrinsic
    def decode(typing: object, codes: Type, scales: Type, values: Type, ahead: Type) -> Lowering:
        """Write the values of a tile. All arguments are addresses, and the floats are float32."""

        def emit(builder: ir.IRBuilder, *args: ir.Value) -> None:
            widen = builder.sext if dtype == "int8" else builder.zext
            codes = _rows_at(builder, args[0], _I8).converted(widen, _I32)
            codes = codes.computed(partial(_opaque, builder), codes)
            column = builder.load(_vector_at(builder, args[1], _FLOAT, _BLOCKS), align=1)
            # A slot has either version's codes throughout.
            is_current = builder.fcmp_ordered(
                "<", builder.extract_element(column, _I32(0)), _FLOAT(0)
            )
            with builder.if_else(is_current, likely=True) as branches:
                for branch, function in zip(branches, (blocks.decode, blocks.decode_version_2)):
                    with branch:
                        scales = _Value(builder, _FLOAT, column)
                        ops = _VectorOps(builder, args[3], 0)
                        ops.store(function(ops, codes, scales, dtype), args[2])

        return lowering(types.none(*[types.int64] * 4), emit)

    return decode


def _encoder(dtype: str) -> Callable[..., None]:
    @intrinsic
    def encode(
        typing: object,
        values: Type,
        codes: Type,
        scales: Type,
        place: Type,
        offset: Type,
        ahead: Type,
    ) -> Lowering:
        """Write the codes and the scales of a tile. `place` is that of its first value."""

        def emit(builder: ir.IRBuilder, *args: ir.Value) -> None:
            first = builder.add(args[3], builder.fptosi(args[4], _I32))
            steps = [block * BLOCK * PLACE_FACTOR for block in range(_BLOCKS)]
            noise = (
                _Value(builder, _I32, _repeated(builder, first, _BLOCKS)) + steps
            ) % NOISE_RANGE
            ops, values = _VectorOps(builder, args[5], 1), _rows_at(builder, args[0], _FLOAT)
            codes, scales = blocks.encode(ops, values, noise, dtype)
            # With these bounds, which change nothing, the processor's saturating pack serves.
            if dtype == "int8":
                codes = ops.apply("minimum", ops.apply("maximum", codes, -128), 127)
            ops.store(codes.converted(builder.trunc, _I8), args[1])
            builder.store(scales.column, _vector_at(builder, args[2], _FLOAT, _BLOCKS), align=1)

        return lowering(types.none(*[types.int64] * 3, place, offset, types.int64), emit)

    return encode


decode_int8, decode_uint8 = map(_decoder, ("int8", "uint8"))
encode_int8, encode_uint8 = map(_encoder, ("int8", "uint8"))
