"""One row in each framework's table is all that a new type of layer needs."""

import importlib

import numpy as np
import pytest
import torch

import tlx_optim
from tests.helpers.files_kit import framework_load, framework_save, randomised
from tests.helpers.support import FRAMEWORKS, python
from tlx_optim.checkpoint.contents import contents_of
from tlx_optim.cli import main
from tlx_optim.layers.roles import BIAS, Role
from tlx_optim.layers.table import Row
from tlx_optim.layers.tables.equinox import EQUINOX
from tlx_optim.layers.tables.flax import FLAX
from tlx_optim.layers.tables.keras import KERAS
from tlx_optim.layers.tables.linen import LINEN
from tlx_optim.layers.tables.mindspore import MINDSPORE
from tlx_optim.layers.tables.mlx import MLX
from tlx_optim.layers.tables.paddle import PADDLE
from tlx_optim.layers.tables.tensorlayerx import TENSORLAYERX
from tlx_optim.layers.tables.torch import TORCH

needs_paddle = pytest.mark.skipif("paddle" not in FRAMEWORKS, reason="not in TEST_BACKENDS")
X, Y = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")


@pytest.fixture
def add_bilinear():
    """Teaches the tables `Bilinear`, whose bias is (out,) in torch and (1, out) in Paddle."""
    before = list(TORCH.rows), list(PADDLE.rows)

    def add():
        def settings(layer):
            return {"mode": getattr(layer, "mode", "plain")}

        weight = Role("weight", "out first second -> out first second")
        in_paddle = {"weight": weight, "bias": Role("bias", "1 out -> out")}
        TORCH.rows.append(Row("Bilinear", "bilinear", {"weight": weight, "bias": BIAS}, settings))
        PADDLE.rows.append(Row("Bilinear", "bilinear", in_paddle, settings))

    yield add
    TORCH.rows[:], PADDLE.rows[:] = before


def bilinear(framework, seed):
    nn = importlib.import_module(framework).nn
    return randomised(nn.Sequential(nn.Bilinear(3, 3, 3)), seed)  # No size tells the axes apart.


def result(framework, model):
    backend = tlx_optim.get_backend(framework)
    return model[0](backend.from_numpy(X), backend.from_numpy(Y))


def assert_alike(in_torch, in_paddle):
    expected = result("torch", in_torch).detach().numpy()
    np.testing.assert_allclose(result("paddle", in_paddle).numpy(), expected, atol=1e-5)


def step(framework, model, optimizer):
    with optimizer.record():
        loss = (result(framework, model) ** 2).mean()
    optimizer.backward(loss), optimizer.step(), optimizer.zero_grad()


@needs_paddle
def test_a_new_row_lets_a_run_cross(add_bilinear, tmp_path):
    old, new, path = bilinear("torch", 1), bilinear("paddle", 2), tmp_path / "run.safetensors"
    first, second = tlx_optim.Adam(0.1, params=old), tlx_optim.Adam(0.1, params=new)
    step("torch", old, first)
    tlx_optim.save(path, first, old)
    with pytest.raises(ValueError, match="Bilinear"):
        tlx_optim.load(path, second, new)
    add_bilinear()
    tlx_optim.save(path, first, old)
    tlx_optim.load(path, second, new)
    step("torch", old, first), step("paddle", new, second)
    assert_alike(old, new)
    new[0].mode = "another"
    with pytest.raises(ValueError, match='mode is "plain" in the file and "another" here'):
        tlx_optim.load(path, None, new)


@needs_paddle
@pytest.mark.parametrize(("source", "target"), [("torch", "paddle"), ("paddle", "torch")])
def test_a_new_row_reads_and_writes_the_frameworks_files(add_bilinear, source, target, tmp_path):
    names = {"torch": "a.pt", "paddle": "a.pdparams"}
    models = {source: bilinear(source, 1), target: bilinear(target, 2)}
    theirs = framework_save(source, models[source], tmp_path / names[source])
    exported = tmp_path / names[target]
    with pytest.raises(ValueError, match="unknown"):
        tlx_optim.load(theirs, None, models[target])
    with pytest.raises(ValueError, match="unknown"):
        tlx_optim.export(exported, models[source])
    add_bilinear()
    tlx_optim.load(theirs, None, models[target])
    assert_alike(models["torch"], models["paddle"])
    tlx_optim.export(exported, models[source])
    models[target] = framework_load(target, bilinear(target, 3), exported)
    assert_alike(models["torch"], models["paddle"])


def test_a_new_row_tells_the_optimizer_what_is_a_matrix(add_bilinear):
    def are_matrices():
        return [view.is_matrix for view in contents_of(bilinear("torch", 1), None).views.values()]

    assert are_matrices() == [None, False]
    add_bilinear()
    assert are_matrices() == [True, False]


def test_a_registered_subclass_keeps_what_its_base_row_says():
    class Renamed(torch.nn.LayerNorm):
        def __init__(self):
            super().__init__(3, eps=0.5)
            self.gain, self.weight = self.weight, None

    tlx_optim.register_layer(Renamed, "layer_norm", {"gain": "weight"})
    bias, gain = contents_of(Renamed(), None).entries
    assert (bias.kind, gain.parts[0].role, gain.settings["eps"]) == ("layer_norm", "weight", 0.5)


@needs_paddle
def test_a_file_of_paddles_compat_attention_has_the_layouts_of_its_row(tmp_path):
    import paddle

    old = randomised(paddle.compat.nn.MultiheadAttention(4, 2), 1)
    path = framework_save("paddle", old, tmp_path / "a.pdparams")
    assert main(["convert", str(path), str(tmp_path / "a.pt")]) == 0
    new = framework_load("torch", torch.nn.MultiheadAttention(4, 2), tmp_path / "a.pt")
    for name, weight in new.state_dict().items():
        np.testing.assert_array_equal(weight, old.state_dict()[name].numpy())


TABLES = [
    ("torch", TORCH),
    ("tensorflow", KERAS),
    ("tensorflow", TENSORLAYERX),
    ("paddle", PADDLE),
    ("mindspore", MINDSPORE),
    ("jax", FLAX),
    ("jax", LINEN),
    ("jax", EQUINOX),
    ("mlx", MLX),
]


@pytest.mark.parametrize(
    "table", [pytest.param(x, id=x.module) for name, x in TABLES if name in FRAMEWORKS]
)
def test_each_class_that_a_table_names_exists(table, request):
    """A misspelt or renamed class would only make its layers unknown."""
    if table is TENSORLAYERX:
        request.getfixturevalue("tlx")
    # `mint.nn` borrows all of PyTorch's rows, and gains their classes release by release.
    for row in (row for row in table.rows if row.module != "mindspore.mint.nn"):
        module = importlib.import_module(row.module or table.module)
        for name in row.classes.split():
            assert isinstance(getattr(module, name), type)


def test_the_tables_import_no_framework():
    python(
        "import sys, tlx_optim.layers.tables.flax\n"
        "assert not {'torch', 'keras', 'paddle', 'mindspore', 'jittor', 'jax'} & set(sys.modules)"
    )
