"""A mapping of Llama and Mixtral into tests/real_models/llama.py, written by hand."""

import numpy as np
import torch
from numpy.testing import assert_allclose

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


def llama_entries(scan=False, in_pairs=False, head_axes=True, experts=None, is_tied=True):
    """Returns the entries for `FlaxLlama` with these options, from transformers' live names."""

    def entry(model, file, pattern=None, expert="", **more):
        places = ", ".join(filter(None, ["{i}" * scan, expert]))
        names = [
            (f"blocks.{x}" if scan else f"blocks.{{i}}.{x}") + (f"[{places}]" if places else "")
            for x in model.split()
        ]
        more |= {"pattern": pattern} if pattern else {}
        return {"model": names, "file": f"model.layers.{{i}}.{file}", **more}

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
    if not is_tied:
        entries.append({"model": "unembed.kernel", "file": "lm_head.weight", "pattern": DENSE})
    if not experts:
        names = {"w1": "gate", "w3": "up", "w2": "down"}.items()
        return entries + [entry(f"ffn.{a}.kernel", f"mlp.{b}_proj.weight", DENSE) for a, b in names]
    at, expert = ("ffn.experts.{e}", "") if experts == "list" else ("ffn.experts", "{e}")
    fused = "(gate + up) in -> in gate, in up"
    return [
        *entries,
        entry("ffn.router.kernel", "mlp.gate.weight", DENSE),
        entry(f"{at}.w1.kernel {at}.w3.kernel", "mlp.experts.gate_up_proj[{e}]", fused, expert),
        entry(f"{at}.w2.kernel", "mlp.experts.down_proj[{e}]", DENSE, expert),
    ]


def assert_same_logits(flax_model, torch_model, seed=5):
    ids = llama.tokens(seed, vocabulary=torch_model.config.vocab_size)
    with torch.no_grad():
        wanted = llama.logits(torch_model, ids).numpy()
    assert_allclose(flax_model(ids), wanted, atol=1e-4 * np.abs(wanted).max())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
