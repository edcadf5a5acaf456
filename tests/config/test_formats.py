"""YAML and TOML files read as the same JSON, and other libraries' schemas are named."""

import json
import sys

import pytest

from tests.helpers.config_kit import by_hand, model
from tlx_optim import from_config, lr
from tlx_optim.config.files import read_file

YAML = """\
# Réglages
optimizer: AdamW
lr:
  type: LinearWarmup
  learning_rate: {type: CosineAnnealingDecay, learning_rate: 1e-3, T_max: 010}
  warmup_steps: 2
  start_lr: 0
  end_lr: 1.0E-3
amsgrad: yes
grad_clip: {type: ClipByGlobalNorm, clip_norm: 1, norm_type: .inf}
groups:
  - params: "*.bias"
    weight_decay: .25
"""
TOML = """\
# Réglages
optimizer = "AdamW"
amsgrad = true
grad_clip = {type = "ClipByGlobalNorm", clip_norm = 1, norm_type = inf}

[lr]
type = "LinearWarmup"
learning_rate = {type = "CosineAnnealingDecay", learning_rate = 1e-3, T_max = 10}
warmup_steps = 2
start_lr = 0
end_lr = 1e-3

[[groups]]
params = "*.bias"
weight_decay = 0.25
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.yaml", "utf-8"),
        ("a.yml", "utf-8-sig"),
        ("A.YAML", "utf-16"),
        ("a.toml", "utf-8"),
        ("A.TOML", "utf-8-sig"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, encoding, newline):
    path = tmp_path / name
    path.write_text(TOML if "toml" in name.lower() else YAML, encoding, newline=newline)
    assert from_config(path, params=model()).get_config() == by_hand(model()).get_config()


@pytest.mark.parametrize("name", ["a.yaml", "a.cfg", "a"])
def test_json_reads_the_same_under_other_names(tmp_path, name):
    text = '{"a": [1e-3, -1E5, 1.5e3, 0, 2.0, null, true, "1e-3", "0.embed"]}'
    (tmp_path / name).write_text(text)
    assert repr(read_file(tmp_path / name)) == repr(json.loads(text))


def test_yaml_merges_may_be_overridden_and_names_stay_names(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("[&a {params: 0.embed, lr: 1}, &b {<<: *a, lr: 2}, {<<: *b, params: 1.e}]")
    rows = [(group["params"], group["lr"]) for group in read_file(path)]
    assert rows == [("0.embed", 1), ("0.embed", 2), ("1.e", 2)]


def test_pyyaml_is_left_as_it_was(tmp_path):
    import yaml

    (tmp_path / "a.yaml").write_text(YAML)
    read_file(tmp_path / "a.yaml")
    assert yaml.safe_load("[1e-3, 010]") == ["1e-3", 8]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("yaml", b"", "expected a dict"),
        ("yaml", b"optimizer: SGD\nlr: 1\n'lr': 2", "'lr' is given twice"),
        ("yaml", b"lr: {type: Constant, type: Linear}", "'type' is given twice"),
        ("yaml", b"optimizer: SGD\n\tlr: 1", "not valid YAML.*line 2"),
        ("yaml", b"groups:\n- params: *.bias", "Quote a pattern"),
        ("yaml", b"optimizer: !!python/name:math.pi", "not valid YAML.*python/name"),
        ("yaml", b"optimizer: SGD\n---\nlr: 1", "single document"),
        ("yaml", b"optimizer: SGD\nlr: 1:30", "lr must be a number, got str '1:30'"),
        ("yaml", b"optimizer: SGD\nlr: .nan", "lr must be finite"),
        ("yaml", b"optimizer: SGD\nlr: &a {type: Repeat, period: 1, schedule: *a}", "recursive"),
        ("yaml", YAML.encode("cp1252"), "not valid YAML in UTF-8"),
        ("yaml", YAML.encode("utf-16-le"), "UTF-16 with a BOM"),
        ("yaml", b"[" * 600, "not valid YAML"),
        ("toml", b"", "'optimizer' is missing"),
        ("toml", b"lr = 1\nlr = 2\n", "not valid TOML.*overwrite.*line 2"),
        ("toml", b"optimizer = SGD", "not valid TOML.*line 1"),
        ("toml", TOML.encode("utf-16"), "not valid TOML in UTF-8"),
        ("toml", b"a = " + b"[" * 10**4, "not valid.*TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, suffix, content, message):
    path = tmp_path / f"bad.{suffix}"
    path.write_bytes(content)
    with pytest.raises((TypeError, ValueError), match=f"(?s)bad.{suffix}: .*{message}"):
        from_config(path)


def test_yaml_without_pyyaml_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    (tmp_path / "a.yaml").write_text("optimizer: SGD")
    with pytest.raises(ImportError, match=r'pip install "tlx_optim\[yaml\]"'):
        from_config(tmp_path / "a.yaml")


def test_keras_configs_are_named():
    import keras

    optimizer, schedule = keras.optimizers.Adam(), keras.optimizers.schedules.CosineDecay(1, 9)
    whole = keras.optimizers.serialize(optimizer)
    for config in (whole, optimizer.get_config(), {"optimizer": whole, "loss": "mse"}):
        with pytest.raises(ValueError, match="Keras's schema. Write {'optimizer'.*from_native"):
            from_config(config)
    for config in (keras.optimizers.schedules.serialize(schedule), schedule.get_config()):
        with pytest.raises(ValueError, match="^lr: this is Keras's schema. Write {'type'"):
            from_config({"optimizer": "SGD", "lr": config})
        with pytest.raises(ValueError, match="Keras's schema"):
            lr.from_config(config)


DEEPSPEED = {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.999]}}


@pytest.mark.parametrize(
    ("config", "owner"),
    [
        (DEEPSPEED, "DeepSpeed"),
        ({"optimizer": DEEPSPEED}, "DeepSpeed"),
        ({"train_batch_size": 8, "optimizer": {"type": "Adam"}}, "DeepSpeed"),
        ({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, "DeepSpeed"),
        ({"train_micro_batch_size_per_gpu": "auto"}, "DeepSpeed"),
        ({"optimizer": "SGD", "lr": {"type": "OneCycle", "params": {}}}, "DeepSpeed"),
        ({"_target_": "torch.optim.Adam", "lr": 1e-3}, "Hydra"),
        ({"optimizer": {"_target_": "torch.optim.Adam"}}, "Hydra"),
        ({"optimizer": "SGD", "lr": {"_target_": "torch.optim.lr_scheduler.StepLR"}}, "Hydra"),
    ],
)
def test_other_schemas_are_named(config, owner):
    with pytest.raises(ValueError, match=f"this is {owner}'s schema. Write"):
        from_config(config)
