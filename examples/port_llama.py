"""Ports SmolLM2 from transformers to Flax and back, with a mapping that a tiny model proves.

    python examples/port_llama.py

It needs torch, transformers and Flax, downloads 270 MB, and writes into the current folder.
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

import tlx_optim

TINY = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 50}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
TINY |= {"initializer_range": 0.2}  # The usual 0.02 would hide mistakes at this width.


def rope(x, base):
    """Turns neighbouring values together. transformers turns the two halves of a head."""
    _, length, _, size = x.shape
    angles = jnp.arange(length)[:, None, None] * base ** (-jnp.arange(0, size, 2) / size)
    a, b, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        options = {"use_bias": False, "rngs": rngs}
        self.base = config.rope_parameters["rope_theta"]
        self.norm1 = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.norm2 = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.wq = nnx.LinearGeneral(width, (heads, size), **options)
        self.wk = nnx.LinearGeneral(width, (groups, size), **options)
        self.wv = nnx.LinearGeneral(width, (groups, size), **options)
        self.wo = nnx.LinearGeneral((heads, size), width, axis=(-2, -1), **options)
        self.w1 = nnx.Linear(width, inner, **options)
        self.w3 = nnx.Linear(width, inner, **options)
        self.w2 = nnx.Linear(inner, width, **options)

    def __call__(self, x):
        h = self.norm1(x)
        q, k = rope(self.wq(h), self.base), rope(self.wk(h), self.base)
        x += self.wo(jax.nn.dot_product_attention(q, k, self.wv(h), is_causal=True))
        h = self.norm2(x)
        return x + self.w2(jax.nn.silu(self.w1(h)) * self.w3(h))


class Llama(nnx.Module):
    """Its blocks are one stack, which runs under `scan`."""

    def __init__(self, config):
        rngs = nnx.Rngs(0)
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.table = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def __call__(self, ids):
        run = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.table.attend(self.norm(run(self.table(ids), self.blocks)))


def main():
    """Returns how far Flax's logits are from transformers', as a share of the largest."""
    hub = snapshot_download("HuggingFaceTB/SmolLM2-135M")
    x = np.random.default_rng(0).integers(0, 50, (2, 9))
    torch.manual_seed(0)
    old = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(hub, **TINY)).eval()
    tlx_optim.save("tiny.safetensors", None, old, probe=lambda: old(torch.tensor(x)).logits)

    tiny = Llama(old.config)
    big = nnx.eval_shape(lambda: Llama(AutoConfig.from_pretrained(hub)))

    report = tlx_optim.load("tiny.safetensors", None, tiny, probe=lambda: tiny(x))
    report.mapping.save("llama.json")
    tlx_optim.load(hub, None, big, mapping="llama.json")
    tlx_optim.export("tuned", big, like=hub, mapping="llama.json")
    assert tlx_optim.verify("tiny.safetensors", tiny, lambda: tiny(x)).agrees

    print(report.mapping)
    unseen = np.random.default_rng(1).integers(0, 49152, (2, 16))
    back = AutoModelForCausalLM.from_pretrained("tuned", dtype="float32")
    expected = back(torch.tensor(unseen)).logits.detach().numpy()
    return float(np.abs(big(unseen) - expected).max() / np.abs(expected).max())


if __name__ == "__main__":
    print(f"The logits differ by {main():.0e} of the largest.")
