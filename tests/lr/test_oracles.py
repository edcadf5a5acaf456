"""Schedules against Paddle's, torch's, and sequences worked out from their definitions."""

import inspect
import random

import numpy as np
import pytest

from tlx_optim import lr

STEPS = 60


def stepped(schedule, steps):
    values = []
    for _ in range(steps):
        values.append(schedule())
        schedule.step()
    return values


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-14)


PADDLE_CASES = [
    ("StepDecay", (0.5, 7)),
    ("StepDecay", (0.5, 1, 0.9)),
    ("MultiStepDecay", (0.5, [0, 4, 30], 0.3)),
    ("PiecewiseDecay", ([3, 9, 40], [1.0, 0.2, 0.6, 0.01])),
    ("ExponentialDecay", (0.5, 0.93)),
    ("NaturalExpDecay", (0.5, 0.07)),
    ("InverseTimeDecay", (0.5, 0.3)),
    ("PolynomialDecay", (0.5, 20)),
    ("PolynomialDecay", (0.5, 20, 0.01, 0.5)),
    ("PolynomialDecay", (0.5, 13, 0.01, 2.0, True)),
    ("CosineAnnealingDecay", (0.5, 60)),
    ("CosineAnnealingDecay", (0.5, 11, 0.02)),
    ("NoamDecay", (512, 10)),
    ("NoamDecay", (0.01, 1, 0.5)),
    ("LinearWarmup", (0.3, 10, 0.01, 0.5)),
    ("LambdaDecay", (0.5, lambda step: 1 / (1 + step % 7))),
]


@pytest.fixture(scope="module")
def paddle_lr():
    import paddle

    return paddle.optimizer.lr


@pytest.mark.parametrize(("name", "args"), PADDLE_CASES)
def test_values_are_paddles(paddle_lr, name, args):
    expected = stepped(getattr(paddle_lr, name)(*args), STEPS)
    assert stepped(getattr(lr, name)(*args), STEPS) == close(expected)


@pytest.mark.parametrize("name", sorted({*dict(PADDLE_CASES), "ReduceOnPlateau", "LRScheduler"}))
def test_signatures_are_paddles(paddle_lr, name):
    def signature(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    assert signature(lr) == signature(paddle_lr)


def test_warm_up_hands_over_as_paddles_does(paddle_lr):
    ours, theirs = (
        module.LinearWarmup(module.CosineAnnealingDecay(0.5, 30), 8, 0.0, 0.5)
        for module in (lr, paddle_lr)
    )
    assert stepped(ours, STEPS) == close(stepped(theirs, STEPS))


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
@pytest.mark.parametrize("limits", [{}, {"cooldown": 3, "min_lr": 0.02}, {"epsilon": 0.01}])
def test_plateau_is_paddles(paddle_lr, mode, threshold_mode, limits):
    ours, theirs = (
        module.ReduceOnPlateau(1.0, mode, 0.5, 2, 0.05, threshold_mode, **limits)
        for module in (lr, paddle_lr)
    )
    rng, metric = random.Random(0), 3.0
    for _ in range(200):
        metric += rng.gauss(-0.02 if mode == "min" else 0.02, 0.1)
        ours.step(metric)
        theirs.step(metric)
        assert (ours(), ours.last_epoch) == (theirs(), theirs.last_epoch)
    assert ours() < 0.1


def test_plateau_takes_any_frameworks_scalar():
    import mindspore
    import paddle
    import tensorflow as tf
    import torch

    metrics = [
        np.float32(0.5),
        np.array([0.5]),
        torch.tensor(0.5, requires_grad=True),
        torch.tensor([0.5], dtype=torch.bfloat16),
        tf.constant(0.5),
        tf.constant([0.5], tf.bfloat16),
        tf.Variable(0.5),
        paddle.to_tensor([0.5], stop_gradient=False),
        mindspore.Tensor(0.5),
    ]
    for metric in metrics:
        plateau = lr.ReduceOnPlateau(1.0)
        plateau.step(metric)
        assert type(plateau.best) is float and plateau.best == 0.5
    for module in (torch, tf, paddle, mindspore.ops):
        with pytest.raises(ValueError, match="metrics must be a single number"):
            plateau.step(module.ones([2]))
    assert plateau.last_epoch == 1


def torch_values(make, steps):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = make(torch.optim.lr_scheduler, optimizer)
    values = [optimizer.param_groups[0]["lr"]]
    for _ in range(steps - 1):
        optimizer.step()
        schedule.step()
        values.append(optimizer.param_groups[0]["lr"])
    return values


@pytest.mark.parametrize("args", [(1,), (7,), (3, 2), (1, 3, 0.1), (2, 10)])
def test_warm_restarts_are_torchs(args):
    expected = torch_values(lambda t, opt: t.CosineAnnealingWarmRestarts(opt, *args), 300)
    assert stepped(lr.CosineAnnealingWarmRestarts(0.5, *args), 300) == close(expected)


@pytest.mark.parametrize("anneal_strategy", ["cos", "linear"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pct_start": 0.0},
        {"pct_start": 0.01},
        {"pct_start": 0.77, "div_factor": 3, "final_div_factor": 7},
        {"three_phase": True},
        {"three_phase": True, "pct_start": 0.5},
    ],
)
def test_one_cycle_is_torchs_and_holds_its_end(anneal_strategy, options):
    options = {"anneal_strategy": anneal_strategy, **options}
    expected = torch_values(lambda t, opt: t.OneCycleLR(opt, 0.5, 47, **options), 47)
    assert stepped(lr.OneCycle(0.5, 47, **options), 50) == close(expected + expected[-1:] * 3)


def test_sequential_and_linear_are_torchs():
    def make(t, opt):
        parts = [t.LinearLR(opt, 0.1, 1.0, 5), t.ExponentialLR(opt, 0.9), t.StepLR(opt, 4)]
        return t.SequentialLR(opt, parts, [8, 20])

    parts = [lr.Linear(0.05, 0.5, 5), lr.ExponentialDecay(0.5, 0.9), lr.StepDecay(0.5, 4)]
    assert stepped(lr.Sequential(parts, [8, 20]), 40) == close(torch_values(make, 40))


def test_product_is_torchs_chain():
    def make(t, opt):
        return t.ChainedScheduler([t.ExponentialLR(opt, 0.9), t.MultiStepLR(opt, [3, 3, 9])])

    ours = lr.Composed([0.5, lr.ExponentialDecay(1, 0.9), lr.MultiStepDecay(1, [3, 3, 9])])
    assert stepped(ours, 20) == close(torch_values(make, 20))


UP, HALVING = lr.Linear(0, 3, 3), lr.ExponentialDecay(8, 0.5)
LISTED = [
    (lr.Constant(2), [2, 2, 2]),
    (lr.Linear(4, 1, 3), [4, 3, 2, 1, 1]),
    (lr.LinearWarmup(5.0, 5, 0, 5.0), [0, 1, 2, 3, 4, 5, 5]),
    (lr.LinearWarmup(HALVING, 0, 0, 8), [8, 4, 2]),
    (lr.CosineAnnealingDecay(0.1, 10, last_epoch=4), [0.05, 0.034549]),
    (lr.CosineAnnealingLRWarmup(1, 10), [0.01, 0.2, 0.4, 0.6, 0.8, 0.5, 0.34549]),
    (lr.CosineAnnealingLRWarmup(1, 2, 0.5, warmup_epochs=0), [1, 0.75, 0.5]),
    (lr.MultiStepLRWarmup(1, [1, 5], 0.5, 4, 0.1), [0.1, 0.25, 0.5, 0.75, 0.5, 0.25]),
    (lr.MultiStepLRWarmup(1, [2], warmup_epochs=0), [1, 1, 0.1]),
    (lr.SchedulerWrapper("cosine", 1, 10), [0, 0.2, 0.4, 0.6, 0.8, 1, 0.34549]),
    (lr.SchedulerWrapper("cosine", 1, 10, start_epoch=3), [0.6, 0.8, 1, 0.34549]),
    (lr.SchedulerWrapper("cosine", 1, 99, warmup_epochs=0, max_iter=2), [1, 0.5, 0]),
    (lr.SchedulerWrapper("step", 8, 9, 0, 2, 0.1, milestones=[1, 4]), [0.8, 4, 8, 4, 2, 2]),
    (lr.SchedulerWrapper("poly", 16, 4, 0, 1, polystep_power=2), [0, 16, 4, 1, 0, 0]),
    (lr.SchedulerWrapper("poly", 1, 9, 3, 1, max_iter=4, polystep_power=0.5), [0.5, 0, 0]),
    (lr.OneCycle(1, 4, 0.25, "linear", 2, 2), [1, 0.75, 0.5, 0.25, 0.25]),
    (lr.OneCycle(1, 3, 1.0, "linear", 2), [0.5, 0.75, 1, 1]),
    (lr.Composed([UP, HALVING]), [0, 4, 4, 3, 1.5]),
    (lr.Composed([UP, HALVING, 1], "sum"), [9, 6, 5, 5, 4.5]),
    (lr.Composed([lr.Composed([UP, 2]), HALVING], "avg"), [4, 3, 3, 3.5, 3.25]),
    (lr.Sequential([UP, 7, HALVING], [2, 4]), [0, 1, 7, 7, 8, 4]),
    (lr.Repeat(lr.CosineAnnealingDecay(1, 2), 3), [1, 0.5, 0, 1, 0.5, 0, 1]),
]


@pytest.mark.parametrize(("schedule", "expected"), LISTED, ids=lambda x: type(x).__name__)
def test_listed_sequences(schedule, expected):
    assert stepped(schedule, len(expected)) == pytest.approx(expected, rel=1e-5, abs=1e-15)


@pytest.mark.parametrize(
    ("schedule", "step", "expected"),
    [
        (lr.CosineAnnealingDecay(1, 10), 10**18 + 5, 0.5),
        (lr.CosineAnnealingWarmRestarts(1, 10), 10**18 + 5, 0.5),
        (lr.CosineAnnealingWarmRestarts(1, 9, 10), 10**15 - 1, 1),
        (lr.CosineAnnealingWarmRestarts(1, 9, 10), 10**15 - 2, 0),
        (lr.ExponentialDecay(1, 0.5), 10**9, 0),
        (lr.NaturalExpDecay(1, 5), 10**9, 0),
        (lr.NoamDecay(4, 10), 10**10, 5e-6),
        (lr.PolynomialDecay(1, 10**9, 0, cycle=True), 15 * 10**8, 0.25),
    ],
)
def test_very_late_steps(schedule, step, expected):
    assert schedule.at(step) == close(expected)


CURVES = ("linear", "cosine", "1-sqrt")


@pytest.mark.parametrize("lengths", [(10, 15, 20), (0, 0, 30), (7, 5, 0)])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_cycles": 1.5}]
    + [{"warmup_type": a, "decay_type": b, "min_lr_ratio": 0.1} for a in CURVES for b in CURVES],
    ids=str,
)
def test_warmup_stable_decay_equals_transformers(lengths, options):
    import torch
    from transformers.optimization import get_wsd_schedule

    warmup, stable, decay = lengths
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    theirs = get_wsd_schedule(optimizer, warmup, decay, num_stable_steps=stable, **options)
    wanted = [0.3 * theirs.lr_lambdas[0](step) for step in range(STEPS)]
    found = stepped(lr.WarmupStableDecay(0.3, *lengths, **options), STEPS)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-15)
