"""An optimizer as two pure functions of trees. The caller holds the state."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from tlx_optim.adapters.jax import tree_state
from tlx_optim.adapters.jax.executor import PureExecutor
from tlx_optim.adapters.jax.tree_state import POSITIONS, OptimizerState
from tlx_optim.adapters.trainer import Driver
from tlx_optim.backends.jax.kernels import returned
from tlx_optim.backends.jax.trees import Leaves, known_as, looks_stacked, views_in_tree
from tlx_optim.backends.jax.variables import Variable, is_variable, set_value, value_of
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Tensor, Tree, Weight
from tlx_optim.common.scalars import Traced
from tlx_optim.common.traced_settings import TracedSetting, bound
from tlx_optim.interface.registry import get_backend, working_copy
from tlx_optim.ir.programs import only_adds_to_weight
from tlx_optim.ir.rule import MatrixRule
from tlx_optim.ir.slots import slots_of
from tlx_optim.layers.view import View
from tlx_optim.lr.base import LRScheduler
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.rates import FunctionOfCount, PerUpdate, takes_count
from tlx_optim.state.record import Record
from tlx_optim.state.settings import LearningRate
from tlx_optim.state.store import Adapter, Edit, Store
from tlx_optim.step.checks import require_rates, warn_of_unused_slot_dtype
from tlx_optim.step.pairs import Pairs
from tlx_optim.step.pipeline import run_pipeline
from tlx_optim.step.unknown_weights import refuse_unknown_weights
from tlx_optim.weights import check_float, check_shape, label, named_weights

_HANDED_OVER = (
    "to_native has made an optax transformation tx of this optimizer, so its settings are fixed, "
    "and the run is in the state that tx.init and tx.update return. Read state.counters, and give "
    "save and load the pair (tx, state)."
)
#: Where each optimizer's schedules stood when it was first handed over.
_first_positions: "weakref.WeakKeyDictionary[Optimizer, list[int]]" = weakref.WeakKeyDictionary()
_traced_settings: "weakref.WeakKeyDictionary[Optimizer, dict[TracedSetting, Any]]" = (
    weakref.WeakKeyDictionary()
)


class PureOptimizer:
    """optax's `init` and `update` for an optimizer. `init` starts from that one's own state."""

    def __init__(self, driver: Driver) -> None:
        self.optimizer, self._store = driver.optimizer, driver.store
        self._backend, self._recipe, store = get_backend("jax"), driver.store.recipe, driver.store
        with store.edit() as edit:
            settings = store.settings
            if not store.handed_over:
                store.require_whole("to_native")
                settings = settings.with_each_lr(cache(_adopted))
            if not driver.step_schedules and any(map(callable, settings.lr_sources())):
                raise ValueError("step_schedules=False is not possible: the state counts the steps")
            for source in settings.lr_sources():
                _check_formula(source)
            self._recipe.check_for_graph(settings)
            if not store.handed_over:
                edit.set_settings(settings)
                edit.hand_over(_HANDED_OVER)
        positions = [getattr(source, "last_epoch", 0) for source in settings.lr_sources()]
        self._positions = _first_positions.setdefault(self.optimizer, positions)
        #: Each weight's group and view, and its place in the optimizer's own state, by its name.
        self._known = {record.name: record for record in (*store.records.values(), *store.waiting)}
        #: The structure and the cohorts of each tree seen so far, by the names of its leaves.
        self._trees: dict[tuple[str, ...], tuple[Leaves, list[int]]] = {}
        self._traced = _traced_settings.setdefault(self.optimizer, _taken_out(settings.traced()))
        # With arrays as settings, each call has a new optimizer, and would compile again.
        is_lasting = all(map(callable, self._traced.values()))
        self._update = jax.jit(self._traced_update) if is_lasting else self._traced_update

    def init(self, params: Tree) -> OptimizerState:
        weights, store = Leaves.of(params), self._store
        for name, leaf in zip(weights.names, weights.values):
            if id(leaf) in store.records:  # It may be unnamed, or tied.
                self._known[name] = store.records[id(leaf)]
        records = self._records(weights, weights.values)
        return tree_state.from_store(
            self._backend, store, weights, records, self._start_positions()
        )

    def update(
        self, grads: Tree, state: OptimizerState, params: Tree = None
    ) -> tuple[Tree, OptimizerState]:
        if not isinstance(state, OptimizerState):
            raise TypeError(
                "update takes (grads, state, params), with the state that init returned; got a "
                f"{type(state).__name__} as the state"
            )
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(params)):
            # A model of Equinox may hold functions, which `jit` does not take.
            params = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params)
        return self._update(grads, state, params)

    def as_optimizer(
        self, holder: Tree, weights: Mapping[str, Weight], trainable: Sequence[str]
    ) -> Optimizer:
        """Returns an ordinary optimizer of `weights`, with the state that is in `holder`.

        What is loaded into that optimizer is written back to the state.
        """
        state = _state_in(holder)
        if shape := value_of(state.counters["iterations"]).shape:
            raise ValueError(
                f"the state holds a sweep of the shape {shape}. Take one run out of it and of the "
                "weights, as in jax.tree.map(lambda x: x[0], state)"
            )
        tree = self._tree_of(state, weights, trainable)
        tree = tree._replace(values=[weights[known_as(name, weights)] for name in tree.names])
        copied = copy.copy(self.optimizer)
        store = Store(self._store.name, self._recipe, self._backend)
        copied._use_store(store)
        records = [
            replace(record, index=place, slots={}, loaded={})
            for place, record in enumerate(self._records(tree, tree.values))
        ]
        with store.edit() as edit:
            edit.set_stopped_rates(self._store.stopped_rates)
            tree_state.into_store(state, edit, records)
        positions = value_of(state.counters[POSITIONS]).tolist()
        for source, position in zip(store.settings.lr_sources(), positions, strict=True):
            if isinstance(source, LRScheduler):
                source.load_state_dict(source.state_dict() | {"last_epoch": position})
            elif isinstance(source, PerUpdate):
                source.follows = store.cells.iterations
        write_back = partial(self.take_load, store, state, tree, getattr(holder, "step", None))
        store.attach(_WriteBack(write_back), owned=True)
        return copied

    def with_copies(self, holder: Tree, params: Tree) -> tuple[Optimizer, dict[str, Variable]]:
        leaves = Leaves.of(params).by_name().items()
        copies = {key: Variable(value_of(x)) for key, x in leaves if hasattr(x, "dtype")}
        floats = [key for key, x in copies.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        return self.as_optimizer(holder, copies, floats), copies

    def averaged(self, holder: Tree, params: Tree) -> Tree:
        copied, copies = self.with_copies(holder, params)
        with copied.averaged():
            leaves = Leaves.of(params).by_name().items()
            values = [value_of(copies.get(name, leaf)) for name, leaf in leaves]
        return jax.tree.structure(params).unflatten(values)

    def shared_numbers(self, holder: Tree) -> dict[str, float]:
        return tree_state.shared_numbers(_state_in(holder), self._backend, self._recipe)

    def take_load(self, store: Store, state: OptimizerState, tree: Leaves, step: Any) -> None:
        """Writes what `store` has loaded into `state`. `step` is an `nnx.Optimizer`'s own count."""
        records, sources = list(store.records.values()), self._store.settings.lr_sources()
        for new, old in zip(records, self._records(tree, tree.values)):
            kept = {"param": None, "weight": None, "group": new.group, "view": new.view}
            self._known[new.name] = replace(old, **kept)  # type: ignore[arg-type]
        positions = [getattr(source, "last_epoch", 0) for source in sources]
        plain = tree._replace(values=list(map(value_of, tree.values)))
        self._records(tree, tree.values)  # New groups may change which weights share a count.
        new_state = tree_state.from_store(self._backend, store, plain, records, positions)
        tree_state.overwrite(state, new_state)
        with self._store.edit(sync=False) as edit:
            edit.set_stopped_rates(store.stopped_rates)
        if is_variable(step):
            calls = new_state.counters["iterations"] + new_state.counters["skipped_steps"]
            set_value(step, calls.astype(step.dtype))

    def _start_positions(self) -> list[int]:
        """Returns each schedule's first position. Groups that a load has added get the first's."""
        count = len(self._store.settings.groups)
        return (self._positions + self._positions[:1] * count)[:count]

    def _records(self, tree: Leaves, weights: Sequence[Tensor]) -> list[Record]:
        store, records = self._store, []
        unused = len(store.records) + len(store.waiting)
        for name, weight in zip(tree.names, weights):
            what = label(name, 0)
            if not hasattr(weight, "dtype"):
                raise TypeError(f"{what} must be an array, got {type(weight).__name__}")
            check_float(self._backend, weight, what)
            if (other := known_as(name, self._known)) != name:
                self._known[name] = self._known[other]
            if name not in self._known and unused:
                names = [x for x in self._known if x is not None]
                advice = arguments.suggestion(name, names) if names else "They have no names."
                raise ValueError(
                    f"{what} is not among this optimizer's params, which go by their paths in the "
                    f"tree. Build it with params= the whole tree, or with groups of that. {advice}"
                )
            known = self._known.get(name) or Record(None, None, tuple(weight.shape), unused)
            if unused:
                check_shape(self._backend, weight, known.shape, what)
            records.append(
                replace(known, param=weight, weight=weight, name=name, shape=weight.shape)
            )
        self._view_by_layers(tree, records)
        self._view_by_names(tree.unboxed_names(), records)
        self._trees.pop(tree.names, None)
        self._trees[tree.names] = (
            tree._replace(values=[]),
            tree_state.cohorts_of(self._recipe, records),
        )
        return records

    def _view_by_layers(self, tree: Leaves, records: list[Record]) -> None:
        """Takes the views from the tree itself if that is a model, as one of Equinox is."""
        if all(record.view for record in records):
            return
        model = tree.structure.unflatten([value_of(record.weight) for record in records])
        if working_copy(model, with_values=False):
            views = {x.name: x.view for x in named_weights(model, "params")}
            for record in records:
                if record.view is None and (view := views.get(record.name)):
                    self._set_view(record, view)

    def _view_by_names(self, names: Sequence[str], records: list[Record]) -> None:
        """Infers views from Flax's names for the leaves, since a tree has no layers to ask."""
        groups = {name: self._store.settings.groups[x.group] for name, x in zip(names, records)}
        shapes = {name: record.shape for name, record in zip(names, records)}
        views = {}
        if any(isinstance(group.rule, MatrixRule) for group in groups.values()):
            views = views_in_tree(shapes, {name: group.stacked for name, group in groups.items()})
        for record, (name, group) in zip(records, groups.items()):
            rule = group.rule
            if record.view is not None:
                continue
            is_unsettled = group.stacked is None and looks_stacked(name, shapes)
            if is_unsettled and self._recipe.tells_members_apart(rule):
                raise ValueError(
                    f"{label(name, 0)} of the shape {record.shape} seems to be a stack of layers, "
                    "as Linen's scan makes. Give the stacked leaves a group with stacked=1, as in "
                    "params=tlx_optim.groups(tree, {'layers.*': {'stacked': 1}}), or with "
                    "stacked=0 to take each as one weight. Or pass params=model, which for Linen "
                    "is (module.bind(variables), lambda model: model(x))."
                )
            if views and isinstance(rule, MatrixRule):
                # Adafactor factors a tree's leaves as they are stored, as optax's does.
                view = View.bare(record.shape) if rule._is_symmetric else views[name]
                self._set_view(record, view)

    def _set_view(self, record: Record, view: View) -> None:
        with self._store.edit(sync=False) as edit:
            edit.set_view(record, view)
            edit.set_view(self._known.get(record.name, record), view)  # For `explain()`.

    def _tree_of(
        self, state: OptimizerState, weights: Mapping[str, Weight], trainable: Sequence[str]
    ) -> Leaves:
        """Returns the tree that `state` was made for: the latest that fits it and `weights`."""
        with_slots = {name for tree in state.slots.values() for name in Leaves.of(tree).names}
        trees = [
            tree
            for tree, cohorts in self._trees.values()
            if with_slots <= {*tree.names} and tree_state.places_in(state, cohorts) is not None
        ]
        trees = trees or [self._tree_in(state, with_slots, weights, trainable)]
        for tree in reversed(trees):
            if all(known_as(name, weights) in weights for name in tree.names):
                return tree
        name = next(x for x in trees[-1].names if known_as(x, weights) not in weights)
        raise _not_in_model(name, weights)

    def _tree_in(
        self,
        state: OptimizerState,
        with_slots: set[str],
        weights: Mapping[str, Weight],
        trainable: Sequence[str],
    ) -> Leaves:
        """Works out the tree of a state that another transformation has made, as in a sweep.

        The slots show it. A weight with no slots looks like a leaf that was filtered out, so it is
        taken to train unless `params=` leaves it out.
        """
        for name in with_slots:
            if known_as(name, weights) not in weights:
                raise _not_in_model(name, weights)
        outline = next(iter(state.slots.values()), OrderedDict.fromkeys(trainable))
        places, trained = Leaves.of(outline, with_gaps=True), set(trainable)
        names = with_slots | {
            name
            for name in places.names
            if known_as(name, weights) in trained and self._trains_with_no_slots(name, weights)
        }
        values = [weights[known_as(x, weights)] if x in names else None for x in places.names]
        tree = Leaves.of(places.structure.unflatten(values))
        if tree_state.checked_places(state, self._recipe, self._records(tree, tree.values)) is None:
            del self._trees[tree.names]
            raise ValueError("the state is of other weights, or of another optimizer")
        return tree

    def _trains_with_no_slots(self, name: str, weights: Mapping[str, Weight]) -> bool:
        weight, store = weights[known_as(name, weights)], self._store
        record = self._known.get(known_as(name, self._known))
        if record is None and (store.records or store.waiting):
            return False
        update = self._recipe.update_of(record or Record(None, None, weight.shape, 0))
        return not slots_of(update, str(weight.dtype), weight.shape)

    def _traced_update(
        self, grads: Tree, state: OptimizerState, params: Tree
    ) -> tuple[Tree, OptimizerState]:
        backend, recipe, tree = self._backend, self._recipe, Leaves.of(grads)
        gradients = list(map(value_of, tree.values))
        if not gradients:
            return grads, state
        weights = (
            _weights(tree, params) if params is not None else [*map(jnp.zeros_like, gradients)]
        )
        pairs = Pairs(self._records(tree, weights), list(range(len(weights))), set())
        updates = list(map(recipe.update_of, pairs.active))
        for index, (grad, weight, update) in enumerate(zip(gradients, weights, updates)):
            check_shape(backend, grad, weight.shape, f"the gradient of {pairs.label(index)}")
            if params is None and (
                recipe.options.stats or not only_adds_to_weight(update, backend.dtype(weight))
            ):
                raise ValueError(
                    f"{update.name} needs the weights here: call update(grads, state, params)"
                )
        refuse_unknown_weights(backend, recipe.settings, pairs.active, ())
        warn_of_unused_slot_dtype(self._store)
        require_rates(self._store)
        with backend.updating():
            graph = tree_state.InGraph(backend, state, tree.names, weights[0])
            old, places = graph.read(recipe, pairs.active)
            positions = value_of(state.counters[POSITIONS])
            count = old.counters.iterations
            executor = PureExecutor(backend, recipe, pairs, returned, places)
            with bound({key: _rate(x, count, count) for key, x in self._traced.items()}):
                rates = {
                    group: _rate(source, graph.traced(positions[group]), count) * scale
                    for group, (source, scale) in enumerate(recipe.settings.scaled_sources())
                }
                executor.state, executor.rates = old, rates
                changes, new = run_pipeline(executor, recipe, old, gradients)
            result = jax.tree.structure(grads).unflatten(changes), graph.written(new)
        recipe.note_traced(range(len(recipe.settings.groups)), fixes_rates=True)
        return result


class _WriteBack(Adapter):
    """Passes a load on to the state that the user holds."""

    _takes_gradients = True

    def __init__(self, write_back: Callable[[], None]) -> None:
        self._write_back = write_back

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        if loaded:
            self._write_back()


def _adopted(source: LearningRate) -> LearningRate:
    """Returns a rate for the transformation to keep. A function of one argument is optax's."""
    if isinstance(source, LRScheduler):
        return copy.deepcopy(source)  # A save or a load moves it, and others may use the user's.
    return FunctionOfCount(source, "jax", "int32") if takes_count(source) else source


def _taken_out(settings: Sequence[TracedSetting]) -> dict[TracedSetting, Any]:
    """Moves the values out of the settings, which caches of rules keep, so that no tracer leaks."""
    values = {}
    for each in settings:
        if callable(each.given) and not takes_count(each.given):
            raise TypeError(
                f"{each.name} must be a number or a function of the step, as optax's schedules "
                f"and the method `at` of ours are; got {each.given!r}"
            )
        values[each] = _adopted(each.given)
    for each in settings:
        each.given = None
    return values


def _check_formula(source: LearningRate) -> None:
    if isinstance(source, LRScheduler):
        try:
            jax.eval_shape(source.at, jax.ShapeDtypeStruct((), jnp.int32))
        except TypeError as error:
            raise TypeError(
                f"a transformation computes lr from the count in its state, which this "
                f"{type(source).__name__} does not allow. Use a closed form of tlx_optim.lr, or a "
                "schedule of optax. For a plateau, chain optax.contrib.reduce_on_plateau."
            ) from error


def _rate(source: LearningRate, position: Traced, iterations: Traced) -> Traced:
    if isinstance(source, PerUpdate) and source.in_graph:
        return source.in_graph(iterations)
    return (
        source.at(position)
        if isinstance(source, LRScheduler)
        else position.wrap(position.operand(source))
    )


def _weights(grads: Leaves, params: Tree) -> list[Tensor]:
    """Returns the weight of each gradient. `params` may have more leaves, as in Equinox."""
    given = Leaves.of(params).by_name()
    missing = [name for name in grads.names if name not in given]
    if missing:
        raise ValueError(f"there is a gradient for {missing[0]!r}, and params has no such weight")
    return [value_of(given[name]) for name in grads.names]


def _not_in_model(name: str, weights: Mapping[str, Weight]) -> ValueError:
    return ValueError(
        f"the state's {label(name, 0)} is not in the model. Pass the tree that init got, or the "
        f"model that it is from. {arguments.suggestion(name, weights)}"
    )


def others_in(holder: Tree) -> list[str]:
    """The paths of the arrays that other transformations keep beside our state."""
    leaves = jax.tree.leaves_with_path(getattr(holder, "opt_state", holder), _is_ours)
    return [jax.tree_util.keystr(path) for path, leaf in leaves if not _is_ours(leaf)]


def _is_ours(node: object) -> bool:
    return isinstance(node, OptimizerState)


def _state_in(holder: Tree) -> OptimizerState:
    found = list(filter(_is_ours, jax.tree.leaves(holder, _is_ours)))
    if len(found) != 1:
        raise TypeError(
            f"expected the state of one transformation from to_native, but this "
            f"{type(holder).__name__} holds {len(found)}"
        )
    return found[0]
