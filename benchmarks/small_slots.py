"""AdamW with small slots on torch weights, beside bitsandbytes if that is installed.

python -m benchmarks.small_slots          # speed on "large", bytes, and errors
python -m benchmarks.small_slots --gpt    # the held-out loss of examples/gpt.py
"""

import argparse
import importlib.util
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tlx_optim.torch
from benchmarks.common import median_ms, workload
from benchmarks.peers.torch_peers import parameters

STEPS, SHAPE, SEEDS = 1000, (64, 64), range(3)
#: The spread of the logarithms of the gradients' sizes, and the size of one spike in each row.
GRADIENTS = {"spread 0": (0, 0), "spread 1": (1, 0), "spread 2": (2, 0), "spike": (0, 1e5)}
PEER = "torch, fused"


def contenders():
    found = {PEER: partial(torch.optim.AdamW, fused=True)}
    for dtype in ("float32", "bfloat16", "int8"):
        found[dtype] = partial(tlx_optim.torch.AdamW, slot_dtype=dtype)
    if importlib.util.find_spec("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit

        found["bitsandbytes"] = AdamW8bit
    return found


def final_weights(build, spread, spike):
    """Those that had no spike, after gradients of size · (0.3 + noise)."""
    rng = np.random.default_rng(0)
    sizes = np.exp(spread * rng.standard_normal(SHAPE))
    optimizer = build([w := torch.nn.Parameter(torch.zeros(SHAPE))], weight_decay=0)
    for step in range(STEPS):
        w.grad = torch.tensor(sizes * (0.3 + rng.standard_normal(SHAPE)), dtype=torch.float32)
        w.grad[:, 0] += spike * (step == 100)
        optimizer.step()
    return w.detach()[:, bool(spike) :]


def speeds_and_errors(builds):
    arrays = workload("large")
    optimizers = {name: build(parameters(*arrays)) for name, build in builds.items()}
    times = median_ms({name: each.step for name, each in optimizers.items()}, rounds=15)
    exact = {kind: final_weights(builds[PEER], *x) for kind, x in GRADIENTS.items()}
    for name, optimizer in optimizers.items():
        held = [x for entry in optimizer.state.values() for x in entry.values()]
        # bitsandbytes shares its tables of codes among the weights.
        size = sum({x.data_ptr(): x.nbytes for x in held if torch.is_tensor(x)}.values())
        size /= sum(x.size for x in arrays[0])
        ratio = times[PEER] / times[name]
        print(f"{name:15}{times[name]:7.1f} ms {ratio:5.2f}x {size:5.2f} bytes a value", end="")
        for kind, gradients in GRADIENTS.items():
            error = (final_weights(builds[name], *gradients) - exact[kind]).norm()
            print(f", {kind} {error / exact[kind].norm():.1%}", end="")
        print(flush=True)


def gpt_loss(build, seed):
    """The example's AdamW run to its end, in a loop that any torch optimizer fits."""
    gpt = _example()
    task = gpt.Task(gpt.python_docs(), "torch", seed)
    named, schedule = list(task.model.named_parameters()), gpt.schedule_for("adamw", gpt.STEPS)
    groups = [
        {"params": [x for name, x in named if ("norm" in name) == is_norm], "weight_decay": decay}
        for is_norm, decay in [(False, 0.1), (True, 0.0)]
    ]
    optimizer = build(groups, betas=(0.9, 0.99))
    for _ in range(gpt.STEPS):
        for group in optimizer.param_groups:
            group["lr"] = schedule()
        optimizer.zero_grad()
        task.loss().backward()
        torch.nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return task.held_out_loss()


def muon_loss(slot_dtype, seed):
    """The example's own run."""
    gpt = _example()
    task = gpt.Task(gpt.python_docs(), "torch", seed)
    return gpt.train(task, "muon", gpt.STEPS, slot_dtype=slot_dtype)["held_out"][-1][1]


def _example():
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    return importlib.import_module("gpt")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpt", action="store_true", help="train the GPT example with each")
    if not parser.parse_args().gpt:
        speeds_and_errors(contenders())
        return
    runs = {name: partial(gpt_loss, build) for name, build in contenders().items()}
    runs |= {
        f"Muon, {dtype}": partial(muon_loss, dtype) for dtype in ("float32", "bfloat16", "int8")
    }
    for name, run in runs.items():
        losses = list(map(run, SEEDS))
        print(f"{name:15}{np.mean(losses):.3f}:", *(f"{x:.3f}" for x in losses), flush=True)


if __name__ == "__main__":
    main()
