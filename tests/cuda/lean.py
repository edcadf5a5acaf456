"""A step that the host has little part in: few launches, a CUDA graph, or a compiled graph."""

from functools import partial

import numpy as np
import torch

import tlx_optim
from benchmarks.common import MODELS
from tests.cuda.dispatch import Dispatches
from tests.cuda.setting import PassedOver, host, never_waiting, normal
from tlx_optim.common import versions

CLIP = tlx_optim.ClipByGlobalNorm(1.0)
SHAPES = [(3, 5), (7,)]


def launches_do_not_grow(setting, name, dtype, shapes=SHAPES, **options):
    def dispatched(copies):
        weights = [setting.weight(x, dtype) for x in normal(shapes * copies, 0)]
        optimizer = tlx_optim.create(
            name, weight_decay=0.1, grad_clip=CLIP, kernel=setting.kernel, **options
        )
        for seed in (1, 2):
            grads = [setting.tensor(x, dtype) for x in normal(shapes * copies, seed)]
            with Dispatches() as seen:
                optimizer.apply_gradients(zip(grads, weights))
        assert not seen.faults, seen.faults
        return seen.names

    assert dispatched(2) == dispatched(20)


def a_step_at_size(setting, dtype, **options):
    """The card's own count of launches and memory, for GPT-2's shapes with a global clip."""
    like = {"dtype": getattr(torch, dtype), "device": setting.device}
    weights = [torch.randn(shape, **like).requires_grad_() for shape in MODELS["GPT-2"]]
    first, second = ([torch.randn_like(x) for x in weights] for _ in range(2))
    optimizer = tlx_optim.AdamW(weight_decay=0.1, grad_clip=CLIP, **options)
    torch.cuda.reset_peak_memory_stats()
    optimizer.apply_gradients(zip(first, weights))
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile, never_waiting(setting):
        optimizer.apply_gradients(zip(second, weights))
    launches = sum(x.device_type == torch.autograd.DeviceType.CUDA for x in profile.events())
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert 0 < launches <= 12 and scratch < 1e6, (launches, scratch)
    return {"launches": launches, "temporary bytes": scratch}


def _follows_the_eager_step(setting, wrap, **options):
    """`wrap(step)` gives what takes the later steps."""

    def train(wrap, **options):
        weights = [setting.weight(x) for x in normal(SHAPES, 0)]
        grads = [setting.tensor(x) for x in normal(SHAPES, 1)]
        schedule = tlx_optim.lr.ExponentialDecay(0.1, 0.5)
        optimizer = tlx_optim.AdamW(schedule, weight_decay=0.1, grad_clip=CLIP, **options)

        def step():
            optimizer.apply_gradients(zip(grads, weights))

        step()
        later = wrap(step)
        for seed in (2, 3, 4):
            schedule.step()
            torch._foreach_copy_(grads, [setting.tensor(x) for x in normal(SHAPES, seed)])
            later()
        assert optimizer.iterations == 4
        return np.concatenate([host(x).ravel() for x in weights])

    np.testing.assert_allclose(train(wrap, **options), train(lambda step: step), atol=2e-6)


class _Recording(Dispatches):
    """A capture as far as a CPU has one: the operations on these tensors, with no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_write = op._schema.is_mutable
        result = args[0] if is_write else super().__torch_dispatch__(op, types, args, kwargs)
        self.calls.append((op, args, kwargs or {}, None if is_write or op.is_view else result))
        return result

    def replay(self):
        with torch.no_grad():
            for op, args, kwargs, result in self.calls:
                new = op(*args, **kwargs)
                if isinstance(result, list):
                    torch._foreach_copy_(result, new)
                elif result is not None:
                    result.copy_(new)


def in_a_cuda_graph(setting):
    def captured(step):
        if setting.device == "cpu":
            with _Recording() as graph:
                step()
            assert not graph.faults, graph.faults
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        return graph.replay

    _follows_the_eager_step(setting, captured, capturable=True)


def refuses_a_capture_of_host_counts(setting):
    weight, grad, optimizer = setting.weight([1.0]), setting.tensor([1.0]), tlx_optim.Adam()
    optimizer.apply_gradients([(grad, weight)])
    refusal = np.testing.assert_raises_regex(RuntimeError, "capturable=True")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        optimizer.apply_gradients([(grad + 1, weight)])
    assert optimizer.iterations == 1
    # A weight that the step before the capture did not reach.
    late, optimizer = setting.weight([1.0]), tlx_optim.Adam(capturable=True)
    optimizer.apply_gradients([(grad, weight), (None, late)])
    refusal = np.testing.assert_raises_regex(RuntimeError, "step these weights once")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        optimizer.apply_gradients([(grad + 1, weight), (grad, late)])
    assert not optimizer.state_dict()["weights"][1]["slots"]


def in_one_compiled_graph(setting, **compiler):
    if not versions.is_at_least("torch", "2.12"):
        raise PassedOver("it needs torch 2.12")
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        _follows_the_eager_step(setting, partial(torch.compile, fullgraph=True, **compiler))


def checks(kernel, on_a_card):
    cases = {
        "native": [("Adam", "float32"), ("AdamW", "float32")],
        "ops": [(x, y) for x in ("Adam", "AdamW", "Lamb", "Adan") for y in ("float32", "bfloat16")],
        "generated": [("Lamb", "bfloat16")] * on_a_card,  # The interpreter copies each tensor.
    }
    found = {
        f"launches of {name} in {dtype}": partial(launches_do_not_grow, name=name, dtype=dtype)
        for name, dtype in cases[kernel]
    }
    if kernel == "generated" and on_a_card:
        found["a step at size"] = partial(a_step_at_size, dtype="float32")
        found["an 8-bit step at size"] = partial(
            a_step_at_size, dtype="bfloat16", slot_dtype="int8", residual=False
        )
    if kernel != "ops":
        return found
    found["launches with 8-bit slots"] = partial(
        launches_do_not_grow, name="AdamW", dtype="bfloat16", shapes=[(65, 65)],
        slot_dtype="int8", residual=False,
    )  # fmt: skip
    found["in a CUDA graph"] = in_a_cuda_graph
    if on_a_card:
        found["refuses a capture of host counts"] = refuses_a_capture_of_host_counts
        found["in inductor's graph"] = in_one_compiled_graph
        found["in inductor's CUDA graph"] = partial(in_one_compiled_graph, mode="reduce-overhead")
    return found
