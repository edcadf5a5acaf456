"""Peak extra memory and time of `save` and `load`, for Adam on 100M float32 weights.

    python -m benchmarks.checkpoint_memory [--backend torch] [--values 100_000_000] [--layers 25]

The model is square dense layers, which Keras and Paddle hold transposed. The state is the
weights and Adam's two slots. Extra memory is the peak resident size during the call less the size
before it, with the whole state already in memory. Linux only.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import numpy as np

import tlx_optim
from benchmarks.common import peak_extra_bytes
from tlx_optim.backends import get_backend
from tlx_optim.checkpoint.contents import contents_of


def build(framework, width, depth):
    if framework == "torch":
        from torch import nn

        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
    if framework == "paddle":
        from paddle import nn

        return nn.Sequential(*(nn.Linear(width, width, bias_attr=False) for _ in range(depth)))
    if framework == "mindspore":
        from mindspore import nn

        return nn.SequentialCell([nn.Dense(width, width, has_bias=False) for _ in range(depth)])
    import keras

    layers = [keras.layers.Dense(width, use_bias=False) for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *layers])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--backend", default="torch", choices=["torch", "tensorflow", "paddle", "mindspore"]
    )
    parser.add_argument("--values", type=int, default=100_000_000)
    parser.add_argument("--layers", type=int, default=25)
    options = parser.parse_args()

    depth = options.layers
    width = math.isqrt(options.values // depth)
    model, backend = build(options.backend, width, depth), get_backend(options.backend)
    weights = list(contents_of(model, None).params.values())
    gradient = backend.from_numpy(np.full((width, width), 0.1, "float32"))
    opt = tlx_optim.Adam()
    opt.apply_gradients((gradient, weight) for weight in weights)
    backend.to_numpy(backend.unwrap(weights[-1]))  # Waits for a framework that runs ahead.

    state = 3 * 4 * depth * width**2
    print(f"{options.backend}: {depth * width**2:,} weights, a state of {state / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        for call in (tlx_optim.save, tlx_optim.load):
            start = time.perf_counter()
            extra = peak_extra_bytes(lambda call=call: call(path, opt, model))
            seconds = time.perf_counter() - start
            copies = f"{extra / (4 * width**2):.1f} tensors, {extra / state:.2f} of the state"
            print(f"{call.__name__}: {extra / 1e6:.0f} MB extra, {copies}, {seconds:.1f} s")


if __name__ == "__main__":
    main()
