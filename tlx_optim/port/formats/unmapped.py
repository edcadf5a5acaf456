"""Read parts of a large file without mapping it.

A process that touches a mapped page after the file has been cut short dies of SIGBUS.
"""

import os
from typing import BinaryIO

import numpy as np

from tlx_optim.port.files.stored import Refusal

CHANGED = "it changed while it was being read. Wait until it is written, and load again"


def read_at(stream: BinaryIO, start: int, size: int) -> np.ndarray:
    """Returns `size` bytes from `start` on, in an array that can be written."""
    data = np.empty(size, np.uint8)
    stream.seek(start)
    if stream.readinto(data) != size:  # type: ignore[attr-defined]
        raise Refusal(CHANGED)
    return data


def version_of(stream: BinaryIO) -> tuple[int, int]:
    """Returns the size and the time of an open file, which change when it is written to."""
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns
