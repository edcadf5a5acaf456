"""Order code for a framework with in-place and multiply-add operations.

Each of a framework's operations is a pass over memory, so the fewer of them, and the fewer new
tensors, the faster the step.
"""

from functools import lru_cache
from typing import NamedTuple

from tlx_optim.ir.blocks import DECODES
from tlx_optim.ir.code import GRADIENT, Code
from tlx_optim.ir.operations import ARITHMETIC

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")
_OVERWRITING = (
    *(*ARITHMETIC, "sqrt", "abs", "maximum", "minimum"),
    *("add_scaled", "addcmul", "addcdiv", "blend"),
)


class Instruction(NamedTuple):
    """A node's operation, or one of these, where c is `sign` times the scalar node `factor`:

    "add_scaled" a + c·b; "addcmul" a + c·b·d; "addcdiv" a + c·b/d; and "blend" e·a + c·b, where e
    is the scalar node `base_factor`. The decoding of an 8-bit slot may also multiply it by c.
    """

    result: int
    op: str
    args: tuple[int, ...]
    factor: int | None = None
    sign: int = 1
    base_factor: int | None = None
    #: Whether the result may overwrite the first argument.
    in_place: bool = False
    #: The nodes that nothing reads after this.
    frees: tuple[int, ...] = ()


@lru_cache(maxsize=256)
def schedule(code: Code) -> tuple[Instruction, ...]:
    """Returns the nodes as instructions, fused where they can be, and in place where safe."""
    instructions = _fused(code)
    last_read = {arg: each.result for each in instructions.values() for arg in each.args}
    last_read |= {index: len(code.nodes) for _, index in code.outputs}

    def overwritable(each: Instruction) -> bool:
        if not each.args or each.op not in _OVERWRITING:
            return False
        return code.nodes[each.args[0]].elementwise and last_read[each.args[0]] == each.result

    # A weight or a slot is overwritten only on the way to its own new value.
    in_place = set()
    for position, index in code.outputs:
        chain = []
        while overwritable(instructions[index]):
            chain.append(index)
            index = instructions[index].args[0]
        source = code.nodes[index]
        if source.op == "input" and source.position == position != GRADIENT:
            in_place.update(chain)
    in_inputs = in_place | {i for i, node in enumerate(code.nodes) if node.op == "input"}
    return tuple(
        each._replace(
            in_place=each.result in in_place
            or (overwritable(each) and each.args[0] not in in_inputs),
            frees=tuple(arg for arg in each.args if last_read[arg] == each.result),
        )
        for each in instructions.values()
    )


@lru_cache(maxsize=256)
def read_as_stored(code: Code) -> frozenset[int]:
    """The inputs that need no cast, since each operation that reads them has a wider operand."""
    needs_cast = {index for _, index in code.outputs}
    for each in schedule(code):
        if each.op in ("add_scaled", "addcmul", "addcdiv"):
            needs_cast.add(each.args[0])
        elif each.op != "place" and (each.op != "mul" or code.nodes[each.args[1]].elementwise):
            needs_cast.update(each.args)
    return frozenset(i for i, node in enumerate(code.nodes) if node.op == "input") - needs_cast


def _fused(code: Code) -> dict[int, Instruction]:
    nodes, readers = code.nodes, code.readers
    instructions: dict[int, Instruction] = {}

    def absorbable(index: int, *ops: str) -> bool:
        return nodes[index].op in ops and nodes[index].elementwise and readers[index] == 1

    def scaled(index: int) -> bool:
        is_product = absorbable(index, "mul") and instructions[index].op == "mul"
        return is_product and nodes[nodes[index].args[0]].op == "scalar"

    for index, node in enumerate(nodes):
        args = node.args
        if node.op in _COMMUTATIVE and not nodes[args[0]].elementwise:
            args = args[::-1]
        each = Instruction(index, node.op, args)
        if node.op == "mul" and absorbable(args[0], *DECODES) and nodes[args[1]].op == "scalar":
            each = instructions.pop(args[0])._replace(result=index, factor=args[1])
        if node.op in ("add", "sub") and all(nodes[arg].elementwise for arg in args):
            base, term = args
            each = each._replace(sign=1 if node.op == "add" else -1)
            if scaled(term):
                del instructions[term]
                factor, term = nodes[term].args
                each = each._replace(op="add_scaled", args=(base, term), factor=factor)
            inner = nodes[term]
            if absorbable(term, "mul", "div") and all(nodes[a].elementwise for a in inner.args):
                del instructions[term]
                each = each._replace(op=f"addc{inner.op}", args=(base, *inner.args))
            elif each.op == "add_scaled" and scaled(base):
                del instructions[base]
                base_factor, base = nodes[base].args
                each = each._replace(op="blend", args=(base, term), base_factor=base_factor)
        instructions[index] = each
    return instructions
