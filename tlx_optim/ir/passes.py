"""Rewrite code for the kernels that run it, and split it into passes over memory.

A rule that needs a tensor's norm, such as Lamb, reads the tensor once more to compute it. That pass
writes nothing. The last pass computes the update afresh, and writes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code, Node, ancestors, pruned
from tlx_optim.ir.operations import function_of

#: Code whose first pass measures the norm of the gradient.
GRADIENT_NORM = Code((Node("input", (), True, GRADIENT), Node("norm", (0,))), ())


@dataclass(frozen=True)
class Pass:
    #: The nodes to compute for each element, in order, with the leaves that they read.
    nodes: tuple[int, ...]
    #: Those of `nodes` that hold a number for each tensor: the columns of the pass's table.
    per_tensor: tuple[int, ...]
    #: The "norm" nodes that the pass measures; none in the last pass.
    norms: tuple[int, ...]


@dataclass(frozen=True)
class TypedPass:
    """A pass, with the dtypes that it is compiled for. A generator adds how to write it."""

    code: Code
    part: Pass
    #: How each input is stored.
    dtypes: tuple[str, ...]

    @property
    def dtype(self) -> str:
        return self.dtypes[WEIGHT]

    @property
    def outputs(self) -> tuple[tuple[int, int], ...]:
        return () if self.part.norms else self.code.outputs

    @property
    def positions(self) -> list[int]:
        """The inputs whose addresses the pass needs."""
        nodes = (self.code.nodes[index] for index in self.part.nodes)
        read = {node.position for node in nodes if node.op == "input"}
        return sorted(read | {position for position, _ in self.outputs} | {WEIGHT})


def indented(lines: Sequence[str], spaces: int) -> str:
    return "\n".join(" " * spaces + line for line in lines)


@lru_cache(maxsize=256)
def split(code: Code) -> tuple[Pass, ...]:
    """Returns a pass for each level of norms that depend on norms, and last the writing one."""
    depths: list[int] = []
    for node in code.nodes:
        depths.append(max((depths[arg] for arg in node.args), default=0) + (node.op == "norm"))
    passes = []
    for depth in range(1, max(depths, default=0) + 1):
        norms = [index for index in code.norms if depths[index] == depth]
        passes.append(_pass(code, [code.nodes[index].args[0] for index in norms], norms))
    return (*passes, _pass(code, [index for _, index in code.outputs], []))


@lru_cache(maxsize=256)
def measuring(code: Code, positions: tuple[int, ...]) -> Code:
    """Returns code that takes the norms of the outputs at `positions`, in place of writing them.

    The norms are its last nodes, in the order of `positions`.
    """
    outputs = dict(code.outputs)
    norms = [Node("norm", (outputs.pop(position),)) for position in positions]
    return Code((*code.nodes, *norms), tuple(outputs.items()))


@lru_cache(maxsize=256)
def given_norms(code: Code) -> Code:
    """Returns `code` with each norm read as one more scalar, after its own."""
    return pruned(_with_norms_as_scalars(code), code.outputs)


@lru_cache(maxsize=256)
def measured_tensors(code: Code) -> list[Code]:
    """Returns, for each norm, code that outputs the measured tensor in the gradient's place.

    It reads any earlier norm as `given_norms` does.
    """
    nodes = _with_norms_as_scalars(code)
    return [pruned(nodes, [(GRADIENT, code.nodes[index].args[0])]) for index in code.norms]


def _with_norms_as_scalars(code: Code) -> list[Node]:
    nodes = list(code.nodes)
    for position, index in enumerate(code.norms, code.scalar_count):
        nodes[index] = Node("wide_scalar", position=position)
    return nodes


@lru_cache(maxsize=256)
def keeping_measured(code: Code, first_position: int) -> Code:
    """Returns `code` with one more output for each temporary tensor that a norm is taken of.

    A "barrier" follows it, so that a compiler reads it again and does not keep its operands too.
    """
    measured = {code.nodes[index].args[0] for index in code.norms}
    measured -= {index for _, index in code.outputs}
    nodes: list[Node] = []
    places, kept = list[int](), []
    for index, node in enumerate(code.nodes):
        nodes.append(node._replace(args=tuple(places[arg] for arg in node.args)))
        if index in measured and node.args:
            kept.append(len(nodes))
            nodes.append(Node("barrier", (len(nodes) - 1,), True))
        places.append(len(nodes) - 1)
    outputs = [(position, places[index]) for position, index in code.outputs]
    return Code(tuple(nodes), (*outputs, *enumerate(kept, first_position)))


def per_tensor_values(
    math: object,
    code: Code,
    wanted: Sequence[int],
    known: dict[int, Tensor],
    leaf: Callable[[int], Tensor],
) -> list[Tensor]:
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
