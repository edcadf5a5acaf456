"""MindSpore's .ckpt: protocol buffers of (name, (dims, type, bytes)), one after another.

Fields go by number. A record has its name (1) and its tensor (2), which has the three in turn.
MindSpore's own loader reads all of a file at once, and cannot be imported after Paddle.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from tlx_optim.checkpoint.container import decoded, encoded, encoding
from tlx_optim.port.files.stored import Array, Refusal, Stored, check_dtype
from tlx_optim.port.files.wrappers import left_behind
from tlx_optim.port.formats.unmapped import read_at

_SLICE = 512 * 2**20  # A larger tensor takes several records.
_MOST_FIELDS = 500_000
_CRC, _CRC_BYTES = b"crc_num", 10
#: A callback saves the optimizer's parameters among the model's.
_OF_TRAINING = re.compile(
    r"(moments?\d?|accum|accum_update|adam_[mv]|lamb_[mv]|mean_square|mean_grad|vhat|stat|linear"
    r"|exp_avg|exp_avg_sq)\.(?P<weight>.+)|global_step|learning_rate(_group_\d+)?|momentum"
    r"|beta[12]_power|(epoch|step)_num|(loss_)?scale_sense|loss_scale"
    r"|(current|last_overflow)_iterator_step"
)


def starts_like(start: bytes) -> bool:
    """Whether the first bytes of a file are those of a record."""
    return re.match(rb"\n[\x80-\xff]{0,5}[^\x80-\xff]\n(?s:.)+\x12", start) is not None


def read(path: Path, stack: ExitStack) -> Stored:
    stream = stack.enter_context(path.open("rb"))
    size, tail = stream.seek(0, os.SEEK_END), len(_CRC) + _CRC_BYTES

    def data(place: slice) -> bytes:
        return read_at(stream, place.start, place.stop - place.start).tobytes()

    ending = data(slice(max(size - tail, 0), size))
    has_crc = ending.startswith(_CRC)
    end = size - has_crc * tail
    records: dict[str, list[Any]] = defaultdict(list)
    for place in _fields(stream, slice(0, end))[1]:
        record = _fields(stream, place)
        records[data(record[1][0]).decode()] += [_fields(stream, x) for x in record[2]]

    def array(slices: list[slice], shape: tuple[int, ...], dtype: str) -> np.ndarray:
        flat = np.frombuffer(b"".join(map(data, slices)), encoding(dtype))
        return decoded(flat, dtype).reshape(shape)

    def check() -> None:
        if has_crc:
            crc = 0
            for start in range(0, end, 2**24):
                crc = crc32(data(slice(start, min(start + 2**24, end))), crc)
            if crc != int.from_bytes(ending[-_CRC_BYTES:], "big"):
                raise Refusal("it is damaged: it does not have its checksum")

    arrays, left = {}, of_training(records)
    for key, tensors in records.items():
        if key in left:
            continue
        dtype = data(tensors[0][2][0]).decode().lower() if tensors else "str"
        if dtype == "str":
            left[key] = None
            continue
        slices = [place for tensor in tensors for place in tensor[3]]
        length = sum(x.stop - x.start for x in slices)
        shape = () if tensors[0][1] == [0] and length else tuple(tensors[0][1])
        check_dtype(dtype)
        if length != math.prod(shape) * encoding(dtype).itemsize:
            raise Refusal(f"it is truncated or damaged: {key!r:.200} does not fill its shape")
        arrays[key] = Array(shape, dtype, partial(array, slices, shape, dtype))
    warnings = [left_behind(list(left))] if left else []
    return Stored("MindSpore checkpoint", arrays, "mindspore", warnings=warnings, check=check)


def of_training(keys: Collection[str]) -> dict[str, None]:
    """Returns the keys that belong to a training cell's optimizer, in their order."""
    # A model may have a layer called "linear" too, but only an optimizer has a step.
    return {
        found[0]: None
        for found in filter(None, map(_OF_TRAINING.fullmatch, keys))
        if found["weight"] is None or (found["weight"] in keys and "global_step" in keys)
    }


def _fields(stream: BinaryIO, within: slice) -> dict[int, list[Any]]:
    """Returns a message's values by field number: each an integer, or a slice of the file."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = within.start
    for _ in range(_MOST_FIELDS):
        if at == within.stop:
            return fields
        tag, at = _integer(stream, at)
        if tag >> 3 == 0:
            raise Refusal(
                f"it is damaged: its records end at byte {at - 1:,}, before the file does"
            )
        value, at = _integer(stream, at)
        if tag & 7 == 2:
            fields[tag >> 3].append(slice(at, at + value))
            at += value
        else:
            fields[tag >> 3].append(value)
        if tag & 7 not in (0, 2) or at > within.stop:
            raise Refusal("it is truncated or damaged: a record is cut short")
    raise Refusal(f"it is damaged, or has more than the limit of {_MOST_FIELDS:,} records")


def _integer(stream: BinaryIO, at: int) -> tuple[int, int]:
    """Returns the integer of variable length that starts at byte `at`, and where it ends."""
    value = 0
    stream.seek(at)
    for index, byte in enumerate(stream.read(10)):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise Refusal("it is truncated or damaged: a record is cut short")


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    empty = [key for key, array in arrays.items() if 0 in array.shape]
    if empty:
        raise ValueError(
            f"MindSpore cannot read a tensor with no values from a .ckpt, and {empty[0]!r} is one. "
            'Write a .safetensors file with to="mindspore"'
        )
    with path.open("wb") as stream:
        for key, array in arrays.items():
            stream.writelines(_records(key, array))


def _records(key: str, array: Array) -> Iterator[bytes]:
    data = encoded(array.read(), array.dtype).tobytes()
    dtype = array.dtype.title().replace("Uint", "UInt").replace("Bfloat", "BFloat")
    head = b"".join(b"\x08" + _varint(size) for size in array.shape) + _field(2, dtype.encode())
    for start in range(0, max(len(data), 1), _SLICE):
        tensor = head + _field(3, data[start : start + _SLICE])
        yield _field(1, _field(1, key.encode()) + _field(2, tensor))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
