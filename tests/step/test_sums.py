"""The gradients that `backward` sums: their precision, their place in `.grad`, and their loss."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import FRAMEWORKS, values, weight

needs_torch = pytest.mark.skipif("torch" not in FRAMEWORKS, reason="it is about torch")


@pytest.fixture(params=[name for name in FRAMEWORKS if name in ("torch", "paddle")])
def with_grad(request):
    """Each backend whose weights have a `.grad`."""
    return tlx_optim.get_backend(request.param)


def times(backend, w, factor):
    """A loss whose gradient is `factor`. Not every CPU kernel takes half precision."""
    return lambda: backend.math.sum(backend.cast(w, "float32")) * factor


def clip_grad_norm_(backend, weights, max_norm):
    return __import__(backend.name).nn.utils.clip_grad_norm_(weights, max_norm)


@pytest.mark.parametrize(("dtype", "small"), [("bfloat16", 2**-9), ("float16", 2**-12)])
def test_small_gradients_add_up_in_half_precision(framework, dtype, small):
    if (framework.name, dtype) == ("jittor", "bfloat16"):
        pytest.skip("Jittor has no bfloat16 on a CPU")
    w = weight(framework, [0], dtype)
    optimizer = tlx_optim.SGD(1.0, params=[w])
    for factor in [1.0] + [small] * 16:  # Each alone is lost beside 1.
        optimizer.backward(times(framework, w, factor))
    optimizer.step()
    assert framework.to_numpy(w) == -1 - 16 * small


@needs_torch
def test_small_sparse_gradients_add_up_in_half_precision():
    import torch

    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1).bfloat16(), False, sparse=True)
    optimizer = tlx_optim.SGD(1.0, params=table)
    for _ in range(512):
        optimizer.backward(table(torch.tensor([1])).sum() / 512)
    optimizer.step()
    assert table.weight.flatten().tolist() == [0, -1, 0]


@pytest.mark.parametrize("loss_scale", [None, tlx_optim.LossScale(8)], ids=["plain", "scaled"])
def test_the_frameworks_own_clip(with_grad, loss_scale):
    a, b, _ = weights = [weight(with_grad, [0, 0]) for _ in range(3)]
    optimizer = tlx_optim.SGD(1.0, params=weights, loss_scale=loss_scale)
    for _ in range(2):
        optimizer.backward(250 * (a + b).sum())
    assert float(clip_grad_norm_(with_grad, weights, 1)) == pytest.approx(1000)
    optimizer.step()
    assert_allclose(values(with_grad, weights), [[-0.5] * 2, [-0.5] * 2, [0] * 2], rtol=1e-6)
    assert a.grad is None


@needs_torch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_edits_of_grad_count_and_leave_the_other_values_exact(dtype):
    backend = tlx_optim.get_backend("torch")
    a, b = weight(backend, [0, 0], dtype), weight(backend, [0], dtype)
    optimizer = tlx_optim.SGD(1.0, params=[a, b])
    for factor in (1, 2**-10):
        optimizer.backward((a.sum() + b.sum()) * factor)
    a.grad.data[0], b.grad = 3, None  # `.data` bumps no version.
    assert optimizer.find_grad(a).tolist() == [3, 1 + 2**-10]
    assert optimizer.find_grad(b) is None


def test_our_clip_and_then_more_gradients(with_grad):
    w = weight(with_grad, [0])
    optimizer = tlx_optim.SGD(1.0, params=[w], loss_scale=tlx_optim.LossScale(8))
    optimizer.backward(1000 * w.sum())
    optimizer.clip_grad_norm(1)
    assert_allclose(with_grad.to_numpy(w.grad), 1, rtol=1e-6)
    optimizer.step(2 * w.sum())
    assert_allclose(with_grad.to_numpy(w), -3, rtol=1e-6)


def test_the_frameworks_backward_adds_to_sums_that_wait(with_grad):
    a, b = weight(with_grad, [0]), weight(with_grad, [0])
    optimizer = tlx_optim.SGD(1.0, params=[a, b])
    optimizer.backward(a.sum())
    (3 * a + 2 * b).sum().backward()
    optimizer.step()
    assert_equal(values(with_grad, [a, b]), [[-4], [-2]])


@pytest.mark.parametrize("in_backward", [False, True])
def test_gradients_that_were_left_in_grad(with_grad, in_backward):
    w = weight(with_grad, [0])
    optimizer = tlx_optim.SGD(1.0, params=[w], in_backward=in_backward)
    (0 * w).sum().backward()
    optimizer.step(w.sum())
    (3 * w).sum().backward()
    with pytest.raises(RuntimeError, match=r"opt\.zero_grad\(\).*to_native"):
        optimizer.step(w.sum())
    assert values(with_grad, [w, w.grad]) == [-1, 3]
    optimizer.zero_grad()
    optimizer.step(w.sum())
    assert with_grad.to_numpy(w) == -2


def test_two_optimizers_of_one_weight_keep_their_own_sums(with_grad):
    w = weight(with_grad, [0])
    first, second = tlx_optim.SGD(1.0, params=[w]), tlx_optim.SGD(10.0, params=[w])
    for _ in range(2):
        first.backward(1000 * w.sum())
        second.backward(w.sum())
    second.step()
    clip_grad_norm_(with_grad, [w], 1)
    first.step()
    assert_allclose(with_grad.to_numpy(w), -21, rtol=1e-6)


def test_updates_in_the_backward_pass_leave_no_gradient_for_another_optimizer(with_grad):
    generator, critic = weight(with_grad, [2]), weight(with_grad, [3])
    first, second = (tlx_optim.SGD(1.0, params=[w], in_backward=True) for w in (generator, critic))
    first.step(lambda: (generator + critic).sum())
    second.step(lambda: 2 * (generator + critic).sum())
    assert_equal(values(with_grad, [generator, critic]), [[1], [1]])


def test_sums_that_wait_are_never_left_out(framework, tmp_path):
    w, path = weight(framework, [0]), tmp_path / "run"
    optimizer = tlx_optim.SGD(1.0, params=[w])
    optimizer.backward(times(framework, w, 3.0))
    for keep in (
        lambda: tlx_optim.save(path, optimizer, [w]),
        optimizer.state_dict,
        lambda: copy.deepcopy(optimizer),
        lambda: pickle.dumps(optimizer._gradients),  # Not every framework pickles its weights.
    ):
        with pytest.raises(RuntimeError, match=r"leave out the gradients.*opt\.zero_grad"):
            keep()
    assert not path.exists()
    optimizer.step(times(framework, w, 1.0))
    tlx_optim.save(path, optimizer, [w])
    optimizer.backward(times(framework, w, 5.0))
    tlx_optim.load(path, optimizer, [w])
    optimizer.step(times(framework, w, 1.0))
    assert framework.to_numpy(w) == -5


@pytest.mark.skipif("tensorflow" not in FRAMEWORKS, reason="it is about TensorFlow")
def test_a_compiled_step_does_not_pass_over_eager_sums():
    import tensorflow as tf

    optimizer = tlx_optim.SGD(1.0, params=[w := tf.Variable(0.0)])
    optimizer.backward(lambda: 3 * w)
    with pytest.raises(RuntimeError, match="a compiled step would leave out"):
        tf.function(lambda: optimizer.step(lambda: 1 * w))()


def test_a_failed_step_that_cost_earlier_sums_is_not_retried_without_them(framework):
    w, rates = weight(framework, [0]), iter([-1.0, 1.0])
    optimizer = tlx_optim.SGD(lambda: next(rates), params=[w])
    optimizer.backward(times(framework, w, 3.0))
    with pytest.raises(ValueError, match="lr must be at least 0"):
        optimizer.step(times(framework, w, 1.0))
    with pytest.raises(RuntimeError, match="sums were dropped"):
        optimizer.step(times(framework, w, 1.0))
    optimizer.zero_grad()
    optimizer.backward(times(framework, w, 3.0))
    optimizer.step(times(framework, w, 1.0))
    assert framework.to_numpy(w) == -4


TWO_RANKS = """
import contextlib, os, sys, torch, torch.distributed as dist, tlx_optim
from torch.nn.parallel import DistributedDataParallel as DDP

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)

def linear(dtype):
    model = torch.nn.Linear(1, 2, bias=False, dtype=dtype)
    torch.nn.init.zeros_(model.weight)
    return model

def train(model, waits):
    opt, x = tlx_optim.SGD(1.0, params=model), torch.ones(1, 1, dtype=torch.bfloat16)
    for _ in range(2):
        for i in range(33):
            with model.no_sync() if waits(i) else contextlib.nullcontext():
                opt.backward(model(x).sum() * ((1 + 2 * rank) / 1024 if i else 1))
        opt.step()
    print(*opt._store.backend.to_numpy(opt._store.weights[0]).ravel())

for waits in (lambda i: False, lambda i: i < 32, lambda i: i % 8):
    for as_view in (False, True):
        train(DDP(linear(torch.bfloat16), gradient_as_bucket_view=as_view), waits)
if os.environ.get("TEST_ALL") and torch.__version__ >= "2.9":
    from torch.distributed.fsdp import fully_shard
    train(fully_shard(linear(torch.bfloat16)), lambda i: False)

models = [DDP(linear(torch.float32)) for _ in range(2)]
first, second = (tlx_optim.SGD(1.0, params=model) for model in models)
for opt in (first, second, first, second):  # Each pass reaches both models, as in a GAN.
    opt.step(sum(model(torch.ones(1, 1)).sum() for model in models) * (1 + rank / 8))
print(*(model.module.weight[0].item() for model in models))
dist.destroy_process_group()
"""


@needs_torch
def test_sums_on_two_ranks(tmp_path):
    """Each case has two steps whose gradients average to 1 + 1/16."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", TWO_RANKS, str(rank), tmp_path / "store"],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        printed = [each.communicate(timeout=200)[0].split() for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0] and printed[0] == printed[1]
    assert len(printed[0]) >= 14
    assert_equal(np.array(printed[0], float), -2.125)
