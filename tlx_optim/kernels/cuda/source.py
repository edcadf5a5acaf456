"""Write the Triton source of one pass.

A program of the grid works on one chunk of one tensor, so one launch serves all the tensors of a
kernel. It finds them through these tables, which are all on the device:

- `owners`, int32: the tensor of each chunk.
- `tensors`, int64: a row for each tensor, with its first chunk, its size, its cohort, and the
  address of each of its inputs but the gradient.
- `step`, int64: the address of each gradient, then the bits of each cohort's float64 scalars.
- `norms`, float64: a row for each norm of the code, with a column for each tensor.
- `partials`, float64: a row for each norm that the pass measures, with a column for each chunk.
"""

from tlx_optim.ir.blocks import BLOCK, scale_positions
from tlx_optim.ir.code import GRADIENT, WEIGHT, Node, ancestors, compute_dtype
from tlx_optim.ir.operations import NEAREST_BFLOAT16, expressions
from tlx_optim.ir.passes import TypedPass, indented

CHUNK_VALUES = 2048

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
    times_scales="times_scales({0}, {1})",
    over_scales="over_scales({0}, {1})",
)
# In float32, Triton's plain forms of these two are approximations.
_FLOAT32_EXPRESSIONS = _EXPRESSIONS | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}

_TEMPLATE = """\
import triton
import triton.language as tl

from tlx_optim.kernels.cuda.intrinsics import block_norm, from_bfloat16, power
from tlx_optim.kernels.cuda.small_slots import block_scales, over_scales, times_scales
from tlx_optim.kernels.cuda.small_slots import noise, place, round_with_noise


@triton.jit
def to_bfloat16(x):
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x != x, 0x7FC0, {nearest_bfloat16}).to(tl.uint16)


@triton.jit(do_not_specialize=["tensor_count", "chunk_count"])
def kernel(owners, tensors, step, global_norm, norms, partials, tensor_count, chunk_count):
    chunk = tl.program_id(0)
    tensor = tl.load(owners + chunk)
    row = tensors + tensor * {row_length}
    start = (chunk - tl.load(row)) * {chunk}
    left = tl.load(row + 1) - start
    scalars = step + tensor_count + tl.load(row + 2) * {scalar_count}
    i, j = tl.arange(0, {chunk}), tl.arange(0, {chunk} // {block})
{before}
    # Only aligned accesses with no mask are compiled to vector loads and stores.
    if (left >= {chunk}) & ((({addresses}) & 15) == 0):
{whole}
    else:
        mask, block_mask = i < left, j * {block} < left
{masked}
"""


class Grid(TypedPass):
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
        return _TEMPLATE.format(
            chunk=CHUNK_VALUES,
            block=BLOCK,
            row_length=2 + len(self.dtypes),
            scalar_count=self.code.scalar_count,
            nearest_bfloat16=NEAREST_BFLOAT16,
            before=indented(before, 4),
            addresses=" | ".join(f"at{position}" for position in self.positions),
            whole=indented(self._body(masked=False), 8),
            masked=indented(self._body(masked=True), 8),
        )

    def _address(self, position: int) -> str:
        if position == GRADIENT:
            return "tl.load(step + tensor)"
        return f"tl.load(row + {3 if position == WEIGHT else 2 + position})"

    def _number(self, index: int, node: Node) -> str:
        """A node that is the same for every element."""
        narrowed = f".to(tl.{compute_dtype(self.dtype)})"
        if node.literal:
            return f"tl.full([], {node.literal}, tl.{compute_dtype(self.dtype)})"
        if node.op in ("scalar", "wide_scalar"):
            wide = f"tl.load(scalars + {node.position}).to(tl.float64, bitcast=True)"
            return wide + narrowed if node.op == "scalar" else wide
        if node.op == "narrow":
            return f"x{node.args[0]}{narrowed}"
        if node.op == "global_norm":
            return "tl.load(global_norm)"
        if node.op == "norm":
            return f"tl.load(norms + {self.code.norms.index(index)} * tensor_count + tensor)"
        return _EXPRESSIONS[node.op].format(*(f"x{arg}" for arg in node.args))

    @property
    def _scales(self) -> set[int]:
        return scale_positions(self.code)

    def _body(self, *, masked: bool) -> list[str]:
        lines = []
        for position in self.positions:
            element = self.dtypes[position].replace("bfloat16", "uint16")
            base = f"at{position}.to(tl.pointer_type(tl.{element}))"
            aligned = base if masked else f"tl.multiple_of({base}, 16)"
            places = f"start // {BLOCK} + j" if position in self._scales else "start + i"
            lines.append(f"p{position} = {aligned} + {places}")
        for index in self.part.nodes:
            if (node := self.code.nodes[index]).elementwise:
                lines.append(f"x{index} = {self._element(node, masked)}")
        for row, index in enumerate(self.part.norms):
            norm = f"block_norm({_inside(self.code.nodes[index].args[0], masked)})"
            lines.append(f"tl.store(partials + {row} * chunk_count + chunk, {norm})")
        if self.outputs and self._scales:
            # Many threads read a scale, and one writes it.
            lines.append("tl.debug_barrier()")
        for position, index in self.outputs:
            value = _narrowed(f"x{index}", self.dtypes[position])
            lines.append(f"tl.store(p{position}, {value}{self._mask(position) * masked})")
        return lines

    def _mask(self, position: int) -> str:
        return ", mask=block_mask" if position in self._scales else ", mask=mask"

    def _element(self, node: Node, masked: bool) -> str:
        wide = compute_dtype(self.dtype)
        if node.op == "input":
            load = f"tl.load(p{node.position}{self._mask(node.position) * masked})"
            return f"{_widened(load, self.dtypes[node.position])}.to(tl.{wide})"
        if node.op == "round":
            return (
                f"{_widened(_narrowed(f'x{node.args[0]}', self.dtype), self.dtype)}.to(tl.{wide})"
            )
        if node.op == "block_scales":
            return f"block_scales({_inside(node.args[0], masked)})"
        expressions = _EXPRESSIONS if self.dtype == "float64" else _FLOAT32_EXPRESSIONS
        return expressions[node.op].format(*(f"x{arg}" for arg in node.args))


def _inside(index: int, masked: bool) -> str:
    """A node's values, with 0 past the end of the tensor."""
    return f"tl.where(mask, x{index}, 0)" if masked else f"x{index}"


def _widened(value: str, stored: str) -> str:
    return f"from_bfloat16({value})" if stored == "bfloat16" else value


def _narrowed(value: str, stored: str) -> str:
    if stored == "bfloat16":
        return f"to_bfloat16({value}.to(tl.float32))"
    return f"{value}.to(tl.{stored})"
