"""Runs of the frameworks' own optimizers: the oracle of the conventions and of from_native.

Each run has three weights. "plain" has ordinary gradients, some of them zero; "decayed" has weight
decay too; "tiny" has gradients near 1e-6. The learning rate drops tenfold on the way.
"""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

import tlx_optim
from tests.helpers.support import BACKENDS, tensor, values, weight

TOLERANCE = 2e-5
STEPS, TAKEOVER, DROP = 100, 20, 60
LR, DECAY, EPS = 0.01, 0.1, 1e-7
NAMES = ("plain", "decayed", "tiny")

_random = np.random.default_rng(0)
_SCALES = np.array([1, 1, 1e-6], "float32")[:, None, None]
START = 0.02 * _SCALES * _random.normal(size=(3, 4, 6)).astype("float32")
GRADS = _SCALES * _random.normal(0.3, 1, (TAKEOVER + STEPS, 3, 4, 6)).astype("float32")
GRADS[::3, 0, 0] = 0

_ADAM = {"beta_1": 0.85, "beta_2": 0.995, "eps": EPS}
# Uncentered, eps is small enough that a fault of MindSpore's kernel, tested apart, does not show.
_RMS = {"rho": 0.9, "eps": 1e-12}
_ADAFACTOR, _LION = {"eps": (1e-14, 1e-3), "d": 1.1}, {"beta_1": 0.85, "beta_2": 0.95}
# Keras computes as with this beta_1, whichever it is given.
_WARMUP = {"warmup_steps": 30, "beta_1": 1.0}
_CENTERED = {"momentum": 0.8, "centered": True}
#: Each case in our words.
OURS = {
    "SGD": (tlx_optim.SGD, {}),
    "Momentum": (tlx_optim.SGD, {"momentum": 0.9}),
    "Momentum, dampening": (tlx_optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "Nesterov": (tlx_optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "Adagrad": (tlx_optim.Adagrad, {"initial_accumulator_value": 1e-9, "eps": 1e-8}),
    "Adadelta": (tlx_optim.Adadelta, {"rho": 0.9, "eps": 0.01}),
    "RMSprop": (tlx_optim.RMSprop, _RMS),
    "RMSprop, centered, momentum": (tlx_optim.RMSprop, _RMS | _CENTERED | {"eps": EPS}),
    "Adam": (tlx_optim.Adam, _ADAM),
    "Adam, amsgrad": (tlx_optim.Adam, _ADAM | {"amsgrad": True}),
    "AdamW": (tlx_optim.AdamW, _ADAM),
    "Adamax": (tlx_optim.Adamax, _ADAM),
    "Nadam": (tlx_optim.Nadam, _ADAM),
    "Lamb": (tlx_optim.Lamb, _ADAM),
    "Ftrl": (tlx_optim.Ftrl, {"l2_regularization_strength": 0.5}),
    "RAdam": (tlx_optim.RAdam, _ADAM),
    "Lion": (tlx_optim.Lion, _LION),
    "Adafactor": (tlx_optim.Adafactor, _ADAFACTOR),
    "Muon": (tlx_optim.Muon, {"momentum": 0.9}),
    "ScheduleFreeAdamW": (tlx_optim.ScheduleFreeAdamW, _ADAM | _WARMUP),
}

_T, _P = {"betas": (0.85, 0.995), "eps": EPS}, {"beta1": 0.85, "beta2": 0.995, "epsilon": EPS}
_K = {"beta_1": 0.85, "beta_2": 0.995, "epsilon": EPS}
_M = {"beta1": 0.85, "beta2": 0.995, "eps": EPS}
_R = {"rho": 0.9, "epsilon": EPS}
#: The same in each framework's words.
NATIVE = {
    "torch": {
        "SGD": ("SGD", {}),
        "Momentum": ("SGD", {"momentum": 0.9}),
        "Momentum, dampening": ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
        "Adagrad": ("Adagrad", {"initial_accumulator_value": 1e-9, "eps": 1e-8}),
        "Adadelta": ("Adadelta", {"rho": 0.9, "eps": 0.01}),
        "RMSprop": ("RMSprop", {"alpha": 0.9, "eps": 1e-12}),
        "RMSprop, centered, momentum": ("RMSprop", {"alpha": 0.9, "eps": EPS} | _CENTERED),
        "Adam": ("Adam", _T),
        "Adam, amsgrad": ("Adam", _T | {"amsgrad": True}),
        "AdamW": ("AdamW", _T),
        "Adamax": ("Adamax", _T),
        "Nadam": ("NAdam", _T),
        "RAdam": ("RAdam", _T),
        "Adafactor": ("Adafactor", _ADAFACTOR),
    },
    "keras": {
        "SGD": ("SGD", {}),
        "Momentum": ("SGD", {"momentum": 0.9}),
        "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
        "Adagrad": ("Adagrad", {"initial_accumulator_value": 1e-9, "epsilon": 1e-8}),
        "Adadelta": ("Adadelta", {"rho": 0.9, "epsilon": 0.01}),
        "RMSprop": ("RMSprop", {"rho": 0.9, "epsilon": 1e-12}),
        "RMSprop, centered, momentum": ("RMSprop", _R | _CENTERED),
        "Adam": ("Adam", _K),
        "Adam, amsgrad": ("Adam", _K | {"amsgrad": True}),
        "AdamW": ("AdamW", _K),
        "Adamax": ("Adamax", _K),
        "Nadam": ("Nadam", _K),
        "Lamb": ("Lamb", _K),
        "Ftrl": ("Ftrl", {"l2_regularization_strength": 0.5}),
        "Lion": ("Lion", _LION),
        "Adafactor": ("Adafactor", {"epsilon_1": 1e-14, "clip_threshold": 1.1}),
        "Muon": ("Muon", {"momentum": 0.9}),
        "ScheduleFreeAdamW": ("ScheduleFreeAdamW", _K | _WARMUP),
    },
    "paddle": {
        "SGD": ("SGD", {}),
        "Momentum": ("Momentum", {"momentum": 0.9}),
        "Nesterov": ("Momentum", {"momentum": 0.9, "use_nesterov": True}),
        "Adagrad": ("Adagrad", {"initial_accumulator_value": 1e-9, "epsilon": 1e-8}),
        "Adadelta": ("Adadelta", {"rho": 0.9, "epsilon": 0.01}),
        "RMSprop": ("RMSProp", {"rho": 0.9, "epsilon": 1e-12}),
        "RMSprop, centered, momentum": ("RMSProp", _R | _CENTERED),
        "Adam": ("Adam", _P),
        "Adam, amsgrad": ("Adam", _P | {"amsgrad": True}),
        "AdamW": ("AdamW", _P),
        "Adamax": ("Adamax", _P),
        "Nadam": ("NAdam", _P),
        "Lamb": ("Lamb", _P),
        "RAdam": ("RAdam", _P),
    },
    "mindspore": {
        "SGD": ("SGD", {}),
        "Momentum": ("Momentum", {"momentum": 0.9}),
        "Momentum, dampening": ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
        "Adagrad": ("Adagrad", {"accum": 1e-9}),
        "Adadelta": ("Adadelta", {"rho": 0.9, "epsilon": 0.01}),
        "RMSprop": ("RMSProp", {"decay": 0.9, "epsilon": 1e-12}),
        "RMSprop, centered, momentum": ("RMSProp", {"decay": 0.9, "epsilon": EPS} | _CENTERED),
        "Adam": ("Adam", _M),
        "Adam, amsgrad": ("Adam", _M | {"use_amsgrad": True}),
        "AdamW": ("AdamWeightDecay", _M),
        "Adamax": ("AdaMax", _M),
        "Ftrl": ("FTRL", {"l2": 0.5}),
    },
}


def backend_name(convention):
    return "tensorflow" if convention == "keras" else convention


def backend_of(convention):
    return tlx_optim.get_backend(backend_name(convention))


def quick_kernel(backend, case=None):
    """The path that makes 100 small steps soonest, its set-up included."""
    has_matmul = case == "Muon"
    return "generated" if backend.name in ("paddle", "mindspore") and not has_matmul else "ops"


def cases(*conventions):
    """(convention, case) for the frameworks under test."""
    return [
        (convention, case)
        for convention in conventions
        if backend_name(convention) in BACKENDS
        for case in NATIVE[convention]
    ]


class Torch:
    def __init__(self):
        self.weights = [weight(backend_of("torch"), start) for start in START]

    def build(self, kind, **arguments):
        import torch

        decays = zip(self.weights, (0, DECAY, 0))
        groups = [{"params": [each], "weight_decay": decay} for each, decay in decays]
        self.optimizer = getattr(torch.optim, kind)(groups, **{"lr": LR} | arguments)

    def set_lr(self, lr):
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def step(self, grads):
        for each, grad in zip(self.weights, grads):
            each.grad = grad
        self.optimizer.step()


class Keras:
    def __init__(self):
        import keras

        self.weights = [keras.Variable(start, name=name) for start, name in zip(START, NAMES)]

    def build(self, kind, **arguments):
        import keras
        import tensorflow as tf

        arguments = {"learning_rate": LR, "weight_decay": DECAY} | arguments
        self.optimizer = optimizer = getattr(keras.optimizers, kind)(**arguments)
        optimizer.exclude_from_weight_decay(self.weights[:1], ["tiny"])
        if kind == "ScheduleFreeAdamW":  # Built in a tf.function, it starts z at 0.
            optimizer.build(self.weights)
        self.step = tf.function(lambda grads: optimizer.apply(grads, self.weights), autograph=False)

    def set_lr(self, lr):
        self.optimizer.learning_rate = lr


class Paddle:
    def __init__(self):
        import paddle

        self.weights = [paddle.create_parameter(start.shape, "float32") for start in START]
        for each, start in zip(self.weights, START):
            each.set_value(start)

    def build(self, kind, **arguments):
        import paddle

        decayed = self.weights[1]
        if kind == "AdamW":
            decay = {"weight_decay": DECAY, "apply_decay_param_fun": decayed.name.__eq__}
        elif kind == "Lamb":
            decay = {
                "lamb_weight_decay": DECAY,
                "exclude_from_weight_decay_fn": lambda each: each is not decayed,
            }
        else:
            decay, decayed.regularizer = {}, paddle.regularizer.L2Decay(DECAY)
        arguments = {"learning_rate": LR, "parameters": self.weights} | decay | arguments
        self.optimizer = getattr(paddle.optimizer, kind)(**arguments)

    def set_lr(self, lr):
        self.optimizer.set_lr(lr)

    def step(self, grads):
        for each, grad in zip(self.weights, grads):
            each.grad = grad
        self.optimizer.step()


class MindSpore:
    def __init__(self):
        self.weights = [weight(backend_of("mindspore"), start) for start in START]
        for each, name in zip(self.weights, NAMES):
            each.name = name

    def build(self, kind, **arguments):
        from mindspore import nn

        decays = zip(self.weights, (0.0, DECAY, 0.0))
        groups = [{"params": [each], "weight_decay": decay} for each, decay in decays]
        self.optimizer = getattr(nn, kind)(**{"params": groups, "learning_rate": LR} | arguments)

    def set_lr(self, lr):
        backend_of("mindspore").write(self.optimizer.learning_rate, np.array(lr, "float32"))

    def step(self, grads):
        self.optimizer(tuple(grads))


class Loop:
    """A framework's weights, and the means to run its own optimizer or ours on them."""

    def __init__(self, convention):
        self.backend = backend_of(convention)
        kinds = {"torch": Torch, "keras": Keras, "paddle": Paddle, "mindspore": MindSpore}
        self.native = kinds[convention]()
        self.weights = self.native.weights
        self.model = dict(zip(NAMES, self.weights))

    def run_native(self, start, stop, after=lambda step: None):
        for step in range(start, stop):
            self.native.step([tensor(self.backend, grad) for grad in GRADS[step]])
            after(step)
        return self.values()

    def values(self):
        return np.array(values(self.backend, map(self.backend.unwrap, self.weights)))

    def rewind(self, arrays):
        for each, array in zip(self.weights, arrays):
            self.backend.write(self.backend.unwrap(each), array)


@contextmanager
def count_put_back(native):
    """For steps to compare with: from_native refuses a Keras or MindSpore count that moves."""
    if hasattr(native, "global_step"):
        count = native.global_step.asnumpy().copy()
        yield
        backend_of("mindspore").write(native.global_step, count)
    elif hasattr(native, "iterations"):
        count = int(native.iterations)
        yield
        native.iterations.assign(count)
    else:
        yield


def run_ours(optimizer, backend, weights, start, stop, after=lambda step: None):
    for step in range(start, stop):
        optimizer.apply_gradients(zip(_gradients(backend)[step], weights))
        after(step)
    return np.array(values(backend, map(backend.unwrap, weights)))


@cache
def _gradients(backend):
    return [[tensor(backend, grad) for grad in grads] for grads in GRADS]


def dropping(set_lr):
    """An `after` that makes the drop."""
    return lambda step: set_lr(LR / 10) if step + 1 == DROP else None


def run_case(case, convention, backend, kernel, table=OURS, drops=True):
    """The weights after our optimizer has made the steps of `reference(...).after_steps`."""
    kind, arguments = table[case]
    weights = [weight(backend, start) for start in START]
    groups = [{"params": weights[::2]}, {"params": weights[1:2], "weight_decay": DECAY}]
    optimizer = kind(LR, **arguments, params=groups, convention=convention, kernel=kernel)
    drop = dropping(lambda lr: setattr(optimizer, "lr", lr if drops else LR))
    return run_ours(optimizer, backend, weights, 0, STEPS, drop)


@dataclass
class Reference:
    loop: Loop
    #: What from_native made at step TAKEOVER, and its state then.
    taken: tlx_optim.Optimizer
    state: dict
    at_takeover: np.ndarray
    after_steps: np.ndarray
    at_end: np.ndarray


@cache
def reference(convention, case):
    loop = Loop(convention)
    kind, arguments = NATIVE[convention][case]
    loop.native.build(kind, **arguments)
    at_takeover = loop.run_native(0, TAKEOVER)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MindSpore's CPU kernel for RMSProp")
        kernel = quick_kernel(loop.backend)
        taken = tlx_optim.from_native(loop.native.optimizer, loop.model, kernel=kernel)
    with count_put_back(loop.native.optimizer):
        after_steps = loop.run_native(TAKEOVER, STEPS, dropping(loop.native.set_lr))
        at_end = loop.run_native(STEPS, TAKEOVER + STEPS)
    loop.native.set_lr(LR)
    return Reference(loop, taken, taken.state_dict(), at_takeover, after_steps, at_end)


def errors(got, wanted, start):
    """Each weight's largest error, as a share of the distance that it moved."""
    return np.abs(got - wanted).max((1, 2)) / np.abs(wanted - start).max((1, 2))


def assert_follows(got, wanted, start=START):
    found = errors(got, wanted, start)
    assert (found <= TOLERANCE).all(), dict(zip(NAMES, found))
