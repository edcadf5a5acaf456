"""A quantized layer holds packed codes, which mean nothing to any other layer."""

from collections.abc import Collection, Sequence

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed


def check_quantized(file: Metadata, model: Metadata, skipped: Sequence[Collection[str]]) -> None:
    """Raises a ValueError for a side's quantized layers, unless the other has their like."""
    sides = ("the model's", model, skipped[1], file), ("the file's", file, skipped[0], model)
    for whose, own, left_out, other in sides:
        has_no_layers = other.is_foreign or other.container != "model"
        alike = [x for x in other.entries if has_no_layers or "quantization" in x.settings]
        refuse_quantized(whose, [x for x in own.entries if x.name not in left_out], alike)


def refuse_quantized(whose: str, entries: Sequence[Entry], alike: Sequence[Entry] = ()) -> None:
    """Raises a ValueError that names the quantized layers whose codes none of `alike` can hold."""
    held = {(x.model_shape, x.dtype) for x in alike}
    codes = [x for x in entries if "quantization" in x.settings and x.role == "weight"]
    if refused := [x for x in codes if (x.model_shape, x.dtype) not in held]:
        types = ", ".join(dict.fromkeys(x.layer_type for x in refused))
        raise ValueError(
            f"{whose} {listed([x.layer or x.name for x in refused])} are quantized ({types}), so "
            "they take and give weights only as layers that are quantized alike. Port the model "
            "in floats and quantize it afterwards. mlx_lm.utils.dequantize_model(model) turns a "
            "quantized MLX model back into floats"
        )
