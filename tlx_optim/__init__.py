"""One optimizer API for PyTorch, TensorFlow, PaddlePaddle, MindSpore, JAX, Jittor and NumPy."""

from tlx_optim import lr
from tlx_optim.adapters.takeover import from_native
from tlx_optim.adapters.trainer import to_native
from tlx_optim.backends import Backend, available_backends, get_backend, register_backend
from tlx_optim.clip import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue, GradClip
from tlx_optim.config.building import from_config
from tlx_optim.config.catalog import create, list_optimizers
from tlx_optim.io.exporting import export
from tlx_optim.io.loading import compare, load
from tlx_optim.io.report import LoadReport
from tlx_optim.io.saving import save
from tlx_optim.layers.layout import Layout
from tlx_optim.layers.table import register_layer
from tlx_optim.loss_scale import LossScale
from tlx_optim.optimizer import Optimizer
from tlx_optim.patterns import groups
from tlx_optim.port.probe.comparison import Comparison, PortError
from tlx_optim.rule import MatrixRule, Rule, Slot
from tlx_optim.rules.adadelta import Adadelta
from tlx_optim.rules.adafactor import Adafactor
from tlx_optim.rules.adagrad import Adagrad
from tlx_optim.rules.adam import Adam, AdamW
from tlx_optim.rules.adamax import Adamax
from tlx_optim.rules.adan import Adan, AdanBelief
from tlx_optim.rules.ftrl import Ftrl
from tlx_optim.rules.lamb import Lamb
from tlx_optim.rules.lars import LARS
from tlx_optim.rules.lion import Lion
from tlx_optim.rules.muon import Muon
from tlx_optim.rules.nadam import Nadam
from tlx_optim.rules.radam import RAdam
from tlx_optim.rules.rmsprop import RMSprop
from tlx_optim.rules.schedule_free import ScheduleFreeAdamW
from tlx_optim.rules.sgd import SGD, Momentum
from tlx_optim.step.pipeline import NonFiniteGradientError

__version__ = "0.2.0"

__all__ = [
    "LARS",
    "SGD",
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
    "RAdam",
    "RMSprop",
    "Rule",
    "ScheduleFreeAdamW",
    "Slot",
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
]
