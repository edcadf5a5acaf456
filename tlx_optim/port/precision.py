"""Moving a weight between dtypes."""

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.ir.operations import nearest_bfloat16


def retyped(value: np.ndarray, saved: Entry, wanted: Entry) -> np.ndarray:
    """`value`, rounded to the model's dtype."""
    if "float" not in wanted.dtype and value.dtype.kind in "biu":
        cast = value.astype(wanted.dtype)
        if not np.array_equal(cast, value):
            raise _overflow(saved, wanted)
        return cast
    if "float" not in wanted.dtype or value.dtype.kind != "f":
        raise ValueError(
            f"{saved.name!r} is {saved.dtype!r} in the file, but the model's {wanted.name!r} is "
            f"{wanted.dtype!r}"
        )
    rounded = _rounded(value, wanted.dtype)
    if np.any(np.isinf(rounded) & np.isfinite(value)):
        raise _overflow(saved, wanted)
    return rounded


def _rounded(value: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return np.asarray(value, dtype)
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.asarray(value, np.float32).view(np.uint32)
        nearest = np.asarray(nearest_bfloat16(bits) << 16, np.uint32)
    return np.where(np.isnan(value), np.float32("nan"), nearest.view(np.float32))


def _overflow(saved: Entry, wanted: Entry) -> ValueError:
    return ValueError(
        f"{saved.name!r} holds values that do not fit the model's {wanted.name!r}, which is "
        f"{wanted.dtype}"
    )
