"""Give each tensor the name and the layout that the table of another framework has for it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tlx_optim.common.text import listed
from tlx_optim.layers.description import fitted
from tlx_optim.layers.layout import Layout
from tlx_optim.layers.roles import COUNTS, GATES_OF, NORMED, RECURRENT, dotted, of_gate
from tlx_optim.layers.table import Row
from tlx_optim.layers.tables import file_rows
from tlx_optim.layers.tables.paddle import SIDES
from tlx_optim.layers.tables.torch import CELL, level_suffix
from tlx_optim.port.files.keras_names import PROJECTIONS
from tlx_optim.port.names import spelling
from tlx_optim.port.pieces import Layer, Piece, layers_of
from tlx_optim.port.steps import Join, Rearrange, Step, Zeros, concatenated, shape_of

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


def _by_row(row: Row, steps: ByRole) -> Named:
    """Yields each of a row's attributes that `steps` can fill, and takes its parts from those."""
    for attribute, roles in row.roles().items():
        keys = [(spelling(role.part), role.name) for role in roles]
        shapes = {shape_of(steps[key]) if key in steps else None for key in keys}
        shape = shapes.pop()
        if shapes or shape is None:  # The parts of a fused tensor must all be there, and be alike.
            continue
        common = shape if len(roles) == 1 else (len(roles) * shape[0], *shape[1:])
        inverse = roles[0].inverse(common)
        if inverse is None:
            raise ValueError(f"{attribute!r} of {row.classes} cannot hold the shape {common}")
        held = inverse.shape_for(common)
        layouts = [role.layout for role in fitted(roles, held)]
        yield attribute, Join(tuple(zip(layouts, map(steps.pop, keys))), held)


def _row_for(layer: Layer, target: str) -> Row:
    """Returns the target's first row that can hold a layer, and if possible one of its class."""
    shapes = {piece.role: piece.shape for piece in layer.pieces if piece.role not in COUNTS}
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
    steps = {("", role): piece.step for role, piece in pieces.items()}
    written = dict(_by_row(_row_for(layer, target), steps))
    for norm, (weight, others) in NORMED.items():
        if "weight" in written and all(role.name in pieces for role in others.values()):
            if target not in ("torch", "paddle"):
                raise ValueError(f"{name!r} has {norm}, which must be removed first for {target}")
            written |= {attribute: steps.pop(("", role.name)) for attribute, role in others.items()}
            written[weight] = written.pop("weight")
    if "weight_g" in written:
        shape = _magnitude_shape(pieces["weight"], target)
        written["weight_g"] = Rearrange(written["weight_g"], Layout(shape=shape))
    if "appended" in pieces:
        raise ValueError(f"{target}'s attention has no place for {pieces['appended'].name!r}")
    # What the row lacks is named after its role. A count of batches changes no output.
    written |= {role: step for (_, role), step in steps.items() if role not in COUNTS}
    return ((dotted(name, attribute), step) for attribute, step in written.items())


def _magnitude_shape(weight: Piece, target: str) -> tuple[int, ...]:
    """PyTorch keeps an axis of size 1 for each that the norm runs over, and Paddle drops those."""
    axis = weight.settings.get("weight_norm")
    if axis is None:
        return ()
    sizes = [size if each == axis else 1 for each, size in enumerate(weight.shape)]
    return tuple(sizes) if target == "torch" else (math.prod(sizes),)


def _attention(owner: str, parts: Mapping[str, Layer], target: str) -> Named:
    """The target holds each projection either in a sublayer, or in a tensor of its own."""
    row = next(row for row in file_rows(target) if row.inputs)
    sublayers = {spelling(x[0].part): x[0].part for path, x in row.roles().items() if "." in path}
    own = [part for part in parts if part not in sublayers]
    steps = {(part, x.role): x.step for part in own for x in parts[part].pieces}
    weights = [shape_of(steps[part, "weight"]) for part in PROJECTIONS if part in own]
    if any(outputs != weights[0][1] for outputs, _ in weights):
        raise ValueError(
            f"the heads of {owner!r} do not add up to its width, as {target}'s attention needs"
        )
    if any((part, "bias") in steps for part in own):
        steps = {(part, "bias"): _zeros(steps[part, "weight"]) for part in own} | steps
    yield from ((dotted(owner, path), step) for path, step in _by_row(row, steps))
    _refuse_the_rest(steps, owner, target)
    for part, name in sublayers.items():
        yield from _plain(dotted(owner, name), parts[part], target)


def _recurrent(layer: Layer, is_bidirectional: bool, target: str) -> Named:
    steps = {piece.role: piece.step for piece in layer.pieces}
    for role in ("input_weight", "hidden_weight", "bias"):
        by_gate = [of_gate(gate, role) for gate in GATES_OF.get(layer.kind or "", ())]
        if by_gate and all(name in steps for name in by_gate):
            steps[role] = concatenated(list(map(steps.pop, by_gate)))
    if of_gate("new", "hidden_bias") in steps:  # The GRU's other two gates have one bias each.
        single = [steps.pop(of_gate(gate, "bias")) for gate in ("reset", "update")]
        for role, others in ("input_bias", single), ("hidden_bias", map(_zeros, single)):
            steps[role] = concatenated([*others, steps.pop(of_gate("new", role))])
    if "bias" in steps:
        if layer.kind == "gru" and not layer.pieces[0].settings.get("reset_after"):
            raise ValueError(f"{layer.owner!r} has reset_after=False, unlike any GRU of {target}")
        steps["hidden_bias"] = _zeros(steps["bias"])
        steps["input_bias"] = steps.pop("bias")
    # Paddle's LSTM lists its weights twice, and under the wrong names if it has other ones.
    is_listed_twice = len(steps) == 4 and "projection" not in steps
    entry, part = layer.pieces[0].entry, layer.name.removeprefix(layer.owner)
    is_cell = entry.layer == layer.owner and ("Cell" in entry.layer_type or entry.role in CELL)
    depth, is_reverse = int(re.sub(r"\D", "", part) or 0), part.endswith("reverse")
    cell = list(SIDES)[is_reverse] if is_bidirectional else "cell"
    by_role = {("", role): step for role, step in steps.items()}
    for name, step in _by_row(_row_for(layer, target), by_role):
        if is_cell:
            yield dotted(layer.owner, name), step
            continue
        if target != "paddle" or is_listed_twice:
            yield dotted(layer.owner, name + level_suffix(depth, is_reverse)), step
        if target == "paddle":
            yield dotted(layer.owner, str(depth), cell, name), step
    _refuse_the_rest(by_role, layer.name, target)


def _refuse_the_rest(steps: ByRole, layer: str, target: str) -> None:
    if steps:
        names = [dotted(layer, *key) for key in steps]
        raise ValueError(f"the layers of {target} have no place for {listed(names)}")


def _zeros(like: Step) -> Step:
    """Returns a zero for each of a tensor's rows."""
    return Zeros(like, shape_of(like)[:1])
