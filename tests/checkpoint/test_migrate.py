"""The files of each format version load as they did when it was new.

Never regenerate a file in tests/data/. The last release of version 1 (commit 67d8878) wrote those
named version1_*, from the models below, after two steps of Adam(0.01) on random gradients. That
release passes their tests too. The later files had the same steps, each in the last release of its
version or the first. The expected arrays are read without tlx_optim.
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tlx_optim
from tests.helpers.support import freeze
from tlx_optim import Layout
from tlx_optim.checkpoint import file
from tlx_optim.cli import main

DATA = Path(__file__).parents[1] / "data"
SLOTS = ("mean", "mean_square")


def assert_arrives(name, model, places, arrange=None, **options):
    """`places` gives the model's tensor for each name in the file.

    `arrange(name, array)` turns a stored array into the one that this tensor should hold.
    """
    path, weights = DATA / f"{name}.safetensors", list(places.values())
    stored = {key: x for key, x in load_file(path).items() if key.startswith(("model/", "slot/"))}
    opt = tlx_optim.Adam(params=weights)
    report = tlx_optim.load(path, opt, model, **options)
    backend = tlx_optim.get_backend(report.target)
    assert (opt.iterations, opt.current_lr) == (2, 0.01)
    for (saved, weight), state in zip(places.items(), opt.state_dict()["weights"], strict=True):
        assert (state["count"], tuple(state["slots"])) == (2, SLOTS)
        found = {f"slot/{slot}": array for slot, array in state["slots"].items()}
        found["model"] = backend.to_numpy(backend.unwrap(weight))
        for prefix, array in found.items():
            expected = stored.pop(key := f"{prefix}/{saved}")
            expected = arrange(saved, expected) if arrange else expected
            np.testing.assert_array_equal(array, expected, key, strict=True)
    assert not stored


def transposed(_, array):
    return array.T


def torch_model(**layers):
    from torch import nn

    return nn.Sequential(OrderedDict(layers))


def torch_attention():
    from torch import nn

    return torch_model(attention=nn.MultiheadAttention(4, 2))


def torch_split_attention():
    """With keys and values of another width, it holds three matrices and not one."""
    from torch import nn

    return torch_model(attention=nn.MultiheadAttention(4, 2, bias=False, kdim=3, vdim=3))


def torch_lstm():
    from torch import nn

    return torch_model(rnn=nn.LSTM(2, 2))


def torch_chain():
    from torch import nn

    return torch_model(first=nn.Linear(2, 2, bias=False), second=nn.Linear(2, 2, bias=False))


def keras_attention(width=4, **options):
    import keras

    query, value = keras.Input((3, 4)), keras.Input((3, width))
    layer = keras.layers.MultiHeadAttention(2, 2, name="attention", **options)
    return keras.Model([query, value], layer(query, value))


def keras_projections(model):
    layer = model.get_layer("attention")
    return {name: getattr(layer, f"{name}_dense") for name in ("query", "key", "value", "output")}


def keras_recurrent():
    import keras

    lstm, gru = keras.layers.LSTM(2, return_sequences=True), keras.layers.GRU(2)
    return keras.Sequential([keras.Input((3, 2)), lstm, gru])


def keras_chain(made_backwards):
    """Two unnamed layers of one shape. Returns the model, and their kernels as it calls them."""
    import keras

    made = [keras.layers.Dense(2, use_bias=False) for _ in range(2)]
    first, second = reversed(made) if made_backwards else made
    x = keras.Input((2,))
    return keras.Model(x, second(first(x))), [first.kernel, second.kernel]


@pytest.mark.parametrize("build", [torch_attention, torch_lstm])
def test_version_1_of_a_torch_layer_that_it_did_not_know(build):
    model = build()
    assert_arrives(f"version1_{build.__name__}", model, dict(model.named_parameters()))


def test_version_1_of_keras_attention():
    model = keras_attention()
    places = {
        f"attention.{name.replace('output', 'attention_output')}.{role}": getattr(layer, role)
        for name, layer in keras_projections(model).items()
        for role in ("kernel", "bias")
    }
    assert_arrives("version1_keras_attention", model, places)


def test_version_1_of_keras_recurrent_layers():
    model = keras_recurrent()
    places = {
        f"{index}.cell.{role}": getattr(layer.cell, role)
        for index, layer in enumerate(model.layers)
        for role in ("kernel", "recurrent_kernel", "bias")
    }
    assert_arrives("version1_keras_recurrent", model, places)


@pytest.mark.parametrize("made_backwards", [False, True])
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("version1_keras_made_backwards", ["0.kernel", "1.kernel"]),
        ("version1_torch_chain", ["first.weight", "second.weight"]),
    ],
)
def test_version_1_reaches_unnamed_keras_layers_in_the_graphs_order(name, layers, made_backwards):
    model, kernels = keras_chain(made_backwards)
    allow = ["order"] if "torch" in name else None  # The file does not say that it is of a chain.
    assert_arrives(name, model, dict(zip(layers, kernels)), transposed, allow=allow)


def test_version_1_leaves_unnamed_keras_layers_in_the_graphs_order():
    model = torch_chain()
    places = {"0.kernel": model.first.weight, "1.kernel": model.second.weight}
    assert_arrives("version1_keras_made_backwards", model, places)


def test_version_1_of_torch_attention_crosses_with_layouts():
    from mindspore import nn

    model = nn.SequentialCell(OrderedDict(attention=nn.MultiheadAttention(4, 2)))
    layouts = {"*.in_proj_*": Layout()}
    places = dict(model.parameters_and_names())
    assert_arrives("version1_torch_attention", model, places, layouts=layouts)


def test_version_1_of_a_torch_lstm_crosses_with_layouts():
    from mindspore import nn

    model = nn.SequentialCell(OrderedDict(rnn=nn.LSTM(2, 2)))
    layer = model[0]
    places = {
        "rnn.weight_ih_l0": layer.w_ih_list[0],
        "rnn.weight_hh_l0": layer.w_hh_list[0],
        "rnn.bias_ih_l0": layer.b_ih_list[0],
        "rnn.bias_hh_l0": layer.b_hh_list[0],
    }
    names = dict(zip(places, (f"rnn.{x}_list.0" for x in ("w_ih", "w_hh", "b_ih", "b_hh"))))
    assert_arrives("version1_torch_lstm", model, places, names=names, layouts={"*": Layout()})


#: What version1_torch_declared was saved with.
DECLARED = {"*_proj_weight": Layout(axes=(1, 0))}


@pytest.mark.parametrize("layouts", [None, DECLARED])
def test_version_1_with_declared_layouts_resumes(layouts):
    model = torch_split_attention()

    def arrange(name, array):
        return array if "out_proj" in name else array.T

    places = dict(model.named_parameters())
    assert_arrives("version1_torch_declared", model, places, arrange, layouts=layouts)


def test_version_1_with_declared_layouts_crosses_to_keras():
    model = keras_attention(width=3, use_bias=False)
    names = {
        "attention.q_proj_weight": "attention.query.kernel",
        "attention.k_proj_weight": "attention.key.kernel",
        "attention.v_proj_weight": "attention.value.kernel",
        "attention.out_proj.weight": "attention.attention_output.kernel",
    }
    layouts = {
        "*.kernel": Layout(shape=(-1, 4)),
        "*_output.kernel": Layout(axes=(2, 0, 1), shape=(4, 4)),
    }

    def arrange(name, array):
        return array.T.reshape(2, 2, 4) if "out_proj" in name else array.reshape(-1, 2, 2)

    places = dict(zip(names, (layer.kernel for layer in keras_projections(model).values())))
    assert_arrives("version1_torch_declared", model, places, arrange, names=names, layouts=layouts)


class Attending:
    """What version2 holds. Torch saved it with this probe, and without its frozen norm."""

    X = np.linspace(-1, 2, 8, dtype="float32").reshape(1, 2, 4) ** 2

    def __init__(self, name):
        self.backend, nn = tlx_optim.get_backend(name), __import__(name).nn
        if name == "torch":
            self.model, attention = nn.Module(), nn.MultiheadAttention(4, 2, batch_first=True)
        else:
            self.model, attention = nn.Layer(), nn.MultiHeadAttention(4, 2)
        self.model.norm, self.model.attention = nn.LayerNorm(4), attention
        for start, weight in enumerate(self.model.norm.parameters()):
            self.backend.write(freeze(self.backend, weight), np.float32([1, 2, 3, 4]) / 4 - start)

    def probe(self):
        x = self.model.norm(self.backend.from_numpy(self.X.copy()))
        y = self.model.attention(x, x, x)
        return ((y[0] if isinstance(y, tuple) else y) ** 2).mean()


@pytest.mark.filterwarnings("error::UserWarning")
def test_version_2_resumes():
    run = Attending("torch")
    places = dict(run.model.attention.named_parameters("attention"))
    assert_arrives("version2", run.model, places, probe=run.probe)


@pytest.mark.parametrize("with_probe", [False, True])
def test_version_2_crosses_by_its_parts(with_probe):
    run, path = Attending("paddle"), DATA / "version2.safetensors"
    stored, opt = load_file(path), tlx_optim.Adam(params=run.model.attention)
    tlx_optim.load(path, opt, run.model, probe=run.probe if with_probe else None)
    states = opt.state_dict()["weights"]
    for (name, weight), state in zip(run.model.attention.named_parameters(), states, strict=True):
        found = {f"slot/{slot}": state["slots"][slot] for slot in SLOTS}
        for prefix, array in (found | {"model": weight.numpy()}).items():
            if name.startswith("out_proj"):
                expected = stored[f"{prefix}/attention.{name}"]
            else:
                fused = stored[f"{prefix}/attention.in_proj_{name.split('.')[1]}"]
                expected = np.split(fused, 3)["qkv".index(name[0])]
            np.testing.assert_array_equal(array, expected.T, f"{prefix}/{name}", strict=True)


def test_version_2_knows_its_frozen_weights_again():
    run = Attending("torch")
    run.model.norm.bias.data += 1
    with pytest.raises(ValueError, match="norm.bias"):
        tlx_optim.load(DATA / "version2.safetensors", None, run.model)


def with_a_norm():
    from torch import nn

    return torch_model(dense=nn.Linear(3, 2), norm=nn.BatchNorm1d(2))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("version", "stored_as"), [(2, "float32"), (3, "bfloat16")])
def test_bfloat16_weights_and_buffers(version, stored_as, dtype):
    import torch
    from safetensors.torch import load_file

    path, model = DATA / f"version{version}_bfloat16.safetensors", with_a_norm()
    stored, opt = load_file(path), tlx_optim.Adam(params=model.to(getattr(torch, dtype)))
    tlx_optim.load(path, opt, model)
    assert stored["model/norm.running_var"].dtype == getattr(torch, stored_as)
    for name, buffer in model.named_buffers():
        assert buffer.tolist() == stored[f"model/{name}"].tolist()
    states = opt.state_dict()["weights"]
    for (name, weight), state in zip(model.named_parameters(), states, strict=True):
        expected = {slot: stored[f"slot/{slot}/{name}"].numpy() for slot in (*SLOTS, "residual")}
        value = stored[f"model/{name}"].float().numpy()
        if dtype == "float32":
            value += expected.pop("residual")
        assert weight.tolist() == value.tolist()
        np.testing.assert_equal(state["slots"], expected)


def test_version_2_with_8_bit_slots():
    from torch import nn

    path = DATA / "version2_int8.safetensors"
    stored, model = load_file(path), torch_model(dense=nn.Linear(66, 63, bias=False))

    def codes_and_scales(slot):
        codes = stored[f"slot/{slot}/dense.weight"].astype("float64")
        scales = np.repeat(stored[f"slot/{slot}.scales/dense.weight"], 64)
        return codes, scales[: codes.size].reshape(codes.shape)

    opt = tlx_optim.Adam(params=model)
    tlx_optim.load(path, opt, model)
    slots = opt.state_dict()["weights"][0]["slots"]
    c, scale = codes_and_scales("mean")
    np.testing.assert_allclose(slots["mean"], np.sign(c) * scale * (c / 127) ** 2, rtol=1e-6)
    c, scale = codes_and_scales("mean_square")
    np.testing.assert_allclose(slots["mean_square"], (scale * (c / 255) ** 2) ** 2, rtol=1e-6)
    assert model.dense.weight.tolist() == stored["model/dense.weight"].tolist()


def test_version_2_of_a_schedule_free_run_gives_its_average():
    from torch import nn

    path, model = DATA / "version2_schedule_free.safetensors", torch_model(dense=nn.Linear(3, 2))
    stored, beta_1 = load_file(path), 0.8
    tlx_optim.load(path, None, model)
    for name, weight in model.named_parameters():
        y, z = stored[f"model/{name}"], stored[f"slot/z/{name}"]
        np.testing.assert_allclose(weight.detach(), (y - (1 - beta_1) * z) / beta_1, atol=1e-6)
        assert np.abs(weight.detach().numpy() - y).max() > 1e-4


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("with_probe", [False, True])
def test_version_2_with_weight_norm_resumes(with_probe):
    import torch
    from torch import nn

    model = torch_model(
        old=nn.utils.weight_norm(nn.Linear(3, 3)),
        new=nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    )
    probe = (lambda: model(torch.eye(3))) if with_probe else None
    assert_arrives("version2_weight_norm", model, dict(model.named_parameters()), probe=probe)


@pytest.mark.parametrize("path", sorted(DATA.glob("*.safetensors")), ids=lambda path: path.stem)
def test_every_stored_file_opens_whole(path):
    with file.read(path) as checkpoint:
        checkpoint.verify()
        for entry in checkpoint.metadata.entries:
            if not entry.left_out:
                assert checkpoint.array(f"model/{entry.name}").shape == entry.model_shape
    assert checkpoint.format_version == int(path.stem[len("version")])
    assert bool(checkpoint.metadata.unrecorded) == (checkpoint.format_version < 3)
    assert main(["diff", str(path), str(path)]) == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("version2_schedule_free", True), ("version2", False)]
)
def test_version_2_is_told_which_weights_have_an_average(name, expected):
    with file.read(DATA / f"{name}.safetensors") as checkpoint:
        records = checkpoint.metadata.tracked.values()
    assert {record.get("has_average", False) for record in records} == {expected}
