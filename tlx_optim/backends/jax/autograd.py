"""Gradients of a function with no arguments, which reads the weights from their variables."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from tlx_optim.backends.jax import private, traces
from tlx_optim.backends.jax.variables import Variable, is_of_flax, is_of_keras, set_value, value_of
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend

IMMUTABLE = """\
is a bare JAX array, which cannot be changed. Either hold the weights in variables:
    weights = [nnx.Param(array) for array in arrays]  # or params=model
    opt.apply_gradients(zip(grads, weights))
or keep the arrays, and use the optimizer as optax's:
    tx = tlx_optim.to_native(tlx_optim.Adam(1e-3, backend="jax"))
    state = tx.init(params)
    updates, state = tx.update(grads, state, params)
    params = optax.apply_updates(params, updates)"""

#: Variables that the loss has assigned to, such as a batch norm's, each with its last value.
Updates = list[tuple[Weight, Tensor]]


def is_stand_in(weight: Weight) -> bool:
    """Whether it has only a shape and a dtype, as an optimizer keeps the arrays of a tree."""
    return isinstance(weight, jax.ShapeDtypeStruct)


class JaxAutodiff(Backend):
    takes_tensors = False

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        if not callable(loss):
            raise TypeError(
                "JAX cannot differentiate a loss that has been computed already, inside "
                "`with opt.record():` or not. Pass a function that computes it, as in "
                "opt.gradient(lambda: loss_fn(model, batch), weights)."
            )
        if any(map(is_stand_in, weights)):
            raise ValueError(f"each of these weights {IMMUTABLE}")
        if frame := traces.frames.now():
            weights = [frame.inner.get(id(weight), weight) for weight in weights]
        reached: set[int] = set()
        changed: list[Weight] = []
        outside = traces.current()

        def run(values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            updates: Updates = []
            with _holding(weights, _noting(reached)(values), outside, updates):
                value = value_of(self.check_loss(loss()))
            if {id(variable) for variable, _ in updates} & set(map(id, weights)):
                raise RuntimeError("the loss function assigns to a weight that it differentiates")
            changed.extend(variable for variable, _ in updates)
            return value, [new for _, new in updates]

        value, pull_back, updated = jax.vjp(run, list(map(value_of, weights)), has_aux=True)
        seed = jnp.ones_like(value)
        if scale is not None:
            seed *= self.scalar(scale, self.dtype(value), value)
        (grads,) = pull_back(seed)
        for variable, new in zip(changed, updated):
            set_value(variable, new)
        return value, self.added_to(
            totals, [g if i in reached else None for i, g in enumerate(grads)]
        )

    def unscale(self, grad: Tensor, scale: Number, dtype: str) -> Tensor:
        with self.updating():
            return super().unscale(grad, scale, dtype)


def _noting(reached: set[int]) -> Callable[[list[Tensor]], list[Tensor]]:
    """An identity that tells which of its values the loss reaches. JAX gives the others zeros."""

    def backward(_: None, cotangents: list[Tensor]) -> tuple[list[Tensor]]:
        reached.update(i for i, x in enumerate(cotangents) if type(x) is not SymbolicZero)
        return (cotangents,)

    identity = jax.custom_vjp(lambda values: values)
    identity.defvjp(lambda values: ([x.value for x in values], None), backward, symbolic_zeros=True)
    return identity


@contextmanager
def _holding(
    weights: Weights, values: list[Tensor], outside: Any, updates: Updates
) -> Iterator[None]:
    """The variables have `values` for a while. Afterwards, every variable is as it was."""
    pairs = list(zip(weights, values))
    with ExitStack() as stack:
        if "flax.nnx" in sys.modules:
            own = [pair for pair in pairs if is_of_flax(pair[0])]
            stack.enter_context(_in_flax(own, outside, updates))
        if (keras := sys.modules.get("keras")) and keras.backend.backend() == "jax":
            own = [pair for pair in pairs if is_of_keras(pair[0])]
            stack.enter_context(_in_keras(keras, own, updates))
        for weight, value in pairs:
            if isinstance(weight, Variable):
                stack.callback(weight.set, weight.get())
                weight.set(value)
        yield


@contextmanager
def _in_flax(pairs: Updates, outside: Any, updates: Updates) -> Iterator[None]:
    with private.flax_allowing_changes(outside) as assigned:
        for variable, value in pairs:
            variable.set_raw_value(value)
        yield
        # A transformation inside the loss hands back even the weights that it left alone.
        weights = {id(variable) for variable, _ in pairs}
        updates += [(x, x.get_raw_value()) for x, _ in assigned.values() if id(x) not in weights]


@contextmanager
def _in_keras(keras: ModuleType, pairs: Updates, updates: Updates) -> Iterator[None]:
    outer, scope = traces.keras_scope(), keras.StatelessScope(pairs, collect_losses=True)
    scope.state_mapping = (outer.state_mapping if outer else {}) | scope.state_mapping
    scope.updated, add_update = {}, scope.add_update

    def noted(update: tuple[Weight, Tensor]) -> None:
        scope.updated[id(update[0])] = update
        add_update(update)

    scope.add_update = noted
    with scope:
        yield
    updates += scope.updated.values()
