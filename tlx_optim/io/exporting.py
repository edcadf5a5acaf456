"""`export`."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from tlx_optim.checkpoint.contents import contents_of
from tlx_optim.checkpoint.metadata import tensor_key
from tlx_optim.common.aliases import WeightSource
from tlx_optim.layers.layout import Layout
from tlx_optim.port.allow import check_allowed, checked_allow
from tlx_optim.port.files import writing
from tlx_optim.port.files.reading import failing_as
from tlx_optim.port.files.stored import WeightFile


def export(
    path: str | os.PathLike[str],
    model: WeightSource,
    *,
    to: str | None = None,
    layouts: Mapping[str, Layout] | None = None,
    allow: Collection[str] | None = None,
) -> None:
    """Writes a model's weights for a framework's own loader, which then needs no tlx_optim.

    In a distributed run every process calls this, and the first one writes.

    Args:
        path: The file to write. Its extension gives the format: .pt, .pth or .bin for PyTorch,
            .pdparams for Paddle, .ckpt for MindSpore, or .safetensors. One that is there stays
            whole until the new one is complete.
        model: A framework's model, or a dict of name to weight.
        to: The framework whose names and layouts a .safetensors file gets; by default the model's.
            A Keras or Flax model needs it.
        layouts: For another framework than the model's, maps patterns of tensor names to the
            `Layout` in which to write them, as for `save`.
        allow: The differences that you mean, such as `["tied"]`. Each error that one of them lifts
            names its word.

    Raises:
        ValueError: If the file may not give the same model in the other framework. Nothing is
            written then.

    Example:
        >>> import torch, tlx_optim
        >>> model = torch.nn.Linear(3, 2)
        >>> tlx_optim.export("model.safetensors", model, to="paddle")
        >>> from safetensors.numpy import load_file
        >>> load_file("model.safetensors")["weight"].shape  # Paddle holds it as (in, out).
        (3, 2)
    """
    path, allow, contents = Path(path), checked_allow(allow), contents_of(model, layouts)
    backend = contents.backend
    with failing_as(f"cannot export to {str(path)!r}"):
        if contents.container == "list":
            raise ValueError("the weights are in a list, and have no names")
        target = writing.target_of(path, to, contents.framework)
        if layouts and (target == contents.framework or contents.container != "model"):
            raise ValueError("layouts= is only for a model that goes to another framework")
        # Every process reads all tensors now, since a sharded one is gathered from all of them.
        arrays = {tensor_key(entry.name): contents.read(entry).view for entry in contents.entries}
        file = writing.with_layers(WeightFile(contents.metadata(), arrays), target)
        mapping = writing.mapping_for(file, target)
        check_allowed(mapping.risks, allow)
    try:
        if backend.is_chief():
            writing.write(path, mapping, file, target)
    finally:
        backend.barrier()
