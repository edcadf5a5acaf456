"""A model's folder, as `save_pretrained` writes it and the hub serves it."""

import json
import re
from pathlib import Path

from tlx_optim.common.text import listed
from tlx_optim.port.files.stored import Refusal

#: The files that transformers looks for, in its order.
_OF_TRANSFORMERS = [
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin")
    for ending in ("", ".index.json")
]
_WEIGHTS = re.compile(r".*\.(safetensors|pt|pth|pdparams|ckpt|h5|keras|npz)|.*model.*\.bin")
_SHARD = re.compile(r"-\d+-of-\d+\.")


def weights_in(folder: Path) -> Path:
    """Returns the file of a folder's weights, or the index of their shards."""
    names = sorted(x.name for x in folder.iterdir() if not (x.is_dir() or x.name.startswith(".")))
    for name in _OF_TRANSFORMERS:
        if name in names:
            return folder / name
    files = list(filter(_WEIGHTS.fullmatch, names))
    shards = list(filter(_SHARD.search, files))
    indexes = [name for name in names if name.endswith(".index.json")]
    if shards and not indexes:
        raise Refusal(f"the folder has the shards {listed(shards)}, but not their *.index.json")
    found = indexes + [name for name in files if name not in shards]
    if len(found) > 1:
        raise Refusal(f"the folder has several files of weights, {listed(found)}: name one")
    if not found:
        inner = sorted(x.parent.relative_to(folder).as_posix() for x in _configs_below(folder))
        raise Refusal(
            "the folder has no file of weights, such as 'model.safetensors'"
            + (f". Name one of the folders in it, {listed(inner)}" if inner else "")
        )
    return folder / found[0]


def holds_weights(name: str) -> bool:
    """Returns whether a file's name is that of weights, or of an index of their shards."""
    return bool(_WEIGHTS.fullmatch(name)) or name.endswith(".index.json")


def _configs_below(folder: Path) -> list[Path]:
    """A pipeline has a folder for each model, and the hub's cache one for each revision."""
    return [*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]


def is_of_transformers(weights: Path) -> bool:
    """Returns whether transformers' `save_pretrained` wrote this file, by the config beside it."""
    try:
        config = json.loads(weights.with_name("config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    # PaddleNLP writes the same files, and keeps the keys of the config that it started from.
    is_theirs = isinstance(config, dict) and "paddlenlp_version" not in config
    return is_theirs and "model_type" in config and weights.name in _OF_TRANSFORMERS
