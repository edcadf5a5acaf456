"""What Keras layers hold, and in which axis order.

Keras numbers unnamed layers across the whole process ("dense_7"), so those names cannot identify
anything. A layer is named by its attribute, else by the name it was given, else by its position.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import keras
from keras import layers
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from tlx_optim.backends.keras import anatomies, calls
from tlx_optim.common.aliases import Param
from tlx_optim.interface.models import After, Before, Models, WeightSettings, replaced
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.anatomies import keras_kernels
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.roles import BIAS, MEAN, VARIANCE, WEIGHT, Anatomy, KnownLayer, Role

_CONV = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_CONV_TRANSPOSE = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_ANY_CONV = _CONV + _CONV_TRANSPOSE + _DEPTHWISE + _SEPARABLE
_AFFINE = {"gamma": WEIGHT, "beta": BIAS}
_STATISTICS = {"moving_mean": MEAN, "moving_variance": VARIANCE}
#: In the torch module that a layer also is, this comes before each variable's path.
_IN_MODULE = "_torch_params."


class KerasModels(Models):
    library = "tensorflow"  # The name that files have for Keras's layouts.
    model_type = layers.Layer
    has_inputs_first = True
    chain_type = keras.Sequential
    forward = "call"
    attention_types = anatomies.ATTENTION
    attention_defaults = {"value": "query", "key": "value"}
    known_layers = [
        (layers.Embedding, KnownLayer("embedding", {"embeddings": WEIGHT})),
        (layers.BatchNormalization, KnownLayer("batch_norm", _AFFINE | _STATISTICS)),
        (layers.LayerNormalization, KnownLayer("layer_norm", _AFFINE)),
        (layers.GroupNormalization, KnownLayer("group_norm", _AFFINE)),
    ]

    def for_file(self, names: Sequence[str]) -> Models:
        """Format version 1 has a Keras model on torch as the torch module that it also is."""
        is_of_module = self.backend.name == "torch" and all(_IN_MODULE in x for x in names)
        return self.backend.models if is_of_module else self

    def by_earlier_names(self, names: Sequence[str], params: list[Any]) -> list[Any] | None:
        if self.for_file(names) is self or not all(isinstance(x, keras.Variable) for x in params):
            return None
        paths = sorted(names, key=lambda name: name.partition(_IN_MODULE)[2])
        by_name = dict(zip(paths, sorted(params, key=lambda variable: variable.path)))
        return [by_name[name] for name in names]

    def describe(self, model: Any) -> list[ModelTensor]:
        if not model.built and not model.weights:
            raise ValueError(
                f"{type(model).__name__} has no weights yet: call the model on a batch first"
            )
        return super().describe(model)

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        attributes = _attribute_names(layer)
        children = layer._flatten_layers(include_self=False, recursive=False)
        for index, child in enumerate(c for c in children if not isinstance(c, layers.InputLayer)):
            generated = _number(child) is not None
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
        if isinstance(layer, _ANY_CONV):
            return KnownLayer(
                "conv_transpose" if isinstance(layer, _CONV_TRANSPOSE) else "conv",
                _conv_roles(layer),
                channels_last=layer.data_format == "channels_last",
            )
        return super().identify(layer)

    def dissect(self, layer: Any) -> Anatomy | None:
        return anatomies.dissect(layer, self.children)

    def equation(self, layer: Any) -> str | None:
        return layer.equation if isinstance(layer, layers.EinsumDense) else None

    def label(self, layer: Any, name: str, child: Any) -> str:
        if not name.isdigit():
            return name
        # On torch, attributes are kept apart. Stored states have those layers under their numbers.
        attributes = (key for key, x in vars(layer).get("_modules", {}).items() if x is child)
        return next((key for key in attributes if not key.startswith("_")), str(child.name))

    def is_chain(self, layer: Any) -> bool:
        if isinstance(layer, keras.Function):
            return all(len(nodes) == 1 for nodes in layer._nodes_by_depth.values())
        return super().is_chain(layer)

    def order_made(self, layer: Any, children: Sequence[tuple[str, Any]]) -> Sequence[int] | None:
        if not isinstance(layer, keras.Function):  # Which a functional model is.
            return None
        if self.is_chain(layer):
            return None  # It has only one order.
        listed = [child for _, child in children]
        order = list(range(len(listed)))
        # Layers are built as they are first called, which is all that a given name leaves to go by.
        _sort_among(order, {index: _when_built(child) for index, child in enumerate(listed)})
        for kind in set(map(type, listed)):
            _sort_among(order, {i: _number(x) for i, x in enumerate(listed) if type(x) is kind})
        places = sorted(range(len(order)), key=order.__getitem__)
        return None if places == sorted(places) else places

    def refresh(self, layer: Any) -> None:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()

    def settings(self, layer: Any) -> common.Settings:
        if not getattr(layer, "lora_enabled", False):
            return _settings(layer)
        alpha = getattr(layer, "lora_alpha", layer.lora_rank)  # Since Keras 3.10.
        return _settings(layer) | {"lora_scale": float(alpha / layer.lora_rank)}

    def probing(self) -> AbstractContextManager[Any]:
        return self.backend.models.probing()

    @contextmanager
    def unfused(self, model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in model._flatten_layers() if isinstance(model, keras.Layer) else ():
                if isinstance(layer, layers.LSTM | layers.GRU):  # Their kernels call no cell.
                    stack.enter_context(replaced(layer, "use_cudnn", False))
            yield

    def watching(self, layer: Any, before: Before, after: After) -> AbstractContextManager[None]:
        method, activation = self.forward, None
        if getattr(layer, "quantization_mode", None):
            method = "quantized_call"
        if isinstance(layer, (layers.Dense, layers.EinsumDense, *_ANY_CONV)):
            activation = None if layer.activation is keras.activations.linear else "activation"
        return calls.watching(self, layer, method, activation, before, after)

    def has_values(self) -> bool:
        """Keras also calls a layer with no values, to find shapes."""
        return not in_symbolic_scope()

    def needs_view(self, param: Param, name: str | None) -> bool:
        layer, _, own = getattr(param, "path", "").rpartition("/")
        return bool(layer) and own.endswith(("kernel", "embeddings"))

    def weight_settings(self, param: Param) -> WeightSettings:
        return WeightSettings(
            is_overwritten=getattr(param, "overwrite_with_gradient", False),
            constraint=getattr(param, "constraint", None),
        )


def _number(layer: Any) -> int | None:
    """The 7 of "dense_7", or None for a name that Keras did not make up."""
    stem = re.sub(r"_\d+$", "", layer.name)
    if stem.replace("_", "") != type(layer).__name__.lower().replace("_", ""):
        return None
    return int(layer.name[len(stem) + 1 :] or 0)


def _when_built(layer: Any) -> int | None:
    """TensorFlow ends the identifier of each variable with a number that only rises."""
    names = (getattr(weight.value, "_unique_id", "") for weight in layer.weights)
    return min((int(x[1]) for name in names if (x := re.search(r"_(\d+)$", name))), default=None)


def _sort_among(order: list[int], keys: Mapping[int, int | None]) -> None:
    """Sort the items that have a key, within the places that they hold."""
    known = {item: key for item, key in keys.items() if key is not None}
    ranked = iter(sorted(known, key=known.__getitem__))
    order[:] = [next(ranked) if item in known else item for item in order]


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
    full, depthwise = keras_kernels(layer.kernel_size)
    if isinstance(layer, _SEPARABLE):
        return {
            "depthwise_kernel": replace(depthwise, part="depthwise"),
            "pointwise_kernel": replace(full, part="pointwise"),
            "bias": Role("bias", part="pointwise"),
        }
    if isinstance(layer, _DEPTHWISE):
        return {"kernel": depthwise, "bias": BIAS}
    return {"kernel": full, "bias": BIAS}


@common.forgiving
def _settings(layer: Any) -> common.Settings:
    if isinstance(layer, _ANY_CONV):
        return _conv_settings(layer)
    if isinstance(layer, layers.Embedding):
        return common.embedding()
    if isinstance(layer, layers.BatchNormalization):
        return common.batch_norm(layer.epsilon, kept=layer.momentum)
    if isinstance(layer, layers.LayerNormalization):
        return common.layer_norm(layer.epsilon, getattr(layer, "rms_scaling", False))
    if isinstance(layer, layers.GroupNormalization):
        return common.group_norm(layer.epsilon, layer.groups)
    if anatomies.is_rms_norm(layer):
        return common.norm(layer.epsilon)
    if isinstance(layer, layers.MultiHeadAttention):
        return common.attention(layer.num_heads, window=getattr(layer, "_sliding_window", None))
    if isinstance(layer, layers.GroupQueryAttention):
        window = getattr(layer, "sliding_window", None)
        return common.attention(layer.num_query_heads, window=window)
    cells = anatomies.cells(layer)
    found = anatomies.cell_settings(cells[0][2]) if cells else {}
    if isinstance(layer, layers.Bidirectional):
        return found | common.direction(True, merge=layer.merge_mode)
    if isinstance(layer, layers.RNN):
        return found | common.direction(False, layer.go_backwards)
    return found


def _conv_settings(layer: Any) -> common.Settings:
    window = layer.kernel_size, layer.strides, layer.dilation_rate
    if isinstance(layer, _CONV_TRANSPOSE):
        return common.conv_transpose(*window, 1, layer.padding, layer.output_padding)
    padding = layer.padding
    if padding == "causal":
        padding = (layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0)
    if isinstance(layer, _SEPARABLE):  # They say nothing of its pointwise half.
        found = common.conv(*window, layer.depthwise_kernel.shape[-2], padding)
        return {f"depthwise.{key}": value for key, value in found.items()}
    groups = layer.kernel.shape[-2] if isinstance(layer, _DEPTHWISE) else layer.groups
    return common.conv(*window, groups, padding)
