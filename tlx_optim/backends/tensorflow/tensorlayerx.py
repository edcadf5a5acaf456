"""What TensorLayerX's modules hold. On TensorFlow they are plain objects, with Keras's layouts."""

import sys
from collections.abc import Iterator
from typing import Any

from tlx_optim.layers import anatomies
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.anatomies import simple
from tlx_optim.layers.description import Walker
from tlx_optim.layers.roles import BIAS, MEAN, VARIANCE, WEIGHT, Anatomy, KnownLayer, Role

_AFFINE = {"gamma": WEIGHT, "beta": BIAS}
_BY_NAME = {
    "Linear": KnownLayer("dense", {"weights": Role("weight", (1, 0)), "biases": BIAS}, True),
    "Embedding": KnownLayer("embedding", {"embeddings": WEIGHT}),
    "LayerNorm": KnownLayer("layer_norm", _AFFINE),
    "BatchNorm": KnownLayer("batch_norm", _AFFINE | {"moving_mean": MEAN, "moving_var": VARIANCE}),
}
_CONV = ("Conv1d", "Conv2d", "Conv3d", "GroupConv2d")
_CONV_TRANSPOSE = ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")
_RECURRENT = {"LSTM": "lstm", "GRU": "gru", "RNN": "rnn"}


def is_module(value: Any) -> bool:
    core = sys.modules.get("tensorlayerx.nn.core.core_tensorflow")
    return core is not None and isinstance(value, core.Module)


class Modules(Walker):
    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        yield from layer.name_layers().items()

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        # `_built` alone is false for ever in a module that builds nothing, or does so by itself.
        is_due = not layer._built and "_get_weights" in layer.build.__code__.co_names
        if is_due and not any(each._params for _, each in layer.layers_and_names()):
            raise ValueError(
                f"{type(layer).__name__} has no weights yet: call the model on a batch first"
            )
        for name, variable in layer._params.items():
            if variable is not None:
                is_trained = variable.trainable and layer._params_status.get(name, True)
                yield name, variable, not is_trained

    def identify(self, layer: Any) -> KnownLayer | None:
        for name in _type_names(layer):
            if name in _BY_NAME:
                return _BY_NAME[name]
            if name in _CONV + _CONV_TRANSPOSE and layer._params:
                rank = len(layer.filter_shape) - 2
                # (*kernel, in / groups, out), or (*kernel, out, in) for a transposed convolution.
                filters = Role("weight", (rank + 1, rank, *range(rank)))
                return KnownLayer(
                    "conv" if name in _CONV else "conv_transpose",
                    {"filters": filters, "biases": BIAS},
                    channels_last=layer.data_format.endswith(("C", "last")),
                )
        return None

    def dissect(self, layer: Any) -> Anatomy | None:
        # Two layers compute other functions than their namesakes. Attention scales by the whole
        # width, and a bidirectional layer reverses the batch, not time.
        for name in _type_names(layer):
            if name in _RECURRENT and not layer.bidirectional:
                return anatomies.listed(_RECURRENT[name], layer.num_layers, False)
            if kind := _RECURRENT.get(name.removesuffix("Cell")):
                return simple(kind, anatomies.CELL)
            if name == "PRelu":
                return simple("prelu", {"alpha": WEIGHT})
        return None


@common.forgiving
def settings(layer: Any) -> common.Settings:
    names = set(_type_names(layer))
    if "Embedding" in names:
        return common.embedding()
    if "BatchNorm" in names:
        return common.batch_norm(layer.epsilon, kept=layer.momentum)
    if "LayerNorm" in names:
        return common.layer_norm(layer.epsilon)
    for name, kind in _RECURRENT.items():
        if name in names:
            activation = "relu" if layer.mode == "RNN_RELU" else "tanh"
            return common.cell(kind, activation) | common.direction(layer.bidirectional)
        if f"{name}Cell" in names:
            return common.cell(kind, layer.act if kind == "rnn" else "tanh")
    if names.isdisjoint(_CONV + _CONV_TRANSPOSE):
        return {}
    window = layer.filter_shape[:-2], layer.stride, layer.dilation
    if not names.isdisjoint(_CONV):
        return common.conv(*window, getattr(layer, "n_group", 1), layer.padding)
    extra = None if isinstance(layer.padding, str) else getattr(layer, "output_padding", 0)
    return common.conv_transpose(*window, getattr(layer, "groups", 1), layer.padding, extra)


def _type_names(layer: Any) -> list[str]:
    return [x.__name__ for x in type(layer).__mro__ if x.__module__.startswith("tensorlayerx.")]
