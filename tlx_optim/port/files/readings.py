"""Find the rows of a framework's table that a file's keys and shapes could belong to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tlx_optim.layers.description import fitted
from tlx_optim.layers.layout import SAME, TRANSPOSED, Layout, Sizes, taken_shape
from tlx_optim.layers.roles import (
    CONVOLUTIONS,
    NORMS,
    RECURRENT,
    STATISTICS,
    Role,
    dotted,
    recurrent_part,
)
from tlx_optim.layers.table import Row
from tlx_optim.layers.tables import OF_FILES, file_rows
from tlx_optim.layers.tables.paddle import SIDES
from tlx_optim.port.files.dense import orientation
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.origin import FRAMEWORKS
from tlx_optim.port.files.stored import Array

Arrays = Mapping[str, Array]

#: The attribute of a recurrent cell's tensor, its depth in a stack, and its direction.
_IN_A_STACK = re.compile(r"(.*?)(?:_l(\d+))?(_reverse)?\Z", re.S)
#: The recurrent layer that runs one of Flax's cells, and the cell's direction.
_IN_AN_RNN = re.compile(r"(.*?)(?:(?:(?:^|\.)(forward|backward)_rnn)?(?:^|\.)cell)?\Z", re.S)
_GATE_COUNTS = {"rnn": 1, "gru": 3, "lstm": 4}


class FusedLayer(NamedTuple):
    """Attention or a recurrent cell, which the names of its tensors give away."""

    #: The layer from which each role's `part` counts.
    owner: str
    kind: str
    roles: dict[str, list[Role]]  # by key


@dataclass(frozen=True)
class Reading:
    """One thing that a plain layer of a file could be."""

    kind: str
    #: That of the layer's main tensor, which is usually its weight.
    layout: Layout
    #: The role of each tensor, by its attribute.
    roles: Mapping[str, Role] = field(compare=False)


def attention_layers(arrays: Arrays, framework: str) -> Iterator[FusedLayer]:
    """Yields each layer that has the names and shapes of the framework's own attention."""
    for row in (row for row in file_rows(framework) if row.inputs):
        paths = row.roles()
        weights = [path for path, roles in paths.items() if roles[0].name == "weight"]
        ends = ((key, path) for key in arrays for path in weights if key.endswith(path))
        for owner in dict.fromkeys(key.removesuffix(path).removesuffix(".") for key, path in ends):
            present = [path for path in weights if dotted(owner, path) in arrays]
            # Any model may have a layer called "out_proj", so sublayers count only all together.
            if len(present) < len(weights) and all("." in path for path in present):
                continue
            roles = _all_fitted({dotted(owner, path): x for path, x in paths.items()}, arrays)
            sizes = {
                (role.part, taken_shape(role.layout, arrays[key].shape)[0])
                for key, each in roles.items()
                for role in each
            }
            # A bias of another length than the outputs shows a weight that is held otherwise.
            if roles and len(sizes) == len(dict(sizes)):
                yield FusedLayer(owner, row.kind, roles)


def recurrent_cells(arrays: Arrays, framework: str) -> Iterator[FusedLayer]:
    """Yields each recurrent cell. The shape of its hidden weight tells how many gates it has."""
    rows = [(row.kind, row.roles()) for row in file_rows(framework) if row.kind in RECURRENT]
    for key, array in arrays.items():
        layer, attribute = split(key)
        name, depth, reverse = _IN_A_STACK.findall(attribute)[0]
        for kind, paths in rows:
            if name not in paths or paths[name][0].name != "hidden_weight":
                continue
            suffix = attribute.removeprefix(name)
            roles = _all_fitted({dotted(layer, x + suffix): paths[x] for x in paths}, arrays)
            if not roles or len(array.shape) != 2 or 0 in array.shape:
                continue
            gates, width = roles[key][0].layout.shape_for(array.shape)
            is_projected = any(role.name == "projection" for role, *_ in roles.values())
            has_gates = kind == "lstm" if is_projected else gates == _GATE_COUNTS[kind] * width
            if has_gates:
                owner, part = _place_of_cell(layer, depth, bool(reverse), array)
                roles = {x: [replace(role, part=part) for role in roles[x]] for x in roles}
                yield FusedLayer(owner, kind, roles)
                break


def cells_of_sublayers(arrays: Arrays, framework: str) -> Iterator[FusedLayer]:
    """Yields each recurrent cell that holds its weights in dense sublayers, as Flax's do."""
    for row in (row for row in file_rows(framework) if row.kind in RECURRENT):
        paths = row.roles()
        weights = [path for path, roles in paths.items() if roles[0].name.endswith("weight")]
        hidden = next((x for x in weights if paths[x][0].name.endswith("hidden_weight")), "")
        for key in (key for key in arrays if "." in hidden and f".{key}".endswith(f".{hidden}")):
            cell = key.removesuffix(hidden).removesuffix(".")
            roles = _all_fitted({dotted(cell, path): x for path, x in paths.items()}, arrays)
            if not all(dotted(cell, path) in roles for path in weights):
                continue
            gates, width = roles[key][0].layout.shape_for(arrays[key].shape)
            is_fused = roles[key][0].name == "hidden_weight"
            if gates == width * (_GATE_COUNTS[row.kind] if is_fused else 1):
                owner, side = _IN_AN_RNN.findall(cell)[0]
                part = recurrent_part(0, side == "backward")
                roles = {x: [replace(role, part=part) for role in roles[x]] for x in roles}
                yield FusedLayer(owner, row.kind, roles)


def _place_of_cell(layer: str, depth: str, is_reverse: bool, array: Array) -> tuple[str, str]:
    """Returns the recurrent layer that a cell is in, and the part that the cell plays there."""
    wrapper, name = split(layer)
    if not depth and name in ("cell", *SIDES):  # Paddle has each cell as a sublayer.
        layer, is_reverse = wrapper, SIDES.get(name) == "reverse"
        if array.is_in_stack:
            layer, depth = split(layer)
    return layer, recurrent_part(int(depth or 0), is_reverse)


def _all_fitted(roles: Mapping[str, Sequence[Role]], arrays: Arrays) -> dict[str, list[Role]]:
    """Returns the roles of those keys that the file has, or nothing if one does not fit."""
    found = {key: fitted(each, arrays[key].shape) for key, each in roles.items() if key in arrays}
    for key, each in found.items():
        shape = each[0].layout.shape_for(arrays[key].shape) if each else ()
        if not shape or shape[0] % (each[0].layout.blocks or 1):
            return {}
    return found


class PlainLayers:
    """Reads the layers of one framework whose tensors are all their own attributes."""

    def __init__(self, framework: str) -> None:
        # Elsewhere, Flax's "mean", "var" and "embedding" are as likely a user's own tensors.
        self._every_row = file_rows(*(x for x in OF_FILES if x in (*FRAMEWORKS, framework)))
        self._is_flax = framework == "jax"
        # All frameworks hold norms and embeddings alike, so anyone's names for those count.
        self._norm = {
            attribute: Role(role.name)
            for row in self._every_row
            if row.kind in NORMS
            for attribute, (role,) in row.roles().items()
        }
        embeddings = [
            row
            for row in self._every_row
            if row.kind == "embedding" and "weight" not in row.roles()
        ]
        self._rows = [
            (row, {attribute: role for attribute, (role, *_) in row.roles().items()})
            for row in file_rows(framework) + embeddings
            if not (row.inputs or row.kind in (*NORMS, *RECURRENT))
        ]
        self._main = {name for _, roles in self._rows for name in _main_attributes(roles)}
        self._main |= set(_main_attributes(self._norm))

    def main_attribute(self, tensors: Arrays) -> str | None:
        """Returns which of a layer's tensors is its weight, or else its running mean."""
        means = [name for name in tensors if self._norm.get(name) == Role("mean")]
        found = [name for name in ("weight", *tensors) if name in tensors and name in self._main]
        return next(iter(found + means), None)

    def readings(self, tensors: Arrays, main: str) -> list[Reading]:
        """Returns what a layer with these attributes could be, the likeliest first."""
        weight = tensors[main]
        if not weight.shape or "float" not in weight.dtype:
            return []
        stated = {row.kind for row in self._every_row if row.is_named(weight.layer_class)}
        found = self._as_norm(tensors, main, bool(stated) or self._is_flax)
        has_statistics = any("mean" in _by_role(x.roles) for x in found)
        if not has_statistics:
            rows = [x for x in self._rows if x[0].is_named(weight.layer_class)] or self._rows
            found += [x for row, roles in rows for x in _as_row(row, roles, tensors, main)]
        found = list(dict.fromkeys(found))
        return [x for x in found if x.kind in stated] or found

    def _as_norm(self, tensors: Arrays, main: str, is_stated: bool) -> list[Reading]:
        """Returns the norms that a layer could be. `is_stated`: a lone scale is a norm's."""
        if main not in self._norm:
            return []
        roles = _present(self._norm, tensors, main)
        names = _by_role(roles)
        kinds: Sequence[str] = NORMS
        if "mean" in names and "variance" in names:
            kinds = ("batch_norm", "group_norm")
        else:
            roles = {name: role for name, role in roles.items() if role.name not in STATISTICS}
            if "bias" in names:
                is_norm = tensors[names["bias"]].shape == tensors[main].shape
                kinds = tuple(kind for kind in NORMS if kind != "rms_norm")
            else:  # A lone "gamma" or "scale" may scale a branch, as in ConvNeXt.
                is_norm = len(tensors[main].shape) == 1 and (main == "weight" or is_stated)
            if not (is_norm and main in roles):
                return []
        return [Reading(kind, SAME.resolve(tensors[main].shape), roles) for kind in kinds]


def _as_row(row: Row, roles: Mapping[str, Role], tensors: Arrays, main: str) -> Iterator[Reading]:
    """Yields the reading by one row, if the layer's shapes allow it."""
    present = _present(roles, tensors, main) if main in roles else {}
    found = {name: x for name in present for x in fitted([present[name]], tensors[name].shape)}
    if not found or len(found) < len(present):
        return
    # An "alpha" beside a "beta", as in the Snake activation, is no PReLU's.
    names = [name for name, role in roles.items() if role.name == "bias"] or ["bias", "beta"]
    weight, bias = tensors[main], next((tensors[x] for x in names if x in tensors), None)
    layout = found[main].layout.resolve(weight.shape)
    if row.kind == "dense" and orientation(weight, bias) is not None:
        layout = (TRANSPOSED if orientation(weight, bias) else SAME).resolve(weight.shape)
    if _is_possible(row.kind, layout.shape_for(weight.shape), weight, bias):
        yield Reading(row.kind, layout, {name: replace(x, part="") for name, x in found.items()})
        # A file that does not tell a layer's class may have named an embedding as a dense layer.
        if row.kind == "dense" and bias is None:
            yield Reading("embedding", SAME.resolve(weight.shape), found)


def _is_possible(kind: str, shape: Sizes, weight: Array, bias: Array | None) -> bool:
    """Whether a layer of this kind can have such a bias, and a weight of the common `shape`."""
    if kind == "dense":
        return len(shape) == 2 and (bias is None or bias.shape == shape[:1])
    if kind in CONVOLUTIONS and not 3 <= len(shape) <= 5:
        return False
    if kind == "conv":
        return bias is None or bias.shape == shape[:1]
    if kind == "conv_transpose":
        in_groups = range(shape[1], shape[0] * shape[1] + 1, max(shape[1], 1))
        return bias is None or (len(bias.shape) == 1 and bias.shape[0] in in_groups)
    if kind == "embedding":
        return len(shape) == 2 and bias is None
    if kind == "prelu":
        return shape == weight.shape[-1:] and bias is None
    return True  # For any other kind, only the row's patterns tell.


def _main_attributes(roles: Mapping[str, Role]) -> list[str]:
    """Returns the attributes of a row's weights, or else its first."""
    return [name for name, role in roles.items() if role.name == "weight"] or list(roles)[:1]


def _present(roles: Mapping[str, Role], tensors: Arrays, main: str) -> dict[str, Role]:
    """Returns the roles of a layer's tensors. Of two with one role, the usual name keeps it."""
    names = {roles[main].name: main}
    for name in sorted(tensors, key=lambda name: name != "bias"):
        if name in roles:
            names.setdefault(roles[name].name, name)
    return {name: roles[name] for name in names.values()}


def _by_role(roles: Mapping[str, Role]) -> dict[str, str]:
    """Returns the attribute that has each role."""
    return {role.name: attribute for attribute, role in roles.items()}
