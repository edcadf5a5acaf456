"""The Triton kernels, with no card: in Triton's interpreter, and compiled for real ones.

Triton chooses between the two when it is imported, so the interpreter gets a process of its own.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tlx_optim
from tests.cuda.ahead_of_time import binary, grids, ptx
from tests.cuda.cases import CLIPS, MATRIX_RULES, OPTIMIZERS
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Case, Unavailable
from tlx_optim.testing.conformance import built_in_optimizers

ROOT = Path(__file__).parents[2]
#: The sums of a norm do fuse their products, in float64.
INEXACT = r"\.(approx|full|ftz)\b|\bfma\.rn\.f32"


def python(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_")} | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def test_the_card_command_passes_in_the_interpreter_with_only_torch_and_triton(tmp_path):
    absent = ["pytest", "numba", "matplotlib", "jax", "timm"]
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "runpy.run_module('tests.cuda', run_name='__main__')"
    result = python("-c", script, "--interpret", "--json", str(tmp_path / "figures.json"))
    assert result.returncode == 0, result.stdout + result.stderr
    passed = re.findall(r"^(\w+): (\d+) of \2 checks pass", result.stdout, re.MULTILINE)
    assert [path for path, _ in passed] == ["jax", "auto", "generated", "native", "ops"]
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["checks"]["jax: AdamW"]["detail"] == "it needs jax"
    assert figures["milliseconds"]["tiny"]["AdamW"].keys() == {"torch fused", "drop-in", "portable"}


def test_the_card_command_fails_without_a_card():
    result = python("-m", "tests.cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "finds no CUDA card" in result.stderr


def test_the_checks_cover_every_optimizer():
    ours = {type(build()).__name__ for build in (OPTIMIZERS | MATRIX_RULES).values()}
    assert len(ours - {"Optimizer"}) == len(built_in_optimizers())


@pytest.mark.exhaustive(when=lambda capability, name, **_: capability == 80 and name != "AMSGrad")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "clip", "dtype"),
    [
        ("AMSGrad", "global norm", "float32"),
        ("LARS", "value", "bfloat16"),
        ("SGD", None, "float16"),
    ],
)
def test_compiles_to_vector_accesses_and_exact_arithmetic(name, clip, dtype, capability):
    for grid in grids(OPTIMIZERS[name](grad_clip=CLIPS.get(clip)), dtype):
        text = ptx(grid, capability)
        assert f".target sm_{capability}" in text
        assert "ld.global.v4" in text
        assert not re.search(INEXACT, text)
    assert "st.global.v4" in text
    if name == "AMSGrad":
        assert "sqrt.rn.f32" in text and "div.rn.f32" in text


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.exhaustive), 90])
def test_the_other_operations_compile(capability):
    for grid in grids(OPTIMIZERS["a user's rule"](), "float64"):
        assert "sqrt.rn.f64" in ptx(grid, capability)
        if grid.part.norms:
            assert "sqrt.rn.f64" in binary(grid.each_norm_source(), capability).asm["ptx"]


@pytest.mark.parametrize(
    ("slot_dtype", "dtype"),
    [("int8", "bfloat16"), pytest.param("bfloat16", "float16", marks=pytest.mark.exhaustive)],
)
def test_small_slots_compile_to_vector_accesses(slot_dtype, dtype):
    (grid,) = grids(tlx_optim.Adam(slot_dtype=slot_dtype, residual=False), dtype)
    text = ptx(grid, 90)
    assert "ld.global.v4" in text and bool(re.search(INEXACT, text)) == (slot_dtype == "int8")


def test_compiles_with_no_writable_home(tmp_path):
    # Nothing can be made under a file, not even by root.
    (tmp_path / "file").touch()
    (temporary := tmp_path / "temporary").mkdir()
    script = (
        "import tlx_optim; from tests.cuda.ahead_of_time import grids, ptx\n"
        "print(ptx(*grids(tlx_optim.SGD(), 'float32'), 80))"
    )
    home = str(tmp_path / "file" / "home")
    result = python("-c", script, HOME=home, XDG_CACHE_HOME=home, TMPDIR=str(temporary))
    assert ".target sm_80" in result.stdout, result.stderr
    assert not list(temporary.glob("tlx_optim*"))


def on_a_card(irregularity=None):
    update = Update(tlx_optim.Adam()._store.settings.rule)
    return Case(update, None, "float32", "float32", "cuda:0", irregularity)


def test_refusals_name_their_cause(monkeypatch):
    backend = tlx_optim.get_backend("torch")
    with pytest.raises(Unavailable, match="has gaps"):
        backend.kernels.generated(on_a_card("the weight has gaps"))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(Unavailable, match="unset TRITON_INTERPRET"):
        backend.kernels.generated(on_a_card())


def test_without_triton_a_step_takes_another_path_and_says_why(monkeypatch):
    import torch

    monkeypatch.setenv("TRITON_INTERPRET", "1")  # The CPU is then planned as a card is.
    monkeypatch.setitem(sys.modules, "triton", None)
    weight, optimizer = torch.zeros(2, requires_grad=True), tlx_optim.Lion(1.0)
    with pytest.warns(UserWarning, match='pip install triton.*kernel="ops"'):
        optimizer.apply_gradients([(torch.ones(2), weight)])
    assert weight.tolist() == [-1, -1] and "pip install triton" in optimizer.explain()
