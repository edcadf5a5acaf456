"""Fills a large array member by member, with no whole copy on the host or on any device."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tlx_optim.backends.jax.variables import set_value, sharding_of
from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.layers.layout import Sizes


def write_members(target: Weight, axes: Sizes, members: Iterable[tuple[Sizes, np.ndarray]]) -> None:
    """Each device gets a new block of a variable's stack, which is updated in place."""
    shape, dtype, sharding = tuple(target.shape), jnp.dtype(target.dtype), sharding_of(target)
    everything = {None: (slice(None),) * len(shape)}
    places = sharding.addressable_devices_indices_map(shape) if sharding else everything
    ranges = {x: [range(n)[cut] for n, cut in zip(shape, cuts)] for x, cuts in places.items()}
    # The old values go first, so that the devices never hold the stack twice.
    target.set_raw_value(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
    # Each block is an array of one device, which a mesh would not allow.
    with jax.set_mesh(None), jax.enable_x64(True):
        blocks = {x: _zeros(list(map(len, ranges[x])), dtype, x) for x in places}
        for index, member in members:
            whole = np.expand_dims(member, axes)
            for device, spans in ranges.items():
                if all(place in spans[axis] for axis, place in zip(axes, index)):
                    start, cuts = [0] * len(shape), list(places[device])
                    for axis, place in zip(axes, index):
                        start[axis], cuts[axis] = place - spans[axis].start, slice(None)
                    part = np.asarray(whole[tuple(cuts)], dtype)
                    # Without the wait, every member would stay in the queue.
                    blocks[device] = _put(blocks[device], part, start).block_until_ready()
        arrays = list(blocks.values())
        if sharding:
            arrays = [jax.make_array_from_single_device_arrays(shape, sharding, arrays)]
    set_value(target, arrays[0])


@partial(jax.jit, donate_argnums=0)
def _put(block: Tensor, part: Tensor, start: list[int]) -> Tensor:
    return jax.lax.dynamic_update_slice(block, part, start)


def _zeros(shape: list[int], dtype: np.dtype, device: Any) -> Tensor:
    with jax.default_device(device):  # Or else they are made on the first device, and copied.
        return jnp.zeros(shape, dtype, device=device)
