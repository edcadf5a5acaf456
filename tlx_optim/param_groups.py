"""Parameter groups: weights that override some of their optimizer's settings."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.common.aliases import WeightSource
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.traced_settings import with_traced
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.compilers import refuse_baked_rate
from tlx_optim.ir.rule import hyperparameters
from tlx_optim.state.record import Record
from tlx_optim.state.settings import FIXED_ALGORITHM, Group
from tlx_optim.state.store import Store
from tlx_optim.weights import NamedWeight, check_weights, kept_param, label, named_weights


def add_params(store: Store, params: WeightSource) -> None:
    """Add the groups that `params=` stands for."""
    if isinstance(params, Iterator):
        params = list(params)
    if isinstance(params, Mapping) and "params" in params:
        params = [params]
    if not (arguments.is_list(params) and any(isinstance(x, Mapping) for x in params)):
        params = [{"params": params}]
    with store.being_built():
        for group in params:
            add_group(store, with_traced(group) if isinstance(group, Mapping) else group)
    if not store.records:
        raise ValueError("params holds no weights. If it is an iterator, it may be used up.")


def add_group(store: Store, group: Mapping[str, Any]) -> None:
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
    with store.edit() as edit:
        store.require_eager("changing an optimizer's settings")
        settings, is_first = store.settings, not store.closed and not store.records
        groups = [] if is_first else list(settings.groups)
        groups.append(Group.of(settings.rule, {k: v for k, v in group.items() if k != "params"}))
        backend = store.backend_for(named[0].param) if named else store.backend
        records = _new_records(store, backend, named, len(groups) - 1) if backend else []
        with uninterrupted():
            edit.set_settings(settings._replace(groups=groups))
            edit.add_weights(backend, records, close=is_first)


def _new_records(
    store: Store, backend: Backend, named: Sequence[NamedWeight], group: int
) -> list[Record]:
    weights = backend.unwrap_each([each.param for each in named])
    labels = [label(each.name, place) for place, each in enumerate(named)]
    check_weights(backend, weights, labels)
    records: list[Record] = []
    for (name, param, view), weight, what in zip(named, weights, labels):
        if id(weight) in store.records:
            raise ValueError(f"{what} of this group is already in another group")
        index = len(store.records) + len(records)
        param = kept_param(param, weight)
        records.append(Record(param, weight, backend.shape(weight), index, name, group, view=view))
    return records


class ParamGroup(MutableMapping[str, Any]):
    """A live view of one group. Setting a key overrides it, and deleting it undoes that."""

    def __init__(self, store: Store, index: int) -> None:
        self._store, self._index = store, index

    @property
    def _group(self) -> Group:
        return self._store.settings.groups[self._index]

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return self._store.params_of_group(self._index)
        if key in ("lr", "lr_scale"):
            value = self._group.overrides.get(key, self._store.settings.lr if key == "lr" else 1.0)
            if not callable(value):
                refuse_baked_rate(f"a group's {key}")
            return value
        return {**self._group.overrides, **hyperparameters(self._group.rule)}[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ValueError("a group's weights are fixed: use add_param_group() to add more")
        with self._store.edit_settings() as edit:
            edit.set_group(self._index, self._group.edited({key: value}), sets_lr=key == "lr")

    def __delitem__(self, key: str) -> None:
        with self._store.edit_settings() as edit:
            overrides = dict(self._group.overrides)
            del overrides[key]
            if key == "optimizer":
                raise ValueError(FIXED_ALGORITHM)
            edit.set_group(self._index, Group.of(self._store.settings.rule, overrides))

    def __iter__(self) -> Iterator[str]:
        given = [key for key in ("optimizer", "stacked") if key in self._group.overrides]
        keys = "params", "lr", "lr_scale", *given, *hyperparameters(self._group.rule)
        return iter(dict.fromkeys(keys))

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def __repr__(self) -> str:
        return repr({**self, "params": f"<{len(self['params'])} weights>"})
