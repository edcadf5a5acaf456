"""Runs of optax's optimizers, the oracle of `convention="optax"`, on the data of native_runs.

They are in float64: in float32, optax's own RAdam is further off than the tolerance.
"""

from functools import cache

import numpy as np

import tlx_optim
from tests.helpers.native_runs import DECAY, DROP, EPS, GRADS, LR, START, STEPS
from tests.helpers.native_runs import OURS as SHARED

_ADAM = {"b1": 0.85, "b2": 0.995, "eps": EPS}
_WARMUP = {"beta_1": 0.85, "beta_2": 0.995, "eps": EPS, "warmup_steps": 30}
_LARS = {"momentum": 0.8, "trust_coefficient": 0.5, "eps": EPS}
_MUON = {"beta": 0.9, "eps": 1e-7, "consistent_rms": 0.2}
#: Each case in our words, where those differ from the other frameworks' cases.
OURS = SHARED | {
    "Nadam, decoupled": (tlx_optim.Nadam, SHARED["Nadam"][1] | {"decoupled_weight_decay": True}),
    "ScheduleFreeAdamW": (tlx_optim.ScheduleFreeAdamW, _WARMUP),
    "AdEMAMix": (tlx_optim.AdEMAMix, {"beta_1": 0.85, "beta_2": 0.995, "beta_3": 0.99, "eps": EPS}),
    "Adan": (tlx_optim.Adan, {"eps": EPS}),
    "LARS": (tlx_optim.LARS, _LARS),
    "LARS, nesterov": (tlx_optim.LARS, _LARS | {"nesterov": True}),
    "Muon, no nesterov": (tlx_optim.Muon, {"momentum": 0.9, "nesterov": False}),
}
#: optax's function, its arguments, and that of its decay. With None, the decay is chained in front.
NATIVE = {
    "SGD": ("sgd", {}, None),
    "Momentum": ("sgd", {"momentum": 0.9}, None),
    "Nesterov": ("sgd", {"momentum": 0.9, "nesterov": True}, None),
    "Adagrad": ("adagrad", {"initial_accumulator_value": 1e-9, "eps": 1e-8}, None),
    "Adadelta": ("adadelta", {"rho": 0.9, "eps": 0.01}, "weight_decay"),
    "RMSprop": ("rmsprop", {"decay": 0.9, "eps": 1e-12}, None),
    "RMSprop, centered, momentum": (
        "rmsprop", {"decay": 0.9, "eps": EPS, "momentum": 0.8, "centered": True}, None
    ),
    "Adam": ("adam", _ADAM, None),
    "Adam, amsgrad": ("amsgrad", _ADAM, None),
    "AdamW": ("adamw", _ADAM, "weight_decay"),
    "Adamax": ("adamaxw", _ADAM, "weight_decay"),
    "Nadam": ("nadam", _ADAM, None),
    "Nadam, decoupled": ("nadamw", _ADAM, "weight_decay"),
    "Lamb": ("lamb", _ADAM, "weight_decay"),
    "RAdam": ("radam", _ADAM, None),
    "AdEMAMix": ("ademamix", _ADAM | {"b3": 0.99}, "weight_decay"),
    "Lion": ("lion", {"b1": 0.85, "b2": 0.95}, "weight_decay"),
    "Adafactor": ("adafactor", {"eps": 1e-14, "clipping_threshold": 1.1}, "weight_decay_rate"),
    "Muon": ("muon", _MUON, "weight_decay"),
    "Muon, no nesterov": ("muon", _MUON | {"nesterov": False}, "weight_decay"),
    "ScheduleFreeAdamW": ("schedule_free_adamw", _ADAM | {"warmup_steps": 30}, "weight_decay"),
    "Adan": ("adan", {"eps": EPS, "eps_root": EPS}, "weight_decay"),
    "LARS": ("lars", _LARS, "weight_decay"),
    "LARS, nesterov": ("lars", _LARS | {"nesterov": True}, "weight_decay"),
}  # fmt: skip


def drops(case):
    """optax's schedule-free AdamW takes no schedule beside its warmup."""
    return case != "ScheduleFreeAdamW"


def run(tx, start, grads):
    """The weights after a step for each of `grads`, which has the steps on its first axis."""
    import jax
    import optax

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    with jax.enable_x64(True):
        start, grads = jax.tree.map(lambda x: jax.numpy.asarray(x, float), (start, grads))
        (end, _), _ = jax.lax.scan(step, (start, tx.init(start)), grads)
        return jax.tree.map(np.array, end)


@cache
def reference(case):
    import optax

    name, arguments, decay_name = NATIVE[case]
    build = getattr(optax, name, None) or getattr(optax.contrib, name)
    lr = optax.piecewise_constant_schedule(LR, {DROP: 0.1}) if drops(case) else LR

    def with_decay(decay):
        if decay_name:
            return build(lr, **arguments, **{decay_name: decay})
        return optax.chain(optax.add_decayed_weights(decay), build(lr, **arguments))

    tx = optax.partition({decay: with_decay(decay) for decay in (0.0, DECAY)}, [0.0, DECAY, 0.0])
    return np.array(run(tx, list(START), list(GRADS[:STEPS].swapaxes(0, 1))))
