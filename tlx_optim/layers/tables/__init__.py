"""What each framework's layers hold, as data. No table imports its framework.

One table serves live models, the optimizer, the check of settings, and the reading and writing of
the framework's own files. To add a built-in layer, add a `Row` to each table that has it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tlx_optim.layers.table import Row, Table
from tlx_optim.layers.tables import (
    flax,
    jittor,
    keras,
    linen,
    mindspore,
    mlx,
    paddle,
    tensorlayerx,
    torch,
)

#: A file does not show `transpose_kernel`, so it has a row for each value, the default first.
_FLAX_TRANSPOSED = Table(
    "",
    [
        Row("ConvTranspose", "conv_transpose", keras.CONV | {"kernel": kernel})
        for kernel in (flax.FLIPPED, keras.KERNEL)
    ],
)


class FileLayers(NamedTuple):
    """What one framework's own files can hold."""

    tables: Sequence[Table] = ()
    #: Whether a file's keys and shapes can prove that it is of this framework. If not, its format
    #: or the user must say so.
    is_recognized: bool = True
    #: Whether its feature maps usually have their channels last.
    is_channels_last: bool = False
    #: Whether its users write RMS norms of their own, which may scale by `1 + weight`.
    has_custom_norms: bool = False
    #: Whether a transposed convolution's kernel has the shape of a plain one's.
    hides_transposed: bool = False


_LIKE_FLAX = {"is_channels_last": True, "has_custom_norms": True, "hides_transposed": True}
OF_FILES = {
    "torch": FileLayers([torch.TORCH], has_custom_norms=True),
    "jittor": FileLayers([jittor.JITTOR]),
    "mindspore": FileLayers([mindspore.MINDSPORE]),
    "paddle": FileLayers([paddle.PADDLE]),
    "tensorflow": FileLayers([keras.KERAS, tensorlayerx.TENSORLAYERX], is_channels_last=True),
    "jax": FileLayers(
        [flax.FLAX, linen.LINEN, _FLAX_TRANSPOSED], is_recognized=False, **_LIKE_FLAX
    ),
    "mlx": FileLayers([mlx.MLX], is_recognized=False, **_LIKE_FLAX),
}


def file_layers(framework: str) -> FileLayers:
    return OF_FILES.get(framework, FileLayers())


def file_rows(*frameworks: str) -> list[Row]:
    """Returns the rows by which the files of these frameworks are read and written."""
    tables = [table for name in frameworks for table in file_layers(name).tables]
    return [row for table in tables for row in table.file_rows()]
