"""Runs of MLX's optimizers, the oracle of `convention="mlx"`, on the data of native_runs."""

from functools import cache

import numpy as np

import tlx_optim
from tests.helpers.native_runs import DECAY, DROP, EPS, GRADS, LR, START, STEPS
from tests.helpers.native_runs import OURS as SHARED

_ADAM, _MUON = {"betas": [0.85, 0.995], "eps": EPS}, {"momentum": 0.9, "scale": "original"}
#: Each case in our words, where those differ from the other frameworks' cases.
OURS = SHARED | {
    "Adagrad": (tlx_optim.Adagrad, {"initial_accumulator_value": 0, "eps": 1e-8}),
    "Adam, corrected": (tlx_optim.Adam, SHARED["Adam"][1] | {"bias_correction": True}),
    "AdamW, corrected": (tlx_optim.AdamW, SHARED["Adam"][1] | {"bias_correction": True}),
    "Adafactor, defaults": (tlx_optim.Adafactor, {}),
    "Muon": (tlx_optim.Muon, _MUON),
    "Muon, no nesterov": (tlx_optim.Muon, _MUON | {"nesterov": False}),
}
#: MLX's class, and its arguments.
NATIVE = {
    "SGD": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9}),
    "Momentum, dampening": ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adagrad": ("Adagrad", {"eps": 1e-8}),
    "Adadelta": ("AdaDelta", {"rho": 0.9, "eps": 0.01}),
    "RMSprop": ("RMSprop", {"alpha": 0.9, "eps": 1e-12}),
    "Adam": ("Adam", _ADAM),
    "Adam, corrected": ("Adam", _ADAM | {"bias_correction": True}),
    "AdamW": ("AdamW", _ADAM),
    "AdamW, corrected": ("AdamW", _ADAM | {"bias_correction": True}),
    "Adamax": ("Adamax", _ADAM),
    "Lion": ("Lion", {"betas": [0.85, 0.95]}),
    "Adafactor": (
        "Adafactor",
        {"eps": (1e-14, 1e-3), "clip_threshold": 1.1, "relative_step": False},
    ),
    "Adafactor, defaults": ("Adafactor", {"relative_step": False}),
    "Muon": ("Muon", {"momentum": 0.9}),
    "Muon, no nesterov": ("Muon", {"momentum": 0.9, "nesterov": False}),
}


@cache
def reference(case):
    """Where MLX's optimizer has no decay, the decay is added to its gradient."""
    import mlx.core as mx
    from mlx import optimizers

    name, arguments = NATIVE[case]
    ends = []
    for start, grads, decay in zip(START, GRADS[:STEPS].swapaxes(0, 1), (0.0, DECAY, 0.0)):
        optimizer, w = getattr(optimizers, name)(LR, **arguments), mx.array(start)
        if hasattr(optimizer, "weight_decay"):
            optimizer.weight_decay, decay = decay, 0.0
        for step, grad in enumerate(grads):
            optimizer.learning_rate = LR if step < DROP else LR / 10
            w = optimizer.apply_gradients({"w": mx.array(grad) + decay * w}, {"w": w})["w"]
        ends.append(np.array(w))
    return np.array(ends)
