"""One optimizer API for PyTorch, TensorFlow, JAX, MLX, Paddle, MindSpore, Jittor and NumPy."""

import importlib
from typing import TYPE_CHECKING

from tlx_optim import lr
from tlx_optim.adapters.takeover import from_native
from tlx_optim.adapters.trainer import to_native
from tlx_optim.backends import Backend, available_backends, get_backend, register_backend
from tlx_optim.clip import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue, GradClip
from tlx_optim.config.building import create, from_config, list_optimizers
from tlx_optim.ir.rule import MatrixRule, Rule, Slot
from tlx_optim.layers.layout import Layout
from tlx_optim.layers.table import register_layer
from tlx_optim.loss_scale import LossScale
from tlx_optim.optimizer import Optimizer
from tlx_optim.patterns import groups
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.adan import Adan, AdanBelief
from tlx_optim.rules.ademamix import AdEMAMix
from tlx_optim.rules.ftrl import Ftrl
from tlx_optim.rules.lamb import Lamb
from tlx_optim.rules.lars import LARS
from tlx_optim.rules.lion import Lion
from tlx_optim.rules.muon import Muon
from tlx_optim.rules.nadam import Nadam
from tlx_optim.rules.prodigy import Prodigy
from tlx_optim.rules.radam import RAdam
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.schedule_free import ScheduleFreeAdamW
from tlx_optim.rules.sgd import SGD, Momentum
from tlx_optim.step.pipeline import NonFiniteGradientError

if TYPE_CHECKING:
    from tlx_optim.io.loading import compare, load, verify
    from tlx_optim.io.report import LoadReport
    from tlx_optim.io.saving import export, save
    from tlx_optim.port.probe.comparison import Comparison, PortError
    from tlx_optim.port.replay.weight_mapping import WeightMapping
else:
    # A program that only trains never loads the code for files and porting.
    _ON_FIRST_USE = {
        "export": "tlx_optim.io.saving",
        "compare": "tlx_optim.io.loading",
        "load": "tlx_optim.io.loading",
        "LoadReport": "tlx_optim.io.report",
        "save": "tlx_optim.io.saving",
        "verify": "tlx_optim.io.loading",
        "Comparison": "tlx_optim.port.probe.comparison",
        "PortError": "tlx_optim.port.probe.comparison",
        "WeightMapping": "tlx_optim.port.replay.weight_mapping",
    }

    def __getattr__(name):
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'tlx_optim' has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)

    def __dir__():
        return sorted({*globals(), *_ON_FIRST_USE})


__version__ = "0.2.0"

__all__ = [
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdanBelief",
    "Backend",
    "ClipByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Comparison",
    "Ftrl",
    "GradClip",
    "Lamb",
    "Layout",
    "Lion",
    "LoadReport",
    "LossScale",
    "MatrixRule",
    "Momentum",
    "Muon",
    "Nadam",
    "NonFiniteGradientError",
    "Optimizer",
    "PortError",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
    "WeightMapping",
    "available_backends",
    "compare",
    "create",
    "export",
    "from_config",
    "from_native",
    "get_backend",
    "groups",
    "list_optimizers",
    "load",
    "lr",
    "register_backend",
    "register_layer",
    "save",
    "to_native",
    "verify",
]
