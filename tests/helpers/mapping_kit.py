"""Mappings from transformers into tests/real_models/llama.py: proven, or written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import tlx_optim
from tests.real_models import llama

DENSE = "out in -> in out"
LARGER = {
    "vocab_size": 70,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 12,
}


def of(*entries, **more):
    return tlx_optim.WeightMapping({"entries": list(entries), **more})


def proven(tiny, **options):
    """Ports `tiny` into Flax with a probe, and returns the path of the mapping's file."""
    small, ids = llama.FlaxLlama(tiny.config, **options), llama.tokens()
    tlx_optim.save("tiny.safetensors", None, tiny, probe=lambda: llama.logits(tiny, ids))
    report = tlx_optim.load("tiny.safetensors", None, small, probe=lambda: small(ids))
    report.mapping.save("proven.json")
    return "proven.json"


def abstract(config, options, is_sharded=False):
    """Returns a model with no values. If sharded, its last axes lie across four devices."""
    model = nnx.eval_shape(lambda: llama.FlaxLlama(config, **options))
    mesh = Mesh(np.array(jax.devices()[:4]), ("model",))
    for _, variable in nnx.to_flat_state(nnx.state(model)) if is_sharded else ():
        old = variable.get_value()
        spec = PartitionSpec(*[None] * (old.ndim - 1), "model" if old.shape[-1] % 4 == 0 else None)
        sharding = NamedSharding(mesh, spec)
        variable.set_value(jax.ShapeDtypeStruct(old.shape, old.dtype, sharding=sharding))
    return model


def llama_entries(scan=False, in_pairs=False, head_axes=True):
    """Returns the entries for `FlaxLlama` with these options, from transformers' live names."""

    def entry(model, file, pattern=None, **more):
        name = f"blocks.{model}[{{i}}]" if scan else f"blocks.{{i}}.{model}"
        more |= {"pattern": pattern} if pattern else {}
        return {"model": name, "file": f"model.layers.{{i}}.{file}", **more}

    plain = "(heads size) in -> in heads size" if head_axes else DENSE
    pairs = "heads (half two)" if head_axes else "(heads half two)"
    rope = {"pattern": f"(heads two half) in -> in {pairs}", "where": "head_size = two half"}
    rotated = rope if in_pairs else {"pattern": plain}
    entries = [
        {"model": "table.embedding", "file": "model.embed_tokens.weight"},
        {"model": "last.scale", "file": "model.norm.weight"},
        entry("n1.scale", "input_layernorm.weight"),
        entry("n2.scale", "post_attention_layernorm.weight"),
        entry("attention.wq.kernel", "self_attn.q_proj.weight", **rotated),
        entry("attention.wk.kernel", "self_attn.k_proj.weight", **rotated),
        entry("attention.wv.kernel", "self_attn.v_proj.weight", plain),
        entry("attention.wo.kernel", "self_attn.o_proj.weight", DENSE),
    ]
    names = {"w1": "gate", "w3": "up", "w2": "down"}.items()
    return entries + [entry(f"ffn.{a}.kernel", f"mlp.{b}_proj.weight", DENSE) for a, b in names]


def assert_same_logits(flax_model, torch_model, seed=5):
    ids = llama.tokens(seed, vocabulary=torch_model.config.vocab_size)
    with torch.no_grad():
        wanted = llama.logits(torch_model, ids).numpy()
    assert_allclose(flax_model(ids), wanted, atol=1e-4 * np.abs(wanted).max())


def from_pretrained(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(info.values())
    return model.eval()


def tune(model):
    nnx.update(model, jax.tree.map(lambda x: x + 0.1 * jnp.sin(9 * x), nnx.state(model, nnx.Param)))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
