"""Unpickle NumPy arrays in plain containers, and nothing else.

Even NumPy's own constructors stay out of a file's reach: they trust the state that they are given.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from tlx_optim.interop.files.stored import Refusal


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class Pickled:
    """An array's `value`: a list, for an array of objects."""

    value: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        if isinstance(data, list):
            self.value = data
        else:
            flat = np.frombuffer(data, np.dtype(str(dtype.code)).newbyteorder(dtype.order))
            self.value = flat.reshape(shape, order="F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: str) -> Pickled:
    array = Pickled()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


_ALLOWED = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": Pickled,
    "numpy.core.multiarray._reconstruct": Pickled,
    "numpy.core.multiarray.scalar": Pickled,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": OrderedDict,
    "builtins.tuple": tuple,
    "__builtin__.tuple": tuple,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # How protocol 2 holds bytes.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if found is None:
            raise needs_code(f"{module}.{name}")
        return found


def load(stream: IO[bytes]) -> Any:
    try:
        return _Unpickler(stream).load()
    except MemoryError:
        raise Refusal("it is damaged, or needs more memory than there is") from None


def needs_code(name: str) -> Refusal:
    return Refusal(
        f"loading it would run code ({name:.200}), which is not safe. If you trust the file, load "
        "it with its framework, and save the state_dict() alone"
    )
