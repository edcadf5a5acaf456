"""Moving, freeing and changing a torch optimizer's state, as far as a CPU shows it."""

import copy
import io
import pickle

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import BACKENDS

if "torch" not in BACKENDS:
    pytest.skip("needs the main environment", allow_module_level=True)

import torch

from tests.cuda import state
from tests.cuda.setting import Setting

CPU = Setting("cpu", "auto", 0)
CHECKS = state.checks(on_a_card=False)


@pytest.mark.parametrize("name", CHECKS)
def test_on_a_cpu(name):
    CHECKS[name](CPU)


@pytest.mark.parametrize("kernel", ["native", "generated", "ops"])
def test_no_kernel_holds_on_to_a_slot(kernel, monkeypatch):
    def build(weights):
        return tlx_optim.torch.AdamW(
            weights, grad_clip=tlx_optim.ClipByGlobalNorm(1), kernel=kernel
        )

    monkeypatch.setitem(state.ADAPTERS, kernel, ("float32", build))
    state.offloading(CPU, kernel)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_frees_its_own_slots(duplicate):
    run, other = state.Run(CPU, "AdamW"), state.Run(CPU, "AdamW")
    run.slots()
    copied = duplicate(run)
    memory = copied.memory()
    copied.optimizer.state.clear()
    assert not any(each() for each in memory)
    run.step()
    other.step()
    run.assert_same(other)


def test_the_state_is_saved_with_no_class_of_ours():
    run = state.Run(CPU, "AdamW")
    torch.save(run.optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=True)["state"]
    torch.testing.assert_close(loaded, run.optimizer.state_dict()["state"])
    assert b"tlx_optim" not in pickle.dumps(run.optimizer.state)


def test_a_slot_that_is_put_back_goes_on():
    run, other = state.Run(CPU, "AdamW"), state.Run(CPU, "AdamW")
    entry = run.optimizer.state[run.weights[0]]
    mean = entry.pop("exp_avg")
    entry["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="has the shape"):
        run.optimizer.step()
    entry["exp_avg"] = mean
    run.step()
    other.step()
    run.assert_same(other)
    assert entry["exp_avg"] is mean


def test_an_optimizer_that_outlives_its_cleared_adapter_starts_afresh():
    run = state.Run(CPU, "to_native")
    ours, before = run.optimizer.wrapped, state.host(run.weights[0])
    run.optimizer.state.clear()
    del run.optimizer
    ours.apply_gradients([(torch.ones_like(x), x) for x in run.weights])
    np.testing.assert_allclose(state.host(run.weights[0]), before - 0.1, atol=1e-6)
