"""Keep a torch optimizer's `param_groups` and our optimizer's groups the same."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch

from tlx_optim.adapters.torch.naming import Entries, Naming, plain_rate, values_of
from tlx_optim.adapters.trainer import refuse_second_schedule
from tlx_optim.backends.torch.kernels import is_card
from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.ir.rule import MatrixRule, Rule, rule_name, spans_weights
from tlx_optim.layers.view import View
from tlx_optim.state.record import Record
from tlx_optim.state.settings import FIXED_ALGORITHM, Group, Settings, checked_lr, lr_value
from tlx_optim.state.store import Edit, Store
from tlx_optim.weights import check_tensor, label

Groups = list[Entries]


def same(items: Iterable[object], others: Sequence[object]) -> bool:
    """Whether both hold the very same objects."""
    items = items if type(items) is list else list(items)
    return len(items) == len(others) and all(map(is_, items, others))


@dataclass
class _Seen:
    """A group as it was when torch's dict and the store last agreed. Any difference is an edit."""

    entries: Entries
    params: list[Weight]
    values: Entries
    rule: Rule | None
    naming: Naming
    #: The hyperparameters as `entries` last had them, and as they were read. A rate is always read.
    _given: Sequence[object] = ()
    _read: Entries = field(default_factory=dict)

    def read(self, shared: Naming, with_rate: bool) -> Entries:
        naming = self.naming
        if naming != shared.of(self.entries):
            raise ValueError(FIXED_ALGORITHM)
        given = list(map(self.entries.get, naming.hyperparameter_keys))
        if "lr" not in self.entries or not same(given, self._given):
            self._read = naming.read(self.entries if with_rate else self.entries | {"lr": 0.0})
            self._given = given if all(map(_is_immutable, given)) else ()
        rate = plain_rate(self.entries["lr"]) if with_rate else self.values["lr"]
        return {"stacked": self.entries.get("stacked"), **self._read, "lr": rate}


def _values(rate: float, group: Group) -> Entries:
    """Returns a group's settings as `_Seen.read` gives them."""
    return {"stacked": group.stacked, **values_of(rate, group.rule)}


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return isinstance(value, int | float | str | None)


class GroupsLink:
    """Passes the edits of `param_groups` to the store (`take_*`), and the store's back (`show`)."""

    def __init__(self, store: Store, naming: Naming, views: dict[Weight, View]) -> None:
        """`views` describes the weights that were passed as a model."""
        self._store, self._naming, self._views = store, naming, views
        self._seen: list[_Seen] = []
        #: The records whose weights the groups list.
        self.records: list[Record] = []
        #: The numbers of the whole optimizer, such as Prodigy's "d", as the groups last had them.
        self._shared: Mapping[str, float] = {}

    def has_other_weights(self, groups: Groups) -> bool:
        return len(groups) != len(self._seen) or not all(
            each is seen.entries and same(each["params"], seen.params)
            for each, seen in zip(groups, self._seen)
        )

    def take_weights(self, edit: Edit, groups: Groups) -> None:
        """Give the optimizer these groups and weights. Those that it has keep their state."""
        settings = self._store.settings
        if not groups:
            raise ValueError("param_groups is empty")
        members = self._members(groups)
        places = {id(seen.entries): place for place, seen in enumerate(self._seen)}
        gone = set(places.values()) - {places.get(id(each)) for each in groups}
        kept, seen = [], []
        for place, entries in enumerate(groups):
            # A load replaces each dict with a new one.
            before = places.get(id(entries), place if place in gone else None)
            naming = self._naming.of(entries)
            if before is None or naming != self._seen[before].naming:
                algorithm = {} if naming == self._naming else {"optimizer": entries["optimizer"]}
                kept.append(Group.of(settings.rule, algorithm))
                values = _values(lr_value(settings.lr), kept[-1])
            else:
                kept.append(settings.groups[before])
                values = self._seen[before].values
            seen.append(_Seen(entries, list(entries["params"]), values, None, naming))
        edit.set_settings(settings._replace(groups=kept))
        self._seen, self.records = seen, [record for record, _, _ in members]
        edit.set_weights(members)

    def rates_on_cards(self) -> dict[int, Tensor]:
        """The groups' learning rates that are tensors on a card. A step leaves them there."""
        rates = {}
        for place, seen in enumerate(self._seen):
            rate = seen.entries.get("lr")
            if isinstance(rate, torch.Tensor) and is_card(str(rate.device)):
                rates[place] = rate
        # Beside a schedule of ours, an edit must be seen so that it can be refused.
        sources = self._store.settings.lr_sources() if rates else []
        return {} if any(map(callable, sources)) else rates

    def take_settings(self, edit: Edit, for_a_step: bool = False) -> None:
        unread = self.rates_on_cards() if for_a_step else {}
        found = [seen.read(self._naming, i not in unread) for i, seen in enumerate(self._seen)]
        if found == [seen.values for seen in self._seen]:
            return
        edits = [
            {name: value for name, value in values.items() if value != seen.values[name]}
            for values, seen in zip(found, self._seen)
        ]
        edit.set_settings(_edited(self._store.settings, edits))
        for seen, values in zip(self._seen, found):
            seen.values = values

    def take_shared_numbers(self, edit: Edit) -> None:
        shown = self._shared or self._store.shared_numbers()
        edited = {
            name: float(entries[name])
            for entries in self._summing_groups()
            for name, value in shown.items()
            if entries.get(name, value) != value
        }
        if edited:
            edit.set_progress(self._store.progress()._replace(shared=edited))
        self._show_shared_numbers()

    def _show_shared_numbers(self) -> None:
        self._shared = self._store.shared_numbers()
        for entries in self._summing_groups():
            entries.update(self._shared)

    def _summing_groups(self) -> Groups:
        pairs = zip(self._seen, self._store.settings.groups)
        return [seen.entries for seen, group in pairs if spans_weights(group.rule)]

    def show(self, groups: Groups, everything: bool) -> None:
        settings, records = self._store.settings, self._store.records
        has_same_weights = list(records.values()) == self.records  # Records compare by identity.
        if len(settings.groups) != len(self._seen) or not has_same_weights:
            self._show_weights(groups)
        for seen, rate, group in zip(self._seen, settings.rates(), settings.groups):
            own, rule = group
            is_same = rule is seen.rule and rate == seen.values["lr"]
            if everything or not is_same or group.stacked != seen.values["stacked"]:
                if "optimizer" in own or seen.naming != self._naming:
                    self._show_algorithm(seen, own)
                values, old = values_of(rate, rule), seen.values
                changed = [name for name in values if name not in old or values[name] != old[name]]
                seen.naming.write(seen.entries, values, None if everything else changed)
                if seen.entries.get("stacked") != group.stacked:
                    seen.entries["stacked"] = group.stacked
                seen.values, seen.rule = _values(rate, group), rule
        if self._store.recipe.has_sums:
            self._show_shared_numbers()

    def _show_algorithm(self, seen: _Seen, overrides: Mapping[str, Any]) -> None:
        naming = self._naming.of(overrides)
        if naming != seen.naming:
            for key in ("optimizer", *seen.naming.hyperparameter_keys):
                seen.entries.pop(key, None)
            seen.naming, seen.values = naming, {}
        if "optimizer" in overrides:
            seen.entries.setdefault("optimizer", overrides["optimizer"])

    def _show_weights(self, groups: Groups) -> None:
        count = len(self._store.settings.groups)
        self.records = list(self._store.records.values())
        groups[:] = groups[:count] + [{} for _ in range(len(groups), count)]
        old = [seen.values for seen in self._seen] + [{}] * count
        self._seen = [
            _Seen(x, [], values, None, self._naming.of(x)) for x, values in zip(groups, old)
        ]
        for record in self.records:
            self._seen[record.group].params.append(record.param)
        for seen in self._seen:
            seen.entries["params"] = list(seen.params)

    def _members(self, groups: Groups) -> list[tuple[Record, int, str | None]]:
        """Returns each weight's record, group and name. Its first step checks it further."""
        backend: Any = self._store.backend
        known = {id(record.param): record for record in self._store.records.values()}
        members: dict[int, tuple[Record, int, str | None]] = {}
        self._pass_views_on(groups, known)
        for group, entries in enumerate(groups):
            rule = self._naming.of(entries).rule
            params, names = list(entries["params"]), entries.get("param_names", ())
            if len(names) != len(params):
                names = [None] * len(params)
            for param, name in zip(params, names):
                what = f"{label(name, len(members))} of param_groups"
                check_tensor(backend, param, what)
                if id(param) in members:
                    raise ValueError(f"{what} is listed twice, and would be updated twice")
                if param.is_complex() and isinstance(rule, MatrixRule):
                    raise RuntimeError(
                        f"{rule_name(rule)} does not support complex parameters, such as {what}"
                    )
                record = known.get(id(param))
                if record is None:
                    weight = as_real(param.detach()) if param.is_complex() else param
                    view = self._views.get(param)
                    record = Record(param, weight, backend.shape(weight), len(members), view=view)
                members[id(param)] = record, group, name
        return list(members.values())

    def _pass_views_on(self, groups: Groups, known: Mapping[int, Record]) -> None:
        """Gives a weight that has replaced one of a model's the view of that one.

        Accelerate puts FSDP2's shards in place of the weights, and DeepSpeed float32 copies of the
        trainable ones.
        """
        views = self._views | {x.param: x.view for x in known.values() if x.view}
        listed = {id(x): x for group in groups for x in group["params"]} if views else {}
        new = [x for key, x in listed.items() if key not in known and x not in views]
        gone = [x for x in views if id(x) not in listed]
        if len(gone) != len(new):
            gone = [x for x in gone if x.requires_grad]
        if [views[x].model_shape for x in gone] == [getattr(x, "shape", None) for x in new]:
            for old, weight in zip(gone, new):
                self._views.pop(old, None)
                self._views[weight] = views[old]


def as_real(tensor: Tensor) -> Tensor:
    """A complex weight is trained as its real and imaginary parts, as torch.optim trains it."""
    return torch.view_as_real(tensor.to_dense().resolve_conj())


def _edited(settings: Settings, edits: list[Entries]) -> Settings:
    """Returns `settings` with each group's edits.

    The first group that follows the shared rate sets it. A group that then differs gets its own.
    """
    sources, overrides = settings.lr_sources(), settings.overrides
    plain = (edit for edit, own in zip(edits, overrides) if not own.keys() & {"lr", "lr_scale"})
    shared = next(plain, {}).get("lr", settings.lr)
    groups = []
    for (own, rule), edit, source in zip(settings.groups, edits, sources):
        if "lr" in edit:
            refuse_second_schedule(source)
        changes = {key: value for key, value in edit.items() if key != "lr"}
        if not callable(source):
            scale = own.get("lr_scale", 1.0)
            wanted = edit.get("lr", source * scale)
            if wanted != own.get("lr", shared) * scale:
                own = {key: value for key, value in own.items() if key != "lr_scale"}
                changes["lr"] = wanted
        groups.append(Group(own, rule).edited(changes))
    return Settings(settings.rule, checked_lr(shared), groups)
