"""The paths that torch takes on a GPU, as far as a CPU shows them. `tests/cuda` has the rest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers.support import BACKENDS, apply, values, weight

pytestmark = pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_apply_gradients_in_one_graph_of_torch(compiler):
    pytest.importorskip("torch", minversion="2.12")
    from tests.cuda import lean
    from tests.cuda.setting import Setting

    lean.in_one_compiled_graph(Setting("cpu", "auto", 0), backend=compiler)


def test_a_whole_graph_tells_weights_and_optimizers_apart():
    import torch

    @torch.compile(backend="eager", fullgraph=True)
    def step(optimizer, w):
        optimizer.apply_gradients([(torch.ones(1), w)])

    a, b = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    slow, fast = tlx_optim.Momentum(1.0, 1.0), tlx_optim.Momentum(10.0, 1.0)
    for optimizer, w in [(slow, a), (slow, a), (slow, b), (fast, b)]:
        step(optimizer, w)
    assert (a.item(), b.item()) == (-3, -11)
    with pytest.raises(RuntimeError, match="Only learning rates can change"):
        slow.momentum = 0.5
    state = slow.state_dict()
    step(slow, a)
    slow.load_state_dict(state)
    step(slow, a)
    assert a.item() == -9


def test_the_counter_of_launches_sees_slow_forms():
    import torch

    from tests.cuda.dispatch import Dispatches

    x = [torch.ones(2, 3)]
    with Dispatches() as seen:
        torch._foreach_mul(x, torch.ones(()))
        torch._foreach_mul(x, [torch.ones(())])
        torch._foreach_add(x, [torch.ones(3, 2).T])
        x[0].sum().item()
    assert len(seen.faults) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torchs_flat_copies_in_batches_and_beside_large_weights(monkeypatch, dtype):
    import torch

    monkeypatch.setattr("tlx_optim.kernels.pieces.values_at_once", lambda *_: 256)
    backend, shapes = tlx_optim.get_backend("torch"), [(3, 20), (70,), (31, 10), (), (9, 5), (64,)]

    def train(kernel):
        rng = np.random.default_rng(0)
        weights = [weight(backend, rng.standard_normal(x), dtype) for x in shapes]
        weights[0].data = weights[0].data.T.contiguous().T
        groups = [{"params": weights[:4]}, {"params": weights[4:], "lr": 0.5}]
        optimizer = tlx_optim.Lamb(0.1, params=groups, weight_decay=0.1, kernel=kernel)
        with torch.inference_mode():
            apply(optimizer, backend, [rng.standard_normal(x) for x in shapes], weights, dtype)
        apply(optimizer, backend, [rng.standard_normal(x) for x in shapes], weights, dtype)
        return np.concatenate([x.ravel() for x in values(backend, weights)])

    assert_allclose(train("ops"), train("generated"), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "numpy"}, "for torch's CUDA graphs"),
        ({"on_nonfinite": "raise"}, "cannot raise"),
    ],
)
def test_what_is_not_capturable(options, message):
    with pytest.raises(ValueError, match=message):
        tlx_optim.Adam(capturable=True, **options)


def test_a_slot_that_moves_among_many_is_seen():
    import torch

    from tlx_optim.backends.torch.memory import _address_and_size_words, watch_storages

    slots = [torch.zeros(3) for _ in range(40)]
    stays = watch_storages(slots)
    assert _address_and_size_words() is not None and stays()
    slots[17].share_memory_()
    assert not stays()


@pytest.mark.parametrize("change", ["storage", "offset", "object", "memory"])
def test_a_tensor_that_moves_among_many_is_seen(change):
    import torch

    from tlx_optim.backends.torch.memory import _tensor_words, watch_addresses

    wholes = [torch.zeros(6) for _ in range(40)]
    tensors = [whole[:3].detach() for whole in wholes]
    stays = watch_addresses(tensors)
    torch.autograd.graph.increment_version(tensors)
    assert _tensor_words() is not None and stays()
    if change == "object":
        torch.utils.swap_tensors(tensors[17], torch.zeros(3))
    elif change == "memory":
        tensors[17].share_memory_()
    else:
        tensors[17].data = wholes[17][3:] if change == "offset" else torch.zeros(3)
    assert not stays()


@pytest.mark.parametrize(
    "compiler", [None, "eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_gradient_that_is_a_view_of_another_weight(compiler):
    import torch

    a, b = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
    optimizer = tlx_optim.SGD(0.5, params=[a, b], capturable=compiler is None)

    def step(grads):
        optimizer.apply_gradients(zip(grads, [a, b]))

    step = torch.compile(step, backend=compiler, fullgraph=True) if compiler else step
    step([b.detach(), a.detach()])
    assert a.tolist() == b.tolist() == [0.5, 0.5]
    with pytest.raises(ValueError, match="would miss the edits"):
        tlx_optim.to_native(optimizer)
