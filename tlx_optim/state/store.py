"""`Store`, the one owner of an optimizer's state, and `Edit`, by which others change it."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Param, Tensor, Weight
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.warn import warn
from tlx_optim.interface import compilers
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import backend_of, get_backend, models_of
from tlx_optim.layers.view import View
from tlx_optim.state.cells import Cell, PerWeight
from tlx_optim.state.overlap import Footprint
from tlx_optim.state.recipe import FixedOptions, Hooks, Recipe
from tlx_optim.state.record import Record
from tlx_optim.state.settings import Group, Settings

_REFERENT = weakref.ref.__call__
#: Stands in `Counters.grad_norm` until a clip has measured one.
NO_NORM = -1.0
#: What `stats=True` keeps for each weight: three norms, and the update that they belong to.
NORMS = ("weight_norm", "grad_norm", "update_norm")
MEASURED_AT = "update"
STEP_UNDER_WAY = (
    "a step with in_backward=True is under way, and only some weights have had it. Wait until "
    "opt.step(loss) has returned."
)


class Counters(NamedTuple):
    """The numbers that every optimizer keeps. A store holds each in a `Cell`."""

    iterations: Any = 0
    skipped_steps: Any = 0
    loss_scale: Any = 1.0
    good_steps: Any = 0
    #: After an eager step it may be a tensor, which stays on its device until someone asks for it.
    grad_norm: Any = NO_NORM


class Progress(NamedTuple):
    """Every number that a step changes, on the host. Vectors have an entry for each record."""

    counts: np.ndarray
    #: The numbers that rules and `ema=` keep for each weight.
    numbers: Mapping[str, np.ndarray]
    #: Those that a rule keeps for the whole optimizer.
    shared: Mapping[str, float]
    counters: Counters

    def at_iteration(self, iterations: int) -> Progress:
        return self._replace(counters=self.counters._replace(iterations=iterations))


class Adapter:
    """Shows an optimizer in a framework's own form, where users and trainers may change it.

    The store takes an adapter's edits before it is read or changed, and then shows it the result.
    """

    #: Whether a scheduler of the framework can set each group's rate, and relies on their number.
    _takes_schedulers = False
    #: Whether a trainer computes the gradients, as it does for each result of `to_native`.
    _takes_gradients = False

    def _is_scheduled(self) -> bool:
        """Whether a scheduler of the framework is attached now."""
        return False

    def _take_edits(self, edit: Edit) -> None:
        """Passes on what has been changed here since it was last shown."""

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        """Brings the framework's form up to date. `loaded`: the whole state has been replaced."""


class Cache(Protocol):
    def clear(self) -> None: ...


class Store:
    """An optimizer's settings, weights, slots and counts. Weights are in the order it met them."""

    _is_being_built = False

    def __init__(self, name: str, recipe: Recipe, backend: Backend | None) -> None:
        self.name, self.recipe, self.backend = name, recipe, backend
        #: By the id of the weight.
        self.records: dict[int, Record] = {}
        #: Loaded records with no weight yet. The next new weights take them, in order.
        self.waiting: list[Record] = []
        #: Whether the weights were given as `params`, so that no other is accepted.
        self.closed = False
        #: Set if steps have listed the weights in more than one order. It is a random token, by
        #: which this store and its copies recognize their own state dicts.
        self.order_varied: str | None = None
        #: Whether this is a copy that has not yet taken a step.
        self.copied = False
        #: Why the weights and the state no longer belong together, if that is so.
        self.damage: str | None = None
        #: The loaded rates that a scheduler or a function used to move, until the user sets them:
        #: a group's own by its index, and the shared one under None.
        self.stopped_rates: dict[int | None, float] = {}
        #: If the run goes on in a state that the user holds: what to do instead of using this one.
        self.handed_over: str | None = None
        #: Corrects the counts, while only the device knows whether it took the last step.
        self.correction: Callable[[Store], None] | None = None
        #: The kinds of warning that have been given, and the steps in a row that trained nothing.
        self.warned: set[str] = set()
        self.idle_steps = 0

        self.counts = PerWeight(dtype=np.int64)
        self.numbers: dict[str, PerWeight] = defaultdict(PerWeight)
        self.stats: dict[str, PerWeight] = defaultdict(PerWeight)
        self.shared: dict[str, Cell] = {}
        scaling = recipe.options.loss_scale
        first = Counters(loss_scale=scaling.initial_scale if scaling else 1.0)
        self.cells = Counters._make(map(Cell, first))
        #: Whether the weights are replaced by their averages; and the same as 0 or 1, for graphs.
        self.is_paused, self.paused = False, Cell(0.0)
        self._has_exposed_slots = False
        self._start_transient()

    def _start_transient(self) -> None:
        """Makes the attributes that a copy of the store does not take along."""
        #: Held by the thread that steps, reads or loads the state.
        self.lock = threading.RLock()
        #: The plans of recent steps. Every change of a weight's record clears them.
        self.plans: Cache | None = None
        #: The adapters that only this store keeps alive. Any other keeps its optimizer alive.
        self.owned_adapters: list[Adapter] = []
        self._adapters: list[weakref.ref[Adapter]] = []
        #: Whether a block of `edit` has taken the adapters' edits, and has not ended.
        self.is_syncing = False
        self._by_group: dict[int, list[Param]] | None = None
        with _stores_lock:
            _stores.add(self)

    def __getstate__(self) -> dict[str, object]:
        self.require_whole("copying an optimizer")
        transient = dict.fromkeys(["lock", "plans", "owned_adapters", "_adapters", "_by_group"])
        backend = self.backend and self.backend.name
        return vars(self) | transient | {"backend": backend, "copied": True}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, backend=fields["backend"] and get_backend(fields["backend"]))
        self.records = {id(record.weight): record for record in self.records.values()}
        self._start_transient()

    # Changing

    @contextmanager
    def edit(self, *, sync: bool = True, loaded: bool = False) -> Iterator[Edit]:
        """A block that holds the lock, and keeps the plans and the adapters right.

        It first takes the adapters' edits, and at its end shows them the result. A block inside
        another leaves that to the outer one.

        Args:
            sync: False for an adapter that changes the store in its own bookkeeping.
            loaded: Whether the block replaces the whole state, so that there are no edits to take.
        """
        with self.lock:
            edit = Edit(self, sync=sync, loaded=loaded)
            with uninterrupted() if edit.adapters else nullcontext(), edit:
                yield edit

    @contextmanager
    def being_built(self) -> Iterator[None]:
        """A block for the optimizer's constructor, which a transformation may call as it traces."""
        self._is_being_built = True
        try:
            yield
        finally:
            self._is_being_built = False

    def edit_settings(self) -> AbstractContextManager[Edit]:
        """`edit`, for a user's change of a rate, a hyperparameter or a clip.

        With no adapter to keep in step, it does not wait for the lock. Under `in_backward=True` a
        hook may make the change on one of autograd's threads, while the step holds the lock.
        """
        return self.edit() if self._adapters else Edit(self, sync=False)

    def take_edits(self) -> None:
        """Takes what has been changed through the adapters. Call it before reading the store."""
        if self.adapters():
            with self.lock, uninterrupted(), Edit(self, shows=False):
                pass

    def attach(self, adapter: Adapter, *, owned: bool = False) -> None:
        alive = [each for each in self._adapters if each() is not None]
        self._adapters = [*alive, weakref.ref(adapter)]
        if owned:
            self.owned_adapters.append(adapter)

    def adapters(self) -> list[Adapter]:
        """Empty while a graph is traced, since what an adapter did then would happen only once."""
        if not self._adapters or (self.backend and self.backend.trace() is not None):
            return []
        return list(filter(None, map(_REFERENT, self._adapters)))

    # Reading

    @property
    def weights(self) -> list[Weight]:
        return [record.weight for record in self.records.values()]

    @property
    def params(self) -> list[Param]:
        return [record.param for record in self.records.values()]

    @property
    def settings(self) -> Settings:
        return self.recipe.settings

    @property
    def options(self) -> FixedOptions:
        return self.recipe.options

    def backend_for(self, param: Param) -> Backend:
        return self.backend or self.options.checked_backend(backend_of(param))

    def params_of_group(self, group: int) -> list[Param]:
        """The lists are kept until a weight joins or moves, so a loop over the groups is linear."""
        if self._by_group is None:
            self._by_group = defaultdict(list)
            for record in self.records.values():
                self._by_group[record.group].append(record.param)
        return list(self._by_group.get(group, ()))

    def counters(self) -> Counters:
        iterations, skipped, scale, good_steps, norm = self.cells
        return Counters(iterations.get(), skipped.get(), scale.get(), good_steps.get(), norm.get())

    def shared_numbers(self) -> dict[str, float]:
        """Returns the numbers that rules keep for the whole optimizer, such as Prodigy's `d`."""
        first = self.recipe.first_shared_numbers()
        return {
            name: float(self.shared[name].get()) if name in self.shared else value
            for name, value in first.items()
        }

    def progress(self, size: int | None = None) -> Progress:
        """Returns a copy of the numbers. Its vectors have at least `size` entries."""
        size = len(self.records) + len(self.waiting) if size is None else size
        numbers = defaultdict(
            lambda: np.zeros(size), {x: y.get(size) for x, y in self.numbers.items()}
        )
        return Progress(self.counts.get(size), numbers, self.shared_numbers(), self.counters())

    def history(self, indices: np.ndarray) -> np.ndarray:
        """Returns a row for each of these weights. Those with equal rows have the same scalars."""
        counts = self.counts.at(indices)
        if not self.numbers:
            return counts
        return np.array([counts, *(each.at(indices) for each in self.numbers.values())]).T

    def stopped_groups(self) -> list[int]:
        """Returns the groups whose rate is still the one at which a loaded schedule stopped."""
        settings, stopped = self.settings, self.stopped_rates
        return [
            index
            for index, (lr, own) in enumerate(zip(settings.lr_sources(), settings.overrides))
            if not callable(lr) and lr == stopped.get(index if "lr" in own else None)
        ]

    def trace(self) -> Hashable | None:
        return None if self.backend is None else self.backend.trace()

    # For a step, which holds the lock and keeps its own plans right

    def add(self, records: Iterable[Record]) -> None:
        new = [record for record in records if id(record.weight) not in self.records]
        self.records.update((id(record.weight), record) for record in new)
        del self.waiting[: len(new)]
        self._by_group = None

    def note_step(self, backend: Backend, listed: Sequence[Record]) -> None:
        """Registers the new weights of a step, and notes if their order has changed."""
        indices = [record.index for record in listed]
        expected = sorted(indices)
        if max(indices) >= len(self.records):
            self.add(listed)
            expected = list(range(len(self.records)))
        self.backend, self.copied = backend, False
        if not (self.closed or self.order_varied or indices == expected):
            self.order_varied = uuid.uuid4().hex

    def set_counters(self, counters: Counters) -> None:
        for cell, value in zip(self.cells, counters):
            cell.set(value)

    def set_shared(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self.shared.setdefault(name, Cell(value)).set(value)

    def take_weight_rates(self, backend: Backend, records: Iterable[Record]) -> bool:
        """Gives each record the factor on the rate that its weight carries, as Paddle's may.

        Returns whether any factor has changed.
        """
        if self.recipe.groups_have_weight_rates:
            return False
        has_changed = False
        for record in records:
            scale = models_of(backend, record.param).weight_settings(record.param).lr_scale
            if scale == self.settings.groups[record.group].overrides.get("lr_scale"):
                scale = 1.0  # The group was made to stand for it.
            if scale != record.lr_scale:
                what = f"the learning_rate of {record.label}"
                record.lr_scale, has_changed = arguments.real(what, scale, at_least=0), True
        return has_changed

    def unshare_slots(self, backend: Backend) -> bool:
        """Copies each slot that a user has given another tensor's memory. True if there was one."""
        if not self._has_exposed_slots:
            return False
        owners, extents = [], []
        for record in self.records.values():
            for name, tensor in [(None, record.weight), *record.slots.items()]:
                extent = None if backend.weight_fault(tensor) else backend.extent(tensor)
                if extent:
                    owners.append((record, name))
                    extents.append(extent)
        overlapping = [owners[place] for place in Footprint(extents).shared]
        slots = [(record, name) for record, name in overlapping if name is not None]
        for record, name in slots:
            self.forget_plans()
            record.slots = record.slots | {name: backend.copy(record.slots[name])}
        return bool(slots)

    def forget_plans(self) -> None:
        self._by_group = None
        if self.plans is not None:
            self.plans.clear()

    def settle(self) -> None:
        """Waits to learn whether the device took the last step, and corrects the counts if not."""
        correct, self.correction = self.correction, None
        if correct is not None:
            correct(self)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warn(message)

    # Checks. Each takes the words for the action that would be refused.

    def require_eager(self, action: str) -> None:
        """Raises inside a compiled step, where `action` would happen only once."""
        if self._is_being_built:
            return
        if self.handed_over:
            raise RuntimeError(f"{action} is not possible: {self.handed_over}")
        compilers.require_eager(action)
        if self.trace() is not None:
            raise RuntimeError(compilers.only_once(action))
        self.settle()

    def require_own_weights(self, action: str) -> None:
        """Also raises while the model holds the averaged weights."""
        self.require_eager(action)
        if self.is_paused:
            raise RuntimeError(while_averaged(action))

    def require_whole(self, action: str) -> None:
        """Also raises after a step that only some weights have had."""
        self.require_own_weights(action)
        if self.damage:
            raise RuntimeError(self.damage)

    def require_no_step_since(self, iterations: int) -> None:
        """A compiled step runs no Python, so the lock does not keep it out."""
        if int(self.cells.iterations.get()) != iterations:
            raise RuntimeError(
                "another thread ran a compiled step while the state was being read, so the result "
                "would mix two steps. Save between steps, from the thread that takes them."
            )


class Edit:
    """The changes that `Store.edit` allows. Each drops the plans that it makes wrong.

    It is also the part of that block which keeps the adapters in step. To enter it directly, as a
    step does to save time, hold the lock and make signals wait.
    """

    __slots__ = ("_loaded", "_shows", "_was_syncing", "adapters", "stepper", "store")

    def __init__(
        self,
        store: Store,
        stepper: Adapter | None = None,
        sync: bool = True,
        loaded: bool = False,
        shows: bool = True,
    ) -> None:
        """`stepper` is the adapter whose step this is. `Store.edit` describes the others."""
        self.store, self.stepper, self._loaded, self._shows = store, stepper, loaded, shows
        self.adapters = store.adapters() if loaded or (sync and not store.is_syncing) else ()

    def __enter__(self) -> Edit:
        store = self.store
        if self.adapters:
            self._was_syncing, store.is_syncing = store.is_syncing, True
            try:
                if not self._loaded:
                    if store.correction:
                        store.settle()
                    for adapter in self.adapters:
                        adapter._take_edits(self)
                        if store.stopped_rates and adapter._is_scheduled():
                            store.stopped_rates = {}
            except BaseException:
                store.is_syncing = self._was_syncing
                raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.adapters:
            try:
                if kind is None and self._shows:
                    for adapter in self.adapters:
                        adapter._show(self, self._loaded)
            finally:
                self.store.is_syncing = self._was_syncing

    def set_settings(self, settings: Settings, keeps_form: bool = False) -> None:
        if self.stepper is None or not self.adapters:  # Else this is an eager step.
            self.store.require_eager("changing an optimizer's settings")
        self.store.recipe.set_settings(settings, keeps_form)

    def set_lr(self, lr: object) -> None:
        """Sets the rate that the groups share, and forgets that a loaded schedule had stopped."""
        self.set_settings(self.store.settings.with_shared_lr(lr))
        self.store.stopped_rates.pop(None, None)

    def set_group(self, index: int, group: Group, *, sets_lr: bool = False) -> None:
        self.store.require_eager("changing an optimizer's settings")
        self.store.recipe.set_group(index, group)
        if sets_lr:
            self.store.stopped_rates.pop(index, None)

    def set_hooks(self, hooks: Hooks) -> None:
        self.store.require_eager("changing grad_clip")
        self.store.recipe.set_hooks(hooks)

    def set_options(self, options: FixedOptions) -> None:
        self.store.recipe.options = options
        self.store.forget_plans()

    def add_weights(self, backend: Backend | None, records: Sequence[Record], close: bool) -> None:
        """With `close`, the optimizer refuses all other weights from now on."""
        self.store.backend = backend
        self.store.closed |= close
        self.store.add(records)
        self.store.forget_plans()

    def set_weights(self, members: Sequence[tuple[Record, int, str | None]]) -> None:
        """Holds exactly these records, each with its group and any name. Known ones keep counts."""
        store = self.store
        known, size = set(store.records.values()), len(store.records)
        old = [record.index if record in known else None for record, _, _ in members]
        store.counts = store.counts.reordered(old, size)
        for vectors in (store.numbers, store.stats):
            vectors.update({name: each.reordered(old, size) for name, each in vectors.items()})
        for index, (record, group, name) in enumerate(members):
            record.index, record.group, record.name = index, group, name or record.name
        store.records = {id(record.weight): record for record, _, _ in members}
        store.forget_plans()

    def set_slots(self, record: Record, slots: dict[str, Tensor], *, fit: bool = True) -> None:
        """`fit` says that the slots have the shape that the weight has now."""
        if fit and self.store.backend:
            record.set_slots(self.store.backend, slots)
        else:
            record.slots = slots
        self.store.forget_plans()

    def set_view(self, record: Record, view: View | None) -> None:
        record.view = view
        self.store.forget_plans()

    def unwrap_params(self) -> None:
        """Knows each weight by the framework's tensor from now on, and not by its wrapper."""
        for record in self.store.records.values():
            record.param = record.weight
        self.store.forget_plans()

    def take_weight_rates(self, backend: Backend) -> None:
        if self.store.take_weight_rates(backend, self.store.records.values()):
            self.store.forget_plans()

    def leave_weight_rates_to_groups(self) -> None:
        """Says that the groups' rates already hold the factors that weights carry."""
        self.store.recipe.groups_have_weight_rates = True

    def expose_slots(self) -> list[Record]:
        """Returns the records, to a caller that lets users reach their slots."""
        for record in self.store.records.values():
            if not record.is_exposed:
                record.is_exposed = self.store._has_exposed_slots = True
                self.store.forget_plans()
        return list(self.store.records.values())

    def set_progress(self, progress: Progress) -> None:
        """Sets the counts and numbers. Plans stay valid, since each step checks the counts."""
        store = self.store
        store.counts.set(np.array(progress.counts, np.int64))
        for name, values in progress.numbers.items():
            store.numbers[name].set(np.array(values, np.float64))
        store.set_shared(progress.shared)
        store.set_counters(progress.counters)

    def set_stats(self, stats: Mapping[str, np.ndarray]) -> None:
        for name, values in stats.items():
            self.store.stats[name].set(values)

    def finish_load(self) -> None:
        """Forgets the damage and the statistics of the run that a load has replaced."""
        self.store.damage = None
        self.set_stats({x: np.zeros_like(each.get()) for x, each in self.store.stats.items()})
        self.store.forget_plans()

    def set_stopped_rates(self, rates: dict[int | None, float]) -> None:
        self.store.stopped_rates = rates

    def pause(self, is_paused: bool) -> None:
        """Says whether the model holds its averaged weights, so that no step may be taken."""
        self.store.is_paused = is_paused
        self.store.paused.set(float(is_paused))

    def correct_later(self, correction: Callable[[Store], None]) -> None:
        """Has `correction` called before the state is next used."""
        self.store.correction = correction

    def hand_over(self, advice: str) -> None:
        """Ends this store's run, which goes on in a state that the user holds."""
        self.store.handed_over = advice


_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_stores_lock = threading.RLock()


def stores_of(weights: Iterable[Weight]) -> list[Store]:
    """Returns the store of every optimizer that trains one of `weights`."""
    ids = set(map(id, weights))
    with _stores_lock:
        return [store for store in list(_stores) if not ids.isdisjoint(store.records)]


@contextmanager
def between_steps(weights: Iterable[Weight], also: Store | None) -> Iterator[Callable[[], None]]:
    """Waits for the steps of every optimizer that trains one of `weights`, and holds back new ones.

    No lock holds back a compiled step. So the block gets a function that raises if one has run.
    """
    stores = {*stores_of(weights), *([also] if also else [])}
    with ExitStack() as locks:
        for store in sorted(stores, key=id):  # In one order, so that two callers cannot deadlock.
            locks.enter_context(store.lock)
        for store in stores:
            if store.damage == STEP_UNDER_WAY:
                raise RuntimeError(store.damage)
            store.settle()
        counts = [int(store.cells.iterations.get()) for store in stores]

        def require_no_step() -> None:
            for store, count in zip(stores, counts):
                store.require_no_step_since(count)

        yield require_no_step


def damage_by(error: BaseException) -> str:
    return (
        f"a kernel raised {type(error).__name__} in the middle of a step, and only some weights "
        "may have had it. Load a checkpoint, or a state and its weights."
    )


def while_averaged(action: str) -> str:
    return (
        f"{action} inside `with opt.averaged():` would mix the averaged weights up with the "
        "trained ones, and so would one after optimizer.eval(). Do it outside the block, or after "
        "optimizer.train(). To save the averaged model, use save(path, None, model)."
    )
