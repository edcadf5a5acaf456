"""Each framework's compilers, and how each tells the number of times that it has compiled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import tlx_optim
from tests.helpers.support import FRAMEWORKS, tensor, values, weight


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    """MindSpore writes a report into the current folder whenever it fails to compile."""
    monkeypatch.chdir(tmp_path)


@dataclass(frozen=True)
class Compiler:
    name: str
    framework: str
    #: Takes a function. Returns it compiled, and a function that counts the compilations so far.
    compile: Callable
    #: Whether the update becomes part of the graph, rather than running between graphs.
    whole_graph: bool


def torch_compile(function, backend="eager"):
    import torch
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter), lambda: counter.frame_count


def tf_function(function, **options):
    import tensorflow as tf

    compiled = tf.function(function, **options)
    return compiled, compiled.experimental_get_tracing_count


def tf_xla(function):
    return tf_function(function, jit_compile=True)


def paddle_sot(function):
    import paddle
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    cache = OpcodeExecutorCache()
    cache.clear()
    return paddle.jit.to_static(function), lambda: cache.translate_count


def paddle_full_graph(function):
    import paddle

    compiled = paddle.jit.to_static(function, full_graph=True)
    return compiled, compiled.get_traced_count


def mindspore_jit(function, **options):
    import mindspore
    from mindspore.graph.api import ms_compile_cache

    before = set(ms_compile_cache)
    return mindspore.jit(function, **options), lambda: len(ms_compile_cache - before)


COMPILERS = [
    compiler
    for compiler in [
        Compiler("torch.compile", "torch", torch_compile, False),
        Compiler("tf.function", "tensorflow", tf_function, True),
        Compiler("tf.xla", "tensorflow", tf_xla, True),
        Compiler("paddle.sot", "paddle", paddle_sot, False),
        Compiler("paddle.full_graph", "paddle", paddle_full_graph, True),
        Compiler("mindspore.jit", "mindspore", mindspore_jit, True),
    ]
    if compiler.framework in FRAMEWORKS
]


def each_of(compilers):
    return pytest.mark.parametrize("compiler", compilers, ids=lambda compiler: compiler.name)


whole_graphs = each_of([each for each in COMPILERS if each.whole_graph])


class Run:
    """A small regression, with its step as a user would write it."""

    def __init__(self, compiler, build, *, compiled=True, dtype="float32"):
        self.backend = backend = tlx_optim.get_backend(compiler.framework)
        self.dtype, self.random = dtype, np.random.default_rng(0)
        w = weight(backend, self.random.normal(size=(3, 2)), dtype)
        b = weight(backend, self.random.normal(size=2), dtype)
        self.weights = weights = [w, b]
        self.opt = opt = build(weights)
        total = total_of(compiler)

        def step(x):
            loss, grads = opt.value_and_gradient(lambda: total((w * x + b - x * x) ** 2), weights)
            opt.apply_gradients(zip(grads, weights))
            return loss

        self.eager = step
        self.compiled, self.compilations = compiler.compile(step) if compiled else (step, None)

    def step(self, *, eager=False, factor=1.0):
        x = tensor(self.backend, self.random.normal(size=(3, 2)) * factor, self.dtype)
        return float(self.backend.to_numpy((self.eager if eager else self.compiled)(x)))

    def outcome(self):
        state = self.opt.state_dict()
        return {
            "weights": values(self.backend, self.weights),
            "slots": [slot for each in state["weights"] for slot in each["slots"].values()],
            "counts": [each["count"] for each in state["weights"]],
            "counters": [self.opt.iterations, self.opt.skipped_steps, self.opt.current_loss_scale],
            "grad_norm": [self.opt.grad_norm or 0.0],
        }


def total_of(compiler):
    """The framework's own sum."""
    return tlx_optim.get_backend(compiler.framework).math.sum


def assert_follows_eager(compiler, build, script, *, dtype="float32", tolerance=2e-5):
    """Take a step, run `script` and compare. Nothing may compile after the first step."""
    expected = Run(compiler, build, compiled=False, dtype=dtype)
    run = Run(compiler, build, dtype=dtype)
    np.testing.assert_allclose(run.step(), expected.step(), rtol=tolerance)
    compilations = run.compilations()
    assert compilations == 1 if compiler.whole_graph else compilations >= 1
    script(expected)
    script(run)
    assert run.compilations() == compilations
    actual, wanted = run.outcome(), expected.outcome()
    for key in wanted:
        assert len(actual[key]) == len(wanted[key]), key
        for a, b in zip(actual[key], wanted[key]):
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), err_msg=key)
    return run
