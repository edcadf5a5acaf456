"""What each framework's layers hold, as data. No table imports its framework.

One table serves live models, the optimizer, the check of settings, and the reading and writing of
the framework's own files. To add a built-in layer, add a `Row` to each table that has it.
"""

from tlx_optim.layers.table import Row
from tlx_optim.layers.tables import jittor, keras, mindspore, paddle, tensorlayerx, torch

#: The tables of the layers that each framework's own files can hold.
OF_FILES = {
    "torch": [torch.TORCH],
    "jittor": [jittor.JITTOR],
    "mindspore": [mindspore.MINDSPORE],
    "paddle": [paddle.PADDLE],
    "tensorflow": [keras.KERAS, tensorlayerx.TENSORLAYERX],
}


def file_rows(*frameworks: str) -> list[Row]:
    """Returns the rows by which the files of these frameworks are read and written."""
    tables = [table for name in frameworks for table in OF_FILES.get(name, ())]
    return [row for table in tables for row in table.file_rows()]
