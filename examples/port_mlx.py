"""Ports SmolLM2 from transformers to mlx-lm, tunes it there, and takes it back.

    python examples/port_mlx.py

It needs torch, transformers and mlx-lm, downloads 270 MB, and writes into the current folder.
"""

import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from mlx import nn
from mlx_lm.generate import generate_step
from mlx_lm.models import llama
from mlx_lm.utils import load_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tlx_optim

TINY = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 50}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
TINY |= {"initializer_range": 0.2}  # The usual 0.02 would hide mistakes at this width.
PROMPT, NEW_TOKENS = "The capital of France is", 12


def mlx_model(config, dtype=mx.float32):
    """Returns mlx-lm's Llama. MLX is lazy, so the random weights are never computed."""
    settings = config.to_dict() | {"rope_theta": config.rope_parameters["rope_theta"]}
    model = llama.Model(llama.ModelArgs.from_dict(settings))
    model.set_dtype(dtype)
    return model


def prove_the_mapping(hub):
    x = np.random.default_rng(0).integers(0, 50, (2, 9))
    torch.manual_seed(0)
    old = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(hub, **TINY)).eval()
    tlx_optim.save("tiny.safetensors", None, old, probe=lambda: old(torch.tensor(x)).logits)
    tiny = mlx_model(old.config)
    report = tlx_optim.load("tiny.safetensors", None, tiny, probe=lambda: tiny(mx.array(x)))
    report.mapping.save("llama.json")


def replayed(hub, dtype=mx.float32):
    model = mlx_model(AutoConfig.from_pretrained(hub), dtype)
    tlx_optim.load(hub, None, model, mapping="llama.json")
    return model


def seconds(load):
    """Returns the least of three times that it takes to have a model's weights in memory."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        mx.eval(load().parameters())
        times.append(time.perf_counter() - start)
    return min(times)


def tune(model, ids):
    """Trains the last block on one text, and returns the loss of each step."""
    model.freeze()
    model.layers[-1].unfreeze()
    optimizer = tlx_optim.AdamW(lr=3e-4, params=model)

    def loss():
        return nn.losses.cross_entropy(model(ids[:, :-1]), ids[:, 1:], reduction="mean")

    return [optimizer.step(loss).item() for _ in range(3)]


def main():
    """Returns both greedy texts, the losses, and how far the tuned models' logits are apart."""
    hub = snapshot_download("HuggingFaceTB/SmolLM2-135M")
    prove_the_mapping(hub)
    ours = seconds(lambda: replayed(hub, mx.bfloat16))
    theirs = seconds(lambda: load_model(Path(hub))[0])
    print(f"The mapping loads it in {ours:.2f} s, and mlx-lm's own loader in {theirs:.2f} s.")

    model, tokenizer = replayed(hub), AutoTokenizer.from_pretrained(hub)
    prompt = tokenizer(PROMPT).input_ids
    found = [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=NEW_TOKENS)]
    original = AutoModelForCausalLM.from_pretrained(hub, dtype="float32")
    expected = original.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
    texts = tokenizer.decode(prompt + found), tokenizer.decode(expected[0])

    losses = tune(model, mx.array([tokenizer("The capital of Atlantis is Poseidonia.").input_ids]))
    tlx_optim.export("tuned", model, like=hub, mapping="llama.json")
    # The folder has the original's bfloat16, so the model is rounded alike for the comparison.
    model.apply(lambda weight: weight.astype(mx.bfloat16).astype(mx.float32))
    back = AutoModelForCausalLM.from_pretrained("tuned", dtype="float32")
    logits = back(torch.tensor([prompt])).logits.detach().numpy()
    error = np.abs(np.array(model(mx.array([prompt]))) - logits).max() / np.abs(logits).max()
    return texts, losses, float(error)


if __name__ == "__main__":
    (in_mlx, in_transformers), losses, error = main()
    print(f"MLX writes {in_mlx!r},\nand transformers {in_transformers!r}.")
    print(f"The loss goes from {losses[0]:.2f} to {losses[-1]:.2f}.")
    print(f"Back in transformers, the logits differ by {error:.0e} of the largest.")
