"""`state_dict`, `load_state_dict` and copies."""

import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_equal

import tlx_optim
from tests.helpers.support import apply, snapshot, values, weight

RNG = np.random.default_rng(1)
START = [RNG.normal(size=(2, 3)), RNG.normal(size=4)]
GRADS = [[RNG.normal(size=each.shape) for each in START] for _ in range(6)]
NUMPY = tlx_optim.get_backend("numpy")


def build(**options):
    return tlx_optim.Adan(tlx_optim.lr.CosineAnnealingDecay(0.1, 8), weight_decay=0.1, **options)


def train(optimizer, backend, weights, steps):
    for grads in steps:
        apply(optimizer, backend, grads, weights)
        optimizer.lr.step()


def started(backend, **options):
    optimizer, weights = build(**options), [weight(backend, each) for each in START]
    train(optimizer, backend, weights, GRADS[:3])
    return optimizer, weights


@pytest.mark.parametrize("knows_weights", ["no", "as params", "from steps"])
def test_resuming_gives_the_same_bits(backend, knows_weights):
    unbroken, weights = started(backend)
    state, copies = (
        unbroken.state_dict(),
        [weight(backend, each) for each in values(backend, weights)],
    )
    resumed = build(params=copies if knows_weights == "as params" else None)
    if knows_weights == "from steps":
        train(resumed, backend, copies, GRADS[:1])
        for each, array in zip(copies, values(backend, weights)):
            backend.write(each, array)
    resumed.load_state_dict(state)
    assert_equal(resumed.state_dict(), state)
    train(unbroken, backend, weights, GRADS[3:])
    train(resumed, backend, copies, GRADS[3:])
    assert_equal(snapshot(resumed, backend, copies), snapshot(unbroken, backend, weights))


def test_a_state_is_plain_data_that_later_steps_leave_alone(backend):
    optimizer, weights = started(backend)
    state = optimizer.state_dict()
    frozen = json.dumps(state, default=np.ndarray.tolist)
    train(optimizer, backend, weights, GRADS[3:])
    assert json.dumps(state, default=np.ndarray.tolist) == frozen


def test_a_deep_copy_goes_on_alone(backend):
    if backend.name == "jax":
        pytest.skip("the deep copy of a Flax variable is a bare array")
    original = started(backend, grad_clip=tlx_optim.ClipByGlobalNorm(1))
    before, copied = snapshot(original[0], backend, original[1]), copy.deepcopy(original)
    train(copied[0], backend, copied[1], GRADS[3:])
    assert_equal(snapshot(original[0], backend, original[1]), before)
    train(original[0], backend, original[1], GRADS[3:])
    assert_equal(
        snapshot(copied[0], backend, copied[1]), snapshot(original[0], backend, original[1])
    )


def test_an_optimizer_can_be_pickled_for_another_process():
    optimizer, _ = started(NUMPY)
    assert_equal(pickle.loads(pickle.dumps(optimizer)).state_dict(), optimizer.state_dict())


def test_settings_groups_and_schedules_come_from_the_state():
    weights = {"a": weight(NUMPY, START[0]), "b": weight(NUMPY, START[1])}
    saved = build(params=tlx_optim.groups(weights, {"b": {"lr_scale": 0.5, "eps": 1.0}}))
    train(saved, NUMPY, weights.values(), GRADS[:2])
    loaded = tlx_optim.Adan(params={"b": weights["b"], "a": weights["a"]})
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.weight_decay, loaded.current_lr) == (0.1, saved.current_lr)
    assert (
        loaded.param_groups[1]["eps"] == 1.0 and loaded.param_groups[1]["params"][0] is weights["b"]
    )


def test_weights_in_another_order_are_refused_at_the_first_step():
    optimizer, weights = started(NUMPY)
    resumed = build()
    resumed.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="in the order of the saved run"):
        apply(resumed, NUMPY, GRADS[0][::-1], weights[::-1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update(format_version=2), "newer tlx_optim"),
        (lambda s: s.update(optimizer="Adam"), "state of 'Adam' into Adan"),
        (lambda s: s.pop("groups"), "'groups' is missing"),
        (lambda s: s.update(iterations=-1), "iterations must be at least 0"),
        (lambda s: s.update(lr={"value": 1.0}), "was a number in the saved run"),
        (lambda s: s["hyperparameters"].update(beta_1=7), "beta_1 must be below 1"),
        (lambda s: s["hyperparameters"].update(gamma=7), "gamma"),
        (lambda s: s["weights"].pop(), "has 1 weights, and this optimizer 2"),
        (lambda s: s["weights"].reverse(), "has the shape"),
        (lambda s: s["weights"][1]["slots"].pop("mean"), "but needs"),
        (lambda s: s["weights"][1]["slots"].update(mean=np.zeros(9)), "must be a float array"),
        (lambda s: s["weights"][1].update(group=3), "is in group 3"),
    ],
)
def test_a_refused_state_changes_nothing(damage, message):
    optimizer, weights = started(NUMPY)
    state = optimizer.state_dict()
    damage(state)
    train(optimizer, NUMPY, weights, GRADS[3:])
    before = snapshot(optimizer, NUMPY, weights)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_equal(snapshot(optimizer, NUMPY, weights), before)


@pytest.mark.parametrize(("before", "after"), [(0.0, 0.5), (0.5, 0.0)])
def test_a_state_saved_after_the_slots_changed_loads(before, after):
    optimizer, w = tlx_optim.SGD(1.0, before), weight(NUMPY, [0])
    apply(optimizer, NUMPY, [[1]], [w])
    optimizer.momentum = after
    resumed = tlx_optim.SGD()
    resumed.load_state_dict(optimizer.state_dict())
    apply(resumed, NUMPY, [[1]], [w])
    assert w == -2


def test_going_back_to_before_the_first_step_forgets_the_slots(tmp_path):
    optimizer, w = tlx_optim.SGD(1.0, 0.9), weight(NUMPY, [0])
    tlx_optim.save(tmp_path / "start", optimizer, [w])
    for _ in range(2):
        apply(optimizer, NUMPY, [[1]], [w])
        assert w == -1
        tlx_optim.load(tmp_path / "start", optimizer, [w])


def test_groups_are_not_adopted_by_position():
    a, b = weight(NUMPY, [0]), weight(NUMPY, [0])
    state = tlx_optim.SGD(params=[{"params": [b]}, {"params": [a], "lr": 0}]).state_dict()
    for params in (None, [a, b]):
        with pytest.raises(ValueError, match="with the same groups"):
            tlx_optim.SGD(params=params).load_state_dict(state)
