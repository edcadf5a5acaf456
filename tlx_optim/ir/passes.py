"""Split code into passes over memory, for the generators of compiled kernels.

A norm must be complete before anything that reads it can start. So each depth of norms gets a
pass that writes nothing, and the last pass computes the update afresh and writes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tlx_optim.ir.code import Code, ancestors
from tlx_optim.ir.operations import function_of


@dataclass(frozen=True)
class Pass:
    #: The nodes to compute for each element, in order, with the leaves that they read.
    nodes: tuple[int, ...]
    #: Those of `nodes` that hold a number for each tensor: the columns of the pass's table.
    per_tensor: tuple[int, ...]
    #: The "norm" nodes that the pass measures; none in the last pass.
    norms: tuple[int, ...]


@lru_cache(maxsize=256)
def split(code: Code) -> tuple[Pass, ...]:
    depths: list[int] = []
    for node in code.nodes:
        depths.append(max((depths[arg] for arg in node.args), default=0) + (node.op == "norm"))
    passes = []
    for depth in range(1, max(depths, default=0) + 1):
        norms = [i for i, node in enumerate(code.nodes) if node.op == "norm" and depths[i] == depth]
        passes.append(_pass(code, [code.nodes[index].args[0] for index in norms], norms))
    return (*passes, _pass(code, [index for _, index in code.outputs], []))


def per_tensor_values(
    math: Any,
    code: Code,
    wanted: Sequence[int],
    known: dict[int, Any],
    leaf: Callable[[int], Any],
) -> list[Any]:
    """Compute the `wanted` nodes for all tensors at once, in the widest dtype.

    `known` has a vector for each norm measured so far, and `leaf(index)` gives a leaf's number.
    """
    for index in ancestors(code.nodes, wanted, follow=lambda node: node.op != "norm"):
        if index in known:
            continue
        node = code.nodes[index]
        args = [known[arg] for arg in node.args]
        if not args:
            known[index] = leaf(index)
        else:
            known[index] = args[0] if node.op == "narrow" else function_of(node.op, math)(*args)
    return [known[index] for index in wanted]


def _pass(code: Code, results: list[int], norms: list[int]) -> Pass:
    nodes = ancestors(code.nodes, results, follow=lambda node: node.elementwise)
    per_tensor = [index for index in nodes if code.nodes[index].op == "narrow"]
    return Pass(tuple(nodes), tuple(per_tensor), tuple(norms))
