"""The time of a step on a CUDA card with default settings, against what a user would pick instead.

    python -m benchmarks.cuda_step

Up to ten steps are queued at a time, as a training loop runs ahead of the card. The peers from timm
and bitsandbytes are timed if those are installed.
"""

import gc
import importlib.util
import math
import sys
from functools import partial

import torch

import tlx_optim
import tlx_optim.torch as optim
from benchmarks.common import MODELS, WORKLOADS, median_ms, transformer_shapes

SHAPES = {"many": transformer_shapes(**WORKLOADS["many"]), **MODELS}
CLIP = tlx_optim.ClipByGlobalNorm(1.0)
#: The most that a row takes for each value: the weight, its gradient and each contender's slots.
_BYTES = 48
#: A queue this long hides the time that its first step takes on the host.
_QUEUED_MS = 40


def _fused(weights):
    return torch.optim.AdamW(weights, fused=True).step


def _clipped(weights):
    step = _fused(weights)
    return lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), step())


def _averaged(weights):
    step, values = _fused(weights), [x.detach() for x in weights]
    averages = [x.clone() for x in values]
    return lambda: (step(), torch._foreach_lerp_(averages, values, 0.001))


def _from(module, name, **options):
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return None
    return lambda weights: getattr(importlib.import_module(module), name)(weights, **options).step


_FUSED, _INT8 = {"torch fused": _fused}, {"slot_dtype": "int8", "residual": False}
_8_BITS = _FUSED | {"bitsandbytes": _from("bitsandbytes.optim", "AdamW8bit")}
#: The weights' dtype, our class and its keywords, and the peers.
ROWS = {
    "AdamW": ("float32", "AdamW", {}, _FUSED),
    "AdamW, global clip": ("float32", "AdamW", {"grad_clip": CLIP}, {"torch fused": _clipped}),
    "AdamW, ema": ("float32", "AdamW", {"ema": 0.999}, {"torch fused": _averaged}),
    "AdamW, int8": ("float32", "AdamW", _INT8, _8_BITS),
    "bfloat16 AdamW": ("bfloat16", "AdamW", {}, _FUSED),
    "bfloat16 AdamW, bfloat16": ("bfloat16", "AdamW", _INT8 | {"slot_dtype": "bfloat16"}, _FUSED),
    "bfloat16 AdamW, int8": ("bfloat16", "AdamW", _INT8, _8_BITS),
    "SGD with momentum": (
        "float32", "SGD", {"momentum": 0.9},
        {"torch fused": _from("torch.optim", "SGD", momentum=0.9, fused=True)},
    ),
    "RMSprop": ("float32", "RMSprop", {}, {"torch": _from("torch.optim", "RMSprop", foreach=True)}),
    **{x: ("float32", x, {}, {"timm": _from("timm.optim", x)}) for x in ("Lamb", "Lion", "Adan")},
    "Adafactor": ("float32", "Adafactor", {}, {"torch": _from("torch.optim", "Adafactor")}),
}  # fmt: skip
if hasattr(torch.optim, "Muon"):
    ROWS["Muon"] = "float32", "Muon", {}, {"torch": _from("torch.optim", "Muon")}


def card():
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA card here, so nothing was run")
    return "cuda"


def measure(row, shapes, device, most_queued=10, **timing):
    """Milliseconds a step, for each peer and for our two interfaces."""
    dtype, kind, options, peers = ROWS[row]
    if kind == "Muon":  # torch's takes only matrices, and neither is meant for the embedding.
        shapes = [x for x in shapes[1:] if len(x) == 2]
    new = partial(torch.randn, dtype=getattr(torch, dtype), device=device)
    # The contenders share the weights, which leaves the card's memory to their slots.
    weights = [(0.02 * new(shape)).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = 0.02 * new(weight.shape)
    drop_in = getattr(optim, kind)(weights, **options)
    steps = {name: build(weights) for name, build in peers.items() if build}
    steps["drop-in"] = drop_in.step
    # The same optimizer, so that the two share their slots too.
    steps["portable"] = partial(drop_in.wrapped.apply_gradients, [(x.grad, x) for x in weights])
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    alone = median_ms(steps, wait, rounds=1, seconds_per_round=0)
    counts = {name: min(math.ceil(_QUEUED_MS / ms), most_queued) for name, ms in alone.items()}
    queues = {x: lambda x=x: [steps[x]() for _ in range(counts[x])] for x in steps}
    return {name: ms / counts[name] for name, ms in median_ms(queues, wait, **timing).items()}


def report(device, workloads, rows=ROWS, **timing):
    """Print each row as it is timed, and yield its workload, its name and its times."""
    for size, shapes in workloads.items():
        needed = _BYTES * sum(map(math.prod, shapes))
        if device == "cuda" and needed > torch.cuda.get_device_properties(device).total_memory:
            print(f"{size} is passed over: it needs {needed >> 30} GB")
            continue
        for row in rows:
            times = measure(
                row, shapes, device, **{"rounds": 2, "seconds_per_round": 0.03} | timing
            )
            ours = times["drop-in"]
            cells = [f"drop-in {ours:6.2f} ms, portable {times['portable']:6.2f}"]
            cells += [f"{x} {times[x]:.2f} ({times[x] / ours:.2f}x)" for x in list(times)[:-2]]
            print(f"{size:9}{row:25}{'; '.join(cells)}", flush=True)
            yield size, row, times
            gc.collect()


if __name__ == "__main__":
    list(report(card(), SHAPES))
