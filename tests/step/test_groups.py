"""Parameter groups, and the stepping style."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import apply, tensor, values, weight

RNG = np.random.default_rng(0)
START, GRADS = RNG.normal(size=(3, 4)), RNG.normal(size=(6, 3, 4))


def test_groups_equal_separate_optimizers(backend):
    shared, own = tlx_optim.lr.ExponentialDecay(0.1, 0.8), tlx_optim.lr.Linear(0.0, 0.3, 4)
    grouped, apart = ([weight(backend, row) for row in START] for _ in range(2))
    groups = [
        {"params": grouped[:1]},
        {"params": grouped[1:2], "lr_scale": 0.5, "weight_decay": 0, "amsgrad": True},
        {"params": grouped[2:], "lr": own, "beta_1": 0.5},
    ]
    together = tlx_optim.AdamW(shared, weight_decay=0.1, params=groups)
    separate = [
        tlx_optim.AdamW(shared, weight_decay=0.1),
        tlx_optim.AdamW(lambda: shared() * 0.5, amsgrad=True),
        tlx_optim.AdamW(own, beta_1=0.5, weight_decay=0.1),
    ]
    for grads in GRADS:
        apply(together, backend, grads, grouped)
        for optimizer, grad, w in zip(separate, grads, apart):
            apply(optimizer, backend, [grad], [w])
        shared.step()
        own.step()
    assert_equal(values(backend, grouped), values(backend, apart))


def test_the_global_clip_spans_all_groups_and_runs_once(backend):
    a, b, calls = weight(backend, [0]), weight(backend, [0]), []
    hooks = [
        tlx_optim.GradClip(lambda grads: calls.append(len(grads)) or grads),
        tlx_optim.ClipByGlobalNorm(1),
    ]
    optimizer = tlx_optim.SGD(
        1.0, grad_clip=hooks, params=[{"params": [a]}, {"params": [b], "lr": 10}]
    )
    apply(optimizer, backend, [[3], [4]], [a, b])
    assert_allclose(values(backend, [a, b]), [[-0.6], [-8]], rtol=1e-6)
    assert calls == [2]


def test_a_group_added_in_mid_run_starts_at_step_one(backend):
    old, new = weight(backend, [0]), weight(backend, [0])
    optimizer = tlx_optim.Adam(0.1, params=[old])
    apply(optimizer, backend, [[1]], [old])
    with pytest.raises(ValueError, match="weight 1 is not among .* add_param_group"):
        apply(optimizer, backend, [[1], [1]], [old, new])
    optimizer.add_param_group({"params": [new], "lr": 1.0})
    apply(optimizer, backend, [[1], [1]], [old, new])
    assert_allclose(values(backend, [old, new]), [[-0.2], [-1]], rtol=1e-5)


def test_settings_can_change_between_steps(backend):
    w = weight(backend, [0])
    optimizer = tlx_optim.SGD(1.0, params=[w])
    (group,) = optimizer.param_groups
    trail = []
    for change in (
        lambda: None,
        lambda: group.update(lr=2.0),
        lambda: setattr(optimizer, "momentum", 0.5),
        lambda: group.update(momentum=0.25),
        lambda: group.pop("lr"),
        lambda: setattr(optimizer, "weight_decay", 1.0),
    ):
        change()
        before = backend.to_numpy(w).item()
        apply(optimizer, backend, [[1]], [w])
        trail.append(before - backend.to_numpy(w).item())
    assert trail == [1, 2, 2, 2.5, 1.3125, 1.3125 / 4 + 1 - 8.8125]
    assert (optimizer.momentum, group["momentum"], group["params"][0] is w) == (0.5, 0.25, True)


def test_patterns_build_groups_and_the_last_match_wins():
    named = {name: np.zeros(1) for name in ("body.weight", "body.bias", "head.weight", "head.bias")}
    groups = tlx_optim.groups(named, {"body.*": {"lr_scale": 0.1}, "*.bias": {"weight_decay": 0}})
    assert [{**group, "params": list(group["params"])} for group in groups] == [
        {"params": ["head.weight"]},
        {"params": ["body.weight"], "lr_scale": 0.1},
        {"params": ["body.bias", "head.bias"], "weight_decay": 0},
    ]
    with pytest.raises(ValueError, match="'head.bais' matches no weight. Did you mean 'head.bias'"):
        tlx_optim.groups(named, {"head.bais": {}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weight_decy": 0}, "Did you mean 'weight_decay'"),
        ({"betas": (0.9, 0.99)}, "Use beta_1, beta_2"),
        ({"beta_1": 1.5}, "beta_1 must be below 1"),
        ({"lr": 1, "lr_scale": 2}, "not both"),
        ({"lr_scale": -1}, "lr_scale must be at least 0"),
        ({"grad_clip": None}, "cannot be set for one parameter group"),
    ],
)
def test_a_bad_group_is_refused_whole(overrides, message):
    optimizer = tlx_optim.Adam(params=[np.zeros(1)])
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [np.zeros(1)], **overrides})
    with pytest.raises(ValueError, match=message):
        tlx_optim.Adam(params=[{"params": [np.zeros(1)], **overrides}])
    assert_equal(optimizer.state_dict(), before)


def test_a_weight_belongs_to_one_group():
    w = np.zeros(1)
    with pytest.raises(ValueError, match="already in another group"):
        tlx_optim.Adam(params=[{"params": [w]}, {"params": [w]}])


def test_micro_batches_equal_one_large_batch(framework):
    inputs = RNG.normal(size=(8, 4))

    def train(parts):
        w = weight(framework, START[0])
        optimizer = tlx_optim.Adam(0.1, params=[w], grad_clip=tlx_optim.ClipByGlobalNorm(0.5))
        for _ in range(3):
            for part in np.split(inputs, parts):
                x = tensor(framework, part)
                optimizer.backward(lambda x=x: framework.math.sum((x * w - 1) * (x * w - 1)) / 8)
            optimizer.step()
        assert optimizer.iterations == 3
        return framework.to_numpy(w)

    assert_allclose(train(4), train(1), atol=1e-6)


def test_find_clip_and_zero_the_accumulated_gradients(framework):
    w, unused = weight(framework, [0, 0]), weight(framework, [1])
    optimizer = tlx_optim.SGD(1.0, params=[w, unused])

    def loss():
        return framework.math.sum(w * tensor(framework, [3, 4]))

    optimizer.backward(loss)
    optimizer.zero_grad()
    assert optimizer.find_grad(w) is None
    with pytest.raises(RuntimeError, match="call opt.backward"):
        optimizer.step()
    optimizer.backward(loss)
    optimizer.backward(loss)
    assert_equal(values(framework, map(optimizer.find_grad, [w, unused])), [[6, 8], None])
    assert float(optimizer.clip_grad_norm(1)) == pytest.approx(10) == optimizer.grad_norm
    optimizer.step(loss)
    assert_allclose(framework.to_numpy(w), [-3.6, -4.8], rtol=1e-6)
    assert optimizer.find_grad(w) is None


def test_a_loss_that_reaches_nothing_leaves_the_sums_alone(framework):
    w, stranger = weight(framework, [1]), weight(framework, [1])
    optimizer = tlx_optim.SGD(params=[w])
    optimizer.backward(lambda: framework.math.sum(w * 2))
    with pytest.raises(ValueError, match="reaches none"):
        optimizer.backward(lambda: framework.math.sum(stranger * 2))
    assert framework.to_numpy(optimizer.find_grad(w)) == 2


def test_the_stepping_style_needs_params():
    with pytest.raises(RuntimeError, match="params="):
        tlx_optim.SGD().backward(lambda: 0)


def test_a_refused_step_does_not_affect_the_next(framework):
    w = weight(framework, [0])
    optimizer = tlx_optim.SGD(1.0, params=[w], on_nonfinite="raise")
    with pytest.raises(tlx_optim.NonFiniteGradientError):
        optimizer.step(lambda: framework.math.sum(w * tensor(framework, [np.inf])))
    optimizer.backward(lambda: framework.math.sum(w * tensor(framework, [2])))
    assert float(optimizer.clip_grad_norm(np.inf)) == 2
    optimizer.step()
    assert framework.to_numpy(w) == -2


def test_a_shared_lr_that_no_group_follows_cannot_be_set():
    optimizer = tlx_optim.SGD(1.0, params=[np.zeros(1)])
    optimizer.param_groups[0]["lr"] *= 0.1
    assert optimizer.current_lr == 0.1
    with pytest.raises(ValueError, match="every group has its own lr"):
        optimizer.lr = 0


def test_what_a_group_with_another_algorithm_takes_from_its_optimizer():
    groups = [{"params": [np.ones(1)], "optimizer": name} for name in ("SGD", "Muon")]
    optimizer = tlx_optim.Muon(0.5, 0.8, 0.1, maximize=True, params=groups)
    sgd, muon = optimizer.param_groups
    optimizer.weight_decay, optimizer.momentum = 0.2, 0.7
    assert [sgd[key] for key in ("optimizer", "lr", "weight_decay", "maximize")] == [
        "SGD",
        0.5,
        0.2,
        True,
    ]
    assert (sgd["momentum"], sgd["nesterov"], muon["momentum"]) == (0, False, 0.7)
    with pytest.raises(ValueError, match="a group of SGD has no 'ns_steps'"):
        sgd["ns_steps"] = 3
    for edit in (lambda: sgd.update(optimizer="Adam"), lambda: sgd.pop("optimizer")):
        with pytest.raises(ValueError, match="optimizer is fixed"):
            edit()
    with pytest.raises(ValueError, match="unknown optimizer 'AdamV'"):
        tlx_optim.Muon(params=[{"params": [np.ones(1)], "optimizer": "AdamV"}])


def test_merged_patterns_combine():
    names = ["embed", "0.weight", "0.bias", "1.weight", "1.bias", "head"]
    model = {name: np.ones((2,) if "bias" in name else (2, 2)) for name in names}
    patterns = {
        "0.*": {"lr_scale": 0.25},
        "1.*": {"lr_scale": 0.5},
        lambda name, weight: weight.ndim < 2: {"weight_decay": 0.0},
        "1.bias": {"lr_scale": 2.0},
    }

    def settings(**options):
        groups = tlx_optim.groups(model, patterns, **options)
        return {x: (y.get("lr_scale"), y.get("weight_decay")) for y in groups for x in y["params"]}

    plain = {
        "embed": (None, None),
        "head": (None, None),
        "0.weight": (0.25, None),
        "1.weight": (0.5, None),
    }
    assert settings(merge=True) == plain | {"0.bias": (0.25, 0), "1.bias": (2, 0)}
    assert settings() == plain | {"0.bias": (None, 0), "1.bias": (2, None)}
    listed = [{"params": "0.*", "lr_scale": 0.25}, {"params": "*.bias", "weight_decay": 0}]
    config = {"optimizer": "AdamW", "weight_decay": 0.1, "groups": listed, "merge_groups": True}
    merged = {"params": ["0.bias"], "lr_scale": 0.25, "weight_decay": 0}
    assert merged in tlx_optim.from_config(config, params=model).get_config()["groups"]
    with pytest.raises(ValueError, match="'<lambda>' matches no weight"):
        tlx_optim.groups(model, {lambda *_: False: {}})
    with pytest.raises(TypeError, match="a pattern is text, or a function"):
        tlx_optim.groups(model, {3: {}})
