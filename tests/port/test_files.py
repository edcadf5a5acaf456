"""`load` from files that each framework's own saver wrote."""

import json
import warnings
from collections import OrderedDict

import h5py
import keras
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tlx_optim
from tests.helpers.files_kit import framework_save, output, randomised, weights, zoo
from tests.helpers.support import python
from tlx_optim.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
FILES = {
    "a.pt": "torch",
    "old.bin": "torch",
    "a.safetensors": "torch",
    "a.pdparams": "paddle",
    "a.ckpt": "mindspore",
    "ms.safetensors": "mindspore",
    "a.weights.h5": "tensorflow",
    "a.keras": "tensorflow",
}
X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    models = {framework: zoo(framework, seed=1) for framework in dict.fromkeys(FILES.values())}
    outputs = {framework: output(model) for framework, model in models.items()}
    return {x: (framework_save(y, models[y], folder / x), outputs[y]) for x, y in FILES.items()}


@pytest.fixture
def paddle():
    import paddle

    return paddle


def load(path, model, *warned, **options):
    """Each of `warned` is in a warning, and there is no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tlx_optim.load(path, None, model, **options)
    texts = [str(x.message) for x in caught if x.category is UserWarning]
    texts = [text for text in texts if "two biases" not in text]
    assert [any(x in text for x in warned) for text in texts] == [True] * len(warned), texts
    return model


def assert_close(found, expected):
    found, expected = (x.detach() if isinstance(x, torch.Tensor) else x for x in (found, expected))
    np.testing.assert_allclose(np.array(found), np.array(expected), rtol=1e-4, atol=1e-5)


def _is_quick(name, target):
    return name == "a.safetensors" or (FILES[name] == target and name.startswith("a."))


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(seed):
    return randomised(named(a=nn.Linear(4, 5), b=nn.Linear(5, 5)), seed)


@pytest.mark.exhaustive(when=lambda name, target: target != "torch" and not _is_quick(name, target))
@pytest.mark.parametrize("target", ["torch", "paddle", "mindspore", "tensorflow"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_into_every_framework(name, target, files):
    path, expected = files[name]
    assert_close(output(load(path, zoo(target, seed=2))), expected)


@pytest.mark.parametrize("name", FILES)
def test_inspect(name, files, capsys):
    assert main(["inspect", str(files[name][0]), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["framework"], found["format_version"]) == (FILES[name], None)
    assert {"dense", "conv", "batch_norm", "lstm", "gru"} < {x["kind"] for x in found["tensors"]}


def test_the_content_tells_the_format(files, tmp_path):
    for name, other in [("a.pt", "x.safetensors"), ("a.keras", "x.pt"), ("a.ckpt", "x")]:
        (tmp_path / other).write_bytes(files[name][0].read_bytes())
        assert_close(output(load(tmp_path / other, zoo("torch", seed=2))), files[name][1])


def test_unnamed_keras_layers_keep_their_order(tmp_path):
    model, name = zoo("tensorflow", seed=1, named=False), "a.weights.h5"
    framework_save("tensorflow", model, tmp_path / name)
    assert_close(output(load(tmp_path / name, zoo("tensorflow", 2, named=False))), output(model))
    assert_close(output(load(tmp_path / name, zoo("torch", 2), allow=["order"])), output(model))


def test_keras_layers_go_by_the_names_that_they_were_given(tmp_path):
    def build(seed, *names):
        dense = (keras.layers.Dense(4, name=name) for name in names)
        return randomised(keras.Sequential([keras.Input((4,)), *dense]), seed)

    (first := build(1, "up", "gate")).save_weights(tmp_path / "a.weights.h5")
    second = load(tmp_path / "a.weights.h5", build(2, "gate", "up"))
    assert_close(second.get_layer("up").kernel, first.get_layer("up").kernel)


def test_a_file_of_keras_before_3_6_has_no_names(tmp_path):
    stack = [keras.layers.Dense(5, name="a"), keras.layers.Dense(5, name="b")]
    saved = randomised(keras.Sequential([keras.Input((4,)), *stack]), 1)
    saved.save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5", "r+") as file:
        file.visititems(lambda _, member: member.attrs.clear())
    model = load(tmp_path / "a.weights.h5", mlp(2), "read by position")
    assert_close(model(torch.tensor(X)), saved(X))


def test_unnamed_keras_lookalikes_that_were_made_in_another_order(tmp_path):
    def build(step):
        x, lookalikes = keras.Input((4,)), [keras.layers.Dense(4) for _ in range(2)]
        return keras.Model(
            x, keras.layers.Add()([counterpart(x) for counterpart in lookalikes[::step]])
        )

    for saved in (1, -1):
        build(saved).save_weights(tmp_path / "a.weights.h5")
        load(tmp_path / "a.weights.h5", build(saved))
        with pytest.raises(ValueError, match="made in another order"):
            load(tmp_path / "a.weights.h5", build(-saved))


def test_a_keras_subclass_with_variables_and_a_metric_of_its_own(tmp_path):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.z, self.a = keras.layers.Dense(4), keras.layers.EinsumDense("ab,bcd->acd", (2, 2))
            self.token, self.mean = self.add_weight((4,)), keras.metrics.Mean()

        def call(self, x):
            return self.a(self.z(x) + self.token)

    first, second = Own(), Own()
    first(X), second(X)
    randomised(first, 1).save_weights(tmp_path / "a.weights.h5")
    assert_close(load(tmp_path / "a.weights.h5", second)(X), first(X))


def test_keras_convolutions_and_a_norm_without_a_scale(tmp_path):
    layers = keras.layers
    stack = [layers.DepthwiseConv2D(2, depth_multiplier=2), layers.Conv2DTranspose(4, 2)]
    stack += [layers.SeparableConv2D(3, 2), layers.BatchNormalization(scale=False)]
    model = randomised(keras.Sequential([keras.Input((4, 4, 2)), *stack]), 1)
    model.save(tmp_path / "a.keras")
    counterpart = nn.Sequential(
        *(nn.Conv2d(2, 4, 2, groups=2), nn.ConvTranspose2d(4, 4, 2)),
        *(nn.Conv2d(4, 4, 2, groups=4, bias=False), nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3, 1e-3)),
    )
    counterpart[4].weight = None
    load(tmp_path / "a.keras", counterpart.eval())
    x = torch.randn(1, 2, 4, 4)
    counterpart[4].weight = nn.Parameter(torch.ones(3))
    assert_close(counterpart(x).permute(0, 2, 3, 1), model(x.permute(0, 2, 3, 1).numpy()))
    model.save_weights(tmp_path / "a.weights.h5")
    counterpart[4].weight = None
    assert "only one of gamma and beta" in str(
        tlx_optim.load(tmp_path / "a.weights.h5", None, counterpart)
    )


@pytest.mark.parametrize("form", ["npz", "npz_dict", "list"])
def test_tensorlayerx(tlx, form, tmp_path):  # noqa: F811
    def build(seed):
        linear = [tlx.nn.Linear(4, in_features=4) for _ in range(2)]
        return randomised(tlx.nn.Sequential(linear), seed)

    model, path = build(1), tmp_path / "a.npz"
    if form == "list":  # As older releases wrote it.
        np.savez(path, params=np.fromiter((x.numpy() for x in model.all_weights), object))
    else:
        model.save_weights(str(path), format=form)
    assert_close(load(path, build(2))(X), model(X))
    counterpart = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if form == "npz_dict":
        assert_close(load(path, counterpart)(torch.tensor(X)), model(X))
    else:
        with pytest.raises(ValueError, match="positions in place of names"):
            load(path, counterpart)


@pytest.mark.parametrize("extension", ["safetensors", "bin"])
def test_shards(extension, tmp_path):
    state, places = mlp(1).state_dict(), {}
    for layer in "ab":
        shard = {key: value for key, value in state.items() if key.startswith(layer)}
        (torch.save if extension == "bin" else save_file)(shard, tmp_path / f"{layer}.{extension}")
        places |= dict.fromkeys(shard, f"{layer}.{extension}")
    index = tmp_path / f"model.{extension}.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    np.testing.assert_equal(weights(load(index, mlp(2))), weights(mlp(1)))
    for place, message in [
        (f"../{tmp_path.name}/a.{extension}", "not in the folder of the index"),
        (f"b.{extension}", "disagree about 'a.bias'"),
        ("c", "its shard 'c' is missing"),
    ]:
        index.write_text(json.dumps({"weight_map": places | {"a.bias": place}}))
        with pytest.raises(ValueError, match=message):
            load(index, mlp(2))


def test_what_training_scripts_put_around_the_weights(paddle, tmp_path):
    model, path = mlp(1), tmp_path / "a.ckpt"
    state, optimizer = model.state_dict(), {"state": {0: {"exp_avg": torch.ones(5)}}}
    counterpart = paddle.nn.Sequential(("a", paddle.nn.Linear(4, 5)), ("b", paddle.nn.Linear(5, 5)))
    rest = {"optimizer": optimizer, "loss": torch.ones(())}
    for saved, *warned in [
        ({"state_dict": state},),
        ({"model": state} | rest, "and not 'optimizer', 'loss'"),
        ({f"module._orig_mod.{key}": value for key, value in state.items()},),
        ({f"bert.{key}": value for key, value in state.items()},),
    ]:
        torch.save(saved, path)
        load(path, randomised(counterpart, 2), *warned, source="torch")
        assert_close(counterpart(paddle.to_tensor(X)), model(torch.tensor(X)))
    load(path, mlp(2), names={"bert.b": "b"})
    paddle.save({"model": counterpart.state_dict(), "epoch": 3}, str(path))
    nested = load(path, named(base=mlp(2)), "and not 'epoch'")
    np.testing.assert_equal(weights(nested), weights(model))


def test_a_mindspore_callbacks_file_has_the_optimizer_too(tmp_path):
    import mindspore

    model = mindspore.nn.Dense(4, 3)
    step = mindspore.nn.TrainOneStepCell(model, mindspore.nn.Adam(model.trainable_params()))
    mindspore.save_checkpoint(step, str(tmp_path / "a.ckpt"), append_dict={"note": "text"})
    counterpart = load(tmp_path / "a.ckpt", nn.Linear(4, 3), "'moment1.weight'")
    np.testing.assert_equal(weights(counterpart), weights(model))


def test_tied_weights(paddle, tmp_path):
    def build(seed, tied=True):
        model = named(words=nn.Embedding(5, 3), head=nn.Linear(3, 5, bias=False))
        if tied:
            model.head.weight = model.words.weight
        return randomised(model, seed)

    [table] = weights(model := build(1))
    torch.save(model.state_dict(), twice := tmp_path / "a.pt")
    save_file({"head.weight": model.head.weight}, once := tmp_path / "b", {"format": "pt"})
    alone = paddle.nn.Sequential(("table", paddle.nn.Embedding(5, 3)))
    for path, counterpart in [(twice, build(2)), (once, build(2)), (twice, build(2, False))]:
        assert all((x == table).all() for x in weights(load(path, counterpart)))
    np.testing.assert_equal(weights(load(twice, alone)), [table])
    torch.save(build(1, tied=False).state_dict(), twice)
    with pytest.raises(ValueError, match="is tied, and the file has different values"):
        load(twice, build(2))


def test_what_older_releases_of_transformers_saved(paddle, tmp_path):
    gamma, beta, mask = torch.randn(4), torch.randn(4), torch.ones(1, 1, 3, 3).tril()
    old = {"LayerNorm.gamma": gamma, "LayerNorm.beta": beta, "attn.bias": mask}
    torch.save(old | {"position_ids": torch.arange(3)[None]}, tmp_path / "a.bin")
    for counterpart in (
        named(LayerNorm=nn.LayerNorm(4)),
        paddle.nn.Sequential(("LayerNorm", paddle.nn.LayerNorm(4))),
    ):
        report = tlx_optim.load(tmp_path / "a.bin", None, load(tmp_path / "a.bin", counterpart))
        assert "buffers, so they were left out: 'attn.bias', 'position_ids'" in str(report)
        np.testing.assert_equal(weights(counterpart), [gamma.numpy(), beta.numpy()])


@pytest.mark.parametrize("names", [("c_fc", "c_proj"), ("a", "b")])
def test_a_square_conv1d_goes_by_the_layers_beside_it(names, tmp_path):
    state = {f"{x}.{role}": torch.randn(5) for x in names for role in ("weight", "bias")}
    first, second = (f"{x}.weight" for x in names)
    state |= {first: torch.randn(4, 5), second: torch.randn(5, 5)}
    torch.save(state, tmp_path / "a.pt")
    counterpart = load(tmp_path / "a.pt", named(**dict(zip(names, mlp(1)))))
    assert_close(counterpart[0].weight, state[first].T)
    assert_close(counterpart[1].weight, state[second].T)


def test_a_square_weight_goes_by_its_name_or_is_refused(paddle, tmp_path, capsys):
    def build(**sizes):
        return paddle.nn.Sequential(*((x, paddle.nn.Linear(*y)) for x, y in sizes.items()))

    path, square = tmp_path / "a.pt", nn.Linear(5, 5)
    torch.save(named(query=square).state_dict(), path)
    (note,) = tlx_optim.load(path, None, counterpart := build(query=(5, 5))).notes
    assert note.endswith("taken for (out, in), as a Linear has it: 'query.weight'")
    assert_close(counterpart.query.weight.numpy(), square.weight.T)
    for command in (["inspect", str(path)], ["convert", str(path), str(tmp_path / "a.pdparams")]):
        assert main(command) == 0 and note in capsys.readouterr().out
    torch.save(named(mix=square).state_dict(), path)
    with pytest.raises(ValueError, match='source="torch" confirms'):
        load(path, build(mix=(5, 5)))
    assert_close(load(path, build(mix=(5, 5)), source="torch").mix.weight.numpy(), square.weight.T)
    conv1d = {"c_fc.weight": torch.randn(5, 6), "c_fc.bias": torch.randn(6)}
    torch.save(named(query=square).state_dict() | conv1d, path)
    with pytest.raises(ValueError, match="as a Linear has it: 'query.weight'"):
        load(path, build(query=(5, 5), c_fc=(5, 6)), source="torch")
    load(path, build(query=(5, 5), c_fc=(5, 6)), skip=["query"])


@pytest.mark.parametrize("name", ["proj", "c_proj"])
@pytest.mark.parametrize("is_conv1d", [True, False])
def test_a_square_conv1d_beside_a_linear_needs_its_layout(name, is_conv1d, paddle, tmp_path):
    from transformers.pytorch_utils import Conv1D

    square = (Conv1D if is_conv1d else nn.Linear)(5, 5)
    model = randomised(named(fc=nn.Linear(4, 5), **{name: square}), 1)
    counterpart = paddle.nn.Sequential(
        ("fc", paddle.nn.Linear(4, 5)), (name, paddle.nn.Linear(5, 5))
    )
    torch.save(model.state_dict(), path := tmp_path / "a.pt")
    for source in (None, "torch"):
        with pytest.raises(ValueError, match=f"Conv1D.*'{name}.weight'.*layouts="):
            load(path, counterpart, source=source)
    layout = tlx_optim.Layout(axes=None if is_conv1d else (1, 0))
    load(path, counterpart, layouts={f"{name}.weight": layout})
    assert_close(counterpart(paddle.to_tensor(X)), model(torch.tensor(X)))


def test_a_square_weight_on_its_own(paddle, tmp_path):
    model, plain = nn.Linear(4, 4), tmp_path / "a.safetensors"
    save_file(model.state_dict(), plain)
    for counterpart in (nn.Linear(4, 4), paddle.nn.Linear(4, 4)):
        with pytest.raises(ValueError, match='source="torch"'):
            load(plain, counterpart)
    load(plain, counterpart, source="pytorch")
    assert_close(counterpart(paddle.to_tensor(X)), model(torch.tensor(X)))
    np.testing.assert_equal(weights(load(plain, nn.Linear(4, 4), source="torch")), weights(model))


def test_a_source_that_contradicts_the_file(files, tmp_path):
    tlx_optim.save(ours := tmp_path / "ours", None, mlp(1))
    for path in (ours, files["a.pt"][0], files["a.safetensors"][0], files["a.keras"][0]):
        with pytest.raises(ValueError, match="source='paddle', but"):
            load(path, mlp(2), source="paddle")


def test_a_layer_of_an_unknown_type_and_a_new_head(tmp_path):
    def build(seed, classes):
        return randomised(named(a=nn.Bilinear(3, 3, 3), head=nn.Linear(3, classes)), seed)

    torch.save(build(1, 5).state_dict(), tmp_path / "a.pt")
    counterpart = load(tmp_path / "a.pt", build(2, 2), skip=["head"])
    np.testing.assert_equal(
        weights(counterpart), weights(build(1, 5))[:2] + weights(build(2, 2))[2:]
    )


def test_a_checkpoint_of_a_state_dict_keeps_its_slots(paddle, tmp_path):
    def step(model, optimizer, x):
        with optimizer.record():
            loss = (model(x) ** 2).sum()
        optimizer.backward(loss), optimizer.step(), optimizer.zero_grad()

    model = mlp(1)
    counterpart = paddle.nn.Sequential(("a", paddle.nn.Linear(4, 5)), ("b", paddle.nn.Linear(5, 5)))
    first, second = tlx_optim.Adam(0.1, params=model), tlx_optim.Adam(0.1, params=counterpart)
    step(model, first, torch.tensor(X))
    tlx_optim.save(tmp_path / "a", first, model.state_dict(keep_vars=True))
    tlx_optim.load(tmp_path / "a", second, counterpart, source="torch")
    step(model, first, torch.tensor(X)), step(counterpart, second, paddle.to_tensor(X))
    assert_close(counterpart(paddle.to_tensor(X)), model(torch.tensor(X)))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp(1)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.lr)

    trainer = lightning.Trainer(max_epochs=1, logger=False, default_root_dir=tmp_path)
    trainer.fit(task := Task(0.1), torch.utils.data.DataLoader(X))
    model = load(trainer.checkpoint_callback.best_model_path, mlp(2), "'optimizer_states'")
    np.testing.assert_equal(weights(model), weights(task))


@pytest.mark.exhaustive
def test_a_hub_file_in_one_line(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from tests.real_models.resnet import torch_resnet18

    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    np.save(tmp_path / "x", x := np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype("f4"))
    script = f"""
import sys, warnings, numpy as np, paddle, tlx_optim
model = paddle.vision.models.resnet18()
with warnings.catch_warnings():
    warnings.simplefilter("error", UserWarning)
    tlx_optim.load({path!r}, None, model)
model.eval()
np.save("y", model(paddle.to_tensor(np.load("x.npy"))).numpy())
assert "torch" not in sys.modules
"""
    python(script, cwd=tmp_path)
    (original := torch_resnet18().eval()).load_state_dict(load_file(path))
    expected = original(torch.tensor(x)).detach().numpy()
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), expected, atol=1e-4 * abs(expected).max()
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_hub_files_into_transformers_base_models(name):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    expected = AutoModel.from_pretrained(name)
    model = AutoModel.from_config(expected.config)
    load(hf_hub_download(name, "model.safetensors"), model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_hub_files_into_paddle_layers_of_the_same_names(name, paddle):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel
    from transformers.pytorch_utils import Conv1D

    expected = {}

    def in_paddle(module):
        if isinstance(module, nn.Linear | Conv1D):
            weight = module.weight if isinstance(module, Conv1D) else module.weight.T
            expected[layer := paddle.nn.Linear(*weight.shape)] = weight
        elif isinstance(module, nn.Embedding | nn.LayerNorm):
            layer = getattr(paddle.nn, type(module).__name__)(*module.weight.shape)
            expected[layer] = module.weight
        else:
            return paddle.nn.LayerDict({x: in_paddle(y) for x, y in module.named_children()})
        return layer

    load(hf_hub_download(name, "model.safetensors"), in_paddle(AutoModel.from_pretrained(name)))
    assert len(expected) > 30
    for layer, weight in expected.items():
        np.testing.assert_array_equal(layer.weight.numpy(), weight.detach().numpy())
