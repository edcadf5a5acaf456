"""Bad input gets an error that names the cause, and changes nothing."""

import math

import numpy as np
import pytest
from numpy.testing import assert_equal

import tlx_optim
from tests.helpers.support import BACKENDS, apply, snapshot, tensor, weight


def foreign(backend):
    other = next(name for name in ["numpy", *BACKENDS] if name != backend.name)
    return weight(tlx_optim.get_backend(other), [1, 2, 3])


BAD_PAIRS = {
    "weight 2 is listed twice": lambda b, g, w: [*zip(g, w), (g[0], w[0])],
    "weight 1 is listed twice": lambda b, g, w: [(g[0], w[0]), (None, w[0])],
    r"weight 1 has the shape \(2,\), where \(3,\)": lambda b, g, w: [(g[0], w[0]), (g[0], w[1])],
    "gradient of weight 1 is a .* tensor, but": lambda b, g, w: [(g[0], w[0]), (foreign(b), w[1])],
    "^weight 1 is a .* tensor, but": lambda b, g, w: [(g[0], w[0]), (g[1], foreign(b))],
    "gradient of weight 1 must be a .* got list": lambda b, g, w: [(g[0], w[0]), ([1, 2, 3], w[1])],
    "weight 1 has the dtype int32": lambda b, g, w: [
        (g[0], w[0]),
        (tensor(b, [1, 2, 3], "int32"), w[1]),
    ],
    "weight 1 looks swapped": lambda b, g, w: [(g[0], w[0]), (w[1], None)],
    "empty once it has been used": lambda b, g, w: iter([]),
    r"takes \(gradient, weight\) pairs": lambda b, g, w: g,
}


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("message", BAD_PAIRS)
def test_bad_pairs(backend, message, stepped):
    weights, arrays = [weight(backend, [1, 2]), weight(backend, [1, 2, 3])], [[1, 1], [1, 1, 1]]
    optimizer = tlx_optim.Adam(0.1)
    if stepped:
        apply(optimizer, backend, arrays, weights)
    before = snapshot(optimizer, backend, weights)
    pairs = BAD_PAIRS[message](backend, [tensor(backend, each) for each in arrays], weights)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.apply_gradients(pairs)
    assert_equal(snapshot(optimizer, backend, weights), before)


def test_swapped_pairs(framework):
    optimizer, w = tlx_optim.SGD(), weight(framework, [1])
    grads = optimizer.gradient(lambda: framework.math.sum(w * w), [w])
    with pytest.raises(ValueError, match="weight 0 looks swapped"):
        optimizer.apply_gradients(zip([w], grads))


@pytest.mark.parametrize("rate", [math.nan, math.inf, -1.0, "fast", None])
def test_a_bad_lr_is_caught_on_the_step_that_reads_it(backend, rate):
    rates, w = [0.1], weight(backend, [1])
    optimizer = tlx_optim.Adam(lambda: rates[-1])
    apply(optimizer, backend, [[1]], [w])
    before = snapshot(optimizer, backend, [w])
    rates.append(rate)
    with pytest.raises((TypeError, ValueError), match="lr must be"):
        apply(optimizer, backend, [[1]], [w])
    assert_equal(snapshot(optimizer, backend, [w]), before)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"learning_rate": 1}, "Use lr"),
        ("Adam", {"betas": (0.9, 0.99)}, r"Use beta_1, beta_2\."),
        ("Adan", {"betas": ()}, "Use beta_1, beta_2, beta_3"),
        ("Adam", {"epsilon": 1e-7}, "Use eps"),
        ("RMSprop", {"alpha": 0.9}, "Use rho"),
        ("SGD", {"momentun": 0.9}, "Did you mean 'momentum'"),
        ("Adam", {"lr": -1}, "lr must be at least 0"),
        ("Adam", {"lr": "1e-3"}, "lr must be a number"),
        ("Adam", {"lr": [np.zeros(1)]}, "Pass weights as params="),
        ("Adam", {"beta_2": 1}, "beta_2 must be below 1"),
        ("Adam", {"eps": math.nan}, "eps must be finite"),
        ("Adam", {"weight_decay": -0.1}, "weight_decay must be at least 0"),
        ("Adam", {"amsgrad": "no"}, "amsgrad must be True or False"),
        ("SGD", {"nesterov": True}, "nesterov needs momentum"),
        ("SGD", {"dampening": 0.5}, "no effect without momentum"),
        ("Ftrl", {"lr_power": 0.5}, "lr_power must be at most 0"),
        ("Adam", {"grad_clip": 1.0}, "grad_clip takes a clip"),
        ("Adam", {"grad_clip": tlx_optim.ClipGradByNorm}, "not the class"),
        ("Adam", {"kernel": "fused"}, "unknown kernel 'fused'"),
        ("Adam", {"on_nonfinite": "ignore"}, "unknown on_nonfinite"),
        ("Adam", {"sparse": True}, "sparse must be one of"),
        ("Adam", {"loss_scale": 128}, 'loss_scale must be "dynamic"'),
        ("Adam", {"loss_scale": "dynamic", "on_nonfinite": "raise"}, "cannot go with"),
        ("Adan", {"convention": "keras"}, "Adan has no 'keras' convention"),
        ("Adam", {"params": []}, "holds no weights"),
        ("Adam", {"params": [np.broadcast_to(1.0, 3)]}, "weight 0 is read-only"),
        ("Adm", {}, "Did you mean 'adam'"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tlx_optim.create(name, **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rate", 1, "Use lr"),
        ("weight_decy", 1, "Did you mean .weight_decay"),
        ("beta_1", 2, "below 1"),
        ("kernel", "ops", "is fixed"),
        ("lr", -1, "at least 0"),
    ],
)
def test_a_bad_assignment_is_not_silently_kept(name, value, message):
    optimizer = tlx_optim.Adam()
    with pytest.raises(ValueError, match=message):
        setattr(optimizer, name, value)
    assert repr(optimizer) == repr(tlx_optim.Adam())
