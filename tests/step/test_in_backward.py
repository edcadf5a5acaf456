"""`in_backward=True`, against the same optimizer without it."""

import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_equal

import tlx_optim
from tests.helpers.support import BACKENDS, freeze, tensor, values, weight

pytestmark = pytest.mark.skipif("torch" not in BACKENDS, reason="needs torch and Paddle")


@pytest.fixture(params=["torch", "paddle"])
def chosen(request):
    return tlx_optim.get_backend(request.param)


def layers(backend, count=3):
    rng = np.random.default_rng(0)
    return [weight(backend, rng.standard_normal((4, 4)) / 2) for _ in range(count)]


def loss_of(weights):
    x = weights[0]
    for w in [*weights[1:], weights[0]]:  # The first is tied.
        x = (x @ w).tanh()
    return x.sum()


def test_it_equals_the_usual_step(chosen):
    def train(**options):
        weights, schedule = layers(chosen, 40), tlx_optim.lr.LinearWarmup(0.1, 2, 0.0, 0.1)
        freeze(chosen, weights[3])
        groups = [{"params": weights[:2], "lr_scale": 0.5}, {"params": weights[2:]}]
        clip = tlx_optim.ClipGradByNorm(0.01)
        optimizer = tlx_optim.Lamb(
            schedule, params=groups, grad_clip=clip, ema=0.9, stats=True, **options
        )
        for step in range(4):
            used = weights[:-1] if step == 2 else weights
            loss = optimizer.step(loss_of(used) if step % 2 else lambda used=used: loss_of(used))
            schedule.step()
        assert all(w.grad is None for w in weights)
        return values(chosen, [loss, *weights]), optimizer.state_dict(), optimizer.stats()

    assert_equal(train(in_backward=True), train())


def test_a_weight_is_updated_before_the_pass_goes_on(chosen):
    first, second = weights = layers(chosen, 2)
    optimizer, seen = tlx_optim.SGD(1.0, params=weights, in_backward=True), []
    before = chosen.to_numpy(second)

    def loss():
        hidden = first.tanh().tanh()
        hidden.register_hook(lambda grad: seen.append(chosen.to_numpy(second)))
        return (hidden.tanh() @ second).sum()

    optimizer.step(loss)
    assert_equal(seen, [chosen.to_numpy(second)])
    assert (seen[0] != before).all()


def test_a_hook_on_another_thread_can_set_the_rate():
    """On a GPU, autograd runs hooks on its own threads."""
    weights = layers(tlx_optim.get_backend("torch"), 2)
    optimizer, is_done = tlx_optim.SGD(1.0, params=weights, in_backward=True), []

    def hook(_):
        thread = threading.Thread(target=setattr, args=(optimizer, "lr", 0.5))
        thread.start()
        thread.join(30)
        is_done.append(not thread.is_alive())

    weights[0].register_hook(hook)
    optimizer.step(lambda: loss_of(weights))
    assert (is_done, optimizer.lr) == ([True], 0.5)


def test_a_gradient_is_freed_before_the_next_is_made():
    weights, alive, most = layers(tlx_optim.get_backend("torch"), 5), [], []

    def watch(w):
        most.append(sum(each() is not None for each in alive))
        alive.append(weakref.ref(w.grad))

    for w in weights:
        w.register_post_accumulate_grad_hook(watch)
    optimizer = tlx_optim.Adam(params=weights, in_backward=True)
    gc.disable()
    try:
        for _ in range(2):
            optimizer.step(lambda: loss_of(weights))
    finally:
        gc.enable()
    assert most == [0] * 10


def test_a_failed_pass_stops_the_run_until_a_load():
    backend = tlx_optim.get_backend("torch")
    first, second = weights = layers(backend, 2)
    optimizer = tlx_optim.Adam(params=weights, in_backward=True)
    hidden = first.tanh()
    hidden.register_hook(lambda grad: 1 / 0)
    start = optimizer.state_dict()
    with pytest.raises(RuntimeError, match="1 of 2 weights were.*ZeroDivisionError"):
        optimizer.step((hidden.tanh() @ second).sum())
    for refused in (optimizer.state_dict, lambda: optimizer.step(loss_of(weights))):
        with pytest.raises(RuntimeError, match="Load a checkpoint"):
            refused()
    optimizer.load_state_dict(start)
    optimizer.step(loss_of(weights))
    assert [x["count"] for x in optimizer.state_dict()["weights"]] == [1, 1]
    loss_of(weights).backward()
    assert all(w.grad is not None for w in weights), "a hook is left"


@pytest.mark.parametrize(
    "sizes", [(20, 200), pytest.param((500, 5000), marks=pytest.mark.exhaustive)], ids=str
)
def test_the_work_for_each_weight_does_not_grow_with_the_model(sizes):
    import torch

    def work_per_weight(size):
        """The lines of Python in each of the first three steps, and the numbers that are copied."""
        weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(size)]
        optimizer, work = tlx_optim.Adam(params=weights, in_backward=True, ema=0.9), []
        for _ in range(3):
            loss, lines, copied = torch.cat(weights).sum(), itertools.count(), []

            def trace(frame, event, result, lines=lines, copied=copied):
                next(lines)
                # The read-only view of torch's storages spans the heap, and copies nothing. It is
                # still writeable while `as_strided` makes it.
                in_as_strided = "stride_tricks" in frame.f_code.co_filename
                if isinstance(result, np.ndarray) and result.flags.writeable and not in_as_strided:
                    copied.append(result.size)
                return trace

            sys.settrace(trace)
            try:
                optimizer.step(loss)
            finally:
                sys.settrace(None)
            work += [next(lines) / size, sum(copied) / size]
        return np.array(work)

    work_per_weight(1)  # It compiles the kernel.
    few, many = map(work_per_weight, sizes)
    assert (many < 1.1 * few).all(), (few, many)


def test_activation_checkpointing():
    from torch.utils.checkpoint import checkpoint

    def train(reentrant, **options):
        weights = layers(backend := tlx_optim.get_backend("torch"))
        optimizer = tlx_optim.Adam(0.1, params=weights, **options)
        block = lambda x: (x @ weights[1]).tanh() @ weights[2]  # noqa: E731
        optimizer.step(lambda: checkpoint(block, weights[0] * 2, use_reentrant=reentrant).sum())
        return values(backend, weights)

    assert_equal(train(False, in_backward=True), train(False))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(True, in_backward=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad_clip": tlx_optim.ClipByGlobalNorm(1.0)}, "ClipByGlobalNorm.* needs all the"),
        ({"grad_clip": tlx_optim.GradClip(list)}, "needs all the gradients"),
        ({"max_grad_norm": 1.0}, "max_grad_norm needs all"),
        ({"on_nonfinite": "skip"}, "on_nonfinite='skip' needs all"),
        ({"loss_scale": "dynamic"}, "loss_scale needs all"),
        ({"backend": "numpy"}, "is for torch and Paddle"),
    ],
)
def test_what_it_cannot_go_with(options, message):
    with pytest.raises(ValueError, match=message):
        tlx_optim.Adan(in_backward=True, **options)


def test_calls_that_need_all_the_gradients(chosen):
    weights = layers(chosen)
    optimizer = tlx_optim.Adan(params=weights, in_backward=True)
    for call in (
        lambda: optimizer.backward(loss_of(weights)),
        lambda: optimizer.clip_grad_norm(1),
        optimizer.step,
    ):
        with pytest.raises(RuntimeError, match="needs all the gradients"):
            call()
    for name, value in [("grad_clip", tlx_optim.ClipByGlobalNorm(1.0)), ("max_grad_norm", 1.0)]:
        with pytest.raises(ValueError, match="needs all the gradients"):
            setattr(optimizer, name, value)
    with pytest.raises(ValueError, match="never sees the loss"):
        tlx_optim.to_native(optimizer)
    with pytest.raises(ValueError, match="reaches none of the weights"):
        optimizer.step(lambda: tensor(chosen, 1.0))
    assert optimizer.iterations == 0
    with pytest.warns(UserWarning, match="saves no memory here"):
        optimizer.apply_gradients([(tensor(chosen, np.ones((4, 4))), weights[0])])
