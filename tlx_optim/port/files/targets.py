"""The names and layouts under which each framework's own layers hold their tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.anatomies import CELL, MAGNITUDE, PADDLE_PROJECTIONS
from tlx_optim.layers.description import dotted
from tlx_optim.layers.roles import GATES, RECURRENT, of_gate
from tlx_optim.port.files.keras_names import PROJECTIONS
from tlx_optim.port.files.stored import Array
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Layer, Piece, layers_of

Read = Callable[[Entry], np.ndarray]
Named = Iterator[tuple[str, Array]]

_TORCH: dict[object, str | None] = {
    "mean": "running_mean",
    "variance": "running_var",
    "batches": "num_batches_tracked",
}
#: By role, or by (kind, role), where that is not the attribute itself. None leaves it out.
_ATTRIBUTES: dict[str, dict[object, str | None]] = {
    "torch": _TORCH,
    "jittor": {**_TORCH, "batches": None},
    "paddle": {
        "mean": "_mean",
        "variance": "_variance",
        "batches": None,
        ("prelu", "weight"): "_weight",
    },
    "mindspore": {
        "mean": "moving_mean",
        "variance": "moving_variance",
        "batches": None,
        ("prelu", "weight"): "w",
        ("embedding", "weight"): "embedding_table",
        **{(f"{x}_norm", "weight"): "gamma" for x in ("batch", "layer", "group")},
        **{(f"{x}_norm", "bias"): "beta" for x in ("batch", "layer", "group")},
    },
}
TARGETS = tuple(_ATTRIBUTES)
_STEMS = {role.name: attribute for attribute, role in CELL.items()}


def named(pieces: Sequence[Piece], read: Read, target: str) -> Named:
    """`read` gives an entry's stored array."""
    owners: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers_of(pieces):
        owners[layer.owner].append(layer)
    for owner, layers in owners.items():
        parts = {spelling(x.name.removeprefix(owner)): x for x in layers if x.kind == "dense"}
        if parts.keys() == set(PROJECTIONS):
            yield from _attention(owner, [parts[x] for x in PROJECTIONS], read, target)
            layers = [x for x in layers if x.kind != "dense"]
        is_bidirectional = any(x.name.removeprefix(owner).endswith("reverse") for x in layers)
        for layer in layers:
            if layer.kind in RECURRENT:
                yield from _recurrent(layer, is_bidirectional, read, target)
            else:
                yield from _plain(layer.name, layer.pieces, read, target)


def _plain(layer: str, pieces: Sequence[Piece], read: Read, target: str) -> Named:
    weight = next((piece for piece in pieces if piece.role == "weight"), None)
    is_normed = any(piece.kind and piece.role == MAGNITUDE.name for piece in pieces)
    if is_normed and target not in ("torch", "paddle"):
        raise ValueError(f"{layer!r} has weight_norm, which must be removed first for {target}")
    for piece in pieces:
        kind, role, array = piece.kind, piece.role, _array(piece, read)
        if kind is None:
            yield piece.name, array
            continue
        if role == "appended":
            raise ValueError(f"{target}'s attention has no place for {piece.name!r}")
        attribute = _ATTRIBUTES[target].get((kind, role), _ATTRIBUTES[target].get(role, role))
        if target == "paddle" and (kind, role) == ("dense", "weight"):
            array = _transposed(array)
        elif target == "paddle" and kind == "layer_norm":
            array = _reshaped(array, (int(np.prod(array.shape)),))
        elif target == "paddle" and role == "weight" and "InstanceNorm" in piece.layer_type:
            attribute = "scale"
        elif target == "mindspore" and kind.startswith("conv") and len(array.shape) == 3:
            array = _reshaped(array, (*array.shape[:2], 1, array.shape[2]))
        if is_normed and weight and role == MAGNITUDE.name:
            attribute, array = "weight_g", _reshaped(array, _magnitude_shape(weight, target))
        elif is_normed and role == "weight":
            attribute = "weight_v"
        if attribute is not None:
            yield dotted(layer, attribute), array


def _magnitude_shape(weight: Piece, target: str) -> tuple[int, ...]:
    if (axis := weight.settings.get("weight_norm")) is None:
        return ()
    sizes = [size if each == axis else 1 for each, size in enumerate(weight.shape)]
    return tuple(sizes) if target == "torch" else (int(np.prod(sizes)),)


def _attention(owner: str, layers: Sequence[Layer], read: Read, target: str) -> Named:
    if target == "paddle":
        for name, layer in zip(PADDLE_PROJECTIONS, layers):
            yield from _plain(dotted(owner, name), layer.pieces, read, target)
        return
    inputs = [{piece.role: _array(piece, read) for piece in x.pieces} for x in layers[:3]]
    weights = [x["weight"] for x in inputs]
    if len({x.shape[0] for x in weights} | {weights[0].shape[1]}) > 1:
        raise ValueError(
            f"the heads of {owner!r} do not add up to its width, as {target}'s attention needs"
        )
    if len({x.shape for x in weights}) == 1:
        yield dotted(owner, "in_proj_weight"), _joined(weights)
    else:
        yield from ((dotted(owner, f"{name}_proj_weight"), x) for name, x in zip("qkv", weights))
    if any("bias" in x for x in inputs):
        biases = [x.get("bias") or _zeros(x["weight"]) for x in inputs]
        yield dotted(owner, "in_proj_bias"), _joined(biases)
    for name, own in zip("qkv", inputs):
        if "appended" in own:
            shape = (1, 1, *own["appended"].shape)
            yield dotted(owner, f"bias_{name}"), _reshaped(own["appended"], shape)
    yield from _plain(dotted(owner, "out_proj"), layers[3].pieces, read, target)


def _recurrent(layer: Layer, is_bidirectional: bool, read: Read, target: str) -> Named:
    arrays = {piece.role: _array(piece, read) for piece in layer.pieces}
    for role in ("input_weight", "hidden_weight", "bias"):
        if all(of_gate(gate, role) in arrays for gate in GATES):
            arrays[role] = _joined([arrays.pop(of_gate(gate, role)) for gate in GATES])
    if single := arrays.pop("bias", None):
        if layer.kind == "gru" and not layer.pieces[0].settings.get("reset_after"):
            raise ValueError(f"{layer.owner!r} has reset_after=False, unlike any GRU of {target}")
        arrays |= {"input_bias": single, "hidden_bias": _zeros(single)}
    # Paddle's LSTM lists its weights twice, and under the wrong names if it has other ones.
    is_listed_twice = arrays.keys() == _STEMS.keys()
    stems = _STEMS | {"projection": "weight_ho" if target == "paddle" else "weight_hr"}
    if target == "paddle" and "projection" in arrays:
        arrays["projection"] = _transposed(arrays["projection"])
    entry, part = layer.pieces[0].entry, layer.name.removeprefix(layer.owner)
    is_cell = entry.layer == layer.owner and ("Cell" in entry.layer_type or entry.role in CELL)
    depth, is_reverse = re.sub(r"\D", "", part) or "0", part.endswith("reverse")
    cell = ("cell_bw" if is_reverse else "cell_fw") if is_bidirectional else "cell"
    for role, array in arrays.items():
        if is_cell:
            yield dotted(layer.owner, stems[role]), array
            continue
        if target != "paddle" or is_listed_twice:
            yield dotted(layer.owner, f"{stems[role]}_l{depth}{'_reverse' * is_reverse}"), array
        if target == "paddle":
            yield dotted(layer.owner, depth, cell, stems[role]), array


def _array(piece: Piece, read: Read) -> Array:
    return Array(piece.shape, piece.dtype, lambda: piece.take(read(piece.entry)))


def _transposed(array: Array) -> Array:
    return replace(array, shape=array.shape[::-1], read=lambda: array.read().T)


def _reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    return replace(array, shape=shape, read=lambda: array.read().reshape(shape))


def _joined(arrays: Sequence[Array]) -> Array:
    shape = (sum(x.shape[0] for x in arrays), *arrays[0].shape[1:])
    return replace(arrays[0], shape=shape, read=lambda: np.concatenate([x.read() for x in arrays]))


def _zeros(like: Array) -> Array:
    """One for each of its rows."""
    return replace(like, shape=like.shape[:1], read=lambda: np.zeros(like.shape[:1], np.float32))
