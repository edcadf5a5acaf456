"""A small network, and how one process with the whole batch trains it, in float64."""

from functools import partial

import numpy as np

import tlx_optim
from tlx_optim import ClipByGlobalNorm, ClipGradByNorm

STEPS = 4
SAVED_AT = 2
POISONED = 1

_random = np.random.default_rng(0)
# Over two ranks, five rows make uneven shards and one row leaves a shard empty.
SHAPES = {"w1": (5, 4), "b1": (5,), "w2": (1, 5), "b2": (1,)}
START = {name: _random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
BATCHES = _random.normal(size=(STEPS, 8, 5)).astype(np.float32)

# Each builds an optimizer from a schedule and the options. Every clip is small enough to bite.
OPTIMIZERS = {
    "lamb": lambda lr, **options: tlx_optim.Lamb(
        lr, weight_decay=0.1, grad_clip=ClipByGlobalNorm(0.5), **options
    ),
    "sgd": lambda lr, **options: tlx_optim.SGD(lr, **options),
    "lars": lambda lr, **options: tlx_optim.LARS(
        lr, trust_coefficient=1, grad_clip=ClipByGlobalNorm(0.5, norm_type=1), **options
    ),
    "tensor_clip": lambda lr, **options: tlx_optim.Momentum(
        lr, 0.9, grad_clip=ClipGradByNorm(0.2), **options
    ),
    "two_clips": lambda lr, **options: tlx_optim.AdamW(
        lr, eps=0.1, grad_clip=[ClipGradByNorm(1), ClipByGlobalNorm(0.1, "inf")], **options
    ),
}


def bare(kind):
    """What an optimizer must be told about weights that come with no model."""
    return {"use_muon": True} if kind == "Muon" else {}


#: Each also keeps an average and statistics. They have every kind of slot and of number.
KINDS = ("Muon", "Adafactor", "Lion", "RAdam", "ScheduleFreeAdamW", "Prodigy")
CLIPS = {"global": ClipByGlobalNorm(0.5), "tensor": ClipGradByNorm(0.2)}
#: With these, the sums over both ranks raise Prodigy's estimate within the few steps.
_GROWING = {"d0": 0.1, "d_coef": 30.0}
RECIPES = {
    f"{kind} {name}": partial(
        getattr(tlx_optim, kind),
        weight_decay=0.1,
        grad_clip=clip,
        ema=None if (kind, name) == ("ScheduleFreeAdamW", "global") else 0.5,
        stats=True,
        **bare(kind),
        **_GROWING if kind == "Prodigy" else {},
    )
    for kind in KINDS
    for name, clip in CLIPS.items()
}
_QUICK = {
    *("fsdp Muon global", "fsdp Adafactor tensor", "fsdp Lion tensor", "fsdp RAdam global"),
    *("fsdp ScheduleFreeAdamW global", "fsdp drop-in Muon", "fsdp drop-in Adafactor"),
    *("fsdp Prodigy global", "fsdp Prodigy tensor", "mirrored Prodigy global"),
    *("fsdp attention Muon 0", "mirrored Muon global", "mirrored Adafactor tensor"),
    *("workers Muon global", "workers_function Prodigy global"),
}


def is_exhaustive(name):
    """For the results of `KINDS`: whether the quick run leaves this one out."""
    return name not in _QUICK


def build(optimizer, weights, **options):
    schedule = tlx_optim.lr.ExponentialDecay(0.1, 0.8)
    return (OPTIMIZERS | RECIPES)[optimizer](schedule, params=weights, **options)


def squash(z):
    """Arithmetic alone: MindSpore's tanh has only four good digits."""
    return z / (1 + z * z)


def loss(weights, batch, transpose=lambda matrix: matrix.T):
    w1, b1, w2, b2 = weights
    hidden = squash(batch[:, :4] @ transpose(w1) + b1)
    return (hidden @ transpose(w2) + b2 - batch[:, 4:]) ** 2


def gradients(weights, batch):
    """Of the mean of `loss`."""
    w1, b1, w2, b2 = weights
    x, y = batch[:, :4], batch[:, 4:]
    z = x @ w1.T + b1
    hidden = squash(z)
    outer = 2 * (hidden @ w2.T + b2 - y) / len(batch)
    inner = outer @ w2 * (1 - z**2) / (1 + z**2) ** 2
    return [inner.T @ x, inner.sum(0), outer.T @ hidden, outer.sum(0)]


class OneProcess:
    def __init__(self, optimizer="lamb"):
        self.weights = {name: value.astype(np.float64) for name, value in START.items()}
        self.opt = build(optimizer, self.weights, kernel="ops")

    def train(self, steps=range(STEPS), left_out=None):
        weights = list(self.weights.values())
        for step in steps:
            if step != left_out:
                self.opt.apply_gradients(zip(gradients(weights, BATCHES[step]), weights))
            self.opt.lr.step()
        return self
