"""Files that cannot be read: each gets an error that names the cause, and nothing changes."""

import os
import pickle
import zipfile
from fractions import Fraction

import h5py
import keras
import numpy as np
import pytest
import torch
from torch import nn

import tlx_optim
from tests.helpers.files_kit import weights


def assert_refused(path, message):
    model = nn.Linear(40, 30)
    before = weights(model)
    with pytest.raises(ValueError, match=f"cannot (read|load) '.*{path.name}': .*({message})"):
        tlx_optim.load(path, None, model)
    np.testing.assert_equal(weights(model), before)


def written(path):
    if path.suffix in (".h5", ".keras"):
        model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(30)])
        (model.save if path.suffix == ".keras" else model.save_weights)(path)
    elif path.suffix == ".npz":
        np.savez(path, **{"a/weights:0": np.ones((40, 30)), "a/biases:0": np.ones(30)})
    else:
        tlx_optim.export(path, nn.Linear(40, 30))
    return path


@pytest.mark.parametrize(
    "name", ["a.pt", "a.pdparams", "a.ckpt", "a.safetensors", "a.weights.h5", "a.keras", "a.npz"]
)
def test_a_truncated_file(name, tmp_path):
    data = written(path := tmp_path / name).read_bytes()
    for size in (0, 5, 30, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        assert_refused(path, "truncated")


@pytest.mark.parametrize("name", ["a.pt", "a.npz", "a.keras", "a.ckpt"])
def test_a_flipped_bit_where_the_format_has_checksums(name, tmp_path):
    path = tmp_path / name
    if name == "a.ckpt":
        import mindspore

        mindspore.save_checkpoint(mindspore.nn.Dense(40, 30), str(path), crc_check=True)
        path.chmod(0o600)
    data = bytearray((path if path.exists() else written(path)).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert_refused(path, "damaged")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "a web page"),
        (b'{"architectures": ["Bert"]}', "not an index of shards"),
        (b"some notes on the run", "not a safetensors file"),
        (pickle.dumps([np.ones(3)]), "holds a list"),
        (pickle.dumps({"epoch": 3}), "holds no weights of a model, only 'epoch'"),
    ],
)
def test_a_file_of_something_else(content, message, tmp_path):
    (tmp_path / "model.bin").write_bytes(content)
    assert_refused(tmp_path / "model.bin", message)


def test_folders_and_other_archives(tmp_path):
    assert_refused(tmp_path, "the folder has no file of weights")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("notes.txt", "text")
    assert_refused(tmp_path / "a.zip", "a zip archive, but not")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = np.ones(3)
    assert_refused(tmp_path / "a.h5", "not of Keras 3")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_else_torch_saves(tmp_path):
    model, path = nn.Linear(40, 30), tmp_path / "a.pt"
    for saved, message in [
        (model, r"would run code \(torch.nn.modules.linear.Linear\)"),
        ({"model": model.state_dict(), "share": Fraction(1, 2)}, "fractions.Fraction"),
        ({"model": model.state_dict(), "ema": model.state_dict()}, "several sets.*'model', 'ema'"),
        (model.weight, "one tensor"),
        ({"weight": model.weight.detach().to(torch.float8_e4m3fn)}, "float8_e4m3fn"),
    ]:
        torch.save(saved, path)
        assert_refused(path, message)
    torch.jit.save(torch.jit.script(model), path)
    assert_refused(path, "TorchScript")


def test_no_code_from_a_file_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    saved = {"weight": MakesAFolder()}
    torch.save(saved, tmp_path / "a.pt")
    torch.save(saved, tmp_path / "a.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(saved))
    np.savez(tmp_path / "a.npz", **saved)
    np.savez(tmp_path / "b.npz", params=[MakesAFolder()])
    for path in sorted(tmp_path.iterdir()):
        assert_refused(path, "would run code")
    assert not (tmp_path / "ran").exists()


def test_a_keras_file_cannot_point_to_another_file(tmp_path):
    other = written(tmp_path / "other.weights.h5")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["layers"] = h5py.ExternalLink(other, "/layers")
    assert_refused(tmp_path / "a.h5", "a link")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("vars/0", (4,), "f4", external=[(other, 0, 16)])
    assert_refused(tmp_path / "a.h5", "a link to another file")
