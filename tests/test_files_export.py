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
from tests.files_kit import load_natively, output, randomised, save_natively, weights, zoo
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
    assert_computes(load_natively(target, zoo(target, seed=2), path), expected)


@pytest.mark.exhaustive(when=lambda target: target == "mindspore")
@pytest.mark.parametrize("target", EXTENSIONS)
def test_plain_safetensors_say_whose_layouts_they_have(target, tmp_path):
    model, expected = trained("paddle")
    tlx_optim.export(path := tmp_path / "out.safetensors", model, to=target)
    assert_computes(load_natively(target, zoo(target, seed=2), path), expected)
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
    tlx_optim.export(tmp_path / "b.pt", load_natively("paddle", middle, tmp_path / "a.pdparams"))
    np.testing.assert_equal(
        weights(load_natively("torch", last, tmp_path / "b.pt")), weights(first)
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
    with pytest.warns(UserWarning, match="must tie it too: '0.weight', '1.weight'"):
        tlx_optim.export(tmp_path / "a.pdparams", model)


def test_a_state_dict_goes_by_its_frameworks_names(tmp_path):
    import paddle

    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3))
    with pytest.warns(UserWarning, match="as a Linear has it: '1.weight'"):
        tlx_optim.export(tmp_path / "a.pdparams", model.state_dict())
    saved = paddle.load(str(tmp_path / "a.pdparams"))
    np.testing.assert_equal(saved["1.weight"].numpy(), model[1].weight.detach().numpy().T)


def test_what_may_be_wrong_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="the layouts of 'weight' are unknown"):
        tlx_optim.export(tmp_path / "a.pdparams", nn.Bilinear(2, 2, 2))
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(1)]
    )
    with pytest.warns(UserWarning, match="must flatten them channels last"):
        tlx_optim.export(tmp_path / "a.pt", model)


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
        save_natively(source, model, tmp_path / name)
    status, found = convert(capsys, tmp_path / name, out := tmp_path / f"b{EXTENSIONS[target]}")
    assert (status, found["source"], found["to"]) == (0, source, target)
    assert_computes(load_natively(target, zoo(target, seed=2), out), expected)


def test_convert_names_what_it_had_to_guess(tmp_path, capsys):
    path = save_natively("torch", trained("torch")[0], tmp_path / "a.pt")
    vector, matrix = sorted(convert(capsys, path, tmp_path / "b.pdparams")[1]["warnings"])[::-1]
    assert vector.endswith("RMS norms: 'bend.weight'")
    assert matrix.endswith("dense layers: 'words.weight', 'mix.weight'")
    assert convert(capsys, path, tmp_path / "b.safetensors")[1]["warnings"] == []


def test_convert_needs_to_know_the_source(tmp_path, capsys):
    save_file(nn.Linear(2, 2).state_dict(), path := tmp_path / "a.safetensors")
    status, found = convert(capsys, path, tmp_path / "b.pdparams")
    assert (status, "--source" in found["error"]) == (2, True)
    assert not (tmp_path / "b.pdparams").exists()
    status, found = convert(capsys, path, tmp_path / "b.pdparams", "--source", "torch")
    assert (status, "Conv1D" in found["warnings"][0]) == (0, True)
    assert "the same file" in convert(capsys, path, path)[1]["error"]
