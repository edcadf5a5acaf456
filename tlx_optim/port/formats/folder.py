"""A model's folder, as `save_pretrained` writes it and the hub serves it."""

import json
import re
from pathlib import Path

from tlx_optim.common.text import listed
from tlx_optim.port.files.stored import Refusal
from tlx_optim.port.formats import msgpack, orbax

#: The files that transformers looks for, in its order.
_OF_TRANSFORMERS = [
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin")
    for ending in ("", ".index.json")
]
_WEIGHTS = re.compile(r".*\.(safetensors|pt|pth|pdparams|ckpt|h5|keras|npz)|.*model.*\.bin")
_SHARD = re.compile(r"-\d+-of-\d+\.")
#: What Orbax and `flax.training.checkpoints` call a step: a number, perhaps after a prefix.
_STEP = re.compile(r"((?:\w*_)?)(\d{1,18})(\.orbax-checkpoint-tmp.*)?")


def weights_in(folder: Path) -> Path:
    """Returns the file of a folder's weights, or the index of their shards.

    One of Orbax's saves is returned as it is, and a folder of steps gives its latest.
    """
    if orbax.is_checkpoint(folder):
        return folder
    names = sorted(x.name for x in folder.iterdir() if not (x.is_dir() or x.name.startswith(".")))
    for name in *_OF_TRANSFORMERS, "flax_model.msgpack", "flax_model.msgpack.index.json":
        if name in names:
            return folder / name
    # Programs keep other data in msgpack files too, so those come last.
    files = list(filter(_WEIGHTS.fullmatch, names)) or [x for x in names if x.endswith(".msgpack")]
    shards = list(filter(_SHARD.search, files))
    indexes = [name for name in names if name.endswith(".index.json")]
    if shards and not indexes:
        raise Refusal(f"the folder has the shards {listed(shards)}, but not their *.index.json")
    found = indexes + [name for name in files if name not in shards]
    if len(found) > 1:
        raise Refusal(f"the folder has several files of weights, {listed(found)}: name one")
    if not found and (finished := [x for x in steps_in(folder) if not orbax.is_unfinished(x)]):
        return finished[-1]
    if not found and steps_in(folder):
        raise Refusal("Orbax has not finished writing any of its steps")
    if not found:
        inner = sorted(x.parent.relative_to(folder).as_posix() for x in _configs_below(folder))
        raise Refusal(
            "the folder has no file of weights, such as 'model.safetensors'"
            + (f". Name one of the folders in it, {listed(inner)}" if inner else "")
        )
    return folder / found[0]


def steps_in(folder: Path) -> list[Path]:
    """Returns the steps that a JAX program has saved in a folder, finished or not, in order."""
    named = {x: found for x in folder.iterdir() if (found := _STEP.fullmatch(x.name))}
    steps = [x for x in named if orbax.is_checkpoint(x) or (x.is_file() and _is_msgpack(x))]
    if len({named[x][1] for x in steps}) > 1:
        names = sorted(x.name for x in steps)
        raise Refusal(f"the folder has the steps of several runs, {listed(names)}: name one")
    return sorted(steps, key=lambda x: int(named[x][2]))


def _is_msgpack(path: Path) -> bool:
    with path.open("rb") as stream:
        return msgpack.starts_like(stream.read(8))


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
