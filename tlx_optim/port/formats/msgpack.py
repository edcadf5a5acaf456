"""Flax's msgpack files, by way of Flax itself."""

import re
from pathlib import Path

import numpy as np

from tlx_optim.port.files import trees
from tlx_optim.port.files.stored import Refusal, Stored, in_memory

#: A map that is not empty, and its first key: a string or a small number.
_START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\x00-\x09\xa1-\xbf\xd9]", re.S)


def starts_like(start: bytes) -> bool:
    return bool(_START.match(start))


def read(path: Path) -> Stored:
    try:
        from flax.serialization import msgpack_restore
    except ImportError as error:
        raise Refusal(f"Flax's format needs Flax: pip install flax ({error})") from None

    def array(leaf: object) -> object:
        return in_memory(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf

    arrays, warnings = trees.weights_of(msgpack_restore(path.read_bytes()), array)
    return Stored("Flax msgpack", arrays, "jax", is_ordered=False, warnings=warnings)
