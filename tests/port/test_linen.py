"""What only Flax Linen needs, on models written as its users write them. torch is the oracle."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import nn

import tlx_optim
from tests.helpers.checkpoint_kit import refused
from tests.helpers.files_kit import randomised
from tests.helpers.immutable_kit import arrays_of, bound, filled, shapes_of
from tests.helpers.support import python

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
WORDS = np.array([[1, 4, 2], [0, 3, 3]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def run(model):
    return model(X)


def in_torch(layer, x=X):
    x = torch.tensor(x)
    if isinstance(layer, nn.MultiheadAttention):
        return layer(x, x, x)[0]
    if isinstance(layer, nn.RNNBase):
        return layer(x)[0]
    is_channels_first = hasattr(layer, "in_channels") or isinstance(layer, CHANNELS_FIRST)
    return layer(x.mT).mT if is_channels_first else layer(x)


def assert_alike(found, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=2e-5, rtol=1e-5)


CHANNELS_FIRST = (nn.BatchNorm1d, nn.GroupNorm, nn.InstanceNorm1d)
ONE_WAY, BOTH_WAYS = {"batch_first": True}, {"batch_first": True, "bidirectional": True}
LAYERS = {
    "Dense": (nn.Linear(4, 4), linen.Dense(4)),
    "DenseGeneral": (nn.Linear(4, 4), linen.DenseGeneral((2, 2))),
    "Einsum": (nn.Linear(4, 4), linen.Einsum((2, 4, 2), "abc,ecd->abde")),
    "Conv": (nn.Conv1d(4, 4, 3, 2, 1, groups=2), linen.Conv(4, 3, 2, 1, feature_group_count=2)),
    "ConvTranspose": (nn.ConvTranspose1d(4, 4, 3, 2, 1), linen.ConvTranspose(4, 3, 2, [(1, 1)])),
    "ConvTranspose, transposed": (
        nn.ConvTranspose1d(4, 4, 3),
        linen.ConvTranspose(4, (3,), padding="VALID", transpose_kernel=True),
    ),
    "Embed": (nn.Embedding(5, 5), linen.Embed(5, 5)),
    "BatchNorm": (nn.BatchNorm1d(4).eval(), linen.BatchNorm(True, momentum=0.9)),
    "LayerNorm": (nn.LayerNorm(4, 1e-6), linen.LayerNorm()),
    "RMSNorm": (nn.RMSNorm(4, 1e-6), linen.RMSNorm()),
    "GroupNorm": (nn.GroupNorm(2, 4, 1e-6), linen.GroupNorm(None, 2)),
    "InstanceNorm": (nn.InstanceNorm1d(4, 1e-6, affine=True), linen.InstanceNorm()),
    "PReLU": (nn.PReLU(), linen.PReLU()),
    "attention": (nn.MultiheadAttention(4, 2, **ONE_WAY), linen.MultiHeadAttention(2)),
    "LSTMCell": (nn.LSTM(4, 4, **ONE_WAY), linen.RNN(linen.LSTMCell(4))),
    "OptimizedLSTMCell": (nn.LSTM(4, 4, **ONE_WAY), linen.RNN(linen.OptimizedLSTMCell(4))),
    "GRUCell": (nn.GRU(4, 4, **ONE_WAY), linen.RNN(linen.GRUCell(4))),
    "SimpleCell": (
        nn.RNN(4, 4, **BOTH_WAYS),
        linen.Bidirectional(*(linen.RNN(linen.SimpleCell(4)) for _ in "12")),
    ),
}


@pytest.mark.exhaustive(when=lambda case, way: way != "by name" and case != "attention")
@pytest.mark.parametrize("way", ["by name", "by probe"])
@pytest.mark.parametrize("case", LAYERS)
def test_each_known_layer_computes_as_torchs(case, way, path):
    (old, module), x = LAYERS[case], WORDS if case == "Embed" else X
    old, new = randomised(old, 1), bound(module, x)
    expected = in_torch(old, x)
    probes = [lambda: in_torch(old, x), lambda model: model(x).reshape(expected.shape)]
    in_old, in_new = probes if way == "by probe" else (None, None)
    tlx_optim.save(path, None, old, probe=in_old)
    new = tlx_optim.load(path, None, new, probe=in_new).model
    assert_alike(new(x), expected)
    tlx_optim.save(path, None, new, probe=in_new)
    tlx_optim.load(path, None, randomised(old, 2), probe=in_old)
    assert_alike(new(x), in_torch(old, x))


def test_a_gru_with_a_tensor_for_each_gate_is_exported(tmp_path):
    old, new = bound(linen.RNN(linen.GRUCell(4)), X), nn.GRU(4, 4, batch_first=True)
    tlx_optim.export(tmp_path / "gru.pt", old)
    new.load_state_dict(torch.load(tmp_path / "gru.pt"))
    assert_alike(old(X), in_torch(new))


def test_settings_are_compared(path):
    tlx_optim.save(path, None, nn.Conv1d(4, 4, 3))
    advice = refused("padding is", tlx_optim.load, path, None, bound(linen.Conv(4, 3), X))
    assert advice == {"allow": ["padding"]}


class Compact(linen.Module):
    init_kernel: object = linen.initializers.lecun_normal()

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Dense(4, kernel_init=self.init_kernel, name="first")(x)
        x = linen.BatchNorm(not train, momentum=0.9, name="norm")(x)
        return linen.Dense(2, name="last")(linen.relu(x))


class SetUp(linen.Module):
    def setup(self):
        self.first, self.last = linen.Dense(4), linen.Dense(2)
        self.norm = linen.BatchNorm(True, momentum=0.9)

    def __call__(self, x):
        return self.last(linen.relu(self.norm(self.first(x))))


class InTorch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.norm(self.first(x).mT).mT.relu())


@pytest.fixture
def old(path):
    model = randomised(InTorch(), 1).eval()
    tlx_optim.save(path, None, model, probe=lambda: in_torch(model))
    return model


def test_the_layers_of_setup_are_known_without_a_call(old, path, tmp_path):
    torch.save(old.state_dict(), theirs := tmp_path / "theirs.pt")
    new = tlx_optim.load(theirs, None, bound(SetUp(), X), source="torch").model
    assert_alike(new(X), in_torch(old))
    new = tlx_optim.load(path, None, bound(SetUp(), X)).model
    assert_alike(new(X), in_torch(old))
    tlx_optim.export(tmp_path / "back.pt", new)
    (again := InTorch().eval()).load_state_dict(torch.load(tmp_path / "back.pt"), strict=False)
    assert_alike(new(X), in_torch(again))


def test_a_compact_module_needs_a_call_to_cross(old, path, tmp_path):
    new = bound(Compact(), X)
    refused(r"\(module.bind\(variables\), lambda", tlx_optim.load, path, None, new)
    refused("only when it is called", tlx_optim.export, tmp_path / "back.pt", new)
    abstract = Compact().bind(shapes_of(Compact(), X))
    assert_alike(tlx_optim.load(path, None, (abstract, run)).model(X), in_torch(old))
    with pytest.raises(ValueError, match="no values"):
        tlx_optim.load(path, None, abstract, probe=run)


@pytest.mark.parametrize("saved", ["bound", "called", "tree"])
@pytest.mark.parametrize("loaded", ["bound", "called", "tree"])
def test_within_linen_any_form_loads_what_another_saved(saved, loaded, path):
    module = type("Outer", (linen.Module,), {"__call__": linen.compact(lambda _, x: inner(x))})()

    def inner(x):
        return linen.Dense(4)(linen.MultiHeadAttention(2)(x))

    def form(name, model):
        return {"bound": model, "called": (model, run), "tree": model.variables["params"]}[name]

    old, new = bound(module, X), bound(module, X, seed=1)
    tlx_optim.save(path, None, form(saved, old))
    np.testing.assert_equal(
        arrays_of(tlx_optim.load(path, None, form(loaded, new)).model), arrays_of(old)
    )


def test_frozen_dicts_boxes_and_what_bind_got_are_kept(old, path):
    module = Compact(linen.with_partitioning(linen.initializers.zeros, (None, "model")))
    variables = flax.core.freeze(filled(shapes_of(module, X)) | {"cache": {"n": jnp.ones(())}})
    new = module.bind(variables, rngs={"dropout": jax.random.key(3)}, mutable=["batch_stats"])
    loaded = tlx_optim.load(path, None, new, probe=run).model
    assert_alike(loaded(X), in_torch(old))
    assert jax.tree.structure(loaded.variables) == jax.tree.structure(new.variables)
    assert loaded.is_mutable_collection("batch_stats")
    assert loaded.make_rng("dropout") == new.make_rng("dropout")
    with pytest.raises(ValueError, match=r"FrozenDict.*module.bind\(variables\)"):
        tlx_optim.load(path, None, variables["params"])


@pytest.mark.exhaustive
def test_a_probe_in_training_leaves_the_statistics_as_they_were(path):
    old, new = randomised(InTorch(), 1), bound(Compact(), X)
    tlx_optim.save(path, None, old, probe=lambda: in_torch(old).square().mean())

    def probe(model):
        output, _ = Compact().apply(model.variables, X, train=True, mutable="batch_stats")
        return (output**2).mean()

    report = tlx_optim.load(path, None, new, probe=probe)
    assert "and so do their gradients" in str(report)
    assert_alike(report.model(X), in_torch(old.eval()))


def test_what_is_no_model_or_no_probe_is_refused_with_the_remedy(old, path):
    module, model = Compact(), bound(Compact(), X)
    for wrong in module, (module, model.variables), (model, X):
        with pytest.raises(TypeError, match=r"pass module.bind\(variables\)"):
            tlx_optim.load(path, None, wrong)
    with pytest.raises(TypeError, match=r"lambda model: model\(x\)"):
        tlx_optim.load(path, None, model, probe=lambda: model(X))
    before = arrays_of(model)
    refused(
        "the model that it is given", tlx_optim.load, path, None, model, probe=lambda _: model(X)
    )
    np.testing.assert_equal(arrays_of(model), before)


def test_a_layer_under_spectral_norm_is_not_taken_for_a_plain_one(path):
    module = linen.SpectralNorm(linen.Dense(4))
    model = module.bind(
        jax.eval_shape(lambda: module.init(jax.random.key(0), X, update_stats=False))
    )
    tlx_optim.save(path, None, nn.Linear(4, 4))
    with pytest.raises(ValueError, match="has no value for"):
        tlx_optim.load(path, None, (model, lambda model: model(X, update_stats=False)))


@pytest.mark.exhaustive(when=lambda boxed: not boxed)
@pytest.mark.parametrize("boxed", [False, True])
def test_a_train_state_resumes(boxed, path):
    init = linen.initializers.zeros
    module = Compact(linen.with_partitioning(init, (None, "model")) if boxed else init)
    variables = filled(shapes_of(module, X))

    def start(seed):
        tx = tlx_optim.to_native(tlx_optim.Muon(0.1, backend="jax"))
        params = filled(shapes_of(module, X), seed)["params"]
        return TrainState.create(apply_fn=module.apply, params=params, tx=tx)

    def step(state):
        return state.apply_gradients(grads=variables["params"])

    whole = step(start(1))
    tlx_optim.save(path, whole, module.bind(variables | {"params": whole.params}), probe=run)
    resumed = start(2)
    model = tlx_optim.load(path, resumed, module.bind(variables)).model
    resumed = resumed.replace(params=model.variables["params"])
    np.testing.assert_equal(arrays_of(step(resumed).params), arrays_of(step(whole).params))

    tlx_optim.save(path, whole, whole.params)
    tlx_optim.load(path, resumed := start(2), resumed.params)  # A tree of dicts is written.
    np.testing.assert_equal(arrays_of(step(resumed).params), arrays_of(step(whole).params))


class Experts(linen.Module):
    @linen.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
        experts = linen.vmap(linen.Dense, in_axes=None, axis_size=3, **axes)
        return jnp.einsum("e...,e->...", jnp.tanh(experts(6, name="experts")(x)), jnp.arange(1, 4))


class TorchExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 6) for _ in range(3))

    def forward(self, x):
        return sum(share * expert(x).tanh() for share, expert in enumerate(self.experts, 1))


@pytest.mark.exhaustive
def test_layers_under_vmap_are_a_stack_along_any_axis(path):
    old, new = randomised(TorchExperts(), 1), bound(Experts(), X)
    opt = tlx_optim.Muon(0.1, params=old)
    tlx_optim.save(path, opt, old, probe=lambda: in_torch(old))
    tx = tlx_optim.to_native(tlx_optim.Muon(0.1, params=(new, run)))
    state = tx.init(new.variables)
    variables = tlx_optim.load(path, (tx, state), new, probe=run).model.variables
    opt.step(in_torch(old).sum())
    grads = jax.grad(lambda variables: Experts().apply(variables, X).sum())(variables)
    variables = optax.apply_updates(variables, tx.update(grads, state, variables)[0])
    assert_alike(Experts().apply(variables, X), in_torch(old))


class OnePlus(linen.Module):
    def setup(self):
        self.gain = 1 + self.param("offset", linen.initializers.zeros, (4,))

    def __call__(self, x):
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.gain


def test_a_probe_follows_what_setup_computes_from_a_weight(path):
    old = randomised(nn.Sequential(nn.RMSNorm(4, 1e-6), nn.Linear(4, 4), nn.RMSNorm(4, 1e-6)), 1)
    tlx_optim.save(path, None, old, probe=lambda: in_torch(old))
    new = bound(linen.Sequential([OnePlus(), linen.Dense(4), OnePlus()]), X)
    assert_alike(tlx_optim.load(path, None, new, probe=run).model(X), in_torch(old))


def test_muon_sees_the_same_in_each_form():
    model, seen = bound(Compact(), X), set()
    for params in model, (model, run), model.variables["params"]:
        tx = tlx_optim.to_native(tlx_optim.Muon(params=params))
        tx.init({"params": model.variables["params"]})
        seen.add(frozenset(tx.wrapped.explain().splitlines()))
    assert len(seen) == 1
    assert any(line.split() == ["last.kernel", "Muon", "(2,", "4)"] for line in seen.pop())


def test_another_model_in_the_probe_is_not_taken_for_this_one(path):
    judge = bound(linen.Sequential([linen.Conv(3, 2)]), X)
    new = bound(linen.Sequential([linen.Dense(4)]), X)
    tlx_optim.save(path, None, new, probe=lambda model: judge(model(X)))
    tlx_optim.load(path, None, old := nn.Linear(4, 4))
    assert_alike(new(X), in_torch(old))


def test_a_model_crosses_to_nnx(old, path):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
    new = nnx.Sequential(*layers, nnx.relu, nnx.Linear(4, 2, rngs=rngs))
    tlx_optim.save(path, None, tlx_optim.load(path, None, bound(SetUp(), X)).model, probe=run)
    assert tlx_optim.load(path, None, new, probe=lambda: new(X)).model is new
    assert_alike(new(X), in_torch(old))


@pytest.mark.exhaustive
def test_boxes_shard_an_abstract_model_and_a_probe_sees_through_them(tmp_path):
    python(
        f"""
import jax, numpy as np, torch, tlx_optim
from flax import linen
jax.config.update("jax_num_cpu_devices", 2)
init = linen.with_partitioning(linen.initializers.zeros, (None, "model"))
class Tied(linen.Module):
    def setup(self):
        self.words = linen.Embed(6, 4, embedding_init=init)
        self.mix = linen.Dense(4, kernel_init=init)
    def __call__(self, ids):
        return self.words.attend(self.mix(self.words(ids)))
ids, path = np.array([[1, 4, 2]]), {str(tmp_path / "f")!r}
old = torch.nn.ModuleDict(dict(words=torch.nn.Embedding(6, 4), mix=torch.nn.Linear(4, 4)))
run = lambda: old.mix(old.words(torch.tensor(ids))) @ old.words.weight.T
tlx_optim.save(path, None, old, probe=run)
with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
    shapes = jax.eval_shape(Tied().init, jax.random.key(0), ids)
    new = tlx_optim.load(path, None, Tied().bind(shapes)).model
    assert new.variables["params"]["mix"]["kernel"].value.sharding.spec == jax.P(None, "model")
    zeros = Tied().bind(jax.tree.map(lambda x: x * 0, new.variables))
    new = tlx_optim.load(path, None, zeros, probe=lambda model: model(ids)).model
    assert new.variables["params"]["mix"]["kernel"].value.sharding.spec == jax.P(None, "model")
    np.testing.assert_allclose(new(ids), run().detach(), atol=1e-5)
"""
    )
