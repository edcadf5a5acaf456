"""Llama in Flax Linen and in Equinox, written as their users would, with names of their own."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen

from tests.real_models.llama import rotated


def attended(config, q, k, v):
    """Takes (batch, time, heads * size). RoPE turns neighbouring pairs, unlike transformers'."""
    size, base = config.head_dim, config.rope_parameters["rope_theta"]
    q, k, v = (x.reshape(*x.shape[:2], -1, size) for x in (q, k, v))
    q, k = (rotated(x, base, True, size) for x in (q, k))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], -1)


class LinenBlock(linen.Module):
    config: Any
    dtype: Any

    @linen.compact
    def __call__(self, x, _=None):
        config, types = self.config, {"dtype": self.dtype, "param_dtype": self.dtype}

        def dense(features, name=None):
            return linen.DenseGeneral(features, use_bias=False, name=name, **types)

        def norm(x):
            return linen.RMSNorm(config.rms_norm_eps, **types)(x)

        y, size = norm(x), config.head_dim
        v, k = (dense((config.num_key_value_heads, size), name)(y) for name in ("wv", "wk"))
        q = dense((config.num_attention_heads, size), "wq")(y)
        x = x + dense(x.shape[-1], "wo")(attended(config, q, k, v))
        y = norm(x)
        up, gate = (linen.Dense(config.intermediate_size, False, **types)(y) for _ in "ug")
        return x + linen.Dense(x.shape[-1], False, **types)(up * jax.nn.silu(gate)), None


class LinenLlama(linen.Module):
    config: Any
    scan: bool = False
    remat: bool = False
    dtype: Any = jnp.float32

    @linen.compact
    def __call__(self, ids):
        config, types = self.config, {"dtype": self.dtype, "param_dtype": self.dtype}
        table = linen.Embed(config.vocab_size, config.hidden_size, **types)
        x, block = table(ids), linen.remat(LinenBlock) if self.remat else LinenBlock
        if self.scan:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            block = linen.scan(block, length=config.num_hidden_layers, **axes)
        for index in range(1 if self.scan else config.num_hidden_layers):
            x, _ = block(config, self.dtype, name=f"block_{index}")(x, None)
        return table.attend(linen.RMSNorm(config.rms_norm_eps, **types)(x))


def shapes_of(module, *inputs):
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs))


class EquinoxBlock(eqx.Module):
    norms: list
    projections: dict
    config: Any = eqx.field(static=True)

    def __init__(self, config, dtype, key):
        width, inner = config.hidden_size, config.intermediate_size
        q, kv = (
            x * config.head_dim for x in (config.num_attention_heads, config.num_key_value_heads)
        )
        sizes = {"q": (width, q), "k": (width, kv), "v": (width, kv), "o": (q, width)}
        sizes |= {"w1": (width, inner), "w2": (inner, width), "w3": (width, inner)}
        self.projections = {
            name: eqx.nn.Linear(*sizes[name], False, dtype, key=key)
            for name, key in zip(sizes, jax.random.split(key, len(sizes)))
        }
        # The second comes first, and their values are equal until they are loaded.
        self.norms = [norm(config, dtype) for _ in "21"]
        self.config = config

    def __call__(self, x):
        project = {name: jax.vmap(layer) for name, layer in self.projections.items()}
        y = jax.vmap(self.norms[1])(x)
        x = x + project["o"](attended(self.config, *(project[n](y)[None] for n in "qkv"))[0])
        y = jax.vmap(self.norms[0])(x)
        return x + project["w2"](project["w3"](y) * jax.nn.silu(project["w1"](y)))


def norm(config, dtype):
    return eqx.nn.RMSNorm(config.hidden_size, config.rms_norm_eps, use_bias=False, dtype=dtype)


class EquinoxLlama(eqx.Module):
    """It takes one sequence. The head shares the embedding's table."""

    ends: eqx.nn.Shared
    blocks: Any
    last: eqx.nn.RMSNorm
    remat: bool

    def __init__(self, config, scan=False, remat=False, dtype=jnp.float32):
        key, *keys = jax.random.split(jax.random.key(0), config.num_hidden_layers + 1)
        table = eqx.nn.Embedding(config.vocab_size, config.hidden_size, dtype=dtype, key=key)
        head = eqx.nn.Linear(config.hidden_size, config.vocab_size, False, dtype, key=key)
        self.ends = eqx.nn.Shared((table, head), lambda x: x[1].weight, lambda x: x[0].weight)
        if scan:
            self.blocks = eqx.filter_vmap(lambda k: EquinoxBlock(config, dtype, k))(jnp.stack(keys))
        else:
            self.blocks = [EquinoxBlock(config, dtype, key) for key in keys]
        self.last, self.remat = norm(config, dtype), remat

    def __call__(self, ids):
        def run(x, block):
            return block(x)

        table, head = self.ends()
        x, run = jax.vmap(table)(ids), eqx.filter_checkpoint(run) if self.remat else run
        if isinstance(self.blocks, list):
            for block in self.blocks:
                x = run(x, block)
        else:
            arrays, rest = eqx.partition(self.blocks, eqx.is_array)
            x, _ = jax.lax.scan(lambda x, y: (run(x, eqx.combine(y, rest)), None), x, arrays)
        return jax.vmap(lambda x: head(self.last(x)))(x)
