"""What MLX's `save_weights` and mlx-lm write, loaded into other frameworks."""

import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import pytest
import torch
from flax import nnx
from mlx.utils import tree_flatten
from safetensors.numpy import save_file
from torch import nn

import tlx_optim
from tests.helpers.files_kit import IDS, output, randomised
from tlx_optim.cli.command import main

each_format = pytest.mark.parametrize("name", ["saved.safetensors", "saved.npz"])
IMAGES = np.random.default_rng(0).normal(size=(2, 5, 5, 3)).astype("float32")


class InMlx(mnn.Module):
    """Its kernels have as many inputs as they are wide, so their shapes are also torch's."""

    def __init__(self):
        super().__init__()
        self.words, self.norm = mnn.Embedding(8, 8), mnn.LayerNorm(8)
        self.attention, self.narrow = mnn.MultiHeadAttention(8, 2, bias=True), mnn.Linear(8, 3)
        self.conv, self.up = mnn.Conv1d(3, 3, 3), mnn.ConvTranspose1d(3, 3, 3)
        self.bn, self.lstm, self.gated = mnn.BatchNorm(3), mnn.LSTM(3, 4), mnn.GRU(4, 4)
        self.mix = mnn.Linear(4, 4)
        self.eval()

    def __call__(self, ids):
        x = self.norm(self.words(mx.array(ids)))
        x = self.bn(self.up(self.conv(self.narrow(self.attention(x, x, x)))))
        return self.mix(self.gated(self.lstm(x)[0], mx.zeros((len(ids), 4))))


class InTorch(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(8, 8), nn.LayerNorm(8)
        self.attention, self.narrow = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 3)
        self.conv, self.up = nn.Conv1d(3, 3, 3), nn.ConvTranspose1d(3, 3, 3)
        self.bn, self.lstm = nn.BatchNorm1d(3).eval(), nn.LSTM(3, 4, batch_first=True)
        self.gated, self.mix = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 4)

    def forward(self, ids):
        x = self.norm(self.words(torch.tensor(ids)))
        x = self.bn(self.up(self.conv(self.narrow(self.attention(x, x, x)[0]).mT))).mT
        return self.mix(self.gated(self.lstm(x)[0])[0]).detach()


def saved(model, path):
    model.save_weights(str(path))
    return path


@each_format
def test_each_kind_of_layer_loads_into_torch_and_back_into_mlx(name, tmp_path):
    old, other, same = randomised(InMlx(), 0), InTorch(), InMlx()
    tlx_optim.load(saved(old, tmp_path / name), None, other, source="mlx")
    tlx_optim.load(tmp_path / name, None, same)
    np.testing.assert_allclose(output(other), old(IDS), atol=1e-5)
    np.testing.assert_array_equal(same(IDS), old(IDS))


@each_format
def test_bfloat16_into_flax(name, tmp_path):
    old, new = mnn.Conv2d(3, 4, 2), nnx.Conv(3, 4, (2, 2), padding="VALID", rngs=nnx.Rngs(0))
    old.set_dtype(mx.bfloat16)
    tlx_optim.load(saved(old, tmp_path / name), None, new)
    np.testing.assert_allclose(new(IMAGES), old(mx.array(IMAGES)), atol=1e-5)


def test_source_overrules_the_writer_and_names_what_another_wrote(tmp_path):
    path, kernel = tmp_path / "saved.safetensors", IMAGES[:, :3, :3].copy()
    model = nn.Conv2d(3, 2, 3, bias=False)
    mx.save_safetensors(str(path), {"weight": mx.array(kernel)})
    tlx_optim.load(path, None, model, source="torch")
    np.testing.assert_array_equal(model.weight.detach(), kernel)
    save_file({"weight": kernel}, path)
    tlx_optim.load(path, None, model, source="mlx")
    np.testing.assert_array_equal(model.weight.detach(), kernel.transpose(0, 3, 1, 2))
    mx.save_safetensors(str(path), {"weight": mx.array(kernel)}, {"format": "mlx"})
    with pytest.raises(ValueError, match="the file says that it is of mlx"):
        tlx_optim.load(path, None, model, source="torch")


def test_convert_does_not_guess_which_convolutions_are_transposed(tmp_path, capsys):
    path = saved(InMlx(), tmp_path / "saved.safetensors")
    command = ["convert", str(path), str(tmp_path / "out.pt")]
    assert main(command) == 2 and "--source" in capsys.readouterr().err
    assert main([*command, "--source", "mlx"]) == 2
    assert "plain 1-D convolutions: 'conv.weight', 'up.weight'" in capsys.readouterr().err


def test_a_quantized_layer_loads_only_into_its_like(tmp_path, capsys):
    def build():
        model = mnn.Module()
        model.fc = mnn.QuantizedLinear(64, 8)
        return model

    old, same = build(), build()
    path = saved(old, tmp_path / "saved.safetensors")
    with pytest.raises(ValueError, match="the file's 'fc' are quantized.*dequantize_model"):
        tlx_optim.load(path, None, nn.ModuleDict({"fc": nn.Linear(64, 8)}))
    assert main(["convert", str(path), str(tmp_path / "out.pt")]) == 2
    assert "'fc' are quantized" in capsys.readouterr().err
    tlx_optim.load(path, None, same)
    for (_, found), (_, wanted) in zip(*(tree_flatten(x.parameters()) for x in (same, old))):
        np.testing.assert_array_equal(found, wanted)


def test_a_folder_of_mlx_lms_loads_into_transformers(tmp_path):
    import transformers
    from mlx_lm.models import llama
    from mlx_lm.utils import save_config, save_model

    config = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 8}
    config |= {"num_attention_heads": 2, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
    old = randomised(llama.Model(llama.ModelArgs("llama", **config)), 0)
    save_model(tmp_path, old)
    save_config(config | {"model_type": "llama"}, tmp_path / "config.json")
    new = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    tlx_optim.load(tmp_path, None, new, allow=["layer_type"])  # The norms are not Gemma's.
    found = new(torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(found, old(mx.array(IDS)), atol=1e-4)


@pytest.mark.parametrize("inputs", [3, 16])
def test_torchs_arrays_that_mlx_has_written_are_not_taken_for_its_kernels(inputs, tmp_path):
    path = str(tmp_path / "torch.safetensors")
    old, new = (torch.nn.Sequential(torch.nn.Conv2d(inputs, 8, 3)) for _ in range(2))
    mx.save_safetensors(path, {key: mx.array(x.numpy()) for key, x in old.state_dict().items()})
    if inputs == 3:  # The shape is the same with the channels last.
        with pytest.raises(ValueError, match='channels first or last. Pass source="mlx"'):
            tlx_optim.load(path, None, new)
    tlx_optim.load(path, None, new, source="torch" if inputs == 3 else None)
    assert torch.equal(new[0].weight, old[0].weight)
