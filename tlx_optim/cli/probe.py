"""The check that `doctor` runs on one backend, in a process of its own.

python -m tlx_optim.cli.probe BACKEND RESULT.json
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import tlx_optim
from tlx_optim.backends import Backend, get_backend
from tlx_optim.backends.devices import accelerators

STEPS = 20
TOLERANCE = 2e-5
# One of each family of kernels: a plain one, one with bias correction, and one with norms.
OPTIMIZERS = {
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "AdamW": {"lr": 0.05, "weight_decay": 0.01},
    "Lamb": {"lr": 0.1, "weight_decay": 0.01},
}


def probe(name: str) -> dict[str, Any]:
    backend = get_backend(name)
    errors = {optimizer: _parity_error(backend, optimizer) for optimizer in OPTIMIZERS}
    off = [optimizer for optimizer, error in errors.items() if not error <= TOLERANCE]
    return {
        "version": backend.version(),
        "devices": ["cpu", *accelerators(name)],
        "errors": errors,
        "problem": f"{', '.join(off)}: further than {TOLERANCE} from float64" if off else None,
    }


def _parity_error(backend: Backend, optimizer: str) -> float:
    """The gap to the float64 reference, as a share of the distance that the weight moved."""
    rng = np.random.default_rng(0)
    start = rng.normal(0, 0.1, (5, 7)).astype("float32")
    grads = rng.normal(0.5, 1, (STEPS, *start.shape)).astype("float32")

    def train(on: Backend, dtype: str) -> np.ndarray:
        weight = on.new_weight(start.astype(dtype))
        opt = getattr(tlx_optim, optimizer)(backend=on.name, **OPTIMIZERS[optimizer])
        for grad in grads:
            opt.apply_gradients([(on.from_numpy(grad.astype(dtype), weight), weight)])
        return on.to_numpy(weight)

    reference = train(get_backend("numpy"), "float64")
    gap = np.abs(train(backend, "float32") - reference).max()
    return float(gap / np.abs(reference - start).max())


if __name__ == "__main__":
    # Frameworks print as they load, so the result goes to a file.
    Path(sys.argv[2]).write_text(json.dumps(probe(sys.argv[1])))
