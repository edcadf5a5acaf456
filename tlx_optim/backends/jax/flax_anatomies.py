"""The parts of Flax's attention, recurrent and lesser layers."""

import math
from dataclasses import replace
from typing import Any

from flax import nnx

from tlx_optim.layers import anatomies
from tlx_optim.layers.anatomies import HIDDEN_WEIGHT, INPUT_WEIGHT, simple
from tlx_optim.layers.description import by_type
from tlx_optim.layers.roles import BIAS, GATES, WEIGHT, Anatomy, Role, of_gate

_CELLS = [
    ((nnx.LSTMCell, nnx.OptimizedLSTMCell), "lstm"),
    (nnx.GRUCell, "gru"),
    (nnx.SimpleCell, "rnn"),
]
_INPUT, _HIDDEN = (replace(role, axes=(1, 0)) for role in (INPUT_WEIGHT, HIDDEN_WEIGHT))
_FUSED = {
    "dense_i.kernel": _INPUT,
    "dense_h.kernel": _HIDDEN,
    "dense_i.bias": BIAS,
    "dense_h.bias": BIAS,
}
_BY_GATES = {
    path: replace(role, name=of_gate(gate, role.name))
    for gate, letter in zip(GATES, "ifgo")
    for path, role in [
        (f"i{letter}{'_' * (letter == 'f')}.kernel", _INPUT),
        (f"h{letter}.kernel", _HIDDEN),
        (f"h{letter}.bias", BIAS),
    ]
}


def dissect(layer: Any) -> Anatomy | None:
    if isinstance(layer, nnx.MultiHeadAttention):
        names = (*anatomies.QKV, "out")
        members = [(x, x, dense) for x in names if (dense := _dense(getattr(layer, x, None)))]
        return anatomies.joined(members) if len(members) == len(names) else None
    if found := cells(layer):
        return anatomies.joined([(path, part, _cell(cell)) for path, part, cell in found])
    if isinstance(layer, nnx.RMSNorm):
        return simple("rms_norm", {"scale": WEIGHT})
    if isinstance(layer, nnx.PReLU):
        return simple("prelu", {"negative_slope": Role("weight", shape=(-1,))})
    return _dense(layer)


def cells(layer: Any) -> list[tuple[str, str, Any]]:
    """The (path, part, cell) of a recurrent layer whose cells are all known and alike."""
    if isinstance(layer, nnx.Bidirectional):
        sides = [("forward_rnn", ""), ("backward_rnn", anatomies.recurrent_part(0, True))]
        found = [(f"{x}.cell", part, getattr(getattr(layer, x), "cell", None)) for x, part in sides]
    else:
        found = [("cell", "", layer.cell) if isinstance(layer, nnx.RNN) else ("", "", layer)]
    kinds = {kind_of(cell) for *_, cell in found}
    return found if len(kinds) == 1 and None not in kinds else []


def kind_of(cell: Any) -> str | None:
    """None too for the cells of several layers that `nnx.vmap` has made as one."""
    kind = by_type(cell, _CELLS)
    denses = [x for x in vars(cell).values() if isinstance(x, nnx.Linear)] if kind else []
    return kind if all(x.kernel.ndim == 2 for x in denses) else None


def _cell(cell: Any) -> Anatomy:
    return simple(kind_of(cell) or "", _BY_GATES if isinstance(cell, nnx.LSTMCell) else _FUSED)


def _dense(layer: Any) -> Anatomy | None:
    if isinstance(layer, nnx.Einsum):
        anatomy = anatomies.einsum(layer.einsum_str, layer.kernel.shape)
        outputs = anatomy and anatomy.roles["kernel"][0].shape
        return (
            anatomy if outputs and (layer.bias is None or layer.bias.size == outputs[0]) else None
        )
    if not isinstance(layer, nnx.LinearGeneral):
        return None
    inputs, outputs = layer.in_features, layer.out_features
    if layer.kernel.shape != (*inputs, *outputs):
        return None
    axes = (*range(len(inputs), layer.kernel.ndim), *range(len(inputs)))
    return anatomies.general_dense(axes, math.prod(outputs))
