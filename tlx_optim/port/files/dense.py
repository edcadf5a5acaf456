"""Which way round a file holds a dense weight.

transformers' `Conv1D` is a dense layer that holds (in, out) among others that hold (out, in). In
its Flax models, both are the other way round.
"""

import re
from collections.abc import Mapping

from tlx_optim.layers.roles import dotted
from tlx_optim.port.files.keys import split
from tlx_optim.port.files.stored import Array

_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")
#: What published models call an `nn.Linear`, and a position in a `Sequential`.
_LINEAR_NAMES = re.compile(
    r"\d*|(fc|lin|linear|dense|layer|hidden)_?\d*|query|key|value|[qkvo]|(to_|w_?)(out|[qkvo])"
    r"|out(put)?|\w+_(proj|lin)|projection|\w*(head|classifier)|pooler|pre_logits",
    re.I,
)


def orientation(weight: Array, bias: Array | None) -> bool | None:
    """Returns whether a matrix is (in, out), by its bias's length. None if that cannot tell."""
    if bias is None or len(weight.shape) != 2 or len(bias.shape) != 1:
        return None
    rows, columns = (size == bias.shape[0] for size in weight.shape)
    return None if rows == columns else columns


class Orientations:
    """Judges a square matrix, in a file like PyTorch's, by its name and by the other layers."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        #: The orientations that biases show, for layers with and without the names of a `Conv1D`.
        self._seen: dict[bool, set[bool | None]] = {False: set(), True: set()}
        for key, array in arrays.items():
            layer, attribute = split(key)
            if attribute in ("weight", "in_proj_weight", "kernel"):
                bias = arrays.get(re.sub("(weight|kernel)$", "bias", key))
                self._seen[_has_conv1d_name(layer)].add(orientation(array, bias))

    @property
    def has_outputs_first(self) -> bool:
        """Whether a bias shows that some layer without such a name holds (out, in)."""
        return False in self._seen[False]

    def is_outputs_first_conv1d(self, layer: str) -> bool:
        """Whether a layer is named like a `Conv1D`, and the others so named hold (out, in)."""
        return _has_conv1d_name(layer) and self._seen[True] - {None} == {False}

    def of_square(self, layer: str, is_stated: bool) -> tuple[bool, bool]:
        """Returns whether a layer's square weight is (in, out), and whether the file supports that.

        `is_stated` says that the user, or our own checkpoint, has named the file's framework.
        """
        is_named_conv1d = _has_conv1d_name(layer)
        seen = self._seen[is_named_conv1d] - {None}
        if len(seen) == 1 and (is_named_conv1d or True in seen):
            return seen == {True}, True
        # A model that has a Conv1D may have another under any name.
        if is_named_conv1d or True in seen | self._seen[True]:
            return is_named_conv1d, False
        parent, name = split(layer)
        if _LINEAR_NAMES.fullmatch(name) or dotted(parent, "qkv.weight") in self._arrays:
            return False, True
        return False, is_stated and not re.search("proj|conv", name, re.I)


def _has_conv1d_name(layer: str) -> bool:
    return split(layer)[1] in _CONV1D_NAMES
