"""A model's folder is a path to load, inspect and convert."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tlx_optim
from tests.real_models import llama
from tlx_optim.cli import main
from tlx_optim.port.files.reading import open_file


def assert_loads(folder, source):
    target = llama.tiny(seed=9)
    tlx_optim.load(folder, None, target)
    assert all(map(torch.equal, source.parameters(), target.parameters()))


def test_a_folder_is_read_in_the_order_of_transformers(tmp_path):
    models = [llama.tiny(seed=seed) for seed in range(3)]
    torch.save(models[0].state_dict(), tmp_path / "pytorch_model.bin")
    torch.save({"lr": 1}, tmp_path / "optimizer.pt")
    assert_loads(tmp_path, models[0])
    models[1].save_pretrained(tmp_path, max_shard_size="20KB")
    assert_loads(str(tmp_path), models[1])
    with open_file(tmp_path) as stored:
        places = json.loads(stored.path.read_text())["weight_map"]
        assert stored.folder == tmp_path and len(stored.shards) > 1
        assert {key: array.shard.name for key, array in stored.arrays.items()} == places
    tlx_optim.save(tmp_path / "model.safetensors", None, models[2])
    assert_loads(tmp_path, models[2])


def test_a_folder_of_save_pretrained_is_of_torch(tmp_path, capsys):
    llama.tiny().save_pretrained(tmp_path)
    path, out = tmp_path / "model.safetensors", tmp_path / "out.pdparams"
    save_file({key: x.clone() for key, x in load_file(path).items()}, path)  # With no "format".
    assert main(["inspect", str(tmp_path)]) == 0 and "a torch model" in capsys.readouterr().out
    assert main(["convert", str(tmp_path), str(out)]) == 0 and out.exists()
    assert main(["convert", str(path), str(out)]) and "--source" in capsys.readouterr().err
    assert main(["convert", str(tmp_path), str(path)]) and "same file" in capsys.readouterr().err


def test_the_only_file_of_weights_is_read(tmp_path):
    torch.save((source := llama.tiny()).state_dict(), tmp_path / "best.pt")
    torch.save({}, tmp_path / "training_args.bin")
    assert_loads(tmp_path, source)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json"], "no file of weights"),
        (["a.safetensors", "b.pt"], "several files of weights, 'a.safetensors', 'b.pt'"),
        (["model-00001-of-00002.safetensors"], "but not their .*index"),
        (["unet/config.json", "vae/config.json"], "folders in it, 'unet', 'vae'"),
    ],
)
def test_a_folder_that_does_not_tell(names, cause, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=cause):
        tlx_optim.load(tmp_path, None, torch.nn.Linear(1, 1))
