"""`at()` of a tensor against `at()` of a number, eagerly and in each compiler."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import compiled_kits
from tests.helpers.schedule_kit import FlooredStep, Sawtooth, draw_arguments
from tests.helpers.support import FRAMEWORKS, tensor
from tests.plug_in.boxes import Box, BoxBackend
from tlx_optim import get_backend, lr
from tlx_optim.backends import math_of
from tlx_optim.common.scalars import Traced

COSINE = lr.CosineAnnealingDecay(0.3, 7, 0.01)
# 49 * (1 / 49) is under 1, which shows a quotient that is rounded down too far.
SCHEDULES = [
    lr.Constant(0.1),
    lr.Linear(0.1, 0.7, 9),
    lr.StepDecay(0.1, 49, 0.9),
    lr.MultiStepDecay(0.1, [0, 4, 4, 49], 0.3),
    lr.PiecewiseDecay([3, 9], [0.1, 0.0, 0.3]),
    lr.ExponentialDecay(0.1, 1 - 1e-9),
    lr.NaturalExpDecay(0.1, 0.07),
    lr.InverseTimeDecay(0.1, 0.3),
    lr.PolynomialDecay(0.1, 9, power=0.5),
    lr.PolynomialDecay(0.1, 49, power=2, cycle=True),
    COSINE,
    lr.CosineAnnealingWarmRestarts(0.1, 49),
    lr.CosineAnnealingWarmRestarts(0.1, 1, 48, 0.01),
    lr.OneCycle(0.1, 50, 0.19, three_phase=True),
    lr.OneCycle(0.1, 10, 0.1, "linear"),
    lr.NoamDecay(512, 4),
    lr.WarmupStableDecay(0.1, 4, 5, 40, "1-sqrt", min_lr_ratio=0.1),
    lr.WarmupStableDecay(0.1, 0, 9, 40, decay_type="1-sqrt"),
    lr.MultiStepLRWarmup(0.1, [9], warmup_epochs=4),
    lr.CosineAnnealingLRWarmup(0.1, 9, warmup_epochs=0),
    lr.SchedulerWrapper("step", 0.1, 50, 0, 3, 0.1, milestones=[9]),
    lr.SchedulerWrapper("poly", 0.1, 50, polystep_power=0.9),
    lr.SchedulerWrapper("cosine", 0.1, 50, warmup_epochs=0),
    lr.LinearWarmup(lr.NoamDecay(4, 2), 4, 0, 0.3),
    lr.Composed([0.1, lr.Composed([COSINE, 2], "sum"), lr.Composed([3, COSINE], "avg")]),
    lr.Sequential([0.2, lr.Repeat(lr.Linear(1, 0, 60), 49), lr.ExponentialDecay(1, 0.1)], [1, 900]),
]
STEPS = [0, 1, 3, 4, 9, 17, 48, 49, 50, 98, 2**24 + 1, 10**12 + 5]


def close(expected):
    return pytest.approx(expected, rel=1e-12, abs=1e-16)


def in_float64(backend):
    """JAX's users get float32 unless they have asked for more."""
    return backend.updating() if backend.name == "jax" else nullcontext()


def assert_follows_the_host(backend, function, steps=STEPS):
    for step in steps:
        with in_float64(backend):
            results = function(tensor(backend, step, "int64"))
        assert {backend.dtype(each) for each in results} == {"float64"}
        actual = [backend.to_numpy(each).item() for each in results]
        assert actual == close([schedule.at(step) for schedule in SCHEDULES]), step


def every_value(step):
    return [schedule.at(step) for schedule in SCHEDULES]


def test_every_closed_form_is_listed():
    others = {"LRScheduler", "LambdaDecay", "ReduceOnPlateau", "from_config", "plot"}
    assert {name for name in lr.__all__ if f"{name}(" not in repr(SCHEDULES)} == others


def test_a_tensor_gives_the_hosts_values(backend):
    assert_follows_the_host(backend, every_value, [0, 49, STEPS[-1]])


@pytest.mark.filterwarnings("error")
def test_random_schedules_at_every_step():
    rng, backend = random.Random(0), get_backend("numpy")
    steps = np.arange(70.0)
    for _ in range(30):
        for cls, args in draw_arguments(rng).items():
            schedule = cls(*args)
            if not any(name in schedule._kind() for name in ("Lambda", "Sawtooth", "Floored")):
                actual = np.broadcast_to(schedule.at(Traced(steps, backend, steps)).tensor, 70)
                assert list(actual) == close([schedule.at(step) for step in steps]), schedule


@pytest.mark.parametrize(("step", "dtype"), [(3, "int32"), (3, "float32"), ([3], "float64")])
def test_any_scalar_is_a_step(backend, step, dtype):
    with in_float64(backend):
        value = lr.LinearWarmup(COSINE, 1, 0, 1).at(tensor(backend, step, dtype))
    assert backend.to_numpy(value).item() == close(COSINE.at(2))


COMPILERS = [each for each in compiled_kits.COMPILERS if each.name.startswith(("tf", "paddle.f"))]


@pytest.mark.parametrize("compiler", COMPILERS, ids=lambda each: each.name)
def test_one_trace_serves_every_step(compiler):
    function, traces = compiler.compile(every_value)
    assert_follows_the_host(get_backend(compiler.framework), function)
    assert traces() == 1


@pytest.mark.skipif("torch" not in FRAMEWORKS, reason="needs torch")
@pytest.mark.filterwarnings("error:Dynamo detected a call")
def test_torch_compiles_one_whole_graph():
    import torch
    from torch._dynamo.testing import CompileCounter

    backend, counter = get_backend("torch"), CompileCounter()
    assert_follows_the_host(backend, torch.compile(every_value, backend=counter, fullgraph=True))
    assert counter.frame_count == 1


@pytest.mark.skipif("torch" not in FRAMEWORKS, reason="needs torch")
def test_torch_follows_the_step_where_its_graph_may_break():
    import torch

    warmup = lr.LinearWarmup(COSINE, 3, 0, 1)
    rate = torch.compile(lambda step: warmup.at(step), backend="eager")
    assert [rate(torch.tensor(i)).item() for i in range(6)] == close(list(map(warmup.at, range(6))))


@pytest.mark.skipif("mindspore" not in FRAMEWORKS, reason="needs MindSpore")
def test_mindspore_compiles_the_written_source():
    from tlx_optim.backends.mindspore.compiled_source import Argument, Writer

    writer = Writer(get_backend("mindspore"))
    count = writer.cast(writer.emit(Argument.name, "int64", ()), "float64")
    written = writer.function([each.tensor for each in every_value(Traced(count, writer, count))])
    function, traces = compiled_kits.mindspore_jit(written)
    assert_follows_the_host(get_backend("mindspore"), function)
    assert traces() == 1


@pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="needs TensorFlow")
def test_a_graph_follows_a_variable():
    import keras
    import tensorflow as tf

    for count in (tf.Variable(0.0, dtype="float64"), keras.optimizers.SGD().iterations):
        function = tf.function(lambda count=count: COSINE.at(count))
        for step in (0, 3):
            count.assign(step)
            assert float(function()) == float(COSINE.at(count)) == close(COSINE.at(step))
    with pytest.raises(TypeError, match="FlooredStep computes its value in Python"):
        tf.function(FlooredStep(1, 2).at)(tf.constant(1))


@pytest.mark.parametrize(
    ("schedule", "name"),
    [
        (lr.ReduceOnPlateau(1), "ReduceOnPlateau"),
        (lr.LambdaDecay(1, lambda step: 1), "LambdaDecay"),
        (Sawtooth(1, 3), "Sawtooth"),
        (FlooredStep(1, 3), "FlooredStep"),
        (lr.LinearWarmup(lr.Repeat(FlooredStep(1, 3), 9), 5, 0, 1), "FlooredStep"),
    ],
)
def test_what_cannot_be_traced_is_named(schedule, name):
    with pytest.raises(TypeError, match=f"^{name} .* cannot be traced"):
        schedule.at(np.array(2))


def test_a_subclass_that_keeps_the_formula_is_traced():
    class Halving(lr.StepDecay):
        def __init__(self):
            super().__init__(8, 1, 0.5)

    assert Halving().at(np.array(2)) == 2


def test_numpys_numbers_are_still_checked_and_give_floats():
    assert type(COSINE.at(np.int64(2))) is type(COSINE.at(np.float32(2))) is float
    with pytest.raises(ValueError, match="at least 0"):
        COSINE.at(np.int64(-1))


@pytest.mark.parametrize("step", [None, "3", [3], True, np.True_, np.arange(2), np.array(1j)])
def test_what_is_no_step_is_refused(step):
    with pytest.raises(TypeError, match="step must be a (single )?number"):
        COSINE.at(step)


def test_a_backend_without_floor_and_cos_traces_the_rest():
    class Released(BoxBackend):
        names = ("sqrt", "abs", "maximum", "minimum", "where", "sum", "max", "stack")
        math = math_of(SimpleNamespace(**{name: getattr(np, name) for name in names}))

    step = Traced(Box(1.0), Released(), None)
    assert float(lr.Linear(0, 4, 2).at(step).tensor) == 2
    with pytest.raises(TypeError, match="boxes backend needs math.floor"):
        COSINE.at(step)
