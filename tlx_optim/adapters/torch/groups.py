"""Keep a torch optimizer's `param_groups` and our optimizer's groups the same."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch

from tlx_optim.adapters.torch.naming import Entries, Naming, plain_rate, values_of
from tlx_optim.adapters.torch.options import GROUP_OPTIONS
from tlx_optim.adapters.torch.watched import UNKNOWN, HeldObjects
from tlx_optim.adapters.trainer import refuse_second_schedule
from tlx_optim.backends.torch.kernels import is_card
from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.ir.rule import MatrixRule, Rule, rule_name, spans_weights
from tlx_optim.layers.view import View
from tlx_optim.state.record import Record
from tlx_optim.state.settings import (
    FIXED_ALGORITHM,
    Group,
    LearningRate,
    Settings,
    checked_lr,
    lr_value,
)
from tlx_optim.state.store import Edit, Store
from tlx_optim.weights import check_tensor, label

Groups = list[Entries]
_PLAIN_TYPES = frozenset([int, float, bool, str, type(None)])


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

    def edits(self, shared: Naming, with_rate: bool) -> Entries:
        """Reads the whole group, and returns the settings that differ from `values`."""
        if self.naming != shared.of(self.entries):
            raise ValueError(FIXED_ALGORITHM)
        entries = self.entries if with_rate else self.entries | {"lr": self.values["lr"]}
        found = {"stacked": entries.get("stacked"), **self.naming.read(entries)}
        return {name: value for name, value in found.items() if value != self.values[name]}


def _values(rate: float, group: Group) -> Entries:
    """Returns a group's settings as `_Seen.values` holds them."""
    return {"stacked": group.stacked, **values_of(rate, group.rule)}


def _is_immutable(value: object) -> bool:
    if type(value) is not tuple:
        return type(value) in _PLAIN_TYPES
    return _PLAIN_TYPES.issuperset(map(type, value)) or all(map(_is_immutable, value))


class GroupsLink:
    """Passes the edits of `param_groups` to the store (`take_*`), and the store's back (`show`)."""

    def __init__(self, store: Store, naming: Naming, views: dict[Weight, View]) -> None:
        """`views` describes the weights that were passed as a model."""
        self._store, self._naming, self._views = store, naming, views
        self._seen: list[_Seen] = []
        #: The records whose weights the groups list.
        self.records: list[Record] = []
        #: The store's dict of records, when it last had just those.
        self._in_store: object = None
        #: The numbers of the whole optimizer, such as Prodigy's "d", as the groups last had them.
        self._shared: Mapping[str, float] = {}
        #: The shared rate and the groups that are shown, unless a function gives some rate.
        self._shown: tuple[LearningRate, list[Group]] | None = None
        #: Whether some group has one of `GROUP_OPTIONS`.
        self.has_options = False
        #: For a step: the groups' learning rates that are tensors on a card, and stay there.
        self.rates_on_cards: dict[int, Tensor] = {}
        #: `param_groups` when it was last read whole, and its objects since.
        self._groups: Groups | None = None
        self._held = HeldObjects.unknown()
        #: The group and the key of each value among those objects, and where each group's rate is.
        self._keys: dict[int, tuple[int, str]] = {}
        self._rate_places: list[int] = []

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
        self._shown = self._groups = self._in_store = None
        self._seen, self.records = seen, [record for record, _, _ in members]
        edit.set_weights(members)

    def take_numbers(self, edit: Edit, groups: Groups, for_a_step: bool) -> bool:
        """Takes the numbers that have been replaced, as by a scheduler, and reads nothing else.

        Returns False, and takes nothing, if there may be other edits.
        """
        if groups is not self._groups:
            return False
        self._groups = None  # After an error, everything is read again.
        edits: dict[int, Entries] = {}
        keeps_form = True
        for at in self._held.replaced():
            if at not in self._keys:
                return False
            place, key = self._keys[at]
            seen = self._seen[place]
            value, values, name = seen.entries[key], seen.values, seen.naming.numbers.get(key)
            # A 0 may switch other settings off.
            if name and type(value) is float and value > 0 and values[name]:
                found: Iterable[tuple[str, Any]] = [(name, value)]
                if self.rates_on_cards and key == "lr":
                    self.rates_on_cards.pop(place, None)
            elif key == "lr":
                found = [(key, plain_rate(value))] if self._reads_rate(place, for_a_step) else []
                value = value if _is_immutable(value) else UNKNOWN
            elif key == "betas" and key in seen.naming.settings and _is_immutable(value):
                found = seen.naming.read_betas(value).items()
            elif key == "params" or key in seen.naming.settings:
                return False
            else:
                found = []
            self._held.objects[at] = value
            for name, number in found:
                if number != values[name]:
                    edits.setdefault(place, {})[name] = number
                    if name != "lr" and not (number and values[name] and seen.naming.is_built_in):
                        keeps_form = False
        if edits:
            self._pass_on(edit, edits, keeps_form)
        self._groups = groups
        return True

    def take_settings(self, edit: Edit, groups: Groups, for_a_step: bool) -> None:
        """Reads each group whole. `groups` must have the weights that were last taken."""
        self._groups, self.rates_on_cards, edits = None, {}, {}
        for place, seen in enumerate(self._seen):
            own = seen.edits(self._naming, self._reads_rate(place, for_a_step))
            if own:
                edits[place] = own
        if edits:
            self._pass_on(edit, edits)
        self.has_options = not all(map(GROUP_OPTIONS.isdisjoint, groups))
        self._watch(groups)

    def _watch(self, groups: Groups) -> None:
        # The values come last, so that their places hold as long as all before them do.
        # Without its own end, a weight could move to the next group and leave the row as it is.
        weights = (part for each in groups for part in (each["params"], HeldObjects.end()))
        frame = [groups, *groups, *weights]
        self._held = HeldObjects(*frame, *(each.values() for each in groups))
        keys = [(place, key) for place, entries in enumerate(groups) for key in entries]
        objects = self._held.objects
        self._keys = dict(enumerate(keys, len(objects) - len(keys)))
        self._rate_places = [at for at, (_, key) in self._keys.items() if key == "lr"]
        for at, (place, key) in self._keys.items():
            if key in self._seen[place].naming.settings and not _is_immutable(objects[at]):
                objects[at] = UNKNOWN  # It may change in place.
        self._groups = groups

    def _reads_rate(self, place: int, for_a_step: bool) -> bool:
        """False for a rate that a step leaves on its card, in `rates_on_cards`."""
        rate = self._seen[place].entries.get("lr")
        is_on_card = isinstance(rate, torch.Tensor) and is_card(str(rate.device))
        # Beside a schedule of ours, an edit must be seen so that it can be refused.
        if for_a_step and is_on_card and not self._store.settings.rate_functions():
            self.rates_on_cards[place] = rate
            return False
        self.rates_on_cards.pop(place, None)
        return True

    def _pass_on(self, edit: Edit, edits: Mapping[int, Entries], keeps_form: bool = False) -> None:
        old = self._store.recipe.settings
        new = _edited(old, edits)
        edit.set_settings(new, keeps_form)
        if self._shown == (old.lr, old.groups):
            self._shown = new.lr, list(new.groups)
        for place, own in edits.items():
            seen = self._seen[place]
            seen.values, seen.rule = seen.values | own, None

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
        store = self._store
        settings = store.recipe.settings
        # The store adds to its dict, and replaces it for any other change.
        has_same_weights = store.records is self._in_store and len(store.records) == len(
            self.records
        )
        if not has_same_weights:  # Records compare by identity.
            has_same_weights, self._in_store = list(store.records.values()) == self.records, None
        if has_same_weights:
            self._in_store = store.records
        if everything or not has_same_weights or (settings.lr, settings.groups) != self._shown:
            if len(settings.groups) != len(self._seen) or not has_same_weights:
                self._show_weights(groups)
            self._show_settings(settings, everything)
            is_fixed = store.recipe.fixed_rates is not None
            self._shown = (settings.lr, list(settings.groups)) if is_fixed else None
        if store.recipe.has_sums:
            self._show_shared_numbers()

    def _show_settings(self, settings: Settings, everything: bool) -> None:
        for seen, rate, group in zip(self._seen, self._store.recipe.rates(), settings.groups):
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
                if everything or rule is not seen.rule or group.stacked != old.get("stacked"):
                    self._groups = None
                seen.values, seen.rule = _values(rate, group), rule
        if self._groups is not None:
            for at in self._rate_places:  # The user may put back the very object that it had.
                self._held.objects[at] = UNKNOWN

    def _show_algorithm(self, seen: _Seen, overrides: Mapping[str, Any]) -> None:
        naming = self._naming.of(overrides)
        if naming != seen.naming:
            for key in seen.naming.settings - {"lr", "stacked"}:
                seen.entries.pop(key, None)
            seen.naming, seen.values = naming, {}
        if "optimizer" in overrides:
            seen.entries.setdefault("optimizer", overrides["optimizer"])

    def _show_weights(self, groups: Groups) -> None:
        size, self._groups = len(self._store.settings.groups), None
        self.records = list(self._store.records.values())
        groups[:] = groups[:size] + [{} for _ in range(len(groups), size)]
        old = [seen.values for seen in self._seen] + [{}] * size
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


def _edited(settings: Settings, edits: Mapping[int, Entries]) -> Settings:
    """Returns `settings` with the edits of some groups, which are given by their places.

    The first group that follows the shared rate sets it. A group that then differs gets its own.
    """
    old = shared = settings.lr
    for place, (own, _) in enumerate(settings.groups):
        if "lr" not in own and "lr_scale" not in own:
            shared = edits[place].get("lr", old) if place in edits else old
            break
    groups = settings.groups
    for place, group in enumerate(settings.groups):
        own, changes = group.overrides, dict(edits.get(place, ()))
        source, scale = own.get("lr", old), own.get("lr_scale", 1.0)
        if not callable(source):
            wanted = changes.pop("lr", source * scale)
            if wanted != own.get("lr", shared) * scale:
                changes["lr"] = wanted
                if "lr_scale" in own:
                    group = Group({k: x for k, x in own.items() if k != "lr_scale"}, group.rule)
        elif "lr" in changes:
            refuse_second_schedule(source)
        if changes:
            groups = list(groups) if groups is settings.groups else groups
            groups[place] = group.edited(changes)
    return Settings(settings.rule, checked_lr(shared), groups)
