"""Small slots in files, in the frameworks' own forms of an optimizer, and in compiled steps."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file

import tlx_optim
from tests.helpers.compiled_kits import COMPILERS, in_temporary_folder  # noqa: F401
from tests.helpers.support import BACKENDS, apply, tensor, weight
from tlx_optim.cli.inspect import inspect

pytestmark = pytest.mark.skipif("jittor" in BACKENDS, reason="Jittor has no small slots")

SHAPE = (70, 67)


def normal(seed, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(name):
    """A layer of 67 inputs and 70 outputs, and whether it holds its weight transposed."""
    if name == "torch":
        import torch

        layer = torch.nn.Linear(67, 70, bias=False)
        return layer, layer.weight, False
    import paddle

    layer = paddle.nn.Linear(67, 70, bias_attr=False)
    return layer, layer.weight, True


class Run:
    def __init__(self, name, slot_dtype):
        self.backend, (self.model, self.w, self.is_transposed) = (
            tlx_optim.get_backend(name),
            dense(name),
        )
        self.opt = tlx_optim.Adam(0.1, params=self.model, slot_dtype=slot_dtype)

    def step(self, *seeds):
        for seed in seeds:
            apply(self.opt, self.backend, [self._own(normal(seed))], [self.w])
        return self._own(self.backend.to_numpy(self.w))

    def _own(self, array):
        return array.T if self.is_transposed else array


@pytest.mark.parametrize("name", ["torch", "paddle"])
@pytest.mark.parametrize(("slot_dtype", "size"), [("bfloat16", 4), ("int8", 2.13)])
def test_a_file_keeps_them_small_and_resumes_exactly(tmp_path, name, slot_dtype, size):
    first, second = Run(name, slot_dtype), Run(name, slot_dtype)
    first.step(1, 2)
    tlx_optim.save(path := tmp_path / "run.safetensors", first.opt, first.model)
    slots = [x for key, x in load_file(path).items() if key.startswith("slot/")]
    assert sum(x.nbytes for x in slots) <= size * np.prod(SHAPE)
    tlx_optim.load(path, second.opt, second.model)
    assert_equal(second.step(3, 4), first.step(3, 4))


def test_the_file_is_what_the_docs_describe(tmp_path):
    (run := Run("paddle", "int8")).step(1)
    tlx_optim.save(path := tmp_path / "run.safetensors", run.opt, run.model)
    arrays = load_file(path)
    assert "mean:int8 mean_square:uint8" in "".join(inspect(path).lines)

    def decoded(slot, top):
        codes = arrays[f"slot/{slot}/weight"].T.ravel().astype("int32")
        scales = np.repeat(arrays[f"slot/{slot}.scales/weight"], 64)[: codes.size]
        upper, lower = np.divmod((-scales).view("int32"), 1 << 16)
        bits = (upper << 16) - (top - abs(codes)) * 32 * lower
        return np.sign(codes) * bits.view("float32")

    grad = normal(1).T.ravel()
    assert_allclose(decoded("mean", 127), 0.1 * grad, rtol=0.15)
    assert_allclose(decoded("mean_square", 255), 0.001 * grad**2, rtol=0.15)


@pytest.mark.parametrize("wanted", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("saved", ["float32", "bfloat16", "int8"])
def test_a_file_loads_into_any_slot_dtype_and_layout(tmp_path, saved, wanted):
    first, second = Run("paddle", saved), Run("torch", wanted)
    start = first.step(1, 2)
    tlx_optim.save(path := tmp_path / "run.safetensors", first.opt, first.model)
    notes = tlx_optim.load(path, second.opt, second.model).notes
    assert any("pass slot_dtype=" in x for x in notes) == (wanted == "float32" != saved)
    found, expected = second.step(3), first.step(3)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected - start)


def test_codes_with_no_scales_are_refused():
    (run := Run("torch", "int8")).step(1)
    del (state := run.opt.state_dict())["weights"][0]["slots"]["mean.scales"]
    with pytest.raises(ValueError, match="has 8-bit codes, so 'mean.scales' must be"):
        run.opt.load_state_dict(state)


@pytest.mark.parametrize("form", ["drop-in", "to_native"])
@pytest.mark.parametrize(
    ("saved", "wanted"),
    [("int8", "int8"), ("bfloat16", "bfloat16"), ("int8", "float32"), ("float32", "int8")],
)
def test_torchs_state_dicts(form, saved, wanted):
    import torch

    import tlx_optim.torch as optim

    def build(slot_dtype, start):
        w = torch.nn.Parameter(start.clone())
        if form == "drop-in":
            return w, optim.AdamW([w], 0.1, slot_dtype=slot_dtype)
        return w, tlx_optim.to_native(tlx_optim.AdamW(0.1, params=[w], slot_dtype=slot_dtype))

    def step(w, optimizer, seed):
        w.grad = torch.tensor(normal(seed))
        optimizer.step()
        return w.detach().clone()

    first = build(saved, torch.zeros(SHAPE))
    second = build(wanted, step(*first, 1))
    torch.save(first[1].state_dict(), stream := io.BytesIO())
    assert stream.tell() < 4000 + {"int8": 2.2, "bfloat16": 4, "float32": 8}[saved] * np.prod(SHAPE)
    second[1].load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    difference = (step(*second, 2) - step(*first, 2)).norm() / (0.1 * np.prod(SHAPE) ** 0.5)
    assert difference <= (0 if saved == wanted else 0.02)


def test_torchs_own_optimizer_cannot_take_codes_for_values():
    import torch

    import tlx_optim.torch as optim

    w = torch.nn.Parameter(torch.zeros(SHAPE))
    ours, theirs, w.grad = (
        optim.Adam([w], slot_dtype="int8"),
        torch.optim.Adam([w]),
        torch.ones(SHAPE),
    )
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


def test_a_torch_optimizer_takes_no_slot_dtype_that_it_would_ignore():
    import torch

    import tlx_optim.torch as optim

    group = {"params": [torch.zeros(1, requires_grad=True)], "slot_dtype": "int8"}
    with pytest.raises(ValueError, match="Pass it to the optimizer"):
        optim.Adam([group])
    with pytest.raises(ValueError, match="fixed when the optimizer is built"):
        optim.Adam(group["params"]).slot_dtype = "int8"


def in_numpy(steps, **options):
    w, optimizer = np.zeros(SHAPE, np.float32), tlx_optim.Adam(0.1, kernel="ops", **options)
    for seed in range(steps):
        optimizer.apply_gradients([(normal(seed), w)])
    return w


def assert_rounded_alike(found, expected):
    assert np.mean(np.abs(found - expected) > 1e-5) < 0.002


@pytest.mark.parametrize(
    "slot_dtype", [pytest.param("bfloat16", marks=pytest.mark.exhaustive), "int8"]
)
def test_as_an_optax_transformation(tmp_path, slot_dtype):
    import jax.numpy as jnp
    import optax

    tx = tlx_optim.to_native(tlx_optim.Adam(0.1, backend="jax", slot_dtype=slot_dtype))
    params = {"w": jnp.zeros(SHAPE)}
    state = tx.init(params)
    assert state.slots["mean"]["w"].dtype == slot_dtype
    for seed in range(3):
        tlx_optim.save(path := tmp_path / "run.safetensors", (tx, state), params)
        tlx_optim.load(path, (tx, state := tx.init(params)), params)
        updates, state = tx.update({"w": jnp.array(normal(seed))}, state)
        params = optax.apply_updates(params, updates)
    assert_rounded_alike(params["w"], in_numpy(3, slot_dtype=slot_dtype))


@pytest.mark.exhaustive(
    when=lambda compiler, slot_dtype: slot_dtype != "int8" or compiler.name == "tf.function"
)
@pytest.mark.parametrize("slot_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("compiler", [x for x in COMPILERS if x.whole_graph], ids=lambda x: x.name)
def test_in_a_compiled_step(compiler, slot_dtype):
    backend = tlx_optim.get_backend(compiler.framework)
    w = weight(backend, np.zeros(SHAPE))
    optimizer = tlx_optim.Adam(0.1, params=[w], slot_dtype=slot_dtype, on_nonfinite="skip")

    def step(grad):
        optimizer.apply_gradients([(grad, w)])
        return grad

    compiled, _ = compiler.compile(step)
    if (compiler.framework, slot_dtype) == ("mindspore", "bfloat16"):
        with pytest.raises(TypeError, match="cannot write to a bfloat16 weight or slot"):
            compiled(tensor(backend, normal(0)))
        return
    for grad in (normal(0), np.full(SHAPE, np.nan), normal(1), normal(2)):
        compiled(tensor(backend, grad))
    assert_rounded_alike(backend.to_numpy(w), in_numpy(3, slot_dtype=slot_dtype))


@pytest.mark.parametrize("name", ["torch", "tensorflow"])
def test_sparse_rows_round_as_the_whole_table_does(name):
    backend = tlx_optim.get_backend(name)
    w, optimizer = (
        weight(backend, np.zeros(SHAPE)),
        tlx_optim.Adam(0.1, slot_dtype="bfloat16", sparse="rows"),
    )
    rows = [69, 3, 4]

    def step(values):
        if name == "torch":
            import torch

            grad = torch.sparse_coo_tensor([rows], values, SHAPE, check_invariants=True)
        else:
            grad = tf.IndexedSlices(values, tf.constant(rows), tf.constant(SHAPE))
        optimizer.apply_gradients([(grad, w)])

    if name == "tensorflow":
        import tensorflow as tf

        step = tf.function(step)
    for seed in range(3):
        step(tensor(backend, normal(seed)[rows]))
    assert_allclose(backend.to_numpy(w)[rows], in_numpy(3, slot_dtype="bfloat16")[rows], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "slot_dtype": "int8"}),
        ("Muon", {"slot_dtype": "int8"}),
    ],
)
def test_a_torch_state_has_the_count_that_rounding_needs(kind, options):
    """torch's own SGD and Muon keep no "step"."""
    import torch

    import tlx_optim.torch

    if not hasattr(torch.optim, kind):
        pytest.skip("torch has Muon from 2.9 on")

    def train(reloads):
        w = torch.ones(64, 64, dtype=torch.bfloat16, requires_grad=True)
        w.grad = torch.linspace(-1, 1, 4096).view(64, 64).bfloat16()
        optimizer = None
        for _ in range(6):
            if reloads or optimizer is None:
                state = optimizer and optimizer.state_dict()
                optimizer = getattr(tlx_optim.torch, kind)([w], 1e-3, residual=False, **options)
                if state:
                    optimizer.load_state_dict(state)
            optimizer.step()
        return w

    assert torch.equal(train(reloads=True), train(reloads=False))
