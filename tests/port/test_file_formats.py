"""Other tools' formats at their edges: files that change, old ones, and ones past a limit."""

import io
import json
import os
import pickle
import pickletools
import struct
import zipfile

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from torch import nn

import tlx_optim
from tests.helpers.files_kit import weights
from tests.helpers.support import python
from tlx_optim.port.files.reading import describe, open_file


@pytest.mark.parametrize("name", ["a.pt", "a.ckpt", "a.safetensors"])
@pytest.mark.parametrize("size", ["shorter", "the same"])
def test_a_file_that_is_written_over_while_it_is_open(name, size, tmp_path):
    path, other = tmp_path / name, tmp_path / f"other{name}"
    for each in (path, other):
        tlx_optim.export(each, nn.Linear(300, 300))
    os.utime(path, (0, 0))
    with open_file(path) as opened:
        file = describe(opened, None)
        path.write_bytes(b"" if size == "shorter" else other.read_bytes())
        for key in file.metadata.arrays():
            with pytest.raises(ValueError, match="changed while it was being read"):
                file.array(key)


@pytest.mark.parametrize("how", ["zip", "compressed", "old"])
def test_views_of_one_storage_in_a_pt_file(how, tmp_path):
    base = torch.randn(6, 8)
    saved = {"empty": torch.zeros(0, 2), "a": base[1:5, 2:].T, "b": base[3], "c": base.bfloat16()}
    saved |= {"d": base[0, 0].expand(3, 2), "e": base[2, 1], "f": base.double()[::2, 1]}
    torch.save(saved, path := tmp_path / "a.pt", _use_new_zipfile_serialization=how != "old")
    if how == "compressed":
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old:
            members = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, data in members.items():
                new.writestr(name, data)
    loaded = {key: torch.zeros(x.shape, dtype=x.dtype) for key, x in saved.items()}
    tlx_optim.load(path, None, loaded)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_a_full_disk_is_an_os_error(tmp_path):
    script = f"""
import os, resource, signal, torch, tlx_optim
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for suffix in (".pt", ".pdparams", ".ckpt", ".safetensors"):
    try:
        tlx_optim.export({str(tmp_path / "a")!r} + suffix, torch.nn.Linear(300, 300))
    except OSError as error:
        print("File too large" in str(error))
"""
    assert python(script).stdout.split() == ["True"] * 4
    assert not list(tmp_path.iterdir())


def test_mindspore_cannot_take_an_empty_tensor(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("nothing", torch.zeros(0))
    with pytest.raises(ValueError, match="no values.*'nothing'.*safetensors"):
        tlx_optim.export(tmp_path / "a.ckpt", model)
    assert not list(tmp_path.iterdir())


def test_a_training_cell_of_mindspore_as_safetensors(tmp_path):
    import mindspore

    nn = mindspore.nn
    saved, model = (nn.SequentialCell(nn.Dense(3, 4), nn.Dense(4, 2)) for _ in range(2))
    cell = nn.TrainOneStepCell(
        nn.WithLossCell(saved, nn.MSELoss()), nn.Adam(saved.trainable_params())
    )
    path = str(tmp_path / "a.safetensors")
    mindspore.save_checkpoint(cell, path, format="safetensors", append_dict={"epoch_num": 1})
    report = tlx_optim.load(path, None, model)
    assert_equal(weights(model), weights(saved))
    assert "only the model's weights" in " ".join(report.notes)


def as_python_2(data):
    """A pickle of protocol 3 as Python 2 wrote it, whose one type of string held bytes too."""
    result, opcodes = bytearray(data), list(pickletools.genops(data))
    for opcode, _, at in opcodes:
        if opcode.name in ("BINBYTES", "BINUNICODE", "SHORT_BINBYTES"):
            result[at : at + 1] = (
                pickle.SHORT_BINSTRING if "SHORT" in opcode.name else pickle.BINSTRING
            )
    result[1] = 2
    return bytes(result).replace(b"numpy._core", b"numpy.core")


def test_a_pdparams_of_python_2(tmp_path):
    import paddle

    saved, model = paddle.nn.Linear(40, 30), paddle.nn.Linear(40, 30)
    state = {key: x.numpy() for key, x in saved.state_dict().items()}
    names = {"StructuredToParameterName@@": {key: x.name for key, x in saved.state_dict().items()}}
    (path := tmp_path / "a.pdparams").write_bytes(as_python_2(pickle.dumps(state | names, 3)))
    assert_equal(paddle.load(str(path))["weight"].numpy(), state["weight"])
    tlx_optim.load(path, None, model)
    assert_equal(weights(model), weights(saved))


def zeros_at_the_end(path):
    tlx_optim.export(path, nn.Linear(4, 3))
    os.truncate(path, 200 << 20)


def holds_itself(path):
    saved = {}
    saved.update({f"key{i}": saved for i in range(60)})
    torch.save(saved, path) if path.suffix == ".pt" else path.write_bytes(pickle.dumps(saved))


def deep_key(path):
    data = b"\x80\x02}K\x01" + pickle.TUPLE1 * 500_000 + b"K\x01s."
    if path.suffix == ".pdparams":
        path.write_bytes(data)
        return
    torch.save({}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name.endswith("data.pkl") else old.read(name))


def huge_array(path):
    shape = (1 << 20, 1 << 20)
    if path.suffix == ".pt":
        torch.save({"weight": torch.zeros(1).expand(shape)}, path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("layers/dense/vars/0", shape, "float32", chunks=(1, 64))
            file["layers/dense/vars"].attrs["name"] = "dense"
    else:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        with zipfile.ZipFile(path, "w") as archive, archive.open("weight.npy", "w") as stream:
            np.lib.format.write_array_header_1_0(stream, header)


def huge_bytes(path):
    path.write_bytes(b"\x80\x04" + pickle.BINBYTES8 + struct.pack("<Q", 4 << 40) + b"x")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.ckpt", zeros_at_the_end, "its records end at byte"),
        ("a.pdparams", holds_itself, "limit of 500,000 entries"),
        ("a.pt", holds_itself, "limit of 500,000 entries"),
        ("a.pdparams", deep_key, "more than 200 levels"),
        ("a.pt", deep_key, "more than 200 levels"),
        ("a.pt", huge_array, "limit of 1,073,741,824 values"),
        ("a.weights.h5", huge_array, "limit of 1,073,741,824 values"),
        ("a.npz", huge_array, "limit of 1,073,741,824 values"),
        ("a.pdparams", huge_bytes, "damaged"),
    ],
)
def test_a_file_past_a_limit(name, write, message, tmp_path):
    write(path := tmp_path / name)
    with pytest.raises(ValueError, match=message):
        tlx_optim.load(path, None, nn.Linear(4, 3))


def test_schedules_nested_past_the_limit(tmp_path):
    config = schedule = 0.1
    for _ in range(300):
        config = {"type": "LinearWarmup", "learning_rate": config, "warmup_steps": 1}
        config |= {"start_lr": 0.0, "end_lr": 0.1}
    (path := tmp_path / "config.json").write_text(json.dumps({"optimizer": "SGD", "lr": config}))
    for build in (lambda: tlx_optim.from_config(path), lambda: tlx_optim.lr.from_config(config)):
        with pytest.raises(ValueError, match="more than 64 levels"):
            build()
    with pytest.raises(ValueError, match=r"more than \d+ levels"):
        for _ in range(300):
            schedule = tlx_optim.lr.LinearWarmup(schedule, 1, 0.0, 0.1)
        tlx_optim.save(tmp_path / "run", tlx_optim.SGD(schedule), [np.ones(1)])
