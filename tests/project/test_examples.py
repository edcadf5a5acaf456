"""The shared examples train alike on every framework, and on its fast path."""

import importlib
import re
from functools import cache

import pytest
from numpy.testing import assert_allclose

import tlx_optim
from tests.helpers import example_runs
from tests.helpers.manual import ROOT, blocks
from tests.helpers.support import FRAMEWORKS, run_in_main_environment, values


@pytest.fixture(autouse=True)
def _examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(example_runs.FOLDER)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the run of an example on a framework, which may be one of the other environment."""

    @cache
    def in_new_process(name):
        path = tmp_path_factory.mktemp("examples") / f"{name}.json"
        run_in_main_environment("tests.helpers.example_runs", name, path)
        return example_runs.read(path)

    def get(example, name):
        if name == "mindspore" or name not in FRAMEWORKS:
            return in_new_process(name)[example]
        return example_runs.run(example, name)

    return get


def assert_fast_path(framework, explanation):
    paths = set(re.findall(r"^(\w+): ", explanation, re.M))
    fast = {"generated", "native"} if framework.name == "tensorflow" else {"generated"}
    assert paths and paths <= fast, explanation


@pytest.mark.exhaustive(
    when=lambda framework, example: (
        example == "finetune" and framework in ("tensorflow", "jittor", "jax")
    )
)
@pytest.mark.parametrize("example", example_runs.EXAMPLES)
def test_the_example_learns_and_the_curves_agree(framework, example, run):
    result = run(example, framework.name)
    assert result.accuracy >= 0.95
    expected = run(example, "paddle" if framework.name == "torch" else "torch").losses
    assert_allclose(result.losses[:50], expected[:50], rtol=0, atol=1e-3)
    assert result.explanations
    for explanation in result.explanations:
        assert_fast_path(framework, explanation)


#: What a reader changes in the manual's portable loop to run it on each framework.
LOOP_EDITS = {
    "torch": {},
    "tensorflow": {
        "import torch": "import keras",
        "torch.nn.Linear(4, 1)": "keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])",
        "model.parameters()": "model.trainable_weights",
        "torch.randn(64, 4)": "keras.random.normal((64, 4))",
        "torch.randn(64, 1)": "keras.random.normal((64, 1))",
        "((model(x) - y) ** 2).mean()": "keras.ops.mean((model(x) - y) ** 2)",
    },
    "paddle": {"torch": "paddle"},
    "mindspore": {
        "torch.nn.Linear": "mindspore.nn.Dense",
        "model.parameters()": "model.trainable_params()",
        "torch.randn": "mindspore.ops.randn",
        "import torch": "import mindspore",
    },
    "jax": {
        "import torch": "import jax\nfrom flax import nnx",
        "torch.nn.Linear(4, 1)": "nnx.Linear(4, 1, rngs=nnx.Rngs(0))",
        "list(model.parameters())": "[model.kernel, model.bias]",
        "torch.randn(64, 4)": "jax.random.normal(jax.random.key(0), (64, 4))",
        "torch.randn(64, 1)": "jax.random.normal(jax.random.key(1), (64, 1))",
    },
    "mlx": {
        "import torch": "import mlx.core as mx\nfrom mlx import nn",
        "torch.nn.Linear": "nn.Linear",
        "list(model.parameters())": 'tlx_optim.SGD(params=model).param_groups[0]["params"]',
        "torch.randn(64, 4)": "mx.random.normal((64, 4))",
        "torch.randn(64, 1)": "mx.random.normal((64, 1))",
    },
    "jittor": {"torch": "jittor"},
}


def test_the_portable_loop_trains_each_frameworks_model(framework, tmp_path, monkeypatch):
    (code,) = blocks(ROOT / "docs/index.md")
    for old, new in LOOP_EDITS[framework.name].items():
        assert old in code
        code = code.replace(old, new)
    monkeypatch.chdir(tmp_path)
    set_up, training = re.split(r"^(?=for )", code, flags=re.M)
    exec(set_up, names := {})

    def loss():
        predicted, wanted = values(framework, [names["model"](names["x"]), names["y"]])
        return ((predicted - wanted) ** 2).mean()

    before = loss()
    exec(training, names)
    assert loss() < before
    assert_fast_path(framework, names["opt"].explain())
    resumed = tlx_optim.Adam()
    tlx_optim.load("run.safetensors", resumed, names["model"])
    assert resumed.iterations == 100


@pytest.mark.exhaustive
@pytest.mark.skipif(FRAMEWORKS == ["jittor"], reason="it compares the others")
def test_the_comparison_is_drawn(tmp_path, capsys):
    importlib.import_module("compare").compare(10, tmp_path / "curves.png")
    own, ours = (float(line.split()[-2]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours < 1e-4 < 0.1 < own
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
