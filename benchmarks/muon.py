"""Muon against `torch.optim.Muon` at equal precision, and its step on several ranks.

python -m benchmarks.muon
python -m benchmarks.muon --distance openai-community/gpt2
torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.muon
"""

import argparse
import os
import statistics
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from timeit import timeit

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

import tlx_optim.torch
from benchmarks.common import median_ms
from benchmarks.peers.muon import in_the_weights_dtype

DTYPES = ("float32", "bfloat16")


def block(width):
    """The six matrices of a transformer block, with gradients."""
    torch.manual_seed(0)
    sizes = [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)]
    return torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in sizes))


def backward(model, width):
    model.zero_grad()
    model(torch.randn(256, width)).square().mean().backward()
    return model


def against_torch(width, dtype):
    ours, theirs = (backward(block(width), width).parameters() for _ in range(2))
    ours, theirs = tlx_optim.torch.Muon(ours, ns_dtype=dtype), torch.optim.Muon(theirs)

    def their_step():
        with in_the_weights_dtype() if dtype == "float32" else nullcontext():
            theirs.step()

    ms = median_ms({"torch": their_step, "ours": ours.step}, rounds=4)
    return f"torch {ms['torch']:.1f} ms, ours {ms['ours']:.1f} ms, {ms['torch'] / ms['ours']:.2f}x"


def distances(name):
    """The least and the most that bfloat16 is off, on the matrices of a real model's gradient."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    tokens = tokens[0, :1024].view(4, 256)
    model(tokens, labels=tokens).loss.backward()

    def update(kind, grad):
        weight = torch.zeros_like(grad, requires_grad=True)
        weight.grad = grad
        kind([weight], 1.0).step()
        return weight.detach()

    found = []
    # Every fifth hidden matrix, so that all kinds and depths are among them.
    for weight in [x for x in model.parameters() if x.ndim == 2][2::5]:
        exact = update(tlx_optim.torch.Muon, weight.grad.double())
        kinds = torch.optim.Muon, partial(tlx_optim.torch.Muon, ns_dtype="bfloat16")
        found.append([(update(x, weight.grad) - exact).norm() / exact.norm() for x in kinds])
    theirs, ours = torch.tensor(found).T
    spans = [f"{x.min():.3f} to {x.max():.3f}" for x in (theirs, ours, ours / theirs)]
    return "torch {}, ours {}, which is {} times as far".format(*spans)


def across_ranks(width, name, **options):
    """Each rank's time and arithmetic, as a share of what it needs for the whole model alone."""
    models = {
        "alone": block(width),
        "DDP": torch.nn.parallel.DistributedDataParallel(block(width)),
        "FSDP2": fully_shard(block(width)),
    }
    optimizers, products = {}, {}
    for engine, model in models.items():
        build = getattr(tlx_optim.torch, name)
        optimizers[engine] = build(backward(model, width).parameters(), **options)
        optimizers[engine].step()
        backward(model, width)
        with FlopCounterMode(display=False) as counter:
            optimizers[engine].step()
        products[engine] = counter.get_total_flops()

    def step_ms(engine):
        backward(models[engine], width)  # DDP's ranks share a step only after a backward pass.
        dist.barrier()
        return 1e3 * timeit(lambda: (optimizers[engine].step(), dist.barrier()), number=1)

    rounds = [list(map(step_ms, models)) for _ in range(7)]
    ms = dict(zip(models, map(statistics.median, zip(*rounds))))
    cells = [f"alone {ms['alone']:.0f} ms"]
    for engine in ("DDP", "FSDP2"):
        cells.append(f"{engine} {ms[engine] / ms['alone']:.2f} of the time")
        if products["alone"]:
            cells[-1] += f" and {products[engine] / products['alone']:.2f} of the products"
    return ", ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", nargs="+", type=int, default=[1024])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--distance", metavar="MODEL", help="measure errors, and not time")
    options = parser.parse_args()
    if options.distance:
        print(f"distance from float64: {distances(options.distance)}")
        return
    if "RANK" not in os.environ:
        for width in options.widths:
            for dtype in options.dtypes:
                print(f"width {width}, {dtype}: {against_torch(width, dtype)}", flush=True)
        return
    dist.init_process_group("gloo")
    for width in options.widths:
        for dtype in options.dtypes:
            result = across_ranks(width, "Muon", ns_dtype=dtype)
            print(f"rank {dist.get_rank()}, width {width}, {dtype}: {result}", flush=True)
        result = across_ranks(width, "Adafactor")
        print(f"rank {dist.get_rank()}, width {width}, Adafactor: {result}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
