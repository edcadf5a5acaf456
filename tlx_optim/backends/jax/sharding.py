"""Keep a new value on the devices, and in the shards, of the one that it replaces."""

import jax
import jax.numpy as jnp

from tlx_optim.common.aliases import Tensor


def is_explicit(tensor: Tensor) -> bool:
    """Whether its sharding is part of its type, so that no operation may leave that open."""
    return any(jax.typeof(tensor).sharding.spec)


def gathered(tensor: Tensor) -> Tensor:
    if not is_explicit(tensor):
        return tensor
    return jax.reshard(tensor, jax.typeof(tensor).sharding.update(spec=jax.P()))


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`jnp.where`, where `a` may be whole on each device while `b` is sharded."""
    if isinstance(b, jax.core.Tracer) and is_explicit(b) and jnp.shape(a) == b.shape:
        a = jax.reshard(a, jax.typeof(b).sharding)
    return jnp.where(condition, a, b)


def sharded_as(new: Tensor, old: Tensor) -> Tensor:
    if not isinstance(new, jax.core.Tracer):
        is_placed = isinstance(old, jax.Array) and old.committed
        if is_placed and new.sharding != old.sharding:
            return jax.device_put(new, old.sharding)
        return new
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        new = jax.reshard(new, sharding)
    if sharding.mesh.auto_axes and sharding.mesh.size > 1 and new.ndim:
        # XLA gives an operation's operands one sharding, and only then drops this one.
        new = jnp.where(True, new, old.astype(new.dtype))
    return new
