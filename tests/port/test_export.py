"""`export` and `tlx-optim convert`, against each framework's own loader."""

import json
from functools import cache

import keras
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tlx_optim
from tests.helpers.files_kit import framework_load, framework_save, output, randomised, weights, zoo
from tlx_optim.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
EXTENSIONS = {"torch": ".pt", "paddle": ".pdparams", "mindspore": ".ckpt"}


@cache
def trained(framework):
    model = zoo(framework, seed=1)
    return model, output(model)


def assert_computes(model, expected):
    np.testing.assert_allclose(output(model), expected, atol=1e-4 * abs(expected).max())


def convert(capsys, *words):
    status = main(["convert", *map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.exhaustive(when=lambda source, target: "torch" not in (source, target))
@pytest.mark.parametrize("target", EXTENSIONS)
@pytest.mark.parametrize("source", [*EXTENSIONS, "tensorflow"])
def test_the_frameworks_own_loader_takes_it(source, target, tmp_path):
    model, expected = trained(source)
    path = tmp_path / f"out{EXTENSIONS[target]}"
    tlx_optim.export(path, model)
    assert_computes(framework_load(target, zoo(target, seed=2), path), expected)


@pytest.mark.exhaustive(when=lambda target: target == "mindspore")
@pytest.mark.parametrize("target", EXTENSIONS)
def test_plain_safetensors_say_whose_layouts_they_have(target, tmp_path):
    model, expected = trained("paddle")
    tlx_optim.export(path := tmp_path / "out.safetensors", model, to=target)
    assert_computes(framework_load(target, zoo(target, seed=2), path), expected)
    tlx_optim.load(path, None, back := zoo("torch", seed=2))
    assert_computes(back, expected)


def test_stacks_cells_and_attention_of_other_widths(tmp_path):
    import paddle

    def build(seed, nn, attention, **both_ways):
        model = nn.Sequential(
            nn.GRU(3, 4, 2, **both_ways), nn.LSTMCell(3, 4), attention(4, 2, kdim=3, vdim=5)
        )
        return randomised(model, seed)

    first, last = (build(i, nn, nn.MultiheadAttention, bidirectional=True) for i in range(2))
    tlx_optim.export(tmp_path / "a.pdparams", first)
    middle = build(2, paddle.nn, paddle.nn.MultiHeadAttention, direction="bidirect")
    tlx_optim.export(tmp_path / "b.pt", framework_load("paddle", middle, tmp_path / "a.pdparams"))
    np.testing.assert_equal(
        weights(framework_load("torch", last, tmp_path / "b.pt")), weights(first)
    )


@pytest.mark.parametrize("extension", [*EXTENSIONS.values(), ".safetensors"])
def test_bfloat16_stays_bfloat16(extension, tmp_path, capsys):
    model = nn.Linear(2, 3).bfloat16()
    tlx_optim.export(path := tmp_path / f"a{extension}", model)
    assert convert(capsys, path, tmp_path / "b.pth")[0] == 0
    torch.testing.assert_close(torch.load(tmp_path / "b.pth"), model.state_dict(), rtol=0, atol=0)


def test_a_tied_weight(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    tlx_optim.export(tmp_path / "a.pt", model)
    saved = torch.load(tmp_path / "a.pt")
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    with pytest.raises(ValueError, match="must tie it too: '0.weight', '1.weight'.*allow=..tied"):
        tlx_optim.export(tmp_path / "a.pdparams", model)
    assert not (tmp_path / "a.pdparams").exists()
    tlx_optim.export(tmp_path / "a.pdparams", model, allow=["tied"])
    tlx_optim.load(tmp_path / "a.pdparams", None, table := nn.Sequential(nn.Embedding(5, 3)))
    assert torch.equal(table[0].weight, model[0].weight)


def test_a_state_dict_goes_by_its_frameworks_names(tmp_path):
    import paddle

    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3))
    tlx_optim.export(tmp_path / "a.pdparams", model.state_dict())
    saved = paddle.load(str(tmp_path / "a.pdparams"))
    np.testing.assert_equal(saved["1.weight"].numpy(), model[1].weight.detach().numpy().T)


def test_an_unknown_layout_is_refused_or_declared(tmp_path):
    import paddle

    model, path = nn.Bilinear(2, 3, 4), tmp_path / "a.pdparams"
    with pytest.raises(ValueError, match="the layouts of 'weight' are unknown"):
        tlx_optim.export(path, model)
    tlx_optim.export(tmp_path / "a.ckpt", model)  # MindSpore holds its tensors as torch does.
    layouts = {"weight": tlx_optim.Layout(axes=(0, 2, 1))}
    tlx_optim.export(path, model, layouts=layouts)
    np.testing.assert_equal(
        paddle.load(str(path))["weight"].numpy(), model.weight.mT.detach().numpy()
    )
    with pytest.raises(ValueError, match="layouts= is only for"):
        tlx_optim.export(tmp_path / "a.pt", model, layouts=layouts)


def test_a_flatten_is_refused_or_reordered(tmp_path):
    layers, path, x = keras.layers, tmp_path / "a.pt", torch.randn(3, 1, 4, 4)
    stack = [layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(1, name="2")]
    model = keras.Sequential([keras.Input((4, 4, 1)), *stack])
    with pytest.raises(ValueError, match=r"after_flatten\(2, channels_last=True\)"):
        tlx_optim.export(path, model)
    layouts = {"2": tlx_optim.Layout.after_flatten(2, channels_last=True)}
    tlx_optim.export(path, model, layouts=layouts)
    in_torch = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 1))
    in_torch.load_state_dict(torch.load(path))
    np.testing.assert_allclose(in_torch(x).detach(), model(x.movedim(1, -1).numpy()), atol=1e-5)


def test_a_refusal_leaves_the_old_file(tmp_path):
    linear = nn.Linear(2, 2)
    old_gru = keras.Sequential([keras.Input((2, 2)), keras.layers.GRU(2, reset_after=False)])
    for name, model, to, message in [
        ("a.pt", linear, "paddle", "to='paddle', but .pt is a format of torch"),
        ("a.pt", linear, "pytorhc", "to= names no framework"),
        ("a.h5", linear, None, "its extension must be one of"),
        ("a.pt", list(linear.parameters()), None, "have no names"),
        ("a.safetensors", old_gru, None, "to= must name one of"),
        ("a.pt", old_gru, None, "reset_after=False"),
        (
            "a.pdparams",
            nn.MultiheadAttention(2, 1, add_bias_kv=True),
            None,
            "no place for 'bias_k'",
        ),
    ]:
        (tmp_path / name).write_text("old")
        with pytest.raises(ValueError, match=message):
            tlx_optim.export(tmp_path / name, model, to=to)
        assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize(
    ("source", "name", "target"),
    [
        ("paddle", "ours.safetensors", "torch"),
        ("torch", "ours.safetensors", "torch"),
        ("paddle", "a.pdparams", "torch"),
        ("paddle", "a.pdparams", "paddle"),
        ("tensorflow", "a.weights.h5", "torch"),
    ],
)
def test_convert(source, name, target, tmp_path, capsys):
    model, expected = trained(source)
    if name.startswith("ours"):
        tlx_optim.save(tmp_path / name, None, model)
    else:
        framework_save(source, model, tmp_path / name)
    status, found = convert(capsys, tmp_path / name, out := tmp_path / f"b{EXTENSIONS[target]}")
    assert (status, found["source"], found["to"]) == (0, source, target)
    assert_computes(framework_load(target, zoo(target, seed=2), out), expected)


def test_convert_names_what_it_had_to_guess(tmp_path, capsys):
    path = framework_save("torch", trained("torch")[0], tmp_path / "a.pt")
    status, found = convert(capsys, path, out := tmp_path / "b.pdparams")
    assert (status, found["error"].endswith("pass --allow layout"), out.exists()) == (
        2,
        True,
        False,
    )
    assert "Did you mean 'layout'" in convert(capsys, path, out, "--allow", "layouts")[1]["error"]
    matrix, vector = sorted(convert(capsys, path, out, "--allow", "tied,layout")[1]["warnings"])
    assert vector.endswith("RMS norms: 'bend.weight'")
    assert matrix.endswith("dense layers: 'words.weight', 'mix.weight'")
    assert convert(capsys, path, tmp_path / "b.safetensors")[1]["warnings"] == []


def test_convert_needs_to_know_the_source(tmp_path, capsys):
    save_file(nn.Linear(2, 2).state_dict(), path := tmp_path / "a.safetensors")
    status, found = convert(capsys, path, tmp_path / "b.pdparams")
    assert (status, "--source" in found["error"]) == (2, True)
    assert not (tmp_path / "b.pdparams").exists()
    status, found = convert(capsys, path, tmp_path / "b.pdparams", "--source", "torch")
    assert (status, "as a Linear has it" in found["warnings"][0]) == (0, True)
    assert "the same file" in convert(capsys, path, path)[1]["error"]


def test_convert_does_not_write_over_a_shard(tmp_path, capsys):
    state = nn.Linear(2, 3).state_dict()
    places = {key: f"{key}.safetensors" for key in state}
    for key, name in places.items():
        save_file({key: state[key]}, tmp_path / name, {"format": "pt"})
    (index := tmp_path / "index.json").write_text(json.dumps({"weight_map": places}))
    (link := tmp_path / "link.safetensors").symlink_to(shard := tmp_path / "bias.safetensors")
    before = shard.read_bytes()
    for out in (shard, link):
        assert "one of its shards" in convert(capsys, index, out)[1]["error"]
    assert shard.read_bytes() == before
    assert convert(capsys, index, tmp_path / "whole.safetensors")[0] == 0
