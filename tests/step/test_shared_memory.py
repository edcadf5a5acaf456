"""Weights, gradients and slots that move, or that share memory with each other."""

import itertools
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.multiprocessing
from numpy.testing import assert_allclose, assert_equal

import tlx_optim
from tests.helpers.support import tensor, values, weight

PATHS = ["generated", "native", "ops"]


def parameter(*numbers):
    return torch.nn.Parameter(torch.tensor(numbers, dtype=torch.float32))


def slots(optimizer, w):
    return tlx_optim.to_native(optimizer).state[w]


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kernel", PATHS)
def test_pickling_for_another_process_moves_every_tensor(kernel, steps):
    w, optimizer = torch.nn.Parameter(torch.zeros(1000)), tlx_optim.Adam(kernel=kernel)
    w.share_memory_()  # So that only the slots move.
    for step in range(steps + 1):
        if step == steps:
            ForkingPickler.dumps(optimizer)
        optimizer.apply_gradients([(torch.ones(1000), w)])
    mean = optimizer.state_dict()["weights"][0]["slots"]["mean"]
    assert_allclose(mean, 1 - 0.9 ** (steps + 1), rtol=1e-6)


@pytest.mark.parametrize("kernel", PATHS)
@pytest.mark.parametrize(
    "change",
    [torch.clone, torch.Tensor.double, lambda t: t.T.contiguous().T],
    ids=["new", "cast", "strides"],
)
def test_a_slot_that_is_given_other_memory(kernel, change):
    w, grad = torch.nn.Parameter(torch.zeros(2, 2)), torch.tensor([[1.0, 2], [3, 4]])
    optimizer = tlx_optim.SGD(1.0, 1.0, params=[w], kernel=kernel)
    for step in range(4):
        if step == 3:
            slot = slots(optimizer, w)["momentum"]
            old, slot.data = slot.data, change(slot.data)
        optimizer.apply_gradients([(grad, w)])
    assert_equal((w.tolist(), old.tolist()), ((-10 * grad).tolist(), (3 * grad).tolist()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda slot: slot.resize_(1), "was resized"),
        (lambda slot: slot.untyped_storage().resize_(4), "has had its storage freed"),
        (lambda slot: slot.as_strided_((2,), (0,)), "share memory"),
    ],
)
def test_a_slot_that_no_longer_holds_its_values_is_refused(change, message):
    w = parameter(0, 0)
    optimizer = tlx_optim.SGD(1.0, 1.0, params=[w])
    for _ in range(2):
        optimizer.apply_gradients([(torch.ones(2), w)])
    change(slots(optimizer, w)["momentum"])
    with pytest.raises(ValueError, match=f"the slot 'momentum' of weight 0 .*{message}"):
        optimizer.apply_gradients([(torch.ones(2), w)])
    assert w.tolist() == [-3, -3]


@pytest.mark.parametrize("kernel", PATHS)
@pytest.mark.parametrize("shares_with", ["a weight", "a slot"])
def test_a_slot_that_shares_memory_gets_its_own(kernel, shares_with):
    a, b = weights = [parameter(2), parameter(2)]
    optimizer = tlx_optim.SGD(1.0, 1.0, params=weights, kernel=kernel)
    optimizer.apply_gradients([(torch.ones(1), w) for w in weights])
    other = b if shares_with == "a weight" else slots(optimizer, b)["momentum"]
    slots(optimizer, a)["momentum"].data = other.data  # All of them hold 1.
    optimizer.apply_gradients([(torch.ones(1), a), (2 * torch.ones(1), b)])
    assert (a.item(), b.item()) == (-1, -2)


@pytest.mark.parametrize("kernel", PATHS)
def test_a_gradient_that_is_a_slot(kernel):
    a, b = weights = [parameter(0), parameter(0)]
    optimizer = tlx_optim.SGD(1.0, 1.0, params=weights, kernel=kernel)
    for _ in range(2):
        optimizer.apply_gradients([(torch.ones(1), w) for w in weights])
    optimizer.apply_gradients([(torch.ones(1), a), (slots(optimizer, a)["momentum"], b)])
    assert (a.item(), b.item()) == (-6, -7)


def view_as_weight(backend, view):
    if backend.name == "torch":
        return view.requires_grad_()
    if backend.name == "paddle":
        view = view.detach()
        view.stop_gradient = False
    return view


@pytest.fixture(params=["numpy", "torch", "paddle"])
def with_views(request):
    return tlx_optim.get_backend(request.param)


@pytest.mark.parametrize("kernel", ["auto", "ops"])
@pytest.mark.parametrize("shift", [-3, -1, 0, 1, 3])
def test_a_gradient_that_overlaps_a_weight_in_part(with_views, kernel, shift):
    expected = np.arange(14.0) ** 2
    base, optimizer = tensor(with_views, expected), tlx_optim.SGD(1.0, kernel=kernel)
    a, b = view_as_weight(with_views, base[3:7]), view_as_weight(with_views, base[7:11])
    zero, grad = tensor(with_views, np.zeros(4)), base[3 + shift : 7 + shift]
    for grads in [[zero, zero]] * 2 + [[grad, grad]] * 2:
        optimizer.apply_gradients(zip(grads, [a, b]))
        expected[3:11] -= np.tile(expected[3 + shift : 7 + shift], 2) * (grads[0] is grad)
    assert_equal(values(with_views, [a, b]), [expected[3:7], expected[7:11]])
    assert_equal(with_views.to_numpy(base), expected)


def test_weights_that_overlap_each_get_their_update(with_views):
    base, optimizer = tensor(with_views, np.zeros(6)), tlx_optim.SGD(1.0)
    views = [view_as_weight(with_views, base[start : start + 4]) for start in (0, 2)]
    for _ in range(2):
        optimizer.apply_gradients([(tensor(with_views, np.ones(4)), view) for view in views])
    assert with_views.to_numpy(base).tolist() == [-2, -2, -4, -4, -2, -2]


def test_a_weight_with_gaps_is_written_in_place(with_views):
    base = tensor(with_views, np.zeros(4))
    view = view_as_weight(with_views, base[::2])
    tlx_optim.SGD(1.0).apply_gradients([(tensor(with_views, [1, 2]), view)])
    assert with_views.to_numpy(base).tolist() == [-1, 0, -2, 0]


def test_a_weight_that_comes_to_share_memory_in_mid_run():
    a, b = weights = [parameter(0, 0), parameter(0, 0)]
    optimizer = tlx_optim.SGD(1.0)
    for step in range(4):
        if step == 3:
            b.data = a.data
        optimizer.apply_gradients([(torch.ones(2), w) for w in weights])
    assert a.tolist() == [-5, -5] and "shares memory" in optimizer.explain()


def test_every_small_layout_is_updated_rightly_or_refused():
    for shape, strides in itertools.product(
        [(2, 2), (3, 2)], itertools.product(range(5), repeat=2)
    ):
        base = np.zeros(20, "float32")
        view = np.lib.stride_tricks.as_strided(base, shape, [4 * each for each in strides])
        offsets = (np.indices(shape).T @ strides).T
        grad = np.arange(1, 1 + view.size, dtype="float32").reshape(shape)
        if len(np.unique(offsets)) < view.size:
            with pytest.raises(ValueError, match="elements share memory"):
                tlx_optim.SGD(1.0).apply_gradients([(grad, view)])
            continue
        tlx_optim.SGD(1.0).apply_gradients([(grad, view)])
        assert_equal((base[offsets], base.sum()), (-grad, -grad.sum()))


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("where", ["lr", "hook"])
def test_a_weight_that_moves_during_the_step(where, steps):
    w, old = parameter(0), []

    def move(result):
        if optimizer.iterations == steps:
            old.append(w.data)
            w.data = w.data.clone()
        return result

    options = (
        {"lr": lambda: move(1.0)} if where == "lr" else {"grad_clip": tlx_optim.GradClip(move)}
    )
    optimizer = tlx_optim.SGD(**{"lr": 1.0, **options})
    for _ in range(steps + 1):
        optimizer.apply_gradients([(torch.ones(1), w)])
    assert (w.item(), old[0].item()) == (-steps - 1, -steps)


def test_a_hook_that_returns_the_weights(backend):
    a, b = weight(backend, [1]), weight(backend, [10])
    optimizer = tlx_optim.SGD(1.0, grad_clip=tlx_optim.GradClip(lambda grads: [b, a]))
    optimizer.apply_gradients([(tensor(backend, [0]), w) for w in (a, b)])
    assert_equal(values(backend, [a, b]), [[-9], [9]])


@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize("start", [0, 2])
def test_a_gradient_whose_storage_was_cut_short(start, left):
    w, optimizer, base = parameter(0, 0, 0, 0), tlx_optim.SGD(1.0), torch.ones(8)
    grad = base[start : start + 4]
    for _ in range(3):
        optimizer.apply_gradients([(grad, w)])
    base.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match="gradient of weight 0 has no storage"):
        optimizer.apply_gradients([(grad, w)])
    assert w.tolist() == [-3] * 4


@pytest.mark.parametrize("name", ["paddle", "mindspore"])
def test_new_storage_outside_torch(name):
    backend = tlx_optim.get_backend(name)
    w, optimizer = weight(backend, [0, 0]), tlx_optim.SGD(1.0, 1.0)
    for step in range(4):
        if step == 3:
            new = tensor(backend, [10, 20])
            new._share_buffer_to(w) if name == "paddle" else w.set_data(new)
        optimizer.apply_gradients([(tensor(backend, [1, 1]), w)])
    assert backend.to_numpy(w).tolist() == [6, 16]


def with_momenta_of_one(**options):
    a, b = parameter(0), parameter(0)
    optimizer = tlx_optim.SGD(1.0, 0.5, params=[a, b], **options)
    optimizer.apply_gradients([(torch.ones(1), a), (torch.ones(1), b)])
    return optimizer, a, b


@pytest.mark.parametrize("other", ["weight", "slot"])
def test_a_slot_with_the_memory_of_what_the_step_leaves_out(other):
    optimizer, a, b = with_momenta_of_one()
    own, theirs = (slots(optimizer, w)["momentum"] for w in (a, b))
    own.data = b.data if other == "weight" else theirs.data
    optimizer.apply_gradients([(torch.ones(1), a)])
    assert (b.item(), slots(optimizer, b)["momentum"].item()) == (-1, 1)
    assert a.item() == (-1.5 if other == "weight" else -2.5)


def test_a_load_into_slots_that_share_memory():
    optimizer, a, b = with_momenta_of_one()
    state = optimizer.state_dict()
    state["weights"][1]["slots"]["momentum"] *= -1
    slots(optimizer, a)["momentum"].data = slots(optimizer, b)["momentum"].data
    optimizer.load_state_dict(state)
    assert_equal(optimizer.state_dict(), state)


def test_a_hook_that_reads_the_slots():
    w, seen = torch.nn.Parameter(torch.zeros(2, 2)), []
    hook = tlx_optim.GradClip(lambda grads: seen.append(slots_now()) or grads)
    optimizer = tlx_optim.SGD(1.0, 0.5, grad_clip=hook, params=[w])
    adapter = tlx_optim.to_native(optimizer)

    def slots_now():
        return adapter.state.get(w)

    grad = torch.tensor([[0.0, 1], [0, 0]])
    for _ in range(2):
        optimizer.apply_gradients([(grad, w)])
    seen[-1]["momentum"].t_()
    optimizer.apply_gradients([(grad * 0, w)])
    assert w.tolist() == [[0, -2.5], [-0.75, 0]]


def test_a_hook_that_loads_a_state_is_refused():
    optimizer, a, _ = with_momenta_of_one()
    state = optimizer.state_dict()
    optimizer.apply_gradients([(torch.ones(1), a)])
    optimizer.grad_clip = tlx_optim.GradClip(lambda g: optimizer.load_state_dict(state) or g)
    with pytest.raises(RuntimeError, match="hook loaded a state"):
        optimizer.apply_gradients([(torch.ones(1), a)])
    optimizer.grad_clip = None
    assert_equal(optimizer.state_dict(), state)


def test_gradients_that_are_each_others_wrapped_weights():
    from torch.testing._internal.two_tensor import TwoTensor

    a, b = (TwoTensor(torch.tensor([x]), torch.tensor([x])).requires_grad_() for x in (1.0, 2.0))
    tlx_optim.SGD(1.0).apply_gradients([(b.detach(), a), (a.detach(), b)])
    assert (a.a.item(), b.a.item()) == (-1, 1)


def test_a_state_made_to_fit_a_resized_weight():
    optimizer, a, _ = with_momenta_of_one()
    state = optimizer.state_dict()
    a.data = torch.zeros(2)
    state["weights"][0].update(shape=[2], slots={"momentum": np.float32([1, 0])})
    optimizer.load_state_dict(state)
    optimizer.apply_gradients([(torch.ones(2), a)])
    assert a.tolist() == [-1.5, -1]
