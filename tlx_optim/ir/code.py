"""The form that a traced rule takes: a list of operations with no numbers in it."""

import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

#: Where a program finds its tensors. The slots follow.
WEIGHT, GRADIENT = 0, 1

SCALARS = ("scalar", "wide_scalar", "device_scalar")

HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32", "float64")


def compute_dtype(dtype: str) -> str:
    """The dtype of the arithmetic and of the slots, for a weight of `dtype`."""
    return "float32" if dtype in HALF_DTYPES else dtype


def item_size(dtype: str) -> int:
    return int(dtype.lstrip(string.ascii_lowercase)) // 8


class AxesOptions(NamedTuple):
    """What an operation on axes needs besides its operands and its axes."""

    #: Whether the result has the shape of the weight.
    is_like_weight: bool = False
    #: What the result is rounded to, if that is not the compute dtype. See `Ops.cast`.
    dtype: str | None = None
    #: "matmul" gives alpha·(a @ b) + beta·c, and "add_identity" gives x + beta·I.
    alpha: float = 1.0
    beta: float = 1.0
    is_symmetric: bool = False


class Node(NamedTuple):
    """One operation on earlier nodes.

    Nodes that are not `elementwise` hold one number for each tensor. They are in the widest
    dtype, but for "scalar" and "narrow", which elementwise nodes read.

    Leaves: "input" (a tensor, in the compute dtype), "scalar" and "wide_scalar" (a number from
    the host) and "device_scalar" (one that may be a tensor), each found at `position`. "scale" is a
    product that is 0 when its first argument is 0, whatever the second. "round" rounds to the
    weight's dtype. "copy" keeps an input's value from being overwritten. `rounding.py` and
    `blocks.py` have the operations of small slots.
    """

    op: str
    args: tuple[int, ...] = ()
    elementwise: bool = False
    position: int = -1
    #: What a reduction of a matrix rule runs over, the sizes that "reshape" gives, or where "rows"
    #: starts and stops. Such code marks every tensor as `elementwise`, whatever the shape.
    axes: tuple[int, ...] = ()
    #: The source of a scalar's value, if that is always the same.
    literal: str | None = None
    options: AxesOptions = AxesOptions()


@dataclass(frozen=True)
class Code:
    """Nodes in the order that they are computed, and which of them replace which inputs.

    Rules that differ only in their numbers have equal code, and so share a compiled kernel.
    """

    nodes: tuple[Node, ...]
    #: (input position, node). The gradient's is handed on, and never written over the caller's.
    outputs: tuple[tuple[int, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A step looks code up in several caches, and a matrix rule has many nodes."""
        return hash((self.nodes, self.outputs))

    @cached_property
    def last_use(self) -> dict[int, int]:
        """The last node that reads each node. An output outlives them all."""
        uses = {arg: index for index, node in enumerate(self.nodes) for arg in node.args}
        return uses | {index: len(self.nodes) for _, index in self.outputs}

    @cached_property
    def readers(self) -> Counter[int]:
        """How often each node is read, by other nodes or as an output."""
        read = [arg for node in self.nodes for arg in node.args]
        return Counter(read + [index for _, index in self.outputs])

    @cached_property
    def most_alive(self) -> int:
        """The most new tensors that running the nodes in order holds at once for one weight."""
        tensors = [index for index, node in enumerate(self.nodes) if node.elementwise and node.args]
        return max(
            (sum(i <= now <= self.last_use[i] for i in tensors) for now in tensors), default=0
        )

    @cached_property
    def norms(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op == "norm"]

    @cached_property
    def has_products(self) -> bool:
        return any(node.op == "matmul" for node in self.nodes)

    @cached_property
    def scalar_count(self) -> int:
        return sum(node.op in SCALARS for node in self.nodes)

    @cached_property
    def device_scalars(self) -> list[int]:
        """The positions of the scalars that may be tensors."""
        return [node.position for node in self.nodes if node.op == "device_scalar"]


def ancestors(
    nodes: Sequence[Node],
    roots: Iterable[int],
    follow: Callable[[Node], bool] = lambda node: True,
) -> list[int]:
    """`roots` and all that they need, in order, looking behind only the nodes to `follow`."""
    found = set(roots)
    for index in reversed(range(len(nodes))):
        if index in found and follow(nodes[index]):
            found.update(nodes[index].args)
    return sorted(found)


def pruned(nodes: Sequence[Node], outputs: Sequence[tuple[int, int]]) -> Code:
    """Code with only the nodes that `outputs` need."""
    kept = ancestors(nodes, [index for _, index in outputs])
    new = {index: place for place, index in enumerate(kept)}
    return Code(
        tuple(nodes[i]._replace(args=tuple(new[arg] for arg in nodes[i].args)) for i in kept),
        tuple((position, new[index]) for position, index in outputs),
    )
