"""Give each tensor the name and the layout that the table of another framework has for it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tlx_optim.layers.layout import SAME, Layout
from tlx_optim.layers.roles import GATES, MAGNITUDE, RECURRENT, dotted, of_gate
from tlx_optim.layers.table import Row
from tlx_optim.layers.tables import file_rows
from tlx_optim.layers.tables.paddle import SIDES
from tlx_optim.layers.tables.torch import CELL, level_suffix
from tlx_optim.port.files.keras_names import PROJECTIONS
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Layer, Piece, layers_of
from tlx_optim.port.steps import Rearrange, Step, Zeros, concatenated, shape_of

Named = Iterator[tuple[str, Step]]
#: A layer's tensors in the common layout, by their part and their role.
ByRole = dict[tuple[str, str], Step]

TARGETS = ("torch", "jittor", "paddle", "mindspore")


def named(pieces: Sequence[Piece], target: str) -> Named:
    """Yields each key of a file for `target`, with the step that makes its tensor."""
    owners: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers_of(pieces):
        owners[layer.owner].append(layer)
    for owner, layers in owners.items():
        parts = {spelling(x.name.removeprefix(owner)): x for x in layers if x.kind == "dense"}
        if parts.keys() == set(PROJECTIONS):
            yield from _attention(owner, parts, target)
            layers = [x for x in layers if x.kind != "dense"]
        is_bidirectional = any(x.name.removeprefix(owner).endswith("reverse") for x in layers)
        for layer in layers:
            if layer.kind is None:
                yield from ((piece.name, piece.step) for piece in layer.pieces)
            elif layer.kind in RECURRENT:
                yield from _recurrent(layer, is_bidirectional, target)
            else:
                yield from _plain(layer.name, layer, target)


def _by_row(row: Row, arrays: ByRole) -> Named:
    """Yields the attribute and the array of each of a row's tensors, and takes it from `arrays`."""
    for attribute, roles in row.roles().items():
        keys = [(spelling(role.part), role.name) for role in roles]
        if all(key in arrays for key in keys) and len({shape_of(arrays[key]) for key in keys}) == 1:
            whole = concatenated([arrays.pop(key) for key in keys])
            yield attribute, Rearrange(whole, roles[0].inverse(shape_of(whole)) or SAME)


def _row_for(layer: Layer, target: str) -> Row:
    """Returns the target's first row that can hold a layer, and if possible one of its class."""
    shapes = {piece.role: piece.shape for piece in layer.pieces if piece.role != "batches"}
    source_class = layer.pieces[0].layer_type.lower()

    def merit(row: Row) -> tuple[int, bool]:
        roles = [role for role, *_ in row.roles().values() if role.name in shapes]
        held = {role.name for role in roles if role.inverse(shapes[role.name])}
        stems = re.sub(r"\dd", "", row.classes.lower()).split()
        return len(held), any(stem in source_class for stem in stems)

    rows = [row for row in file_rows(target) if row.kind == layer.kind and not row.inputs]
    return max(rows, key=merit, default=Row(""))


def _plain(name: str, layer: Layer, target: str) -> Named:
    pieces = {piece.role: piece for piece in layer.pieces}
    arrays = {("", role): piece.step for role, piece in pieces.items()}
    written = dict(_by_row(_row_for(layer, target), arrays))
    if MAGNITUDE.name in pieces and "weight" in written:
        if target not in ("torch", "paddle"):
            raise ValueError(f"{name!r} has weight_norm, which must be removed first for {target}")
        shape = _magnitude_shape(pieces["weight"], target)
        written["weight_g"] = Rearrange(arrays.pop(("", MAGNITUDE.name)), Layout(shape=shape))
        written["weight_v"] = written.pop("weight")
    if "appended" in pieces:
        raise ValueError(f"{target}'s attention has no place for {pieces['appended'].name!r}")
    # What the row lacks is named after its role. A count of batches changes no output.
    written |= {role: array for (_, role), array in arrays.items() if role != "batches"}
    return ((dotted(name, attribute), array) for attribute, array in written.items())


def _magnitude_shape(weight: Piece, target: str) -> tuple[int, ...]:
    """PyTorch keeps an axis of size 1 for each that the norm runs over, and Paddle drops those."""
    axis = weight.settings.get("weight_norm")
    if axis is None:
        return ()
    sizes = [size if each == axis else 1 for each, size in enumerate(weight.shape)]
    return tuple(sizes) if target == "torch" else (math.prod(sizes),)


def _attention(owner: str, parts: Mapping[str, Layer], target: str) -> Named:
    row = next(row for row in file_rows(target) if row.inputs)
    sublayers = {spelling(x[0].part): x[0].part for path, x in row.roles().items() if "." in path}
    own = [part for part in parts if part not in sublayers]
    arrays = {(part, x.role): x.step for part in own for x in parts[part].pieces}
    if any(
        shape_of(arrays[part, "weight"])[0] != shape_of(arrays["query", "weight"])[1]
        for part in own
    ):
        raise ValueError(
            f"the heads of {owner!r} do not add up to its width, as {target}'s attention needs"
        )
    if any((part, "bias") in arrays for part in own):
        arrays = {(part, "bias"): _zeros(arrays[part, "weight"]) for part in own} | arrays
    yield from ((dotted(owner, path), array) for path, array in _by_row(row, arrays))
    for part, role in arrays:
        raise ValueError(
            f"{target}'s attention has no place for the {role} of {parts[part].name!r}"
        )
    for part, name in sublayers.items():
        yield from _plain(dotted(owner, name), parts[part], target)


def _recurrent(layer: Layer, is_bidirectional: bool, target: str) -> Named:
    arrays = {piece.role: piece.step for piece in layer.pieces}
    for role in ("input_weight", "hidden_weight", "bias"):
        if all(of_gate(gate, role) in arrays for gate in GATES):
            arrays[role] = concatenated([arrays.pop(of_gate(gate, role)) for gate in GATES])
    if "bias" in arrays:
        if layer.kind == "gru" and not layer.pieces[0].settings.get("reset_after"):
            raise ValueError(f"{layer.owner!r} has reset_after=False, unlike any GRU of {target}")
        arrays["hidden_bias"] = _zeros(arrays["bias"])
        arrays["input_bias"] = arrays.pop("bias")
    # Paddle's LSTM lists its weights twice, and under the wrong names if it has other ones.
    is_listed_twice = len(arrays) == 4 and "projection" not in arrays
    entry, part = layer.pieces[0].entry, layer.name.removeprefix(layer.owner)
    is_cell = entry.layer == layer.owner and ("Cell" in entry.layer_type or entry.role in CELL)
    depth, is_reverse = int(re.sub(r"\D", "", part) or 0), part.endswith("reverse")
    cell = list(SIDES)[is_reverse] if is_bidirectional else "cell"
    by_role = {("", role): array for role, array in arrays.items()}
    for name, array in _by_row(_row_for(layer, target), by_role):
        if is_cell:
            yield dotted(layer.owner, name), array
            continue
        if target != "paddle" or is_listed_twice:
            yield dotted(layer.owner, name + level_suffix(depth, is_reverse)), array
        if target == "paddle":
            yield dotted(layer.owner, str(depth), cell, name), array
    for _, role in by_role:
        raise ValueError(f"{target}'s {layer.kind} has no place for the {role} of {layer.name!r}")


def _zeros(like: Step) -> Step:
    """Returns a zero for each of a tensor's rows."""
    return Zeros(like, shape_of(like)[:1])
