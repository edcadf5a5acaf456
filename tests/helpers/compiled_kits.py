"""Each framework's compilers, and how each tells the number of times that it has compiled."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.helpers.support import FRAMEWORKS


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
