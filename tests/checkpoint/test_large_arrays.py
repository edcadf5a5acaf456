"""Large arrays are written in chunks, and read straight into their tensors by several threads."""

import gc
import subprocess
import sys
import threading

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tlx_optim
from tlx_optim.checkpoint import atomic, container, file
from tlx_optim.common.copying import in_c_order
from tlx_optim.common.threads import run_in_threads


def run(seed, dtype=torch.float32, steps=2, **options):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(700, 900), torch.nn.Conv2d(900, 20, 3)).to(dtype)
    model[1].to(memory_format=torch.channels_last)
    opt = tlx_optim.AdamW(params=model, kernel="ops", **options)
    for _ in range(steps):
        opt.apply_gradients([(torch.randn_like(x), x) for x in model.parameters()])
    return opt, model


def state(opt, model):
    return opt.state_dict(), [x.detach().double().numpy() for x in model.parameters()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("slot_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_comes_back_bit_for_bit(path, dtype, slot_dtype, steps):
    saved, new = run(0, dtype, slot_dtype=slot_dtype), run(1, dtype, steps, slot_dtype=slot_dtype)
    tlx_optim.save(path, *saved)
    tlx_optim.load(path, *new)
    np.testing.assert_equal(state(*new), state(*saved))
    assert torch.equal(load_file(path)["model/1.weight"], saved[1][1].weight)


def test_bfloat16_goes_into_wider_weights_and_slots(path):
    saved, new = run(0, torch.bfloat16, slot_dtype="bfloat16", residual=False), run(1)
    tlx_optim.save(path, *saved)
    tlx_optim.load(path, *new)
    np.testing.assert_equal(state(*new)[1], state(*saved)[1])
    bits, wide = (x.state_dict()["weights"][0]["slots"]["mean"] for x in (saved[0], new[0]))
    np.testing.assert_equal(wide.view("uint32"), bits.astype("uint32") << 16)


def test_bfloat16_keeps_its_bits_through_a_transpose(path, backend):
    values = np.random.default_rng(0).integers(-128, 128, (300, 500)).astype("float32")
    saved, new = (backend.new_weight(x, "bfloat16") for x in (values, 0 * values.T.copy()))
    tlx_optim.save(path, None, [saved], layouts={"0": tlx_optim.Layout(axes=(1, 0))})
    tlx_optim.load(path, None, [new], layouts={"0": tlx_optim.Layout()})
    np.testing.assert_equal(backend.to_numpy(new), values.T)


def test_a_flipped_bit_in_a_large_array_changes_nothing(path):
    tlx_optim.save(path, *run(0))
    data, new = path.read_bytes(), run(1)
    before = state(*new)
    for place in range(100_000, len(data), 1_000_000):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        with pytest.raises(ValueError, match="does not have its checksum"):
            tlx_optim.load(path, *new)
    np.testing.assert_equal(state(*new), before)


def test_a_file_that_changes_after_its_check_is_reported(path, monkeypatch):
    tlx_optim.save(path, *run(0))
    verify = file.Checkpoint.verify

    def verify_and_change(checkpoint):
        verify(checkpoint)
        with path.open("r+b") as stream:
            stream.seek(1_000_000)
            stream.write(b"changed")

    monkeypatch.setattr(file.Checkpoint, "verify", verify_and_change)
    with pytest.raises(OSError, match="partly loaded"):
        tlx_optim.load(path, *run(1))


def test_a_tensor_that_changes_during_a_save_leaves_a_sound_file(path, monkeypatch):
    weight, write = np.zeros(container.CHUNK_BYTES), atomic.DraftStream.write

    def write_and_change(stream, data):
        size = write(stream, data)
        weight[...] += 1
        return size

    monkeypatch.setattr(atomic.DraftStream, "write", write_and_change)
    tlx_optim.save(path, None, [weight])
    tlx_optim.load(path, None, [weight])
    assert weight[0] < weight[-1]


def test_torch_knows_of_a_load_and_can_still_resize_its_storages(path):
    opt, model = run(0)
    tlx_optim.save(path, opt, model)
    tlx_optim.export(path.with_suffix(".pt"), model)
    loss = model[0](torch.ones(700, requires_grad=True)).sum()
    tlx_optim.load(path, opt, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert all(x.untyped_storage().resizable() for x in model.parameters())


@pytest.mark.parametrize("was_enabled", [False, True])
def test_the_collector_is_left_as_it_was(path, was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        tlx_optim.save(path, None, [np.ones(2)])
        with pytest.raises(ValueError, match="shape"):
            tlx_optim.load(path, None, [np.ones(3)])
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(300, 700), (1, 513, 1, 257), (3, 300, 400), (3, 3, 200, 90)])
def test_a_transpose_in_tiles_has_numpys_values(shape):
    array = np.random.default_rng(0).random(shape, "float32")
    for view in (array.T, array[::-1, ::2].T, np.moveaxis(array, -1, 1)):
        copy = in_c_order(view)
        assert copy.flags.c_contiguous
        np.testing.assert_equal(copy, view)


def test_no_thread_outlives_an_error():
    def fail():
        raise OSError("unreadable")

    threads = threading.active_count()
    with pytest.raises(OSError, match="unreadable"):
        run_in_threads([*[lambda: None] * 5, fail])
    assert threading.active_count() == threads


def test_of_tensors_that_share_memory_the_last_one_wins(tmp_path):
    saved = {"a": torch.ones(1000, 1000), "b": torch.full((1000, 1000), 2.0), "c": torch.zeros(3)}
    tlx_optim.save(tmp_path / "run", None, saved)
    x = torch.ones(1000, 1000)
    tlx_optim.load(tmp_path / "run", None, {"a": x, "b": x.detach(), "c": x[0, :3]})
    assert x[0, :4].tolist() == [0, 0, 0, 2] and x.sum() == 2 * (x.numel() - 3)


def test_a_load_works_while_python_exits(tmp_path):
    tlx_optim.save(tmp_path / "run", None, [np.ones((400, 400))] + [np.ones((400, 400))])
    script = """if True:
        import atexit, numpy, tlx_optim
        weights, load = [numpy.zeros((400, 400)) for _ in range(2)], tlx_optim.load
        atexit.register(lambda: (load("run", None, weights), print(numpy.mean(weights))))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "1.0\n"
