"""What torch's devices do differently from the CPU, imitated on it."""

import pytest
from numpy.testing import assert_equal

import tlx_optim
from tests.helpers.support import BACKENDS, python

pytestmark = pytest.mark.skipif("torch" not in BACKENDS, reason="needs the main environment")


@pytest.fixture
def act_as_mps(monkeypatch):
    """Calling it makes storages refuse a new size, and `data_ptr()` give handles 64 bytes apart."""
    import torch

    from tlx_optim.backends.torch import flat, memory

    handles = {}

    def handle(tensor):
        start = handles.setdefault(tensor.untyped_storage()._cdata, 64 * (1 + len(handles)))
        return start + tensor.storage_offset() * tensor.element_size()

    def refuse(*_):
        raise RuntimeError("UntypedStorage.resize_: got unexpected device type mps")

    def start():
        monkeypatch.setattr(torch.UntypedStorage, "resize_", refuse)
        monkeypatch.setattr(torch.Tensor, "data_ptr", handle)
        monkeypatch.setattr(memory, "_DATA_PTR", handle)
        monkeypatch.setattr(memory, "_WITH_ADDRESSES", ())
        monkeypatch.setattr(flat, "_RESIZABLE", ())

    return start


@pytest.mark.parametrize(
    ("name", "dtype"), [("Lion", "float32"), ("Lamb", "float32"), ("AdamW", "bfloat16")]
)
def test_a_device_with_handles_and_fixed_storages(act_as_mps, name, dtype):
    from tests.cuda.dispatch import Dispatches
    from tests.cuda.setting import Setting, host, normal

    def train():
        setting, shapes = Setting("cpu", "ops", 0), [(30, 5), (70,)] * 2
        weights = [setting.weight(x, dtype) for x in normal(shapes, 0)]
        optimizer = tlx_optim.create(name, 0.1, kernel="ops")
        for seed in (1, 2):
            grads = [setting.tensor(x, dtype) for x in normal(shapes, seed)]
            with Dispatches() as seen:
                optimizer.apply_gradients(zip(grads, weights))
        assert "clone" not in seen.names  # No gradient seems to overlap a weight.
        return list(map(host, weights)), optimizer.explain()

    wanted = train()
    act_as_mps()
    assert_equal(train(), wanted)


def test_shared_memory_is_found_without_addresses(act_as_mps):
    import torch

    act_as_mps()
    whole = torch.ones(6)
    a, b, c = (torch.nn.Parameter(whole[i : i + 2]) for i in (0, 2, 3))
    optimizer = tlx_optim.SGD(0.5, kernel="ops")
    optimizer.apply_gradients([(b.detach(), a), (a.detach(), b)])
    assert whole.tolist() == [0.5] * 4 + [1] * 2
    assert "flat" not in optimizer.explain() and "_foreach" in optimizer.explain()
    optimizer.apply_gradients([(torch.ones(2), b), (torch.ones(2), c)])
    assert whole.tolist() == [0.5, 0.5, 0, -0.5, 0.5, 1]
    assert "torch operations" in optimizer.explain()


def test_the_cases_for_a_card_as_far_as_a_cpu_shows_them():
    from tests.cuda import at_size
    from tests.cuda.setting import Setting

    for check in at_size.checks(on_a_card=False).values():
        check(Setting("cpu", "ops", 0))


OFFLOADED = """
import torch, tlx_optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
mesh = init_device_mesh("cpu", (1,))
w, grad = (distribute_tensor(torch.ones(4, dtype=torch.bfloat16), mesh, [Shard(0)]) for _ in "wg")
# As under FSDP2's CPU offload, the mesh is on another device than the shards.
type(mesh).device_type = "meta"
[clipped] = tlx_optim.ClipGradByValue(0, 0.5)._apply(tlx_optim.get_backend("torch"), [grad], None)
print(clipped.device, clipped.dtype, clipped.placements == w.placements, clipped.to_local().sum())
"""


def test_a_clipped_gradient_stays_with_its_offloaded_shard():
    assert python(OFFLOADED).stdout.split() == ["cpu", "torch.float32", "True", "tensor(2.)"]
