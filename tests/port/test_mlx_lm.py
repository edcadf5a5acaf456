"""Ports between transformers' text models and mlx-lm's."""

import runpy
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.utils import MODEL_REMAPPING

import tlx_optim
from tests.helpers.mapping_kit import files_of
from tests.real_models.keras_hub_pairs.pair import LIMIT, difference
from tests.real_models.mlx_lm_pairs import PAIRS, UNPAIRED

#: Heads in a stack, a fused convolution, experts in a matrix, and experts whose rows alternate.
OTHER_FORMS = ["deepseek_v3", "olmo_hybrid", "dbrx", "gpt_oss"]
SAMPLE = [*OTHER_FORMS, "llama", "gemma3_text", "mamba2", "qwen3_moe"]

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def test_each_model_of_mlx_lm_has_a_pair_or_a_reason():
    files = (Path(mlx_lm.__file__).parent / "models").glob("*.py")
    models = {path.stem for path in files if "class ModelArgs(" in path.read_text()}
    paired = {MODEL_REMAPPING.get(name, name) for name in PAIRS}
    assert models - paired <= UNPAIRED.keys() and not paired & UNPAIRED.keys()


@pytest.mark.exhaustive(when=lambda name: name not in SAMPLE)
@pytest.mark.parametrize("name", sorted(PAIRS))
def test_a_model_of_transformers_ports_into_mlx_lm_and_goes_back(name):
    pair = PAIRS[name]()
    assert pair.error() > 100 * LIMIT
    pair.port().mapping.save("mapping.json")
    assert pair.error() <= LIMIT
    new = pair.new_target("float32")
    tlx_optim.load(pair.folder, None, new, mapping="mapping.json")
    assert pair.error(new) <= LIMIT
    tlx_optim.export("back", new, like=pair.folder, mapping="mapping.json")
    assert files_of(Path("back")) == files_of(pair.folder)


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_a_model_of_mlx_lm_ports_into_transformers(name):
    pair = PAIRS[name]()
    pair.port()
    pair.target.apply(lambda x: x + 0.1 * mx.sin(9 * x))
    assert pair.error() > 100 * LIMIT
    tlx_optim.save("mlx.safetensors", None, pair.target, probe=pair.target_probe())
    tlx_optim.load("mlx.safetensors", None, pair.source, probe=pair.source_probe())
    assert pair.error() <= LIMIT


def changed(name, **config):
    return replace(PAIRS[name], config=PAIRS[name].config | config)()


@pytest.mark.parametrize("values", [10, 12])
def test_latent_attention_ports_whichever_share_is_larger(values):
    pair = changed("deepseek_v3", v_head_dim=values)
    pair.port()
    assert pair.error() <= LIMIT


@pytest.mark.parametrize(
    ("name", "larger"),
    [
        ("deepseek_v3", {"num_attention_heads": 6, "num_key_value_heads": 6, "v_head_dim": 12}),
        ("gpt_oss", {"num_local_experts": 5, "intermediate_size": 20}),
    ],
)
def test_a_mapping_fits_other_sizes(name, larger):
    mapping, pair = PAIRS[name]().port().mapping, changed(name, hidden_size=48, **larger)
    tlx_optim.load(pair.folder, None, pair.target, mapping=mapping)
    assert pair.error() <= LIMIT


def test_muon_keeps_its_loss_curve_with_stacked_experts():
    pair = PAIRS["nemotron_h"]()  # Where transformers fuses gate and up, they are one matrix.
    pair.port()

    def train(model, probe):
        optimizer = tlx_optim.Muon(0.01, params=model)
        return [optimizer.step(lambda: (probe()[0] ** 2).mean()).item() for _ in range(4)]

    expected = train(pair.source, pair.source_probe())
    assert expected[-1] < 0.9 * expected[0]
    assert difference(expected, train(pair.target, pair.target_probe())) <= LIMIT


@pytest.mark.parametrize(
    ("name", "mistake", "first"),
    [
        ("deepseek_v3", {"rope_theta": 5e4}, "model.layers.0.self_attn.o_proj"),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}, "model.layers.0.linear_attn.o_"),
    ],
)
def test_another_setting_is_refused(name, mistake, first):
    with pytest.raises(tlx_optim.PortError, match=f"'{first}"):
        replace(PAIRS[name], more=mistake)().port()


@pytest.mark.exhaustive
def test_the_example_takes_smollm2_to_mlx_and_back():
    example = Path(__file__).parents[2] / "examples" / "port_mlx.py"
    (in_mlx, in_transformers), losses, error = runpy.run_path(str(example))["main"]()
    assert in_mlx == in_transformers
    assert losses[-1] < 0.7 * losses[0] and error <= LIMIT
