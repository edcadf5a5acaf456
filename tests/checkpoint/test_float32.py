"""A model in half precision computes in float32 for a while, and is then what it was."""

import copy
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose
from torch import nn

import tlx_optim
from tests.helpers.float32_kit import (
    BATCH,
    check_keras,
    check_probes,
    check_two_dense_layers,
    tied_in_keras,
)
from tests.real_models import llama
from tlx_optim.checkpoint.contents import contents_of


def two_in_torch():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch(dtype):
    model = two_in_torch().to(dtype)
    check_two_dense_layers(model, model)


def test_torch_autocast_is_off_wherever_it_was_entered():
    model, x = two_in_torch(), torch.from_numpy(BATCH)
    contents, wanted = contents_of(model, None), model(x)
    with torch.autocast("cpu"):
        with contents.in_float32() as wide:
            assert wide is contents and torch.equal(model(x), wanted)
            with torch.autocast("cpu"):
                assert torch.equal(model(x.bfloat16()), wanted)
        assert model(x).dtype == torch.bfloat16
    assert "forward" not in vars(model)


def test_a_torch_run_goes_on_as_if_nothing_had_happened():
    first = llama.tiny().to(torch.bfloat16)
    second, ids = copy.deepcopy(first), llama.tokens()
    wanted = llama.logits(copy.deepcopy(first).float(), ids)
    for model in first, second:
        optimizer = tlx_optim.Adam(0.01, params=model)
        for _ in range(2):
            llama.logits(model, ids).square().mean().backward()
            if model is second:
                with contents_of(model, None).in_float32() as wide:
                    assert optimizer.iterations or torch.equal(llama.logits(model, ids), wanted)
                    assert model.lm_head.weight is model.model.embed_tokens.weight
                    for entry in wide.entries:
                        wide.write(entry, np.ones(entry.model_shape, "float32"))
            optimizer.apply_gradients([(x.grad, x) for x in model.parameters()])
    assert all(map(torch.equal, first.parameters(), second.parameters()))
    assert "model.rotary_emb.inv_freq" in contents_of(first, None).half_constants()
    assert contents_of(llama.tiny(), None).half_constants() == []


def test_a_torch_layer_that_lists_its_weights_again():
    model, x = nn.LSTM(4, 4).bfloat16(), torch.from_numpy(BATCH)
    wanted, before = copy.deepcopy(model).float()(x)[0], model(x.bfloat16())[0]
    with contents_of(model, None).in_float32():
        assert torch.equal(model(x)[0], wanted)
    assert torch.equal(model(x.bfloat16())[0], before)


@dataclass(frozen=True)
class Config:
    dtype: object


class TwoInFlax(nnx.Module):
    def __init__(self, dtype, param_dtype):
        options = {"use_bias": False, "dtype": dtype, "param_dtype": param_dtype}
        self.a, self.b = (nnx.Linear(4, 4, rngs=nnx.Rngs(i), **options) for i in range(2))
        self.config, self.one = Config(jnp.dtype(dtype)), jnp.ones(4, param_dtype)

    def __call__(self, x):
        return self.b(self.a(x / 3 * 3).astype(self.config.dtype)) * self.one


@pytest.mark.parametrize("param_dtype", [jnp.bfloat16, jnp.float32])
def test_flax(param_dtype):
    model = TwoInFlax(jnp.bfloat16, param_dtype)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    for layer in model.a, model.b:
        layer.kernel.set_value(
            jax.device_put(layer.kernel[...], jax.NamedSharding(mesh, jax.P("x")))
        )
    array, call = model.a.kernel.get_value(), TwoInFlax.__call__
    check_two_dense_layers(model, model)
    assert model.a.kernel.get_value() is array and TwoInFlax.__call__ is call
    assert model(BATCH).dtype == param_dtype and model.config.dtype == model.a.dtype == jnp.bfloat16
    assert contents_of(model, None).half_constants() == ["one"] * (param_dtype == jnp.bfloat16)


def test_a_scanned_flax_model():
    config, ids = llama.tiny().config, llama.tokens()
    half, full = (llama.FlaxLlama(config, scan=True, dtype=x) for x in (jnp.bfloat16, jnp.float32))
    nnx.update(full, jax.tree.map(lambda x: x.astype("float32"), nnx.state(half)))
    contents = contents_of(full, None)
    with contents_of(half, None).in_float32() as wide, contents.in_float32() as same:
        assert same is contents and wide.entries == contents.entries
        assert_allclose(half(ids), full(ids), atol=1e-6)


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_float16"])
def test_keras(policy):
    check_keras(policy)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_paddle(dtype):
    import paddle

    model = paddle.nn.Sequential(*(paddle.nn.Linear(4, 4, bias_attr=False) for _ in "ab"))
    model.to(dtype=dtype)
    check_two_dense_layers(model, paddle.amp.auto_cast(dtype="bfloat16")(model))


def test_mindspore():
    import mindspore

    dense = [mindspore.nn.Dense(4, 4, has_bias=False, dtype=mindspore.float16) for _ in "ab"]
    model = mindspore.nn.SequentialCell(dense).to_float(mindspore.float16)
    check_two_dense_layers(model, model)
    assert model(mindspore.Tensor(BATCH)).dtype == mindspore.float16


def tied_in_torch(dtype):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in "abc"))
    model[2].weight = model[0].weight
    return model.to(getattr(torch, dtype))


def tied_in_flax(dtype):
    options = {"use_bias": False, "param_dtype": jnp.dtype(dtype), "rngs": nnx.Rngs(0)}
    first, middle, last = (nnx.Linear(4, 4, **options) for _ in "abc")
    last.kernel = first.kernel
    return nnx.Sequential(first, middle, last)


def tied_in_paddle(dtype):
    import paddle

    model = paddle.nn.Sequential(*(paddle.nn.Linear(4, 4, bias_attr=False) for _ in "abc"))
    model.to(dtype=dtype)
    model[2].weight = model[0].weight
    return model


def tied_in_mindspore(dtype):
    import mindspore

    model = mindspore.nn.SequentialCell([mindspore.nn.Dense(4, 4, has_bias=False) for _ in "abc"])
    for name, layer in zip("abc", model):
        layer.weight = mindspore.Parameter(layer.weight.astype(getattr(mindspore, dtype)), name)
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "build", [tied_in_torch, tied_in_flax, tied_in_keras, tied_in_paddle, tied_in_mindspore]
)
def test_a_probe_runs_in_float32_and_leaves_the_run_as_it_was(build, dtype, tmp_path):
    lacks_kernels = build is tied_in_paddle or (build, dtype) == (tied_in_mindspore, "bfloat16")
    check_probes(build, dtype, tmp_path, has_kernels=not lacks_kernels)
