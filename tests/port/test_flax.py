"""What only Flax needs, on models written as its users write them. torch is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from safetensors.numpy import save_file
from torch import nn

import tlx_optim
from tlx_optim.cli.command import main

WORDS, WIDTH, HEADS, LENGTH, STEPS = 11, 16, 2, 6, 10
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"batch_first": True, "norm_first": True}
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, "gelu", **options)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.block(self.words(tokens) + self.places.weight, mask))


class FlaxBlock(nnx.Module):
    def __init__(self, rngs):
        self.self_attn = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.linear1 = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.linear2 = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in "12")
        self.approximate = False

    def __call__(self, x):
        x += self.self_attn(self.norm1(x), mask=jnp.tril(jnp.ones((LENGTH, LENGTH), bool)))
        return x + self.linear2(nnx.gelu(self.linear1(self.norm2(x)), self.approximate))


class FlaxTransformer(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.words, self.places = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (WORDS, LENGTH))
        self.block = FlaxBlock(rngs)

    def __call__(self, tokens):
        return self.words.attend(self.block(self.words(tokens) + self.places.embedding[...]))


def batch(step):
    tokens = np.random.default_rng(step).integers(WORDS, size=(8, 1)) + np.arange(LENGTH + 1)
    return tokens[:, :-1] % WORDS, tokens[:, 1:] % WORDS


def started(name, model):
    schedule = tlx_optim.lr.CosineAnnealingDecay(0.01, T_max=3 * STEPS)
    # Rounding alone gives the keys' bias a gradient, which a smaller eps would make a full step.
    options = {"eps": 1e-4, "weight_decay": 0.1, "grad_clip": tlx_optim.ClipByGlobalNorm(1.0)}
    return model, tlx_optim.create(name, schedule, params=model, **options), schedule


def torch_step(model, opt, x, y):
    loss = nn.functional.cross_entropy(model(torch.tensor(x)).mT, torch.tensor(y))
    opt.step(loss)
    return loss


@nnx.jit
def flax_step(model, opt, x, y):
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    loss, _ = opt.value_and_gradient(lambda: cross_entropy(model(x), y).mean())
    opt.apply_gradients()
    return loss


def train(step, model, opt, schedule, steps=STEPS):
    losses = []
    for _ in range(steps):
        losses.append(step(model, opt, *batch(opt.iterations)).item())
        schedule.step()
    return losses


def torch_transformer(seed=0):
    torch.manual_seed(seed)
    return TorchTransformer()


@pytest.mark.exhaustive(when=lambda name: name != "Muon")
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_a_transformer_goes_on_in_flax_and_comes_back(name, tmp_path):
    unbroken = train(torch_step, *started(name, torch_transformer()), 3 * STEPS)
    legs = [
        (torch_step, torch_transformer()),
        (flax_step, FlaxTransformer()),
        (torch_step, torch_transformer(1)),
    ]
    losses, path = [], tmp_path / "run.safetensors"
    for step, model in legs:
        _, opt, schedule = started(name, model)
        if losses:
            tlx_optim.load(path, opt, model)
        losses += train(step, model, opt, schedule)
        tlx_optim.save(path, opt, model)
    assert unbroken[-1] < unbroken[0] / 2
    np.testing.assert_allclose(losses, unbroken, rtol=1e-5)


def test_a_probe_sees_through_jit_and_names_the_layer_after_a_wrong_activation(tmp_path):
    old, new, tokens = torch_transformer(), FlaxTransformer(), batch(0)[0]
    tlx_optim.save(tmp_path / "run", None, old, probe=lambda: old(torch.tensor(tokens)))
    call = nnx.jit(lambda model: model(tokens))
    assert "The models agree" in str(
        tlx_optim.load(tmp_path / "run", None, new, probe=lambda: call(new))
    )
    new.block.approximate = True
    with pytest.raises(ValueError, match="linear2"):
        tlx_optim.load(tmp_path / "run", None, new, probe=lambda: call(new))


def ported(old, new, folder):
    tlx_optim.save(folder / "run", None, old)
    tlx_optim.load(folder / "run", None, new)
    return new


def assert_alike(flax_layer, torch_layer):
    expected = torch_layer(torch.tensor(X))
    expected = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(flax_layer(X), expected.detach(), atol=1e-5)


def scrambled(layer):
    """Flax starts its biases at 0."""
    rng = np.random.default_rng(0)
    params = nnx.state(layer, nnx.Param)
    nnx.update(layer, jax.tree.map(lambda x: jnp.array(rng.normal(size=x.shape), "f") / 2, params))
    return layer


def recurrent(cell):
    return nnx.RNN(cell(4, 3, rngs=nnx.Rngs(0), recurrent_kernel_init=nnx.initializers.zeros))


def test_a_gru_crosses_unless_its_new_gate_has_a_hidden_bias(tmp_path):
    old, new = nn.GRU(4, 3, batch_first=True), recurrent(nnx.GRUCell)
    with pytest.raises(ValueError, match="new gate"):
        ported(old, new, tmp_path)
    old.bias_hh_l0.data[6:] = 0
    assert_alike(ported(old, new, tmp_path), old)
    assert_alike(new, ported(scrambled(new), old, tmp_path))


def test_a_prelu_crosses_with_one_slope(tmp_path):
    old = nn.PReLU(init=0.3)
    assert_alike(ported(old, nnx.PReLU(), tmp_path), old)
    with pytest.raises(ValueError, match="shape"):
        ported(nn.PReLU(5), nnx.PReLU(), tmp_path)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_transposed_convolution_crosses_in_both_of_its_layouts(transpose_kernel, tmp_path):
    old = nn.ConvTranspose1d(4, 4, 3, stride=2, padding=1)
    options = {"padding": [(1, 1)], "transpose_kernel": transpose_kernel, "rngs": nnx.Rngs(0)}
    new = ported(old, nnx.ConvTranspose(4, 4, 3, 2, **options), tmp_path)
    assert_alike(new, lambda x: old(x.mT).mT)


def test_an_lstm_with_a_tensor_for_each_gate_is_exported_and_compared(tmp_path, capsys):
    old, new = scrambled(recurrent(nnx.LSTMCell)), nn.LSTM(4, 3, batch_first=True)
    tlx_optim.export(tmp_path / "lstm.pt", old)
    new.load_state_dict(torch.load(tmp_path / "lstm.pt"))
    assert_alike(old, new)

    paths = [str(tmp_path / name) for name in "ab"]
    fused = ported(old, recurrent(nnx.OptimizedLSTMCell), tmp_path)
    for path, model in zip(paths, (old, fused)):
        tlx_optim.save(path, None, model)
    assert main(["diff", *paths]) == 0
    fused.cell.dense_h.kernel[0, 3] += 1
    tlx_optim.save(paths[1], None, fused)
    assert main(["diff", *paths]) == 1
    assert "hf.kernel" in capsys.readouterr().out


def test_a_file_of_torchs_loads_into_flax(tmp_path):
    old, new, tokens = torch_transformer(), FlaxTransformer(), batch(0)[0]
    torch.save(old.state_dict(), tmp_path / "theirs.pt")
    tlx_optim.load(tmp_path / "theirs.pt", None, new)
    np.testing.assert_allclose(new(tokens), old(torch.tensor(tokens)).detach(), atol=1e-4)


def test_a_dict_of_layers_is_a_model_and_its_bare_file_does_not_pass_for_kerass(tmp_path):
    rngs = nnx.Rngs(0)
    old = nnx.Dict(up=nnx.ConvTranspose(4, 4, 3, padding="VALID", rngs=rngs))
    old["norm"] = nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs)
    new = nn.ModuleDict({"up": nn.ConvTranspose1d(4, 4, 3), "norm": nn.LayerNorm(4)})
    assert len(tlx_optim.Adam(params=old).param_groups[0]["params"]) == 4
    ported(old, new, tmp_path)
    assert_alike(old["up"], lambda x: new["up"](x.mT).mT)

    flat = {".".join(path): np.array(x[...]) for path, x in nnx.to_flat_state(nnx.state(old))}
    save_file(flat, tmp_path / "flax.safetensors")
    with pytest.raises(ValueError, match="Flax's names"):
        tlx_optim.load(tmp_path / "flax.safetensors", None, new)
