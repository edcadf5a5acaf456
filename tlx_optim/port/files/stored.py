"""An open file: as `Stored` arrays of unknown meaning, or as a described `WeightFile`."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint import container
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata, slot_key, tensor_key
from tlx_optim.common.deferred import FindMemory
from tlx_optim.port.allow import Risk

#: The most by which zip's and HDF5's compression can shrink data.
_MOST_INFLATION = 1032


class Refusal(ValueError):
    """Says why a file cannot be read. Any other error of a parser means that it is damaged."""


@dataclass(frozen=True)
class Array(container.LazyArray):
    """One array of another tool's file, with what the file tells about it."""

    #: The class of its layer as the file spells it, if it does.
    layer_class: str | None = None
    #: Whether it is a cell's within one of Paddle's stacked recurrent layers.
    is_in_stack: bool = False
    #: How a model of the file's own framework finds it, if not by its key.
    address: str | None = None
    #: Equal for arrays that were one tensor.
    identity: Hashable = None
    #: What was guessed to give it its key.
    guess: str | None = None
    #: Its place among the arrays as their layers were made, where the file has another order.
    made: int | None = None
    #: The places of the parts of its key that are no more than a position in the model.
    chained: tuple[int, ...] = ()
    #: Which of `Stored.shards` holds it.
    shard: Path | None = None
    #: Reads it with bfloat16 as uint16. Only for safetensors, whose header vouches for each array.
    read_bits: Callable[[], np.ndarray] | None = None

    def guarded(self, guard: Callable[[Callable[[], np.ndarray]], np.ndarray]) -> "Array":
        """Returns the array with `guard` around each way to read it."""
        read_bits = self.read_bits and partial(guard, self.read_bits)
        return replace(self, read=partial(guard, self.read), read_bits=read_bits)


@dataclass
class Stored:
    """What another tool's file holds."""

    format: str
    arrays: dict[str, Array]
    #: Whose layouts the arrays have, if the file says so.
    framework: str | None = None
    is_ordered: bool = True
    #: What was left unread, or read by position. Each becomes a warning.
    warnings: list[str] = field(default_factory=list)
    #: Tests the checksums that reading an array does not.
    check: Callable[[], None] = lambda: None
    #: For an index of shards: the files that hold the arrays.
    shards: Sequence[Path] = ()
    #: The file that was opened, which may be such an index.
    path: Path | None = None
    #: The folder that holds it, if that is what the user named.
    folder: Path | None = None
    #: Whether `framework` is only the library that wrote the file, which `source=` overrules.
    is_only_writer: bool = False


@dataclass(frozen=True)
class WeightFile:
    """An open file whose tensors are described, whichever tool wrote it."""

    metadata: Metadata
    #: Reads each array, under its key in a checkpoint, as the saved model held it.
    arrays: Mapping[str, Callable[[], np.ndarray]]
    #: Raises a ValueError if some array cannot be read, or is not as it was written.
    verify: Callable[[], None] = lambda: None
    #: What had to be guessed to describe the file.
    risks: Sequence[Risk] = ()
    #: What it holds besides the weights, and was not read.
    warnings: Sequence[str] = ()
    #: What was assumed with good reason. Each becomes a note in the report.
    notes: Sequence[str] = ()
    #: Reads some of `arrays`, under the same keys, with bfloat16 as uint16.
    bits: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    #: `Checkpoint.filler`, for a file whose `arrays` are those of a checkpoint.
    filler: Callable[[str, FindMemory], Callable[[], None] | None] = lambda key, find_memory: None

    def with_arrays(self, arrays: Mapping[str, Callable[[], np.ndarray]]) -> "WeightFile":
        """Returns the file with other arrays, and without the quicker ways to read the old ones."""
        return WeightFile(self.metadata, arrays, self.verify, self.risks, self.warnings, self.notes)

    def array(self, key: str) -> np.ndarray:
        return self.arrays[key]()

    def tensor(self, entry: Entry) -> np.ndarray:
        return self.array(tensor_key(entry.name))

    def tensor_bits(self, entry: Entry) -> np.ndarray:
        return self.bits[tensor_key(entry.name)]()

    def slot(self, entry: Entry, slot: str) -> np.ndarray:
        return self.array(slot_key(entry.name, slot))


def in_memory(value: np.ndarray, dtype: str | None = None) -> Array:
    dtype = dtype or value.dtype.name
    return Array(value.shape, dtype, lambda: container.decoded(value, dtype))


def check_size(what: str, shape: tuple[int, ...], file_size: int) -> None:
    """Refuses a shape that is too large to have come from a file of that many bytes."""
    most = max(_MOST_INFLATION * file_size, 1 << 30)
    if math.prod(shape) > most:
        raise Refusal(
            f"it is damaged: {what} claims the shape {shape}, and a file of this size has a limit "
            f"of {most:,} values"
        )


def check_dtype(dtype: str) -> None:
    if dtype not in container.CODES:
        raise Refusal(f"it holds an array of {dtype:.40}, which tlx_optim cannot read")
