"""What PyTorch's modules hold. Their axis orders are the checkpoint's."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from tlx_optim.backends.torch import anatomies, shards
from tlx_optim.common import versions
from tlx_optim.interface.models import After, Before, Models
from tlx_optim.layers import layer_settings as common
from tlx_optim.layers.anatomies import TORCH_WRAPPED
from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.roles import AFFINE, RUNNING, Anatomy, KnownLayer
from tlx_optim.layers.view import View

_CONV = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class TorchModels(Models):
    model_type = nn.Module
    chain_type = nn.Sequential
    attention_types = nn.MultiheadAttention
    known_layers = [
        (nn.Linear, KnownLayer("dense")),
        (_CONV, KnownLayer("conv")),
        (_TRANSPOSED, KnownLayer("conv_transpose")),
        ((nn.Embedding, nn.EmbeddingBag), KnownLayer("embedding")),
        (_BATCH_NORMS, KnownLayer("batch_norm", AFFINE | RUNNING)),
        (nn.LayerNorm, KnownLayer("layer_norm")),
        (nn.GroupNorm, KnownLayer("group_norm")),
    ]

    def describe(self, model: Any) -> list[ModelTensor]:
        shards.reshard(model)
        return super().describe(model)

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        parallel = isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel)
        for name, child in layer.named_children():
            yield ("" if parallel or name in TORCH_WRAPPED else name), child

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        for name, parameter in layer.named_parameters(recurse=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"{type(layer).__name__} has no weights yet: call the model on a batch first"
                )
            yield name, parameter, False
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:
                yield name, buffer, True

    def why_empty(self, tensor: Any) -> str | None:
        if not tensor.is_meta:
            return None
        return (
            'is on the meta device, which holds no values. Call model.to_empty(device="cpu") '
            "first. Then tie any tied weights again, and fill any buffers that are not persistent"
        )

    def dissect(self, layer: Any) -> Anatomy | None:
        return anatomies.dissect(layer)

    def views(self, model: Any, described: Sequence[ModelTensor]) -> dict[str, View]:
        views = super().views(model, described)
        fused = filter(anatomies.is_fused_attention, described)
        return views | {item.name: views[item.name].split(3) for item in fused}

    def output_layers(self, layers: Mapping[str, Any]) -> list[str]:
        heads = set(map(id, anatomies.output_embeddings(layers.values())))
        return [name for name, layer in layers.items() if id(layer) in heads]

    def buffers(self, model: Any) -> list[tuple[Any, str, Any]]:
        return [(x, *each) for x in model.modules() for each in x.named_buffers(recurse=False)]

    def settings(self, layer: Any) -> common.Settings:
        return _settings(layer) | anatomies.weight_norm_settings(layer)

    @contextmanager
    def probing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # The fast path of a transformer layer calls none of its sublayers.
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:  # Or nothing is compiled, and its import is slow.
                stack.enter_context(_uncompiled())
            stack.enter_context(_without_tf32())
            yield

    @contextmanager
    def watching(self, layer: Any, before: Before, after: After) -> Iterator[None]:
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError("a probe cannot see into TorchScript: use the model it was made from")

        def enter(_: Any, args: Any, kwargs: Any) -> None:
            before(self.inputs(layer, args, kwargs))
            torch.clear_autocast_cache()  # It holds casts of the weights as they were.

        def leave(_: Any, args: Any, output: Any) -> None:
            after(output)

        # First, since a hook such as `weight_norm`'s derives the weight from what `before` writes.
        with (
            layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
            layer.register_forward_hook(leave),
        ):
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 factors to TF32 by default, which a probe would take for a mistake."""
    cudnn = torch.backends.cudnn
    # Importing torch's test helpers locks these switches. `cudnn.flags` unlocks them like this.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")(), ExitStack() as stack:
        try:
            switches: list[tuple[Any, str, Any]] = [(cudnn, "allow_tf32", False)] * cudnn.allow_tf32
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # Those cannot be read once the switches of torch 2.9 have been used.
            owners = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
            switches = [(owner, "fp32_precision", "ieee") for owner in owners]
        for owner, name, off in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, off)
        yield


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code calls no hook that was added later."""
    if versions.is_at_least("torch", "2.6"):
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        _refuse_compiled_code()
        yield
        _refuse_compiled_code()


def _refuse_compiled_code() -> None:
    if torch._dynamo.convert_frame.output_codes.seen:
        versions.require(
            "a probe in a process that runs torch.compile",
            "torch",
            "2.6",
            "probe the model uncompiled, after torch.compiler.reset()",
        )


@common.forgiving
def _settings(layer: Any) -> common.Settings:
    if isinstance(layer, _CONV + _TRANSPOSED):
        return common.torch_style_conv(layer, isinstance(layer, _TRANSPOSED))
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        given = layer.num_embeddings, layer.padding_idx, layer.max_norm, layer.norm_type
        is_bag = isinstance(layer, nn.EmbeddingBag)
        return common.embedding(*given) | ({"mode": layer.mode} if is_bag else {})
    if isinstance(layer, _BATCH_NORMS):
        return common.batch_norm(layer.eps, taken=layer.momentum)
    if isinstance(layer, nn.LayerNorm):
        return common.layer_norm(layer.eps)
    if isinstance(layer, nn.GroupNorm):
        return common.group_norm(layer.eps, layer.num_groups)
    if isinstance(layer, anatomies.INSTANCE_NORMS):
        running = common.batch_norm(layer.eps, taken=layer.momentum)
        found = common.group_norm(layer.eps, layer.num_features)
        return found | running if layer.track_running_stats else found
    if isinstance(layer, nn.RMSNorm):
        computed_in = torch.promote_types(layer.weight.dtype, torch.float32)
        return common.norm(torch.finfo(computed_in).eps if layer.eps is None else layer.eps)
    if isinstance(layer, nn.MultiheadAttention):
        return common.attention(layer.num_heads, layer.add_zero_attn)
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        found = common.cell(anatomies.recurrent_kind(layer), getattr(layer, "nonlinearity", "tanh"))
        is_cell = isinstance(layer, nn.RNNCellBase)
        return found if is_cell else found | common.direction(layer.bidirectional)
    eps = anatomies.borrowed_rms_eps(layer)
    return {} if eps is None else common.norm(eps)
