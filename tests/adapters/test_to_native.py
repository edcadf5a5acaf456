"""to_native on torch, against our own loop and against torch.optim."""

import copy

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import values, weight
from tests.helpers.trainer_kit import (
    adan,
    assert_same,
    new_weights,
    on,
    own_loop,
    torch_loop,
    torch_loss,
)
from tlx_optim import Adan, to_native


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a tlx_optim optimizer"):
        to_native("adam")
    with pytest.raises(ValueError, match="params="):
        to_native(Adan())
    with pytest.raises(ValueError, match="no trainer for numpy"):
        to_native(Adan(params=[np.zeros(1)]))
    with pytest.raises(ValueError, match="loss_scale"):
        to_native(Adan(loss_scale="dynamic"))


@on("torch")
def test_torch_loop_with_a_closure(backend):
    import torch

    weights = new_weights(backend)
    native = to_native(optimizer := adan(weights))
    assert isinstance(native, torch.optim.Optimizer)
    for step in range(6):

        def closure(step=step):
            native.zero_grad()
            (loss := torch_loss(weights, step)).backward()
            return loss

        with torch.no_grad():
            assert native.step(closure) > 0
    assert_same(backend, weights, own_loop())
    assert [group["lr"] for group in native.param_groups] == [optimizer.lr(), optimizer.lr() / 2]
    assert native.state[weights[0]]["step"] == 6


@on("torch")
def test_a_compiled_torch_step_keeps_the_schedule_live(backend):
    import torch

    weights = new_weights(backend)
    native = to_native(adan(weights))
    native.step = torch.compile(native.step, backend="eager")
    torch_loop(native, weights)
    assert_same(backend, weights, own_loop())


@on("torch")
def test_grad_scaler_unscales_and_skips(backend):
    import torch

    weights = new_weights(backend)
    native, scaler = to_native(adan(weights)), torch.amp.GradScaler("cpu")
    for step, factor in [(0, 1), (1, np.inf), *((step, 1) for step in range(1, 6))]:
        native.zero_grad()
        scaler.scale(torch_loss(weights, step) * factor).backward()
        scaler.step(native)
        scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same(backend, weights, own_loop())


@on("torch")
@pytest.mark.parametrize(("name", "arguments"), [("SGD", {"momentum": 0.5}), ("AdamW", {})])
@pytest.mark.parametrize("scheduler", ["OneCycleLR", "CyclicLR", "StepLR", "ReduceLROnPlateau"])
def test_torch_schedulers_act_as_on_torch_optimizers(backend, name, arguments, scheduler):
    import torch

    schedule = {
        "OneCycleLR": {"max_lr": [0.1, 0.3], "total_steps": 7},
        "CyclicLR": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2},
        "StepLR": {"step_size": 2, "gamma": 0.5},
        "ReduceLROnPlateau": {"patience": 1, "min_lr": [0.05, 0]},
    }[scheduler]

    def run(build):
        weights = new_weights(backend)
        groups = [{"params": weights[:1]}, {"params": weights[1:]}]
        native = build(groups, lr=0.1, weight_decay=0.1, **arguments)
        stepper = getattr(torch.optim.lr_scheduler, scheduler)(native, **schedule)
        metric = [1.0] if scheduler == "ReduceLROnPlateau" else []
        torch_loop(native, weights, after=lambda: stepper.step(*metric))
        return weights

    got = run(lambda groups, **rest: to_native(getattr(tlx_optim, name)(params=groups, **rest)))
    assert_same(backend, got, values(backend, run(getattr(torch.optim, name))))


@on("torch")
def test_torch_state_dict_and_deepcopy_resume_to_the_bit(backend, tmp_path):
    import torch

    def build():
        weights = new_weights(backend)
        native = to_native(adan(weights, lr=0.1))
        return weights, native, torch.optim.lr_scheduler.OneCycleLR(native, 0.1, total_steps=7)

    weights, native, scheduler = build()
    torch_loop(native, weights, range(3), scheduler.step)
    torch.save([weights, native.state_dict(), scheduler.state_dict()], tmp_path / "run.pt")
    copied = copy.deepcopy((weights, native, scheduler))
    torch_loop(native, weights, range(3, 6), scheduler.step)

    loaded, saved = build(), torch.load(tmp_path / "run.pt", weights_only=True)
    for each, value in zip(loaded[0], values(backend, saved[0])):
        backend.write(each, value)
    loaded[1].load_state_dict(saved[1])
    loaded[2].load_state_dict(saved[2])
    for others, other, stepper in (loaded, copied):
        torch_loop(other, others, range(3, 6), stepper.step)
        np.testing.assert_equal(values(backend, others), values(backend, weights))
    with pytest.raises(ValueError, match="from_native"):
        native.load_state_dict(torch.optim.Adam(weights).state_dict())


@on("torch")
def test_torch_groups_change_from_either_side(backend):
    weights = [weight(backend, [0]) for _ in range(3)]
    native = to_native(optimizer := tlx_optim.SGD(1.0, params=weights[:1]))
    native.add_param_group({"params": weights[1], "lr": 3.0})
    optimizer.add_param_group({"params": weights[2:], "lr_scale": 5})
    optimizer.lr = 2.0
    sum(weights).backward()
    native.step()
    native.param_groups[0]["lr"] = 0.5
    native.step()
    assert [each.item() for each in weights] == [-2.5, -6, -20]
    assert optimizer.current_lr == 0.5
    native.param_groups[1]["lr"] = -1
    with pytest.raises(ValueError, match="lr must be at least 0"):
        native.step()
    assert optimizer.iterations == 2


@on("torch")
def test_a_schedule_is_never_stepped_twice(backend):
    import torch

    weights = new_weights(backend)
    native = to_native(optimizer := adan(weights))
    with pytest.raises(RuntimeError, match="step_schedules=False"):
        torch_loop(native, weights, after=optimizer.lr.step)
    with pytest.raises(RuntimeError, match="already follows ExponentialDecay"):
        torch_loop(native, weights, after=torch.optim.lr_scheduler.ExponentialLR(native, 0.5).step)

    weights = new_weights(backend)
    optimizer = adan(weights)
    torch_loop(to_native(optimizer, step_schedules=False), weights, after=optimizer.lr.step)
    assert_same(backend, weights, own_loop())
