"""`export`."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.checkpoint.atomic import replacing
from tlx_optim.checkpoint.contents import contents_of
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.layout import Layout
from tlx_optim.checkpoint.metadata import Metadata, tensor_key
from tlx_optim.common.text import listed
from tlx_optim.layers.roles import MAGNITUDE
from tlx_optim.port import feature_maps, lora
from tlx_optim.port.allow import Doubt, check_allowed, checked_allow
from tlx_optim.port.doubts import lost_rows, zeroed_row
from tlx_optim.port.files.foreign import Foreign
from tlx_optim.port.files.keys import is_tied
from tlx_optim.port.files.origin import FRAMEWORKS, LIKE_TORCH
from tlx_optim.port.files.reading import framework_name
from tlx_optim.port.files.stored import Array, Stored
from tlx_optim.port.files.targets import TARGETS, named
from tlx_optim.port.formats import ckpt, pdparams, plain, pt
from tlx_optim.port.pieces import Piece, pieces_of

#: Each extension's format, and the framework that it implies.
_FORMATS: dict[str, tuple[Any, str | None]] = {
    **dict.fromkeys((".pt", ".pth", ".bin"), (pt, "torch")),
    ".pdparams": (pdparams, "paddle"),
    ".ckpt": (ckpt, "mindspore"),
    ".safetensors": (plain, None),
}
_FOR_KERAS = "For Keras, load the weights into a Keras model and call its save_weights()"


class Plan(NamedTuple):
    arrays: dict[str, Array]  # to write, by their keys
    doubts: list[Doubt]
    notes: list[str]


def export(
    path: str | os.PathLike[str],
    model: Any,
    *,
    to: str | None = None,
    layouts: Mapping[str, Layout] | None = None,
    allow: Collection[str] | None = None,
) -> None:
    """Write a model's weights for a framework's own loader, which then needs no tlx_optim.

    In a distributed run every process calls this, and the first one writes.

    Args:
        path: The file to write. Its extension gives the format: .pt, .pth or .bin for PyTorch,
            .pdparams for Paddle, .ckpt for MindSpore, or .safetensors. One that is there stays
            whole until the new one is complete.
        model: A framework's model, or a dict of name to weight.
        to: The framework whose names and layouts a .safetensors file gets; by default the model's.
            A Keras or Flax model needs it.
        layouts: For another framework than the model's, maps patterns of tensor names to the
            `Layout` in which to write them, as for `save`.
        allow: The differences that you mean, such as `["tied"]`. Each error that one of them lifts
            names its word.

    Raises:
        ValueError: If the file may not give the same model in the other framework. Nothing is
            written then.
    """
    path, allow, contents = Path(path), checked_allow(allow), contents_of(model, layouts)
    backend = contents.backend
    try:
        if contents.container == "list":
            raise ValueError("the weights are in a list, and have no names")
        metadata = contents.metadata()
        target = target_of(path, to, contents.framework)
        if layouts and (target == contents.framework or contents.container != "model"):
            raise ValueError("layouts= is only for a model that goes to another framework")
        # Every process reads, since a sharded weight is gathered from all of them.
        values = {tensor_key(x.name): x.to_stored(contents.read(x)) for x in contents.entries}
        plan = planned(metadata, values.__getitem__, target)
        check_allowed(plan.doubts, allow)
    except ValueError as error:
        raise ValueError(f"cannot export to {str(path)!r}: {error}") from None
    try:
        if backend.replicas.is_chief():
            write(path, plan.arrays, target)
    finally:
        backend.replicas.barrier()


def target_of(path: Path, to: str | None, own: str) -> str:
    to = framework_name("to", to)
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"its extension must be one of {', '.join(_FORMATS)}. {_FOR_KERAS}")
    implied = _FORMATS[path.suffix.lower()][1]
    if to and implied and to != implied:
        raise ValueError(f"to={to!r}, but {path.suffix} is a format of {implied}")
    target = to or implied or own
    if target not in TARGETS and not target == own == "numpy":
        raise ValueError(
            f"to= must name one of {', '.join(TARGETS)}, as {target} has no loader for such a "
            f"file. {_FOR_KERAS}"
        )
    return target


def planned(metadata: Metadata, read: lora.Read, target: str) -> Plan:
    """`read` gives a stored array by its key in a checkpoint."""
    everything, read = lora.merged(metadata.entries, read)
    entries, doubts = [entry for entry in everything if not entry.left_out], []
    if frozen := [entry.name for entry in everything if entry.left_out]:
        finding = f"the checkpoint leaves out the frozen {listed(frozen)}, and so would this file"
        doubts.append(Doubt("base", finding, "Load it onto its base model, and export that"))
    native = {x.name: Array(x.native_shape, x.dtype, partial(_native, x, read)) for x in entries}
    if target == metadata.framework:
        pairs = [(key, native[x.name]) for x in entries for key in x.keys or [x.name]]
    elif metadata.container == "dict" and metadata.framework in FRAMEWORKS:
        source = Foreign(Stored("dict", native, metadata.framework), metadata.framework, None)
        plan = planned(source.metadata, source.array, target)
        return Plan(plan.arrays, [*doubts, *source.doubts, *plan.doubts], list(source.notes))
    else:
        pieces = pieces_of(entries)
        pairs = list(named(pieces, lambda entry: read(tensor_key(entry.name)), target))
        doubts += _doubts(pieces, read, metadata.framework, target)
    arrays: dict[str, Array] = {}
    for key, array in pairs:
        if arrays.setdefault(key, array) is not array:
            raise ValueError(f"{target} would have two tensors named {key!r}")
    return Plan(arrays, doubts, [])


def write(path: Path, arrays: dict[str, Array], target: str) -> None:
    with replacing(path) as draft:
        _FORMATS[path.suffix.lower()][0].write(draft, arrays, target)


def _native(entry: Entry, read: lora.Read) -> np.ndarray:
    return entry.to_native(read(tensor_key(entry.name)))


def _doubts(
    pieces: Sequence[Piece], read: lora.Read, framework: str, target: str
) -> Iterator[Doubt]:
    unknown = [x.name for x in pieces if not (x.is_known or x.buffer) and len(x.sizes) > 1]
    unknown += [x.name for pair in lora.factors(pieces).values() for x in pair if 1 in x.shape]
    if unknown and not {framework, target} <= set(LIKE_TORCH):
        yield Doubt(
            "layout",
            f"the layouts of {listed(unknown)} are unknown, so they would be written as "
            f"{framework} holds them, and {target} may need another",
            "Describe their layers with register_layer, or give export their layouts=",
        )
    normed = [x.layer for x in pieces if x.kind == "dense" and x.role == MAGNITUDE.name]
    if normed:
        yield Doubt(
            "layout",
            f"the weight_norm of the dense layers {listed(normed)} must have the other dim in "
            f"{target}, which holds them transposed",
        )
    if tied := [key for x in pieces if is_tied(x.entry) for key in x.keys]:
        yield Doubt(
            "tied",
            f"each tied weight would be written under one name, so the model in {target} must tie "
            f"it too: {listed(list(dict.fromkeys(tied)))}",
        )
    for piece in pieces:
        yield from lost_rows(piece, [zeroed_row(piece, framework)], read)
    for piece, channels, sign in feature_maps.readers(pieces):
        if piece.channels_last and not (piece.channels or piece.declared):
            remedy = (
                f"To reorder its inputs, give export {feature_maps.declaration(piece, channels)}"
            )
            yield Doubt(
                "flatten",
                f"{piece.labelled(piece.name)!r} {sign}, with its channels last. If it reads "
                f"flattened feature maps, the model in {target} must keep that order",
                remedy if piece.entry.is_dense_weight else "",
            )
