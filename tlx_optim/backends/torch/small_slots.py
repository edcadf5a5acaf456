"""8-bit slots and stochastic rounding, in as few passes over memory as torch's operations allow.

The values are those of `kernels/small_slots.py`. But an operation here widens its operands as it
reads them, so codes stay in 8 bits, and bfloat16 is rounded by its bits.

`places` is a column of int32. For each block, it says how many values of its weight come before it.
"""

import math

import torch

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir import blocks
from tlx_optim.ir.blocks import BLOCK
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR
from tlx_optim.kernels.small_slots import as_rows, from_rows


def decoded(
    backend: Backend, codes: Tensor, scales: Tensor, factor: float, reads_version_2: bool
) -> Tensor:
    """The values of an 8-bit slot, times `factor`."""
    dtype = backend.dtype(codes)
    # Otherwise the last pass of the decoding multiplies too, with the same result.
    multiplies_later = reads_version_2 or scales.dtype != torch.float32
    ops = _TorchOps(dtype, 1.0 if multiplies_later else factor)
    decode = blocks.decode_either if reads_version_2 else blocks.decode
    rows = decode(ops, as_rows(backend, codes), scales.float().unsqueeze(1), dtype)
    values = from_rows(backend, rows, codes.shape).to(scales.dtype)
    return values.mul_(factor) if multiplies_later and factor != 1 else values


def encoded(
    backend: Backend, values: Tensor, places: Tensor, offset: int, dtype: str
) -> tuple[Tensor, Tensor]:
    rows = as_rows(backend, values.float())
    codes, scales = blocks.encode(_TorchOps(dtype), rows, _noise_at(places, offset), dtype)
    return from_rows(backend, codes, values.shape), scales.view(-1)


def noise(places: Tensor, offset: int) -> Tensor:
    """A vector with the noise of each value of these blocks."""
    lanes = torch.arange(BLOCK, dtype=torch.int32, device=places.device)
    return _noise_at(places + lanes, offset).view(-1)


def _noise_at(places: Tensor, offset: int) -> Tensor:
    # The product may wrap around, which leaves its lower bits right.
    return (places * PLACE_FACTOR).add_(offset).bitwise_and_(NOISE_RANGE - 1)


def rounded(x: Tensor, noise: Tensor) -> Tensor:
    """`x` in bfloat16: the noise goes into the bits that are cut off. A short one is repeated."""
    # Noise would carry over the end of some NaNs, CUDA's among them, so all become the usual one.
    kept = torch.nan_to_num(x.float().reshape(-1), math.nan, math.inf, -math.inf)
    bits, noise = kept.view(torch.int32), noise.reshape(-1).int()
    rest = len(bits) % max(len(noise), 1)  # A rank's shard may be empty.
    if len(bits) > rest:
        bits[: len(bits) - rest].view(-1, len(noise)).add_(noise)
    if rest:
        bits[-rest:].add_(noise[:rest])
    return bits.view(torch.bfloat16)[1::2].view(x.shape)


class _TorchOps(blocks.BlockOps):
    """For codes of one dtype. `factor` multiplies the values that are decoded."""

    def __init__(self, codes_dtype: str, factor: float = 1.0) -> None:
        self._codes_dtype, self._factor = getattr(torch, codes_dtype), factor

    def apply(self, name: str, *operands: Tensor) -> Tensor:
        if type(operands[-1]) is int:
            name = {"minimum": "clamp_max", "maximum": "clamp_min"}[name]
        return getattr(torch, name)(*operands)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        # Only codes are ever cast to integers.
        return x.to(self._codes_dtype if dtype == "int32" else torch.float32)

    def reinterpret(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def row_maxima(self, rows: Tensor) -> Tensor:
        return rows.amax(1, keepdim=True)

    def masked(self, condition: Tensor, x: Tensor) -> Tensor:
        # The only floats that are masked are decoded sizes, which are finite.
        return self._decoded(x, condition) if x.is_floating_point() else x * condition

    def positive(self, x: Tensor) -> Tensor:
        return torch.fmax(x, _zero(x))

    def multiply_add(self, rows: Tensor, factors: Tensor, terms: Tensor, dtype: str) -> Tensor:
        return torch.addcmul(terms, rows, factors)

    def with_sign(self, sizes: Tensor, is_negative: Tensor) -> Tensor:
        return torch.addcmul(sizes, sizes, is_negative, value=-2)

    def times_sign(self, sizes: Tensor, codes: Tensor) -> Tensor:
        return self._decoded(sizes, codes.sign())

    def _decoded(self, sizes: Tensor, signs: Tensor) -> Tensor:
        return torch.addcmul(_zero(sizes), sizes, signs, value=self._factor)


def _zero(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype, device=like.device)
