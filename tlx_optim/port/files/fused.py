"""The tensors of attention and recurrent layers, which their names give away."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tlx_optim.layers.anatomies import (
    ATTENTION,
    PADDLE_CELL,
    PADDLE_PROJECTIONS,
    PROJECTION,
    keras_cell,
    recurrent_part,
)
from tlx_optim.layers.description import dotted
from tlx_optim.layers.roles import Role
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.stored import Array

_STEMS = PADDLE_CELL | {"weight_hr": PROJECTION}
_BY_GATES = {1: "rnn", 3: "gru", 4: "lstm"}
_RECURRENT = re.compile(r"(weight_ih|weight_h[hro]|bias_ih|bias_hh)(?:_l(\d+))?(_reverse)?")
_OF_KERAS = re.compile(r"(kernel|recurrent_kernel|bias)(_reverse)?")


class Meaning(NamedTuple):
    """`owner` is the layer from which each role's `part` counts."""

    owner: str
    kind: str
    roles: list[Role]


def meaning(key: str, arrays: Mapping[str, Array]) -> Meaning | None:
    return _attention(key, arrays) or _recurrent(key, arrays) or _keras_recurrent(key, arrays)


def _attention(key: str, arrays: Mapping[str, Array]) -> Meaning | None:
    (layer, attribute), shape = split(key), arrays[key].shape
    if arrays[key].kind == "attention":  # Keras has an axis for the heads.
        owner, part = split(layer)
        if attribute == "bias":
            return Meaning(owner, "dense", [Role("bias", shape=(-1,), part=part)])
        axes = (2, 0, 1) if part == "output" else (1, 2, 0)
        common = (shape[2], -1) if part == "output" else (-1, shape[0])
        return Meaning(owner, "dense", [Role("weight", axes, common, part)])
    roles = ATTENTION.roles.get(attribute, ()) if _is_attention(layer, arrays) and shape else ()
    return Meaning(layer, "dense", list(roles)) if roles and shape[0] % roles[0].of == 0 else None


def attention_of(layer: str, arrays: Mapping[str, Array], framework: str) -> str | None:
    """The framework's own attention layer, if this dense layer is one of its projections."""
    owner, name = split(layer)
    if framework == "paddle":
        is_whole = all(dotted(owner, x, "weight") in arrays for x in PADDLE_PROJECTIONS)
        return owner if name in PADDLE_PROJECTIONS and is_whole else None
    return owner if name == "out_proj" and _is_attention(owner, arrays) else None


def _is_attention(layer: str, arrays: Mapping[str, Array]) -> bool:
    """Whether it holds its own projections, as PyTorch's does."""
    return any(dotted(layer, f"{x}_proj_weight") in arrays for x in ("in", "q"))


def _recurrent(key: str, arrays: Mapping[str, Array]) -> Meaning | None:
    layer, attribute = split(key)
    if not (found := _RECURRENT.fullmatch(attribute)):
        return None
    stem, depth, reverse = found.groups()

    def sibling(name: str) -> Array | None:
        return arrays.get(dotted(layer, name + attribute.removeprefix(stem)))

    kind = "lstm" if sibling("weight_hr") or sibling("weight_ho") else _kind(sibling("weight_hh"))
    owner, cell = split(layer)
    if depth is None and cell in ("cell", "cell_fw", "cell_bw"):  # Paddle's.
        layer, reverse = owner, cell == "cell_bw"
        if arrays[key].kind == "stacked":
            layer, depth = split(layer)
    role = replace(_STEMS[stem], part=recurrent_part(int(depth or 0), bool(reverse)))
    return Meaning(layer, kind, [role]) if kind else None


def _keras_recurrent(key: str, arrays: Mapping[str, Array]) -> Meaning | None:
    layer, attribute = split(key)
    if not (found := _OF_KERAS.fullmatch(attribute)):
        return None
    hidden, bias = (
        arrays.get(dotted(layer, x + (found[2] or ""))) for x in ("recurrent_kernel", "bias")
    )
    kind, part = _kind(hidden, axis=1), "reverse" if found[2] else ""
    # A GRU with a single bias has reset_after=False, and computes something else.
    if kind is None or (kind == "gru" and bias and len(bias.shape) == 1):
        return None
    return Meaning(layer, kind, [replace(x, part=part) for x in keras_cell(kind).roles[found[1]]])


def _kind(hidden: Array | None, axis: int = 0) -> str | None:
    if hidden is None or len(hidden.shape) != 2 or 0 in hidden.shape:
        return None
    gates, rest = divmod(hidden.shape[axis], hidden.shape[1 - axis])
    return None if rest else _BY_GATES.get(gates)
