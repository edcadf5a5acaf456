"""Presents a file's layers under `weight_norm` or `spectral_norm` in the form of the model's.

A fold keeps what a layer computes. So if it is chosen for the wrong partner, the layers only fail
to match.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tlx_optim.checkpoint.entry import Entry, TensorPart
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed
from tlx_optim.layers.layout import SAME
from tlx_optim.layers.roles import CONVOLUTIONS, MAGNITUDE, NORMED, dotted
from tlx_optim.port import lora, steps
from tlx_optim.port.mapping import Matching
from tlx_optim.port.matches import Sides
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Piece, layers_of, pieces_of
from tlx_optim.port.steps import Fold, Step


class _Form(NamedTuple):
    """How a layer holds its weight: under a norm along an axis of the common layout, or plain."""

    norm: str = ""
    axis: int | None = None


class _Weighted(NamedTuple):
    """A dense layer or a convolution."""

    form: _Form
    #: Its weight, and then the tensors of its norm.
    pieces: Sequence[Piece]

    @property
    def name(self) -> str:
        return self.pieces[0].layer

    @property
    def look(self) -> Hashable:
        return self.pieces[0].kind, self.pieces[0].shape


def folded(sides: Sides, names: Mapping[str, str]) -> Sides:
    """Returns `sides` with each of the file's layers in the form that its likely partner has."""
    entries = [*sides.saved.entries, *sides.wanted.entries]
    if not (sides.are_models and any(NORMED.keys() & entry.settings.keys() for entry in entries)):
        return sides
    members = [entry.member or entry for entry in sides.wanted.entries]
    saved, wanted = list(_weighted(sides.saved.entries)), list(_weighted(members))
    replacements: dict[str, list[Entry]] = {}
    forms: dict[str, _Form] = {}
    for layer, form in _with_forms(saved, wanted, names):
        if form != layer.form and _can_fold(layer, form):
            replacements |= {piece.entry.name: [] for piece in layer.pieces}
            replacements[layer.pieces[0].entry.name] = _in_form(layer, form)
            forms[layer.name] = form
    entries = [new for old in sides.saved.entries for new in replacements.get(old.name, [old])]
    entries = [_with_form(x, forms[x.owner_name]) if x.owner_name in forms else x for x in entries]
    return replace(sides, saved=replace(sides.saved, entries=entries))


def _weighted(entries: Sequence[Entry]) -> Iterator[_Weighted]:
    for layer in layers_of(pieces_of(entries)):
        by_role = {piece.role: piece for piece in layer.pieces}
        if layer.kind not in ("dense", *CONVOLUTIONS) or "weight" not in by_role:
            continue
        settings = by_role["weight"].settings
        form = next((_Form(norm, settings[norm]) for norm in NORMED if norm in settings), _Form())
        others = NORMED[form.norm][1].values() if form.norm else ()
        roles = ["weight", *(role.name for role in others)]
        if by_role.keys() >= set(roles):
            pieces = [by_role[role] for role in roles]
            _check(form, pieces)
            yield _Weighted(form, pieces)


def _check(form: _Form, pieces: Sequence[Piece]) -> None:
    """A file's settings may be anything."""
    axes = [*range(len(pieces[0].shape)), *[None] * (form.norm != "spectral_norm")]
    if form.axis not in axes or isinstance(form.axis, float):
        raise ValueError(f"the {form.norm} of {pieces[0].name!r} does not fit it")


def _with_forms(
    saved: Sequence[_Weighted], wanted: Sequence[_Weighted], names: Mapping[str, str]
) -> Iterator[tuple[_Weighted, _Form]]:
    """Yields each of the file's layers with its partner's form, where the model's layers tell."""
    groups: dict[Hashable, tuple[list[_Weighted], list[_Weighted]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((saved, wanted)):
        for layer in layers:
            groups[layer.look][side].append(layer)
    for in_file, in_model in groups.values():
        forms = Counter(layer.form for layer in in_model)
        if len(forms) == 1:
            yield from ((layer, in_model[0].form) for layer in in_file)
        elif forms != Counter(layer.form for layer in in_file):
            by_name = {spelling(layer.name): layer for layer in in_model}
            namesakes = [by_name.get(spelling(names.get(x.name, x.name))) for x in in_file]
            is_by_order = None in namesakes and len(in_file) == len(in_model)
            partners = in_model if is_by_order else namesakes
            yield from ((layer, other.form) for layer, other in zip(in_file, partners) if other)


def _can_fold(layer: _Weighted, form: _Form) -> bool:
    """No values make a spectral norm give a weight whose own norm is not 1."""
    entries = [piece.entry for piece in layer.pieces]
    is_as_read = not any(x.left_out or x.declared or x.channels or x.stack for x in entries)
    is_alone = len(entries[0].parts) <= 1 and entries[0].owner_name == layer.name
    return is_as_read and is_alone and form.norm != "spectral_norm"


def _in_form(layer: _Weighted, form: _Form) -> list[Entry]:
    """The new tensors get names that the file lacks, so that they take no slot or gradient."""
    weight, (norm, axis) = layer.pieces[0], layer.form
    step = Fold(norm, tuple(x.step for x in layer.pieces), axis) if norm else weight.step
    if not form.norm:
        return [_entry(weight, "weight", step, kind=weight.kind)]
    return [
        _entry(weight, "weight_norm", Fold("norm", (step,), form.axis), part=MAGNITUDE.name),
        _entry(weight, "weight" if norm else "weight_v", step, part="weight"),
    ]


def _entry(weight: Piece, own: str, step: Step, kind: str | None = None, part: str = "") -> Entry:
    """Returns the entry of the tensor `own` that `step` makes for the layer of `weight`."""
    shape = steps.shape_of(step)
    layout = SAME.resolve(shape)
    parts = (TensorPart(weight.layer, weight.kind or "", part, layout),) if part else ()
    fields: dict[str, Any] = {name: getattr(weight, name) for name in Entry.__dataclass_fields__}
    fields.update(name=dotted(weight.layer, own), kind=kind, role=own, owner=None, keys=())
    fields.update(model_shape=shape, layout=layout, parts=parts)
    return lora.MergedEntry(**fields, step=step)


def _with_form(entry: Entry, form: _Form) -> Entry:
    settings = {name: value for name, value in entry.settings.items() if name not in NORMED}
    return replace(entry, settings=settings | ({form.norm: form.axis} if form.norm else {}))


def check_state(matching: Matching, file: Metadata) -> None:
    """Raises a ValueError if the optimizer has state for a tensor that is folded into another."""
    folded_in = (x for fold in _folds(matching) for x in steps.sources_of(fold))
    trained = [x.name for x in folded_in if file.tracked.get(x.name, {}).get("count")]
    if trained:
        raise ValueError(
            f"the model holds {listed(list(dict.fromkeys(trained)))} in another form, into which "
            "their values can be folded, but not the optimizer's state. Pass optimizer=None to "
            "load the model alone"
        )


def notes(matching: Matching) -> list[str]:
    """Returns the report's note on what was folded, if anything was."""
    names = dict.fromkeys(x.name for fold in _folds(matching) for x in steps.sources_of(fold))
    note = (
        f"the file's {listed(list(names))} were folded into the form that the model has. The "
        "outputs carry over, but training will differ"
    )
    return [note] if names else []


def _folds(matching: Matching) -> Iterator[Fold]:
    return (fold for entry in matching.entries if entry.step for fold in within(entry.step))


def within(step: Step) -> list[Fold]:
    """Returns the outermost folds among `step` and the steps before it."""
    if isinstance(step, Fold):
        return [step]
    return [fold for each in steps.inputs_of(step) for fold in within(each)]
