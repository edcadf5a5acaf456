"""A safetensors file that another tool wrote, or will read."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint import container
from tlx_optim.port.files.stored import Array, Refusal, Stored, decoded, encoded, encoding
from tlx_optim.port.files.wrappers import left_behind
from tlx_optim.port.formats.ckpt import of_training

#: What the header's "format" calls each framework.
_FORMATS = {"torch": "pt", "paddle": "pd", "mindspore": "ms", "tensorflow": "tf", "jittor": "jt"}
_FRAMEWORKS = {x: name for name, short in _FORMATS.items() for x in (name, short)}


def read(path: Path, stack: ExitStack) -> Stored:
    try:
        file = stack.enter_context(container.opened(path))
    except ValueError as error:
        raise Refusal(str(error)) from None
    stated = file.metadata.get("format")
    if stated in ("flax", "mlx"):
        raise Refusal(f"it has the layouts of {stated}, which tlx_optim does not know")

    def array(key: str, dtype: str) -> np.ndarray:
        return decoded(file.read(key, encoding(dtype)), dtype)

    arrays = {}
    for key, item in sorted(file.arrays.items()):
        dtype = container.DTYPES.get(item["dtype"], item["dtype"])
        arrays[key] = Array(tuple(item["shape"]), dtype, partial(array, key, dtype))
    framework = _FRAMEWORKS.get(stated or "")
    left = of_training(arrays) if framework == "mindspore" else {}
    arrays = {key: array for key, array in arrays.items() if key not in left}
    warnings = [left_behind(list(left))] if left else []
    return Stored("safetensors", arrays, framework, is_ordered=False, warnings=warnings)


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    itemsizes = {key: encoding(arrays[key].dtype).itemsize for key in sorted(arrays)}
    specs = {
        key: container.Spec(container.CODES[arrays[key].dtype], arrays[key].shape, itemsizes[key])
        for key in container.in_order(itemsizes)
    }
    with path.open("wb") as stream:
        stream.write(container.header(specs, {"format": _FORMATS.get(framework, "np")}))
        for key, spec in specs.items():
            value = encoded(arrays[key].read(), arrays[key].dtype)
            if value.shape != spec.shape:
                raise ValueError(f"{key!r} has the shape {value.shape}, not {spec.shape}")
            stream.write(container.raw(value))
