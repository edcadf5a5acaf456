"""`apply_gradients` inside `torch.compile(fullgraph=True)`.

The compiler does not read the step's Python. It gets one call whose arguments are all the tensors
that the step reads and writes, and traces through that call with stand-ins for them.
"""

import itertools
import weakref
from types import SimpleNamespace

import torch

from tlx_optim.backends.torch import private
from tlx_optim.backends.torch.backend import TorchBackend
from tlx_optim.backends.torch.tracer import compiling
from tlx_optim.common.aliases import Grads, Tensor, Weights
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.store import Store
from tlx_optim.step.pairs import checked_pairs
from tlx_optim.step.taking import StepRequest, take_step
from tlx_optim.step.variables import make_variables, number_variables

#: An attribute for each step. Those are read when they are needed, and a dict would be read once.
steps = SimpleNamespace()
_serial_numbers = itertools.count()


class _StandIns(TorchBackend):
    def __init__(self, by_id: dict[int, Tensor]) -> None:
        super().__init__()
        self._by_id = by_id

    def read(self, tensor: Tensor) -> Tensor:
        return self._by_id.get(id(tensor), tensor)

    def assign(self, target: Tensor, value: Tensor) -> None:
        self._by_id[id(target)].copy_(value)


class _Step:
    def __init__(self, store: Store, weights: Weights, has_grads: tuple[bool, ...]) -> None:
        host = store.backend_for(weights[0])
        store.recipe.check_for_graph(store.settings)
        grads = [weight if has else None for weight, has in zip(weights, has_grads)]
        pairs = checked_pairs(host, store, grads, weights)
        if pairs.active:
            make_variables(host, store, pairs)
        self.store, self.weights, self.records = weakref.ref(store), weights, pairs.active
        self.numbers = number_variables(store)

    def state(self) -> list[Tensor]:
        """The compiler reads this, and so finds the slots afresh on each call."""
        return self.numbers + [slot for record in self.records for slot in record.slots.values()]


def register(optimizer: Optimizer, weights: Weights, has_grads: tuple[bool, ...]) -> str:
    """Make what a step needs, and return its name in `steps`."""
    if optimizer._store.adapters():
        raise RuntimeError(
            "a whole graph would miss the edits of the torch optimizer that stands for this one: "
            "leave out fullgraph=True"
        )
    name, step = f"step_{next(_serial_numbers)}", _Step(optimizer._store, weights, has_grads)
    for tensor in step.state():
        private.mark_static_address(tensor)
    setattr(steps, name, step)
    weakref.finalize(optimizer._store, delattr, steps, name)
    return name


@torch.compiler.allow_in_graph
def run(name: str, grads: Grads, tensors: list[Tensor]) -> None:
    """`tensors` stand for the weights and then the state."""
    step = getattr(steps, name)
    # One may be a view of a weight. The compiler drops the copies that it does not need.
    grads = [None if grad is None else grad.clone() for grad in grads]
    compiling.backend = _StandIns(dict(zip(map(id, [*step.weights, *step.state()]), tensors)))
    try:
        take_step(step.store(), StepRequest(grads, step.weights))
    finally:
        compiling.backend = None
