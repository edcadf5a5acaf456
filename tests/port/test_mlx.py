"""What is particular to MLX's layers: its GRU, compiled calls, quantized layers and adapters."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.lora import LoRAEmbedding, LoRALinear, LoRASwitchLinear

import tlx_optim
from tests.helpers.layer_kits import SEQUENCES, WIDTH, Recurrent, kit
from tests.helpers.support import seen

X = np.random.default_rng(0).normal(size=(3, 32)).astype("float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def values(model):
    return {name: x.tolist() for name, x in tree_flatten(model.parameters())}


def in_torch():
    layers = torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32)
    return torch.nn.Sequential(*layers)


def in_mlx(bits=None):
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
    if bits:
        nn.quantize(model, 32, bits)
    return model


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize("pair", ["torch mlx", "mlx torch", "tensorflow mlx", "mlx tensorflow"])
@pytest.mark.parametrize("has_probe", [False, True])
def test_a_recurrent_layer_crosses(kind, pair, has_probe, path):
    kits = list(map(kit, pair.split()))
    old, new = (x.build([("block", Recurrent(kind))], seed) for seed, x in enumerate(kits))

    def probe(framework, model):
        x = framework.tensor(SEQUENCES)
        return (lambda: framework.call(model, x, training=False)) if has_probe else None

    tlx_optim.save(path, None, old, probe=probe(kits[0], old))
    tlx_optim.load(path, None, new, probe=probe(kits[1], new))
    expected = kits[0].output(old, SEQUENCES)
    np.testing.assert_allclose(kits[1].output(new, SEQUENCES), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN"])
def test_torch_loads_an_exported_recurrent_layer(kind, tmp_path):
    old, new = getattr(nn, kind)(WIDTH, 3), getattr(torch.nn, kind)(WIDTH, 3, batch_first=True)
    tlx_optim.export(tmp_path / "a.pt", old)
    new.load_state_dict(torch.load(tmp_path / "a.pt"))
    expected = old(mx.array(SEQUENCES))
    found = new(torch.tensor(SEQUENCES))[0].detach()
    np.testing.assert_allclose(found, expected[0] if kind == "LSTM" else expected, atol=1e-5)


def test_a_gru_without_the_new_gates_hidden_bias_is_refused(path):
    tlx_optim.save(path, None, kit("mlx").build([("block", Recurrent("GRU"))], 0))
    with pytest.raises(ValueError, match="has no hidden bias"):
        tlx_optim.load(path, None, kit("jax").build([("block", Recurrent("GRU"))], 1))


def test_groups_of_other_channels_are_refused(port):
    with pytest.raises(ValueError, match="pytorch_compatible=True"):
        port(torch.nn.GroupNorm(2, 4), nn.GroupNorm(2, 4))


def compiles():
    calls = []
    counted = mx.compile(lambda x: calls.append(x) or x)
    counted(mx.array(0)), counted(mx.array(0))
    return len(calls) == 1


@pytest.mark.usefixtures("mlx_compiles")
@pytest.mark.parametrize("has_state", [False, True])
def test_a_probe_sees_into_a_compiled_function(has_state, path):
    old, new = in_torch(), in_mlx()
    compiled = mx.compile(lambda x: new(x), inputs=new.state if has_state else None)
    compiled(mx.array(X))
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(X)))
    tlx_optim.load(path, None, new, probe=lambda: compiled(mx.array(X)))
    np.testing.assert_allclose(new(mx.array(X)), old(torch.tensor(X)).detach(), atol=1e-5)
    assert compiles()


@pytest.mark.usefixtures("mlx_compiles")
def test_a_probe_leaves_compiling_off_if_it_was(path):
    model = in_mlx()
    mx.disable_compile()
    try:
        tlx_optim.save(path, None, model, probe=lambda: model(mx.array(X)))
        assert not compiles()
    finally:
        mx.enable_compile()


def test_a_probe_runs_a_half_model_in_float32_and_puts_it_back(path):
    old, new = in_mlx(), in_torch()
    old.set_dtype(mx.bfloat16)
    before, x = values(old), mx.array(X, mx.bfloat16)
    tlx_optim.save(path, None, old, probe=lambda: old(x))
    assert values(old) == before and old(x).dtype == mx.bfloat16
    tlx_optim.load(path, None, new, probe=lambda: new(torch.tensor(X).bfloat16().float()))
    assert new[0].weight.tolist() == before["layers.0.weight"]


def test_a_probe_leaves_running_statistics_alone(path):
    model = nn.Sequential(nn.Linear(32, 4), nn.BatchNorm(4))
    before = values(model)
    tlx_optim.save(path, None, model, probe=lambda: (model(mx.array(X)) ** 3).sum())
    assert values(model) == before


REFUSAL = r"'layers.0', 'layers.2' are quantized \(QuantizedLinear\).*dequantize_model"


@pytest.mark.parametrize("way", ["names", "probe", "mapping", "foreign"])
def test_a_quantized_model_takes_no_floats(way, path, tmp_path):
    old, new = in_torch(), in_mlx(bits=4)
    before = values(new)
    tlx_optim.save(path, None, old, probe=lambda: old(torch.tensor(X)))
    options = {
        "probe": {"probe": lambda: new(mx.array(X))},
        "mapping": {"mapping": tlx_optim.load(path, None, in_mlx()).mapping},
    }
    if way == "foreign":
        torch.save(old.state_dict(), path := tmp_path / "a.pt")
    with pytest.raises(ValueError, match=f"the model's {REFUSAL}"):
        tlx_optim.load(path, None, new, **options.get(way, {}))
    assert values(new) == before


def test_a_quantized_model_gives_no_floats(path, tmp_path):
    old = in_mlx(bits=4)
    tlx_optim.save(path, None, old)
    for new in in_torch(), in_mlx():
        with pytest.raises(ValueError, match=f"the file's {REFUSAL}"):
            tlx_optim.load(path, None, new)
    with pytest.raises(ValueError, match=REFUSAL):
        tlx_optim.load(path, None, in_mlx(bits=8))
    torch.save(in_torch().state_dict(), tmp_path / "like.pt")
    for options in {}, {"like": tmp_path / "like.pt"}:
        with pytest.raises(ValueError, match=REFUSAL):
            tlx_optim.export(tmp_path / "a.pt", old, **options)
    assert not (tmp_path / "a.pt").exists()


@pytest.mark.parametrize("layer", [nn.Embedding(4, 64), SwitchLinear(64, 4, 2)], ids=type)
def test_other_quantized_layers_are_refused_too(layer, port):
    with pytest.raises(ValueError, match=f"quantized \\(Quantized{type(layer).__name__}"):
        port(nn.Sequential(layer), nn.Sequential(layer.to_quantized()))


def with_adapters(seed):
    mx.random.seed(0)
    model = in_mlx(bits=4).freeze()
    mx.random.seed(seed)
    model.layers[0] = LoRALinear.from_base(model.layers[0], r=2)
    return model


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("rule", [tlx_optim.AdamW, tlx_optim.Muon])
def test_adapters_over_a_quantized_base_train_and_resume(rule, trainable_only, path):
    def train(model, opt):
        for _ in range(2):
            opt.backward(lambda: (model(mx.array(X)) ** 2).mean())
            opt.step(), opt.zero_grad()
        return values(model)

    old, new = with_adapters(1), with_adapters(2)
    first, second = rule(0.01, params=old), rule(0.01, params=new)
    before, after = values(old), train(old, first)
    assert {x for x in before if before[x] != after[x]} == {"layers.0.lora_a", "layers.0.lora_b"}
    tlx_optim.save(path, first, old, trainable_only=trainable_only)
    tlx_optim.load(path, second, new)
    assert train(new, second) == train(old, first)


def test_muon_sees_experts_and_adapters_for_what_they_are():
    model = nn.Module()
    model.words = LoRAEmbedding(11, 6, r=2)
    model.dense = LoRALinear(6, 5, r=2)
    model.mixture = LoRASwitchLinear(6, 4, 3, r=2, bias=True)
    opt = tlx_optim.Muon(params=model)
    weights = kit("mlx").weights(model)
    opt.apply_gradients(zip(tree_map(lambda x: mx.ones(x.shape), weights), weights))
    assert {name: shape for name, (rule, shape) in seen(opt).items() if rule == "Muon"} == {
        "dense.linear.weight": "(5, 6)",
        "dense.lora_a": "(2, 6)",
        "dense.lora_b": "(5, 2)",
        "mixture.linear.weight": "3 of (4, 6)",
        "mixture.lora_a": "3 of (2, 6)",
        "mixture.lora_b": "3 of (4, 2)",
    }
