"""Which way round a file holds a dense weight.

transformers' `Conv1D` is a dense layer that holds (in, out) among others that hold (out, in).
"""

from collections.abc import Mapping

from tlx_optim.interop.files.keys import split
from tlx_optim.interop.files.stored import Array

_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")


def orientation(weight: Array, bias: Array | None) -> bool | None:
    """Whether its bias shows that a matrix is (in, out). None if it shows nothing."""
    if bias is None or len(weight.shape) != 2 or len(bias.shape) != 1:
        return None
    rows, columns = (size == bias.shape[0] for size in weight.shape)
    return None if rows == columns else columns


class Orientations:
    """In a file of PyTorch's layouts, a square matrix goes by the layers named like it."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._seen: dict[bool, set[bool | None]] = {False: set(), True: set()}
        for key, array in arrays.items():
            layer, attribute = split(key)
            if attribute in ("weight", "in_proj_weight"):
                bias = arrays.get(key.removesuffix("weight") + "bias")
                self._seen[_has_conv1d_name(layer)].add(orientation(array, bias))

    @property
    def has_outputs_first(self) -> bool:
        return False in self._seen[False]

    def of_square(self, layer: str) -> tuple[bool, bool]:
        """Whether it is (in, out), and whether the file gives a reason to think so."""
        is_named_conv1d = _has_conv1d_name(layer)
        seen = self._seen[is_named_conv1d] - {None}
        if len(seen) != 1:
            return is_named_conv1d, False
        is_transposed = bool(*seen)
        # A model that has a Conv1D may have another under any name.
        return is_transposed, is_transposed or True not in self._seen[True]


def _has_conv1d_name(layer: str) -> bool:
    return split(layer)[1] in _CONV1D_NAMES
