"""Learning-rate schedules: plain Python, and the same on every framework."""

from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.combine import Composed, Repeat, Sequential
from tlx_optim.lr.config import from_config
from tlx_optim.lr.cyclic import CosineAnnealingDecay, CosineAnnealingWarmRestarts, OneCycle
from tlx_optim.lr.decay import (
    Constant,
    ExponentialDecay,
    InverseTimeDecay,
    LambdaDecay,
    Linear,
    MultiStepDecay,
    NaturalExpDecay,
    PiecewiseDecay,
    PolynomialDecay,
    StepDecay,
)
from tlx_optim.lr.plateau import ReduceOnPlateau
from tlx_optim.lr.plotting import plot
from tlx_optim.lr.warmup import (
    CosineAnnealingLRWarmup,
    LinearWarmup,
    MultiStepLRWarmup,
    NoamDecay,
    SchedulerWrapper,
    WarmupStableDecay,
)

__all__ = [
    "Composed",
    "Constant",
    "CosineAnnealingDecay",
    "CosineAnnealingLRWarmup",
    "CosineAnnealingWarmRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LambdaDecay",
    "Linear",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiStepLRWarmup",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycle",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "Repeat",
    "SchedulerWrapper",
    "Sequential",
    "StepDecay",
    "WarmupStableDecay",
    "from_config",
    "plot",
]
