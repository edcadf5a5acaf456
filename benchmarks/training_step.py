"""AdamW's share of one whole training step, for a torch transformer of each workload.

python -m benchmarks.training_step
"""

import statistics
import time
from functools import partial

import torch
from torch import nn

import tlx_optim.torch
from benchmarks.common import WORKLOADS, median_ms

#: Sequences, and tokens in each.
BATCHES = [(4, 32), (8, 128)]
OPTIMIZERS = {
    "torch's default": torch.optim.AdamW,
    "torch's fused": partial(torch.optim.AdamW, fused=True),
    "ours": tlx_optim.torch.AdamW,
}


def measure(batch, width, layers, words):
    """For each optimizer, the milliseconds of a whole step and of `step()` within it."""
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        for _ in range(layers)
    ]
    model, tokens = nn.Sequential(nn.Embedding(words, width), *blocks), torch.randint(words, batch)
    updates = {name: [] for name in OPTIMIZERS}

    def step(name, optimizer):
        optimizer.zero_grad()
        logits = model(tokens) @ model[0].weight.T
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten()).backward()
        start = time.perf_counter()
        optimizer.step()
        updates[name].append(1e3 * (time.perf_counter() - start))

    steps = {
        name: partial(step, name, build(model.parameters(), 1e-5))
        for name, build in OPTIMIZERS.items()
    }
    wholes = median_ms(steps, seconds_per_round=0.5)
    return {name: (wholes[name], statistics.median(updates[name])) for name in steps}


if __name__ == "__main__":
    for size, shape in WORKLOADS.items():
        for batch in BATCHES:
            cells = [
                f"{name} {update:.1f} of {whole:.0f} ms ({update / whole:.1%})"
                for name, (whole, update) in measure(batch, **shape).items()
            ]
            print(f"{size}, {batch[0]} x {batch[1]} tokens:", ", ".join(cells), flush=True)
