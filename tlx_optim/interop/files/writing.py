"""`export`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint.atomic import replacing
from tlx_optim.checkpoint.contents import contents_of
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata, tensor_key
from tlx_optim.checkpoint.text import listed
from tlx_optim.interop.files.foreign import Foreign
from tlx_optim.interop.files.formats import ckpt, pdparams, plain, pt
from tlx_optim.interop.files.keys import is_tied
from tlx_optim.interop.files.origin import FRAMEWORKS
from tlx_optim.interop.files.reading import framework_name
from tlx_optim.interop.files.stored import Array, Stored
from tlx_optim.interop.files.targets import TARGETS, Read, named
from tlx_optim.port.pieces import Piece, pieces_of
from tlx_optim.step.doubts import warn

#: Each extension's format, and the framework that it implies.
_FORMATS: dict[str, tuple[Any, str | None]] = {
    **dict.fromkeys((".pt", ".pth", ".bin"), (pt, "torch")),
    ".pdparams": (pdparams, "paddle"),
    ".ckpt": (ckpt, "mindspore"),
    ".safetensors": (plain, None),
}
_FOR_KERAS = "For Keras, load the weights into a Keras model and call its save_weights()"


def export(path: str | os.PathLike[str], model: Any, *, to: str | None = None) -> None:
    """Write a model's weights for a framework's own loader, which then needs no tlx_optim.

    In a distributed run every process calls this, and the first one writes.

    Args:
        path: The file to write. Its extension gives the format: .pt, .pth or .bin for PyTorch,
            .pdparams for Paddle, .ckpt for MindSpore, or .safetensors. One that is there stays
            whole until the new one is complete.
        model: A framework's model, or a dict of name to weight.
        to: The framework whose names and layouts a .safetensors file gets; by default the model's.
            A Keras or Flax model needs it.
    """
    path, contents = Path(path), contents_of(model, None)
    backend = contents.backend
    try:
        if contents.container == "list":
            raise ValueError("the weights are in a list, and have no names")
        metadata = contents.metadata()
        target = target_of(path, to, contents.framework)
        # Every process reads, since a sharded weight is gathered from all of them.
        values = {entry.name: entry.to_stored(contents.read(entry)) for entry in contents.entries}
        arrays, doubts = planned(metadata, lambda entry: values[entry.name], target)
    except ValueError as error:
        raise ValueError(f"cannot export to {str(path)!r}: {error}") from None
    for doubt in doubts:
        warn(doubt)
    try:
        if backend.replicas.is_chief():
            write(path, arrays, target)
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


def planned(metadata: Metadata, read: Read, target: str) -> tuple[dict[str, Array], list[str]]:
    """The arrays to write, by their keys, and what may be wrong with them."""
    entries = [entry for entry in metadata.entries if not entry.left_out]
    frozen = [entry.name for entry in metadata.entries if entry.left_out]
    doubts = [f"the checkpoint leaves out {listed(frozen)}, and so does this file"] * bool(frozen)
    native = {x.name: Array(x.native_shape, x.dtype, partial(_native, x, read)) for x in entries}
    if target == metadata.framework:
        pairs = [(key, native[x.name]) for x in entries for key in x.keys or [x.name]]
    elif metadata.container == "dict" and metadata.framework in FRAMEWORKS:
        source = Foreign(Stored("dict", native, metadata.framework), None, None)
        arrays, more = planned(source.metadata, lambda x: source.array(tensor_key(x.name)), target)
        return arrays, [*doubts, *source.doubts, *source.notes, *more]
    else:
        pieces = pieces_of(entries)
        pairs = list(named(pieces, read, target))
        doubts += _doubts(pieces, metadata.framework, target)
    arrays = {}
    for key, array in pairs:
        if arrays.setdefault(key, array) is not array:
            raise ValueError(f"{target} would have two tensors named {key!r}")
    return arrays, doubts


def write(path: Path, arrays: dict[str, Array], target: str) -> None:
    with replacing(path) as draft:
        _FORMATS[path.suffix.lower()][0].write(draft, arrays, target)


def _native(entry: Entry, read: Read) -> np.ndarray:
    return entry.to_native(read(entry))


def _doubts(pieces: Sequence[Piece], framework: str, target: str) -> Iterator[str]:
    if unknown := [x.name for x in pieces if not x.kind and len(x.sizes) > 1 and not x.buffer]:
        yield (
            f"the layouts of {listed(unknown)} are unknown, so they were written as {framework} "
            f"held them, and {target} may need another. Describe their layers with register_layer"
        )
    if tied := [key for x in pieces if is_tied(x.entry) for key in x.keys]:
        yield (
            f"each tied weight was written once, and the model in {target} must tie it too: "
            f"{listed(list(dict.fromkeys(tied)))}"
        )
    channels = None
    for piece in pieces:
        if piece.kind in ("conv", "conv_transpose") and piece.role == "weight":
            channels = piece.shape[0 if piece.kind == "conv" else 1]
        elif piece.is_dense_weight:
            flattens = channels and piece.shape[1] > channels and piece.shape[1] % channels == 0
            if flattens and piece.channels_last and not piece.channels:
                yield (
                    f"{piece.name!r} follows a convolution with its channels last. If it reads "
                    f"flattened feature maps, the model in {target} must flatten them channels "
                    "last too. Or save a checkpoint with Layout.after_flatten, and convert that"
                )
            channels = None
