"""The rule inside an optax transformation, in the form that is quick to compile and to run."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.code import WEIGHT, Code, compute_dtype
from tlx_optim.ir.programs import Batching
from tlx_optim.kernels.interpreter import update_one
from tlx_optim.step.graph import OpsExecutor

_SMALL = 128 * 128


class PureExecutor(OpsExecutor):
    """In place of each new weight it gives the update: the new one less the old."""

    def update_alike(
        self,
        code: Code,
        batching: Batching | None,
        shared: Mapping[int, Tensor],
        members: list[list[Any]],
        gate: Tensor,
    ) -> list[list[Tensor]]:
        def update(inputs: list[Tensor]) -> list[Tensor]:
            return self._update_one(code, batching, shared, inputs, gate)

        if not _is_worth_a_loop(code, [each[WEIGHT] for each in members]):
            return list(map(update, members))
        stacks = jax.lax.map(update, list(map(jnp.stack, zip(*members))))
        return list(map(list, zip(*map(jnp.unstack, stacks))))

    @cached_property
    def _update_one(self) -> Any:
        """Traced once for all weights of one shape. The compiler inlines it."""

        def update(
            code: Code, batching: Batching | None, shared: Any, inputs: Any, gate: Any
        ) -> Any:
            descent = None if batching else _with_descent(code)
            new, *others = update_one(
                self.backend, descent or code, shared, inputs, gate, self._keep, batching
            )
            if descent is None:
                return [_difference(new, inputs[WEIGHT]), *others]
            return [-new if gate is None else jnp.where(gate, -new, 0), *others]

        return jax.jit(update, static_argnums=(0, 1))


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


def _difference(new: Tensor, old: Tensor) -> Tensor:
    """In float32 it is exact for half precision. A mask's infinity stays as it is."""
    wide = compute_dtype(str(old.dtype))
    return jnp.where(new == old, 0, new.astype(wide) - old.astype(wide))


def _is_worth_a_loop(code: Code, weights: list[Tensor]) -> bool:
    """Small products cost less than their calls, and a loop makes the same calls each time."""
    return (
        any(node.op == "matmul" for node in code.nodes)
        and len(weights) > 1
        and all(x.size <= _SMALL and jax.typeof(x).sharding.mesh.size <= 1 for x in weights)
    )
