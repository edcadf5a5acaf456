"""What decides a layer's function besides its tensors, in terms that no framework owns.

Only the keys that both layers have are compared, so a default is stated and not left out. The keys
of `RARE` are the exception.
docs/layers.md lists the keys.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec

Settings = dict[str, Any]
Arguments = ParamSpec("Arguments")
#: Only a few layers have these. For any other layer that has settings, each counts as None.
RARE = ("axes", "input_dilation", "mask")


def forgiving(read: Callable[Arguments, Settings]) -> Callable[Arguments, Settings]:
    """A subclass may drop or redefine any attribute, and must still be saved."""

    @wraps(read)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Settings:
        try:
            return read(*args, **kwargs)
        except (AttributeError, LookupError, TypeError, ValueError):
            return {}

    return guarded


def norm(eps: float) -> Settings:
    return {"eps": float(eps)}


def layer_norm(eps: float, rms_scaling: bool = False) -> Settings:
    return norm(eps) | {"rms_scaling": bool(rms_scaling)}


def statistics_axes(of_statistics: Any, of_weight: Any) -> Settings:
    """For a norm that may take its statistics over other axes than those of its weight."""
    ours, theirs = (sorted(_each(axes, 1)) for axes in (of_statistics, of_weight))
    return {} if ours == theirs else {"axes": ours}


def embedding(
    words: int = 0, padding_idx: int | None = None, max_norm: float | None = None, p: float = 2
) -> Settings:
    return {
        "padding_idx": None if padding_idx is None else int(padding_idx) % words,
        "max_norm": None if max_norm is None else [float(max_norm), float(p)],
    }


def group_norm(eps: float, groups: int) -> Settings:
    return norm(eps) | {"groups": int(groups)}


def batch_norm(eps: float, *, kept: float | None = None, taken: float | None = None) -> Settings:
    """Give the share `kept` of the old statistics or `taken` of the new; neither, for a mean."""
    kept = kept if taken is None else 1 - taken
    return norm(eps) | {"momentum": None if kept is None else round(float(kept), 12)}


def attention(heads: int, zero_attention: bool = False, window: int | None = None) -> Settings:
    return {"heads": int(heads), "zero_attention": bool(zero_attention), "window": window}


def cell(
    kind: str, activation: str = "tanh", gates: str = "sigmoid", reset_after: bool = True
) -> Settings:
    found: Settings = {"activation": str(activation)}
    if kind != "rnn":
        found["recurrent_activation"] = gates
    if kind == "gru":
        found["reset_after"] = bool(reset_after)
    return found


def direction(both: bool, backward: bool = False, merge: str | None = "concat") -> Settings:
    if both:
        return {"direction": "both", "merge": merge}
    return {"direction": "backward" if backward else "forward"}


def conv(
    kernel: Sequence[int],
    stride: Any,
    dilation: Any,
    groups: int,
    padding: Any,
    mode: str = "zeros",
) -> Settings:
    """`padding` is "same", "valid", one number, one for each axis, or two for each in a row."""
    found, spans = _window(kernel, stride, dilation, groups)
    if not _is_same(padding):
        padding = _pairs(padding, len(spans))
    elif all(1 in pair for pair in zip(spans, found["stride"])):
        padding = [[(span - 1) // 2, span // 2] for span in spans]
    else:
        padding = "same"  # It depends on the size of the input.
    pads = padding == "same" or any(map(any, padding))
    return found | {"padding": padding} | ({"padding_mode": str(mode)} if pads else {})


def conv_transpose(
    kernel: Sequence[int], stride: Any, dilation: Any, groups: int, padding: Any, extra: Any
) -> Settings:
    """The padding is what is cut from each end of the full output, net of the output padding.

    That is `extra`. With None, the output is at least `stride` times the input, as in Keras.
    """
    found, spans = _window(kernel, stride, dilation, groups)
    rank, cuts = len(spans), []
    for axis, (span, step) in enumerate(zip(spans, found["stride"])):
        added = max(step - span, 0) if extra is None else _each(extra, rank)[axis]
        if _is_same(padding):
            total = span - step if extra is None else span - span % 2 - added
            cuts.append([before := max(total, 0) // 2, total - before])
        else:
            before, after = _pairs(padding, rank)[axis]
            cuts.append([before, after - added])
    return found | {"padding": cuts}


def torch_style_conv(layer: Any, transposed: bool) -> Settings:
    """For the layers that name their attributes as PyTorch does."""
    given = layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.padding
    if transposed:
        return conv_transpose(*given, layer.output_padding)
    return conv(*given, getattr(layer, "padding_mode", "zeros"))


def _window(
    kernel: Sequence[int], stride: Any, dilation: Any, groups: int
) -> tuple[Settings, list[int]]:
    """The settings but for padding, and how much of the input the kernel spans on each axis."""
    stride, dilation = _each(stride, len(kernel)), _each(dilation, len(kernel))
    found = {"stride": stride, "dilation": dilation, "groups": int(groups)}
    return found, spans_of(kernel, dilation)


def spans_of(kernel: Sequence[int], dilation: Any) -> list[int]:
    gaps = _each(dilation, len(kernel))
    return [(int(size) - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]


def _is_same(padding: Any) -> bool:
    return isinstance(padding, str) and padding.lower() == "same"


def _each(value: Any, rank: int) -> list[int]:
    values = [int(value)] if isinstance(value, Integral) else list(map(int, value))
    return values * rank if len(values) == 1 else values


def _pairs(padding: Any, rank: int) -> list[list[int]]:
    sizes = _each(0 if isinstance(padding, str) else padding, rank)
    if len(sizes) == 2 * rank:
        return [sizes[start : start + 2] for start in range(0, 2 * rank, 2)]
    return [[size, size] for size in sizes]
