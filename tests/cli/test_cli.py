"""The `tlx-optim` command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tlx_optim
from tests.helpers.porting_kits import BatchNorm, Dense, kit
from tlx_optim.cli import doctor, main


@pytest.fixture
def cli(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        if "--json" in words:
            return status, json.loads(out, parse_constant=pytest.fail)
        return status, out + err

    return run


def record(folder, steps=4, odd_step=None, **options):
    """Save after each step of Momentum on gradients of 1. At `odd_step`, that of b[0] is 2."""
    folder.mkdir()
    weights = {"w": np.zeros((2, 2)), "b": np.zeros(2)}
    opt = tlx_optim.Momentum(**{"lr": 0.5, "momentum": 0.5} | options)
    for step in range(1, steps + 1):
        grads = [np.ones((2, 2)), np.array([2.0 if step == odd_step else 1.0, 1.0])]
        opt.apply_gradients(zip(grads, weights.values()))
        tlx_optim.save(folder / f"{step}.safetensors", opt, weights)
    return folder


def test_inspect_shows_settings_and_tensors(cli, tmp_path):
    path = record(tmp_path / "a") / "2.safetensors"
    status, found = cli("inspect", path, "--json")
    assert status == 0
    assert (found["framework"], found["optimizer"]["iterations"]) == ("numpy", 2)
    summary = [(t["name"], t["shape"], t["count"], t["max_abs"]) for t in found["tensors"]]
    assert summary == [("w", [2, 2], 2, 1.25), ("b", [2], 2, 1.25)]
    status, text = cli("inspect", path)
    assert "2 tensors, 6 values" in text
    assert '"momentum": 0.5' in text


def test_inspect_shows_the_files_own_version(cli):
    path = os.path.join(os.path.dirname(__file__), "..", "data", "version1.safetensors")
    assert cli("inspect", path, "--json")[1]["format_version"] == 1
    assert ": format 1, " in cli("inspect", path)[1]


def test_the_commands_read_bfloat16_of_either_version(cli, tmp_path):
    import torch
    from safetensors.torch import load_file

    # The same run, which version 2 holds as float32.
    old, new = (Path(__file__).parents[1] / f"data/version{x}_bfloat16.safetensors" for x in (2, 3))
    assert cli("diff", old, new, "--rtol", 0, "--atol", 0)[0] == 0
    assert cli("inspect", new, "--json") == (
        0, cli("inspect", old, "--json")[1] | {"format_version": 3}
    )  # fmt: skip
    expected = load_file(new)["model/dense.weight"]
    for path in (old, new):
        assert cli("convert", path, tmp_path / "a.pt")[0] == 0
        found = torch.load(tmp_path / "a.pt")["dense.weight"]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_inspect_and_convert_where_frozen_weights_are_left_out(cli, tmp_path):
    model = kit("torch").build([("a", Dense(3, 4)), ("b", Dense(4, 2))], seed=0)
    model.a.requires_grad_(False)
    tlx_optim.save(tmp_path / "f", None, model, trainable_only=True)
    tensors = cli("inspect", tmp_path / "f", "--json")[1]["tensors"]
    assert [x["max_abs"] is None for x in tensors] == [True, True, False, False]
    assert "left out" in cli("inspect", tmp_path / "f")[1]
    command = "convert", tmp_path / "f", tmp_path / "f.pdparams", "--json"
    assert cli(*command)[1]["error"].endswith("pass --allow base")
    found = cli(*command, "--allow", "base")[1]
    assert found["keys"] == ["b.weight", "b.bias"]
    assert "leaves out the frozen 'a.weight', 'a.bias'" in found["warnings"][0]


def test_inspect_finds_nans(cli, tmp_path):
    tlx_optim.save(tmp_path / "f", None, {"good": np.ones(2), "bad": np.array([1, np.nan])})
    status, text = cli("inspect", tmp_path / "f")
    assert (status, text.splitlines()[-1]) == (1, "NaN or infinity in model/bad")
    assert cli("inspect", tmp_path / "f", "--json")[1]["tensors"][1]["max_abs"] == "nan"


def test_diff_lists_the_worst_first(cli, tmp_path):
    a = record(tmp_path / "a") / "2.safetensors"
    b = record(tmp_path / "b", odd_step=2) / "2.safetensors"
    assert cli("diff", a, a)[0] == 0
    status, found = cli("diff", a, b, "--json")
    # The buffer is 1.5 against 2.5, and the weight -1.25 against -1.75.
    rows = [(d["what"], d["name"][0], d["absolute"], d["relative"]) for d in found["differences"]]
    assert (status, rows) == (1, [("slot", "b", 1, 1 / 2.5), ("weight", "b", 0.5, 0.5 / 1.75)])
    assert len(cli("diff", a, b, "--json", "--rtol", 0.3)[1]["differences"]) == 1
    assert cli("diff", a, b, "--atol", 1)[0] == 0


def test_diff_names_settings_whatever_the_absolute_tolerance(cli, tmp_path):
    a, b = record(tmp_path / "a"), record(tmp_path / "b", weight_decay=1e-9)
    status, text = cli("diff", a / "1.safetensors", b / "2.safetensors", "--atol", 10)
    lines = [" ".join(line.split()[1:]) for line in text.splitlines()]
    assert status == 1
    assert "setting hyperparameters.weight_decay 0.0 -> 1e-09" in lines
    assert "setting iterations 1 -> 2" in lines


def test_diff_reports_what_has_no_counterpart(cli, tmp_path):
    nan = np.array([np.nan])
    a = {"old": np.ones(1), "shape": np.ones(2), "nan": nan, "both": nan, "type": np.ones(1)}
    b = {"new": np.ones(1), "shape": np.ones(3), "nan": np.ones(1), "both": nan}
    tlx_optim.save(tmp_path / "a", None, a)
    tlx_optim.save(tmp_path / "b", None, b | {"type": np.ones(1, "float32")})
    found = cli("diff", tmp_path / "a", tmp_path / "b", "--json")[1]["differences"]
    assert {d["name"]: d["detail"] for d in found} == {
        "old": "only in A",
        "new": "only in B",
        "shape": "shape (2,) -> (3,)",
        "nan": "NaN or infinity in different places",
        "type": "dtype float64 -> float32",
    }
    assert "only in" not in cli("diff", tmp_path / "a", tmp_path / "b", "--name", "old=new")[1]


def test_diff_sees_through_a_port(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")
    source = kit("torch").build([("fc", Dense(3, 3)), ("norm", BatchNorm(3, 0))], seed=0)
    target = kit("tensorflow").build([("a", Dense(3, 3)), ("b", BatchNorm(3, 0))], seed=1)
    first, second = tlx_optim.Adam(params=source), tlx_optim.Adam(params=target)
    kit("torch").train(source, first, x, 2)
    tlx_optim.save(tmp_path / "a", first, source)
    tlx_optim.load(tmp_path / "a", second, target)
    tlx_optim.save(tmp_path / "b", second, target)
    assert cli("diff", tmp_path / "a", tmp_path / "b", "--json")[1]["differences"] == []


def test_diff_finds_the_step_at_which_two_runs_part(cli, tmp_path):
    a, b = record(tmp_path / "a", steps=12), record(tmp_path / "b", steps=11, odd_step=10)
    (a / "notes.txt").write_text("not a checkpoint")
    status, found = cli("diff", a, b, "--json")
    assert (status, found["first_step"], found["steps_only_in_a"]) == (1, 10, [12])
    assert cli("diff", a, b)[1].startswith("the runs part at step 10 (they last agree at step 9)")
    assert cli("diff", a, record(tmp_path / "c", steps=3))[0] == 0


def test_errors_have_status_2(cli, tmp_path):
    folder, empty, cut = record(tmp_path / "a"), record(tmp_path / "b", 0), record(tmp_path / "c")
    good = folder / "1.safetensors"
    (cut / "2.safetensors").write_bytes(good.read_bytes()[:-1])
    for words, message in [
        (("inspect", tmp_path / "nothing"), "No such file"),
        (("inspect", cut / "2.safetensors"), "truncated"),
        (("diff", folder, cut), "truncated"),
        (("diff", folder, good), "not one of each"),
        (("diff", folder, empty), "holds no checkpoint"),
        (("diff", good, good, "--rtol", "nan"), "--rtol must be finite"),
        (("diff", good, good, "--name", "w"), "IN_A=IN_B"),
        (("diff", good, good, "--name", "w=x"), "sends 'w' to 'x'"),
        (("doctor", "pytorhc"), "unknown backend"),
    ]:
        status, text = cli(*words)
        assert status == 2
        assert message in text
        assert message in cli(*words, "--json")[1]["error"]


def test_text_from_a_file_cannot_control_the_terminal(cli, tmp_path):
    name = "a\x1b[2J\x9b\r\n\u202e\x07"
    a, b = tmp_path / "a\x1b", tmp_path / "b"
    tlx_optim.save(a, None, {name: np.array([np.nan])})
    tlx_optim.save(b, None, {name: np.zeros(1)})
    report = str(tlx_optim.load(a, None, {name: np.zeros(1)}))
    for text in (cli("inspect", a)[1], cli("diff", a, b)[1], report):
        assert r"a\x1b[2J\x9b\r\n\u202e\x07" in text
        assert text.replace("\n", "").isprintable()


def test_inspect_and_diff_import_no_framework(tmp_path):
    path = str(record(tmp_path / "a") / "1.safetensors")
    for words in (["inspect", path], ["diff", path, path]):
        command = [sys.executable, "-X", "importtime", "-m", "tlx_optim", *words]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
        assert "safetensors" in imported
        assert not imported & {"torch", "tensorflow", "keras", "paddle", "mindspore", "numba"}


def test_the_doctors_check_passes_on_each_backend(backend):
    result = doctor.check_parity(backend.name)
    assert result["problem"] is None
    assert 0 < max(result["errors"].values()) < 2e-5
    assert result["version"][0].isdigit()


def test_doctor_survives_a_framework_that_crashes(cli, tmp_path, monkeypatch):
    (tmp_path / "paddle.py").write_text(
        "import os, sys; print('oh no', file=sys.stderr); os._exit(9)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, found = cli("doctor", "paddle", "numpy", "--json")
    paddle, numpy = found["backends"]
    assert (status, paddle["status"], numpy["status"]) == (1, "failed", "ok")
    assert paddle["problem"] == "the check ended with status 9. oh no"
    assert (numpy["version"], numpy["devices"]) == (np.__version__, ["cpu"])


def test_doctor_gives_up_on_a_framework_that_hangs(cli, tmp_path, monkeypatch):
    (tmp_path / "paddle.py").write_text("import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, text = cli("doctor", "paddle", "--timeout", 0.3)
    assert (status, text.splitlines()[-1]) == (1, "paddle: the check took more than 0.3 s")
