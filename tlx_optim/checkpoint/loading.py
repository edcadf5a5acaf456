"""`load`."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.checkpoint import conversion, file
from tlx_optim.checkpoint.contents import Contents, contents_of, our_optimizer
from tlx_optim.checkpoint.entry import Entry, contiguous
from tlx_optim.checkpoint.layout import Layout
from tlx_optim.checkpoint.matching import Match, match, unmatched
from tlx_optim.checkpoint.metadata import Metadata, slot_key, tensor_key
from tlx_optim.checkpoint.precision import retyped
from tlx_optim.checkpoint.report import LoadedTensor, LoadReport
from tlx_optim.checkpoint.text import listed, printable
from tlx_optim.optimizer import Optimizer
from tlx_optim.signals import uninterrupted
from tlx_optim.step.doubts import warn


class _Staged(NamedTuple):
    """One tensor, read and converted, but not yet written."""

    entry: Entry
    value: np.ndarray
    slots: dict[str, np.ndarray]
    row: LoadedTensor


def load(
    path: str | os.PathLike[str],
    optimizer: Any,
    model: Any,
    names: Mapping[str, str] | None = None,
    *,
    layouts: Mapping[str, Layout] | None = None,
) -> LoadReport:
    """Restore a model and its optimizer from a file that `save` wrote, on any framework.

    Layers are matched by name, else by order and kind. `names` overrides that: it maps the name of
    a tensor, layer or container in the file to its name in the model. `layouts` maps name patterns
    to `Layout`s. With `optimizer=None` only the model is restored.

    Everything is checked first: after an error, model and optimizer are as they were. In a
    distributed run every process calls this. Returns a report of what went where.
    """
    optimizer = our_optimizer(optimizer)
    contents = contents_of(model, layouts)
    _check_writable(contents)
    with file.read(path) as reader:
        metadata = reader.metadata
        try:
            if optimizer is not None and metadata.optimizer is None:
                raise ValueError("it holds no optimizer. Pass optimizer=None to load the model")
            containers = (metadata.container, contents.container)
            matches = match(metadata.entries, contents.entries, containers, names)
            staged = _stage(reader, contents, matches, with_slots=optimizer is not None)
            commit = None if optimizer is None else _prepare(optimizer, metadata, contents, staged)
        except ValueError as error:
            raise ValueError(f"cannot load {os.fspath(path)!r}: {printable(str(error))}") from None
    doubts = list(conversion.undeclared_flattens(matches))
    for doubt in doubts:
        warn(doubt)

    pinned_before = _pinned_groups(optimizer)
    with uninterrupted():
        for item in staged:
            contents.backend.write(contents.tensor(item.entry), item.value)
        if commit is not None:
            commit()
    if pinned := sorted(_pinned_groups(optimizer) - pinned_before):
        doubts.append(
            f"the groups {pinned} have rates of their own, which opt.lr, a schedule or a callback "
            'does not move. To make one follow, replace its "lr" with "lr_scale" in param_groups'
        )
    state = {} if optimizer is None else metadata.optimizer or {}
    return LoadReport(
        source=metadata.framework,
        target=contents.backend.name,
        optimizer=state.get("optimizer"),
        iterations=state.get("iterations"),
        tensors=tuple(item.row for item in staged),
        notes=(*doubts, *_notes(metadata, contents, matches)),
    )


def _pinned_groups(optimizer: Optimizer | None) -> set[int]:
    """Those with a number as their own rate, where no scheduler sets each group's."""
    if optimizer is None or any(front._has_scheduler for front in optimizer._fronts.all()):
        return set()
    overrides = optimizer._recipe.settings.overrides
    return {i for i, own in enumerate(overrides) if isinstance(own.get("lr"), float)}


def _check_writable(contents: Contents) -> None:
    for entry in contents.entries:
        # A model's buffers can be written, though they need not be fit to be weights.
        fault = not entry.buffer and contents.backend.memory.weight_fault(contents.tensor(entry))
        if fault:
            raise ValueError(f"cannot load into {entry.name!r}: it {fault}")


def _stage(
    reader: file.Reader, contents: Contents, matches: list[Match], *, with_slots: bool
) -> list[_Staged]:
    metadata = reader.metadata
    same_framework = metadata.framework == contents.backend.name
    bare = not metadata.container == contents.container == "model"
    # Planned first, so that a wrong shape is found before any array is read.
    plans = [
        conversion.plan(saved, wanted, same_framework=same_framework, bare=bare)
        for saved, wanted, _ in matches
    ]
    tracked = metadata.tracked if with_slots else {}
    staged = []
    for (saved, wanted, by), (convert, description) in zip(matches, plans):
        slots = {
            slot: contiguous(convert(reader.array(slot_key(saved.name, slot))))
            for slot in tracked.get(saved.name, {}).get("slots", ())
        }
        value = retyped(convert(reader.array(tensor_key(saved.name))), slots, saved, wanted)
        if saved.dtype != wanted.dtype:
            description += f", {saved.dtype} -> {wanted.dtype}"
        row = LoadedTensor(saved.name, wanted.name, by, description, tuple(slots))
        staged.append(_Staged(wanted, contiguous(value), slots, row))
    return staged


def _prepare(
    optimizer: Optimizer, metadata: Metadata, contents: Contents, staged: list[_Staged]
) -> Callable[[], None]:
    by_saved_name = {item.row.saved_name: item for item in staged}
    known = set(map(id, optimizer._store.weights))
    records, weights = [], []
    for name, record in metadata.tracked.items():
        item = by_saved_name.get(name)
        is_weight = item and (not item.entry.buffer or id(contents.tensor(item.entry)) in known)
        if not is_weight and not record["count"]:
            continue  # Paddle and MindSpore list their running statistics among the parameters.
        if item is None:
            raise ValueError(f"the optimizer's weight {name!r} has no place in the model")
        fields = {key: value for key, value in record.items() if key != "tensor"}
        if fields.get("name") == name:
            fields["name"] = item.entry.name
        records.append(fields | {"shape": list(item.value.shape), "slots": item.slots})
        weights.append(contents.params[item.entry.name])
    try:
        return optimizer._prepare_load({**(metadata.optimizer or {}), "weights": records}, weights)
    except (TypeError, OverflowError) as error:  # The fault is in the file, not in an argument.
        raise ValueError(str(error)) from None


def _notes(metadata: Metadata, contents: Contents, matches: list[Match]) -> list[str]:
    skipped, kept = (
        listed([entry.name for entry in side])
        for side in unmatched(metadata.entries, contents.entries, matches)
    )
    notes = []
    if skipped:
        notes.append(f"the model keeps no batch counts, so these were skipped: {skipped}")
    if kept:
        notes.append(f"the file has no batch counts, so these were left alone: {kept}")
    bare = not metadata.container == contents.container == "model"
    if bare and metadata.framework != contents.backend.name:
        notes.append("bare weights have no known layout, so only declared layouts were converted")
    return notes
