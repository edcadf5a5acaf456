"""Small slots on the host, as state dicts and files hold them. NumPy has bfloat16 as its bits."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

import numpy as np

from tlx_optim.ir import blocks
from tlx_optim.ir.slots import SCALES, StoredSlot

#: For each small dtype, that of the array which holds it.
HELD_AS = {"bfloat16": "uint16", "int8": "int8", "uint8": "uint8"}
#: Marks an array as the bits of bfloat16 values, for a framework that has no such NumPy dtype.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


@cache
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out anew on each call, in Python."""
    return dtype.name


def bits_of_bfloat16(values: np.ndarray) -> np.ndarray:
    """The upper halves of float32 `values`, which have been rounded to bfloat16."""
    bits = np.empty_like(values, np.uint16)
    np.right_shift(values.view(np.uint32), 16, out=bits, casting="unsafe")
    return bits


def from_bits(bits: np.ndarray) -> np.ndarray:
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def unpacked(array: np.ndarray, scales: Callable[[], np.ndarray]) -> np.ndarray:
    """The values of a slot, however it is held. Only codes need their `scales`."""
    if dtype_name(array.dtype) in blocks.TOP_CODES:
        return blocks.unpack(array, scales())
    return from_bits(array) if dtype_name(array.dtype) == HELD_AS["bfloat16"] else array


def packed(
    name: str, values: np.ndarray, wanted: Mapping[str, StoredSlot]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the arrays to write for one slot, by name: its values, or codes and scales."""
    if name + SCALES not in wanted:
        yield name, values
        return
    wide = np.asarray(values, wanted[name + SCALES].dtype)
    yield from zip((name, name + SCALES), blocks.pack(wide, wanted[name].dtype))
