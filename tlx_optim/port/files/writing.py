"""Maps a model's tensors to those that another framework's loader takes, and writes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

from tlx_optim.checkpoint.atomic import replacing
from tlx_optim.checkpoint.entry import plain_entry
from tlx_optim.common.text import listed
from tlx_optim.layers.roles import MAGNITUDE
from tlx_optim.port import feature_maps, lora, steps
from tlx_optim.port.allow import Risk
from tlx_optim.port.files import foreign
from tlx_optim.port.files.keys import is_tied
from tlx_optim.port.files.origin import FRAMEWORKS, LIKE_TORCH
from tlx_optim.port.files.reading import framework_name
from tlx_optim.port.files.stored import Array, Stored, WeightFile
from tlx_optim.port.files.targets import TARGETS, named
from tlx_optim.port.formats import ckpt, pdparams, plain, pt
from tlx_optim.port.mapping import MappingEntry, Matching, with_progress
from tlx_optim.port.pieces import Piece, pieces_of
from tlx_optim.port.quantized import refuse_quantized
from tlx_optim.port.risks import lost_rows, zeroed_row

#: Each extension's format, and the framework that it implies.
FORMATS: dict[str, tuple[ModuleType, str | None]] = {
    **dict.fromkeys((".pt", ".pth", ".bin"), (pt, "torch")),
    ".pdparams": (pdparams, "paddle"),
    ".ckpt": (ckpt, "mindspore"),
    ".safetensors": (plain, None),
}
_FOR_KERAS = "For Keras, load the weights into a Keras model and call its save_weights()"


def target_of(path: Path, to: str | None, own: str) -> str:
    """Returns the framework to write for: `to`, that of the extension, or the weights' `own`."""
    to = framework_name("to", to)
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"its extension must be one of {', '.join(FORMATS)}. {_FOR_KERAS}")
    implied = FORMATS[path.suffix.lower()][1]
    if to and implied and to != implied:
        raise ValueError(f"to={to!r}, but {path.suffix} is a format of {implied}")
    target = to or implied or own
    if target not in TARGETS and not target == own == "numpy":
        raise ValueError(
            f"to= must name one of {', '.join(TARGETS)}, as {target} has no loader for such a "
            f"file. {_FOR_KERAS}"
        )
    return target


def with_layers(file: WeightFile, target: str) -> WeightFile:
    """Describes the layers of a `state_dict()` that is to go to another framework, by its keys."""
    framework = file.metadata.framework
    if file.metadata.container != "dict" or framework == target or framework not in FRAMEWORKS:
        return file

    def describe(stored: Stored) -> WeightFile:
        return foreign.describe(replace(stored, framework=framework), framework)

    return foreign.by_its_keys(file, describe)


def matching_for(file: WeightFile, target: str) -> Matching:
    """Returns the matching from a file's tensors to those that the framework `target` loads."""
    merged = lora.merged(file.metadata.entries)
    entries, risks = [entry for entry in merged if not entry.left_out], []
    if frozen := [entry.name for entry in merged if entry.left_out]:
        finding = f"the checkpoint leaves out the frozen {listed(frozen)}, and so would this file"
        risks.append(Risk("base", finding, "Load it onto its base model, and export that"))
    if target == file.metadata.framework:
        whole = [(entry.keys or [entry.name], lora.read_step(entry)) for entry in entries]
        pairs = [(key, step) for keys, step in whole for key in keys]
    else:
        refuse_quantized("the model's", entries)
        pieces = pieces_of(entries)
        pairs = list(named(pieces, target))
        risks += _risks(pieces, file, target)
    by_key: dict[str, MappingEntry] = {}
    for key, step in pairs:
        tensor = plain_entry(key, steps.shape_of(step), steps.sources_of(step)[0].dtype)
        if by_key.setdefault(key, MappingEntry(tensor, step)).step != step:
            raise ValueError(f"{target} would have two tensors named {key!r}")
    return Matching(list(by_key.values()), risks=[*file.risks, *risks])


def write(path: Path, matching: Matching, file: WeightFile, target: str) -> None:
    """Writes what `matching` makes of `file`, in the format that the extension of `path` names."""
    with replacing(path) as draft, with_progress("writing", matching.entries) as counted:

        def array(entry: MappingEntry) -> Array:
            read = counted(file.tensor_bits if entry.can_move_bits(file) else file.tensor)
            return Array(entry.target.shape, entry.target.dtype, partial(entry.value, read))

        # Keys that have the same step share one array, so that a tied weight is stored once.
        shared = {id(entry.step): array(entry) for entry in matching.entries}
        arrays = {entry.target.name: shared[id(entry.step)] for entry in matching.entries}
        FORMATS[path.suffix.lower()][0].write(draft, arrays, target)


def _risks(pieces: Sequence[Piece], file: WeightFile, target: str) -> Iterator[Risk]:
    framework = file.metadata.framework
    unknown = [x.name for x in pieces if not (x.is_known or x.buffer) and len(x.sizes) > 1]
    unknown += [x.name for pair in lora.factors(pieces).values() for x in pair if 1 in x.shape]
    if unknown and not {framework, target} <= set(LIKE_TORCH):
        yield Risk(
            "layout",
            f"the layouts of {listed(unknown)} are unknown, so they would be written as "
            f"{framework} holds them, and {target} may need another",
            "Describe their layers with register_layer, or give export their layouts=",
        )
    normed = [x.layer for x in pieces if x.kind == "dense" and x.role == MAGNITUDE.name]
    if normed:
        yield Risk(
            "layout",
            f"the weight_norm of the dense layers {listed(normed)} must have the other dim in "
            f"{target}, which holds them transposed",
        )
    if tied := [key for x in pieces if is_tied(x.entry) for key in x.keys]:
        yield Risk(
            "tied",
            f"each tied weight would be written under one name, so the model in {target} must tie "
            f"it too: {listed(list(dict.fromkeys(tied)))}",
        )
    for piece in pieces:
        yield from lost_rows(piece, [zeroed_row(piece, framework)], file)
    for piece, channels, evidence in feature_maps.readers(pieces):
        if piece.channels_last and not (piece.channels or piece.declared):
            remedy = (
                f"To reorder its inputs, give export {feature_maps.declaration(piece, channels)}"
            )
            yield Risk(
                "flatten",
                f"{piece.labelled(piece.name)!r} {evidence}, with its channels last. If it reads "
                f"flattened feature maps, the model in {target} must keep that order",
                remedy if piece.entry.is_dense_weight else "",
            )
