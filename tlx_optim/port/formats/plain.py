"""A safetensors file that another tool wrote, or will read."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint import container
from tlx_optim.checkpoint.atomic import DraftStream
from tlx_optim.checkpoint.container import decoded
from tlx_optim.port.files.stored import Array, Refusal, Stored
from tlx_optim.port.files.wrappers import left_behind
from tlx_optim.port.formats.ckpt import of_training

#: What the header's "format" calls each framework.
_FORMATS = {"torch": "pt", "paddle": "pd", "mindspore": "ms", "tensorflow": "tf", "jittor": "jt"}
_FRAMEWORKS = {x: name for name, short in _FORMATS.items() for x in (name, short)}
_FRAMEWORKS |= {"flax": "jax", "mlx": "mlx"}


def read(path: Path, stack: ExitStack) -> Stored:
    try:
        file = stack.enter_context(container.opened(path))
    except ValueError as error:
        raise Refusal(str(error)) from None
    stated = file.metadata.get("format")

    def array(key: str, dtype: str) -> np.ndarray:
        return decoded(file.read(key), dtype)

    arrays = {}
    for key, item in sorted(file.arrays.items()):
        dtype = container.DTYPES.get(item["dtype"], item["dtype"])
        shape, bits = tuple(item["shape"]), partial(file.read, key)
        arrays[key] = Array(shape, dtype, partial(array, key, dtype), read_bits=bits)
    framework = _FRAMEWORKS.get(stated or "")
    left = of_training(arrays) if framework == "mindspore" else {}
    arrays = {key: array for key, array in arrays.items() if key not in left}
    warnings = [left_behind(list(left))] if left else []
    stored = Stored("safetensors", arrays, framework, is_ordered=False, warnings=warnings)
    # MLX's `save_weights` states no format, but unlike safetensors it sorts the header.
    if stated is None and all(list(item) == sorted(item) for item in file.arrays.values()):
        return replace(stored, framework="mlx", is_only_writer=True)
    return stored


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    arrays = dict(sorted(arrays.items()))
    with DraftStream(path) as stream:
        stream.write(container.header(arrays, {"format": _FORMATS.get(framework, "np")}))
        for key in container.in_order(arrays):
            stream.writelines(container.chunks_of(key, arrays[key]))
