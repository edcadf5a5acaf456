"""Our optimizer as an `optax.GradientTransformation`."""

from collections.abc import Mapping, Sequence

import jax
import optax

from tlx_optim.adapters.jax.pure import PureOptimizer, others_in
from tlx_optim.adapters.trainer import Driver
from tlx_optim.common.aliases import Tree, Weight
from tlx_optim.optimizer import FunctionalAdapter, Optimizer


class Transformation(optax.GradientTransformation, FunctionalAdapter):
    """`init(params)` gives a state, and `update(grads, state, params)` the updates and the next.

    Where a method takes `state`, that may also be a chain's state, or an `nnx.Optimizer`.
    """

    @property
    def wrapped(self) -> Optimizer:
        """The tlx_optim optimizer whose settings it has."""
        return self._pure.optimizer

    def averaged(self, state: Tree, params: Tree) -> Tree:
        """A tree like `params` with the averaged weights: see `Optimizer.averaged`."""
        return self._pure.averaged(state, params)

    def stats(self, state: Tree, params: Tree) -> dict[str, dict[str, float]]:
        """Each weight's norms in the last update: see `Optimizer.stats`."""
        return self._pure.with_copies(state, params)[0].stats()

    def shared_numbers(self, state: Tree) -> dict[str, float]:
        """The numbers that the rule keeps for all weights, such as Prodigy's "d"."""
        return self._pure.shared_numbers(state)

    def __repr__(self) -> str:
        return f"<optax's form of {self.wrapped!r}; for Keras's, build that with params=model>"

    @property
    def _pure(self) -> PureOptimizer:
        return self.init.__self__

    def _as_optimizer(
        self, state: Tree, weights: Mapping[str, Weight], trainable: Sequence[str]
    ) -> Optimizer:
        for setting in self.wrapped._store.settings.traced():
            raise ValueError(
                f"a checkpoint holds hyperparameters as numbers, and {setting.name} is an array "
                "or a schedule here. Pass a tx that is built with numbers, or save the state with "
                "Orbax."
            )
        left_out = others_in(state)
        if left_out:
            raise ValueError(
                "a checkpoint holds only the state of tlx_optim's transformation, and would lose "
                f"{left_out[0]} beside it. To resume the whole chain, save its state with Orbax. "
                "To leave the rest out, pass only that part of the state which tx.init made."
            )
        return self._pure.as_optimizer(state, weights, trainable)


def wrap(driver: Driver) -> Transformation:
    with jax.core.eval_context():  # A train state is often made inside `jit` or `eval_shape`.
        pure = PureOptimizer(driver)
    return Transformation(pure.init, pure.update)
