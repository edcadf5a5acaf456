"""Small inputs with known answers. Each is a fault that some optimizer library has had."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tlx_optim
from tests.helpers.support import apply, snapshot, values, weight
from tlx_optim.testing.conformance import built_in_optimizers


def after(optimizer, backend, grads, start=0.0, dtype="float32"):
    w = weight(backend, [start], dtype)
    for grad in grads:
        apply(optimizer, backend, [None if grad is None else [grad]], [w], dtype)
    return backend.to_numpy(w).item()


@pytest.mark.parametrize(
    ("name", "options", "grads", "expected"),
    [
        ("Adam", {"eps": 1e-6}, [1e-6], -0.5),
        ("Adam", {"eps": 1e-6, "convention": "keras"}, [1e-6], -0.03065),
        ("RMSprop", {"rho": 0.9, "eps": 1}, [1], -0.75975),
        ("RMSprop", {"rho": 0.9, "eps": 1, "convention": "keras"}, [1], -0.95346),
        ("Adagrad", {}, [1], -0.95346),
        ("Adan", {"lr": 0.1}, [3], -0.1),
        ("Adan", {"lr": 0.1}, [3, 3], -0.2),
        ("Lamb", {"lr": 0.1}, [1], -0.1),
        ("SGD", {"grad_clip": tlx_optim.ClipGradByValue(-2, 1)}, [100], -1),
        ("SGD", {"grad_clip": tlx_optim.ClipGradByValue(-2, 1)}, [-100], 2),
    ],
)
def test_first_steps(backend, name, options, grads, expected):
    optimizer = tlx_optim.create(name, **{"lr": 1, **options})
    assert after(optimizer, backend, grads) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("convention", "expected"), [("torch", -1.19), ("keras", -2.0)])
def test_a_new_lr_meets_old_momentum(backend, convention, expected):
    optimizer, w = tlx_optim.Momentum(1, 0.9, convention=convention), weight(backend, 0)
    apply(optimizer, backend, [1], [w])
    optimizer.lr = 0.1
    apply(optimizer, backend, [1], [w])
    assert_allclose(backend.to_numpy(w), expected, rtol=1e-6)


def test_lamb_leaves_a_weight_with_no_gradient(backend):
    assert after(tlx_optim.Lamb(0.1), backend, [0], start=1) == 1


def test_a_none_gradient_means_no_decay_and_no_count(backend):
    optimizer = tlx_optim.AdamW(0.1, weight_decay=0.5)
    assert after(optimizer, backend, [None] * 10, start=1) == 1
    assert optimizer.iterations == 0


def test_a_weight_that_joins_late_starts_at_step_one(backend):
    optimizer, weights = tlx_optim.Adam(0.1), [weight(backend, [0]), weight(backend, [0])]
    for grads in ([[1], None], [[1], None], [[1], [5]], [None, [5]], [[1], [5]], [[1], [5]]):
        apply(optimizer, backend, grads, weights)
    assert_allclose(values(backend, weights), [[-0.5], [-0.4]], rtol=1e-5)
    assert [entry["count"] for entry in optimizer.state_dict()["weights"]] == [5, 4]


def test_ftrl_stands_still_at_lr_zero(backend):
    optimizer, w = tlx_optim.Ftrl(0.0), weight(backend, [0.5])
    apply(optimizer, backend, [[1]], [w])
    assert backend.to_numpy(w) == 0.5
    optimizer.lr = 0.1
    apply(optimizer, backend, [[1]], [w])
    linear = 2 - (math.sqrt(2.1) - math.sqrt(1.1)) / 0.1 * 0.5
    assert_allclose(backend.to_numpy(w), [-linear * 0.1 / math.sqrt(2.1)], rtol=1e-3)


def test_centered_rmsprop_survives_a_steady_gradient(backend):
    assert math.isfinite(after(tlx_optim.RMSprop(1e-9, 0.5, centered=True), backend, [0.3] * 60))


def test_nadam_follows_the_running_product_late_in_a_run():
    rule, product = tlx_optim.Nadam(beta_1=0.9999)._store.settings.rule, 1.0
    for t in range(1, 6001):
        mu = 0.9999 * (1 - 0.5 * 0.96 ** (0.004 * t))
        product *= mu
        if t in (1, 2, 7, 30, 6000):
            expected = math.sqrt(1 - 0.999**t) * (1 - mu) / (1 - product)
            assert rule.scalars(t, 1.0)["gradient_step"] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_skipped_step_is_as_if_it_never_came(backend, bad):
    def run(steps):
        optimizer = tlx_optim.Adam(0.1, weight_decay=0.1, on_nonfinite="skip")
        weights = [weight(backend, [1, 2]) for _ in range(3)]
        for middle in steps:
            apply(optimizer, backend, [[1, 2], [3, middle], [5, 6]], weights)
        return snapshot(optimizer, backend, weights)

    skipped, clean = run([4, bad, 7]), run([4, 7])
    assert (skipped[1].pop("skipped_steps"), clean[1].pop("skipped_steps")) == (1, 0)
    assert_equal(skipped, clean)


def test_raise_names_the_weight_and_changes_nothing(backend):
    weights = {"a": weight(backend, [1]), "b": weight(backend, [2])}
    optimizer = tlx_optim.Adam(params=weights, on_nonfinite="raise")
    before = snapshot(optimizer, backend, weights.values())
    with pytest.raises(tlx_optim.NonFiniteGradientError, match="weight 'b'"):
        apply(optimizer, backend, [[1], [math.inf]], weights.values())
    assert_equal(snapshot(optimizer, backend, weights.values()), before)


def test_a_huge_gradient_is_not_taken_for_an_infinite_one(backend):
    optimizer, w = tlx_optim.SGD(1e-38 * 4, on_nonfinite="raise"), weight(backend, [0, 0])
    apply(optimizer, backend, [[3e38, 3e38]], [w])
    assert_allclose(backend.to_numpy(w), [-12, -12], rtol=1e-6)


@pytest.mark.exhaustive(
    when=lambda backend, kernel, name: (backend, kernel) == ("jittor", "ops") and name != "Adamax"
)
@pytest.mark.parametrize("kernel", ["generated", "ops"])
@pytest.mark.parametrize("name", ["Adamax", "Ftrl", "LARS"])
def test_nan_and_infinity_spread_alike_on_every_path(backend, kernel, name):
    def run(backend, kernel):
        optimizer = tlx_optim.create(name, 0.1, kernel=kernel)
        weights = [weight(backend, [1, 1, 1]), weight(backend, [math.inf, 1])]
        for grads in ([[math.nan, math.inf, 1], [1, 1]], [[1, 1, 1], [1, 1]]):
            apply(optimizer, backend, grads, weights)
        return np.concatenate(values(backend, weights))

    result = run(backend, kernel)
    assert np.isnan(result[:2]).all()
    assert_allclose(result, run(tlx_optim.get_backend("numpy"), "ops"), rtol=1e-5)


# The pipeline widens, not the rule, and each rule would need a new kernel.
@pytest.mark.exhaustive(when=lambda name, **_: name != "Adam")
@pytest.mark.parametrize("name", built_in_optimizers())
def test_float16_stays_finite(backend, name):
    assert math.isfinite(after(tlx_optim.create(name), backend, [0, 1e-4], 1, "float16"))


def test_the_lr_is_read_on_every_apply_and_never_advanced(backend):
    rates, schedule = iter([1, 0.1, 0.01]), tlx_optim.lr.StepDecay(1.0, 1, 0.5)
    assert after(tlx_optim.SGD(lambda: next(rates)), backend, [1] * 3) == pytest.approx(-1.11)
    optimizer = tlx_optim.SGD(schedule)
    assert after(optimizer, backend, [1, 1]) == -2
    schedule.step()
    assert_array_equal([optimizer.current_lr, after(optimizer, backend, [1])], [0.5, -0.5])


def test_ftrl_stays_finite_as_the_lr_vanishes(backend):
    assert math.isfinite(after(tlx_optim.Ftrl(1e-40, kernel="ops"), backend, [1, 1], start=1))
