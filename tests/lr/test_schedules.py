"""What holds for every schedule: one value a step, however it is reached; state; bad input."""

import copy
import json
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers.schedule_kit import FlooredStep, Sawtooth, draw_arguments, warm
from tlx_optim import lr
from tlx_optim.lr import base


class Recursive(lr.LRScheduler):
    def get_lr(self):
        return self.last_lr / 2 if self.last_epoch else self.base_lr


CLASSES = list(draw_arguments(random.Random(0)))


def through_json(data):
    return json.loads(json.dumps(data, allow_nan=False))


def test_every_public_schedule_is_drawn():
    others = {"LRScheduler", "ReduceOnPlateau", "from_config", "plot"}
    assert set(lr.__all__) - {cls.__name__ for cls in CLASSES} == others


@pytest.mark.parametrize("cls", CLASSES)
def test_every_way_to_reach_a_step_agrees(cls):
    rng = random.Random(cls.__name__)
    for _ in range(25):
        args, k = draw_arguments(rng)[cls], rng.randint(0, 40)
        fresh, walked, jumped, loaded = (cls(*args) for _ in range(4))
        for _ in range(k):
            walked.step()
        jumped.step(k)
        loaded.load_state_dict(through_json(walked.state_dict()))
        if cls is lr.SchedulerWrapper:
            late = cls(*args[:3], k, *args[4:])
        else:
            late = cls(*args, last_epoch=k - 1)
        schedules = [walked, jumped, loaded, late, copy.deepcopy(walked)]
        for step in range(k, k + 5):
            for schedule in schedules:
                assert schedule() == schedule() == schedule.last_lr == fresh.at(step)
                assert schedule.last_epoch == step
                schedule.step()
        assert (fresh.last_epoch, fresh()) == (0, walked.at(0))
        walked.step(10**9)
        assert type(walked()) is float and 0 <= walked() == fresh.at(10**9) < math.inf


@pytest.mark.parametrize("cls", CLASSES)
def test_a_config_rebuilds_the_schedule_or_names_what_it_cannot_hold(cls):
    rng = random.Random(cls.__name__)
    for _ in range(10):
        schedule = cls(*draw_arguments(rng)[cls])
        if any(name in repr(schedule) for name in ("<lambda>", "Sawtooth", "FlooredStep")):
            with pytest.raises(ValueError, match="cannot hold.*(<lambda>|Sawtooth|FlooredStep)"):
                schedule.get_config()
            continue
        config = schedule.get_config()
        assert through_json(config) == config
        rebuilt = lr.from_config(config)
        assert type(rebuilt) is cls and rebuilt.get_config() == config
        assert [rebuilt.at(i) for i in range(40)] == [schedule.at(i) for i in range(40)]


def test_a_config_holds_the_start_and_not_the_position():
    schedule = lr.StepDecay(np.float32(0.5), np.int64(2), last_epoch=3)
    schedule.step()
    assert through_json(schedule.get_config()) == {
        "type": "StepDecay",
        "learning_rate": 0.5,
        "step_size": 2,
        "gamma": 0.1,
        "last_epoch": 3,
    }


def test_plateau_resumes_at_every_step():
    rng = random.Random(0)
    unbroken = lr.ReduceOnPlateau(1.0, "max", 0.5, patience=2, cooldown=2)
    resumed = copy.deepcopy(unbroken)
    for _ in range(60):
        state = through_json(resumed.state_dict())
        resumed = lr.from_config(through_json(resumed.get_config()))
        resumed.load_state_dict(state)
        metric = rng.random()
        unbroken.step(metric)
        resumed.step(metric)
        assert resumed() == unbroken()
    assert unbroken() < 0.01


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_plateau_counts_a_non_finite_metric_as_no_progress(bad):
    plateau, values = lr.ReduceOnPlateau(1.0, factor=0.5, patience=1), []
    for metric in [bad, 3, 2, bad, bad, 1]:
        plateau.step(metric)
        values.append(through_json(plateau.state_dict())["last_lr"])
    assert values == [1, 1, 1, 1, 0.5, 0.5] and plateau.best == 1


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("first", [-1, 0, 1])
@pytest.mark.parametrize(("gain", "expected"), [(-1e-5, 0.01), (0, 0.01), (1e-5, 0.01), (1e-3, 1)])
def test_plateau_wants_the_same_share_of_progress_at_either_sign(mode, first, gain, expected):
    plateau = lr.ReduceOnPlateau(1, mode, patience=2)
    for i in range(7):
        plateau.step(first + i * gain * (1 if mode == "max" else -1) * abs(first))
    assert plateau() == pytest.approx(expected if first else 0.01)


RESUME = """
import json, sys
from tlx_optim import lr
runs = []
for state in json.load(sys.stdin):
    schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(1.0, 20), 5, 0, 1.0)
    schedule.load_state_dict(state)
    runs.append([(schedule(), schedule.step())[0] for _ in range(10)])
print(json.dumps([runs, "matplotlib" in sys.modules]))
"""


def test_a_warm_up_resumes_in_a_new_process():
    schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(1.0, 20), 5, 0, 1.0)
    values, states = [], []
    for _ in range(20):
        values.append(schedule())
        states.append(schedule.state_dict())
        schedule.step()
    saved = json.dumps([states[2], states[5], states[9]])
    output = subprocess.check_output([sys.executable, "-c", RESUME], input=saved, text=True)
    runs, imported_matplotlib = json.loads(output)
    assert runs == [values[2:12], values[5:15], values[9:19]]
    assert not imported_matplotlib


def test_a_loaded_position_follows_the_new_arguments():
    longer = lr.Linear(1, 0, 20)
    longer.load_state_dict(lr.Linear(1, 0, 10, last_epoch=4).state_dict())
    assert longer() == 0.75


PLATEAU_STATE = lr.ReduceOnPlateau(0.5).state_dict() | {"last_epoch": 7}
CONSTANT_STATE = lr.Constant(1, last_epoch=6).state_dict()


@pytest.mark.parametrize(
    ("schedule", "state", "message"),
    [
        (lr.StepDecay(1, 2), CONSTANT_STATE, "state of Constant into StepDecay"),
        (
            warm(lr.StepDecay(1, 2)),
            warm(lr.Constant(1)).state_dict(),
            r"LinearWarmup\(Constant\) into LinearWarmup\(StepDecay\)",
        ),
        (lr.Constant(1), [7], "must be a dict"),
        (lr.Constant(1), {"last_epoch": 7}, "has the keys"),
        (lr.Constant(1), CONSTANT_STATE | {"extra": 1}, "extra"),
        (lr.Constant(1), CONSTANT_STATE | {"last_epoch": -1}, "last_epoch"),
        (lr.Constant(1), CONSTANT_STATE | {"last_lr": math.nan}, "last_lr"),
        (lr.ReduceOnPlateau(1), PLATEAU_STATE | {"cooldown_counter": "2"}, "cooldown_counter"),
        (lr.ReduceOnPlateau(1, "max"), PLATEAU_STATE, "mode 'min' into 'max'"),
    ],
)
def test_a_refused_state_changes_nothing(schedule, state, message):
    before = schedule.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        schedule.load_state_dict(state)
    assert schedule.state_dict() == before


def test_a_users_schedule_nests():
    nested = lr.Composed([Sawtooth(1, 3), FlooredStep(1, 1)], "sum")
    assert [nested.at(i) for i in range(5)] == pytest.approx([2, 2.1, 3.01, 1.01, 2.01])


def test_a_part_is_not_moved_and_its_position_does_not_count():
    part = lr.Linear(0, 10, 10, last_epoch=6)
    outer = lr.Repeat(part, 5)
    outer.step()
    assert (outer(), part()) == (1, 7)


def test_a_schedule_that_builds_on_its_last_value_steps_and_resumes():
    schedule, resumed = Recursive(8), Recursive(8)
    schedule.step()
    resumed.load_state_dict(schedule.state_dict())
    resumed.step()
    assert (schedule(), resumed()) == (4, 2)
    for history_bound in (schedule, lr.ReduceOnPlateau(1)):
        with pytest.raises(RuntimeError, match="depends on its earlier values"):
            history_bound.at(3)


@pytest.mark.parametrize("bad", [-1.0, math.nan, None])
def test_a_bad_value_is_refused_and_the_schedule_stays(bad):
    schedule = lr.LambdaDecay(1, lambda step: bad if step == 1 else 0.5)
    with pytest.raises((TypeError, ValueError), match="LambdaDecay at step 1|lr_lambda"):
        schedule.step()
    assert (schedule.last_epoch, schedule()) == (0, 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lr.Constant(-1), "learning_rate must be at least 0"),
        (lambda: lr.Constant(math.nan), "learning_rate must be finite"),
        (lambda: lr.Constant("0.1"), "learning_rate must be a number"),
        (lambda: lr.Constant(1, last_epoch=-2), "last_epoch"),
        (lambda: lr.Constant(1).at(-1), "step"),
        (lambda: lr.Constant(1).step(0.37), "epoch must be a whole number"),
        (lambda: lr.Linear(1, 0, 0), "steps"),
        (lambda: lr.StepDecay(1, 0), "step_size"),
        (lambda: lr.StepDecay(1, 2.5), "step_size must be a whole number"),
        (lambda: lr.StepDecay(1, 2, 10), "gamma must be at most 1"),
        (lambda: lr.ExponentialDecay(1, 0), "gamma must be above 0"),
        (lambda: lr.NaturalExpDecay(1, -1), "gamma"),
        (lambda: lr.InverseTimeDecay(1, -1), "gamma"),
        (lambda: lr.MultiStepDecay(1, 30), "milestones must be a list"),
        (lambda: lr.MultiStepDecay(1, [5, 3]), "rising order"),
        (lambda: lr.MultiStepDecay(1, [0.6, 0.8]), r"milestones\[0\]"),
        (lambda: lr.PiecewiseDecay([3, 3], [1, 2, 3]), "rising order"),
        (lambda: lr.PiecewiseDecay([3], [1]), "one more of values"),
        (lambda: lr.PiecewiseDecay([3], [1, -1]), r"values\[1\]"),
        (lambda: lr.PolynomialDecay(1, 5, power=0), "power"),
        (lambda: lr.PolynomialDecay(1, 5, cycle="no"), "cycle"),
        (lambda: lr.CosineAnnealingDecay(1, 0), "T_max"),
        (lambda: lr.CosineAnnealingDecay(0.1, 5, 1), "eta_min must be at most learning_rate"),
        (lambda: lr.CosineAnnealingWarmRestarts(1, 5, 1.5), "T_mult"),
        (lambda: lr.OneCycle(1, 10, 30), "pct_start"),
        (lambda: lr.OneCycle(1, 10, 0.6, three_phase=True), "pct_start must be at most 0.5"),
        (lambda: lr.OneCycle(1, 10, anneal_strategy="cosine"), "Did you mean 'cos'"),
        (lambda: lr.NoamDecay(0, 10), "d_model"),
        (lambda: lr.LinearWarmup(1, 5, 1, 0), "end_lr must be at least start_lr"),
        (lambda: lr.LambdaDecay(1, 0.5), "lr_lambda must be a function"),
        (lambda: lr.MultiStepLRWarmup(1, [3], warmup_ratio=2), "warmup_ratio"),
        (lambda: lr.CosineAnnealingLRWarmup(1, 9, warmup_epochs=-1), "warmup_epochs"),
        (lambda: lr.SchedulerWrapper("cosin", 1, 9), "Did you mean 'cosine'"),
        (lambda: lr.SchedulerWrapper("step", 1, 9), "needs milestones"),
        (lambda: lr.Composed([]), "must not be empty"),
        (lambda: lr.Composed(lr.Constant(1)), "schedules must be a list"),
        (lambda: lr.Composed([1], "max"), "unknown reduction"),
        (lambda: lr.Composed([1, lambda: 1]), r"schedules\[1\].*LambdaDecay"),
        (lambda: lr.Sequential([1, 2], [3, 4]), "one more of schedules"),
        (lambda: lr.Repeat(1, 0), "period"),
        (lambda: warm(lr.ReduceOnPlateau(1)), "ReduceOnPlateau depends on its earlier values"),
        (lambda: lr.ReduceOnPlateau(1, factor=1), "factor must be below 1"),
        (lambda: lr.ReduceOnPlateau(1, "minimum"), "unknown mode"),
        (lambda: lr.ReduceOnPlateau(1).step("0.5"), "metrics must be a number"),
        (lambda: lr.ReduceOnPlateau(1).step(None), "metrics must be a number"),
        (lambda: lr.plot(lr.Constant(1), 0), "steps"),
        (lambda: lr.plot({}, 10), "no schedule"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_verbose_reports_each_step(capsys):
    lr.StepDecay(1, 1).step()
    schedule = lr.StepDecay(1, 1, verbose=True)
    schedule.at(5)
    schedule.step()
    assert capsys.readouterr().out == "StepDecay: step 1, learning rate 0.1\n"


class Watcher:
    def __init__(self, schedule, seen):
        self.schedule, self.seen = schedule, seen

    def note(self):
        self.seen.append(self.schedule())


@pytest.mark.parametrize(
    ("schedule", "args", "expected"),
    [
        (lr.ExponentialDecay(1, 0.5), (), [0.5, 1]),
        (lr.ReduceOnPlateau(1, factor=0.5, patience=0), (math.nan,), [0.5, 1]),
    ],
)
def test_a_watch_sees_each_change_once_and_keeps_nothing_alive(schedule, args, expected):
    seen, start = [], schedule.state_dict()
    watcher = Watcher(schedule, seen)
    schedule._watch(watcher.note)
    schedule._watch(watcher.note)
    schedule.step(*args)
    schedule.load_state_dict(start)
    copy.deepcopy(schedule).step(*args)
    pickle.loads(pickle.dumps(schedule)).step(*args)
    del watcher
    schedule.step(*args)
    assert seen == expected


def test_a_guard_stops_a_step_before_any_change(monkeypatch):
    def refuse():
        raise RuntimeError("traced")

    monkeypatch.setattr(base, "step_guards", [refuse])
    for schedule, args in [(lr.StepDecay(1, 1), ()), (lr.ReduceOnPlateau(1), (0.5,))]:
        before = schedule.state_dict()
        with pytest.raises(RuntimeError, match="traced"):
            schedule.step(*args)
        assert schedule.state_dict() == before


def test_plot_draws_the_values_and_writes_the_file(tmp_path):
    schedule = lr.Linear(3, 0, 3)
    ax = lr.plot({"down": schedule, "flat": 2}, 5, tmp_path / "lr.png")
    assert [list(line.get_ydata()) for line in ax.lines] == [[3, 2, 1, 0, 0], [2] * 5]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["down", "flat"]
    assert (tmp_path / "lr.png").read_bytes().startswith(b"\x89PNG")
    assert schedule.last_epoch == 0

    assert lr.plot(lr.InverseTimeDecay(1, 1), 10**9, log=True, ax=ax) is ax
    assert ax.lines[-1].get_xydata()[-1].tolist() == [10**9 - 1, 1e-9]
    assert ax.get_yscale() == "log"


def test_plot_without_matplotlib_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"tlx_optim\[plot\]"):
        lr.plot(lr.Constant(1), 10)


def test_a_polynomial_decay_does_not_rise_by_default():
    with pytest.raises(ValueError, match="would rise: pass end_lr="):
        lr.PolynomialDecay(5e-5, 10)
    meant = lr.PolynomialDecay(5e-5, 10, end_lr=1e-4)
    assert lr.from_config(meant.get_config()).at(10) == 1e-4
