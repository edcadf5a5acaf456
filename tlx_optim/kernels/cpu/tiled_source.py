"""Write the source of a pass over 8-bit slots.

A new value has no code until its whole block is known. So a tile goes through three loops while it
is in the cache: decode, update, and encode.
"""

from tlx_optim.ir.blocks import BLOCK, DECODES, CodedSlot, coded_slots
from tlx_optim.ir.code import Node, ancestors, compute_dtype
from tlx_optim.kernels.cpu.source import Loop, loop

_BLOCKS = f"for first in range(0, count, {BLOCK}):"
_BLOCK_NUMBER = f"(start + first) // {BLOCK}"
#: The codes of a last, short block go by way of a tile.
_IS_SHORT, _SHORT_BLOCK = f"count - first < {BLOCK}", "for j in range(count - first):"


class TiledLoop(Loop):
    """`old{n}` has the values that node n decodes, and `new{p}` those for the input position p."""

    def _loops(self, sums: list[str]) -> list[str]:
        nodes = self.code.nodes
        old = [index for index in self.part.nodes if nodes[index].op in DECODES]
        coded = coded_slots(self.code) if self.outputs else {}
        late = {*coded, *(slot.scales for slot in coded.values())}
        plain = [output for output in self.outputs if output[0] not in late]
        results = [*dict(plain).values(), *(slot.values for slot in coded.values())]
        results += [nodes[index].args[0] for index in self.part.norms]

        needed = ancestors(nodes, results, lambda x: x.elementwise and x.op not in DECODES)
        update = self._lines(index for index in needed if nodes[index].elementwise)
        update += [*sums, *self._stores(plain)]
        update += [f"store_float32(new{at}, j, float32(x{x.values}))" for at, x in coded.items()]
        body = ["count = min(TILE, end - start)"]
        if old:
            body += loop(_BLOCKS, [line for index in old for line in self._decode(index)])
        body += self._each("start", "start + count", ["j = i - start", *update])
        if coded:
            padding = [f"store_float32(new{position}, j, float32(0))" for position in coded]
            body += loop(f"for j in range(count, count + -count % {BLOCK}):", padding)
            body += loop(_BLOCKS, [line for each in coded.items() for line in self._encode(*each)])
        tiles = [*(f"old{index}" for index in old), *(f"new{at}" for at in coded), "short"]
        head = "for start in range(chunks[chunk, 1], end, TILE):"
        return [*(f"{x} = new_tile()" for x in tiles), "end = chunks[chunk, 2]", *loop(head, body)]

    @property
    def _wide(self) -> str:
        return compute_dtype(self.dtype)

    def _decode(self, index: int) -> list[str]:
        node = self.code.nodes[index]
        codes, scales = (f"at{self.code.nodes[arg].position}" for arg in node.args)
        copy = f"store_uint8(short, j, load_uint8({codes}, start + first + j))"
        scale = f"float32(load_{self._wide}({scales}, {_BLOCK_NUMBER}))"
        return [
            *loop(f"if {_IS_SHORT}:", loop(_SHORT_BLOCK, [copy])),
            f"source = select({_IS_SHORT}, short, {codes} + start + first)",
            f"{node.op}(source, {scale}, old{index} + 4 * first)",
        ]

    def _encode(self, position: int, slot: CodedSlot) -> list[str]:
        copy = f"store_uint8(at{position}, start + first + j, load_uint8(short, j))"
        noise = f"place(start + first), x{slot.offset}"
        return [
            f"target = select({_IS_SHORT}, short, at{position} + start + first)",
            f"scale = encode_{slot.dtype}(new{position} + 4 * first, {noise}, target)",
            f"store_{self._wide}(at{slot.scales}, {_BLOCK_NUMBER}, {self._wide}(scale))",
            *loop(f"if {_IS_SHORT}:", loop(_SHORT_BLOCK, [copy])),
        ]

    def _value(self, index: int, node: Node) -> str:
        if node.op in DECODES:
            return f"{self._wide}(load_float32(old{index}, j))"
        return super()._value(index, node)
