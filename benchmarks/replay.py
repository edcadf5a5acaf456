"""Peak extra memory and time of a mapping's replay on a sharded Llama of 8 GB, and of the way back.

    python -m benchmarks.replay [--layers 18] [--width 4096] [--scan] [--folder DIR] [--rounds 2]

A tiny Llama proves the mapping. The large one is made up: bfloat16, in shards, as on the hub. It
goes into an abstract Flax model with RoPE in pairs, across four logical devices. The peer is a
converter written by hand, with the safetensors package and the same transposes. Extra memory is
the peak resident size during the call, less the size before it and the model. Linux only.

It needs as much memory as the model, and twice that on the disk.
"""

import argparse
import filecmp
import json
import math
import os
import shutil
import tempfile
import time
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import save_file

import tlx_optim
from benchmarks.common import peak_extra_bytes
from tests.helpers.mapping_kit import abstract, proven
from tests.real_models import llama

HEAD_SIZE, SHARD_BYTES, INDEX = 128, 2e9, "model.safetensors.index.json"
#: The peer's table, from Flax's names to the file's.
OUTSIDE = {"table": "model.embed_tokens", "last": "model.norm", "unembed": "lm_head"}
IN_A_BLOCK = {"n1": "input_layernorm", "n2": "post_attention_layernorm"}
IN_A_BLOCK |= {f"w{x}": f"self_attn.{x}_proj" for x in "qkvo"}
IN_A_BLOCK |= {"w1": "mlp.gate_proj", "w3": "mlp.up_proj", "w2": "mlp.down_proj"}


def make_up(folder, config):
    """Writes the shards of a model with random weights. Returns the bytes of each tensor."""
    with torch.device("meta"):
        shapes = {k: x.shape for k, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    sizes = {key: 2 * math.prod(shape) for key, shape in shapes.items()}
    ends = np.cumsum(list(sizes.values()))
    shards = {key: f"model-{end // SHARD_BYTES:.0f}.safetensors" for key, end in zip(sizes, ends)}
    rng = np.random.default_rng(0)

    def random(key):
        return rng.integers(0x3B00, 0x3D00, shapes[key], np.uint16).view(jnp.bfloat16)

    config.save_pretrained(folder)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    write_shards(folder, shards, random)
    return list(sizes.values())


def write_shards(folder, shards, make):
    for shard in sorted(set(shards.values())):
        keys = [key for key in shards if shards[key] == shard]
        save_file({key: make(key) for key in keys}, folder / shard, {"format": "pt"})
        with open(folder / shard, "rb") as stream:
            os.fsync(stream.fileno())


def with_keys(model):
    """Yields each weight, the name of its layer, and the file's keys for it."""
    depth = model.options.config.num_hidden_layers
    for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name = path[-2]
        if name in OUTSIDE:
            yield weight, name, [f"{OUTSIDE[name]}.weight"]
        else:
            blocks = range(depth) if model.options.scan else [path[1]]
            yield weight, name, [f"model.layers.{i}.{IN_A_BLOCK[name]}.weight" for i in blocks]


def load_by_hand(hub, model):
    shards = json.loads((hub / INDEX).read_text())["weight_map"]

    def read(name, key):
        with safe_open(hub / shards[key], "np") as file:
            x = file.get_tensor(key)
        if name in ("wq", "wk"):
            x = x.reshape(-1, 2, HEAD_SIZE // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        return x if name == "table" else x.T

    for weight, name, keys in with_keys(model):
        empty, arrays = weight.get_value(), [read(name, key) for key in keys]
        array = (np.stack(arrays) if len(keys) > 1 else arrays[0]).reshape(empty.shape)
        weight.set_value(jax.device_put(array, empty.sharding).block_until_ready())


def export_by_hand(out, model, hub):
    places = {
        key: (weight, name, i if len(keys) > 1 else ...)
        for weight, name, keys in with_keys(model)
        for i, key in enumerate(keys)
    }

    def make(key):
        weight, name, member = places[key]
        x = np.asarray(weight[...][member] + 0)  # JAX would keep a host copy of the weight itself.
        if name != "table" and x.ndim > 1:
            x = x.reshape(len(x), -1).T
        if name in ("wq", "wk"):
            x = x.reshape(-1, HEAD_SIZE // 2, 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        return np.ascontiguousarray(x)

    shutil.copytree(hub, out, ignore=shutil.ignore_patterns("*.safetensors"))
    write_shards(out, json.loads((hub / INDEX).read_text())["weight_map"], make)


def checksums(model):
    shards = (x for weight, *_ in with_keys(model) for x in weight[...].addressable_shards)
    return [zlib.crc32(np.asarray(shard.data).view(np.uint8)) for shard in shards]


def take_turns(config, form, mapping, sizes):
    """Times both loads and both exports, and checks that they all give the same values."""
    hub, out = Path("hub"), Path("out")

    def measure(title, call, *args, kept=0, **keywords):
        start = time.perf_counter()
        extra = peak_extra_bytes(lambda: call(*args, **keywords)) - kept
        memory = f"{extra / 1e6:.0f} MB extra, {extra / max(sizes):.1f} largest tensors"
        print(f"{title}: {time.perf_counter() - start:.1f} s, {memory}", flush=True)

    def check_and_remove():
        if not all(filecmp.cmp(x, out / x.name, shallow=False) for x in hub.iterdir()):
            raise SystemExit("the exported files differ from the original")
        shutil.rmtree(out)

    model = abstract(config, form, is_sharded=True)
    measure("load by hand", load_by_hand, hub, model, kept=sum(sizes))
    expected, model = checksums(model), abstract(config, form, is_sharded=True)
    measure("load", tlx_optim.load, hub, None, model, mapping=mapping, kept=sum(sizes))
    if checksums(model) != expected:
        raise SystemExit("the two loads differ")
    measure("export by hand", export_by_hand, out, model, hub)
    check_and_remove()
    measure("export", tlx_optim.export, out, model, like=hub, mapping=mapping)
    check_and_remove()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--width", type=int, default=4096, help="a multiple of 512")
    parser.add_argument("--scan", action="store_true", help="hold the blocks as one stack")
    parser.add_argument("--folder", type=Path, help="where the files go until the end")
    parser.add_argument("--rounds", type=int, default=2, help="the first also warms the machine")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    heads, form = options.width // HEAD_SIZE, {"in_pairs": True, "scan": options.scan}
    config = transformers.LlamaConfig(
        hidden_size=options.width,
        intermediate_size=options.width * 7 // 2,
        num_hidden_layers=options.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.chdir(folder)
        mapping = proven(llama.tiny(tie_word_embeddings=False), **form)
        sizes = make_up(Path("hub"), config)
        print(f"{sum(sizes) / 1e9:.1f} GB; the largest tensor has {max(sizes) / 1e6:.0f} MB")
        for _ in range(options.rounds):
            take_turns(config, form | {"dtype": jnp.bfloat16}, mapping, sizes)


if __name__ == "__main__":
    main()
