"""MindSpore's .ckpt: protocol buffers of (name, (dims, type, bytes)), one after another.

MindSpore's own loader reads all of a file at once, and cannot be imported after Paddle.
"""

import math
import mmap
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.interop.files.stored import Array, Refusal, Stored, decoded, encoded, encoding
from tlx_optim.interop.files.wrappers import left_behind

_SLICE = 512 * 2**20  # A larger tensor takes several records.
_CRC, _CRC_BYTES = b"crc_num", 10
#: A callback saves the optimizer's parameters among the model's.
_OF_TRAINING = re.compile(
    r"(moments?\d?|accum|accum_update|adam_[mv]|lamb_[mv]|mean_square|mean_grad|vhat|stat|linear"
    r"|exp_avg|exp_avg_sq)\.(?P<weight>.+)|global_step|learning_rate(_group_\d+)?|momentum"
    r"|beta[12]_power|(epoch|step)_num|(loss_)?scale_sense|loss_scale"
    r"|(current|last_overflow)_iterator_step"
)


def starts_like(start: bytes) -> bool:
    return re.match(rb"\n[\x80-\xff]{0,5}[^\x80-\xff]\n(?s:.)+\x12", start) is not None


def read(path: Path, stack: ExitStack) -> Stored:
    with path.open("rb") as stream:
        data = stack.enter_context(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    has_crc = data[-len(_CRC) - _CRC_BYTES : -_CRC_BYTES] == _CRC
    end = len(data) - has_crc * (len(_CRC) + _CRC_BYTES)
    records: dict[str, list[Any]] = defaultdict(list)
    for place in _fields(data, slice(0, end))[1]:
        record = _fields(data, place)
        records[data[record[1][0]].decode()] += [_fields(data, x) for x in record[2]]

    def array(slices: list[slice], shape: tuple[int, ...], dtype: str) -> np.ndarray:
        flat = np.frombuffer(b"".join(data[x] for x in slices), encoding(dtype))
        return decoded(flat, dtype).reshape(shape)

    def check() -> None:
        if has_crc:
            crc = 0
            for start in range(0, end, 2**24):
                crc = zlib.crc32(data[start : min(start + 2**24, end)], crc)
            if crc != int.from_bytes(data[-_CRC_BYTES:], "big"):
                raise Refusal("it is damaged: it does not have its checksum")

    arrays, left = {}, []
    for key, tensors in records.items():
        dtype = data[tensors[0][2][0]].decode().lower() if tensors else "str"
        training = _OF_TRAINING.fullmatch(key)
        if dtype == "str" or (training and _is_state(training["weight"], records)):
            left.append(key)
            continue
        shape = () if tensors[0][1] == [0] else tuple(tensors[0][1])
        slices = [tensor[3][0] for tensor in tensors]
        if sum(x.stop - x.start for x in slices) != math.prod(shape) * encoding(dtype).itemsize:
            raise Refusal(f"it is truncated or damaged: {key!r:.200} does not fill its shape")
        arrays[key] = Array(shape, dtype, partial(array, slices, shape, dtype))
    doubts = [left_behind(left)] if left else []
    return Stored("MindSpore checkpoint", arrays, "mindspore", doubts=doubts, check=check)


def _is_state(weight: str | None, keys: Mapping[str, Any]) -> bool:
    """A model may have a layer called "linear" too, but only an optimizer has a step."""
    return weight is None or (weight in keys and "global_step" in keys)


def _fields(data: mmap.mmap, within: slice) -> dict[int, list[Any]]:
    """A message's values by field number: integers, and the places of everything else."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = within.start
    while at < within.stop:
        tag, at = _integer(data, at)
        value, at = _integer(data, at)
        if tag & 7 == 2:
            fields[tag >> 3].append(slice(at, at := at + value))
        else:
            fields[tag >> 3].append(value)
        if tag & 7 not in (0, 2) or at > within.stop:
            raise Refusal("it is truncated or damaged: a record is cut short")
    return fields


def _integer(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise Refusal("it is truncated or damaged: a record is cut short")


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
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
