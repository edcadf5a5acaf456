"""The time of a load, with a probe and without, into one Llama in NNX, in Linen and in Equinox.

python -m benchmarks.jax_models
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import tlx_optim
from tests.helpers.immutable_kit import LIBRARIES
from tests.real_models import llama


def seconds(path, model, probe=None):
    """The least of some loads. The first compiles JAX's operations."""
    times = []
    for _ in range(2 if probe else 5):
        start = time.perf_counter()
        assert tlx_optim.load(path, None, model, probe=probe).model is not None
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    source, ids = llama.tiny(num_hidden_layers=8), llama.tokens()
    with tempfile.TemporaryDirectory() as folder:
        port, own = Path(folder, "port.safetensors"), Path(folder, "own.safetensors")
        tlx_optim.save(port, None, source, probe=lambda: llama.logits(source, ids))
        for scan in False, True:
            nnx = llama.FlaxLlama(source.config, in_pairs=True, scan=scan)
            models = {"nnx": (nnx, partial(nnx, ids))}
            for name, kit in LIBRARIES.items():
                models[name] = kit.llama(source.config, scan=scan), partial(kit.run, x=ids)
            for name, (model, probe) in models.items():
                tlx_optim.save(own, None, model)
                probed, plain = seconds(port, model, probe), seconds(own, model)
                print(f"{name}, {scan=}: {probed:.2f} s with a probe, {plain * 1e3:.0f} ms without")


if __name__ == "__main__":
    main()
