"""What another tool's file holds, before anything is known of what its arrays mean."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from tlx_optim.checkpoint import container


class Refusal(ValueError):
    """It says why a file cannot be read. Any other error in reading one is a parser's."""


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: str
    #: Makes the array, with bfloat16 widened to float32.
    read: Callable[[], np.ndarray]
    #: The class of its layer as the file spells it, if it does; or "stacked" for Paddle's cells.
    kind: str | None = None
    #: What a model of the file's framework knows it by, where that is not its key.
    address: str | None = None
    #: Equal for arrays that were one tensor.
    identity: Hashable = None
    #: What was guessed to give it its key.
    doubt: str | None = None
    #: Its place among the arrays as their layers were made, where the file has another order.
    made: int | None = None
    #: The places of the parts of its key that are no more than a position in the model.
    chained: tuple[int, ...] = ()


@dataclass
class Stored:
    format: str
    arrays: dict[str, Array]
    #: Only where the file says so.
    framework: str | None = None
    is_ordered: bool = True
    #: What was left unread, or read by position. Each becomes a warning.
    warnings: list[str] = field(default_factory=list)
    #: Tests the checksums that reading an array does not.
    check: Callable[[], None] = lambda: None


def in_memory(value: np.ndarray, dtype: str | None = None) -> Array:
    dtype = dtype or value.dtype.name
    return Array(value.shape, dtype, lambda: decoded(value, dtype))


def encoding(dtype: str) -> np.dtype:
    if dtype not in container.CODES:
        raise Refusal(f"it holds an array of {dtype:.40}, which tlx_optim cannot read")
    return container.encoding(dtype).newbyteorder("<")


def decoded(value: np.ndarray, dtype: str) -> np.ndarray:
    # A parser may give bfloat16 as any dtype of two bytes.
    return container.decoded(value.view("<u2") if dtype == "bfloat16" else value, dtype)


def encoded(value: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(container.encoded(value, dtype), encoding(dtype), order="C")
