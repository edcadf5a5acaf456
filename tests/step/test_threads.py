"""Threads and signal handlers that share an optimizer see only whole steps."""

import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_equal
from safetensors.numpy import load_file

import tlx_optim
from tests.helpers.support import FRAMEWORKS, tensor, values, weight

WITH_IN_BACKWARD = [name for name in FRAMEWORKS if name in ("torch", "paddle")]


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def counts_of(optimizer):
    return [each["count"] for each in optimizer.state_dict()["weights"]]


def saved_step(path, size):
    """The one number of SGD(1) steps that all of a file's weights and counts have had."""
    weights, optimizer = [np.zeros(1, "float32") for _ in range(size)], tlx_optim.SGD()
    tlx_optim.load(path, optimizer, weights)
    (step,) = {optimizer.iterations, *counts_of(optimizer), *(-w.item() for w in weights)}
    return step


@pytest.mark.parametrize("style", ["pairs", "loss"])
def test_two_threads_step_different_weights(backend, style):
    if backend.name == "jittor" or (style == "loss" and backend.name == "numpy"):
        pytest.skip("NumPy cannot differentiate, and threads are not tried on Jittor")
    weights, grad = [weight(backend, [0]), weight(backend, [0])], tensor(backend, [1])
    optimizer, steps = tlx_optim.SGD(1.0, params=weights), 300 if style == "pairs" else 30

    def train(w):
        for _ in range(steps):
            if style == "pairs":
                optimizer.apply_gradients([(grad, w)])
            else:
                optimizer.step(lambda: backend.math.sum(w * 1))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, weights))
    assert (counts_of(optimizer), optimizer.iterations) == ([steps, steps], 2 * steps)
    assert_equal(values(backend, weights), [[-steps], [-steps]])


def test_a_save_in_a_thread_is_of_one_step(backend, tmp_path, monkeypatch):
    if backend.name == "jittor":
        pytest.skip("threads are not tried on Jittor")
    weights = [weight(backend, [0]) for _ in range(6)]
    optimizer, grads = tlx_optim.SGD(1.0, 1e-30, params=weights), [tensor(backend, [1])] * 6

    read = backend.peek
    monkeypatch.setattr(backend, "peek", lambda x: time.sleep(0.002) or read(x))  # A slow disk

    def save():
        for i in range(2):
            tlx_optim.save(tmp_path / f"run{i}", optimizer, weights)
            tlx_optim.save(tmp_path / f"model{i}", None, weights)
            tlx_optim.export(
                tmp_path / "plain.safetensors", dict(zip("abcdef", weights)), to="torch"
            )
            assert len({x.item() for x in load_file(tmp_path / "plain.safetensors").values()}) == 1
            state = optimizer.state_dict()
            assert {x["count"] for x in state["weights"]} == {state["iterations"]}

    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):  # They compile, and would outlast the saves.
            optimizer.apply_gradients(zip(grads, weights))
        saving = pool.submit(save)
        while not saving.done():
            optimizer.apply_gradients(zip(grads, weights))
        saving.result()
    for i in range(2):
        assert saved_step(tmp_path / f"run{i}", 6) >= 1
        tlx_optim.load(tmp_path / f"model{i}", None, model := [np.zeros(1) for _ in range(6)])
        assert len(np.unique(model)) == 1


@pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="it is about TensorFlow")
def test_a_compiled_step_during_a_save_leaves_the_old_file(tmp_path, monkeypatch):
    import tensorflow as tf

    backend, weights = tlx_optim.get_backend("tensorflow"), [tf.Variable([0.0]) for _ in range(2)]
    optimizer, read = tlx_optim.SGD(1.0, params=weights), backend.peek
    step = tf.function(lambda: optimizer.apply_gradients(zip([tf.ones(1)] * 2, weights)))
    step()
    tlx_optim.save(tmp_path / "run", optimizer, weights)

    def step_and_read(variable):
        if variable is weights[1]:
            (thread := threading.Thread(target=step)).start()
            thread.join()
        return read(variable)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="mix two steps"):
        patch.setattr(backend, "peek", step_and_read)
        tlx_optim.save(tmp_path / "run", optimizer, weights)
    assert saved_step(tmp_path / "run", 2) == 1


def loss_with_a_hook(weights, hook):
    """`hook` runs in the backward pass, after the second weight has got its gradient."""
    hidden = weights[0] * 1
    hidden.register_hook(lambda grad: hook() and None)
    return (hidden * 1 + weights[1]).sum()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("name", WITH_IN_BACKWARD)
def test_a_signal_handler_saves_a_whole_step(name, in_backward, tmp_path):
    weights = [weight(tlx_optim.get_backend(name), [0]) for _ in range(2)]
    optimizer = tlx_optim.SGD(1.0, params=weights, in_backward=in_backward)
    before = signal.signal(
        signal.SIGTERM, lambda *_: tlx_optim.save(tmp_path / "run", optimizer, weights)
    )
    try:
        optimizer.step(loss_with_a_hook(weights, lambda: signal.raise_signal(signal.SIGTERM)))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved_step(tmp_path / "run", 2) == in_backward


@pytest.mark.parametrize("name", WITH_IN_BACKWARD)
def test_a_hook_cannot_save_half_of_a_step(name, tmp_path):
    weights = [weight(tlx_optim.get_backend(name), [0]) for _ in range(2)]
    optimizer, refused = tlx_optim.SGD(1.0, params=weights, in_backward=True), []

    def save():
        for given in (optimizer, None):
            with pytest.raises(RuntimeError, match="is under way"):
                tlx_optim.save(tmp_path / "run", given, weights)
            refused.append(given)

    optimizer.step(loss_with_a_hook(weights, save))
    assert (refused, counts_of(optimizer)) == ([optimizer, None], [1, 1])


@pytest.mark.parametrize("line", range(12))
def test_a_rate_that_a_signal_handler_sets_while_the_rates_are_read_is_kept(line):
    w, lines = np.zeros(1), itertools.count()
    optimizer = tlx_optim.SGD(1.0, params=[w])

    def interrupt(frame, event, _):
        if event == "line" and next(lines) == line:
            optimizer.lr = 5.0
        return interrupt if frame.f_code.co_name == "rates" else None

    sys.settrace(interrupt)
    try:
        optimizer.apply_gradients([(np.zeros(1), w)])
    finally:
        sys.settrace(None)
    optimizer.apply_gradients([(-np.ones(1), w)])
    assert w[0] == optimizer.lr
