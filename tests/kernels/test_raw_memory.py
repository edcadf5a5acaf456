"""Generated kernels write through raw addresses. These are the ways that could go wrong."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import tlx_optim
from tests.helpers.support import apply, tensor, values, weight
from tlx_optim.kernels.choice import kernels_of

PATHS = ["auto", "native", "ops"]


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def follow_torch_adam(
    make_weight, make_grad=lambda grad: grad, disturb=lambda w: None, kernel="auto"
):
    """Four steps, with `disturb` after the second, beside torch's Adam on a plain copy."""
    w = make_weight(randn(2, 3, 4, 5))
    plain = w.detach().as_subclass(torch.Tensor).double().contiguous().requires_grad_()
    ours, theirs = (
        tlx_optim.Adam(0.1, weight_decay=0.1, kernel=kernel),
        torch.optim.Adam([plain], 0.1, weight_decay=0.1),
    )
    for step in range(4):
        if step == 2:
            disturb(w)
        grad = make_grad(randn(*w.shape, seed=step + 1))
        ours.apply_gradients([(grad, w)])
        plain.grad = grad.double().contiguous()
        theirs.step()
    assert_allclose(w.detach().float(), plain.detach(), atol=2e-6)
    return ours.explain()


@pytest.mark.parametrize("kernel", PATHS)
@pytest.mark.parametrize(
    "layout",
    [torch.clone, channels_last, lambda t: t.permute(3, 1, 0, 2)],
    ids=["plain", "channels last", "permuted"],
)
@pytest.mark.parametrize(
    "make_grad",
    [
        torch.clone,
        channels_last,
        lambda g: g[:1].expand_as(g),
        lambda g: g.repeat(2, 1, 1, 1)[::2],
        torch.Tensor.double,
    ],
    ids=["plain", "channels last", "stride 0", "gaps", "float64"],
)
def test_any_memory_order(layout, make_grad, kernel):
    explained = follow_torch_adam(lambda t: torch.nn.Parameter(layout(t)), make_grad, kernel=kernel)
    assert f"\n{kernel.replace('auto', 'generated')}: " in explained


@pytest.mark.parametrize("kernel", PATHS)
@pytest.mark.parametrize(
    "change",
    [torch.clone, torch.Tensor.double, channels_last],
    ids=["new storage", "cast", "new strides"],
)
def test_a_weight_that_changes_under_the_optimizer(change, kernel):
    old = []

    def disturb(w):
        old.extend([w.data, w.data.clone()])
        w.data = change(w.data)

    follow_torch_adam(torch.nn.Parameter, disturb=disturb, kernel=kernel)
    assert_array_equal(*old, err_msg="the old storage was written to")


def test_a_weight_cast_there_and_back_keeps_its_slots():
    w, optimizer = torch.nn.Parameter(torch.zeros(1)), tlx_optim.Momentum(1.0, 1.0)
    for dtype in (torch.float32, torch.float64, torch.float32):
        w.data = w.data.to(dtype)
        optimizer.apply_gradients([(torch.ones_like(w), w)])
    assert w.item() == -(1 + 2 + 3)


def test_a_resized_weight_is_refused():
    w, optimizer = torch.nn.Parameter(torch.zeros(4)), tlx_optim.Adam()
    optimizer.apply_gradients([(torch.ones(4), w)])
    w.data = torch.zeros(400)
    with pytest.raises(ValueError, match=r"resized from \(4,\) to \(400,\)"):
        optimizer.apply_gradients([(torch.ones(400), w)])


def cut_short_at_the_same_address(storage):
    """False unless the allocator hands the same block out again."""
    address, size = storage.data_ptr(), storage.nbytes()
    storage.resize_(0)
    storage.resize_(size - 4)
    return storage.data_ptr() == address


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("part", ["weight", "slot"])
def test_a_storage_that_is_cut_short_in_place_is_refused(part, count):
    for size in range(1, 300):
        weights = [torch.nn.Parameter(torch.zeros(16 * size)) for _ in range(count)]
        optimizer, pairs = tlx_optim.Adam(), [(torch.ones_like(w), w) for w in weights]
        for _ in range(3):
            optimizer.apply_gradients(pairs)
        record = optimizer._store.records[id(weights[-1])]
        target = record.weight if part == "weight" else record.slots["mean"]
        has_stayed = cut_short_at_the_same_address(target.untyped_storage())
        with pytest.raises(ValueError, match="cut short"):
            optimizer.apply_gradients(pairs)
        if has_stayed:
            return
    pytest.skip("this allocator never gave the same address")


def test_a_mindspore_storage_that_is_cut_short_is_refused():
    backend, optimizer = tlx_optim.get_backend("mindspore"), tlx_optim.Adam()
    w = weight(backend, np.zeros(1000))
    w.untyped_storage().resize_(4000)  # It moves to MindSpore's pool, which reuses addresses.
    for _ in range(3):
        apply(optimizer, backend, [np.ones(1000)], [w])
    cut_short_at_the_same_address(w.untyped_storage())
    with pytest.raises(ValueError, match="cut short"):
        apply(optimizer, backend, [np.ones(1000)], [w])


def test_watching_a_weight_does_not_keep_its_old_memory():
    weights, optimizer = [torch.nn.Parameter(torch.zeros(4)) for _ in range(8)], tlx_optim.Adam()
    for _ in range(3):
        optimizer.apply_gradients([(torch.ones(4), w) for w in weights])
    old = weakref.ref(weights[0].untyped_storage())
    weights[0].data = weights[0].data.clone()
    assert old() is None


def test_a_weight_whose_storage_was_freed_is_refused():
    w, optimizer = torch.nn.Parameter(torch.zeros(4)), tlx_optim.Adam()
    optimizer.apply_gradients([(torch.ones(4), w)])
    grad = torch.ones(4)
    grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="gradient of weight 0 has no storage"):
        optimizer.apply_gradients([(grad, w)])
    w.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        optimizer.apply_gradients([(torch.ones(4), w)])


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make_weight", "reason"),
    [
        (lambda t: t[:, ::2].requires_grad_(), "gaps"),
        (lambda t: t.as_subclass(Tagged).requires_grad_(), "subclass"),
    ],
)
def test_irregular_weights_go_to_another_path(make_weight, reason):
    explained = follow_torch_adam(make_weight)
    assert "\nops: " in explained and reason in explained
    with pytest.raises(ValueError, match=f"kernel='generated' cannot update weight 0: .*{reason}"):
        follow_torch_adam(make_weight, kernel="generated")


def test_overlapping_views_each_get_their_update():
    base, optimizer = torch.zeros(6), tlx_optim.SGD(1.0)
    views = [base[:4].detach().requires_grad_(), base[2:].detach().requires_grad_()]
    optimizer.apply_gradients([(torch.ones(4), view) for view in views])
    assert base.tolist() == [-1, -1, -2, -2, -1, -1]
    assert "shares memory" in optimizer.explain()


def test_a_broadcast_weight_is_refused():
    with pytest.raises(ValueError, match="elements share memory"):
        tlx_optim.SGD().apply_gradients(
            [(torch.ones(3), torch.zeros(1).expand(3).requires_grad_())]
        )


@pytest.mark.parametrize("kernel", ["generated", "ops"])
def test_a_gradient_that_is_a_weight_is_read_before_it_changes(backend, kernel):
    a, b = weight(backend, [1, 2]), weight(backend, [10, 20])
    optimizer = tlx_optim.SGD(1.0, kernel=kernel)
    for _ in range(2):
        optimizer.apply_gradients([(b, a), (a, b)])
    assert_equal(values(backend, [a, b]), [[-18, -36], [18, 36]])


def test_a_transposed_gradient(backend):
    array = np.arange(6.0).reshape(2, 3)
    for kernel in ["generated", "ops", *(["native"] if kernels_of(backend).native_ops else [])]:
        w, stored = weight(backend, 0 * array), tensor(backend, array.T)
        grad = (
            __import__("tensorflow").transpose(stored) if backend.name == "tensorflow" else stored.T
        )
        tlx_optim.SGD(1.0, kernel=kernel).apply_gradients([(grad, w)])
        assert_equal(values(backend, [w, stored]), [-array, array.T])


@pytest.mark.parametrize("name", ["numpy", "paddle", "mindspore"])
def test_a_transposed_weight(name):
    backend, array = tlx_optim.get_backend(name), np.arange(6.0).reshape(2, 3)
    w = tensor(backend, array.T).T
    if name == "paddle":
        w.stop_gradient = False
    if name == "mindspore":
        w = __import__("mindspore").Parameter(w)
    optimizer = tlx_optim.Momentum(1.0, 0.5)
    for _ in range(2):
        apply(optimizer, backend, [array], [w])
    assert_equal(values(backend, [w]), [-1.5 * array])
    assert_equal(optimizer.state_dict()["weights"][0]["slots"]["momentum"], 1.5 * array)


@pytest.mark.parametrize("kernel", PATHS)
@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_autograd_sees_that_a_weight_has_changed(name, kernel):
    backend = tlx_optim.get_backend(name)
    w = weight(backend, [1, 2])
    stale = (w * w).sum()
    apply(tlx_optim.Adam(kernel=kernel), backend, [[1, 1]], [w])
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_mindspore_finishes_queued_work_before_its_memory_is_touched():
    backend = tlx_optim.get_backend("mindspore")
    w, optimizer = weight(backend, np.zeros((300, 300))), tlx_optim.SGD(1.0, kernel="generated")
    ones, reads = tensor(backend, np.ones((300, 300))), []
    for _ in range(20):
        reads.append(w + 0 * (ones @ ones))
        optimizer.apply_gradients([((ones @ ones) / 300, w)])
    assert [np.unique(backend.to_numpy(each)).tolist() for each in reads] == [
        [-i] for i in range(20)
    ]


def test_results_do_not_depend_on_the_number_of_threads():
    def run(threads):
        torch.set_num_threads(threads)
        weights = [torch.nn.Parameter(randn(size)) for size in (1_000_003, 7, 300_000)]
        optimizer = tlx_optim.Lamb(0.1, grad_clip=tlx_optim.ClipByGlobalNorm(1))
        for step in range(2):
            optimizer.apply_gradients([(randn(len(w), seed=step + 1), w) for w in weights])
        return [w.detach().numpy() for w in weights]

    before = torch.get_num_threads()
    try:
        results = [run(threads) for threads in (1, 2, 4)]
    finally:
        torch.set_num_threads(before)
    assert_equal(results[1:], [results[0]] * 2)


def test_large_tensors_are_split_without_a_seam():
    rng = np.random.default_rng(0)
    start, grad = rng.normal(size=(2, 700_001))
    results = []
    for kernel in ("generated", "ops"):
        w = start.copy()
        tlx_optim.LARS(1.0, grad_clip=tlx_optim.ClipGradByNorm(1), kernel=kernel).apply_gradients(
            [(grad, w)]
        )
        results.append(w - start)
    assert_allclose(*results, atol=1e-14)


def test_a_generated_step_allocates_nothing_the_size_of_a_weight():
    w, grad = np.ones((2, 1_000_000), np.float32)
    optimizer = tlx_optim.Lamb(
        weight_decay=0.1, on_nonfinite="skip", grad_clip=tlx_optim.ClipByGlobalNorm(1)
    )
    optimizer.apply_gradients([(grad, w)])
    tracemalloc.start()
    optimizer.apply_gradients([(grad, w)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes / 100


def test_the_optimizer_keeps_no_gradient_alive():
    w, optimizer = torch.nn.Parameter(torch.ones(3)), tlx_optim.Adam()
    (grad,) = optimizer.gradient(lambda: (w * w).sum(), [w])
    optimizer.apply_gradients([(grad, w)])
    watcher = weakref.ref(grad)
    del grad
    gc.collect()
    assert watcher() is None


def test_gradients_whose_memory_does_not_hold_their_values():
    w, optimizer = torch.nn.Parameter(torch.ones(1)), tlx_optim.SGD(1.0)
    for grad in (torch.ones(1), torch.tensor([3j]).conj().imag, torch._efficientzerotensor(1)):
        optimizer.apply_gradients([(grad, w)])
    assert w.item() == 1 - 1 + 3


def test_mindspore_sees_that_a_recorded_weight_has_changed():
    backend = tlx_optim.get_backend("mindspore")
    a, b, optimizer = weight(backend, [2]), weight(backend, [3]), tlx_optim.SGD(1.0)
    with optimizer.record():
        stale = (a * b).sum()
    apply(optimizer, backend, [[1]], [a])
    with pytest.raises(RuntimeError, match="inplace"):
        backend.to_numpy(optimizer.gradient(stale, [b])[0])
