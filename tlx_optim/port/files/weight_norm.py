"""Layers under `weight_norm`, whose weight is `weight_g * weight_v / norm(weight_v)`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.layout import SAME
from tlx_optim.layers.roles import MAGNITUDE, PARAMETRIZED
from tlx_optim.port.files.stored import Array
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Piece, layers_of, pieces_of
from tlx_optim.port.steps import retyped

AXIS_UNKNOWN = "the file does not show the dim of weight_norm. These would be taken for dim=0"


def with_plain_names(arrays: Mapping[str, Array], wanted: Sequence[Entry]) -> dict[str, Array]:
    """Returns `arrays` with torch's older keys for its newer ones, unless the model has those."""
    known = {entry.name for entry in wanted}

    def plain(key: str) -> str:
        for path, name in PARAMETRIZED.items():
            if f".{key}".endswith(f".{path}") and key not in known:
                return key.removesuffix(path) + name
        return key

    renamed = {plain(key): array for key, array in arrays.items()}
    return renamed if len(renamed) == len(arrays) else dict(arrays)


class NormedLayer(NamedTuple):
    """The two tensors of a file's layer that is under `weight_norm`."""

    magnitude: Piece
    weight: Piece

    @property
    def axes(self) -> list[int]:
        """The common axes along which the magnitude may run, with Paddle's default first."""
        shape, held = self.magnitude.entry.model_shape, self.weight.entry.model_shape
        if len(shape) == len(held):  # torch keeps the other axes, and Paddle drops them.
            found = [axis for axis, size in enumerate(shape) if size == held[axis] > 1]
        else:
            found = [axis for axis, size in enumerate(held) if shape == (size,)]
        return [self.weight.layout.axes_for(held).index(axis) for axis in found]

    @property
    def axis(self) -> int | None:
        """The likeliest of `axes`, or None where one number scales the whole weight."""
        return next(iter(self.axes), None)


def normed_layers(entries: Sequence[Entry]) -> Iterator[NormedLayer]:
    """Yields the layers among a file's entries that are under `weight_norm`."""
    for layer in layers_of(pieces_of(entries)):
        roles = {piece.role: piece for piece in layer.pieces}
        if MAGNITUDE.name in roles and "weight" in roles:
            yield NormedLayer(roles[MAGNITUDE.name], roles["weight"])


def for_the_model(
    layer: NormedLayer, arrays: Mapping[str, Array], wanted: Sequence[Entry]
) -> list[tuple[Entry, Array]]:
    """Returns the layer's two tensors, made to give the same weight along the model's axis.

    A dense layer's default axis is that of the outputs in torch, and of the inputs in Paddle.
    """
    axes = {spelling(x.owner_name): x.settings.get("weight_norm", layer.axis) for x in wanted}
    axis = axes.get(spelling(layer.weight.layer), layer.axis)
    g, v = (replace(piece.entry, settings={"weight_norm": axis}) for piece in layer)
    if axis == layer.axis or (axis or 0) >= len(layer.weight.shape):
        return [(g, arrays[g.name]), (v, arrays[v.name])]
    weight = partial(_weight, layer, arrays[g.name], arrays[v.name])
    shape = (1 if axis is None else layer.weight.shape[axis],)
    layout = SAME.resolve(shape)
    g = replace(g, model_shape=shape, layout=layout, parts=(replace(g.parts[0], layout=layout),))

    def direction() -> np.ndarray:
        return retyped(layer.weight.layout.undo(weight(), v.model_shape), v, v)

    return [
        (g, Array(shape, g.dtype, lambda: retyped(_norm(weight(), axis).reshape(shape), g, g))),
        (v, Array(v.shape, v.dtype, direction)),
    ]


def _weight(layer: NormedLayer, magnitude: Array, direction: Array) -> np.ndarray:
    """Returns the weight that the layer computes with, in the common layout."""
    value = layer.weight.layout.apply(direction.read()).astype("float64")
    norm = _norm(value, layer.axis)
    return value * magnitude.read().reshape(norm.shape) / norm


def _norm(weight: np.ndarray, axis: int | None) -> np.ndarray:
    others = tuple(each for each in range(weight.ndim) if each != axis)
    return np.sqrt(np.square(weight).sum(others, keepdims=True))
