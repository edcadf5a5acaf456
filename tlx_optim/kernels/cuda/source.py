"""Write the Triton source of one pass.

One launch serves all the tensors of a kernel. Each tensor is cut into parts, and a program of the
grid takes one part, a tile at a time. It finds its part through these tables on the device:

- `tables`, int64: a row for each tensor, with its first part, its size, its cohort, and the address
  of each of its inputs but the gradient. After the rows comes the tensor of each part.
- `gradients`, int64: the address of each gradient.
- `scalars`, float64: a row for each cohort.
- `device_scalars`, float64: those that were measured on the device, such as a clip's norm.
- `norms`, float64: a row for each norm of the code, with a column for each tensor.
- `partials`, float64: a row for each norm that the pass measures, with a column for each part.
"""

import math
from dataclasses import dataclass
from typing import Any

from tlx_optim.ir.blocks import (
    BLOCK,
    DECODES,
    ENCODES,
    PICKS,
    TOP_CODES,
    decode,
    decode_either,
    scale_positions,
)
from tlx_optim.ir.code import GRADIENT, WEIGHT, Node, ancestors, compute_dtype
from tlx_optim.ir.operations import NEAREST_BFLOAT16, expressions
from tlx_optim.ir.passes import TypedPass, indented
from tlx_optim.kernels.cuda.small_slots import BlockWriter

#: The values that a program has in its registers at once. A part is a whole number of tiles.
TILE_VALUES = 1024
#: The values of a tile at the end of a tensor, or in an unaligned one. Each needs its own address.
_MASKED_VALUES = 256

_EXPRESSIONS = expressions(
    where="tl.where({0}, {1}, {2})",
    pow="power({0}, {1})",
    abs="tl.abs({0})",
    sqrt="tl.sqrt({0})",
    maximum="tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    minimum="tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    place="place(start, i)",
    noise="noise({0}, {1})",
    round_with_noise="round_with_noise({0}, {1})",
    **{name: f"{{0}}_{name}" for name in PICKS},
)
# In float32, Triton's plain forms of these two may be off in the last two bits.
_EXACT_FLOAT32 = _EXPRESSIONS | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}

_HEADER = """\
import triton
import triton.language as tl

from tlx_optim.kernels.cuda.intrinsics import accumulate, first_sums, joined, norm_of, power
from tlx_optim.kernels.cuda.intrinsics import from_bfloat16, upper_bits
from tlx_optim.kernels.cuda.intrinsics import noise, place, round_with_noise

"""

_PASS = """
@triton.jit
def to_bfloat16(x):
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x != x, 0x7FC0, {nearest_bfloat16}).to(tl.uint16)


@triton.jit(do_not_specialize=["tensor_count", "part_count", "part_tiles"])
def kernel(
    tables, gradients, scalars, device_scalars, skip, norms, partials,
    tensor_count, part_count, part_tiles,
):
    part = tl.program_id(0)
    tensor = tl.load(tables + tensor_count * {row_length} + part)
    row = tables + tensor * {row_length}
    start = (part - tl.load(row)) * part_tiles * {tile}
    size = tl.where(tl.load(skip) == 0, tl.load(row + 1), 0)
    end = tl.minimum(start + part_tiles.to(tl.int64) * {tile}, size)
    scalars += tl.load(row + 2) * {scalar_count}
{before}
    # Only aligned accesses with no mask are compiled to vector loads and stores.
    whole_end = tl.where({is_plain}, end // {tile} * {tile}, 0)
{whole}
{masked}
{after}
"""

_EACH_TENSORS_NORM = """
@triton.jit(do_not_specialize=["tensor_count", "part_count"])
def kernel(tables, partials, norms, tensor_count, part_count):
    tensor = tl.program_id(0)
    row = tables + tensor * {row_length}
    first = tl.load(row)
    end = tl.load(row + {row_length}, mask=tensor + 1 < tensor_count, other=part_count)
{stores}
"""

_JOINT_NORM = """
@triton.jit(do_not_specialize=["start", "end"])
def kernel(partials, earlier, norm, start, end):
    tl.store(norm, joined(partials, start, end, tl.load(earlier), {order}))
"""


@dataclass(frozen=True)
class Grid(TypedPass):
    #: The kind of norm that the pass measures: 1, 2 or infinity.
    order: float = 2

    def options(self) -> dict[str, Any]:
        """The options of Triton's compiler.

        It may fuse a product and a sum only with 8-bit slots, whose own error hides the last bits
        and whose pass is bound by arithmetic. Such a pass also runs a fifth faster if a limit on
        registers lets more programs share a processor.
        """
        options: dict[str, Any] = {"num_warps": 4, "enable_fp_fusion": self._has_blocks}
        if self._has_blocks and self.dtype != "float64":
            options["maxnreg"] = min(32 + 8 * (len(self.dtypes) - len(self._scales)), 255)
        return options

    def source(self) -> str:
        nodes = self.code.nodes
        # Each program works out its tensor's numbers for itself, so no norm leaves the device.
        numbers = ancestors(
            nodes,
            [index for index in self.part.nodes if not nodes[index].elementwise],
            follow=lambda node: node.op != "norm",
        )
        before = [f"x{index} = {self._number(index, nodes[index])}" for index in numbers]
        before += [f"at{position} = {self._address(position)}" for position in self.positions]
        rows = range(len(self.part.norms))
        before += [f"norm{row} = 0.0" for row in rows]
        after = [f"tl.store(partials + {row} * part_count + part, norm{row})" for row in rows]
        return _HEADER + _PASS.format(
            tile=TILE_VALUES,
            row_length=self._row_length,
            scalar_count=self.code.scalar_count,
            nearest_bfloat16=NEAREST_BFLOAT16,
            before=indented(before, 4),
            is_plain=self._is_plain(),
            whole=indented(self._loop(masked=False), 4),
            masked=indented(self._loop(masked=True), 4),
            after=indented(after, 4),
        )

    def each_norm_source(self) -> str:
        """The source of a kernel that joins the pass's `partials` into a norm for each tensor."""
        stores = [
            f"tl.store(norms + {self.code.norms.index(index)} * tensor_count + tensor, "
            f"joined(partials + {row} * part_count, first, end, 0.0, {self._order}))"
            for row, index in enumerate(self.part.norms)
        ]
        form = _HEADER + _EACH_TENSORS_NORM
        return form.format(row_length=self._row_length, stores=indented(stores, 4))

    def joint_norm_source(self) -> str:
        """The source of a kernel that joins `partials` and an earlier norm into one norm."""
        return _HEADER + _JOINT_NORM.format(order=self._order)

    @property
    def _has_blocks(self) -> bool:
        return not TOP_CODES.keys().isdisjoint(self.dtypes)

    @property
    def _order(self) -> int:
        return 0 if self.order == math.inf else int(self.order)

    @property
    def _row_length(self) -> int:
        return 2 + len(self.dtypes)

    @property
    def _scales(self) -> set[int]:
        return scale_positions(self.code)

    def _is_plain(self) -> str:
        """The source of a test that the part is aligned, and has no codes of format version 2."""
        addresses = " | ".join(f"at{x}" for x in self.positions if x not in self._scales)
        first_scales = [
            f"tl.load(at{x}.to(tl.pointer_type(tl.{self.dtypes[x]})) + start // {BLOCK})"
            for x in self.positions
            if x in self._scales
        ]
        return " & ".join([f"((({addresses}) & 15) == 0)", *(f"({x} < 0)" for x in first_scales)])

    def _address(self, position: int) -> str:
        if position == GRADIENT:
            return "tl.load(gradients + tensor)"
        return f"tl.load(row + {3 if position == WEIGHT else 2 + position})"

    def _number(self, index: int, node: Node) -> str:
        """The source of a node that is the same for every element."""
        narrowed = f".to(tl.{compute_dtype(self.dtype)})"
        if node.literal:
            return f"tl.full([], {node.literal}, tl.{compute_dtype(self.dtype)})"
        if node.op in ("scalar", "wide_scalar"):
            load = f"tl.load(scalars + {node.position})"
            return load + narrowed if node.op == "scalar" else load
        if node.op == "narrow":
            return f"x{node.args[0]}{narrowed}"
        if node.op == "device_scalar":
            return f"tl.load(device_scalars + {self.code.device_scalars.index(node.position)})"
        if node.op == "norm":
            return f"tl.load(norms + {self.code.norms.index(index)} * tensor_count + tensor)"
        return _EXPRESSIONS[node.op].format(*(f"x{arg}" for arg in node.args))

    def _loop(self, *, masked: bool) -> list[str]:
        """The loop over tiles. In it `i` indexes a tile's values, and `j` its blocks."""
        tile, rows = _MASKED_VALUES if masked else TILE_VALUES, range(len(self.part.norms))
        lines, body = [f"i = tl.arange(0, {tile})"], self._body(masked)
        if self._has_blocks:
            lines = [f"j = tl.arange(0, {tile // BLOCK})[:, None]"]
            lines += [f"i = j * {BLOCK} + tl.arange(0, {BLOCK})[None, :]"]
        if masked:
            body.insert(0, f"left = tl.minimum(end - start, {tile}).to(tl.int32)")
        lines += [f"sum{x}, small{x} = first_sums(norm{x}, i, {self._order})" for x in rows]
        lines += [f"while start < {'end' if masked else 'whole_end'}:"]
        lines += [f"    {line}" for line in (*body, f"start += {tile}")]
        may_overflow = self.dtype == "float64"
        lines += [
            f"norm{x} = norm_of(sum{x}, small{x}, {self._order}, {may_overflow})" for x in rows
        ]
        return lines

    def _body(self, masked: bool) -> list[str]:
        nodes, lines = self.code.nodes, []
        for position in self.positions:
            element = self.dtypes[position].replace("bfloat16", "uint16")
            base = f"at{position}.to(tl.pointer_type(tl.{element}))"
            if position in self._scales:
                lines.append(f"p{position} = {base} + start // {BLOCK} + j")
            else:
                base = base if masked else f"tl.multiple_of({base}, 16)"
                lines.append(f"p{position} = {base} + start + i")
        blocks = BlockWriter(lines, "m" if masked else "b")
        # The loads come first, so that they are all under way at once.
        for index in sorted(self.part.nodes, key=lambda index: nodes[index].op != "input"):
            node, args = nodes[index], [f"x{arg}" for arg in nodes[index].args]
            if node.op in DECODES:
                values = blocks.decoded(decode_either if masked else decode, args, DECODES[node.op])
                lines.append(f"x{index} = {values}.to(tl.{compute_dtype(self.dtype)})")
            elif node.op in ENCODES:
                noise = f"noise(place(start, j * {BLOCK}), {args[1]})"
                pair = blocks.encoded(_inside(node.args[0], masked), noise, ENCODES[node.op])
                lines.append(f"x{index}_codes, x{index}_scales = {pair}")
            elif node.elementwise:
                lines.append(f"x{index} = {self._element(node, masked)}")
        for row, index in enumerate(self.part.norms):
            sums, x = f"sum{row}, small{row}", _inside(nodes[index].args[0], masked)
            lines.append(f"{sums} = accumulate({sums}, {x}, {self._order})")
        if self.outputs and self._scales:
            # Many threads read a scale, and one writes it.
            lines.append("tl.debug_barrier()")
        for position, index in self.outputs:
            is_rounded = nodes[index].op == "round_with_noise"
            value = (
                f"upper_bits(x{index})" if is_rounded else _narrowed(index, self.dtypes[position])
            )
            lines.append(f"tl.store(p{position}, {value}{self._mask(position, masked)})")
        return lines

    def _mask(self, position: int, masked: bool) -> str:
        index = f"j * {BLOCK}" if position in self._scales else "i"
        return f", mask={index} < left" if masked else ""

    def _element(self, node: Node, masked: bool) -> str:
        wide = f".to(tl.{compute_dtype(self.dtype)})"
        if node.op == "input":
            stored = self.dtypes[node.position]
            load = f"tl.load(p{node.position}{self._mask(node.position, masked)})"
            return load if stored in TOP_CODES else _widened(load, stored) + wide
        if node.op == "round":
            return _widened(_narrowed(node.args[0], self.dtype), self.dtype) + wide
        forms = _EXPRESSIONS if self._has_blocks or self.dtype == "float64" else _EXACT_FLOAT32
        return forms[node.op].format(*(f"x{arg}" for arg in node.args))


def _inside(index: int, masked: bool) -> str:
    """A node's values, with 0 past the end of the tensor."""
    return f"tl.where(i < left, x{index}, 0)" if masked else f"x{index}"


def _widened(value: str, stored: str) -> str:
    return f"from_bfloat16({value})" if stored == "bfloat16" else value


def _narrowed(index: int, stored: str) -> str:
    if stored == "bfloat16":
        return f"to_bfloat16(x{index}.to(tl.float32))"
    return f"x{index}.to(tl.{stored})"
