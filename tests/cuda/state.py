"""Where an optimizer's state lives, when it is freed, and that changing it never waits.

On a CPU, a clone stands for a tensor that has been moved, and "meta" for where it has gone.
"""

import copy
import gc
import warnings
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

import tlx_optim
import tlx_optim.torch
from tests.cuda.dispatch import Dispatches
from tests.cuda.setting import host, normal

SHAPES = [(72, 64), (4100,)]
#: Each takes a list of weights. Between them they have every kind of slot.
ADAPTERS = {
    "AdamW": ("float32", partial(tlx_optim.torch.AdamW, lr=0.1)),
    "Lamb in bfloat16": ("bfloat16", partial(tlx_optim.torch.Lamb, lr=0.1, ema=0.9)),
    "8-bit AdamW": ("float32", partial(tlx_optim.torch.AdamW, lr=0.1, slot_dtype="int8")),
    "Muon": ("float32", partial(tlx_optim.torch.Muon, lr=0.1, use_muon=True)),
    "to_native": ("float32", lambda x: tlx_optim.to_native(tlx_optim.Adam(0.1, params=x))),
}


class Run:
    """A torch optimizer of ours after three steps."""

    def __init__(self, setting, adapter):
        self.setting, (self.dtype, build) = setting, ADAPTERS[adapter]
        self.weights = [setting.weight(x, self.dtype) for x in normal(SHAPES, 0)]
        self.optimizer, self.steps = build(self.weights), 0
        for _ in range(3):
            self.step()

    def step(self, count=None):
        """Of the first `count` weights."""
        self.steps += 1
        self.optimizer.zero_grad()
        for weight, grad in zip(self.weights[:count], normal(SHAPES, self.steps)):
            weight.grad = self.setting.tensor(grad, self.dtype)
        self.optimizer.step()

    def slots(self):
        return [x for entry in self.optimizer.state.values() for x in entry.values() if x.dim()]

    def memory(self):
        """References that die with the slots' memory, and not just with one view of it."""
        memory = [weakref.ref(slot.untyped_storage()) for slot in self.slots()]
        assert all(each() is not None for each in memory)
        return memory

    def assert_same(self, other):
        np.testing.assert_equal(list(map(host, self.weights)), list(map(host, other.weights)))


@contextmanager
def _no_collector():
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _assert_freed(memory):
    alive = [each for each in memory if each() is not None]
    assert memory and not alive, f"{len(alive)} of {len(memory)} slots are still held"


def _by_key(optimizer, move):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = move(value)


def _by_update(optimizer, move):
    for entry in optimizer.state.values():
        entry.update({key: move(value) for key, value in entry.items()})


def _by_entry(optimizer, move):
    for weight, entry in optimizer.state.items():
        optimizer.state[weight] = {key: move(value) for key, value in entry.items()}


def _whole(optimizer, move):
    optimizer.state = torch.utils._pytree.tree_map(move, optimizer.state)


def _by_data(optimizer, move):
    for entry in optimizer.state.values():
        for value in entry.values():
            value.data = move(value.data)


MOVES = {
    "by key": _by_key, "by update": _by_update, "by entry": _by_entry, "whole": _whole,
    "by data": _by_data,
}  # fmt: skip


@_no_collector()
def offloading(setting, adapter="AdamW", move="by key"):
    run, unmoved = Run(setting, adapter), Run(setting, adapter)
    for comes_back in (True, False, True):
        memory = run.memory()
        MOVES[move](run.optimizer, lambda x: x.to("cpu", copy=True))
        _assert_freed(memory)
        run.optimizer.state_dict()
        assert {slot.device.type for slot in run.slots()} == {"cpu"}
        if comes_back:
            memory = run.memory()
            MOVES[move](run.optimizer, lambda x: x.to(setting.device, copy=True))
            _assert_freed(memory)
        run.step()
        unmoved.step()
        run.assert_same(unmoved)


def an_idle_state_stays_away(setting):
    run = Run(setting, "AdamW")
    away = "meta" if setting.device == "cpu" else "cpu"
    entry = run.optimizer.state[run.weights[1]]
    for key in ("exp_avg", "exp_avg_sq"):
        entry[key] = entry[key].to(away)
    run.optimizer.state_dict()
    run.optimizer.wrapped.lr = 0.05
    run.step(count=1)
    assert entry["exp_avg"].device.type == away
    if away == "cpu":
        run.step()
        assert entry["exp_avg"].device == run.weights[1].device


CLEARS = {
    "the state": lambda optimizer: optimizer.state.clear(),
    "each entry": lambda optimizer: [entry.clear() for entry in optimizer.state.values()],
    "by pop": lambda optimizer: [optimizer.state.pop(key) for key in list(optimizer.state)],
    "by a new state": lambda optimizer: setattr(optimizer, "state", {}),
}


@_no_collector()
def clearing(setting, adapter="AdamW", clear="the state"):
    run = Run(setting, adapter)
    memory = run.memory()
    CLEARS[clear](run.optimizer)
    _assert_freed(memory)
    run.step()
    assert {float(entry.get("step", 1)) for entry in run.optimizer.state.values()} == {1}


def _storages():
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
    return {x.untyped_storage().data_ptr() for x in tensors if x.numel() >= 4096 and not x.is_meta}


@_no_collector()
def loading(setting, adapter="AdamW"):
    run, unloaded = Run(setting, adapter), Run(setting, adapter)
    saved = copy.deepcopy(run.optimizer.state_dict())
    count = len(_storages())
    run.optimizer.load_state_dict(saved)
    assert len(_storages()) <= count, f"{len(_storages()) - count} more tensors after the load"
    memory = run.memory()
    _by_key(run.optimizer, torch.clone)
    _assert_freed(memory)
    run.step()
    unloaded.step()
    run.assert_same(unloaded)


def loading_makes_the_slots_alone(setting):
    """From a state of another dtype or device, torch would first make copies of its own."""
    run = Run(setting, "to_native")
    saved = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.to("cpu", torch.float64), run.optimizer.state_dict()
    )
    with Dispatches() as seen:
        run.optimizer.load_state_dict(saved)
    assert seen.names.count("_to_copy") == len(run.slots()), seen.names  # Each is read once.


@_no_collector()
def deleting(setting, adapter="AdamW"):
    run = Run(setting, adapter)
    memory = run.memory()
    del run.optimizer
    _assert_freed(memory)


@contextmanager
def _no_waits(setting):
    watch = torch.cuda.set_sync_debug_mode if setting.device != "cpu" else lambda mode: None
    try:
        with warnings.catch_warnings(), Dispatches() as seen:
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            watch("error")
            yield
    finally:
        watch("default")
    assert not seen.faults and "copy_" not in seen.names, seen.names


def a_new_rate_never_waits(setting):
    weights, grad = [setting.weight([0.0]) for _ in range(2)], setting.tensor([1.0])
    schedule = tlx_optim.lr.ExponentialDecay(1.0, 0.5)
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr_scale": 2.0}]
    optimizer = tlx_optim.SGD(schedule, params=groups, capturable=True)
    step = partial(optimizer.apply_gradients, [(grad, weight) for weight in weights])
    step()
    if setting.device != "cpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for change in (
        schedule.step,
        partial(setattr, optimizer, "lr", 4.0),
        partial(optimizer.param_groups[1].__setitem__, "lr_scale", 8.0),
    ):
        with _no_waits(setting):
            change()
        step()
    assert [weight.item() for weight in weights] == [-9.5, -43]


def refuses_a_new_rate_in_a_capture(setting):
    weight, grad = setting.weight([0.0]), setting.tensor([1.0])
    optimizer = tlx_optim.SGD(tlx_optim.lr.ExponentialDecay(1.0, 0.5), capturable=True)
    optimizer.apply_gradients([(grad, weight)])
    schedule, refusal = optimizer.lr, np.testing.assert_raises_regex(RuntimeError, "outside")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        optimizer.apply_gradients([(grad, weight)])
        schedule.step()


class _OnASecondCpu(torch.Tensor):
    device = torch.device("cpu", 1)


def capturable_refuses_two_devices(setting):
    here, there = setting.weight([1.0]), torch.ones(1)
    there = (
        there.as_subclass(_OnASecondCpu) if setting.device == "cpu" else there
    ).requires_grad_()
    optimizer = tlx_optim.Adam(capturable=True)

    def refused(*weights):
        before = host(here), optimizer.state_dict()
        with np.testing.assert_raises_regex(ValueError, "capturable=True works on one device"):
            optimizer.apply_gradients([(torch.ones_like(x), x) for x in weights])
        np.testing.assert_equal((host(here), optimizer.state_dict()), before)

    refused(here, there)
    refused(there, here)
    optimizer.apply_gradients([(torch.ones_like(here), here)])
    refused(there)


def muon_iterates_in_float32(setting):
    """With TF32 factors, the error would be about 1e-3."""
    (grad,) = normal([(256, 512)], 0)
    weight, expected = setting.weight(0 * grad), 0 * grad
    with torch.autocast(torch.device(setting.device).type):
        tlx_optim.Muon(1.0).apply_gradients([(setting.tensor(grad), weight)])
    tlx_optim.Muon(1.0, backend="numpy").apply_gradients([(grad, expected)])
    assert np.abs(host(weight) - expected).max() < 2e-5 * np.abs(expected).max()


def muon_iterates_in_bfloat16(setting):
    """The matrix is large enough for a card to take its symmetric products in blocks."""
    size = 2048 if setting.device != "cpu" else 400
    (grad,) = normal([(size, 2 * size)], 0)
    exact, half = (setting.weight(0 * grad) for _ in range(2))
    tlx_optim.Muon(1.0).apply_gradients([(setting.tensor(grad), exact)])
    tlx_optim.Muon(1.0, ns_dtype="bfloat16").apply_gradients([(setting.tensor(grad), half)])
    assert 1e-3 < np.linalg.norm(host(half) - host(exact)) / np.linalg.norm(host(exact)) < 0.03


def a_stack_trains_as_its_members(setting):
    start, grad = (normal([(3, 48, 32)], seed)[0] for seed in range(2))
    for kind, group in [(tlx_optim.Lamb, {}), (tlx_optim.Muon, {"split": (4, 1, 1)})]:
        stack, members = setting.weight(start), list(start.copy())
        optimizer = kind(0.1, params=[{"params": [stack], "stacked": 1, **group}])
        optimizer.apply_gradients([(setting.tensor(grad), stack)])
        kind(0.1, backend="numpy", **group).apply_gradients(zip(grad, members))
        assert np.abs(host(stack) - np.stack(members)).max() < 2e-5


def checks(on_a_card):
    """Each check by name, as a function of a `Setting`. They take the default kernel."""
    found = {}
    for check in (offloading, clearing, loading, deleting):
        found |= {f"{check.__name__} {name}": partial(check, adapter=name) for name in ADAPTERS}
    found |= {f"offloading {name}": partial(offloading, move=name) for name in list(MOVES)[1:]}
    found |= {f"clearing {name}": partial(clearing, clear=name) for name in list(CLEARS)[1:]}
    others = [
        an_idle_state_stays_away, loading_makes_the_slots_alone, a_new_rate_never_waits,
        capturable_refuses_two_devices, muon_iterates_in_float32, muon_iterates_in_bfloat16,
        a_stack_trains_as_its_members,
        *[refuses_a_new_rate_in_a_capture] * on_a_card,
    ]  # fmt: skip
    return found | {check.__name__.replace("_", " "): check for check in others}
