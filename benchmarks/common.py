"""The workloads, and how time and memory are measured."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path

import numpy as np

WORKLOADS = {
    "many": {"width": 32, "layers": 25, "words": 100},
    "large": {"width": 512, "layers": 8, "words": 8000},
}


def transformer_shapes(width, layers, words):
    d = width
    layer = [(3 * d, d), (3 * d,), (d, d), (d,), (4 * d, d), (4 * d,), (d, 4 * d), *[(d,)] * 5]
    return [(words, d), *layer * layers]


def llama_shapes(width, layers, words, key_width, hidden):
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    mlp = [(hidden, width), (hidden, width), (width, hidden)]
    return [(words, width), *[*attention, *mlp, (width,), (width,)] * layers, (width,)]


#: The weights of GPT-2 (124M values) and of Llama-3.2-1B (1,236M).
MODELS = {
    "GPT-2": [*transformer_shapes(width=768, layers=12, words=50257), (1024, 768), (768,), (768,)],
    "Llama-1B": llama_shapes(width=2048, layers=16, words=128256, key_width=512, hidden=8192),
}


def random_arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return [0.02 * rng.standard_normal(shape, np.float32) for shape in shapes]


def workload(name):
    """The weights and the gradients, as float32 arrays."""
    shapes = transformer_shapes(**WORKLOADS[name])
    return random_arrays(shapes, 0), random_arrays(shapes, 1)


def our_step(backend, optimizer, weights, grads):
    """A function that takes one step through the public API."""
    weights = [backend.new_weight(array) for array in weights]
    grads = [backend.from_numpy(array) for array in grads]
    return lambda: optimizer.apply_gradients(zip(grads, weights))


def median_ms(steps, wait=lambda: None, rounds=5, seconds_per_round=0.08):
    """The median time of each function in the dict `steps`.

    They take turns, so that a slow spell of the machine falls on all alike. `wait` lets a
    framework's queued work finish.
    """
    for step in steps.values():
        for _ in range(3):
            step()
        wait()
    samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            # Not counted: the threads of the contender before may still be spinning.
            step()
            wait()
            turn_ends, taken = time.perf_counter() + seconds_per_round, 0
            while taken < 2 or time.perf_counter() < turn_ends:
                start = time.perf_counter()
                step()
                wait()
                samples[name].append(time.perf_counter() - start)
                taken += 1
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def resident_bytes():
    """The memory in use, less what the allocator merely holds on to. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_extra_bytes(call):
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    call()
    return _status("VmHWM") - before


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
