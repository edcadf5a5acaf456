"""What Keras layers hold, and in which axis order.

Keras numbers unnamed layers across the whole process ("dense_7"), so those names cannot identify
anything. A layer is named by its attribute, else by the name it was given, else by its position.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras import layers

from tlx_optim.aliases import Param
from tlx_optim.backends.parts import Models
from tlx_optim.backends.tensorflow import tensorlayerx
from tlx_optim.model.description import BIAS, MEAN, VARIANCE, WEIGHT, KnownLayer, ModelTensor, Role

_CONV = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_CONV_TRANSPOSE = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_AFFINE = {"gamma": WEIGHT, "beta": BIAS}
_STATISTICS = {"moving_mean": MEAN, "moving_variance": VARIANCE}


class TensorFlowModels(Models):
    model_type = layers.Layer
    known_layers = [
        (layers.Embedding, KnownLayer("embedding", {"embeddings": WEIGHT})),
        (layers.BatchNormalization, KnownLayer("batch_norm", _AFFINE | _STATISTICS)),
        (layers.LayerNormalization, KnownLayer("layer_norm", _AFFINE)),
        (layers.GroupNormalization, KnownLayer("group_norm", _AFFINE)),
    ]

    def is_model(self, value: Any) -> bool:
        return super().is_model(value) or tensorlayerx.is_module(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        if tensorlayerx.is_module(model):
            return tensorlayerx.Modules().walk(model)
        if not model.built and not model.weights:
            raise ValueError(
                f"{type(model).__name__} has no weights yet: call the model on a batch first"
            )
        return super().describe(model)

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        attributes = _attribute_names(layer)
        children = layer._flatten_layers(include_self=False, recursive=False)
        for index, child in enumerate(c for c in children if not isinstance(c, layers.InputLayer)):
            stem = re.sub(r"_\d+$", "", child.name).replace("_", "")
            generated = stem == type(child).__name__.lower().replace("_", "")
            yield attributes.get(id(child), str(index) if generated else child.name), child

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        attributes = _attribute_names(layer)
        # Freezing a layer does not move its variables from one list to the other.
        trainable = layer._trainable_variables
        for index, variable in enumerate([*trainable, *layer._non_trainable_variables]):
            generated = re.fullmatch(r"variable(_\d+)?", variable.name)
            name = attributes.get(id(variable), f"variable_{index}" if generated else variable.name)
            yield name, variable, index >= len(trainable)

    def identify(self, layer: Any) -> KnownLayer | None:
        if getattr(layer, "quantization_mode", None):
            return None
        if isinstance(layer, layers.Dense):
            roles = {"kernel": Role("weight", axes=(1, 0)), "bias": BIAS}
            return KnownLayer("dense", roles, keras.config.image_data_format() == "channels_last")
        if isinstance(layer, _CONV + _CONV_TRANSPOSE + _DEPTHWISE + _SEPARABLE):
            return KnownLayer(
                "conv_transpose" if isinstance(layer, _CONV_TRANSPOSE) else "conv",
                _conv_roles(layer),
                channels_last=layer.data_format == "channels_last",
            )
        return super().identify(layer)

    def weight_settings(self, param: Param, clips: bool) -> dict[str, str]:
        advice = "apply it yourself, or step with tlx_optim.to_native(opt).apply_gradients"
        names = ("constraint", "overwrite_with_gradient")
        return {name: advice for name in names if getattr(param, name, None)}


def _attribute_names(layer: Any) -> dict[int, str]:
    """The public attribute paths of a layer's sublayers and variables, by their id."""
    names: dict[int, str] = {}

    def visit(path: str, value: Any, depth: int) -> None:
        if isinstance(value, layers.Layer | keras.Variable):
            names.setdefault(id(value), path)
        elif depth and isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(f"{path}.{key}", item, depth - 1)

    for attribute, value in vars(layer).items():
        if not attribute.startswith("_"):
            visit(attribute, value, depth=3)
    return names


def _conv_roles(layer: Any) -> dict[str, Role]:
    rank = len(layer.kernel_size)
    spatial = tuple(range(rank))
    # (*kernel, in / groups, out), or (*kernel, out, in) for a transposed convolution.
    full = (rank + 1, rank, *spatial)
    # (*kernel, in, multiplier), where output channel i * multiplier + j reads input channel i.
    depthwise, merged = (rank, rank + 1, *spatial), (-1, 1, *layer.kernel_size)
    if isinstance(layer, _SEPARABLE):
        return {
            "depthwise_kernel": Role("weight", depthwise, merged, part="depthwise"),
            "pointwise_kernel": Role("weight", full, part="pointwise"),
            "bias": Role("bias", part="pointwise"),
        }
    if isinstance(layer, _DEPTHWISE):
        return {"kernel": Role("weight", depthwise, merged), "bias": BIAS}
    return {"kernel": Role("weight", full), "bias": BIAS}
