"""What `paddle.save` writes: a pickle of NumPy arrays.

It is read here and not by `paddle.load`, which would run any code in it.
"""

import pickle
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint.container import encoded
from tlx_optim.port.files.stored import Array, Refusal, Stored, in_memory
from tlx_optim.port.files.wrappers import converted, unwrapped
from tlx_optim.port.formats import pickles

#: Holds each tensor's own name, which starts with its layer's class: "linear_0.w_0".
_NAMES = "StructuredToParameterName@@"


def read(path: Path) -> Stored:
    with path.open("rb") as stream:
        saved = pickles.load(stream)
    names = saved.pop(_NAMES, None) if isinstance(saved, dict) else None
    if names is not None and "UnpackBigParamInfor@@" in saved:
        raise Refusal("it holds tensors in slices. Save it with protocol=4")
    is_paddle = names is not None

    def array(value: object) -> Any:
        nonlocal is_paddle
        match value:
            case (str(name), pickles.Pickled() as tensor):  # Anywhere but in a plain state_dict.
                is_paddle = True
                return replace(array(tensor), layer_class=_layer_class(name), identity=name)
            case pickles.Pickled(value=np.ndarray() as found):
                return in_memory(found, "bfloat16" if is_paddle and found.dtype == "u2" else None)
        return value

    arrays, warnings = unwrapped(converted(saved, array))
    for key, name in (names or {}).items():
        if key in arrays:
            arrays[key] = replace(arrays[key], layer_class=_layer_class(name), identity=name)
    if is_paddle:
        return Stored("paddle.save", arrays, "paddle", warnings=warnings)
    return Stored("pickle", arrays, warnings=warnings)


def _layer_class(name: str) -> str | None:
    """Returns the "linear" of "linear_0.w_0", or None if that is no layer's first tensor."""
    found = re.match(r"(\w+)_\d+\.w_0", name)
    return found[1] if found else None


def write(path: Path, arrays: Mapping[str, Array], framework: str) -> None:
    saved: dict[str, object] = {key: encoded(x.read(), x.dtype) for key, x in arrays.items()}
    with path.open("wb") as stream:
        pickle.dump(saved | {_NAMES: {key: key for key in arrays}}, stream, protocol=4)
