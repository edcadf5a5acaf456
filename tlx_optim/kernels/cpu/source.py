"""Write the Python source of one pass, for Numba to compile."""

from dataclasses import dataclass

from tlx_optim.ir.code import HALF_DTYPES, WEIGHT, Node, compute_dtype
from tlx_optim.ir.operations import expressions
from tlx_optim.ir.passes import TypedPass, indented

#: A float64 2-norm is also summed at this scale, for when the plain sum overflows.
SMALL_SCALE = 2.0**-600

_EXPRESSIONS = expressions(where="select({0}, {1}, {2})", abs="abs({0})", sqrt="math.sqrt({0})")

#: Each thread takes rows of `chunks` until none is left. The body of that loop follows.
HEADER = """\
import math

from numpy import float32, float64

from tlx_optim.kernels.cpu.intrinsics import *


def kernel(addresses, chunks, scalars, per_tensor, sums, cursor):
    while True:
        chunk = take_next(cursor)
        if chunk >= chunks.shape[0]:
            return
"""
_TEMPLATE = """\
        tensor, cohort = chunks[chunk, 0], chunks[chunk, 3]
{before}
        for i in range(chunks[chunk, 1], chunks[chunk, 2]):
{each}
{after}
"""


@dataclass(frozen=True)
class Loop(TypedPass):
    #: The kind of norm that the pass measures: 1, 2 or infinity.
    order: float = 2

    @property
    def sums_per_norm(self) -> int:
        return 2 if self.order == 2 and self.dtype == "float64" else 1

    def source(self) -> str:
        before: list[str] = []
        each: list[str] = []
        after: list[str] = []
        for index in self.part.nodes:
            node = self.code.nodes[index]
            (each if node.elementwise else before).append(f"x{index} = {self._value(index, node)}")
        for column, update in enumerate(self._sum_updates()):
            before.append(f"sum{column} = 0.0")
            each.append(f"sum{column} = {update.format(total=f'sum{column}')}")
            after.append(f"sums[chunk, {column}] = sum{column}")
        each += [store(self.dtypes, position, "i", f"x{index}") for position, index in self.outputs]
        before += [f"at{position} = addresses[{position}, tensor]" for position in self.positions]
        return HEADER + _TEMPLATE.format(
            before=indented(before, 8), each=indented(each, 12), after=indented(after, 8)
        )

    def _value(self, index: int, node: Node) -> str:
        if node.op == "narrow":
            row = self.part.per_tensor.index(index)
            return f"{compute_dtype(self.dtype)}(per_tensor[{row}, tensor])"
        return element(node, self.dtypes, "i")

    def _sum_updates(self) -> list[str]:
        updates = []
        for index in self.part.norms:
            x = f"float64(x{self.code.nodes[index].args[0]})"
            if self.order == 1:
                updates.append(f"accumulate({{total}}, abs({x}))")
            elif self.order == 2:
                terms = [x, f"({x} * {SMALL_SCALE!r})"][: self.sums_per_norm]
                updates += [f"accumulate({{total}}, {term} * {term})" for term in terms]
            else:
                updates.append(_EXPRESSIONS["maximum"].format("{total}", f"abs({x})"))
        return updates


def element(node: Node, dtypes: tuple[str, ...], place: str) -> str:
    """The value of a node for one element. An input is read at the index `place`."""
    dtype = dtypes[WEIGHT]
    if node.op == "scalar":
        return f"{compute_dtype(dtype)}(scalars[cohort, {node.position}])"
    if node.op == "round":
        return f"from_{dtype}(to_{dtype}(x{node.args[0]}))"
    if node.op == "input":
        stored = dtypes[node.position]
        if stored in HALF_DTYPES:
            return f"from_{stored}(load_bits(at{node.position}, {place}))"
        return f"load_{stored}(at{node.position}, {place})"
    return _EXPRESSIONS[node.op].format(*(f"x{arg}" for arg in node.args))


def store(dtypes: tuple[str, ...], position: int, place: str, value: str) -> str:
    stored = dtypes[position]
    if stored in HALF_DTYPES:
        return f"store_bits(at{position}, {place}, to_{stored}({value}))"
    return f"store_{stored}(at{position}, {place}, {value})"
