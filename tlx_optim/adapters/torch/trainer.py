"""Our optimizer as a `torch.optim.Optimizer`, for `to_native` and for `tlx_optim.torch`."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from tlx_optim.adapters.torch import eval_mode, scaler
from tlx_optim.adapters.torch.groups import Groups, GroupsLink, as_real
from tlx_optim.adapters.torch.naming import Entries, Naming, values_of
from tlx_optim.adapters.torch.options import SAVED_OPTIONS, GroupOptions
from tlx_optim.adapters.torch.state import State, StateLink, mark_coded_buffers
from tlx_optim.adapters.torch.state_dicts import (
    SAVED_VIEWS,
    SEES_STACKS,
    fitted_groups,
    groups_with_stacks,
    loaded_view,
    saved_views,
    without_stale_average,
)
from tlx_optim.adapters.torch.watched import watched
from tlx_optim.adapters.torch.wrappers import WrapperCheck
from tlx_optim.adapters.trainer import OWN_STATE, Driver, NativeAdapter, own_state, to_native_step
from tlx_optim.backends.torch import private
from tlx_optim.backends.torch.tracer import is_capturing
from tlx_optim.common.aliases import Gradient, Tensor, Weight
from tlx_optim.common.arguments import our_spelling
from tlx_optim.common.fields import Fields
from tlx_optim.common.signals import uninterrupted
from tlx_optim.ir.rule import hyperparameters
from tlx_optim.ir.update import EMA_UPDATE
from tlx_optim.layers.view import View
from tlx_optim.lr import LRScheduler
from tlx_optim.state.record import Record
from tlx_optim.state.restore_options import loaded_options
from tlx_optim.state.settings import GROUP_KEYS, Group
from tlx_optim.state.snapshot import options_of
from tlx_optim.state.store import Edit
from tlx_optim.step.eager import DeviceNumbers
from tlx_optim.weights import AlwaysTrained

_GRAD = attrgetter("grad")


def _without_slots(given: Entries) -> Entries:
    """Drops the slots, which our own load writes. torch would copy them to the devices too."""
    state = dict(given["state"])
    for place, weight in enumerate(given[OWN_STATE]["weights"]):
        if place in state:
            slots = weight.get("slots", {}).values()
            state[place] = {key: x for key, x in state[place].items() if key not in slots}
    return given | {"state": state}


def _unshared(value: object) -> object:
    """Copies a number of a weight's state, since a step changes those in place."""
    return value.clone() if isinstance(value, torch.Tensor) and value.ndim == 0 else value


def _weight_keys(groups: Groups) -> list[Any]:
    """The weights of an optimizer's groups, or their keys in those of a state dict."""
    return list(chain.from_iterable(group["params"] for group in groups))


class _Weights:
    """The tensors that a step updates, and their `.grad`. Complex ones are viewed as real."""

    def __init__(self, records: list[Record], like_torch: bool) -> None:
        self.records = records
        self._params = [record.param for record in records]
        self._complex = [x for x in records if x.weight is not x.param and x.param.is_complex()]
        self.trained = tuple(
            AlwaysTrained(x.weight) if like_torch or x in self._complex else x.param
            for x in records
        )

    def grads(self) -> list[Gradient]:
        grads = list(map(_GRAD, self._params))
        for record in self._complex:
            record.weight.data = as_real(record.param.detach())  # It may have been moved.
            if grads[record.index] is not None:
                grads[record.index] = as_real(grads[record.index].detach())
        return grads


class _Fixed:
    """An option that is refused as an attribute. A `__setattr__` would slow each scheduled step."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, adapter: object, owner: type) -> "_Fixed":
        if adapter is not None:
            raise AttributeError(self._name)
        return self

    def __set__(self, adapter: object, value: object) -> None:
        raise ValueError(f"{self._name} is fixed when the optimizer is built")


class TorchAdapter(NativeAdapter, torch.optim.Optimizer):
    """A `torch.optim.Optimizer` whose updates are made by one of ours.

    `param_groups` and `state` are an ordinary list and dict, which users and schedulers edit.
    `GroupsLink` and `StateLink` pass those edits on to the store, and show its changes there.
    """

    _takes_schedulers = True
    param_groups: Groups
    _views: dict[Weight, View]
    slot_dtype, residual, in_backward = _Fixed(), _Fixed(), _Fixed()

    @property
    def state(self) -> State:
        if "state" not in vars(self):
            # Lightning's wrapper has this class too, and then asks the optimizer that it wraps.
            raise AttributeError("state")
        self._expose_state()
        return vars(self)["state"]

    @state.setter
    def state(self, state: State) -> None:
        self._expose_state()
        self.__dict__["state"] = state
        if "_state_link" in vars(self):
            self._state_link.watch(state)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Skips torch's slow wrapper of `step` unless there is a step hook or a profiler."""
        announced = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: TorchAdapter, *args: Any, **kwargs: Any) -> Any:
            return (announced if private.is_step_observed(self) else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        to_native_step(self)
        return loss

    def eval(self) -> None:
        """Put the averaged weights into the model, until `train()`, as `schedulefree` does.

        They are those of `ema=`, or else of schedule-free AdamW. With neither, nothing happens.
        """
        store = self._store
        store.take_edits()
        if store.is_paused or not store.recipe.keeps_average():
            return
        with store.edit():  # It shows the state, which is then changed in place.
            store.require_whole("calling eval()")
            self._wrapper_check.check(self._driver)
        with store.edit(sync=False) as edit, uninterrupted():
            self._set_eval_mode(edit, True)
            eval_mode.enter(store, self.state)

    def train(self) -> None:
        """Put the trained weights back into the model, after `eval()`."""
        if self._state_link.is_in_eval_mode:
            with self._store.edit(sync=False) as edit, uninterrupted():
                self._store.take_edits()
                eval_mode.leave(self._store, self.state)
                self._set_eval_mode(edit, False)

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model holds its averaged weights: see `Optimizer.averaged`."""
        self._store.take_edits()
        self._wrapper_check.check(self._driver)
        return nullcontext() if self._state_link.is_in_eval_mode else super().averaged()

    def _set_eval_mode(self, edit: Edit, is_on: bool) -> None:
        self._state_link.is_in_eval_mode = is_on
        edit.pause(is_on)

    @contextmanager
    def _saving_or_loading(self) -> Iterator[Edit]:
        """A block that may save or load in eval mode too: `state` then has the trained weights."""
        with self._store.edit(sync=False) as edit:
            if self._state_link.is_in_eval_mode:
                edit.pause(False)
            try:
                yield edit
            finally:
                if self._state_link.is_in_eval_mode:
                    edit.pause(True)

    def state_dict(self) -> Entries:
        """Only tensors and plain data, so that `torch.load(weights_only=True)` reads it."""
        with self._saving_or_loading():
            with self._store.edit():  # It brings `state` and `param_groups` up to date.
                self._store.require_whole("reading an optimizer's state")
            with self.register_state_dict_post_hook(self._complete, prepend=True):
                return super().state_dict()

    def _complete(self, _: object, packed: Entries) -> None:
        """Add to torch's state dict what it has no place for."""
        state = packed["state"]
        if self._store.options.slot_dtype == "int8":
            mark_coded_buffers(state)
        if self._state_link.is_in_eval_mode:
            # `train()` must not change a state dict that has been handed out.
            for key in filter(lambda key: eval_mode.is_in_eval_mode(state[key]), state):
                state[key] = {name: _unshared(value) for name, value in state[key].items()}
        if self._needs_own_state():
            self._add_own_state(packed)
            return
        recipe, records = self._store.recipe, self._groups_link.records
        extras = {SAVED_OPTIONS: options_of(recipe), SAVED_VIEWS: saved_views(recipe, records)}
        packed.update({key: value for key, value in extras.items() if value})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """A state that is refused changes nothing. Weights that have names go by them."""
        before = self.state, self.param_groups
        finish: Callable[[], None]
        loaded: Entries
        is_loaded = False

        def prepare(_: object, given: Entries) -> Entries:
            nonlocal finish, loaded
            loaded = given | {"param_groups": fitted_groups(given["param_groups"], before[1])}
            if OWN_STATE in loaded:
                finish = self._load_own(edit, loaded)
                return _without_slots(loaded)
            finish = self._load_plain(edit, loaded)
            return loaded

        def commit(_: object) -> None:
            nonlocal is_loaded
            # Before they are read, or else the next step would find other dicts and read them too.
            self.__dict__["state"] = watched(vars(self)["state"])
            finish()
            is_loaded = True
            self._load_eval_mode(edit, loaded)
            self._watch_state()

        # Hooks, so that the user's own come before and after, as they do in torch.
        with (
            uninterrupted(),
            self._saving_or_loading() as edit,
            self.register_load_state_dict_pre_hook(prepare),
            self.register_load_state_dict_post_hook(commit, prepend=True),
        ):
            self._store.require_own_weights("loading a state")
            try:
                super().load_state_dict(state_dict)
            finally:
                if not is_loaded:
                    self.state, self.param_groups = before

    def __getstate__(self) -> Entries:
        own = ["_driver", "_naming", "_views", "_groups_link", "_state_link"]
        own += ["_group_options", "_wrapper_check"]
        return super().__getstate__() | {name: vars(self)[name] for name in own}

    def __setstate__(self, state: Entries) -> None:
        # torch would add its own defaults and state to a group that has another algorithm.
        groups, naming = state["param_groups"], state.get("_naming") or self._naming
        super().__setstate__(
            state | {"param_groups": [x for x in groups if naming.of(x) == naming]}
        )
        self.param_groups = groups
        if "_driver" in state:
            self._weights = _Weights([], False)
            self._store.attach(self)
            self._wrapper_check.note(groups)
            self._watch_state()

    def _link(self, driver: Driver, naming: Naming) -> None:
        self._driver, self._naming, self._weights = driver, naming, _Weights([], False)
        self._groups_link = GroupsLink(driver.store, naming, self._views)
        self._state_link = StateLink(driver.store, naming)
        self._state_link.is_exposed |= bool(vars(self)["state"])
        self._group_options = GroupOptions(driver.store)
        self._wrapper_check = WrapperCheck(naming)
        driver.store.attach(self)
        self._watch_state()

    def _check_groups(self) -> None:
        """Checks the groups' options and any wrapper, on construction and for each new group."""
        with self._store.edit(sync=False) as edit:
            self._group_options.take_edits(edit, self.param_groups, vars(self)["state"])
        self._wrapper_check.note(self.param_groups)
        self._wrapper_check.check(self._driver)

    def _watch_state(self) -> None:
        """Replaces the plain dicts that torch has put in `state` with ones that report edits."""
        state = self.__dict__["state"] = watched(vars(self)["state"])
        self._state_link.watch(state)

    def _expose_state(self) -> None:
        if "_state_link" in vars(self):
            self._store.settle()
            self._state_link.expose(vars(self)["state"])

    def _update(self, edit: Edit) -> None:
        if not edit.adapters and is_capturing():  # During a capture, an edit has no adapters.
            raise RuntimeError(
                "step() cannot be captured in a CUDA graph, which would keep this step's learning "
                "rate and count for ever. Call it outside the capture, or capture apply_gradients "
                "of an optimizer of tlx_optim's that has capturable=True."
            )
        if self._wrapper_check.limits is not None:
            self._wrapper_check.check(self._driver)
        records = self._groups_link.records
        if records is not self._weights.records:
            if self._store.options.slot_dtype != "float32" and any(
                record.param.is_complex() for record in records
            ):
                raise ValueError("torch has no small complex dtypes: leave slot_dtype out")
            self._weights = _Weights(records, self._naming.like_torch)
        if not records:
            return
        grads, rates = self._weights.grads(), self._groups_link.rates_on_cards
        if "grad_scale" in vars(self) or "found_inf" in vars(self):
            self._apply_scaled(edit, grads, rates)
        else:
            on_device = DeviceNumbers(rates) if rates else None
            self._driver.update(grads, self._weights.trained, on_device)

    def _apply_scaled(self, edit: Edit, grads: list[Gradient], rates: dict[int, Tensor]) -> None:
        """A `GradScaler` sets `grad_scale` and `found_inf` on a fused optimizer during its step."""
        store, scale = self._store, vars(self).get("grad_scale")
        if scale is not None:
            scaler.unscale(grads, scale)
        skip = vars(self).get("found_inf")
        if not isinstance(skip, torch.Tensor):  # With no gradients it is the number 0.
            self._driver.update(grads, self._weights.trained, DeviceNumbers(rates))
        # A schedule of ours cannot take a step back, so it has to wait for the flag.
        elif not (self._driver.schedules() and skip):
            before, editing = store.progress(), partial(_editing, weakref.ref(self))
            self._driver.update(grads, self._weights.trained, DeviceNumbers(rates, skip))
            edit.correct_later(scaler.Correction(skip, before, store.progress(), editing))

    def _take_edits(self, edit: Edit) -> None:
        self._take_groups(edit)
        self._state_link.take_edits(edit, vars(self)["state"])

    def _is_scheduled(self) -> bool:
        """torch's schedulers leave "initial_lr" in each group."""
        return any("initial_lr" in group for group in self.param_groups)

    def _take_groups(self, edit: Edit) -> None:
        link, groups = self._groups_link, self.param_groups
        is_stepping, has_other_weights = edit.stepper is self, False
        if not link.take_numbers(edit, groups, is_stepping):
            has_other_weights = link.has_other_weights(groups)
            if has_other_weights:
                if link.records:
                    self._expose_state()  # It keeps the state of a weight that is taken out.
                link.take_weights(edit, groups)
                self._state_link.look_again()
                self._wrapper_check.note(groups)
            link.take_settings(edit, groups, is_stepping)
        if link.has_options:
            self._group_options.take_edits(edit, groups, vars(self)["state"])
            if is_stepping:
                # torch's schedulers apply no scale to the rate they start from.
                key = "initial_lr" if private.has_scheduler(self) else "lr"
                self._group_options.check_lr_scales(groups, self.defaults["lr"], key)
        if edit.store.recipe.has_sums:
            link.take_shared_numbers(edit)
        if has_other_weights:
            self._mark_stacks()

    def _mark_stacks(self) -> None:
        for place in groups_with_stacks(self._store.recipe, self._groups_link.records):
            self.param_groups[place][SEES_STACKS] = True

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        link, state = self._groups_link, vars(self)["state"]
        records = link.records
        link.show(self.param_groups, loaded)
        if records is not link.records and records and not loaded:
            # A weight that has joined may have state here from before.
            self._state_link.look_again()
            self._state_link.take_edits(edit, state)
        self._state_link.show(state, loaded)

    def _needs_own_state(self) -> bool:
        """Whether a state dict needs our own state too, as torch's has no place for a schedule."""
        return any(map(callable, self._store.settings.lr_sources()))

    def _add_own_state(self, packed: Entries) -> None:
        own = packed[OWN_STATE] = self.wrapped.state_dict(as_tensors=True)
        for place, (weight, record) in enumerate(zip(own["weights"], self._groups_link.records)):
            key_of = self._state_link.keys(record).of_slot
            slots = {key_of(name, slot): slot for name, slot in weight["slots"].items()}
            weight["slots"] = dict(zip(weight["slots"], slots))
            entry = packed["state"].get(place, {}) | slots
            if entry:
                numbers = entry.keys() & {"step", *weight.get("tallies", ())}
                packed["state"][place] = entry | {key: entry[key].clone() for key in numbers}

    def _load_own(self, edit: Edit, given: Mapping[str, Any]) -> Callable[[], None]:
        own, weights = given[OWN_STATE], []
        for place, weight in enumerate(own["weights"]):
            entry = given["state"].get(place, {})
            # The key of each slot. A state that does not list them holds nothing else.
            keys = weight.get("slots", {key: key for key in entry})
            slots = {name: entry[key] for name, key in keys.items() if key in entry}
            count = int(entry.get("step", weight["count"]))
            weights.append({**weight, "count": count, "slots": slots})
        commit = self.wrapped._prepare_restore({**own, "weights": weights}, None)

        def finish() -> None:
            saved = list(map(dict, self.param_groups))
            self._groups_link.take_weights(edit, self.param_groups)
            commit()
            # The user may have edited the groups of the state dict, so those values win.
            sources = self._store.settings.lr_sources()
            for group, entries, source in zip(self.param_groups, saved, sources):
                group.update(entries, **{"lr": group["lr"]} if callable(source) else {})

        return finish

    def _load_plain(self, edit: Edit, given: Entries) -> Callable[[], None]:
        for source in self._store.settings.lr_sources():
            if isinstance(source, LRScheduler):
                raise ValueError(
                    f"this state has no position for lr={source!r}, as when it has been through "
                    "torch.distributed.checkpoint. Make lr a number, and use a torch scheduler."
                )
        recipe = self._store.recipe
        keys = _weight_keys(given["param_groups"])
        given["state"] = state = without_stale_average(
            given["state"],
            dict(zip(keys, _weight_keys(self.param_groups))),
            has_steps=self._naming.has_step(self._naming.rule),
        )
        saved = Fields({"loss_scale": None, **given.get(SAVED_OPTIONS, {})}, "this state's options")
        own_options = recipe.options
        options, hooks = loaded_options(recipe, recipe.settings, saved, has_trainer=True)
        if options.ema is None and any(EMA_UPDATE in (state.get(key) or ()) for key in keys):
            raise ValueError(
                "this state has an average of the weights, but not its decay. Pass the saved "
                "run's ema= to the optimizer that loads it."
            )

        def finish() -> None:
            self._take_groups(edit)
            edit.set_options(options)
            records = self._groups_link.records
            views = [record.view for record in records]
            try:
                self._load_views(edit, given, keys)
                # torch has cast each tensor to its weight's dtype, and ours may be wider.
                own = self.state
                for record, key in zip(records, keys):
                    entry = state.get(key, {})
                    ours = entry.keys() & self._state_link.keys(record).every
                    if ours:
                        own[record.param].update({name: entry[name] for name in ours})
                self._state_link.take_edits(edit, own, loaded=True)
            except BaseException:
                edit.set_options(own_options)
                for record, view in zip(records, views):
                    edit.set_view(record, view)
                raise
            edit.set_hooks(hooks)
            edit.finish_load()

        return finish

    def _load_views(self, edit: Edit, given: Mapping[str, Any], keys: list[Any]) -> None:
        """A resumed run keeps its choices: which weights are matrices, and which are stacks."""
        recipe, records = self._store.recipe, self._groups_link.records
        had_stacks = groups_with_stacks(recipe, records)
        for record, key in zip(records, keys):
            entry = given["state"].get(key)
            if entry:
                slots = self._state_link.slots_in(record, entry)
                saw_stacks = given["param_groups"][record.group].get(SEES_STACKS, False)
                saved = given.get(SAVED_VIEWS, {}).get(key)
                edit.set_view(record, loaded_view(recipe, record, slots, saved, saw_stacks))
        has_stacks = groups_with_stacks(recipe, records)
        for place in had_stacks | has_stacks:
            self.param_groups[place][SEES_STACKS] = place in has_stacks

    def _load_eval_mode(self, edit: Edit, given: Mapping[str, Any]) -> None:
        """Take on the mode of a state that has just been loaded."""
        records, keys = self._groups_link.records, _weight_keys(given["param_groups"])
        if OWN_STATE in given:
            places = {x["name"]: place for place, x in enumerate(given[OWN_STATE]["weights"])}
            if len(places) == len(records) and places.keys() == {x.name for x in records}:
                keys = [places[record.name] for record in records]
        state = self.state
        for record, key in zip(records, keys):
            saved, entry = given["state"].get(key, {}), state.get(record.param, {})
            for name in eval_mode.EVAL_KEYS:
                if name in entry:
                    del entry[name]
                if name in saved:  # torch has cast its copy to the weight's dtype.
                    entry[name] = saved[name].to(record.param.device, copy=True)
        self._set_eval_mode(edit, any(map(eval_mode.is_in_eval_mode, state.values())))


@contextmanager
def _editing(reference: weakref.ref[TorchAdapter], edit: Edit) -> Iterator[None]:
    """A block that changes the counts. If the adapter is alive, its `state` is kept in step."""
    adapter = reference()
    if adapter is not None:
        adapter._state_link.take_edits(edit, vars(adapter)["state"])
    yield
    if adapter is not None:
        adapter._state_link.show(vars(adapter)["state"], False)


class TorchOptimizer(TorchAdapter):
    """What `to_native` gives. Groups and state have our names."""

    def __init__(self, driver: Driver) -> None:
        optimizer, rule = driver.optimizer, driver.store.settings.rule
        if optimizer._store.recipe.traced or optimizer._store.options.capturable:
            raise ValueError(
                "to_native cannot take an optimizer that is capturable or that a whole graph "
                "holds, since the graph would miss the edits of param_groups"
            )
        naming, defaults = Naming(type(optimizer), rule, like_torch=False), Entries()
        naming.write(defaults, values_of(optimizer.current_lr, rule))
        super().__init__([{"params": g["params"]} for g in optimizer.param_groups], defaults)
        self._views = {}
        self._link(driver, naming)
        with driver.store.edit(sync=False) as edit:
            self._show(edit)
        self._mark_stacks()
        self._check_groups()

    def add_param_group(self, param_group: Entries) -> None:
        """It takes what our groups take, such as `lr_scale`, and keeps the user's own keys."""
        if "_driver" not in vars(self):
            super().add_param_group(param_group)
            return
        self._group_options.check_new_group(param_group)
        algorithm = {key: param_group[key] for key in param_group.keys() & {"optimizer"}}
        known = [*GROUP_KEYS]
        known += hyperparameters(Group.of(self._store.settings.rule, algorithm).rule)
        # Another library's name for a setting of ours is passed on too, to be refused.
        ours = {k: v for k, v in param_group.items() if k in known or our_spelling(k, known)}
        others = {key: value for key, value in param_group.items() if key not in ours}
        if "betas" in ours:
            ours |= self._naming.of(param_group).read_betas(ours.pop("betas"))
        if isinstance(ours.get("lr"), torch.Tensor):
            others["lr"], ours["lr"] = ours["lr"], float(ours["lr"])
        self.wrapped.add_param_group(ours)
        self.param_groups[-1].update(others)
        self._check_groups()

    def _needs_own_state(self) -> bool:
        return True

    def _load_plain(self, edit: Edit, given: Entries) -> Callable[[], None]:
        if not all("convention" in group for group in given.get("param_groups", [{}])):
            own_state(given, "torch.optim")
        return super()._load_plain(edit, given)


wrap = TorchOptimizer
