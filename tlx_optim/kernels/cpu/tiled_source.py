"""Write the source of a pass over 8-bit slots.

A new value has no code until its whole block is known. So a tile goes through three loops while it
is in the cache: decode, update, and encode.
"""

from tlx_optim.ir.blocks import BLOCK, DECODES, CodedSlot, coded_slots
from tlx_optim.ir.code import Node, ancestors, compute_dtype, item_size
from tlx_optim.kernels.cpu.source import Loop, loop

#: The codes and the scales of a short last tile, and float64 scales, go by way of scratch memory.
_CODES = "for j in range(count):"
_SCALES = f"for j in range((count + {BLOCK - 1}) // {BLOCK}):"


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
        is_direct = "count == TILE" if self._wide == "float32" else "False"
        body = ["count = min(TILE, end - start)", f"is_direct = {is_direct}"]
        body += [line for index in old for line in self._decode(index)]
        body += self._each("start", "start + count", ["j = i - start", *update])
        if coded:
            padding = [f"store_float32(new{position}, j, float32(0))" for position in coded]
            body += loop("for j in range(count, TILE):", padding)
            body += [line for each in coded.items() for line in self._encode(*each)]
        tiles = [
            *(f"old{index}" for index in old),
            *(f"new{at}" for at in coded),
            "codes",
            "scales",
        ]
        head = "for start in range(chunks[chunk, 1], end, TILE):"
        return [*(f"{x} = new_tile()" for x in tiles), "end = chunks[chunk, 2]", *loop(head, body)]

    @property
    def _wide(self) -> str:
        return compute_dtype(self.dtype)

    def _decode(self, index: int) -> list[str]:
        node = self.code.nodes[index]
        codes, scales = (self.code.nodes[arg].position for arg in node.args)
        scale = f"float32(load_{self._wide}(at{scales}, start // {BLOCK} + j))"
        copies = loop(_CODES, [f"store_uint8(codes, j, load_uint8(at{codes}, start + j))"])
        copies += loop(_SCALES, [f"store_float32(scales, j, {scale})"])
        return [
            *loop("if not is_direct:", copies),
            f"{node.op}({_places(codes, scales)}, old{index}, {self._ahead(codes)})",
        ]

    def _encode(self, position: int, slot: CodedSlot) -> list[str]:
        scale = f"start // {BLOCK} + j, {self._wide}(load_float32(scales, j))"
        copies = loop(_CODES, [f"store_uint8(at{position}, start + j, load_uint8(codes, j))"])
        copies += loop(_SCALES, [f"store_{self._wide}(at{slot.scales}, {scale})"])
        arguments = f"new{position}, {_places(position, slot.scales)}, place(start), x{slot.offset}"
        arguments += f", {self._ahead(position)}"
        return [f"encode_{slot.dtype}({arguments})", *loop("if not is_direct:", copies)]

    def _ahead(self, slot: int) -> str:
        """The next tile of the weight or of the gradient: the slots fetch those in turn."""
        position = self.positions[slot % 2]
        return f"at{position} + (start + TILE) * {item_size(self.dtypes[position])}"

    def _value(self, index: int, node: Node) -> str:
        if node.op in DECODES:
            return f"{self._wide}(load_float32(old{index}, j))"
        return super()._value(index, node)


def _places(codes: int, scales: int) -> str:
    """The addresses of the tile's codes and float32 scales, from their input positions."""
    return (
        f"select(is_direct, at{codes} + start, codes), "
        f"select(is_direct, at{scales} + start // {BLOCK} * 4, scales)"
    )
