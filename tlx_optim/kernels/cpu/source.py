"""Write the Python source of one pass, for Numba to compile."""

from collections.abc import Iterable
from dataclasses import dataclass

from tlx_optim.ir.code import HALF_DTYPES, WEIGHT, Code, Node, compute_dtype
from tlx_optim.ir.operations import expressions
from tlx_optim.ir.passes import TypedPass, indented

#: A float64 2-norm is also summed at this scale, for when the plain sum overflows.
SMALL_SCALE = 2.0**-600

_EXPRESSIONS = expressions(
    where="select({0}, {1}, {2})",
    abs="abs({0})",
    sqrt="math.sqrt({0})",
    noise="noise({0}, {1})",
)

_PLACES = "places"

#: Each thread takes rows of `chunks` until none is left. The body of that loop follows.
HEADER = """\
import math

from numpy import float32, float64

from tlx_optim.kernels.cpu.intrinsics import *
from tlx_optim.kernels.cpu.tiles import *


def kernel(addresses, chunks, scalars, per_tensor, sums, cursor):
    while True:
        chunk = take_next(cursor)
        if chunk >= chunks.shape[0]:
            return
"""


@dataclass(frozen=True)
class Loop(TypedPass):
    #: The kind of norm that the pass measures: 1, 2 or infinity.
    order: float = 2

    @property
    def sums_per_norm(self) -> int:
        return 2 if self.order == 2 and self.dtype == "float64" else 1

    def source(self) -> str:
        nodes = self.code.nodes
        before = ["tensor, cohort = chunks[chunk, 0], chunks[chunk, 3]"]
        before += self._lines([index for index in self.part.nodes if not nodes[index].elementwise])
        before += [f"at{position} = addresses[{position}, tensor]" for position in self.positions]
        sums: list[str] = []
        after: list[str] = []
        for column, update in enumerate(self._sum_updates()):
            before.append(f"sum{column} = 0.0")
            sums.append(f"sum{column} = {update.format(total=f'sum{column}')}")
            after.append(f"sums[chunk, {column}] = sum{column}")
        return HEADER + indented([*before, *self._loops(sums), *after, ""], 8)

    def _loops(self, sums: list[str]) -> list[str]:
        tensors = [index for index in self.part.nodes if self.code.nodes[index].elementwise]
        body = [*self._lines(tensors), *sums, *self._stores(self.outputs)]
        return self._each("chunks[chunk, 1]", "chunks[chunk, 2]", body)

    def _each(self, start: str, end: str, body: list[str]) -> list[str]:
        head = f"for i in range({start}, {end}):"
        if not any(line.endswith(_PLACES) for line in body):
            return loop(head, body)
        step = f"{_PLACES} = next_place({_PLACES})"
        return [f"{_PLACES} = place({start})", *loop(head, [*body, step])]

    def _lines(self, indices: Iterable[int]) -> list[str]:
        return [f"x{index} = {self._value(index, self.code.nodes[index])}" for index in indices]

    def _stores(self, outputs: Iterable[tuple[int, int]]) -> list[str]:
        return [store(self.code, self.dtypes, position, "i", index) for position, index in outputs]

    def _value(self, index: int, node: Node) -> str:
        if node.op == "place":
            return _PLACES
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


def loop(head: str, body: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in body)]


def element(node: Node, dtypes: tuple[str, ...], place: str) -> str:
    """The value of a node for the element at the index `place`."""
    dtype, args = dtypes[WEIGHT], [f"x{arg}" for arg in node.args]
    wide = compute_dtype(dtype)
    if node.op == "scalar":
        return f"{wide}({node.literal or f'scalars[cohort, {node.position}]'})"
    if node.op == "round":
        return f"from_{dtype}(to_{dtype}({args[0]}))"
    if node.op == "round_with_noise":
        return f"{wide}(round_with_noise(float32({args[0]}), {args[1]}))"
    if node.op == "input":
        stored = dtypes[node.position]
        if stored in HALF_DTYPES:
            return f"{wide}(from_{stored}(load_bits(at{node.position}, {place})))"
        return f"{wide}(load_{stored}(at{node.position}, {place}))"
    return _EXPRESSIONS[node.op].format(*args)


def store(code: Code, dtypes: tuple[str, ...], position: int, place: str, index: int) -> str:
    stored, where = dtypes[position], f"at{position}, {place}"
    if code.nodes[index].op == "round_with_noise":
        return f"store_bits({where}, upper_bits(float32(x{index})))"
    if stored in HALF_DTYPES:
        return f"store_bits({where}, to_{stored}(x{index}))"
    return f"store_{stored}({where}, x{index})"
