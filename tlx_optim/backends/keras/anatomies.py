"""The parts of Keras's attention, recurrent and lesser layers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import layers

from tlx_optim.layers import anatomies, layer_settings
from tlx_optim.layers.anatomies import simple
from tlx_optim.layers.description import by_type, dotted
from tlx_optim.layers.roles import WEIGHT, Anatomy, Role

ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)
_RMS_NORM = getattr(layers, "RMSNormalization", ())  # Since Keras 3.9.
_CELLS = [(layers.LSTMCell, "lstm"), (layers.GRUCell, "gru"), (layers.SimpleRNNCell, "rnn")]
_PROJECTIONS = ("_query_dense", "_key_dense", "_value_dense", "_output_dense")


def dissect(layer: Any, children: Callable[[Any], Iterable[tuple[str, Any]]]) -> Anatomy | None:
    if isinstance(layer, ATTENTION):
        names = {id(child): name for name, child in children(layer)}
        projections: list[Any] = [getattr(layer, attribute, None) for attribute in _PROJECTIONS]
        members = [
            (names[id(each)], each.name, dense)
            for each in projections
            if id(each) in names and (dense := _einsum_dense(each))
        ]
        return anatomies.joined(members) if len(members) == len(projections) else None
    if found := cells(layer):
        return anatomies.joined([(path, part, _cell(cell)) for path, part, cell in found])
    if is_rms_norm(layer):
        return simple("rms_norm", {"scale": WEIGHT})
    if isinstance(layer, layers.PReLU):
        return _prelu(layer)
    return _einsum_dense(layer)


def is_rms_norm(layer: Any) -> bool:
    return isinstance(layer, _RMS_NORM)


def cells(layer: Any) -> list[tuple[str, str, Any]]:
    """The (path, part, cell) of a recurrent layer whose cells are all known and alike.

    Where they are not, each of its sublayers speaks for itself.
    """
    if isinstance(layer, layers.Bidirectional):
        sides = [(name, getattr(layer, name)) for name in ("forward_layer", "backward_layer")]
        stacks = [_stack(side, name) for name, side in sides]
        # Two stacks that meet at the top are not a stack of bidirectional layers.
        if any(len(stack) != 1 for stack in stacks) or getattr(sides[0][1], "go_backwards", True):
            return []
    else:
        stacks = [_stack(layer, "")]
    found = [
        (path, anatomies.recurrent_part(depth, bool(side)), cell)
        for side, stack in enumerate(stacks)
        for depth, (path, cell) in enumerate(stack)
    ]
    described = [(_kind(cell), cell_settings(cell)) if _kind(cell) else None for *_, cell in found]
    return found if all(each and each == described[0] for each in described) else []


@layer_settings.forgiving
def cell_settings(cell: Any) -> layer_settings.Settings:
    functions = cell.activation, getattr(cell, "recurrent_activation", None)
    activation, gates = (getattr(each, "__name__", type(each).__name__) for each in functions)
    return layer_settings.cell(_kind(cell), activation, gates, getattr(cell, "reset_after", True))


def _stack(layer: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(layer, layers.RNN):
        layer, path = layer.cell, dotted(path, "cell")
    if isinstance(layer, layers.StackedRNNCells):
        return [(dotted(path, f"cells.{index}"), cell) for index, cell in enumerate(layer.cells)]
    return [(path, layer)]


def _kind(cell: Any) -> str:
    return by_type(cell, _CELLS) or ""


def _cell(cell: Any) -> Anatomy:
    return anatomies.keras_cell(_kind(cell), getattr(cell, "reset_after", True))


def _prelu(layer: Any) -> Anatomy | None:
    """Other frameworks have one slope, or one for each channel, and never one for each position."""
    if not hasattr(layer, "alpha"):
        return None
    shape = tuple(layer.alpha.shape)
    others = shape[:-1] if keras.config.image_data_format() == "channels_last" else shape[1:]
    flat = simple("prelu", {"alpha": Role("weight", shape=(-1,))})
    return flat if math.prod(others) == 1 else None


def _einsum_dense(layer: Any) -> Anatomy | None:
    if not isinstance(layer, layers.EinsumDense) or not layer.built or layer.quantization_mode:
        return None
    return anatomies.einsum(layer.equation, layer._kernel.shape, layer.bias_axes)
