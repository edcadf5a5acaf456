"""Slots of 8 bits a value: a code for each value, and a scale for each block of them.

A block is `BLOCK` values in the order of the weight's axes. Its codes run from 1, for its least
size, to the top code, for its largest. 0 stands for 0, and an int8 code has its value's sign.

The codes are evenly spaced in the bits of a float32, which are nearly its logarithm. So every value
has the same relative error, and an outlier costs its neighbours some precision but not their size.
A scale is a negative float32. Its upper half is the largest size, as a bfloat16, and its lower half
is the gap between two codes.

`decode` and `encode` are the only definition of this. NumPy, the frameworks, Numba and Triton all
run them, each with its own `BlockOps`.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tlx_optim.ir.code import Code, Node
from tlx_optim.ir.rounding import NOISE_RANGE

#: Rows of `BLOCK` values, or a column with a value for each row, as a `BlockOps` holds them.
Block: TypeAlias = Any

BLOCK = 64
TOP_CODES = {"int8": 127, "uint8": 255}
#: The operations of a program that stand for `decode` and for `encode`, with the codes' dtype.
DECODES = {f"decode_{dtype}": dtype for dtype in TOP_CODES}
ENCODES = {f"encode_{dtype}": dtype for dtype in TOP_CODES}
#: The operations that take the two results of `encode` apart.
PICKS = ("codes", "scales")

#: Sizes below are in the bits of a float32, where this much is a factor of 2.
_OCTAVE = 1 << 23
#: No code stands for an infinity, or for a subnormal, which XLA would flush.
_LEAST, _MOST = 4 * _OCTAVE, 254 * _OCTAVE
#: How far below a block's largest size its codes reach. A mean below that becomes 0, and a mean
#: square is raised to it, so that no step blows up beside an outlier.
_REACH = {"int8": 30 * _OCTAVE, "uint8": 60 * _OCTAVE}
_HALF, _GAP_UNIT = 1 << 16, 32
#: Noise keeps this far from 0 and 1, so that the error of a division moves no value off its code.
_MARGIN = 2.0**-12


class BlockOps:
    """Arithmetic on rows of `BLOCK` values, and on columns that have a value for each row.

    Floats are float32 and integers int32. Both take Python's operators, also with Python's numbers.
    This class computes in NumPy.
    """

    def apply(self, name: str, *operands: Block) -> Block:
        """abs, minimum, maximum or where, with NumPy's meaning."""
        return getattr(np, name)(*operands)

    def cast(self, x: Block, dtype: str) -> Block:
        """`x` in the other type. A float is rounded towards 0."""
        return x.astype(dtype)

    def reinterpret(self, x: Block, dtype: str) -> Block:
        """The same bits in the other type. `x` is not negative."""
        return x.view(dtype)

    def row_maxima(self, rows: Block) -> Block:
        """A column with the largest integer of each row."""
        return rows.max(1, keepdims=True)

    def masked(self, condition: Block, x: Block) -> Block:
        """`x` where the condition holds, and 0 elsewhere."""
        return np.where(condition, x, x.dtype.type(0))

    def positive(self, x: Block) -> Block:
        """`x`, with 0 in the place of each negative float or NaN."""
        return self.masked(x > 0.0, x)

    def multiply_add(self, rows: Block, factors: Block, terms: Block, dtype: str) -> Block:
        """`rows * factors + terms`, for rows of integers and two columns of `dtype`."""
        return self.cast(rows, dtype) * factors + terms

    def with_sign(self, sizes: Block, is_negative: Block) -> Block:
        return self.apply("where", is_negative, -sizes, sizes)

    def times_sign(self, sizes: Block, codes: Block) -> Block:
        """Finite `sizes` times -1, 0 or 1, as their codes are."""
        return self.with_sign(self.masked(self.apply("abs", codes) > 0, sizes), codes < 0)


def decode(ops: BlockOps, codes: Block, scales: Block, dtype: str) -> Block:
    """The values that rows of integer `codes` stand for."""
    word = ops.reinterpret(ops.apply("abs", scales), "int32")
    units = word % _HALF
    gap = units * _GAP_UNIT
    levels = ops.apply("abs", codes) if dtype == "int8" else codes
    bits = ops.multiply_add(levels, gap, word - units - gap * TOP_CODES[dtype], "int32")
    sizes = ops.reinterpret(bits, "float32")
    return ops.times_sign(sizes, codes) if dtype == "int8" else ops.masked(codes > 0, sizes)


def decode_version_2(ops: BlockOps, codes: Block, scales: Block, dtype: str) -> Block:
    """`decode`, for a block whose scale is positive, as format version 2 stored them.

    torch's state dicts, Orbax and MindSpore put such blocks straight into the slots, so a step must
    read them. A kernel that can tell the two versions apart ahead calls only one of these.
    """
    root = ops.cast(codes, "float32") * (1 / TOP_CODES[dtype])
    x = root * ops.apply("abs", root) * scales
    return x * x if dtype == "uint8" else x


def decode_either(ops: BlockOps, codes: Block, scales: Block, dtype: str) -> Block:
    values, earlier = (each(ops, codes, scales, dtype) for each in (decode, decode_version_2))
    return ops.apply("where", scales < 0.0, values, earlier)


def encode(
    ops: BlockOps, values: Block, noise: Block, dtype: str, least: int = _LEAST
) -> tuple[Block, Block]:
    """Integer codes and scales for rows of `values`, rounded so that they are right on average.

    `noise` has an integer below `NOISE_RANGE` for each row. A NaN becomes 0.
    """
    top, is_signed, apply = TOP_CODES[dtype], dtype == "int8", ops.apply
    unit = (top - 1) * _GAP_UNIT
    sizes = ops.reinterpret(ops.positive(apply("abs", values) if is_signed else values), "int32")
    largest = apply("maximum", ops.row_maxima(sizes), _LEAST)
    reach = apply("minimum", largest - least, _REACH[dtype] // unit * unit)
    depths = largest - sizes
    has_code = sizes > (largest - reach - 1 if is_signed else 0)
    depths = ops.masked(has_code, depths if is_signed else apply("minimum", depths, reach))
    span = ops.row_maxima(depths)

    per_depth = (1.0 - top) / ops.cast(apply("maximum", span, 1), "float32")
    dither = ops.cast(noise, "float32") * ((1 - 2 * _MARGIN) / NOISE_RANGE) + (top + _MARGIN)
    levels = ops.cast(ops.multiply_add(depths, per_depth, dither, "float32"), "int32")
    levels = ops.masked(has_code, levels)
    codes = ops.with_sign(levels, values < 0.0) if is_signed else levels

    # The least and the largest value have the end codes, so it is the scale that rounds those.
    units = (span + noise * unit // NOISE_RANGE) // unit
    word = apply("minimum", largest + noise, _MOST) // _HALF * _HALF + units
    return codes, -ops.reinterpret(word, "float32")


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def scale_positions(code: Code) -> set[int]:
    """The positions of the inputs that are the scales of 8-bit slots."""
    return {slot.scales for slot in coded_slots(code).values()}


class CodedSlot(NamedTuple):
    """An 8-bit slot that a program writes."""

    dtype: str
    #: The input position of its scales.
    scales: int
    #: The nodes of its new values, and of the step's offset of the noise.
    values: int
    offset: int


def coded_slots(code: Code) -> dict[int, CodedSlot]:
    """The 8-bit slots that `code` writes, by the input position of their codes."""
    picked = {code.nodes[index][:2]: position for position, index in code.outputs}
    return {
        picked["codes", (i,)]: CodedSlot(ENCODES[node.op], picked["scales", (i,)], *node.args)
        for i, node in enumerate(code.nodes)
        if node.op in ENCODES
    }


@lru_cache(maxsize=256)
def without_coding(code: Code) -> tuple[Code, dict[int, CodedSlot]]:
    """Code that takes and gives the values of 8-bit slots, for a caller that does the coding.

    The nodes keep their places. Those that are left out become "unused".
    """
    coded, nodes = coded_slots(code), list(code.nodes)
    scales = {slot.scales for slot in coded.values()}
    for index, node in enumerate(code.nodes):
        if node.op in DECODES:
            nodes[index] = code.nodes[node.args[0]]
            nodes[node.args[0]] = nodes[node.args[1]] = Node("unused")
        elif node.op in (*ENCODES, *PICKS):
            nodes[index] = Node("unused")
    outputs = dict(code.outputs) | {position: slot.values for position, slot in coded.items()}
    return Code(tuple(nodes), tuple(x for x in outputs.items() if x[0] not in scales)), coded


def unpack(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The values of a slot on the host, in the dtype of its scales."""
    with np.errstate(all="ignore"):
        column = scales.astype(np.float32).reshape(-1, 1)
        rows = decode_either(BlockOps(), _rows(codes, np.int32), column, codes.dtype.name)
    return _like(rows, codes).astype(scales.dtype)


def pack(values: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The nearest codes, and the scales. What `unpack` gave comes back exactly, above 1e-33."""
    with np.errstate(all="ignore"):
        rows, half = _rows(values, np.float32), np.int32(NOISE_RANGE // 2)
        # The rounding of a scale may have taken a value a little below the least.
        codes, scales = encode(BlockOps(), rows, half, dtype, _LEAST - _OCTAVE)
    return _like(codes, values).astype(dtype), scales.ravel().astype(values.dtype)


def _rows(array: np.ndarray, dtype: type) -> np.ndarray:
    return np.pad(array.astype(dtype).ravel(), (0, -array.size % BLOCK)).reshape(-1, BLOCK)


def _like(rows: np.ndarray, array: np.ndarray) -> np.ndarray:
    return rows.ravel()[: math.prod(array.shape)].reshape(array.shape)
