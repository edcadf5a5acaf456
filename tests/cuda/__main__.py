"""Check every path and interface on a CUDA card, time them, and write the figures as JSON.

python -m tests.cuda
"""

import argparse
import importlib.metadata
import json
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks import cuda_step as benchmark
from tests.cuda import on_jax
from tests.cuda.runner import run_checks, summarize

#: After this many seconds no check is begun, and after that many no timing.
CHECKS_END, TIMING_ENDS = 270, 420


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--interpret", action="store_true", help="a short run on the CPU, in Triton's interpreter"
    )
    parser.add_argument(
        "--only", default="", help="only checks and timings with this in their name"
    )
    parser.add_argument("--no-timing", action="store_true", help="only the checks")
    parser.add_argument("--json", type=Path, default="cuda.json", help="by default cuda.json")
    options, started = parser.parse_args(), time.time()
    os.environ.pop("TL_BACKEND", None)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take the card for itself.
    if options.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    device = "cpu" if options.interpret else benchmark.card()
    figures = {"device": "CPU" if options.interpret else torch.cuda.get_device_name(device)}
    for package in importlib.metadata.distributions():
        if package.name in ("torch", "triton", "jax", "optax", "bitsandbytes", "timm"):
            figures[package.name] = package.version
    print(", ".join(f"{key} {value}" for key, value in figures.items()), flush=True)

    outcomes = run_checks(device, options.only, started + CHECKS_END * (1 + 9 * options.interpret))
    summarize(outcomes)
    figures["checks"] = {": ".join(task): found for task, found in outcomes.items()}
    rows = [row for row in benchmark.ROWS if options.only in f"timing: {row}"] * (
        not options.no_timing
    )
    if options.interpret:
        print("The times below only show that the benchmark runs.")
        timing = {"most_queued": 1, "rounds": 1, "seconds_per_round": 0}
        timings = benchmark.report(device, {"tiny": [(4,)]}, rows[:1], **timing)
    else:
        timings = benchmark.report(device, benchmark.SHAPES, rows)
    try:
        for size, row, times in timings:
            figures.setdefault("milliseconds", {}).setdefault(size, {})[row] = times
            if time.time() > started + TIMING_ENDS:
                print("The rest is not timed, for lack of time.")
                break
        if not (options.interpret or options.no_timing) and options.only in "timing: jax":
            figures["milliseconds in JAX"] = on_jax.report()
    finally:
        figures["seconds"] = round(time.time() - started)
        options.json.write_text(json.dumps(figures, indent=1))
    if failed := [task for task, found in outcomes.items() if found["result"] == "failed"]:
        sys.exit(f"{len(failed)} checks failed")


if __name__ == "__main__":
    main()
