"""`stats=True` and `stats()`."""

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal

import tlx_optim
from tests.helpers.support import apply, create, values, weight


def test_the_norms_of_the_last_update(backend):
    weights = {"a": weight(backend, [3, 4]), "b": weight(backend, [1]), "c": weight(backend, [2])}
    clip = tlx_optim.ClipGradByValue(-1, 1)
    optimizer = tlx_optim.SGD(2.0, grad_clip=clip, params=weights, stats=True, on_nonfinite="skip")
    assert optimizer.stats() == {}
    apply(optimizer, backend, [[0, 12], [0.25], None], weights.values())
    wanted = {
        "a": {"weight_norm": 5, "grad_norm": 12, "update_norm": 2},
        "b": {"weight_norm": 1, "grad_norm": 0.25, "update_norm": 0.5},
    }
    assert optimizer.stats() == wanted
    apply(optimizer, backend, [[0, np.nan], [1], [1]], weights.values())
    assert optimizer.stats() == wanted
    apply(optimizer, backend, [None, None, [-3]], weights.values())
    assert optimizer.stats() == {"c": {"weight_norm": 2, "grad_norm": 3, "update_norm": 2}}
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.stats() == {}


@pytest.mark.exhaustive(
    when=lambda backend, name, kernel: backend != "numpy" and (name, kernel) != ("Muon", "auto")
)
@pytest.mark.parametrize("kernel", ["auto", "ops"])
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon", "Adafactor"])
def test_measuring_changes_nothing(backend, name, kernel):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=shape) for shape in [(4, 3), (5,), (0, 2)]]
    measured, plain = ([weight(backend, start) for start in starts] for _ in range(2))
    optimizers = [create(name, 0.1, kernel=kernel, stats=x) for x in (True, False)]
    for _ in range(3):
        grads, before = [rng.normal(size=x.shape) for x in starts], values(backend, measured)
        for optimizer, weights in zip(optimizers, (measured, plain)):
            apply(optimizer, backend, grads, weights)
    after, stats = values(backend, measured), optimizers[0].stats()
    for index, other in enumerate(values(backend, plain)):
        assert_array_equal(after[index], other)
        wanted = norm(before[index]), norm(grads[index]), norm(after[index] - before[index])
        assert_allclose([*stats[str(index)].values()], wanted, rtol=1e-6)


def test_a_half_precision_update_counts_though_it_is_rounded_away(backend):
    w, optimizer = weight(backend, [1], "float16"), tlx_optim.SGD(1e-4, stats=True)
    apply(optimizer, backend, [[1]], [w], "float16")
    assert backend.to_numpy(w) == 1
    assert_allclose(optimizer.stats()["0"]["update_norm"], 1e-4, rtol=1e-3)


def test_the_loss_scale_is_left_out(framework):
    w = weight(framework, [3, 4])
    optimizer = tlx_optim.SGD(params=[w], stats=True, loss_scale="dynamic")
    optimizer.step(lambda: framework.math.sum(w * w))
    assert optimizer.stats()["0"]["grad_norm"] == 10


def test_names_that_repeat_are_told_apart():
    a, b = np.ones(1), np.ones(1)
    optimizer = tlx_optim.SGD(params=[{"params": {"w": a}}, {"params": {"w": b}}], stats=True)
    optimizer.apply_gradients([(a * 2, a), (b * 3, b)])
    assert {key: x["grad_norm"] for key, x in optimizer.stats().items()} == {"w#0": 2, "w#1": 3}


def test_it_must_be_asked_for():
    with pytest.raises(RuntimeError, match="built with stats=True"):
        tlx_optim.Adam().stats()
