"""Write the source of a pass over 8-bit slots.

A new value has no code until its whole block is known. So a tile goes through four loops while it
is in the cache: spread the old scales, update, find the new scales, and encode.
"""

from typing import NamedTuple

from tlx_optim.ir.blocks import BLOCK, TOP_CODES
from tlx_optim.ir.code import Node, ancestors, compute_dtype
from tlx_optim.kernels.cpu.source import Loop, loop

_BLOCKS = f"for first in range(0, count, {BLOCK}):"
_BLOCK_NUMBER = f"(start + first) // {BLOCK}"


class _Coded(NamedTuple):
    """An 8-bit slot that the pass writes: two input positions, and two nodes."""

    codes: int
    scales: int
    values: int
    noise_offset: int


class TiledLoop(Loop):
    """`tile{n}` has the values of node n. If those are scales, each is there for all its block."""

    def _loops(self, sums: list[str]) -> list[str]:
        nodes, zero = self.code.nodes, f"{self._wide}(0)"
        old = [nodes[i].args[1] for i in self.part.nodes if nodes[i].op == "times_scales"]
        coded = [self._coded(at) for at, _ in self.outputs if self.dtypes[at] in TOP_CODES]
        late = {position for each in coded for position in (each.codes, each.scales)}
        plain = [output for output in self.outputs if output[0] not in late]
        waiting = list(dict.fromkeys(each.values for each in coded))
        measured = [nodes[index].args[0] for index in self.part.norms]

        needed = ancestors(nodes, [*dict(plain).values(), *measured, *waiting], _is_tensor)
        update = self._lines(i for i in needed if nodes[i].elementwise and i not in old)
        update += [*sums, *self._stores(plain)]
        update += [f"store_{self._wide}(tile{index}, j, x{index})" for index in waiting]
        spread = [
            f"fill_block(tile{i}, first, load_{self._wide}(at{nodes[i].position}, {_BLOCK_NUMBER}))"
            for i in old
        ]
        body = ["count = min(TILE, end - start)", *(loop(_BLOCKS, spread) if spread else [])]
        body += self._each("start", "start + count", ["j = i - start", *update])
        if coded:
            padding = [f"store_{self._wide}(tile{index}, j, {zero})" for index in waiting]
            body += loop(f"for j in range(count, count + -count % {BLOCK}):", padding)
            body += loop(_BLOCKS, [line for each in coded for line in self._measure(each)])
            encode = [line for each in coded for line in self._encode(each)]
            body += loop(_BLOCKS, encode)
        tiles = [f"tile{name} = new_tile({zero})" for name in (*old, *waiting, "_of_codes")]
        head = "for start in range(chunks[chunk, 1], end, TILE):"
        return [*tiles, "end = chunks[chunk, 2]", *loop(head, body)]

    @property
    def _wide(self) -> str:
        return compute_dtype(self.dtype)

    def _coded(self, position: int) -> _Coded:
        nodes, positions = self.code.nodes, {index: at for at, index in self.outputs}
        found = ancestors(nodes, [dict(self.outputs)[position]], lambda x: x.op != "over_scales")
        by_op = {nodes[index].op: nodes[index] for index in found}
        values, scales = by_op["over_scales"].args
        return _Coded(position, positions[scales], values, by_op["noise"].args[1])

    def _measure(self, slot: _Coded) -> list[str]:
        scale = f"block_scale(tile{slot.values}, first, {self._wide}(0))"
        return [f"store_{self._wide}(at{slot.scales}, {_BLOCK_NUMBER}, {scale})"]

    def _encode(self, slot: _Coded) -> list[str]:
        """The codes of a last, short block go by way of a tile."""
        inverse = f"{self._wide}(1) / load_{self._wide}(at{slot.scales}, {_BLOCK_NUMBER})"
        noise = f"place(start + first), x{slot.noise_offset}"
        copy = f"store_uint8(at{slot.codes}, start + first + j, load_uint8(tile_of_codes, j))"
        encode = f"encode_{self.dtypes[slot.codes]}"
        return [
            f"is_whole = count - first >= {BLOCK}",
            f"target = select(is_whole, at{slot.codes} + start + first, tile_of_codes)",
            f"{encode}(target, tile{slot.values}, first, {inverse}, {noise})",
            *loop("if not is_whole:", loop("for j in range(count - first):", [copy])),
        ]

    def _value(self, index: int, node: Node) -> str:
        if node.op == "times_scales":
            return f"x{node.args[0]} * load_{self._wide}(tile{node.args[1]}, j)"
        return super()._value(index, node)


def _is_tensor(node: Node) -> bool:
    return node.elementwise
