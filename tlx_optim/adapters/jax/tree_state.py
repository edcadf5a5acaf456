"""The state of an optax transformation: a tree of arrays, and its moves to and from a `Store`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tlx_optim.backends.jax.trees import Leaves
from tlx_optim.backends.jax.variables import (
    Variable,
    bits_of,
    from_bits,
    host_from_bits,
    is_variable,
    set_value,
    sharded_as,
    sharding_of,
    value_of,
)
from tlx_optim.common.aliases import Tensor, Tree, Weight
from tlx_optim.common.scalars import Traced, bare
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import TOP_CODES
from tlx_optim.ir.packing import packed
from tlx_optim.ir.slots import StoredSlot, slots_of
from tlx_optim.state.recipe import Recipe
from tlx_optim.state.record import Record
from tlx_optim.state.store import MEASURED_AT, NORMS, Counters, Edit, Progress, Store
from tlx_optim.step.pipeline import StepState

_COUNTERS = {"iterations": np.int32, "skipped_steps": np.int32, "grad_norm": np.float32}
#: Besides those: the weights' counts of updates, and the position of each group's schedule.
COUNTS, POSITIONS = "counts", "schedule_positions"
#: The prefix of a number of the whole optimizer in `counters`. It is a pair of uint32 too.
_SHARED = "shared_"


class OptimizerState(NamedTuple):
    """What `init` returns. A vector in `stats` has an entry for each weight, in the tree's order.

    `places_in` says which entry of the other vectors is a weight's.
    """

    #: For each slot, a tree like the weights', with None for a weight that has no such slot.
    slots: dict[str, Tree]
    counters: dict[str, Tensor]
    #: The numbers that rules keep for each weight. Each is a vector of float64 held as pairs of
    #: uint32, which a program without x64 leaves as they are.
    tallies: dict[str, Tensor]
    stats: dict[str, Tensor]


def cohorts_of(recipe: Recipe, records: Sequence[Record]) -> list[int]:
    """Each weight's cohort: those that a step treats alike, numbered as they first appear."""
    numbers: dict[object, int] = {}
    keys = [(record.group, recipe.update_of(record), record.lr_scale) for record in records]
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def places_in(state: OptimizerState, cohorts: list[int]) -> list[int] | None:
    """Where each weight's count and numbers are. None if the state cannot be of these weights.

    A cohort shares them, so that XLA compiles one kernel for all its weights of one shape. Only a
    run in which some weights have missed steps has them for each weight.
    """
    size = len(value_of(state.counters[COUNTS]))
    if size == len(cohorts):
        return list(range(size))
    return cohorts if size == len(set(cohorts)) else None


def checked_places(
    state: OptimizerState, recipe: Recipe, records: Sequence[Record]
) -> list[int] | None:
    """`places_in`, but also None if the state has other slots or numbers than these weights."""
    updates = list(map(recipe.update_of, records))
    wanted = {
        (record.name, name): (x.shape, x.dtype in TOP_CODES and x.dtype)
        for record, update in zip(records, updates)
        for name, x in slots_of(update, str(record.weight.dtype), record.shape).items()
    }
    found = {
        (key, name): (x.shape, str(x.dtype) in TOP_CODES and str(x.dtype))
        for name, tree in state.slots.items()
        for key, x in Leaves.of(tree).by_name().items()
    }
    numbers = {name for update in updates for name in update.required_number_names}
    if wanted != found or numbers != state.tallies.keys():
        return None
    return places_in(state, cohorts_of(recipe, records))


def from_store(
    backend: Backend,
    store: Store,
    weights: Leaves,
    records: Sequence[Record],
    positions: Sequence[int],
) -> OptimizerState:
    """Returns the store's state as a tree. A record past the store's weights starts afresh."""
    recipe, progress = store.recipe, store.progress(1 + max((x.index for x in records), default=0))
    indices, like = [record.index for record in records], next(iter(weights.values), None)
    updates = list(map(recipe.update_of, records))
    slots: dict[str, list[Tensor]] = {}
    for place, (record, update, leaf) in enumerate(zip(records, updates, weights.values)):
        wanted = slots_of(update, backend.dtype(leaf), record.shape)
        saved = _saved_slots(backend, record, wanted)
        for name, slot in wanted.items():
            column = slots.setdefault(name, [None] * len(records))
            column[place] = _first_slot(backend, saved.get(name), slot, leaf)
    if not records:  # `optax.tree_map_params` finds the slots by a tree with no leaves.
        slots = {name: [] for group in recipe.settings.groups for name in group.rule.slots()}

    def whole(values: ArrayLike, dtype: DTypeLike) -> Tensor:
        return backend.from_numpy(np.array(values, dtype), like)

    counters = {key: whole(getattr(progress.counters, key), x) for key, x in _COUNTERS.items()}
    names = sorted({name for update in updates for name in update.required_number_names})
    vectors = np.array([progress.counts[indices], *(progress.numbers[x][indices] for x in names)])
    cohorts = cohorts_of(recipe, records)
    shared = vectors[:, np.unique(cohorts, return_index=True)[1]]
    counts, *rows = shared if np.array_equal(shared[:, cohorts], vectors) else vectors
    counters[COUNTS] = whole(counts, np.int32)
    counters[POSITIONS] = whole(positions, np.int32)
    wide = backend.widest_dtype(like)
    numbers = {name: whole(bits_of(x.astype(wide)), np.uint32) for name, x in zip(names, rows)}
    for name, value in progress.shared.items():
        counters[_SHARED + name] = whole(bits_of(np.array([value], wide)), np.uint32)
    stats = {name: whole([0] * len(records), np.float32) for name in NORMS if recipe.options.stats}
    trees = {name: weights.structure.unflatten(column) for name, column in slots.items()}
    return OptimizerState(trees, counters, numbers, stats)


def _saved_slots(
    backend: Backend, record: Record, wanted: Mapping[str, StoredSlot]
) -> Mapping[str, np.ndarray]:
    if record.slots:
        return {name: backend.to_numpy(slot) for name, slot in record.slots.items()}
    return dict(pair for name, x in record.loaded.items() for pair in packed(name, x, wanted))


def _first_slot(
    backend: Backend, saved: np.ndarray | None, slot: StoredSlot, leaf: Weight
) -> Tensor:
    weight, is_like_weight = value_of(leaf), slot.own_shape is None
    if saved is not None:
        array = backend.from_numpy(saved.astype(slot.dtype), None if is_like_weight else leaf)
    elif is_like_weight:
        is_traced = isinstance(weight, jax.core.Tracer)
        place = None if is_traced else sharding_of(weight)
        array = jnp.full(slot.shape, slot.first_value, slot.dtype, device=place)
    else:
        array = backend.from_numpy(np.full(slot.shape, slot.first_value, slot.dtype), leaf)
    if not is_like_weight:
        return array
    array = sharded_as(array, weight)
    # In a variable of Flax's, it keeps the weight's metadata, such as the names of its shards.
    return jax.tree.map(lambda _: array, leaf) if jax.tree.leaves(leaf)[0] is not leaf else array


def into_store(state: OptimizerState, edit: Edit, records: Sequence[Record]) -> None:
    """Fills a new store. Its slots are the arrays of `state` themselves."""
    store = edit.store
    edit.add_weights(store.backend, records, close=True)
    trees = {name: Leaves.of(tree).by_name() for name, tree in state.slots.items()}
    for record in records:
        own = {name: arrays[record.name] for name, arrays in trees.items() if record.name in arrays}
        edit.set_slots(record, {name: Variable(value_of(x)) for name, x in own.items()}, fit=False)
    counters = {key: np.array(value_of(x)) for key, x in state.counters.items()}
    places = places_in(state, cohorts_of(store.recipe, records))
    assert store.backend is not None
    wide = store.backend.widest_dtype(None)
    numbers = {name: host_from_bits(value_of(x), wide)[places] for name, x in state.tallies.items()}
    shared = shared_numbers(state, store.backend, store.recipe)
    totals = Counters(**{key: counters[key].item() for key in _COUNTERS})
    edit.set_progress(Progress(counters[COUNTS][places], numbers, shared, totals))
    if state.stats:
        norms = {name: np.array(value_of(x), float) for name, x in state.stats.items()}
        measured_at = totals.iterations if any(map(np.any, norms.values())) else 0
        edit.set_stats(norms | {MEASURED_AT: np.full(len(records), measured_at)})


def shared_numbers(state: OptimizerState, backend: Backend, recipe: Recipe) -> dict[str, float]:
    bits = {x: value_of(state.counters[_SHARED + x]) for x in recipe.first_shared_numbers()}
    return {name: host_from_bits(x, backend.widest_dtype(None)).item() for name, x in bits.items()}


def overwrite(state: OptimizerState, new: OptimizerState) -> None:
    """Writes `new` into the dicts of `state`, so that whatever holds `state` has the new values."""
    boxed = state.counters["iterations"]  # `nnx.Optimizer` keeps each array in a variable.
    for own, other in zip(state, new):
        old, leaves = Leaves.of(own).by_name(), Leaves.of(other)
        values = list(map(value_of, leaves.values))
        for place, name in enumerate(leaves.names):
            if is_variable(old.get(name)):
                set_value(old[name], values[place])
                values[place] = old[name]
            elif is_variable(boxed):
                values[place] = type(boxed)(values[place])
        own.clear()
        own.update(leaves.structure.unflatten(values))


class InGraph:
    """An `OptimizerState` as the `StepState` that a step reads, and back."""

    def __init__(
        self, backend: Backend, state: OptimizerState, names: Sequence[str], like: Tensor
    ) -> None:
        self._backend, self._given, self._names, self._like = backend, state, names, like
        self._slots = {name: Leaves.of(tree) for name, tree in state.slots.items()}

    def traced(self, tensor: Tensor) -> Traced:
        backend, like = self._backend, self._like
        return Traced(backend.cast(tensor, backend.widest_dtype(like)), backend, like)

    def read(self, recipe: Recipe, records: Sequence[Record]) -> tuple[StepState, list[int]]:
        """Returns the state, and each weight's place in its vectors."""
        updates = list(map(recipe.update_of, records))
        wanted = [slots_of(each, str(x.weight.dtype), x.shape) for each, x in zip(updates, records)]
        given, wide = self._given, self._backend.widest_dtype(self._like)
        arrays = {name: leaves.by_name() for name, leaves in self._slots.items()}
        found = {(key, name): x for name, each in arrays.items() for key, x in each.items()}
        places = checked_places(given, recipe, records)
        if places is None:
            raise ValueError(
                "this state is of other weights, or of another optimizer. Pass a gradient for "
                "each weight that init() got, and zeros for one that is not used."
            )
        counters = {key: self.traced(given.counters[key]) for key in _COUNTERS}
        counts = self.traced(given.counters[COUNTS])
        state = StepState(
            [{x: value_of(found[key, x]) for x in own} for key, own in zip(self._names, wanted)],
            counts,
            Counters(**counters),
            {name: self.traced(from_bits(value_of(x), wide)) for name, x in given.tallies.items()},
            {MEASURED_AT: counts} | {name: self.traced(x) for name, x in given.stats.items()},
            {
                name: self.traced(from_bits(value_of(given.counters[_SHARED + name]), wide)[0])
                for name in recipe.first_shared_numbers()
            },
        )
        return state, places

    def written(self, new: StepState) -> OptimizerState:
        """Returns `new` with the structure, dtypes and shardings of the state that was read."""
        given = self._given
        counters = {key: bare(getattr(new.counters, key)) for key in _COUNTERS}
        counters |= {COUNTS: bare(new.counts), POSITIONS: value_of(given.counters[POSITIONS]) + 1}
        for name, value in new.shared.items():
            counters[_SHARED + name] = bits_of(new.counts.operand(value).reshape(1))
        slots = dict(zip(self._names, new.slots))
        arrays = OptimizerState(
            {name: [slots[key][name] for key in x.names] for name, x in self._slots.items()},
            counters,
            {name: bits_of(bare(x)) for name, x in new.numbers.items()},
            {name: bare(new.stats[name]) for name in given.stats},
        )
        old, structure = jax.tree.flatten(given)
        values = [self._backend.cast(x, str(y.dtype)) for x, y in zip(jax.tree.leaves(arrays), old)]
        return structure.unflatten(values)
