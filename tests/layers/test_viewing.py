"""Which weights Muon takes for hidden matrices, and which it refuses to guess."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch import nn

import tlx_optim
import tlx_optim.torch
from tests.helpers.support import seen

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 40, "intermediate_size": 24, "tie_word_embeddings": False}
DECODER = {**TEXT, "num_key_value_heads": 1, "pad_token_id": 0}
MOE = {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
IMAGE = {**SIZES, "intermediate_size": 24, "image_size": 8, "patch_size": 4}
SEQ2SEQ = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
}

#: Each architecture's config, and the weights with two axes or more that are to get AdamW.
ARCHITECTURES = {
    # As many words as hidden units, so that sizes alone do not tell the output layer.
    "LlamaForCausalLM": (DECODER | {"vocab_size": 24}, "embed_tokens|lm_head"),
    "MixtralForCausalLM": (MOE, "embed_tokens|lm_head"),
    "GptOssForCausalLM": (MOE | {"head_dim": 8}, "embed_tokens|lm_head|proj_bias"),
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 40}, "wte|wpe"),
    "BertForMaskedLM": (TEXT, "_embeddings|predictions.decoder"),
    "T5ForConditionalGeneration": (
        {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 40},
        "shared|relative_attention_bias",
    ),
    "MambaForCausalLM": (TEXT | {"state_size": 4}, "embeddings|lm_head|A_log"),
    "WhisperForConditionalGeneration": (
        SEQ2SEQ | {"d_model": 16, "num_mel_bins": 4, "vocab_size": 40, "pad_token_id": 0},
        "embed_",
    ),
    "ViTForMaskedImageModeling": (IMAGE | {"encoder_stride": 4}, "_token|position_embeddings"),
    "SwinModel": (
        {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "image_size": 16, "window_size": 2},
        "relative_position_bias",
    ),
    "CLIPModel": ({"text_config": TEXT, "vision_config": IMAGE}, "(token|position)_embedding"),
    "Wav2Vec2ForCTC": (
        TEXT | {"conv_dim": [8], "conv_kernel": [3], "conv_stride": [2]},
        "lm_head|original0",
    ),
}


def build(name):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**ARCHITECTURES[name][0]))


def rules(optimizer):
    return {name: rule for name, (rule, _) in seen(optimizer).items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_hidden_matrices_get_muon_and_all_else_adamw(name):
    model, others = build(name), re.compile(ARCHITECTURES[name][1])
    weights = {key: x for key, x in model.named_parameters() if x.requires_grad}
    wanted = {k: "AdamW" if x.ndim < 2 or others.search(k) else "Muon" for k, x in weights.items()}
    optimizer = tlx_optim.Muon(1.0, params=model)
    assert {k: x for k, x in rules(optimizer).items() if x != "frozen"} == wanted
    # AdamW's first step is the sign of the gradient, and Muon's is not.
    before, grads = copy.deepcopy(weights), {k: torch.randn_like(x) for k, x in weights.items()}
    optimizer.apply_gradients((grads[key], x) for key, x in weights.items())
    for key, x in weights.items():
        is_sign = torch.allclose(before[key] - x, grads[key].sign(), atol=0.05)
        assert is_sign == (wanted[key] == "AdamW"), key


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_each_expert_gets_the_step_of_torchs_muon(name):
    from benchmarks.peers.muon import in_the_weights_dtype

    model = build(name)
    experts = model.model.layers[0].mlp.experts
    optimizer = tlx_optim.Muon(0.1, scale="original", params=model)
    for stack in (experts.gate_up_proj, experts.down_proj):
        outputs_first = (lambda x: x.mT) if experts.is_transposed else (lambda x: x)
        listed, grad = (
            [nn.Parameter(x.clone()) for x in outputs_first(stack.data)],
            torch.randn_like(stack),
        )
        for expert, own in zip(listed, outputs_first(grad)):
            expert.grad = own
        with in_the_weights_dtype():
            torch.optim.Muon(listed, 0.1, weight_decay=0).step()
        optimizer.apply_gradients([(grad, stack)])
        torch.testing.assert_close(outputs_first(stack.data), torch.stack(listed))


class Own(nn.Module):
    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.zeros(shape)))


def test_two_small_experts():
    model = Own(experts=(2, 2, 2))
    grad = torch.diag(torch.tensor([1, 0.1])).expand(2, 2, 2)
    tlx_optim.Muon(1, scale="original", params=model).apply_gradients([(grad, model.experts)])
    assert_allclose(model.experts.detach(), [np.diag([-0.702, -0.709])] * 2, atol=1e-3)


def test_a_users_own_tensors_go_by_their_names_and_shapes():
    tables = {"pos": (5, 8), "summary": (1, 1, 8), "grid": (1, 5, 8), "rel_pos_w": (5, 8)}
    matrices = {
        "weight": (8, 4),
        "W_in": (8, 4),
        "text_projection": (8, 4),
        "lora_B": (8, 2),
        "kv_b_proj": (8, 2),
    }
    model = Own(**tables, **matrices)
    model.lora_embedding_A = nn.ParameterDict({"default": torch.zeros(2, 40)})
    wanted = dict.fromkeys([*tables, "lora_embedding_A.default"], "AdamW")
    assert rules(tlx_optim.Muon(params=model)) == wanted | dict.fromkeys(matrices, "Muon")


@pytest.mark.parametrize(
    ("layers", "heads"),
    [
        ({"0": nn.Embedding(40, 8), "1": nn.Linear(8, 40), "2": nn.Linear(40, 40)}, ["2"]),
        ({"out": nn.Linear(8, 40), "words": nn.Embedding(40, 8), "mix": nn.Linear(8, 8)}, ["out"]),
        (
            {"words": nn.Embedding(37, 8), "head": nn.Linear(8, 40), "mix": nn.Linear(8, 8)},
            ["head"],
        ),
        ({"words": nn.Embedding(40, 8), "up": nn.Linear(8, 40), "down": nn.Linear(40, 8)}, []),
        ({"words": nn.Embedding(50, 8), "output": nn.Linear(8, 64)}, ["output"]),
        ({"positions": nn.Embedding(8, 8), "mix": nn.Linear(8, 8)}, []),
        ({"body": nn.Linear(4, 8), "head": nn.Linear(8, 10)}, []),
    ],
)
def test_the_output_layer_over_a_vocabulary(layers, heads):
    found = rules(tlx_optim.Muon(params=nn.ModuleDict(layers)))
    dense = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    assert [name for name in dense if found[f"{name}.weight"] == "AdamW"] == heads


def test_an_einsum_of_keras_with_an_axis_of_experts():
    import keras

    layer = keras.layers.EinsumDense("bed,edf->bef", (3, 6), bias_axes="ef")
    layer.build((None, 3, 4))
    found = seen(tlx_optim.Muon(params=layer))
    assert found == {"kernel": ("Muon", "3 of (6, 4)"), "bias": ("AdamW", "3 of (6,)")}


def stepped(optimizer, weights):
    weights = list(weights)
    optimizer.apply_gradients([(torch.ones_like(x), x) for x in weights])
    return list(rules(optimizer).values())


def assert_refused(optimizer, weights, message):
    weights = list(weights)
    before = copy.deepcopy(weights)
    with pytest.raises(ValueError, match=message):
        stepped(optimizer, weights)
    assert all(map(torch.equal, weights, before)) and optimizer.iterations == 0


def test_a_models_weights_without_the_model_are_refused():
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 8))
    table, matrix, bias = weights = list(model.parameters())
    by_decay = [{"params": [table, matrix]}, {"params": [bias], "weight_decay": 0}]
    for params in (None, weights, model.named_parameters(), by_decay):
        assert_refused(tlx_optim.Muon(params=params), weights, "Pass the model.*use_muon=False")
    for others in ({"use_muon": False}, {"optimizer": "AdamW"}):
        groups = [{"params": [matrix]}, {"params": [table, bias], **others}]
        assert stepped(tlx_optim.Muon(params=groups), weights) == ["Muon", "AdamW", "AdamW"]
    adapters = {"lm_head.lora_A.weight": table, "q.lora_A.weight": matrix}
    assert_refused(tlx_optim.Muon(params=adapters), [table, matrix], "'lm_head.lora_A.weight'")
    assert stepped(tlx_optim.Muon(), [table, matrix]) == ["Muon", "Muon"]
    assert stepped(tlx_optim.Muon(use_muon=True), [matrix, bias]) == ["Muon", "AdamW"]


def test_no_weight_is_updated_in_a_backward_pass_that_is_refused():
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 8))
    before = copy.deepcopy(model)
    optimizer = tlx_optim.Muon(params=model.parameters(), in_backward=True)
    with pytest.raises(ValueError, match="Pass the model"):
        optimizer.step(model(torch.arange(3)).sum())
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_a_bare_weight_of_three_axes_needs_its_group_to_say_what_it_is():
    w = nn.Parameter(torch.zeros(4, 3, 2))
    assert_refused(tlx_optim.Muon(), [w], "stacked=0.*stacked=1")
    assert_refused(tlx_optim.Muon(use_muon=True), [w], "stacked=0.*stacked=1")
    assert_refused(tlx_optim.Muon(), [nn.Parameter(torch.zeros(2, 4, 64, 48))], "stacked=1")
    for stacked, shape in [(0, "(4, 3, 2)"), (1, "4 of (3, 2)")]:
        optimizer = tlx_optim.Muon(params=[{"params": [w], "stacked": stacked}])
        assert seen(optimizer) == {"0": ("Muon", shape)}
    assert stepped(tlx_optim.Muon(), [nn.Conv2d(3, 4, 3).weight]) == ["Muon"]


@pytest.mark.parametrize(
    ("shape", "message", "settings"),
    [((5, 8), "use_muon=True", {"use_muon": True}), ((3, 5, 8), "stacked=1", {"stacked": 1})],
)
def test_a_tensor_whose_name_says_nothing_is_refused(shape, message, settings):
    model = Own(thing=shape)
    assert_refused(tlx_optim.Muon(params=model), model.parameters(), f"'thing'.*{message}")
    for group, rule in [(settings, "Muon"), ({"use_muon": False}, "AdamW")]:
        optimizer = tlx_optim.Muon(params=tlx_optim.groups(model, {"thing": group}))
        assert stepped(optimizer, model.parameters()) == [rule]
    model.thing.requires_grad, model.mix = False, nn.Linear(2, 2, bias=False)
    assert stepped(tlx_optim.Muon(params=model), model.mix.parameters()) == ["frozen", "Muon"]


def test_use_muon_overrides_the_model_also_between_steps():
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 8))
    optimizer = tlx_optim.Muon(params=model)
    for use_muon, slots in [(None, 5), (None, 5), (True, 4), (False, 6)]:
        optimizer.use_muon = use_muon
        stepped(optimizer, model.parameters())
        assert sum(len(x.slots) for x in optimizer._store.records.values()) == slots


@pytest.mark.parametrize("how", ["file", "state"])
def test_a_resumed_run_keeps_its_choices(how, tmp_path):
    """Earlier releases took the output layer and any tensor of the user's for a matrix."""

    def new_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(40, 8), Own(thing=(5, 8)), nn.Linear(8, 40))

    old, new = new_model(), new_model()
    first = tlx_optim.Muon(0.1, params=old)
    for record in list(first._store.records.values())[1:3]:
        record.view = record.view._replace(is_matrix=True)
    wanted = stepped(first, old.parameters())
    second = tlx_optim.Muon(params=new)
    if how == "file":
        tlx_optim.save(tmp_path / "run.safetensors", first, old)
        tlx_optim.load(tmp_path / "run.safetensors", second, new)
    else:
        new.load_state_dict(old.state_dict())
        second.load_state_dict(first.state_dict())
    stepped(first, old.parameters())
    assert stepped(second, new.parameters()) == wanted == ["AdamW", "Muon", "Muon", "AdamW"]
    assert all(map(torch.equal, old.parameters(), new.parameters()))


def drop_in_steps(optimizer, model, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for x in model.parameters():
            x.grad = torch.randn_like(x)
        optimizer.step()
    return [x.detach().clone() for x in model.parameters()]


def test_the_drop_in_takes_groups_as_muons_authors_write_them():
    model = nn.Sequential(nn.Embedding(40, 8), Own(thing=(3, 4, 8)), nn.Linear(8, 4))
    other, adamw = copy.deepcopy(model), {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.1}
    table, stack, matrix, bias = model.parameters()
    with pytest.raises(ValueError, match="Pass the model"):
        drop_in_steps(tlx_optim.torch.Muon([table, matrix, bias]), model, [0])
    groups = [
        {"params": [matrix], "use_muon": True},
        {"params": [stack], "stacked": 1},
        {"params": [table, bias], "use_muon": False, **adamw},
    ]
    optimizer = tlx_optim.torch.Muon(groups, lr=0.1)
    assert seen(optimizer.wrapped)["0"] == ("Muon", "(4, 8)")
    found = drop_in_steps(optimizer, model, range(3))
    theirs = torch.optim.AdamW(other.parameters(), weight_decay=0.1, **adamw)
    wanted = drop_in_steps(theirs, other, range(3))
    torch.testing.assert_close(found[::3], wanted[::3])
    assert seen(optimizer.wrapped)["1"] == ("Muon", "3 of (4, 8)")
    optimizer.param_groups[1]["stacked"] = 0
    optimizer.step()
    assert seen(optimizer.wrapped)["1"] == ("Muon", "(3, 4, 8)")


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("name", ["Muon", "Adafactor", "Lamb"])
def test_torchs_state_dict_keeps_the_choices(name, is_recorded):
    old, new = build("GptOssForCausalLM"), build("GptOssForCausalLM")
    kind = getattr(tlx_optim.torch, name)
    first, second = kind(old), kind(new)
    assert " of (" in first.wrapped.explain()
    for record in first.wrapped._store.records.values():  # As earlier releases saw them.
        if "embed" not in record.name:
            record.view = record.view.bare(record.shape)
    drop_in_steps(first, old, range(2))
    state = copy.deepcopy(first.state_dict())
    if not is_recorded:
        state.pop("tlx_optim_views", None)
        state["param_groups"][0].pop("sees_stacks", None)
    new.load_state_dict(old.state_dict())
    second.load_state_dict(state)
    torch.testing.assert_close(drop_in_steps(second, new, [2]), drop_in_steps(first, old, [2]))


@pytest.mark.parametrize("name", ["Muon", "Lamb"])
@pytest.mark.parametrize("form", ["drop-in", "to_native"])
def test_stacks_stay_stacks_through_a_distributed_checkpoint(name, form, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    def new():
        model = type("SparseMoEBlock", (Own,), {})(w1=(3, 4, 8), b1=(3, 4))
        if form == "drop-in":
            return model, getattr(tlx_optim.torch, name)(model)
        return model, tlx_optim.to_native(tlx_optim.create(name, params=model))

    (old, first), (model, second) = new(), new()
    drop_in_steps(first, old, range(2))
    dcp.save(get_optimizer_state_dict(old, first), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(state := get_optimizer_state_dict(model, second), checkpoint_id=tmp_path, no_dist=True)
    set_optimizer_state_dict(model, second, state)
    model.load_state_dict(old.state_dict())
    assert [shape for _, shape in seen(second.wrapped).values()] == ["3 of (4, 8)", "3 of (4,)"]
    torch.testing.assert_close(drop_in_steps(second, model, [2]), drop_in_steps(first, old, [2]))


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_run_of_the_last_release_goes_on_with_muon_on_its_head(framework):
    backend = tlx_optim.get_backend(framework)
    if framework == "torch":
        layers = {"words": nn.Embedding(6, 4), "mix": nn.Linear(4, 4)}
        model = nn.ModuleDict(layers | {"lm_head": nn.Linear(4, 6, bias=False)})
    else:
        import paddle

        layers = {"words": paddle.nn.Embedding(6, 4), "mix": paddle.nn.Linear(4, 4)}
        model = paddle.nn.LayerDict(layers | {"lm_head": paddle.nn.Linear(4, 6, bias_attr=False)})
    optimizer = tlx_optim.Muon(params=model)
    assert rules(optimizer)["lm_head.weight"] == "AdamW"
    tlx_optim.load(
        Path(__file__).parents[1] / "data/version2_muon_head.safetensors", optimizer, model
    )
    optimizer.apply_gradients([(x.detach().sin(), x) for x in model.parameters()])
    head = backend.to_numpy(model["lm_head"].weight)
    # What the release itself gave at that step.
    wanted = [0.204669, 0.173972, -0.247159, 0.136197]
    assert_allclose(head[0] if framework == "torch" else head[:, 0], wanted, atol=1e-5)
