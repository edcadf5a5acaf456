"""Fine-tune distilgpt2: the peak memory of its steps, and the loss that it ends with. Linux only.

    python -m benchmarks.finetune_memory          # memory
    python -m benchmarks.finetune_memory --loss

Each way has a process of its own. The peak has the weights, gradients, state and activations.
"""

import argparse
import os
import subprocess
import sys

import torch

import tlx_optim
from benchmarks.common import peak_extra_bytes, resident_bytes
from examples.finetune_gpt2 import load_batches, load_model

LENGTH, STEPS, HELD_OUT = 32, 60, 16
_LEAN = {"slot_dtype": "int8", "residual": False, "in_backward": True}
#: The weights' dtype, and our options or else None for `torch.optim.AdamW`.
WAYS = {
    "torch.optim.AdamW": (torch.float32, None),
    "default": (torch.float32, {}),
    "bfloat16 slots": (torch.float32, {"slot_dtype": "bfloat16"}),
    "int8 slots": (torch.float32, {"slot_dtype": "int8"}),
    "bfloat16 weights, torch.optim.AdamW": (torch.bfloat16, None),
    "bfloat16 weights": (torch.bfloat16, {}),
    "bfloat16 weights, everything on": (torch.bfloat16, _LEAN),
}


def stepper(weights, options):
    if options is not None:
        return tlx_optim.AdamW(1e-4, weight_decay=0.1, params=weights, **options).step
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0.1, fused=True)

    def step(loss):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def memory(name):
    dtype, options = WAYS[name]
    model, batches = load_model().to(dtype), load_batches(2, LENGTH)
    weights = list(model.parameters())
    for weight in weights:
        weight.data = weight.data.clone()  # Out of the mapped file.

    # Compilers and libraries are loaded now, so that they are not counted.
    small = [torch.ones(size, dtype=dtype, requires_grad=True) for size in (1, 4096)]
    stepper(small, options)(lambda: sum(map(torch.sum, small)))
    model(batches[0, :, :2], labels=batches[0, :, :2]).loss.backward()
    model.zero_grad()

    def train():
        for batch in batches:
            step(lambda batch=batch: model(batch, labels=batch).loss)

    step, before = stepper(weights, options), resident_bytes()
    own, values = sum(x.nbytes for x in weights), sum(x.numel() for x in weights)
    peak, held = own + peak_extra_bytes(train), own + resident_bytes() - before
    sizes = f"{peak / values:5.2f} bytes a value, and {held / values:5.2f} between steps"
    print(f"{name:37}peak {peak / 1e6:5.0f} MB, {sizes}")


def final_loss(name):
    """The model computes in float32 whatever its weights are: few CPUs are quick in bfloat16."""
    dtype, options = WAYS[name]
    model, batches = load_model().to(dtype), load_batches(STEPS + HELD_OUT, LENGTH)
    # The text changes its subject, so the batches that are held out come from all over it.
    batches = batches[torch.randperm(len(batches), generator=torch.Generator().manual_seed(0))]

    def loss(batch):
        wide = {key: weight.float() for key, weight in model.named_parameters()}
        return torch.func.functional_call(model, wide, batch, {"labels": batch}).loss

    @torch.no_grad()
    def held_out():
        return sum(map(loss, batches[STEPS:])).item() / HELD_OUT

    step, start = stepper(list(model.parameters()), options), held_out()
    for batch in batches[:STEPS]:
        step(lambda batch=batch: loss(batch))
    print(f"{name:37}held-out loss {start:.4f} -> {held_out():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loss", action="store_true", help=f"after {STEPS} steps")
    parser.add_argument("--way", choices=WAYS)
    options = parser.parse_args()
    if options.way:
        (final_loss if options.loss else memory)(options.way)
        return
    # glibc would keep freed tensors, and so count a gradient that is gone.
    environment = os.environ | ({} if options.loss else {"MALLOC_MMAP_THRESHOLD_": "131072"})
    for name in WAYS:
        command = [sys.executable, "-m", __spec__.name, "--way", name, *sys.argv[1:]]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
