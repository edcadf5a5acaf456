"""Weights in several files, which a `*.index.json` lists."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tlx_optim.common.text import listed
from tlx_optim.port.files.stored import Refusal, Stored

FORMAT = "index of shards"


def read(path: Path, read_shard: Callable[[Path], Stored]) -> Stored:
    places = json.loads(path.read_bytes()).get("weight_map")
    if not isinstance(places, dict):
        raise Refusal('it is JSON, but not an index of shards: it has no "weight_map"')
    if not all(isinstance(name, str) for name in places.values()):
        raise Refusal("it lists Keras's shards. Save the weights without max_shard_size")
    # Flax's index has slashes where the arrays' names have dots.
    places = {k.replace("/", ".") if x.endswith(".msgpack") else k: x for k, x in places.items()}
    shards, names = {}, dict.fromkeys(places.values())
    for name in names:
        # By name only: the Hugging Face cache keeps each shard as a link to another folder.
        if Path(name).name != name or "\\" in name:
            raise Refusal(f"its shard {name!r:.200} is not in the folder of the index")
        if not (path.parent / name).is_file():
            raise Refusal(f"its shard {name!r:.200} is missing")
    for name in names:
        try:
            shards[name] = read_shard(path.parent / name)
        except Exception as error:
            raise Refusal(f"its shard {name!r:.200} cannot be read: {error}") from None
        expected = {key for key, place in places.items() if place == name}
        odd = sorted(expected ^ shards[name].arrays.keys())
        if odd:
            raise Refusal(f"it and its shard {name!r:.200} disagree about {listed(odd)}")
    stated = {shard.framework for shard in shards.values()} - {None}
    if len(stated) > 1:
        raise Refusal("its shards are of different frameworks")

    def check() -> None:
        for shard in shards.values():
            shard.check()

    arrays = {
        key: replace(shards[name].arrays[key], shard=path.parent / name)
        for key, name in places.items()
    }
    warnings = [warning for shard in shards.values() for warning in shard.warnings]
    paths = [path.parent / name for name in names]
    stored = Stored(FORMAT, arrays, next(iter(stated), None), False, warnings, check, paths)
    return replace(stored, is_only_writer=all(x.is_only_writer for x in shards.values()))
