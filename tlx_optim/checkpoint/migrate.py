"""Opens the checkpoints of earlier releases.

Each format so far has added fields to the one before it. So an old file's metadata is read as
today's, and then completed with what can be worked out and with a list of what is not known.

Two things cannot be migrated here. Format 1 described a Keras model on torch as a torch module, so
`Models.for_file` describes the model so too. And kernels still decode the 8-bit codes of format 2,
since loaders such as Orbax put those into the slots without passing through tlx_optim.
"""

from dataclasses import replace
from typing import NamedTuple

from tlx_optim.checkpoint.metadata import FORMAT_VERSION, ArraySpec, Metadata, decode, parse

#: What the files of each format do not record, as `Metadata.unrecorded` names it.
_UNRECORDED_IN_2 = frozenset(
    {"chained", "weight_norm", "spectral_norm", "axes", "input_dilation", "mask"}
)
_UNRECORDED = {1: _UNRECORDED_IN_2 | {"settings"}, 2: _UNRECORDED_IN_2}


class Upgraded(NamedTuple):
    """What a checkpoint of any format says about itself."""

    metadata: Metadata
    #: The arrays that the file must hold, by their keys.
    arrays: dict[str, ArraySpec]
    must_have_checksums: bool
    #: The format that the file has on disk. It is only for showing to the user.
    version: int


def upgrade(text: str) -> Upgraded:
    """Reads the metadata `text` of a checkpoint. Whatever it holds, any error is a ValueError."""
    document = parse(text)
    version = document.integer("format_version", at_least=1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this tlx_optim reads up to {FORMAT_VERSION}: "
            "upgrade tlx_optim"
        )
    metadata = decode(document)
    arrays = metadata.arrays()
    if version < 3:
        metadata = replace(metadata, unrecorded=_UNRECORDED[version])
        _mark_averages(metadata)
        arrays = {key: _widened(spec) for key, spec in arrays.items()}
    return Upgraded(metadata, arrays, must_have_checksums=version > 1, version=version)


def _mark_averages(metadata: Metadata) -> None:
    """Before format 3, only a slot that holds a copy of the weight shows that a rule averages."""
    for record in metadata.tracked.values():
        if set(record.get("slots_of_weights", ())) - {"ema"}:
            record["has_average"] = True


def _widened(spec: ArraySpec) -> ArraySpec:
    """Before format 3, a bfloat16 tensor was stored as float32."""
    return spec._replace(codes=("F32",)) if spec.codes == ("BF16",) else spec
