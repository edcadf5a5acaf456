"""A tensor that holds many experts or layers trains as they would if they were listed."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import apply, snapshot, values, weight
from tlx_optim import ClipGradByNorm, ClipGradByValue

#: Each depends on where one weight ends and the next begins.
OPTIMIZERS = {
    "Muon": lambda **x: tlx_optim.Muon(0.1, scale="original", use_muon=True, **x),
    "Adafactor": lambda **x: tlx_optim.Adafactor(0.1, **x),
    "Lamb": lambda **x: tlx_optim.Lamb(0.1, weight_decay=0.1, ema=0.9, **x),
    "LARS": lambda **x: tlx_optim.LARS(1.0, trust_coefficient=0.1, **x),
    "clip": lambda **x: tlx_optim.SGD(0.1, 0.9, grad_clip=ClipGradByNorm(2), **x),
    "early clip": lambda **x: tlx_optim.SGD(
        0.1, grad_clip=[ClipGradByNorm(2), ClipGradByValue(-0.5, 0.5)], **x
    ),
    "clipped parts": lambda **x: tlx_optim.Adafactor(
        0.1, split=2, grad_clip=ClipGradByNorm(2), **x
    ),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def draws(shapes, steps=3):
    """The first weights, and each step's gradients. The members differ much in size."""
    rng = np.random.default_rng(0)
    return [
        [(rng.normal(size=shape).T * rng.lognormal(size=shape[0])).T for shape in shapes]
        for _ in range(1 + steps)
    ]


def members(arrays, axes=1):
    return [member for array in arrays for member in array.reshape(-1, *array.shape[axes:])]


def trained(backend, build, starts, steps, **group):
    weights = [weight(backend, start) for start in starts]
    optimizer = build(params=[{"params": weights, **group}])
    for grads in steps:
        apply(optimizer, backend, grads, weights)
    return values(backend, weights)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


@pytest.mark.exhaustive(
    when=lambda backend, name, kernel: (
        backend not in ("numpy", "torch")
        and (kernel == "ops" or name not in ("Lamb", "early clip"))
    )
)
@pytest.mark.parametrize("kernel", ["auto", "ops"])
@each_optimizer
def test_a_stack_trains_as_its_members_do(backend, name, kernel):
    starts, *steps = draws([(3, 4, 6), (3, 4, 6), (3, 4)])
    build = lambda **x: OPTIMIZERS[name](kernel=kernel, **x)  # noqa: E731
    found = trained(backend, build, starts, steps, stacked=1)
    numpy = tlx_optim.get_backend("numpy")
    wanted = trained(numpy, OPTIMIZERS[name], members(starts), map(members, steps))
    assert_allclose(flat(found), flat(wanted), atol=2e-5)


@each_optimizer
def test_a_stack_of_stacks(name):
    (starts, *steps), numpy = draws([(2, 3, 4, 6)]), tlx_optim.get_backend("numpy")
    found = trained(numpy, OPTIMIZERS[name], starts, steps, stacked=2)
    wanted = trained(numpy, OPTIMIZERS[name], members(starts, 2), [members(x, 2) for x in steps])
    assert_allclose(flat(found), flat(wanted), atol=2e-5)


@pytest.mark.parametrize("slot_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", ["Muon", "Lamb"])
def test_a_stack_with_small_slots(name, slot_dtype):
    (starts, *steps), numpy = draws([(2, 64, 64)]), tlx_optim.get_backend("torch")
    build = lambda **x: OPTIMIZERS[name](slot_dtype=slot_dtype, **x)  # noqa: E731
    found = trained(numpy, build, starts, steps, stacked=1)
    wanted = trained(numpy, OPTIMIZERS[name], members(starts), map(members, steps))
    assert np.linalg.norm(flat(found) - flat(wanted)) < 0.05 * np.linalg.norm(
        flat(wanted) - flat(starts)
    )


def test_a_rule_that_goes_element_by_element_keeps_its_kernel():
    group = {"params": [np.ones((3, 4, 4), "float32")], "stacked": 1}
    assert "along axes" not in tlx_optim.AdamW(params=[group]).explain()
    assert "along axes" in tlx_optim.Lamb(params=[group]).explain()


@pytest.mark.exhaustive(
    when=lambda backend, name: backend not in ("numpy", "torch") and name != "Adafactor"
)
@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_unequal_parts_train_as_weights_of_their_own(backend, name):
    def cut(arrays):
        return [part for member in members(arrays) for part in np.split(member, [8, 10])]

    starts, *steps = draws([(2, 12, 5), (2, 12)])
    numpy = tlx_optim.get_backend("numpy")
    wanted = trained(numpy, OPTIMIZERS[name], cut(starts), map(cut, steps))
    for split in [(8, 2, 2), [4, 1, 1]][: 1 + (backend is numpy)]:
        found = trained(backend, OPTIMIZERS[name], starts, steps, stacked=1, split=split)
        assert_allclose(flat(found), flat(wanted), atol=2e-5)


def test_each_unequal_part_has_its_own_scalars_and_average():
    @dataclass(frozen=True)
    class ByRows(tlx_optim.MatrixRule):
        def scalars(self, t, lr):
            return {"rows": self.shape[0] * lr}

        def update(self, ops, k, w, g):
            return w - k.rows * g

        def averaged_weight(self, ops, k, w):
            return w / ops.norm(w)

    w, optimizer = np.zeros((5, 1)), tlx_optim.Optimizer(ByRows(split=(4, 1)), 1.0)
    optimizer.apply_gradients([(np.ones_like(w), w)])
    assert w.ravel().tolist() == [-4, -4, -4, -4, -1]
    with optimizer.averaged():
        assert w.ravel().tolist() == [-0.5, -0.5, -0.5, -0.5, -1]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"stacked": 4}, "stacked=4 is more than the axes"),
        ({"stacked": -1}, "stacked must be at least 0"),
        ({"stacked": True}, "stacked must be a number"),
        ({"stacked": 1, "split": (2, 1)}, r"sum of split=\(2, 1\)"),
        ({"split": ()}, "at least one size"),
        ({"split": (4, 0)}, "a size in split"),
    ],
)
def test_a_group_that_does_not_fit_is_refused(group, message):
    w = np.ones((3, 4, 6))
    with pytest.raises((TypeError, ValueError), match=message):
        tlx_optim.Adafactor(params=[{"params": [w], **group}]).apply_gradients([(w * 2, w)])
    assert (w == 1).all()


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "Lamb"])
def test_stacked_goes_through_configs_and_files(name, tmp_path):
    (starts, *steps), numpy = draws([(2, 12, 5)], 4), tlx_optim.get_backend("numpy")
    group = {"stacked": 1} | ({} if name == "Lamb" else {"split": (4, 1, 1)})
    weights = [weight(numpy, x) for x in starts]
    first = OPTIMIZERS[name](params=[{"params": weights, **group}])
    apply(first, numpy, steps[0], weights)
    tlx_optim.save(path := tmp_path / "run.safetensors", first, weights)
    config = json.loads(json.dumps(first.get_config()))
    assert tlx_optim.from_config(config, params=weights).param_groups[0]["stacked"] == 1
    second, loaded = OPTIMIZERS[name](), [weight(numpy, x) for x in starts]
    tlx_optim.load(path, second, loaded)
    for grads in steps[1:]:
        apply(first, numpy, grads, weights)
        apply(second, numpy, grads, loaded)
    assert_equal(snapshot(second, numpy, loaded), snapshot(first, numpy, weights))


def test_stacked_may_be_set_between_steps():
    (first, second), numpy = draws([(3, 4)], 1), tlx_optim.get_backend("numpy")
    weights, optimizer = (
        [np.zeros((3, 4), "float32")],
        tlx_optim.SGD(1, grad_clip=ClipGradByNorm(0.01)),
    )
    for _ in range(2):
        apply(optimizer, numpy, first, weights)
    weights[0][:], optimizer.param_groups[0]["stacked"] = 0, 1
    apply(optimizer, numpy, second, weights)
    assert_allclose(np.linalg.norm(weights[0], axis=1), 0.01, rtol=1e-4)
