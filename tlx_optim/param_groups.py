"""Parameter groups: weights that override some of their optimizer's settings."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.compilers import refuse_baked_rate
from tlx_optim.rule import hyperparameters
from tlx_optim.state.settings import FIXED_ALGORITHM, Group
from tlx_optim.state.store import Record
from tlx_optim.step.stepper import Stepper
from tlx_optim.weights import check_weights, label, named_weights


def add_params(stepper: Stepper, params: Any) -> None:
    """Add the groups that `params=` stands for."""
    if isinstance(params, Iterator):
        params = list(params)
    if isinstance(params, Mapping) and "params" in params:
        params = [params]
    if not (arguments.is_list(params) and any(isinstance(x, Mapping) for x in params)):
        params = [{"params": params}]
    for group in params:
        add_group(stepper, group)
    if not stepper.store.records:
        raise ValueError("params holds no weights. If it is an iterator, it may be used up.")


def add_group(stepper: Stepper, group: Mapping[str, Any]) -> None:
    recipe, store = stepper.recipe, stepper.store
    if not isinstance(group, Mapping) or "params" not in group:
        raise TypeError('a group is a dict with "params" and the settings to override')
    source = group["params"]
    may_be_empty = isinstance(source, Sequence | Mapping | Iterator)
    named = named_weights(source, "a group's params", may_be_empty=may_be_empty)
    if not named and isinstance(source, Iterator):
        raise ValueError(
            "a group's params is an iterator that holds no weights, so it may have been used up. "
            "Pass a list, which may be empty."
        )
    if store.waiting:
        raise RuntimeError("add groups before load_state_dict(), as the saved run had them")
    store.require_eager("changing an optimizer's settings")
    first = not store.closed and not store.records
    settings = recipe.settings
    groups = [] if first else list(settings.groups)
    groups.append(Group.of(settings.rule, {k: v for k, v in group.items() if k != "params"}))
    backend = stepper.backend_for(named[0][1]) if named else store.backend
    records: list[Record] = []
    if named and backend:
        weights = [backend.unwrap(param) for _, param in named]
        labels = [label(name, place) for place, (name, _) in enumerate(named)]
        check_weights(backend, weights, labels)
        for (name, param), weight, what in zip(named, weights, labels):
            if id(weight) in store.records:
                raise ValueError(f"{what} of this group is already in another group")
            index = len(store.records) + len(records)
            records.append(
                Record(param, weight, backend.shape(weight), index, group=len(groups) - 1)
            )
            records[-1].take_name(name)
    with uninterrupted():
        recipe.set_settings(settings._replace(groups=groups))
        store.backend, store.closed = backend, store.closed or first
        store.add(records)
        stepper.plans.clear()


class ParamGroup(MutableMapping[str, Any]):
    """A live view of one group. Setting a key overrides it, and deleting it undoes that."""

    def __init__(self, stepper: Stepper, index: int) -> None:
        self._stepper, self._recipe, self._store = stepper, stepper.recipe, stepper.store
        self._index = index

    @property
    def _group(self) -> Group:
        return self._recipe.settings.groups[self._index]

    def _set(self, group: Group) -> None:
        self._store.require_eager("changing an optimizer's settings")
        self._recipe.set_group(self._index, group)

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return list(self._stepper.weights_by_group().get(self._index, ()))
        if key in ("lr", "lr_scale"):
            value = self._group.overrides.get(key, self._recipe.settings.lr if key == "lr" else 1.0)
            if not callable(value):
                refuse_baked_rate(f"a group's {key}")
            return value
        return {**self._group.overrides, **hyperparameters(self._group.rule)}[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ValueError("a group's weights are fixed: use add_param_group() to add more")
        self._set(self._group.edited({key: value}))
        if key == "lr":
            self._store.stopped_rates.pop(self._index, None)

    def __delitem__(self, key: str) -> None:
        overrides = dict(self._group.overrides)
        del overrides[key]
        if key == "optimizer":
            raise ValueError(FIXED_ALGORITHM)
        self._set(Group.of(self._recipe.settings.rule, overrides))

    def __iter__(self) -> Iterator[str]:
        given = [key for key in ("optimizer", "stacked") if key in self._group.overrides]
        keys = "params", "lr", "lr_scale", *given, *hyperparameters(self._group.rule)
        return iter(dict.fromkeys(keys))

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def __repr__(self) -> str:
        return repr({**self, "params": f"<{len(self['params'])} weights>"})
