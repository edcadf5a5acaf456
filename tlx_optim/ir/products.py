"""Fold the sums around a matrix product into it, as BLAS can."""

from collections import Counter
from functools import lru_cache

from tlx_optim.ir.code import Code, Node, pruned


@lru_cache(maxsize=256)
def with_fused_products(code: Code) -> Code:
    """beta·c + alpha·(a @ b) becomes a "product_sum" of a, b, c, beta and, unless it is 1, alpha.

    Its factors are "host_scalar" leaves, which stay Python's numbers.
    """
    readers = Counter([arg for node in code.nodes for arg in node.args])
    readers.update(index for _, index in code.outputs)
    nodes: list[Node] = []
    places: list[int] = []

    def factored(index: int) -> tuple[list[int], int]:
        node = code.nodes[index]
        is_scaled = node.op == "mul" and code.nodes[node.args[0]].op == "scalar"
        return ([node.args[0]], node.args[1]) if is_scaled and readers[index] == 1 else ([], index)

    for node in code.nodes:
        args = [places[arg] for arg in node.args]
        if node.op == "add":
            (beta, base), (alpha, product) = map(factored, node.args)
            if beta and code.nodes[product].op == "matmul" and readers[product] == 1:
                args = [places[arg] for arg in (*code.nodes[product].args, base)]
                for factor in (*beta, *alpha):
                    args.append(len(nodes))
                    nodes.append(code.nodes[factor]._replace(op="host_scalar"))
                node = node._replace(op="product_sum")
        places.append(len(nodes))
        nodes.append(node._replace(args=tuple(args)))
    return pruned(nodes, [(position, places[index]) for position, index in code.outputs])
