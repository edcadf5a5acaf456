"""The rule inside an optax transformation, in the form that is quick to compile and to run."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import WEIGHT, Code, Node, ancestors, compute_dtype
from tlx_optim.ir.programs import Batching
from tlx_optim.kernels.interpreter import Keep, update_one
from tlx_optim.step.graph import OpsExecutor

_SMALL = 128 * 128


class PureExecutor(OpsExecutor):
    """Returns optax's updates in place of the new weights: each new weight less the old one."""

    def update_alike(
        self,
        code: Code,
        batching: Batching | None,
        shared: Mapping[int, Tensor],
        members: list[list[Tensor]],
        gate: Tensor,
    ) -> list[list[Tensor]]:
        def update(inputs: list[Tensor]) -> list[Tensor]:
            return _change_of_one(self.backend, self._keep, code, batching, shared, inputs, gate)

        if not _is_worth_a_loop(code, [each[WEIGHT] for each in members]):
            return list(map(update, members))
        stacks = jax.lax.map(update, list(map(jnp.stack, zip(*members))))
        return list(map(list, zip(*map(jnp.unstack, stacks))))


# Under `jit`, so that it is traced once for all weights of one shape.
@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _change_of_one(
    backend: Backend,
    keep: Keep,
    code: Code,
    batching: Batching | None,
    shared: Mapping[int, Tensor],
    inputs: list[Tensor],
    gate: Tensor,
) -> list[Tensor]:
    """`update_one`, with the weight's change in place of its new value."""
    code = code if batching or gate is not None else _without_shared_quotients(code)
    descent = None if batching else _with_descent(code)
    new, *others = update_one(backend, descent or code, shared, inputs, gate, keep, batching)
    if descent is None:
        return [_difference(new, inputs[WEIGHT]), *others]
    return [-new if gate is None else jnp.where(gate, -new, 0), *others]


def _with_descent(code: Code) -> Code | None:
    """If the new weight is the old less some tensor, the code that gives that tensor instead."""
    outputs = dict(code.outputs)
    node = code.nodes[outputs[WEIGHT]]
    if node.op != "sub":
        return None
    old, descent = (code.nodes[index] for index in node.args)
    if (old.op, old.position) != ("input", WEIGHT) or not descent.elementwise:
        return None
    return replace(code, outputs=tuple((outputs | {WEIGHT: node.args[1]}).items()))


def _without_shared_quotients(code: Code) -> Code:
    """Code in which the weight computes for itself any quotient that it shares with a slot.

    XLA would store such a tensor, for all the weights at once, in memory that is new on each call.
    A barrier on the new slots keeps it from merging the two computations again.
    """
    outputs = dict(code.outputs)
    weight, slots = outputs.pop(WEIGHT), set(outputs.values())
    earlier = [node._replace(args=()) if i in slots else node for i, node in enumerate(code.nodes)]
    own = ancestors(earlier, [weight], follow=lambda node: node.elementwise)
    own = [index for index in own if code.nodes[index].elementwise and code.nodes[index].args]
    shared = set(own) & set(ancestors(code.nodes, slots)) - slots
    if not any(code.nodes[index].op == "div" for index in shared):
        return code
    nodes, copies = list(code.nodes), dict[int, int]()
    for index in own:
        node = code.nodes[index]
        args = tuple(copies.get(arg, arg) for arg in node.args)
        copies[index] = len(nodes)
        nodes.append(
            Node("barrier", (index,), True) if index in slots else node._replace(args=args)
        )
    return Code(tuple(nodes), tuple((dict(code.outputs) | {WEIGHT: copies[weight]}).items()))


def _difference(new: Tensor, old: Tensor) -> Tensor:
    """Returns new - old, exactly for half precision. An infinity that has not changed gives 0."""
    wide = compute_dtype(str(old.dtype))
    return jnp.where(new == old, 0, new.astype(wide) - old.astype(wide))


def _is_worth_a_loop(code: Code, weights: list[Tensor]) -> bool:
    """Whether these are small matrices, for which one loop costs less than a call for each."""
    return (
        code.has_products
        and len(weights) > 1
        and all(x.size <= _SMALL and jax.typeof(x).sharding.mesh.size <= 1 for x in weights)
    )
