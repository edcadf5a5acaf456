"""The rule inside an optax transformation, in the form that is quick to compile and to run."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from tlx_optim.aliases import Tensor
from tlx_optim.ir.code import WEIGHT, Code
from tlx_optim.ir.programs import Framing
from tlx_optim.kernels.interpreter import update_one
from tlx_optim.step.graph import OpsExecutor

_SMALL = 128 * 128


class PureExecutor(OpsExecutor):
    def update_alike(
        self,
        code: Code,
        framing: Framing | None,
        shared: Mapping[int, Tensor],
        members: list[list[Any]],
        gate: Tensor,
    ) -> list[list[Tensor]]:
        def update(inputs: list[Tensor]) -> list[Tensor]:
            return self._update_one(code, framing, shared, inputs, gate)

        if not _is_worth_a_loop(code, [each[WEIGHT] for each in members]):
            return list(map(update, members))
        stacks = jax.lax.map(update, list(map(jnp.stack, zip(*members))))
        return list(map(list, zip(*map(jnp.unstack, stacks))))

    @cached_property
    def _update_one(self) -> Any:
        """Traced once for all weights of one shape. The compiler inlines it."""

        def update(code: Code, framing: Framing | None, shared: Any, inputs: Any, gate: Any) -> Any:
            return update_one(self.backend, code, shared, inputs, gate, self._keep, framing)

        return jax.jit(update, static_argnums=(0, 1))


def _is_worth_a_loop(code: Code, weights: list[Tensor]) -> bool:
    """Small products cost less than their calls, and a loop makes the same calls each time."""
    return (
        any(node.op == "matmul" for node in code.nodes)
        and len(weights) > 1
        and all(x.size <= _SMALL and jax.typeof(x).sharding.mesh.size <= 1 for x in weights)
    )
