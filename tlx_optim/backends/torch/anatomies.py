"""The parts of PyTorch's attention, recurrent and lesser layers, and of those of transformers."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm

from tlx_optim.layers import anatomies
from tlx_optim.layers.anatomies import simple
from tlx_optim.layers.description import ModelTensor, by_type
from tlx_optim.layers.layer_settings import Settings
from tlx_optim.layers.roles import AFFINE, RUNNING, Anatomy

INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_WEIGHT_NORMED = [
    (nn.Linear, "dense"),
    ((nn.Conv1d, nn.Conv2d, nn.Conv3d), "conv"),
    ((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), "conv_transpose"),
]
_BY_TYPE = [
    (nn.MultiheadAttention, anatomies.ATTENTION),
    (nn.LSTMCell, simple("lstm", anatomies.CELL)),
    (nn.GRUCell, simple("gru", anatomies.CELL)),
    (nn.RNNCell, simple("rnn", anatomies.CELL)),
    (nn.RMSNorm, simple("rms_norm")),
    (nn.PReLU, simple("prelu")),
    (INSTANCE_NORMS, simple("group_norm", AFFINE | RUNNING)),
]


def dissect(layer: Any) -> Anatomy | None:
    if isinstance(layer, nn.RNNBase):
        return anatomies.stacked(recurrent_kind(layer), layer.num_layers, layer.bidirectional)
    if _is_from_transformers(layer, "Conv1D", module="transformers.pytorch_utils"):
        return anatomies.TRANSPOSED_DENSE
    if borrowed_rms_eps(layer) is not None:
        return simple("rms_norm")
    if weight_norm_settings(layer):
        return anatomies.weight_normed(by_type(layer, _WEIGHT_NORMED) or "")
    return by_type(layer, _BY_TYPE)


def weight_norm_settings(layer: Any) -> Settings:
    """Empty, unless a dense layer or a convolution has either of torch's two `weight_norm`s."""
    if not by_type(layer, _WEIGHT_NORMED):
        return {}
    norms = [x for x in layer._forward_pre_hooks.values() if isinstance(x, WeightNorm)]
    norms = [x for x in norms if x.name == "weight"]
    if nn.utils.parametrize.is_parametrized(layer, "weight"):
        chain = list(layer.parametrizations.weight)
        norms = chain if [type(x).__name__ for x in chain] == ["_WeightNorm"] else []
    rank = 2 + len(getattr(layer, "kernel_size", ()))
    return {"weight_norm": None if norms[0].dim == -1 else norms[0].dim % rank} if norms else {}


def is_fused_attention(item: ModelTensor) -> bool:
    """GPT-2's query, key and value. A checkpoint has them as one dense layer."""
    is_conv1d = item.owner.anatomy is anatomies.TRANSPOSED_DENSE
    if not is_conv1d or item.layer.rpartition(".")[2] != "c_attn":
        return False
    inputs, outputs = item.owner.layer.weight.shape
    return outputs == 3 * inputs  # In cross-attention it has only the key and the value.


def output_embeddings(layers: Iterable[Any]) -> Iterator[Any]:
    """The output layers that the models of transformers among `layers` declare."""
    for layer in layers:
        if _is_from_transformers(layer, "PreTrainedModel"):
            with suppress(AttributeError, NotImplementedError):  # Some ask a part that has none.
                found = layer.get_output_embeddings()
                yield from found if isinstance(found, list | tuple) else [found]


def recurrent_kind(layer: Any) -> str:
    if isinstance(layer, nn.LSTM | nn.LSTMCell):
        return "lstm"
    return "gru" if isinstance(layer, nn.GRU | nn.GRUCell) else "rnn"


def borrowed_rms_eps(layer: Any) -> float | None:
    """The eps of one of transformers' RMS norms, if it computes what `nn.RMSNorm` does.

    Each model there has a class of its own, and some, such as Gemma's, scale by `1 + weight`.
    Nothing but the result tells them apart, so a copy of the layer is run on two rows.
    """
    if not _is_from_transformers(layer, "RMSNorm", "T5LayerNorm"):
        return None
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not isinstance(eps, float) or list(layer._parameters) != ["weight"] or layer._modules:
        return None
    try:
        (size,) = layer.weight.shape
        weight = torch.linspace(0.5, 1.5, size, dtype=torch.float32, device="cpu")
        rows = torch.stack([weight, weight * eps**0.5])  # The second shows where eps is added.
        twin = copy.copy(layer)
        vars(twin)["_parameters"] = {"weight": weight}
        expected = weight * rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
        agrees = torch.allclose(type(layer).forward(twin, rows), expected, rtol=1e-4)
    except Exception:  # It needs more arguments, or a GPU: then it is not known.
        return None
    return eps if agrees else None


def _is_from_transformers(layer: Any, *endings: str, module: str = "transformers") -> bool:
    return any(
        base.__name__.endswith(endings) and base.__module__.startswith(module)
        for base in type(layer).__mro__
    )
