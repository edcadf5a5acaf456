"""Split a matrix rule into what works element by element, and what needs the whole matrix.

The first runs in place on whatever part of a weight a rank holds. Only the second, such as Muon's
iterations, must be brought together on one rank.
"""

from functools import lru_cache
from typing import NamedTuple

from tlx_optim.ir.blocks import scale_positions
from tlx_optim.ir.code import GRADIENT, Code, Node, ancestors, pruned
from tlx_optim.ir.operations import ON_AXES
from tlx_optim.ir.programs import Batching


class Stages(NamedTuple):
    """Three stages, which all read the rule's scalars. Only `after` writes."""

    #: Each reads the rule's inputs, and outputs one input of `middle` in the gradient's place.
    before: tuple[Code, ...]
    #: Its inputs are the results of `before`, and then the `own_slots`. It replaces those slots,
    #: and has `handed` more outputs at the positions after them.
    middle: Code
    batching: Batching
    #: The rule's positions of the slots that have shapes of their own.
    own_slots: tuple[int, ...]
    handed: int
    #: It reads the rule's inputs, and at the next positions what `middle` has handed on.
    after: Code


@lru_cache(maxsize=1024)
def stages_of(code: Code, batching: Batching) -> Stages:
    nodes, shapes, scales = code.nodes, batching.own_shapes, scale_positions(code)
    own_slots = [at for at, shape in enumerate(shapes) if shape is not None and at not in scales]
    by_element, early = _kinds_of_nodes(code, own_slots)
    tensors = {index for index, node in enumerate(nodes) if node.elementwise}

    written = [output for output in code.outputs if output[0] not in own_slots]
    handed = _first_of(code, [index for _, index in written], tensors - by_element)
    after = _reading(nodes, {index: at for at, index in enumerate(handed, len(shapes))})

    new_slots = [output for output in code.outputs if output[0] in own_slots]
    results = [*handed, *(index for _, index in new_slots)]
    taken = _first_of(code, results, tensors & early)
    slot_places = {position: at for at, position in enumerate(own_slots, len(taken))}
    inputs = {index: at for at, index in enumerate(taken)}
    inputs |= {i: slot_places[nodes[i].position] for i in tensors if _reads(nodes[i], own_slots)}
    outputs = [(slot_places[position], index) for position, index in new_slots]
    outputs += enumerate(handed, len(taken) + len(own_slots))
    own_shapes = (*[None] * len(taken), *(shapes[at] for at in own_slots), *[None] * len(handed))
    return Stages(
        tuple(_as_new_gradient(nodes, index) for index in taken),
        pruned(_reading(nodes, inputs), outputs),
        Batching(batching.view, own_shapes),
        tuple(own_slots),
        len(handed),
        pruned(after, written),
    )


def _kinds_of_nodes(code: Code, own_slots: list[int]) -> tuple[set[int], set[int]]:
    """Returns the nodes that a shard is enough for, and those of them that depend on no others."""
    like_weight, by_element, early = set[int](), set[int](), set[int]()
    for index, node in enumerate(code.nodes):
        tensors = {arg for arg in node.args if code.nodes[arg].elementwise}
        if node.op in ON_AXES:
            is_like_weight = node.options.is_like_weight
        elif _reads(node, own_slots):
            is_like_weight = False
        else:
            is_like_weight = node.op == "input" or not tensors.isdisjoint(like_weight)
            if tensors <= like_weight:
                by_element.add(index)
            if tensors <= early:
                early.add(index)
        if is_like_weight:
            like_weight.add(index)
    return by_element, early


def _first_of(code: Code, results: list[int], wanted: set[int]) -> list[int]:
    """Returns the `wanted` nodes that one meets first on the way back from `results`."""
    return [
        i
        for i in ancestors(_reading(code.nodes, dict.fromkeys(wanted, -1)), results)
        if i in wanted
    ]


def _reads(node: Node, positions: list[int]) -> bool:
    return node.op == "input" and node.position in positions


def _reading(nodes: tuple[Node, ...], positions: dict[int, int]) -> list[Node]:
    """Returns `nodes`, with some replaced by the inputs at these positions."""
    return [
        Node("input", (), True, positions[index]) if index in positions else node
        for index, node in enumerate(nodes)
    ]


def _as_new_gradient(nodes: tuple[Node, ...], index: int) -> Code:
    if nodes[index].op == "input":  # `middle` may hand on a view of it, which `after` overwrites.
        nodes, index = (*nodes, Node("copy", (index,), True)), len(nodes)
    return pruned(nodes, [(GRADIENT, index)])
