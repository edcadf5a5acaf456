"""A model of NumPy weights, and the optimizer that the tests' configs describe."""

import math

import numpy as np

import tlx_optim
from tlx_optim import lr


def model():
    return {name: np.ones(2) for name in ("body.weight", "body.bias", "head.weight", "head.bias")}


def by_hand(weights):
    return tlx_optim.AdamW(
        lr.LinearWarmup(lr.CosineAnnealingDecay(0.001, 10), 2, 0, 0.001),
        amsgrad=True,
        grad_clip=tlx_optim.ClipByGlobalNorm(1, math.inf),
        params=tlx_optim.groups(weights, {"*.bias": {"weight_decay": 0.25}}),
    )
