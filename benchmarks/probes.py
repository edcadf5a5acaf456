"""The forward passes, the time and the errors of ports by probe, for the published models.

    python -m benchmarks.probes

The models are those of the tests. It downloads 800 MB.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import tlx_optim
from tests.real_models import bert, gpt2, llama, resnet, sources


def measure(title, path, model, batch):
    passes = 0

    def probe():
        nonlocal passes
        passes += 1
        return model(batch)

    start = time.perf_counter()
    verdict = str(tlx_optim.compare(path, model, probe)).splitlines()[-1]
    print(f"{title}: {passes} passes, {time.perf_counter() - start:.1f} s. {verdict}")


def measure_llama(title, path, source, **options):
    ids = llama.tokens(0, vocabulary=source.config.vocab_size)
    tlx_optim.save(path, None, source, probe=lambda: llama.logits(source, ids))
    measure(title, path, llama.FlaxLlama(source.config, **options), ids)


def main():
    as_paddle = tlx_optim.get_backend("paddle").from_numpy
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "port.safetensors")

        def saved(source):
            model, batch, run = source(is_published=True)
            tlx_optim.save(path, None, model.eval(), probe=partial(run, torch.tensor(batch)))
            return getattr(model, "config", None), batch

        _, images = saved(sources.torch_resnet)
        measure("ResNet-18, Keras", path, resnet.keras_resnet18(), np.moveaxis(images, 1, -1))
        config, ids = saved(sources.torch_gpt2)
        measure("distilgpt2, Keras", path, gpt2.keras_gpt2(config), ids)
        measure("distilgpt2, Paddle", path, gpt2.paddle_gpt2(config), as_paddle(ids))
        measure("distilgpt2, exact GELU", path, gpt2.keras_gpt2(config, exact_gelu=True), ids)
        config, ids = saved(sources.torch_bert)
        measure("MiniLM, Keras", path, bert.keras_bert(config), ids)
        measure("MiniLM, Paddle", path, bert.paddle_bert(config), as_paddle(ids))
        smollm = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        measure_llama("SmolLM2, Flax", path, smollm)
        options = {"in_pairs": True, "head_axes": False, "scan": True}
        measure_llama("SmolLM2, Flax, scanned and in pairs", path, smollm, **options)
        for depth in (2, 32, 64, 128):  # The first also compiles JAX's operations.
            source = llama.tiny(num_hidden_layers=depth)
            measure_llama(f"Llama of width 32, {depth} blocks", path, source, in_pairs=True)


if __name__ == "__main__":
    main()
