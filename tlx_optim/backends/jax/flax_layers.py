"""What the modules of Flax NNX hold, and in which axis order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from tlx_optim.backends.jax import flax_anatomies, flax_calls, flax_stacks
from tlx_optim.backends.jax.trees import JaxModels
from tlx_optim.backends.jax.variables import is_transient
from tlx_optim.interface.models import After, Before
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.anatomies import keras_kernels
from tlx_optim.layers.description import ModelTensor, dotted
from tlx_optim.layers.roles import BIAS, MEAN, VARIANCE, WEIGHT, Anatomy, KnownLayer, Role
from tlx_optim.layers.view import View
from tlx_optim.layers.viewing import views_of

_AFFINE = {"scale": WEIGHT, "bias": BIAS}
_PADDING_MODES = {"CIRCULAR": "circular", "REFLECT": "reflect"}


class FlaxModels(JaxModels):
    model_type = nnx.Module
    has_inputs_first = True
    chain_type = nnx.Sequential
    forward = "__call__"
    known_layers = [
        (nnx.Embed, KnownLayer("embedding", {"embedding": WEIGHT})),
        (nnx.BatchNorm, KnownLayer("batch_norm", _AFFINE | {"mean": MEAN, "var": VARIANCE})),
        (nnx.LayerNorm, KnownLayer("layer_norm", _AFFINE)),
        ((nnx.GroupNorm, nnx.InstanceNorm), KnownLayer("group_norm", _AFFINE)),
    ]

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        return ((name, x) for name, x in _members(layer) if isinstance(x, nnx.Pytree))

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        for name, member in _members(layer):
            is_learnt = isinstance(member, nnx.Variable) and not is_transient(member)
            if is_learnt and member.get_raw_value() is not None:
                yield name, member, not isinstance(member, nnx.Param)

    def identify(self, layer: Any) -> KnownLayer | None:
        # A kernel with a further axis is that of several layers, which `nnx.vmap` has made as one.
        if isinstance(layer, nnx.Linear) and layer.kernel.ndim == 2:
            return KnownLayer("dense", {"kernel": Role("weight", (1, 0)), "bias": BIAS}, True)
        is_conv = isinstance(layer, nnx.Conv | nnx.ConvTranspose)
        if not is_conv or layer.kernel.ndim != (rank := len(layer.kernel_size)) + 2:
            return super().identify(layer)
        kernel = keras_kernels(layer.kernel_size)[0]
        if isinstance(layer, nnx.Conv):
            return KnownLayer("conv", {"kernel": kernel, "bias": BIAS}, True)
        if not layer.transpose_kernel:
            kernel = Role("weight", (rank, rank + 1, *range(rank)), flipped=True)
        return KnownLayer("conv_transpose", {"kernel": kernel, "bias": BIAS}, True)

    def dissect(self, layer: Any) -> Anatomy | None:
        return flax_anatomies.dissect(layer)

    def views(self, model: Any, described: Sequence[ModelTensor]) -> dict[str, View]:
        stacks = flax_stacks.stack_axes(described, self.layers(model))
        if not stacks:
            return super().views(model, described)
        # A copy of the model in which each stack is one of its members, with no values.
        single = nnx.clone(model)
        tensors = {path: item.tensor for item in self.walk(single) for path in item.paths}
        for name, axes in stacks.items():
            shape = [size for axis, size in enumerate(tensors[name].shape) if axis not in axes]
            tensors[name].set_raw_value(jax.ShapeDtypeStruct(shape, tensors[name].dtype))
        by_path = {path: item for item in self.walk(single) for path in item.paths}
        members = [replace(by_path[item.name], name=item.name) for item in described]
        shapes = {item.name: tuple(item.tensor.shape) for item in members}
        views = views_of(members, shapes, self._facts(self.layers(single)))
        return views | {
            item.name: views[item.name].within_stack(item.tensor.shape, stacks[item.name])
            for item in described
            if item.name in stacks
        }

    def equation(self, layer: Any) -> str | None:
        return layer.einsum_str if isinstance(layer, nnx.Einsum) else None

    def settings(self, layer: Any) -> common.Settings:
        return _settings(layer)

    def inputs(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if isinstance(layer, nnx.MultiHeadAttention):
            given = dict(zip(("inputs_q", "inputs_k", "inputs_v"), args)) | dict(kwargs)
            found = list(super().inputs(layer, args, kwargs))
            for name in ("inputs_k", "inputs_v") if found else ():
                found.append(found[-1] if given.get(name) is None else given[name])
            return found
        if isinstance(layer, nnx.RNNCellBase):  # The carry comes first.
            return [kwargs["inputs"]] if "inputs" in kwargs else args[1:2]
        return super().inputs(layer, args, kwargs)

    def watching(self, layer: Any, before: Before, after: After) -> AbstractContextManager[None]:
        def enter(args: Any, kwargs: Any) -> None:
            before(self.inputs(layer, args, kwargs))

        def leave(output: Any) -> None:
            is_recurrent = isinstance(layer, nnx.RNNCellBase | nnx.RNN | nnx.Bidirectional)
            after(output[-1] if is_recurrent and isinstance(output, tuple) else output)

        return flax_calls.watching(layer, enter, leave)


def _members(layer: Any) -> Iterator[tuple[str, Any]]:
    """In the order of their making. A transformation sorts the attributes themselves."""
    own = vars(layer)
    made = [*getattr(layer, "_pytree__nodes", ()), *own]
    for name in dict.fromkeys(x for x in made if x in own and not x.startswith("_pytree__")):
        yield from _within(name, own[name])


def _within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nnx.Pytree) or not isinstance(value, Mapping | list | tuple):
        yield name, value
        return
    keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
    for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value):
        yield from _within(dotted(name, str(key)), item)


@common.forgiving
def _settings(layer: Any) -> common.Settings:
    if isinstance(layer, nnx.Conv):
        return _conv_settings(layer) | _rare_conv_settings(layer)
    if isinstance(layer, nnx.ConvTranspose):
        return _conv_transpose_settings(layer) | _rare_conv_settings(layer)
    if isinstance(layer, nnx.Embed):
        return common.embedding()
    if isinstance(layer, nnx.BatchNorm):
        return common.batch_norm(layer.epsilon, kept=layer.momentum)
    if isinstance(layer, nnx.LayerNorm):
        axes = common.statistics_axes(layer.reduction_axes, layer.feature_axes)
        return common.layer_norm(layer.epsilon) | axes
    if isinstance(layer, nnx.GroupNorm):
        return common.group_norm(layer.epsilon, layer.num_groups)
    if isinstance(layer, nnx.InstanceNorm):
        return common.group_norm(layer.epsilon, layer.num_features)
    if isinstance(layer, nnx.RMSNorm):
        axes = common.statistics_axes(layer.reduction_axes, layer.feature_axes)
        return common.norm(layer.epsilon) | axes
    if isinstance(layer, nnx.MultiHeadAttention):
        return common.attention(layer.num_heads)
    if not (cells := flax_anatomies.cells(layer)):
        return {}
    cell = cells[0][2]
    functions = cell.activation_fn, getattr(cell, "gate_fn", None)
    activation, gates = (getattr(each, "__name__", type(each).__name__) for each in functions)
    if getattr(cell, "residual", False):
        activation += " with a residual"
    found = common.cell(flax_anatomies.kind_of(cell) or "", activation, gates)
    if isinstance(layer, nnx.Bidirectional):
        merge = getattr(layer.merge_fn, "__name__", "").replace("_concatenate", "concat")
        return found | common.direction(True, merge=merge)
    return found | common.direction(False, layer.reverse) if isinstance(layer, nnx.RNN) else found


def _conv_settings(layer: Any) -> common.Settings:
    window = layer.kernel_size, layer.strides or 1, layer.kernel_dilation or 1
    padding, mode = layer.padding, "zeros"
    if padding == "CAUSAL":
        padding = [(common.spans_of(window[0], window[2])[0] - 1, 0)]
    elif isinstance(padding, str) and padding in _PADDING_MODES:
        mode = _PADDING_MODES[padding]
        padding = [((x - 1) // 2, x // 2) for x in common.spans_of(window[0], window[2])]
    return common.conv(*window, layer.feature_group_count, _in_a_row(padding), mode)


def _rare_conv_settings(layer: Any) -> common.Settings:
    found: common.Settings = {} if layer.mask is None else {"mask": True}
    gaps = np.ravel(getattr(layer, "input_dilation", None) or 1).tolist()
    return found if set(gaps) == {1} else found | {"input_dilation": gaps}


def _conv_transpose_settings(layer: Any) -> common.Settings:
    """Flax's padding is added to the spread input, where others' is cut from the full output."""
    window = layer.kernel_size, layer.strides or 1, layer.kernel_dilation or 1
    if isinstance(layer.padding, str):
        return common.conv_transpose(*window, 1, layer.padding, None)
    found = common.conv_transpose(*window, 1, _in_a_row(layer.padding), 0)
    pairs = zip(common.spans_of(window[0], window[2]), found["padding"])
    return found | {"padding": [[span - 1 - x for x in pair] for span, pair in pairs]}


def _in_a_row(padding: Any) -> Any:
    if isinstance(padding, str | int):
        return padding
    return [size for x in padding for size in ((x, x) if isinstance(x, int) else x)]
