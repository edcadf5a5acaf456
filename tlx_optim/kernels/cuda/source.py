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
)
# In float32, Triton's plain forms of these two are approximations.
_FLOAT32_EXPRESSIONS = _EXPRESSIONS | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}

_TEMPLATE = """\
import triton
import triton.language as tl

from tlx_optim.kernels.cuda.intrinsics import block_norm, from_bfloat16, power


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
    i = tl.arange(0, {chunk})
{before}
    # Only aligned accesses with no mask are compiled to vector loads and stores.
    if (left >= {chunk}) & ((({addresses}) & 15) == 0):
{whole}
    else:
        mask = i < left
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

    def _body(self, *, masked: bool) -> list[str]:
        mask = ", mask=mask" if masked else ""
        lines = []
        for position in self.positions:
            element = self.dtypes[position].replace("bfloat16", "uint16")
            base = f"at{position}.to(tl.pointer_type(tl.{element}))"
            aligned = base if masked else f"tl.multiple_of({base}, 16)"
            lines.append(f"p{position} = {aligned} + start + i")
        for index in self.part.nodes:
            if (node := self.code.nodes[index]).elementwise:
                lines.append(f"x{index} = {self._element(node, mask)}")
        for row, index in enumerate(self.part.norms):
            x = f"x{self.code.nodes[index].args[0]}"
            norm = f"block_norm(tl.where(mask, {x}, 0))" if masked else f"block_norm({x})"
            lines.append(f"tl.store(partials + {row} * chunk_count + chunk, {norm})")
        for position, index in self.outputs:
            value = _narrowed(f"x{index}", self.dtypes[position])
            lines.append(f"tl.store(p{position}, {value}{mask})")
        return lines

    def _element(self, node: Node, mask: str) -> str:
        if node.op == "input":
            return _widened(f"tl.load(p{node.position}{mask})", self.dtypes[node.position])
        if node.op == "round":
            return _widened(_narrowed(f"x{node.args[0]}", self.dtype), self.dtype)
        expressions = _EXPRESSIONS if self.dtype == "float64" else _FLOAT32_EXPRESSIONS
        return expressions[node.op].format(*(f"x{arg}" for arg in node.args))


def _widened(value: str, stored: str) -> str:
    forms = {"float16": "{}.to(tl.float32)", "bfloat16": "from_bfloat16({})"}
    return forms.get(stored, "{}").format(value)


def _narrowed(value: str, stored: str) -> str:
    forms = {"float16": "{}.to(tl.float16)", "bfloat16": "to_bfloat16({})"}
    return forms.get(stored, "{}").format(value)
