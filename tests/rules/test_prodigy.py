"""Prodigy beside `prodigyopt`, and its estimate `d` in every form that an optimizer's state takes.

tests/rules/test_parity.py holds its arithmetic to the package on every backend and kernel path.
"""

import copy
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import BACKENDS, apply, values, weight
from tests.helpers.trainer_kit import (
    START,
    X,
    Y,
    assert_same,
    new_weights,
    on,
    own_loop,
    prodigy,
    through_a_file,
    torch_loop,
)

needs_torch = pytest.mark.skipif("torch" not in BACKENDS, reason="needs torch")
GRADS = [[np.sin(step + start) + 0.5 for start in START] for step in range(12)]


def diffusers_run(kind, steps=40):
    """LoRA as diffusers trains it: a warm-up from 0, a frozen group, a weight that misses steps."""
    import torch

    torch.manual_seed(0)
    a, b, bias, frozen = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 6), (6, 2), (6,), (6,)]
    )
    b.data.zero_()
    x, y = torch.randn(2, 16, 6, dtype=torch.float64)
    groups = [{"params": [a, b]}, {"params": [bias], "weight_decay": 0.0, "eps": 1e-6}]
    groups.append({"params": [frozen], "lr": 0.0, "weight_decay": 0.0})
    options = {"use_bias_correction": True, "safeguard_warmup": True, "weight_decay": 0.01}
    optimizer = kind(groups, lr=1.0, betas=(0.9, 0.99), beta3=None, decouple=True, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
    estimates = []
    for step in range(steps):
        optimizer.zero_grad()
        (x @ b @ a + frozen + (bias if step % 3 else 0) - y).square().mean().backward()
        optimizer.step()
        scheduler.step()
        estimates.append([group["d"] for group in optimizer.param_groups])
    return [each.detach().numpy() for each in (a, b, bias, frozen)], estimates


@needs_torch
def test_the_drop_in_follows_the_package_under_groups_and_a_warm_up():
    import prodigyopt

    import tlx_optim.torch

    (ours, estimates), (theirs, wanted) = map(
        diffusers_run, (tlx_optim.torch.Prodigy, prodigyopt.Prodigy)
    )
    assert wanted[-1][0] > 1e3 * wanted[0][0]
    assert_allclose(estimates, wanted, rtol=1e-7)
    for found, expected in zip(ours, theirs):
        assert_allclose(found, expected, rtol=1e-7)


def test_float32_keeps_the_estimate_of_float64(backend):
    """The first steps are near the rounding error of a weight of 1."""
    runs = []
    for each, dtype in [(backend, "float32"), (tlx_optim.get_backend("numpy"), "float64")]:
        weights, optimizer = [weight(each, x, dtype) for x in START], tlx_optim.Prodigy()
        for grads in GRADS:
            optimizer.apply_gradients(
                zip([each.from_numpy(x.astype(dtype)) for x in grads], weights)
            )
        runs.append(optimizer.d)
    assert runs[1] > 1e-4
    assert_allclose(*runs, rtol=1e-5)


def test_groups_share_one_estimate_and_another_algorithm_has_no_part_in_it():
    def estimate(*settings):
        weights = [x.astype(float) for x in (*START, START[0])]
        groups = [{"params": [x], **own} for x, own in zip(weights, settings)]
        optimizer = tlx_optim.Prodigy(params=groups)
        for grads in GRADS:
            optimizer.apply_gradients(list(zip([*grads, -grads[0]], weights))[: len(groups)])
        return optimizer.d

    weights, together = [x.astype(float) for x in START], tlx_optim.Prodigy()
    for grads in GRADS:
        together.apply_gradients(zip(grads, weights))
    assert_allclose([estimate({}, {}), estimate({}, {}, {"optimizer": "SGD"})], together.d)
    assert estimate({}) != pytest.approx(together.d)


@pytest.mark.parametrize("clip", ["ClipByGlobalNorm", "ClipGradByNorm"])
@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_the_sums_are_of_the_clipped_gradients(clip, kernel):
    clip = getattr(tlx_optim, clip)(0.5)
    runs = [[x.astype(float) for x in START] for _ in range(2)]
    inside, outside = tlx_optim.Prodigy(grad_clip=clip, kernel=kernel), tlx_optim.Prodigy()
    for grads in GRADS:
        grads = [x.astype(float) for x in grads]
        inside.apply_gradients(zip(grads, runs[0]))
        outside.apply_gradients(zip(clip(grads), runs[1]))
    assert_allclose(inside.d, outside.d, rtol=1e-9)
    assert_allclose(runs[0][0], runs[1][0], rtol=1e-9)


@pytest.mark.parametrize("through", ["file", "state_dict", "copy"])
def test_a_run_goes_on_with_its_estimate(backend, through, tmp_path):
    def train(optimizer, weights, steps):
        for grads in steps:
            apply(optimizer, backend, grads, weights)

    whole, weights = new_weights(backend), new_weights(backend)
    unbroken, first = prodigy(whole), prodigy(weights)
    train(unbroken, whole, GRADS)
    train(first, weights, GRADS[:8])
    if through == "copy" and backend.name in ("numpy", "torch"):
        second, weights = copy.deepcopy((first, weights))
    elif through == "file":
        tlx_optim.save(tmp_path / "run.safetensors", first, weights)
        second = prodigy(weights := new_weights(backend))
        tlx_optim.load(tmp_path / "run.safetensors", second, weights)
    else:
        (second := prodigy(weights)).load_state_dict(first.state_dict())
    assert second.d == first.d > second.d0
    train(second, weights, GRADS[8:])
    np.testing.assert_equal(values(backend, weights), values(backend, whole))


def test_a_skipped_step_leaves_the_estimate():
    w, optimizer = np.ones(2), tlx_optim.Prodigy(on_nonfinite="skip")
    for _ in range(5):
        optimizer.apply_gradients([(np.ones(2), w)])
    before = optimizer.state_dict()["shared_numbers"]
    optimizer.apply_gradients([(np.full(2, np.nan), w)])
    assert optimizer.state_dict()["shared_numbers"] == before and before["k"] == 5


@on("torch")
@pytest.mark.parametrize("form", ["drop-in", "to_native", "distributed.checkpoint"])
def test_torchs_state_dict_has_the_estimate(backend, form):
    from torch import nn
    from torch.distributed.checkpoint import state_dict as dcp

    import tlx_optim.torch

    def build(weights):
        if form == "to_native":
            return tlx_optim.to_native(tlx_optim.Prodigy(d0=0.01, params=weights))
        return tlx_optim.torch.Prodigy(weights, d0=0.01)

    whole, weights = new_weights(backend), list(map(nn.Parameter, new_weights(backend)))
    torch_loop(build(whole), whole)
    torch_loop(first := build(weights), weights, range(4))
    first.zero_grad()
    second, model = build(weights), nn.ParameterList(weights)
    if form == "distributed.checkpoint":
        dcp.set_optimizer_state_dict(model, second, dcp.get_optimizer_state_dict(model, first))
    else:
        second.load_state_dict(through_a_file(first.state_dict()))
    assert second.wrapped.d == first.param_groups[0]["d"] > 0.01
    torch_loop(second, weights, range(4, 6))
    np.testing.assert_equal(values(backend, weights), values(backend, whole))


@on("jax")
def test_optaxs_state_has_the_estimate(backend, tmp_path):
    import jax
    import optax

    def build():
        params = {"w": jax.numpy.array(START[0]), "b": jax.numpy.array(START[1])}
        groups = [{"params": {"w": params["w"]}}, {"params": {"b": params["b"]}, "lr_scale": 0.5}]
        tx = tlx_optim.to_native(prodigy(None, params=groups))
        return tx, tx.init(params), params

    def train(tx, state, params, steps):
        for x, y in zip(X[steps], Y[steps]):
            grads = jax.grad(lambda p, x, y: ((x @ p["w"] + p["b"] - y) ** 2).mean())(params, x, y)
            updates, state = jax.jit(tx.update)(grads, state, params)
            params = optax.apply_updates(params, updates)
        return state, params

    tx, state, params = build()
    state, params = train(tx, state, params, slice(4))
    estimate = tx.shared_numbers(state)
    assert estimate["k"] == 4
    tlx_optim.save(tmp_path / "run.safetensors", (tx, state), params)
    tx, state, params = build()
    tlx_optim.load(tmp_path / "run.safetensors", (tx, state), params)
    assert tx.shared_numbers(state) == estimate
    _, params = train(tx, state, params, slice(4, 6))
    assert_same(backend, [params["w"], params["b"]], own_loop(prodigy))


@on("mindspore")
def test_mindspores_checkpoint_has_the_estimate(backend, tmp_path):
    import mindspore

    def build():
        weights = [mindspore.Parameter(x.copy(), name=f"w{i}") for i, x in enumerate(START)]
        return tlx_optim.to_native(prodigy(weights))

    first, second, path = build(), build(), str(tmp_path / "run.ckpt")
    for grads in GRADS:
        first([mindspore.Tensor(x) for x in grads])
    mindspore.save_checkpoint(first, path)
    mindspore.load_param_into_net(second, mindspore.load_checkpoint(path))
    assert second.wrapped.d == first.wrapped.d > first.wrapped.d0


def test_what_would_make_the_estimate_wrong_is_refused():
    weights = [x.astype(float) for x in START]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "d_coef": 2.0}]
    optimizer = tlx_optim.Prodigy(params=groups)
    with pytest.raises(
        ValueError, match="one d_coef for all weights, but its groups have 1.0 and 2"
    ):
        optimizer.apply_gradients(zip(GRADS[0], weights))
    np.testing.assert_equal(weights, [x.astype(float) for x in START])
    with pytest.raises(ValueError, match="d is state that Prodigy computes"):
        optimizer.d = 1.0
    with pytest.raises(ValueError, match="Prodigy needs all the gradients"):
        tlx_optim.Prodigy(in_backward=True)
    state = optimizer.state_dict()
    del state["shared_numbers"]["d_max"]
    with pytest.raises(ValueError, match="'d_max' is missing from shared_numbers"):
        optimizer.load_state_dict(state)


@on("torch")
def test_a_late_group_shows_the_estimate_and_the_packages_state_is_refused(backend):
    import prodigyopt

    import tlx_optim.torch as optim

    first, second = weight(backend, [1.0]), weight(backend, [2.0])
    optimizer = optim.Prodigy([first], d0=0.5)
    with pytest.raises(ValueError, match="a package other than torch.optim"):
        optimizer.load_state_dict(prodigyopt.Prodigy([first]).state_dict())
    optimizer.add_param_group({"params": [second]})
    assert [group["d"] for group in optimizer.param_groups] == [0.5, 0.5]


def test_an_unlimited_growth_rate_is_saved_as_valid_json():
    state = json.loads(json.dumps(tlx_optim.Prodigy().state_dict(), allow_nan=False))
    optimizer = tlx_optim.Prodigy(growth_rate=1.5)
    optimizer.load_state_dict(state)
    assert optimizer.growth_rate == np.inf


@pytest.mark.parametrize("kernel", ["auto", "ops"])
@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_a_nan_in_one_weight_does_not_stop_the_others(kernel, rate):
    good, bad = np.ones(2), np.ones(1)
    groups = [{"params": [good]}, {"params": [bad], "lr": rate}]
    optimizer = tlx_optim.Prodigy(d0=0.1, params=groups, kernel=kernel)
    for _ in range(3):
        before = good.copy()
        with np.errstate(invalid="ignore"):
            optimizer.apply_gradients([(np.ones(2), good), (np.array([np.nan]), bad)])
        assert (good < before - 0.01).all()
    np.testing.assert_equal(bad, [np.nan if rate else 1.0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.d >= 0.1


def test_the_mean_square_takes_8_bits():
    optimizer = tlx_optim.Prodigy(slot_dtype="int8")
    optimizer.apply_gradients([(np.ones(4096, "float32"), np.ones(4096, "float32"))])
    assert optimizer.state_dict()["weights"][0]["slots"]["mean_square"].dtype == np.uint8
