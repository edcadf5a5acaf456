"""Describes the arrays of another tool's file, so that it can be matched as a checkpoint is."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Json, Metadata, slot_key, tensor_key
from tlx_optim.common.progress import progress_bar
from tlx_optim.layers.roles import RECURRENT
from tlx_optim.layers.tables import file_layers
from tlx_optim.port.allow import Risk
from tlx_optim.port.files import keys, weight_norm
from tlx_optim.port.files.inference import Inference, bare
from tlx_optim.port.files.keras_names import PROJECTIONS
from tlx_optim.port.files.origin import UNKNOWN, framework_among, possible_frameworks
from tlx_optim.port.files.stored import Array, Stored, WeightFile
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import pieces_of

_RMS_NORM = (
    "the file does not show whether these scale by weight, as Llama's RMS norms and the model's "
    "do, or by 1 + weight, as Gemma's do"
)
_SURE = "To be sure, load the file into its own model, and save or export that with tlx_optim"
_SAY_THE_LAYOUT = (
    'Say how the file holds each: layouts={"name in the model": tlx_optim.Layout()} if as the '
    f"model does, or Layout(axes=(1, 0)) if transposed. {_SURE}"
)
#: The `Stored.format` of the tensors of a checkpoint, when they are read by their keys.
CHECKPOINT = "checkpoint"


def describe(stored: Stored, source: str | None) -> WeightFile:
    """Describes a file by its keys and shapes alone. `source` is the user's `source=`."""
    arrays = stored.arrays
    if stored.format != "Keras":
        arrays = weight_norm.with_plain_names(keys.tidied(arrays), ())
    framework = framework_among(possible_frameworks(replace(stored, arrays=arrays), source))
    if framework == UNKNOWN or is_list(arrays):
        return as_bare_weights(replace(stored, arrays=arrays), framework)
    return as_model(stored, arrays, framework, is_stated=source is not None)


def is_list(arrays: Mapping[str, Array]) -> bool:
    return list(arrays) == list(map(str, range(len(arrays))))


def as_bare_weights(stored: Stored, framework: str) -> WeightFile:
    """Describes a file as a dict or a list of weights that have no layers."""
    tensors = [(replace(bare(key, x), layer="", role=key), x) for key, x in stored.arrays.items()]
    return _file_of(stored, tensors, framework, "list" if is_list(stored.arrays) else "dict")


def as_model(
    stored: Stored,
    arrays: Mapping[str, Array],
    framework: str,
    is_stated: bool,
    hints: Sequence[Entry] = (),
    known: Mapping[str, Entry | None] = {},
    more: Sequence[tuple[Entry, Array]] = (),
) -> WeightFile:
    """Describes a file as the layers of a model.

    Args:
        stored: The file.
        arrays: Its arrays, under the keys to go by.
        framework: Whose layouts they have.
        is_stated: Whether the user has named that framework.
        hints: The entries of a model, for what keys and shapes leave open, such as whether a
            matrix is a dense layer's or an embedding's.
        known: The entries of the keys that need no guess. None leaves a key out.
        more: Tensors to add to those of the file.
    """
    inference = Inference(arrays, framework, hints, stored.is_ordered, is_stated)
    guessed = {key: entry for key, entry in inference.entries.items() if key not in known}
    stored_keys = {array.read: key for key, array in stored.arrays.items()}
    entries = {
        key: _labelled(replace(entry, dtype=arrays[key].dtype), stored_keys[arrays[key].read])
        for key, entry in {**inference.entries, **known}.items()
        if entry is not None
    }
    tensors = {entry.name: (entry, arrays[key]) for key, entry in _in_layer_order(entries)}
    for layer in weight_norm.normed_layers([entries[key] for key in guessed]):
        for name in layer.vector.name, layer.weight.name:
            entry, array = tensors[name]
            tensors[name] = replace(entry, settings={layer.norm: layer.axis}), array
    risks, notes = _guesses(inference, guessed, arrays, hints)
    has_custom_norms = file_layers(framework).has_custom_norms
    if has_custom_norms and any(x.kind == "rms_norm" for x in pieces_of(hints)):
        norms = tuple(x.name for x in pieces_of(guessed.values()) if x.kind == "rms_norm")
        risks += [Risk("layer_type", _RMS_NORM, _SURE, norms)] if norms else []
    file = _file_of(stored, [*tensors.values(), *more], framework, "model")
    return replace(file, risks=risks, notes=notes)


def by_its_keys(checkpoint: WeightFile, describer: Callable[[Stored], WeightFile]) -> WeightFile:
    """Describes a checkpoint of a framework's `state_dict()` as if that framework had written it.

    The optimizer's state stays with its tensors, under the new names.
    """
    old, arrays = checkpoint.metadata, tensors_of(checkpoint)
    described = describer(Stored(CHECKPOINT, arrays))
    before = {arrays[entry.name].read: entry for entry in old.entries}
    entries, names, readers = [], {}, dict(checkpoint.arrays)
    for entry in described.metadata.entries:
        saved = before[described.arrays[tensor_key(entry.name)]]
        if saved.declared:
            entry = replace(entry, layout=saved.layout, declared=True)
        entries.append(replace(entry, left_out=saved.left_out))
        names[saved.name] = entry.name
        moves = [(tensor_key(saved.name), tensor_key(entry.name))]
        moves += [(slot_key(saved.name, x), slot_key(entry.name, x)) for x in old.slots(saved)]
        readers |= {new: checkpoint.arrays[key] for key, new in moves if key in checkpoint.arrays}
    optimizer = old.optimizer and old.optimizer | {
        "weights": [_renamed(record, names) for record in old.optimizer["weights"]]
    }
    metadata = replace(
        described.metadata,
        entries=entries,
        optimizer=optimizer,
        unrecorded=described.metadata.unrecorded | old.unrecorded,
    )
    risks, notes = [*checkpoint.risks, *described.risks], [*checkpoint.notes, *described.notes]
    return replace(checkpoint.with_arrays(readers), metadata=metadata, risks=risks, notes=notes)


def tensors_of(file: WeightFile) -> dict[str, Array]:
    """Returns the model's tensors in a described file, as if another tool had written them."""
    return {
        entry.name: Array(entry.model_shape, entry.dtype, partial(file.tensor, entry))
        for entry in file.metadata.entries
    }


def _renamed(record: Json, names: Mapping[str, str]) -> Json:
    old = record["tensor"]
    new = names.get(old, old)
    return record | {"tensor": new} | ({"name": new} if record.get("name") == old else {})


def _file_of(
    stored: Stored, tensors: Sequence[tuple[Entry, Array]], framework: str, container: str
) -> WeightFile:
    def verify() -> None:
        stored.check()
        # Safetensors has no checksums, so reading an array would show no more than its header did.
        unchecked = [array for _, array in tensors if not array.read_bits]
        with progress_bar("checking the file", len(unchecked), " tensors") as bar:
            for array in unchecked:
                array.read()
                bar.update()

    metadata = Metadata(
        framework,
        container,
        [entry for entry, _ in tensors],
        is_ordered=stored.is_ordered,
        is_foreign=True,
        unrecorded=frozenset({"chained"}),
    )
    arrays = {tensor_key(entry.name): array.read for entry, array in tensors}
    bits = {tensor_key(entry.name): x.read_bits for entry, x in tensors if x.read_bits}
    return WeightFile(metadata, arrays, verify, warnings=stored.warnings, bits=bits)


def _guesses(
    inference: Inference,
    guessed: Mapping[str, Entry],
    arrays: Mapping[str, Array],
    hints: Sequence[Entry],
) -> tuple[list[Risk], list[str]]:
    """Returns the risks of what was guessed about the `guessed` keys, and notes for the rest."""
    layouts = [(key, inference.guesses.get(key)) for key in guessed]
    kinds = [(key, inference.kinds.get(key)) for key in guessed]
    for key in guessed:
        shape = arrays[key].shape
        is_square = len(shape) == 2 and shape[0] == shape[1]
        (layouts if is_square else kinds).append((key, arrays[key].guess))
    normed = weight_norm.normed_layers(list(guessed.values()))
    layouts += [
        (x.vector.name, weight_norm.AXIS_UNKNOWN[x.norm]) for x in normed if len(x.axes) > 1
    ]
    assumed = [(key, inference.assumptions.get(key)) for key in guessed]
    if not hints:
        return _grouped(layouts + kinds, _SURE), list(map(str, _grouped(assumed)))
    # A model's layer must be of the kind that was guessed, so a wrong guess is an error anyway.
    return _grouped(layouts, _SAY_THE_LAYOUT), list(map(str, _grouped(kinds + assumed)))


def _grouped(guesses: Iterable[tuple[str, str | None]], remedy: str = "") -> list[Risk]:
    """Returns a risk for each sentence, with all the keys that it was said of."""
    grouped = defaultdict(list)
    for key, sentence in guesses:
        if sentence:
            grouped[sentence].append(key)
    return [Risk("layout", x, remedy, tuple(names)) for x, names in grouped.items()]


def _labelled(entry: Entry, key: str) -> Entry:
    """Labels an entry whose `key` lost or gained a prefix, so that `names=` still takes the key."""
    inner = f".{entry.name.removeprefix(entry.owner_name).lstrip('.')}"
    if key == entry.name or not (f".{key}".endswith(f".{entry.name}") or entry.name.endswith(key)):
        return entry
    return replace(entry, label=f".{key}".removesuffix(inner)[1:])


def _in_layer_order(entries: dict[str, Entry]) -> list[tuple[str, Entry]]:
    """Puts the parts of attention and recurrent layers in their order, which sorted keys lose."""
    first: dict[str, int] = {}
    for index, entry in enumerate(entries.values()):
        first.setdefault(entry.owner_name, index)

    def place(item: tuple[int, tuple[str, Entry]]) -> tuple[int, ...]:
        index, (_, entry) = item
        part = entry.parts[0] if entry.parts else None
        inner = part.layer.removeprefix(entry.owner_name).lstrip(".") if part else ""
        if part and part.kind in RECURRENT:
            return first[entry.owner_name], int(re.sub(r"\D", "", inner) or 0), len(inner)
        if spelling(inner) in PROJECTIONS:
            return first[entry.owner_name], PROJECTIONS.index(spelling(inner))
        return (index,)

    return [item for _, item in sorted(enumerate(entries.items()), key=place)]
