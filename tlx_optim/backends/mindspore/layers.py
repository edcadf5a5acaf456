"""What MindSpore's cells hold, and in which axis order, for both `nn` and `mint.nn`."""

from collections.abc import Iterator
from typing import Any

from mindspore import Parameter, mint, nn

from tlx_optim.backends.parts import Models
from tlx_optim.model.description import (
    AFFINE,
    BIAS,
    MEAN,
    RUNNING,
    VARIANCE,
    WEIGHT,
    KnownLayer,
    Role,
)


def _types(module: Any, names: str) -> tuple[type, ...]:
    """The classes of `module` that this version has: `mint.nn` grows with each release."""
    return tuple(getattr(module, name) for name in names.split() if hasattr(module, name))


def _either(classic: str, newer: str = "") -> tuple[type, ...]:
    return _types(nn, classic) + _types(mint.nn, newer or classic)


_NORM = AFFINE | {"gamma": WEIGHT, "beta": BIAS}
_STATISTICS = {"moving_mean": MEAN, "moving_variance": VARIANCE} | RUNNING
_BATCH_NORMS = _either("BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm")
_TRANSPOSED = _either("Conv1dTranspose Conv2dTranspose Conv3dTranspose", "ConvTranspose2d")


class MindSporeModels(Models):
    model_type = nn.Cell
    known_layers = [
        (_either("Dense", "Linear"), KnownLayer("dense")),
        (_either("Conv1d Conv2d Conv3d"), KnownLayer("conv")),
        (_TRANSPOSED, KnownLayer("conv_transpose")),
        (_either("Embedding"), KnownLayer("embedding", AFFINE | {"embedding_table": WEIGHT})),
        (_BATCH_NORMS, KnownLayer("batch_norm", _NORM | _STATISTICS)),
        (_either("LayerNorm"), KnownLayer("layer_norm", _NORM)),
        (_either("GroupNorm"), KnownLayer("group_norm", _NORM)),
    ]

    def children(self, layer: Any) -> Iterator[tuple[str, Any]]:
        for name, child in layer.name_cells().items():
            # BatchNorm3d only wraps a BatchNorm2d.
            yield ("" if isinstance(layer, nn.BatchNorm3d) else name), child

    def tensors(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        # The members of a ParameterTuple are registered under generated names, a list's not at all.
        listed = {
            id(item): (f"{attribute}.{index}", item, False)
            for attribute, value in (vars(layer) | dict(layer._params_list)).items()
            if isinstance(value, tuple | list)
            for index, item in enumerate(value)
            if isinstance(item, Parameter)
        }
        for name, parameter in layer.parameters_and_names(expand=False):
            yield listed.pop(id(parameter), (name, parameter, False))
        yield from listed.values()
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:
                yield name, buffer, True

    def identify(self, layer: Any) -> KnownLayer | None:
        known = super().identify(layer)
        if known is None:
            return None
        if isinstance(layer, nn.Conv1d | nn.Conv1dTranspose):
            shape = layer.weight.shape  # These run as 2-D convolutions of height 1.
            weight = Role("weight", shape=(shape[0], shape[1], shape[-1]))
            return KnownLayer(known.kind, {"weight": weight, "bias": BIAS})
        if isinstance(layer, nn.Conv2d) and layer.data_format == "NHWC":
            weight = Role("weight", axes=(0, 3, 1, 2))
            return KnownLayer("conv", {"weight": weight, "bias": BIAS}, channels_last=True)
        return known
