"""After any exception or signal, every weight, slot and count has had the step, or none has."""

import gc
import itertools
import os
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import tlx_optim
from tests.helpers.support import FRAMEWORKS, apply, python, snapshot, tensor, values, weight
from tlx_optim.kernels.choice import kernels_of
from tlx_optim.step import eager

PACKAGE = str(Path(tlx_optim.__file__).parent)
KERNELS = ["auto", "ops"]


def only(name):
    return pytest.mark.skipif(name not in FRAMEWORKS, reason=f"it is about {name}")


# The ops path is the same code on every backend, and takes seconds on these two.
sampled = pytest.mark.exhaustive(
    when=lambda backend, kernel, **_: kernel == "ops" and backend in ("mindspore", "jittor")
)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """MindSpore's first operation sets a handler in C++, which ends the process instead."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Run:
    """Three weights that need two kernels, and two sets of scalars in one of them."""

    def __init__(self, backend, kernel, steps):
        self.backend = backend
        self.weights = [weight(backend, [1, 2]) for _ in range(3)]
        overrides = [{}, {"lr": 0.5}, {"momentum": 0.0}]
        groups = [{"params": [w], **own} for w, own in zip(self.weights, overrides)]
        clip = tlx_optim.ClipByGlobalNorm(1)
        self.optimizer = tlx_optim.SGD(
            1.0, 0.5, 0.1, clip, params=groups, kernel=kernel, on_nonfinite="skip"
        )
        self.grads = [tensor(backend, [3, i]) for i in range(3)]
        for _ in range(steps):
            self.step()

    def step(self):
        self.optimizer.apply_gradients(zip(self.grads, self.weights))

    def state(self):
        return snapshot(self.optimizer, self.backend, self.weights)


def assert_all_or_nothing(backend, kernel, steps, fail_at, error, stride=1):
    """Fail one step at each point in turn. Returns the numbers of steps that were then counted."""
    wanted = [Run(backend, kernel, steps + more).state() for more in range(3)]
    outcomes = set()
    for point in itertools.count(0, stride):
        run = Run(backend, kernel, steps)
        try:
            with fail_at(point):
                run.step()
        except error:
            taken = run.optimizer.iterations - steps
        else:
            break
        outcomes.add(taken)
        assert_equal(run.state(), wanted[taken], f"at point {point}")
        run.step()
        assert_equal(run.state(), wanted[taken + 1], f"after point {point}")
    return outcomes


@contextmanager
def ctrl_c_at_line(point):
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == point:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@sampled
@pytest.mark.parametrize("steps", [0, 2], ids=["first step", "later step"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_ctrl_c_at_any_line(backend, kernel, steps):
    stride = 3 if backend.name == "numpy" and steps else 11 if backend.name == "numpy" else 97
    if backend.name == "tensorflow":
        stride *= 3  # Each run traces a graph.
    outcomes = assert_all_or_nothing(
        backend, kernel, steps, ctrl_c_at_line, KeyboardInterrupt, stride
    )
    assert 0 in outcomes and (1 in outcomes or backend.name != "numpy")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@sampled
@pytest.mark.parametrize("steps", [0, 2], ids=["first step", "later step"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_no_memory_at_any_operation_of_the_backend(backend, kernel, steps, monkeypatch):
    if backend.name == "tensorflow" and steps:
        steps = 1  # Later steps are one call of a graph.

    @contextmanager
    def fail_at(point):
        calls = itertools.count()

        def failing(method):
            def call(*args, **kwargs):
                if next(calls) == point:
                    raise MemoryError
                return method(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("cast", "copy", "assign", "scalar", "full_like", "device", "updating"):
                patch.setattr(backend, name, failing(getattr(backend, name)))
            yield

    stride = 1 if backend.name == "numpy" else 5
    assert assert_all_or_nothing(backend, kernel, steps, fail_at, MemoryError, stride) == {0}


@only("torch")
@pytest.mark.parametrize(("kernel", "steps"), [("ops", 0), ("ops", 2), ("native", 0)])
def test_no_memory_at_any_operation_of_torch(kernel, steps):
    from torch.utils._python_dispatch import TorchDispatchMode

    class FailAt(TorchDispatchMode):
        def __init__(self, point):
            super().__init__()
            self.left = itertools.count(point, -1)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if next(self.left) == 0:
                raise MemoryError
            return op(*args, **(kwargs or {}))

    backend = tlx_optim.get_backend("torch")
    assert assert_all_or_nothing(backend, kernel, steps, FailAt, MemoryError) == {0}


@dataclass(frozen=True)
class FailsOnStepTwo(tlx_optim.Rule):
    fails: bool = False

    def scalars(self, t, lr):
        return {"step": lr / (t - 2) if self.fails else lr}

    def update(self, ops, k, w, g):
        return w - k.step * g


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_rule_that_fails_in_a_later_group(backend, kernel):
    a, b = weight(backend, [0]), weight(backend, [0])
    groups = [{"params": [a]}, {"params": [b], "fails": True}]
    optimizer = tlx_optim.Optimizer(FailsOnStepTwo(), 1.0, params=groups, kernel=kernel)
    apply(optimizer, backend, [[1], [1]], [a, b])
    with pytest.raises(ZeroDivisionError):
        apply(optimizer, backend, [[1], [1]], [a, b])
    assert_equal((values(backend, [a, b]), optimizer.iterations), ([[-1], [1]], 1))


@pytest.mark.parametrize("kernel", ["ops", "native"])
def test_a_step_too_large_to_undo_gives_the_same_numbers(backend, kernel, monkeypatch):
    kernel = kernel if kernels_of(backend).native_ops else "auto"
    wanted = Run(backend, kernel, 2).state()
    monkeypatch.setattr(eager, "UNDO_BYTES", 0)
    assert_equal(Run(backend, kernel, 2).state(), wanted)


def test_a_write_that_cannot_be_undone_stops_the_run_until_a_load(monkeypatch, tmp_path):
    backend = tlx_optim.get_backend("numpy")
    run = Run(backend, "ops", 1)
    tlx_optim.save(tmp_path / "run", run.optimizer, run.weights)
    with monkeypatch.context() as patch:
        patch.setattr(eager, "UNDO_BYTES", 0)
        patch.setattr(backend, "assign", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="ZeroDivisionError in the middle of a step"):
            run.step()
    for refused in (run.step, lambda: tlx_optim.save(tmp_path / "run", run.optimizer, run.weights)):
        with pytest.raises(RuntimeError, match="Load a checkpoint"):
            refused()
    tlx_optim.load(tmp_path / "run", run.optimizer, run.weights)
    run.step()
    assert_equal(run.state(), Run(backend, "ops", 2).state())


def test_an_interrupted_step_does_not_count_its_loss_twice(framework):
    w, rates = weight(framework, [0]), iter([None, 1.0])

    def rate():
        # MindSpore's first backward pass sets its handler again.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return next(rates) or signal.raise_signal(signal.SIGINT)

    optimizer = tlx_optim.SGD(rate, params=[w])
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(lambda: framework.math.sum(w * 1))
    optimizer.step(lambda: framework.math.sum(w * 1))
    assert framework.to_numpy(w) == -1


@only("torch")
def test_ctrl_c_at_any_line_of_the_stepping_style():
    import torch

    for point in itertools.count():
        w = torch.nn.Parameter(torch.zeros(1))
        optimizer = tlx_optim.SGD(1.0, params=[w])
        try:
            with ctrl_c_at_line(point):
                optimizer.step(w.sum)
            break
        except KeyboardInterrupt:
            optimizer.step(w.sum)
        assert (w.item(), w.grad, torch.is_grad_enabled()) == (-optimizer.iterations, None, True)
    assert point > 100


@pytest.mark.parametrize("plateau", [False, True])
def test_ctrl_c_at_any_line_of_a_schedules_step(plateau):
    def made():
        if not plateau:
            return tlx_optim.lr.ExponentialDecay(1.0, 0.5)
        schedule = tlx_optim.lr.ReduceOnPlateau(1.0, patience=0, cooldown=2)
        schedule.step(1.0)
        return schedule

    metrics, stepped = [2.0] * plateau, made()
    stepped.step(*metrics)
    for point in itertools.count():
        schedule = made()
        with suppress(KeyboardInterrupt), ctrl_c_at_line(point):
            schedule.step(*metrics)
            break
        assert schedule.state_dict() in (made().state_dict(), stepped.state_dict())
    assert point > 10


def test_ctrl_c_does_not_wait_for_a_hook(backend):
    def hook(grads):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the hook went on")

    w = weight(backend, [1])
    optimizer = tlx_optim.SGD(1.0, grad_clip=tlx_optim.GradClip(hook))
    with pytest.raises(KeyboardInterrupt):
        optimizer.apply_gradients([(tensor(backend, [1]), w)])
    assert (backend.to_numpy(w), optimizer.iterations) == (1, 0)


@only("torch")
def test_a_backward_pass_that_fails_half_way_leaves_no_part_in_the_sums():
    import torch

    a, b = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = tlx_optim.SGD(1.0, params=[a, b])
    optimizer.backward(lambda: a + b)
    with pytest.raises(ZeroDivisionError):
        optimizer.backward(lambda: 1 / 0)
    assert optimizer.find_grad(a) == 1
    early = a * 1
    early.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.backward(early + b)
    assert a.grad is b.grad is None
    with pytest.raises(RuntimeError, match="sums were dropped"):
        optimizer.backward(a + b)
    optimizer.zero_grad()
    optimizer.step(a + b)
    assert (a.item(), b.item()) == (-1, -1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_at_random_times(backend, number):
    weights = [weight(backend, np.zeros(600_000)) for _ in range(2)]
    grads = [tensor(backend, np.ones(600_000))] * 2
    groups = [{"params": weights[:1]}, {"params": weights[1:], "momentum": 1e-30}]
    optimizer = tlx_optim.SGD(1.0, params=groups)
    for _ in range(2):
        optimizer.apply_gradients(zip(grads, weights))
    before = signal.signal(number, signal.default_int_handler)
    # Python drops an interrupt that arrives in a finalizer, so nothing may be freed meanwhile.
    gc.disable()
    delays = np.random.default_rng(0).uniform(0, 0.01, 10)
    timers = [threading.Timer(delay, os.kill, (os.getpid(), number)) for delay in delays]
    try:
        for timer in timers:
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                for _ in range(20_000):
                    optimizer.apply_gradients(zip(grads, weights))
            timer.join()
            counts = [each["count"] for each in optimizer.state_dict()["weights"]]
            moved = -np.unique(values(backend, weights))
            assert {*counts, *moved} == {optimizer.iterations}
    finally:
        gc.enable()
        signal.signal(number, before)


def test_a_handler_that_c_code_has_chained_outlives_a_step():
    script = """
import faulthandler, signal, sys, numpy as np, tlx_optim
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
tlx_optim.SGD(backend="numpy", kernel="ops").apply_gradients([(np.ones(1), np.ones(1))])
signal.raise_signal(signal.SIGUSR1)
"""
    printed = python(script).stdout
    assert "most recent call first" in printed and "handled" in printed


@only("torch")
def test_an_edit_that_is_taken_back_after_a_failed_step():
    import torch

    w = torch.nn.Parameter(torch.zeros(1))
    adapter = tlx_optim.to_native(tlx_optim.SGD(1.0, params=[w], on_nonfinite="raise"))
    w.grad, adapter.param_groups[0]["lr"] = torch.tensor([torch.nan]), 0.01
    with pytest.raises(tlx_optim.NonFiniteGradientError):
        adapter.step()
    w.grad, adapter.param_groups[0]["lr"] = torch.ones(1), 1.0
    adapter.step()
    assert w.item() == -1


@only("torch")
def test_ctrl_c_at_any_line_of_a_trainers_step():
    import torch

    for point in itertools.count(0, 3):
        w, schedule = torch.nn.Parameter(torch.zeros(1)), tlx_optim.lr.ExponentialDecay(1.0, 0.5)
        optimizer = tlx_optim.SGD(schedule, params=[w])
        adapter, w.grad = tlx_optim.to_native(optimizer), torch.ones(1)
        with suppress(KeyboardInterrupt), ctrl_c_at_line(point):
            adapter.step()
            break
        adapter.step()
        assert w.item() == [-1, -1.5][optimizer.iterations - 1]
    assert point > 100


@only("tensorflow")
def test_a_variable_whose_length_may_change():
    import tensorflow as tf

    w = tf.Variable([0.0, 0.0], shape=[None])
    tlx_optim.SGD(1.0).apply_gradients([(tf.ones(2), w)])
    assert w.numpy().tolist() == [-1, -1]


def test_ctrl_c_while_numba_is_imported():
    script = """
import signal, sys, numpy as np, tlx_optim
waiting = {"numba.core.types", "numba.np.arrayobj", "numba.cpython.numbers"}
def interrupt(event, args):
    if event == "import" and args[0] in waiting:
        waiting.remove(args[0])
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
w, opt, interrupts = np.zeros(1, "float32"), tlx_optim.SGD(1.0), 0
while not opt.iterations:
    try:
        opt.apply_gradients([(np.ones(1, "float32"), w)])
    except KeyboardInterrupt:
        interrupts += 1
print(interrupts > 0, w, "Numba kernel" in opt.explain())
"""
    assert python(script).stdout == "True [-1.] True\n"


def test_frameworks_that_are_old_or_stand_ins_do_not_stop_another():
    script = """
import sys, types, numpy as np
for name in ("paddle", "torch", "tensorflow", "mindspore", "jittor"):
    sys.modules[name] = types.ModuleType(name)
import tlx_optim
w, opt = np.zeros(1), tlx_optim.SGD(tlx_optim.lr.Constant(1.0), kernel="ops")
with opt.record():
    opt.apply_gradients([(np.ones(1), w)], closure=lambda: None)
opt.lr.step()
print(w)
"""
    assert python(script).stdout == "[-1.]\n"


@only("paddle")
@pytest.mark.parametrize("kernel", [*KERNELS, "native"])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_cleared_paddle_gradient_moves_nothing(kernel, steps):
    backend = tlx_optim.get_backend("paddle")
    a, b = weights = [weight(backend, [0]), weight(backend, [0])]
    optimizer = tlx_optim.SGD(
        1.0, params=[{"params": [a]}, {"params": [b], "lr": 2}], kernel=kernel
    )
    (a + b).backward()
    grads = [a.grad, b.grad]
    for _ in range(steps):
        optimizer.apply_gradients(zip(grads, weights))
    before = snapshot(optimizer, backend, weights)
    b.clear_gradient(False)
    with pytest.raises(ValueError, match="gradient of weight 1 has been cleared"):
        optimizer.apply_gradients(zip(grads, weights))
    assert_equal(snapshot(optimizer, backend, weights), before)
