"""The optimizers that the checks run. Nothing here imports torch."""

from dataclasses import dataclass
from functools import partial

import tlx_optim
from tlx_optim.testing.conformance import built_in_optimizers


@dataclass(frozen=True)
class OwnRule(tlx_optim.Rule):
    """No known algorithm: it has each operation that ours lack, and a norm of a norm's result."""

    exponent: float = 3.0

    def slots(self):
        return {"mean": 0.0, "before": 0.0}

    def update(self, ops, k, w, g, mean, before):
        unit = g / (ops.norm(g) + 1e-3)
        push = unit / ops.sqrt(ops.norm(unit + mean) ** 1.5 + 1) + 0.1 * g**self.exponent
        nudge = ops.where(g >= before, -abs(mean), (g <= 0) * mean) + 0.1 * ops.sign(g)
        return w - k.lr * (push + 0.1 * ops.maximum(-0.2, nudge)), 0.9 * mean + 0.1 * g, g


def _built_in(name, **settings):
    return partial(getattr(tlx_optim, name), lr=0.1, weight_decay=0.01, **settings)


#: Triton has no kernel for these.
MATRIX_RULES = {
    "Muon": _built_in("Muon", use_muon=True),
    "Adafactor": _built_in("Adafactor", eps=(1e-9, 1e-3)),
}

#: Each takes the keywords of an optimizer.
OPTIMIZERS = {
    **{name: _built_in(name) for name in built_in_optimizers() if name not in MATRIX_RULES},
    "ScheduleFreeAdamW": _built_in("ScheduleFreeAdamW", ema=0.9),
    "Momentum": _built_in("Momentum", momentum=0.9, nesterov=True),
    "Adadelta": _built_in("Adadelta", eps=0.1),
    "RMSprop": _built_in("RMSprop", momentum=0.5, centered=True),
    "Ftrl": _built_in("Ftrl", lr_power=-0.7, l1_regularization_strength=0.01),
    # From its default d0 it would move the weights by little more than their rounding.
    "Prodigy": _built_in("Prodigy", d0=0.5),
    "LARS": _built_in("LARS", trust_coefficient=1.0),
    # A kernel that rounds this beta to float32 is far off, unless the bias correction follows it.
    "AMSGrad": _built_in("Adam", amsgrad=True, beta_2=0.9999),
    "a user's rule": partial(tlx_optim.Optimizer, OwnRule(), lr=0.1),
}

CLIPS = {
    "value": tlx_optim.ClipGradByValue(-0.5, 0.7),
    "norm": tlx_optim.ClipGradByNorm(2.0),
    "global norm": tlx_optim.ClipByGlobalNorm(2.0),
}
