"""A layer's settings: what decides its function besides its tensors.

Each function here returns settings in terms that no framework owns, and docs/layers.md lists the
keys. `load` compares only the keys that both layers have, so a default is stated, not left out.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

#: A framework's layer or model.
Layer: TypeAlias = Any
#: JSON values, by the name of the setting.
Settings: TypeAlias = dict[str, Any]
#: One number for all spatial axes, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
#: "same", "valid", a `PerAxis`, or the two ends of each axis in a row.
Padding: TypeAlias = str | PerAxis
#: A convolution's kernel size, stride and dilation.
Window: TypeAlias = tuple[Sequence[int], PerAxis, PerAxis]

#: Only a few layers have these. For any other layer that has settings, each counts as None.
RARE = ("axes", "input_dilation", "mask", "interleaved_groups", "batch_norm_mode")


def norm(layer: Layer) -> Settings:
    """Reads the epsilon of a norm, under either of its two usual names."""
    return {"eps": float(layer.eps if hasattr(layer, "eps") else layer.epsilon)}


def layer_norm(layer: Layer) -> Settings:
    """Only Keras has `rms_scaling`, with which a layer norm does not subtract the mean."""
    return norm(layer) | {"rms_scaling": bool(getattr(layer, "rms_scaling", False))}


def group_norm(layer: Layer) -> Settings:
    groups = layer.num_groups if hasattr(layer, "num_groups") else layer.groups
    return norm(layer) | {"groups": int(groups)}


def instance_norm(layer: Layer) -> Settings:
    return norm(layer) | {"groups": int(layer.num_features)}


def keeping_batch_norm(layer: Layer) -> Settings:
    """For a batch norm whose `momentum` is the share of the old statistics that it keeps."""
    return norm(layer) | {"momentum": round(float(layer.momentum), 12)}


def taking_batch_norm(layer: Layer) -> Settings:
    """For one whose `momentum` is the share that it takes of the new, or None for a plain mean."""
    kept = None if layer.momentum is None else round(1 - float(layer.momentum), 12)
    return norm(layer) | {"momentum": kept}


def statistics_axes(of_statistics: PerAxis, of_weight: PerAxis) -> Settings:
    """For a norm that may take its statistics over other axes than those of its weight."""
    axes = sorted(_each(of_statistics, 1))
    return {} if axes == sorted(_each(of_weight, 1)) else {"axes": axes}


def plain_embedding(layer: Layer) -> Settings:
    """For an embedding that trains every row, and limits the norm of none."""
    return {"padding_idx": None, "max_norm": None}


def embedding(layer: Layer) -> Settings:
    """For an embedding with PyTorch's `padding_idx` and `max_norm`."""
    row, most = layer.padding_idx, getattr(layer, "max_norm", None)
    if row is not None and row < 0:
        row += layer.weight.shape[0]
    return {
        "padding_idx": None if row is None else int(row),
        "max_norm": None if most is None else [float(most), float(layer.norm_type)],
    }


def attention(layer: Layer) -> Settings:
    heads = layer.num_query_heads if hasattr(layer, "num_query_heads") else layer.num_heads
    has_zeros, window = (
        getattr(layer, "add_zero_attn", False),
        getattr(layer, "sliding_window", None),
    )
    return {"heads": int(heads), "zero_attention": bool(has_zeros), "window": window}


def cell(
    kind: str, activation: object = "tanh", gates: object = "sigmoid", reset_after: bool = True
) -> Settings:
    """`activation` and `gates` are functions or their names."""
    found: Settings = {"activation": name_of(activation)}
    if kind != "rnn":
        found["recurrent_activation"] = name_of(gates)
    if kind == "gru":
        found["reset_after"] = bool(reset_after)
    return found


def name_of(function: object) -> str:
    """Returns the name of a function, or the class of a callable object."""
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def direction(both: bool, backward: bool = False, merge: str | None = "concat") -> Settings:
    """For a recurrent layer. `merge` is how the outputs of `both` directions are combined."""
    if both:
        return {"direction": "both", "merge": merge}
    return {"direction": "backward" if backward else "forward"}


def conv(window: Window, groups: int, padding: Padding, mode: str = "zeros") -> Settings:
    found, spans = _window(window, groups), spans_of(window)
    pairs: str | list[list[int]] = "same"  # With a stride, it depends on the size of the input.
    if not is_same(padding):
        pairs = _pairs(padding, len(spans))
    elif all(1 in pair for pair in zip(spans, found["stride"])):
        pairs = [[(span - 1) // 2, span // 2] for span in spans]
    pads = pairs == "same" or any(map(any, pairs))
    return found | {"padding": pairs} | ({"padding_mode": str(mode)} if pads else {})


def conv_transpose(
    window: Window, groups: int, padding: Padding, output_padding: PerAxis | None
) -> Settings:
    """The padding is what is cut from each end of the full output, net of the output padding.

    With an `output_padding` of None, the output is at least `stride` times the input, as in Keras.
    """
    found, spans = _window(window, groups), spans_of(window)
    rank, cuts = len(spans), []
    for axis, (span, step) in enumerate(zip(spans, found["stride"])):
        added = max(step - span, 0) if output_padding is None else _each(output_padding, rank)[axis]
        if is_same(padding):
            total = span - step if output_padding is None else span - span % 2 - added
            before = max(total, 0) // 2
            cuts.append([before, total - before])
        else:
            before, after = _pairs(padding, rank)[axis]
            cuts.append([before, after - added])
    return found | {"padding": cuts}


def spans_of(window: Window) -> list[int]:
    """Returns how much of the input a kernel spans along each axis."""
    kernel, _, dilation = window
    gaps = _each(dilation, len(kernel))
    return [(int(size) - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]


def is_same(padding: Padding) -> bool:
    return isinstance(padding, str) and padding.lower() == "same"


def _window(window: Window, groups: int) -> Settings:
    stride, dilation = (_each(sizes, len(window[0])) for sizes in window[1:])
    return {"stride": stride, "dilation": dilation, "groups": int(groups)}


def _each(value: Any, rank: int) -> list[int]:
    values = [int(value)] if isinstance(value, Integral) else list(map(int, value))
    return values * rank if len(values) == 1 else values


def _pairs(padding: Padding, rank: int) -> list[list[int]]:
    sizes = _each(0 if isinstance(padding, str) else padding, rank)
    if len(sizes) == 2 * rank:
        return [sizes[start : start + 2] for start in range(0, 2 * rank, 2)]
    return [[size, size] for size in sizes]
