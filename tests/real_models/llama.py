"""Llama and its relatives, written as a user would from transformers' config, with other names."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx

TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(model_type="llama", seed=0, **options):
    """Returns transformers' model, with every weight random and large enough to matter."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **TINY | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model


def tokens(seed=0, shape=(2, 7), vocabulary=TINY["vocab_size"]):
    return np.random.default_rng(seed).integers(3, vocabulary, shape)


def logits(model, ids):
    return model(torch.as_tensor(ids)).logits


def rotated(x, base, in_pairs, size):
    """RoPE on the first `size` values of each head of (batch, time, heads, head size)."""
    x, rest = x[..., :size], x[..., size:]
    angles = np.arange(x.shape[1])[:, None, None] * base ** (-np.arange(0, size, 2) / size)
    cos, sin = np.cos(angles).astype("float32"), np.sin(angles).astype("float32")
    a, b = (x[..., ::2], x[..., 1::2]) if in_pairs else jnp.split(x, 2, -1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if in_pairs else -2)
    return jnp.concatenate([turned.reshape(x.shape).astype(x.dtype), rest], -1)


class Options:
    """How the Flax model is written, and the mistakes that a test plants in it."""

    in_pairs = False  # RoPE on neighbouring pairs, and not on halves
    head_axes = True  # whether the projections have an axis for the heads
    scan = remat = qk_norm = False
    experts = "list"  # or "vmap", or "einsum"
    dtype = jnp.float32
    rope_base = eps = None
    activation = staticmethod(jax.nn.silu)
    is_causal = is_scaled = True
    expert_order = None

    def __init__(self, config, **given):
        assert all(hasattr(self, name) for name in given)
        self.config = config
        self.rope_base, self.eps = config.rope_parameters["rope_theta"], config.rms_norm_eps
        vars(self).update(given)
        self.types = {"dtype": self.dtype, "param_dtype": self.dtype}

    def dense(self, inputs, outputs, rngs):
        return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs, **self.types)

    def norm(self, size, rngs):
        return nnx.RMSNorm(size, epsilon=self.eps, rngs=rngs, **self.types)


class Attention(nnx.Module):
    def __init__(self, options, rngs):
        self.options, config = options, options.config
        width = config.hidden_size
        self.size = getattr(config, "head_dim", None) or width // config.num_attention_heads

        def projection(heads):
            if not options.head_axes:
                return options.dense(width, heads * self.size, rngs)
            shape = heads, self.size
            return nnx.LinearGeneral(width, shape, use_bias=False, rngs=rngs, **options.types)

        self.wv, self.wk = (projection(config.num_key_value_heads) for _ in "vk")
        self.wq = projection(config.num_attention_heads)
        self.wo = options.dense(config.num_attention_heads * self.size, width, rngs)
        if options.qk_norm:
            self.nq, self.nk = (options.norm(self.size, rngs) for _ in "qk")

    def __call__(self, x):
        options = self.options
        v, k, q = (w(x).reshape(*x.shape[:2], -1, self.size) for w in (self.wv, self.wk, self.wq))
        if options.qk_norm:
            q, k = self.nq(q), self.nk(k)
        size = int(self.size * options.config.rope_parameters.get("partial_rotary_factor", 1))
        q, k = (rotated(each, options.rope_base, options.in_pairs, size) for each in (q, k))
        scale = None if options.is_scaled else 1.0
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=options.is_causal, scale=scale)
        return self.wo(mixed.reshape(*x.shape[:2], -1))


class FeedForward(nnx.Module):
    def __init__(self, options, rngs):
        self.options, config = options, options.config
        self.w3, self.w1 = (
            options.dense(config.hidden_size, config.intermediate_size, rngs) for _ in "31"
        )
        self.w2 = options.dense(config.intermediate_size, config.hidden_size, rngs)

    def __call__(self, x):
        return self.w2(self.w3(x) * self.options.activation(self.w1(x)))


class Mixture(nnx.Module):
    """Every expert sees every token, and a mask keeps those that the router chose."""

    def __init__(self, options, rngs):
        self.options, config = options, options.config
        count, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        self.router = options.dense(width, count, rngs)
        if options.experts == "list":
            self.experts = nnx.List([FeedForward(options, rngs) for _ in range(count)])
        elif options.experts == "vmap":
            self.experts = stacked(FeedForward, count, options, rngs)
        else:
            shapes = (count, width, inner), (count, width, inner), (count, inner, width)
            self.a, self.b, self.c = (nnx.Param(jnp.zeros(x, options.dtype)) for x in shapes)

    def __call__(self, x):
        options, scores = self.options, jax.nn.softmax(self.router(x))
        least = jax.lax.top_k(scores, options.config.num_experts_per_tok)[0][..., -1:]
        shares = jnp.where(scores >= least, scores, 0)
        if options.experts == "list":
            outputs = jnp.stack([expert(x) for expert in self.experts])
        elif options.experts == "vmap":
            outputs = nnx.vmap(lambda expert, x: expert(x), in_axes=(0, None))(self.experts, x)
        else:
            up, gate = (jnp.einsum("btw,ewi->ebti", x, w[...]) for w in (self.a, self.b))
            outputs = jnp.einsum("ebti,eiw->ebtw", up * options.activation(gate), self.c[...])
        if options.expert_order:
            outputs = outputs[np.array(options.expert_order)]
        return jnp.einsum("ebtw,bte->btw", outputs, shares / shares.sum(-1, keepdims=True))


class Block(nnx.Module):
    def __init__(self, options, rngs):
        self.n1, self.n2 = (options.norm(options.config.hidden_size, rngs) for _ in "12")
        self.attention = Attention(options, rngs)
        is_mixture = hasattr(options.config, "num_local_experts")
        self.ffn = (Mixture if is_mixture else FeedForward)(options, rngs)

    def __call__(self, x):
        x = x + self.attention(self.n1(x))
        return x + self.ffn(self.n2(x))


def stacked(layer_type, count, options, rngs):
    keys = jax.random.split(rngs.params(), count)
    return nnx.vmap(lambda key: layer_type(options, nnx.Rngs(key)))(keys)


class FlaxLlama(nnx.Module):
    """Also Mixtral, Qwen3 and Phi-3, by their configs. `Options` has the keywords."""

    def __init__(self, config, **options):
        self.options = options = Options(config, **options)
        rngs, width, depth = nnx.Rngs(1), config.hidden_size, config.num_hidden_layers
        self.table = nnx.Embed(config.vocab_size, width, rngs=rngs, **options.types)
        if options.scan:
            self.blocks = stacked(Block, depth, options, rngs)
        else:
            self.blocks = nnx.List([Block(options, rngs) for _ in range(depth)])
        self.last = options.norm(width, rngs)
        if not config.tie_word_embeddings:
            self.unembed = options.dense(width, config.vocab_size, rngs)

    def __call__(self, ids):
        def run(x, block):
            return block(x)

        x, run = self.table(ids), nnx.remat(run) if self.options.remat else run
        if self.options.scan:
            x = nnx.scan(run, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        else:
            for block in self.blocks:
                x = run(x, block)
        x = self.last(x)
        return self.unembed(x) if hasattr(self, "unembed") else self.table.attend(x)
