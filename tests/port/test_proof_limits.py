"""Mistakes that no output of the probe's batch shows, and which a proof must not pass over."""

import copy

import pytest
import torch
import transformers
from torch import nn

import tlx_optim
from tests.real_models import llama

X = torch.linspace(-2, 2, 40).reshape(5, 8).sin()


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)

    def save(model, probe):
        tlx_optim.save(tmp_path / "f", None, model, probe=probe)
        return tmp_path / "f"

    return save


class WithToken(nn.Module):
    def __init__(self, **more):
        super().__init__()
        self.mask_token, self.dense = nn.Parameter(torch.zeros(8)), nn.Linear(8, 3)
        self.more = nn.ModuleDict(more)

    def forward(self, x):
        return self.dense(x)


def test_verify_finds_rows_of_a_table_that_the_batch_does_not_use(saved):
    old, ids = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 3)), torch.arange(20)
    path, new = saved(old, lambda: old(ids)), copy.deepcopy(old)
    new[0].weight.data[20:] = 0
    assert tlx_optim.verify(path, new, lambda: new(ids)).first == "0"


def test_an_idle_expert_in_a_stack_is_unproven_and_verify_compares_it(saved):
    old = llama.tiny("mixtral", num_local_experts=16, num_experts_per_tok=1)
    ids, new = llama.tokens(shape=(1, 4)), copy.deepcopy(old)
    path = saved(old, lambda: llama.logits(old, ids))
    report = tlx_optim.load(path, None, new, probe=lambda: llama.logits(new, ids))
    assert "model.layers.0.mlp.experts" in report.comparison.unproven
    for expert in new.model.layers[0].mlp.experts.down_proj.data:
        expert *= -1
        if not torch.equal(llama.logits(new, ids), llama.logits(old, ids)):
            expert *= -1
    comparison = tlx_optim.verify(path, new, lambda: llama.logits(new, ids))
    assert comparison.first == "model.layers.0.mlp.experts"


def test_a_token_that_changes_no_output_is_unproven_and_verify_compares_it(saved):
    old, new = WithToken(), WithToken()
    path = saved(old, lambda: old(X))
    report = tlx_optim.load(path, None, new, probe=lambda: new(X))
    assert report.comparison.unproven == ("mask_token",)
    new.mask_token.data += 1
    assert tlx_optim.verify(path, new, lambda: new(X)).first == "mask_token"


def test_verify_names_a_layer_that_only_one_side_has(saved):
    old, new = WithToken(extra=nn.Linear(8, 4)), WithToken(other=nn.Linear(8, 5))
    new.dense = old.dense
    comparison = tlx_optim.verify(saved(old, lambda: old(X)), new, lambda: new(X))
    assert "more.other" in comparison.unproven
    assert "has no place for 'more.extra.weight'" in str(comparison)


@pytest.mark.parametrize("forgotten", ["weight", "bias"])
def test_a_layer_that_ignores_a_fresh_tensor_is_refused(saved, forgotten):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            tensors = {"weight": self.weight, "bias": self.bias, forgotten: None}
            return nn.functional.layer_norm(x, (8,), **tensors)

    old, new = (nn.Sequential(norm(8), nn.Linear(8, 3)) for norm in (nn.LayerNorm, Norm))
    path = saved(old, lambda: old(X))
    with pytest.raises(ValueError, match=f"do not use '0.{forgotten}'"):
        tlx_optim.load(path, None, new, probe=lambda: new(X))
    assert tlx_optim.load(path, None, new, probe=lambda: new(X), allow=["unused"]).notes


def test_masked_logits_do_not_hide_an_error_in_the_others(saved):
    model, mask = nn.Linear(8, 10), torch.arange(10) > 7
    path = saved(model, lambda: model(X).masked_fill(mask, -1e9))
    assert tlx_optim.verify(path, model, lambda: model(X).masked_fill(mask, -1e9)).agrees
    comparison = tlx_optim.verify(path, model, lambda: (-3 * model(X)).masked_fill(mask, -1e9))
    assert comparison.first == "output" and "another order" not in str(comparison)


def test_a_table_cut_to_a_quarter_is_no_padding(saved):
    old, new = (nn.Sequential(nn.Embedding(rows, 6), nn.Linear(6, 3)) for rows in (32, 8))
    ids = torch.arange(7)
    with pytest.raises(ValueError, match="8 rows on one side and 32 on the other"):
        tlx_optim.load(saved(old, lambda: old(ids)), None, new, probe=lambda: new(ids))


def test_fresh_attention_may_ignore_its_key_bias(saved, keras):
    old, x = nn.MultiheadAttention(8, 2, batch_first=True), X[None]
    new = keras.layers.MultiHeadAttention(2, 4)
    new(x.numpy(), x.numpy())
    path = saved(old, lambda: old(x, x, x)[0])
    report = tlx_optim.load(path, None, new, probe=lambda: new(x.numpy(), x.numpy()))
    assert report.comparison.agrees


def test_weights_too_small_to_show_a_mistake_prove_nothing(saved):
    def load(spread, **options):
        config = llama.tiny(initializer_range=spread).config
        model = transformers.AutoModelForCausalLM.from_config(config).eval()

        def probe():
            return llama.logits(model, llama.tokens())

        return tlx_optim.load(saved(model, probe), None, model, probe=probe, **options)

    with pytest.raises(ValueError, match="initializer_range=0.2"):
        load(0.02)
    assert "so small" in str(load(0.02, allow=["small_weights"]))
    assert "so small" not in str(load(0.2))
