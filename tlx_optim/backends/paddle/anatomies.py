"""The parts of Paddle's attention, recurrent and lesser layers."""

from typing import Any

import paddle
from paddle import nn
from paddle.nn.layer.rnn import RNNBase
from paddle.nn.utils.weight_norm_hook import WeightNorm

from tlx_optim.layers import anatomies, layer_settings
from tlx_optim.layers.anatomies import PADDLE_CELL, simple
from tlx_optim.layers.description import by_type, dotted
from tlx_optim.layers.roles import BIAS, WEIGHT, Anatomy, Role

# Since Paddle 3.3 these are there too, with PyTorch's layouts.
_COMPAT = getattr(getattr(paddle, "compat", None), "nn", None)
ATTENTION = (nn.MultiHeadAttention, getattr(_COMPAT, "MultiheadAttention", ()))
INSTANCE_NORMS = (nn.InstanceNorm1D, nn.InstanceNorm2D, nn.InstanceNorm3D)
_PROJECTIONS = [(x, x, anatomies.TRANSPOSED_DENSE) for x in anatomies.PADDLE_PROJECTIONS]
_BY_TYPE = [
    (ATTENTION[0], anatomies.joined(_PROJECTIONS)),
    (ATTENTION[1], anatomies.ATTENTION),
    (getattr(_COMPAT, "Linear", ()), simple("dense")),
    (nn.PReLU, simple("prelu", {"_weight": WEIGHT})),
    (INSTANCE_NORMS, simple("group_norm", {"scale": WEIGHT, "bias": BIAS})),
]
_WEIGHT_NORMED = [
    (nn.Linear, anatomies.weight_normed("dense", Role("weight", axes=(1, 0)))),
    ((nn.Conv1D, nn.Conv2D, nn.Conv3D), anatomies.weight_normed("conv")),
    (
        (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose),
        anatomies.weight_normed("conv_transpose"),
    ),
]
_CELLS = [(nn.LSTMCell, "lstm"), (nn.GRUCell, "gru"), (nn.SimpleRNNCell, "rnn")]


def dissect(layer: Any) -> Anatomy | None:
    found = cells(layer)
    if not found:
        return by_type(layer, _WEIGHT_NORMED if weight_norm_settings(layer) else _BY_TYPE)
    whole = anatomies.joined(
        [(path, part, simple(_kind(x), PADDLE_CELL)) for path, part, x in found]
    )
    # An `LSTM` also holds its cells' tensors itself, under names that are wrong if it has a
    # projection or lacks a bias. So those go by what they are, not by what they are called.
    by_id = {
        id(tensor): whole.roles.get(dotted(path, name), ())
        for path, _, cell in found
        for name, tensor in cell._parameters.items()
    }
    own = {name: by_id.get(id(tensor), ()) for name, tensor in layer._parameters.items()}
    return Anatomy(whole.kind, {**whole.roles, **own})


def weight_norm_settings(layer: Any) -> layer_settings.Settings:
    """Empty, unless a dense layer or a convolution has `weight_norm`."""
    hooks = layer._forward_pre_hooks.values() if by_type(layer, _WEIGHT_NORMED) else ()
    for hook in hooks:
        if isinstance(hook, WeightNorm) and hook.name == "weight":
            axis = 1 - hook.dim if isinstance(layer, nn.Linear) else hook.dim
            return {"weight_norm": None if hook.dim == -1 else axis}
    return {}


def cells(layer: Any) -> list[tuple[str, str, Any]]:
    """The (path, part, cell) of a recurrent layer whose cells are all known and alike."""
    levels = layer.named_children() if isinstance(layer, RNNBase) else [("", layer)]
    found = [
        (dotted(path, name), anatomies.recurrent_part(depth, bool(side)), cell)
        for depth, (path, level) in enumerate(levels)
        for side, (name, cell) in enumerate(_sides(level))
    ]
    described = [(_kind(cell), cell_settings(cell)) if _kind(cell) else None for *_, cell in found]
    return found if all(each and each == described[0] for each in described) else []


def cell_settings(cell: Any) -> layer_settings.Settings:
    return layer_settings.cell(_kind(cell), getattr(cell, "activation", "tanh"))


def _sides(layer: Any) -> list[tuple[str, Any]]:
    if isinstance(layer, nn.BiRNN):
        return [("cell_fw", layer.cell_fw), ("cell_bw", layer.cell_bw)]
    return [("cell", layer.cell)] if isinstance(layer, nn.RNN) else [("", layer)]


def _kind(cell: Any) -> str:
    return by_type(cell, _CELLS) or ""
