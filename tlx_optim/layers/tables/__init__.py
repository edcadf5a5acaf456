"""What each framework's layers hold, as data. No table imports its framework.

One table serves live models, the optimizer, the check of settings, and the reading and writing of
the framework's own files. To add a built-in layer, add a `Row` to each table that has it.
"""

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
#: The tables of the layers that each framework's own files can hold.
OF_FILES = {
    "torch": [torch.TORCH],
    "jittor": [jittor.JITTOR],
    "mindspore": [mindspore.MINDSPORE],
    "paddle": [paddle.PADDLE],
    "tensorflow": [keras.KERAS, tensorlayerx.TENSORLAYERX],
    "jax": [flax.FLAX, linen.LINEN, _FLAX_TRANSPOSED],
    "mlx": [mlx.MLX],
}


def file_rows(*frameworks: str) -> list[Row]:
    """Returns the rows by which the files of these frameworks are read and written."""
    tables = [table for name in frameworks for table in OF_FILES.get(name, ())]
    return [row for table in tables for row in table.file_rows()]
