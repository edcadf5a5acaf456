"""Flax's msgpack files and Orbax's folders, as their own libraries write them."""

import asyncio
import json
import os
import shutil
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from safetensors.numpy import save_file
from torch import nn

import tlx_optim
from tests.helpers.files_kit import IDS, output, randomised
from tests.helpers.support import python
from tlx_optim.cli.command import main
from tlx_optim.port.formats import orbax

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 5, 4)).astype("float32")


def noise(*shape):
    return RNG.normal(size=shape).astype("float32")


def dense(inputs=4, outputs=4):
    return {"kernel": noise(inputs, outputs), "bias": noise(outputs)}


def as_msgpack(path, tree):
    path.write_bytes(serialization.to_bytes(tree))
    return path


def as_orbax(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


each_format = pytest.mark.parametrize("write", [as_msgpack, as_orbax])


class InLinen(linen.Module):
    """Its `mix` and its convolution's kernel have no axis that a shape tells from another."""

    @linen.compact
    def __call__(self, ids):
        x = linen.LayerNorm(1e-5, name="norm")(linen.Embed(8, 8, name="words")(ids))
        for name in "first", "second":
            x = linen.MultiHeadAttention(2, name=name)(x)
        x = linen.Conv(8, (3,), padding="VALID", name="conv")(x)
        x = linen.BatchNorm(True, name="bn")(x)[:, -1]
        return linen.Dense(3, name="head")(linen.Dense(8, name="mix")(x))


class InTorch(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(8, 8), nn.LayerNorm(8)
        self.first, self.second = (nn.MultiheadAttention(8, 2, batch_first=True) for _ in "12")
        self.conv, self.bn = nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8).eval()
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, ids):
        x = self.norm(self.words(torch.tensor(ids)))
        for attention in self.first, self.second:
            x = attention(x, x, x)[0]
        return self.head(self.mix(self.bn(self.conv(x.mT))[..., -1])).detach()


class InNnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.words, self.norm = (
            nnx.Embed(8, 8, rngs=rngs),
            nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs),
        )
        self.first = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.second = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.conv = nnx.Conv(8, 8, 3, padding="VALID", rngs=rngs)
        self.bn = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
        self.mix, self.head = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, ids):
        x = self.second(self.first(self.norm(self.words(ids))))
        return self.head(self.mix(self.bn(self.conv(x))[:, -1]))


def in_keras():
    import keras
    from keras import layers

    ids = keras.Input((5,), dtype="int64")
    x = layers.LayerNormalization(epsilon=1e-5, name="norm")(
        layers.Embedding(8, 8, name="words")(ids)
    )
    for name in "first", "second":
        x = layers.MultiHeadAttention(2, 4, name=name)(x, x)
    x = layers.BatchNormalization(epsilon=1e-5, name="bn")(layers.Conv1D(8, 3, name="conv")(x))
    return keras.Model(ids, layers.Dense(3, name="head")(layers.Dense(8, name="mix")(x[:, -1])))


def in_paddle():
    import paddle
    from paddle import nn

    class InPaddle(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.norm = nn.Embedding(8, 8), nn.LayerNorm(8)
            self.first, self.second = nn.MultiHeadAttention(8, 2), nn.MultiHeadAttention(8, 2)
            self.conv, self.bn = nn.Conv1D(8, 8, 3), nn.BatchNorm1D(8, use_global_stats=True)
            self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, ids):
            x = self.second(self.first(self.norm(self.words(paddle.to_tensor(ids)))))
            return self.head(self.mix(self.bn(self.conv(x.transpose([0, 2, 1])))[..., -1]))

    return InPaddle()


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(InLinen().init, jax.random.key(0), IDS)
    tree = jax.tree.map(lambda x: noise(*x.shape) / 2, shapes)
    tree["batch_stats"]["bn"]["var"] = 1 + abs(noise(8))
    return tree


@pytest.fixture(scope="module")
def expected(variables):
    return np.asarray(jax.jit(InLinen().apply)(variables, IDS))


@pytest.mark.parametrize("build", [InTorch, InNnx, in_keras, in_paddle])
def test_linens_variables_load_into_each_framework(build, variables, expected, tmp_path):
    for write in as_msgpack, as_orbax:
        model = randomised(build(), 1)
        tlx_optim.load(write(tmp_path / write.__name__, variables), None, model)
        np.testing.assert_allclose(np.asarray(model(IDS)), expected, atol=1e-4)


@each_format
def test_a_plain_tree_gets_its_own_collections(write, variables, tmp_path):
    path = write(tmp_path / "saved", {"model": variables, "step": 3})
    tree = jax.tree.map(jnp.zeros_like, variables)
    with pytest.warns(UserWarning, match="and not 'step'"):
        tlx_optim.load(path, None, tree)
    jax.tree.map(np.testing.assert_array_equal, tree, variables)


class WithStatistics(TrainState):
    batch_stats: dict


@each_format
def test_a_train_state_gives_its_weights_and_names_the_rest(write, variables, expected, tmp_path):
    state = WithStatistics.create(apply_fn=None, tx=optax.adam(0.1), **variables)
    path, model = write(tmp_path / "saved", state), InTorch()
    with pytest.raises(ValueError, match="no optimizer of ours. Pass optimizer=None"):
        tlx_optim.load(path, tlx_optim.Adam(), model)
    with pytest.warns(UserWarning, match="only the model's weights.*'opt_state'"):
        tlx_optim.load(path, None, model)
    np.testing.assert_allclose(output(model), expected, atol=1e-4)


def keys_of(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    return sorted(x["name"] for x in shown["tensors"]), " ".join(shown["notes"])


FC = {"fc": {"kernel": noise(4, 2)}}


@pytest.mark.parametrize(
    ("tree", "keys", "left"),
    [
        ({"model": FC, "lm_head": FC["fc"]}, ["lm_head.kernel", "model.fc.kernel"], ""),
        ({"upscaler": FC["fc"], "scale": np.float32(2)}, ["scale", "upscaler.kernel"], ""),
        ({"model": FC, "optimizer": {"mu": FC}, "loss": np.float32(1)}, ["fc.kernel"], "'loss'"),
        ({"params": {"params": FC}, "opt_state": {"params": FC}}, ["fc.kernel"], "'opt_state'"),
        ({"params": FC, "cache": {"fc": {"k": noise(2)}}}, ["fc.kernel"], "'cache'"),
        ({"params": FC, "constants": {"fc": {"u": noise(2)}}}, ["fc.kernel", "fc.u"], ""),
        ({"state": {"params": FC}, "data": [noise(2)], "name": "x"}, ["fc.kernel"], "'data'"),
        ({"fc": {"kernel": {"value": noise(4, 2)}}}, ["fc.kernel"], ""),
    ],
)
def test_what_counts_as_the_model(tree, keys, left, tmp_path, capsys):
    found, notes = keys_of(as_msgpack(tmp_path / "saved", tree), capsys)
    assert found == keys
    assert left in notes if left else "only the model's" not in notes


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"params": FC, "ema_params": FC}, "several sets of weights, 'params', 'ema_params'"),
        ({"g": {"params": FC}, "d": {"params": FC}}, "several sets of weights"),
        ({"opt_state": FC, "step": 1}, "no weights of a model, only 'opt_state', 'step'"),
        ({"a.b": noise(1), "a": {"b": noise(1)}}, "two of its tensors are named 'a.b'"),
        ({"w": np.zeros(2, jnp.float8_e4m3fn)}, "float8"),
    ],
)
def test_a_tree_with_no_one_model_is_refused(tree, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tlx_optim.load(as_msgpack(tmp_path / "saved", tree), None, nn.Linear(4, 2))


def assert_holds(layer, saved):
    np.testing.assert_array_equal(layer.weight.detach().float().T, np.float32(saved["kernel"]))


def test_chunks_and_bfloat16_in_a_hubs_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 8)
    saved = jax.tree.map(lambda x: x.astype(jnp.bfloat16), dense())
    path = as_msgpack(tmp_path / "flax_model.msgpack", {"fc": saved})
    assert b"chunked" in path.read_bytes()
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    model = nn.ModuleDict({"fc": nn.Linear(4, 4)})
    tlx_optim.load(tmp_path, None, model)
    assert_holds(model["fc"], saved)


def test_a_hubs_shards(tmp_path):
    saved = {"a": dense(), "b": dense()}
    shards = {name: f"flax_model-0000{i}-of-00002.msgpack" for i, name in enumerate(saved, 1)}
    for name, shard in shards.items():
        as_msgpack(tmp_path / shard, {name: saved[name]})
    places = {f"{name}/{key}": shards[name] for name in saved for key in saved[name]}
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": places}))
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in saved})
    tlx_optim.load(tmp_path, None, model)
    for name in saved:
        assert_holds(model[name], saved[name])


def test_gpt2s_kernels_are_the_other_way_round(tmp_path):
    saved = {
        "c_attn": {"kernel": noise(12, 4), "bias": noise(12)},
        "c_proj": dense(),
        "fc": dense(),
    }
    model = nn.ModuleDict({name: nn.Linear(4, len(x["bias"])) for name, x in saved.items()})
    tlx_optim.load(as_msgpack(tmp_path / "saved", saved), None, model)
    np.testing.assert_array_equal(model["c_proj"].weight.detach(), saved["c_proj"]["kernel"])
    assert_holds(model["fc"], saved["fc"])


@pytest.mark.parametrize(("outputs", "transpose_kernel"), [(3, False), (3, True), (4, False)])
def test_a_transposed_convolution(outputs, transpose_kernel, tmp_path):
    old = linen.ConvTranspose(outputs, (3,), padding="VALID", transpose_kernel=transpose_kernel)
    saved = dense(1, outputs) | {
        "kernel": noise(3, *(4, outputs)[:: -1 if transpose_kernel else 1])
    }
    path, new = as_msgpack(tmp_path / "saved", saved), nn.ConvTranspose1d(4, outputs, 3)
    if outputs == 4:
        with pytest.raises(ValueError, match="does not show its transpose_kernel"):
            tlx_optim.load(path, None, new)
    tlx_optim.load(path, None, new, allow=["layout"] if outputs == 4 else [])
    found = new(torch.tensor(X).mT).mT.detach()
    np.testing.assert_allclose(found, old.apply({"params": saved}, X), atol=1e-5)


def test_an_rms_norm_may_be_gemmas(tmp_path):
    saved, model = {"norm": {"scale": noise(4)}}, nn.ModuleDict({"norm": nn.RMSNorm(4)})
    with pytest.raises(ValueError, match="1 \\+ weight"):
        tlx_optim.load(as_msgpack(tmp_path / "saved", saved), None, model)
    tlx_optim.load(tmp_path / "saved", None, model, allow=["layer_type"])
    np.testing.assert_array_equal(model["norm"].weight.detach(), saved["norm"]["scale"])


def test_a_flatten_must_be_declared(tmp_path):
    saved = {"conv": {"kernel": noise(3, 3, 3, 2), "bias": noise(2)}, "fc": dense(8, 5)}
    model = nn.ModuleDict({"conv": nn.Conv2d(3, 2, 3), "fc": nn.Linear(8, 5)})
    with pytest.raises(ValueError, match="after_flatten"):
        tlx_optim.load(as_msgpack(tmp_path / "saved", saved), None, model)


@pytest.mark.parametrize(
    ("cell", "theirs"), [(nnx.LSTMCell, nn.LSTM), (nnx.GRUCell, nn.GRU)], ids=["lstm", "gru"]
)
def test_nnx_state_with_its_random_keys(cell, theirs, tmp_path):
    def build(seed):
        rnns = (nnx.RNN(cell(4, 4, rngs=nnx.Rngs(seed))) for _ in "12")
        return randomised(nnx.Dict(rnn=nnx.Bidirectional(*rnns)), seed)

    old, same = build(0), build(1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(old))
    other = nn.ModuleDict({"rnn": theirs(4, 4, batch_first=True, bidirectional=True)})
    for model in same, other:
        with pytest.warns(UserWarning, match="and not .*rngs"):
            tlx_optim.load(tmp_path / "saved", None, model)
    jax.tree.map(np.testing.assert_array_equal, *(nnx.state(x, nnx.Param) for x in (old, same)))
    found = other["rnn"](torch.tensor(X))[0].detach()
    np.testing.assert_allclose(found, old["rnn"](X), atol=1e-5)


def test_a_model_of_linen_takes_its_variables(variables, expected, tmp_path):
    model = InLinen().bind(jax.tree.map(jnp.zeros_like, variables))
    report = tlx_optim.load(as_orbax(tmp_path / "saved", variables), None, model)
    np.testing.assert_allclose(jax.jit(lambda: report.model(IDS))(), expected, atol=1e-5)


def test_equinox_takes_its_own_tree_and_flaxs(tmp_path):
    old, new = (eqx.nn.Linear(4, 4, key=jax.random.key(seed)) for seed in (0, 1))
    path, saved = as_orbax(tmp_path / "own", old), dense()
    assert eqx.tree_equal(tlx_optim.load(path, None, new).model, old)
    with pytest.raises(ValueError, match="the layout of the file's 'weight'.* is unknown"):
        tlx_optim.load(path, None, nn.Linear(4, 4))
    report = tlx_optim.load(as_msgpack(tmp_path / "flax", saved), None, new)
    np.testing.assert_array_equal(report.model.weight.T, saved["kernel"])


@pytest.mark.parametrize(
    ("cell", "theirs"),
    [(linen.OptimizedLSTMCell, nn.LSTM), (linen.GRUCell, nn.GRU), (linen.SimpleCell, nn.RNN)],
)
def test_linens_recurrent_cells(cell, theirs, tmp_path):
    old, new = linen.RNN(cell(4)), theirs(4, 4, batch_first=True)
    saved = jax.tree.map(lambda x: noise(*x.shape), jax.eval_shape(old.init, jax.random.key(0), X))
    tlx_optim.load(as_msgpack(tmp_path / "saved", saved), None, new)
    np.testing.assert_allclose(new(torch.tensor(X))[0].detach(), old.apply(saved, X), atol=1e-5)


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}])
def test_orbaxs_ways_to_store_an_array_at_a_time_in_a_notebook(options, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax, "_MOST_KEPT", 0)
    saved, model = jax.tree.map(jnp.bfloat16, dense()), nn.Linear(4, 4)
    path = as_orbax(tmp_path / "saved", saved, **options)

    async def cell():
        tlx_optim.load(os.path.relpath(path), None, model)

    asyncio.run(cell())
    assert_holds(model, saved)


def test_arrays_that_were_sharded_over_devices_that_are_not_here(tmp_path):
    python(
        f"""
import jax, numpy as np, orbax.checkpoint as ocp
jax.config.update("jax_num_cpu_devices", {jax.device_count() * 2})
sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
kernel = jax.device_put(np.arange(1024, dtype="float32").reshape(32, 32), sharding)
ocp.PyTreeCheckpointer().save({str(tmp_path / "saved")!r}, {{"kernel": kernel}})
"""
    )
    model = nn.Linear(32, 32, bias=False)
    tlx_optim.load(tmp_path / "saved", None, model)
    assert_holds(model, {"kernel": np.arange(1024).reshape(32, 32)})


def test_a_managers_root_its_steps_and_their_items(tmp_path):
    saved, model = {2: dense(), 10: dense(), 11: dense()}, nn.Linear(4, 4)
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, tree in saved.items():
            items = {"params": ocp.args.StandardSave(tree), "notes": ocp.args.JsonSave({"a": 1})}
            manager.save(step, args=ocp.args.Composite(**items))
    unfinished = (tmp_path / "11").rename(tmp_path / "11.orbax-checkpoint-tmp")
    with pytest.warns(UserWarning, match="'notes'"):
        with pytest.warns(UserWarning, match="the latest finished one was read: '10'"):
            tlx_optim.load(tmp_path, None, model)
        assert_holds(model, saved[10])
        tlx_optim.load(tmp_path / "2", None, model)
        assert_holds(model, saved[2])
    tlx_optim.load(tmp_path / "10" / "params", None, model)
    assert_holds(model, saved[10])
    for step in "2", "10":
        shutil.rmtree(tmp_path / step)
    for path in unfinished, unfinished / "params", tmp_path:
        with pytest.raises(ValueError, match="Orbax has not finished"):
            tlx_optim.load(path, None, model)


def test_a_folder_of_flaxs_older_checkpoints(tmp_path):
    saved, model = dense(), nn.Linear(4, 4)
    as_msgpack(tmp_path / "checkpoint_9", dense())
    as_msgpack(tmp_path / "checkpoint_10", saved)
    with pytest.warns(UserWarning, match="was read: 'checkpoint_10'"):
        tlx_optim.load(tmp_path, None, model)
    assert_holds(model, saved)
    as_msgpack(tmp_path / "best_3", saved)
    with pytest.raises(ValueError, match="several runs"):
        tlx_optim.load(tmp_path, None, model)


def test_safetensors_with_flaxs_layouts(tmp_path):
    saved = dense()
    for metadata, source in ({"format": "flax"}, None), (None, "flax"):
        save_file(saved, tmp_path / "saved.safetensors", metadata)
        model = nn.Linear(4, 4)
        tlx_optim.load(tmp_path / "saved.safetensors", None, model, source=source)
        assert_holds(model, saved)


def test_the_commands_and_a_mapping(variables, expected, tmp_path, capsys):
    folder, file = as_orbax(tmp_path / "a", variables), as_msgpack(tmp_path / "b", variables)
    assert main(["diff", str(folder), str(file)]) == 0
    other = as_msgpack(tmp_path / "c", jax.tree.map(np.negative, variables))
    assert main(["diff", str(folder), str(other)]) == 1
    convert = ["convert", str(folder), str(tmp_path / "out.pt")]
    assert main(convert) == 2
    assert "taken for plain 1-D convolutions" in capsys.readouterr().err
    assert main([*convert, "--allow", "layout"]) == 0
    converted, replayed = InTorch(), InTorch()
    converted.load_state_dict(torch.load(tmp_path / "out.pt"))
    tlx_optim.load(folder, None, replayed, mapping=tlx_optim.load(file, None, InTorch()).mapping)
    for model in converted, replayed:
        np.testing.assert_allclose(output(model), expected, atol=1e-4)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "a lost chunk": (lambda x: (x / "kernel/0.0").unlink(), "damaged"),
    "a cut chunk": (lambda x: os.truncate(x / "kernel/0.0", 9), "damaged"),
    "cut metadata": (lambda x: os.truncate(x / "_METADATA", 40), "damaged"),
    "a huge shape": (
        lambda x: edit(x / "kernel/.zarray", '"shape":[4,4]', '"shape":[4,4000000000]'),
        "has a limit of",
    ),
    "a way out": (
        lambda x: edit(x / "_METADATA", '"key": "kernel"', '"key": "../saved/kernel"'),
        "not in the folder",
    ),
    "a pipe": (lambda x: os.mkfifo(x / "pipe"), "not a plain file"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_folder_leaves_the_model_as_it_was(name, tmp_path, capsys):
    damage, message = DAMAGE[name]
    path, model = as_orbax(tmp_path / "saved", dense(), use_ocdbt=False), nn.Linear(4, 4)
    before = model.bias.detach().clone()
    damage(path)
    with pytest.raises(ValueError, match=message):
        tlx_optim.load(path, None, model)
    assert torch.equal(model.bias, before)
    if "chunk" in name:  # `inspect` reads no array.
        found, notes = keys_of(path, capsys)
        assert found == ["bias", "kernel"] and "values were not read" in notes


@pytest.mark.parametrize(
    "data",
    [
        serialization.to_bytes(FC)[:-5],
        serialization.to_bytes(FC).replace(b"\x92\x04\x02", b"\x92\x04\x7f"),
        serialization.to_bytes(FC).replace(b"float32", b"object_"),
        b"\x81\xa1a" * 500 + b"\x01",
        b"\x81\xa1a" * 100_000,
        b"\xdf\xff\xff\xff\xff\xa1a\x01",
    ],
    ids=["cut", "shape", "objects", "deep", "deeper", "long"],
)
def test_a_damaged_msgpack_file(data, tmp_path):
    (tmp_path / "saved").write_bytes(data)
    with pytest.raises(ValueError, match="damaged|nested"):
        tlx_optim.load(tmp_path / "saved", None, nn.Linear(4, 2, bias=False))


@pytest.mark.parametrize(
    ("write", "module", "package"),
    [
        (as_msgpack, "flax.serialization", "flax"),
        (as_orbax, "orbax.checkpoint", "orbax-checkpoint"),
    ],
)
def test_a_missing_library_is_named(write, module, package, tmp_path, monkeypatch):
    path = write(tmp_path / "saved", dense())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=f"pip install {package}"):
        tlx_optim.load(path, None, nn.Linear(4, 4))
