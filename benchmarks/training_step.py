"""The optimizer's share of one whole training step, for a torch transformer of each workload.

python -m benchmarks.training_step
"""

import torch
from torch import nn

import tlx_optim
from benchmarks.common import WORKLOADS, median_ms

BATCH, LENGTH = 4, 32


def steps(width, layers, words):
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        for _ in range(layers)
    ]
    model = nn.Sequential(nn.Embedding(words, width), *blocks)
    weights, tokens = list(model.parameters()), torch.randint(words, (BATCH, LENGTH))
    ours, fused = tlx_optim.Adam(1e-5), torch.optim.Adam(weights, 1e-5, fused=True)

    def loss():
        logits = model(tokens) @ model[0].weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten())

    def no_update():
        model.zero_grad()
        loss().backward()

    def with_torch():
        no_update()
        fused.step()

    def with_ours():
        ours.apply_gradients(zip(ours.gradient(loss, weights), weights))

    return {"no update": no_update, "torch's fused Adam": with_torch, "our Adam": with_ours}


if __name__ == "__main__":
    for size, shape in WORKLOADS.items():
        times = median_ms(steps(**shape), seconds_per_round=0.3)
        print(f"{size}:", ", ".join(f"{name} {ms:.1f} ms" for name, ms in times.items()))
