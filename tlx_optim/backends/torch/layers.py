"""What PyTorch's modules hold. Their axis orders are the checkpoint's."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from tlx_optim.backends.parts import Models
from tlx_optim.backends.torch import shards
from tlx_optim.model.description import AFFINE, RUNNING, KnownLayer, ModelTensor

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Where torch.compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class TorchModels(Models):
    model_type = nn.Module
    known_layers = [
        (nn.Linear, KnownLayer("dense")),
        ((nn.Conv1d, nn.Conv2d, nn.Conv3d), KnownLayer("conv")),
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
            yield ("" if parallel or name in _WRAPPED else name), child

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
