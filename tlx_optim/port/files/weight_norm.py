"""Layers under `weight_norm` or `spectral_norm` in a file that has only keys and shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.roles import LEFT_VECTOR, MAGNITUDE, PARAMETRIZED
from tlx_optim.port.files.stored import Array
from tlx_optim.port.pieces import Piece, layers_of, pieces_of

AXIS_UNKNOWN = {
    "weight_norm": "the file does not show the dim of weight_norm. These would be taken for dim=0",
    "spectral_norm": (
        "the file does not show the dim of spectral_norm. These would be taken for its default"
    ),
}


def with_plain_names(arrays: Mapping[str, Array], wanted: Sequence[Entry]) -> dict[str, Array]:
    """Returns `arrays` with torch's older keys for its newer ones, unless the model has those."""
    known, new_keys = {entry.name for entry in wanted}, dict[str, str]()
    for names in PARAMETRIZED.values():
        first = next(iter(names))
        for layer in (key.removesuffix(first) for key in arrays if f".{key}".endswith(f".{first}")):
            # Other parametrizations have an "original" too.
            if all(layer + path in arrays and layer + path not in known for path in names):
                new_keys |= {layer + path: layer + name for path, name in names.items()}
    renamed = {new_keys.get(key, key): array for key, array in arrays.items()}
    return renamed if len(renamed) == len(arrays) else dict(arrays)


class NormedLayer(NamedTuple):
    """A file's layer whose weight is under a norm."""

    norm: str
    #: The tensor that runs along the norm's axis.
    vector: Piece
    weight: Piece

    @property
    def axes(self) -> list[int]:
        """The common axes along which the norm may run, with the default first."""
        shape, held = self.vector.entry.model_shape, self.weight.entry.model_shape
        if len(shape) == len(held):  # torch keeps a magnitude's other axes, and Paddle drops them.
            found = [axis for axis, size in enumerate(shape) if size == held[axis] > 1]
        else:
            found = [axis for axis, size in enumerate(held) if shape == (size,)]
        axes = [self.weight.layout.axes_for(held).index(axis) for axis in found]
        outputs = int(self.weight.kind == "conv_transpose")
        return sorted(axes, key=lambda x: x != outputs) if self.norm == "spectral_norm" else axes

    @property
    def axis(self) -> int | None:
        """The likeliest of `axes`, or None where one number scales the whole weight."""
        return next(iter(self.axes), None)


def normed_layers(entries: Sequence[Entry]) -> Iterator[NormedLayer]:
    """Yields the layers among a file's entries that are under a norm."""
    for layer in layers_of(pieces_of(entries)):
        roles = {piece.role: piece for piece in layer.pieces}
        for norm, role in ("weight_norm", MAGNITUDE), ("spectral_norm", LEFT_VECTOR):
            if role.name in roles and "weight" in roles:
                yield NormedLayer(norm, roles[role.name], roles["weight"])
