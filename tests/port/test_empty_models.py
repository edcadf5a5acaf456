"""A load fills an abstract Flax model or a torch model on the meta device, and stacks in parts."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from jax.sharding import AxisType
from numpy.testing import assert_array_equal
from torch import nn

import tlx_optim
from tests.real_models import llama
from tlx_optim.checkpoint.contents import contents_of
from tlx_optim.checkpoint.entry import plain_entry
from tlx_optim.port import steps
from tlx_optim.port.mapping import MappingEntry
from tlx_optim.port.regions import Axis, Region
from tlx_optim.port.steps import Assemble, Copy, Read


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_llama_on_the_meta_device(tmp_path):
    source, ids = llama.tiny(), llama.tokens()
    source.save_pretrained(tmp_path, max_shard_size="20KB")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(source.config).eval()
    with pytest.raises(ValueError, match=r"'model.rotary_emb.inv_freq'.*outside the meta device"):
        tlx_optim.load(tmp_path, None, model)
    model.model.rotary_emb = type(model.model.rotary_emb)(source.config)
    with pytest.raises(ValueError, match=r"'model.norm.weight' would be left with no values"):
        tlx_optim.load(tmp_path, None, model, skip=["model.norm"])
    with pytest.raises(ValueError, match="meta device.*without a probe"):
        tlx_optim.load(tmp_path, None, model, probe=lambda: llama.logits(model, ids))
    assert all(weight.is_meta for weight in model.parameters())
    tlx_optim.load(tmp_path, None, model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(llama.logits(model, ids), llama.logits(source, ids))


def test_a_meta_model_gets_its_counts_and_trains(path):
    def build():
        return nn.ModuleList([nn.LSTM(4, 4), nn.BatchNorm1d(4)])

    source, x = build(), torch.randn(3, 4)
    torch.save({k: v for k, v in source.state_dict().items() if "batches" not in k}, path)
    with torch.device("meta"):
        model = build()
        tlx_optim.load(path, None, model)
    for each in source, model:
        tlx_optim.SGD(0.1, params=each).step(lambda m=each: m[1](m[0](x)[0])[0].sum())
    assert all(map(torch.equal, source.state_dict().values(), model.state_dict().values()))


class Annotated(nnx.Module):
    def __init__(self, spec=None, dropout=0.0):
        init, rngs = nnx.initializers.lecun_normal(), nnx.Rngs(0)
        init = nnx.with_partitioning(init, spec) if spec else init
        self.dense = nnx.Linear(4, 8, kernel_init=init, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)


def mesh_of(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_eager", [True, False])
def test_an_abstract_model_is_sharded_as_it_is_annotated(axis_type, is_eager, path):
    tlx_optim.save(path, None, source := Annotated())
    with jax.set_mesh(mesh := mesh_of(axis_type)), nnx.use_eager_sharding(is_eager):
        model = nnx.eval_shape(lambda: Annotated((None, "x")))
    with pytest.raises(ValueError, match="set_mesh"):
        tlx_optim.load(path, None, model)
    with jax.set_mesh(mesh):
        tlx_optim.load(path, None, model)
    assert model.dense.kernel.sharding == jax.NamedSharding(mesh, jax.P(None, "x"))
    assert_array_equal(model.dense.kernel[...], source.dense.kernel[...])


def test_an_abstract_model_keeps_the_shardings_of_its_shapes(path):
    tlx_optim.save(path, None, source := Annotated())
    model, sharding = nnx.eval_shape(Annotated), jax.NamedSharding(mesh_of(), jax.P("y", "x"))
    model.dense.kernel.set_value(jax.ShapeDtypeStruct((4, 8), "float32", sharding=sharding))
    for _ in "abstract", "sharded":
        tlx_optim.load(path, None, model)
        assert model.dense.kernel.sharding == sharding
        assert_array_equal(model.dense.kernel[...], source.dense.kernel[...])


def test_what_would_stay_abstract_is_refused(path):
    def make():
        return Annotated(dropout=0.5)

    tlx_optim.save(path, None, make())
    model = nnx.eval_shape(make)
    with pytest.raises(ValueError, match="'dropout.rngs.key'.*nnx.update"):
        tlx_optim.load(path, None, model)
    with pytest.raises(ValueError, match="eval_shape.*without a probe"):
        tlx_optim.load(path, None, model, probe=lambda: model.dense(np.ones(4)))
    assert isinstance(model.dense.kernel.get_value(), jax.ShapeDtypeStruct)
    nnx.update(model, nnx.jit(lambda: nnx.state(make(), nnx.Any(nnx.RngState, nnx.Cache)))())
    tlx_optim.load(path, None, model)
    assert_array_equal(model.dropout(jnp.ones(20)), make().dropout(jnp.ones(20)))


def test_a_run_resumes_in_an_abstract_model(path):
    def step(model, optimizer):
        optimizer.step(lambda: (model.dense(jnp.ones(4)) ** 2).sum())

    step(source := Annotated(), first := tlx_optim.Adam(0.1, params=source))
    tlx_optim.save(path, first, source)
    with jax.set_mesh(mesh_of()):
        model = nnx.eval_shape(lambda: Annotated((None, "x")))
        tlx_optim.load(path, second := tlx_optim.Adam(params=model), model)
        step(model, second)
    step(source, first)
    np.testing.assert_allclose(model.dense.kernel[...], source.dense.kernel[...], atol=1e-6)


def stacking(shape, axes):
    """Returns a step that stacks the transposes of a file's tensors, and a reader of those."""
    member = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    indices = list(itertools.product(*(range(shape[axis]) for axis in axes)))
    transposed = Region(0, Region.whole(member[::-1]).axes[::-1])
    sources = [Read(plain_entry(str(i), member[::-1], "float32")) for i in range(len(indices))]
    copies = (Copy(x, transposed, Region.member(shape, axes, i)) for x, i in zip(sources, indices))

    def read(entry):
        return np.random.default_rng(int(entry.name)).random(entry.model_shape, "float32")

    return Assemble(tuple(copies), shape), read


def flax_stack(axes, dtype, size=4):
    build = lambda key: nnx.Linear(4, size, use_bias=False, param_dtype=dtype, rngs=nnx.Rngs(key))  # noqa: E731
    for _ in axes:
        build = nnx.vmap(build, out_axes=axes[0])
    return nnx.eval_shape(lambda: build(jax.random.split(jax.random.key(0), (6, 2)[: len(axes)])))


def assert_writes_members(contents, axes):
    (target,) = contents.entries
    step, read = stacking(target.model_shape, axes)
    assert len(steps.by_member(step, axes)) == len(step.copies)
    (entry := MappingEntry(target, step)).write(contents, read)
    assert_array_equal(contents.read(target), entry.value(read))


@pytest.mark.parametrize(
    ("axes", "dtype", "spec"),
    [
        ((0,), "float32", None),
        ((0,), "bfloat16", ("x", None, "y")),
        ((1,), "float16", (("x", "y"),)),
        ((0, 1), "float32", (None, "x")),
    ],
)
def test_a_flax_stack_is_written_member_by_member(axes, dtype, spec):
    model, mesh = flax_stack(axes, dtype), mesh_of()
    sharding = spec and jax.NamedSharding(mesh, jax.P(*spec))
    model.kernel.set_value(jax.ShapeDtypeStruct(model.kernel.shape, dtype, sharding=sharding))
    for context in mesh if spec else None, None:
        with jax.set_mesh(context):
            assert_writes_members(contents_of(model, None, to_fill=True), axes)
        assert model.kernel.dtype == dtype and (not spec or model.kernel.sharding == sharding)


def test_a_stack_of_any_backend_is_written_member_by_member(backend):
    weight = backend.new_weight(np.zeros((3, 2, 4), "float32"))
    assert_writes_members(contents_of({"experts": weight}, None), (0,))


def test_the_host_holds_a_few_members():
    contents = contents_of({"w": torch.empty(64, 128, 128, dtype=torch.bfloat16)}, None)
    step, read = stacking((64, 128, 128), (0,))
    entry = MappingEntry(contents.entries[0], step)
    tracemalloc.start()
    entry.check_rounding(read), entry.write(contents, read)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 128 * 128 * 4


def test_a_region_is_found_in_its_member_or_in_none():
    rng, shape, found = np.random.default_rng(0), (2, 3, 4, 2), 0
    numbers = np.arange(48).reshape(shape)
    for _ in range(2000):
        axes = tuple(sorted(rng.choice(4, rng.integers(1, 3), replace=False).tolist()))
        strides = rng.choice([-8, -2, -1, 1, 2, 3, 4, 8, 24], 2).tolist()
        region = Region(int(rng.integers(48)), tuple(map(Axis, rng.integers(1, 4, 2), strides)))
        if answer := region.in_member(shape, axes):
            member = np.moveaxis(numbers, axes, range(len(axes)))[answer[0]].copy()
            assert_array_equal(answer[1].view(member), region.view(numbers))
            found += 1
    assert 200 < found < 1800
