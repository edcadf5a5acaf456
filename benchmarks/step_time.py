"""The time of `apply_gradients` against the framework's fastest own mode.

    python -m benchmarks.step_time torch

Each cell has "auto", the default, and "native" where that path exists.
"""

import argparse
import gc
import importlib
import json
import os
import statistics
from pathlib import Path

import tlx_optim
from benchmarks.common import WORKLOADS, median_ms, our_step, workload
from tlx_optim.kernels.choice import kernels_of

FRAMEWORKS = ("torch", "tensorflow", "paddle", "mindspore")
#: Those that each of the four has itself, and that the geometric mean is taken over.
HEADLINE = ("SGD", "Momentum", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax")
OPTIMIZERS = (*HEADLINE, "Lamb", "Adan")
OPTIONS = {"Momentum": {"momentum": 0.9}, "AdamW": {"weight_decay": 0.01}}


def measure(framework, name, arrays, kernels):
    """Milliseconds a step, for the peer's modes and for our kernels. None if there is no peer."""
    backend = tlx_optim.get_backend(framework)
    peers = importlib.import_module(f"benchmarks.peers.{framework}_peers")
    theirs = peers.modes(name, *arrays)
    if not theirs:
        return None
    ours = {}
    for kernel in kernels:
        optimizer = tlx_optim.create(
            name, backend=framework, kernel=kernel, **OPTIONS.get(name, {})
        )
        step = our_step(backend, optimizer, *arrays)
        try:
            step()
        except ValueError as error:
            if "has no kernel" not in str(error) and kernels_of(backend).native_ops is not None:
                raise
        else:
            ours[kernel] = step
    times = median_ms(theirs | ours, peers.wait)
    mode = min(theirs, key=times.get)
    return {"peer_mode": mode, "peer": times[mode]} | {kernel: times[kernel] for kernel in ours}


def headline_ratio(cells):
    ratios = [cell["peer"] / cell["auto"] for name, cell in cells.items() if name in HEADLINE]
    return statistics.geometric_mean(ratios)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("framework", choices=[*FRAMEWORKS, "jittor"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--kernels", nargs="*", default=["native"], help="to time beside auto")
    parser.add_argument("--json", type=Path, help="a file to add the cells to")
    options = parser.parse_args()
    # Paddle takes one thread unless told otherwise. Both sides follow this setting.
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))

    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for size in options.workloads:
        arrays = workload(size)
        cells = results.setdefault(options.framework, {}).setdefault(size, {})
        for name in options.optimizers:
            cell = measure(options.framework, name, arrays, ["auto", *options.kernels])
            gc.collect()
            if cell is None:
                continue
            cells[name] = cell
            ours = "  ".join(
                f"{kernel} {ms:7.2f} ms {cell['peer'] / ms:5.2f}x"
                for kernel, ms in cell.items()
                if not kernel.startswith("peer")
            )
            print(
                f"{size:6}{name:9}{cell['peer_mode']:>13} {cell['peer']:7.2f} ms  {ours}",
                flush=True,
            )
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
        if set(cells) & set(HEADLINE):
            print(f"{size}: geometric mean {headline_ratio(cells):.2f}x")


if __name__ == "__main__":
    main()
