"""Find activation checkpointing that hides weights from a backward pass for chosen weights."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tlx_optim.common.aliases import Grads

#: A node of torch's or Paddle's backward graph.
Node: TypeAlias = Any


def refuse_reentrant(
    grads: Grads, root: Node, earlier: Callable[[Node], Iterable[Node]], marker: str
) -> None:
    """Raise if a gradient is missing and a node of the graph has `marker` in its name.

    The weights inside a reentrant checkpoint are not in the graph, so they would seem unused.
    `root` is the loss's node, and `earlier(node)` gives the nodes of its inputs.
    """
    if root is None or all(grad is not None for grad in grads):
        return
    waiting, seen = [root], {}
    while waiting:
        node = waiting.pop()
        key = node.node_ptr() if hasattr(node, "node_ptr") else id(node)
        if key in seen:
            continue
        seen[key] = node
        if marker in node.name():
            raise RuntimeError(
                "the loss passes through reentrant activation checkpointing, whose weights get "
                "no gradient here. Checkpoint with use_reentrant=False."
            )
        waiting += [each for each in earlier(node) if each is not None]
