"""Unpickle NumPy arrays in plain containers, and nothing else.

Even NumPy's own constructors stay out of a file's reach: they trust the state that they are given.
"""

import pickle
import pickletools
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from tlx_optim.port.files.stored import Refusal

_MOST_LEVELS = 200
#: The opcodes that add to the object below their operands.
_FILLING = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class Pickled:
    """Stands in for a NumPy array. Its `value` is the array, or a list for an array of objects."""

    value: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        if isinstance(data, list):
            self.value = data
        else:
            data = data.encode("latin1") if isinstance(data, str) else data  # Python 2's bytes.
            flat = np.frombuffer(data, np.dtype(str(dtype.code)).newbyteorder(dtype.order))
            self.value = flat.reshape(shape, order="F" if is_fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> Pickled:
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
    """Returns what a pickle holds, with a `Pickled` for each array."""
    try:
        start = stream.tell()
        check_nesting(stream)
        stream.seek(start)
        return _Unpickler(stream, encoding="latin1").load()
    except MemoryError:
        raise Refusal("it is damaged, or needs more memory than there is") from None


def check_nesting(stream: IO[bytes]) -> None:
    """Refuses a pickle that nests too deeply, since Python crashes hashing a very deep tuple."""
    # The depth of each object, in a list so that the memo sees it grow. None is a mark.
    stack: list[Any] = []
    memo: dict[object, list[int]] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        if name == "MARK":
            stack.append(None)
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if name == "DUP" else memo[argument])
        else:
            taken, count = [], len(opcode.stack_before)
            if pickletools.markobject in opcode.stack_before:
                while (item := stack.pop()) is not None:
                    taken.append(item)
                count = opcode.stack_before.index(pickletools.markobject)
            taken += [stack.pop() for _ in range(count)]
            result = taken.pop() if name in _FILLING else [0]
            result[0] = max([result[0], *(item[0] + 1 for item in taken)])
            if result[0] > _MOST_LEVELS:
                raise Refusal(f"its objects are nested more than {_MOST_LEVELS} levels deep")
            stack += [result] * len(opcode.stack_after)


def needs_code(name: str) -> Refusal:
    """Returns the error for a file that names a class or a function."""
    return Refusal(
        f"loading it would run code ({name:.200}), which is not safe. If you trust the file, load "
        "it with its framework, and save the state_dict() alone"
    )
