"""Times `save`, `load` and `export` beside what each framework offers for the same job.

    python -m benchmarks.checkpoints [small] [large] [--only torch keras flax] [--model llama]

Each file is flushed to disk, the peer's too, and is read back from the page cache. A load goes
into a model and an optimizer that have taken a step.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tlx_optim

#: The width and the depth. "small" has hundreds of tiny tensors, and "large" 350 MB with Adam's.
SIZES = {"small": (32, 24), "large": (512, 8)}
ROUNDS = {"small": 7, "large": 5}


def bert(width, depth):
    from transformers import BertConfig, BertModel

    config = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 14 * width}
    return BertModel(BertConfig(num_hidden_layers=depth, num_attention_heads=4, **config))


def llama(width, depth):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = {"hidden_size": width, "intermediate_size": 5 * width // 2, "vocab_size": 6 * width}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=depth, num_attention_heads=4, **config))


def resnet(width, depth):
    from transformers import ResNetConfig, ResNetModel

    sizes = [width * x // 2 for x in (1, 2, 4, 8)]
    return ResNetModel(ResNetConfig(hidden_sizes=sizes, depths=[depth // 2] * 4))


MODELS = {"bert": bert, "llama": llama, "resnet": resnet}


def flushed(write, path):
    """Calls `write(path)`, and waits until the file, or each file of the folder, is on disk."""
    write(path)
    for each in [path, *path.rglob("*")]:
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def timed(rounds, *calls):
    """The median time of each call in ms. They take turns, and the first turn does not count."""
    samples = [[] for _ in calls]
    for _ in range(1 + rounds):
        for call, times in zip(calls, samples):
            start = time.perf_counter()
            call()
            times.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(times[1:]) for times in samples]


def torch_jobs(size, folder, model="bert"):
    import torch

    for dtype in ("float32", "bfloat16"):
        built = MODELS[model](*SIZES[size]).to(getattr(torch, dtype))
        for weight in built.parameters():
            weight.grad = torch.randn_like(weight)
        if dtype == "float32":
            yield from _torch_runs(built, dtype, folder)
        else:
            # torch's AdamW has 6 bytes for each bfloat16 weight. By default ours has 14.
            yield from _torch_runs(built, dtype, folder, slot_dtype=dtype, residual=False)
            yield from _torch_runs(built, "bfloat16 with float32 state", folder)
        yield from _torch_weights(built, dtype, folder)


def _torch_runs(model, title, folder, **options):
    import torch

    import tlx_optim.torch

    theirs = torch.optim.AdamW(model.parameters())
    ours = tlx_optim.torch.AdamW(model.parameters(), **options)
    theirs.step()
    ours.step()

    def save(path):
        torch.save({"model": model.state_dict(), "optimizer": theirs.state_dict()}, path)

    def load():
        saved = torch.load(folder / "run.pt")
        model.load_state_dict(saved["model"])
        theirs.load_state_dict(saved["optimizer"])

    run = folder / "run.safetensors", ours, model
    save = partial(flushed, save, folder / "run.pt")
    yield f"save, {title}", "torch.save", save, partial(tlx_optim.save, *run)
    yield f"load, {title}", "torch.load", load, partial(tlx_optim.load, *run)


def _torch_weights(model, dtype, folder):
    import torch
    from safetensors.torch import save_file

    def load():
        model.load_state_dict(torch.load(folder / "weights.pt"))

    save = partial(flushed, lambda x: torch.save(model.state_dict(), x), folder / "weights.pt")
    safe = partial(flushed, lambda x: save_file(model.state_dict(), x), folder / "theirs")
    run = folder / "weights.safetensors", None, model
    yield f"save weights, {dtype}", "torch.save", save, partial(tlx_optim.save, *run)
    yield f"load weights, {dtype}", "torch.load", load, partial(tlx_optim.load, *run)
    for suffix, peer, call in ((".pt", "torch.save", save), (".safetensors", "save_file", safe)):
        export = partial(tlx_optim.export, folder / f"exported{suffix}", model)
        yield f"export to {suffix}, {dtype}", peer, call, export


def _widths(size):
    """The widths of a chain of dense layers that is as large as the transformer."""
    width, depth = SIZES[size]
    return [width, *[4 * width, width] * (2 * depth - 2)]


def keras_jobs(size, folder):
    import keras

    first, *widths = _widths(size)

    def trained(optimizer):
        layers = [
            x for n in widths for x in (keras.layers.Dense(n), keras.layers.LayerNormalization())
        ]
        model = keras.Sequential([keras.Input((first,)), *layers])
        model.compile(optimizer, "mse")
        weights = model.trainable_weights
        model.optimizer.apply([keras.ops.ones(x.shape) for x in weights], weights)
        return model

    theirs, ours = (
        trained(keras.optimizers.AdamW()),
        trained(tlx_optim.to_native(tlx_optim.AdamW(backend="tensorflow"))),
    )
    path, run = folder / "run.weights.h5", (folder / "run.safetensors", ours.optimizer, ours)
    save, load = partial(flushed, theirs.save_weights, path), partial(theirs.load_weights, path)
    yield "save, Keras", "save_weights", save, partial(tlx_optim.save, *run)
    yield "load, Keras", "load_weights", load, partial(tlx_optim.load, *run)


def flax_jobs(size, folder):
    import jax
    import optax
    from flax import nnx
    from orbax.checkpoint import StandardCheckpointer

    widths, rngs = _widths(size), nnx.Rngs(0)

    def trained(tx):
        dense = [nnx.Linear(a, b, rngs=rngs) for a, b in zip(widths, widths[1:])]
        norms = [nnx.LayerNorm(n, rngs=rngs) for n in widths[1:]]
        model = nnx.Sequential(*(x for pair in zip(dense, norms) for x in pair))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, jax.tree.map(np.ones_like, nnx.state(model, nnx.Param)))
        return optimizer, model

    theirs, ours = (
        trained(optax.adamw(1e-3)),
        trained(tlx_optim.to_native(tlx_optim.AdamW(backend="jax"))),
    )
    orbax, path = StandardCheckpointer(), folder / "orbax"

    def save(path):
        orbax.save(path, nnx.state(theirs), force=True)
        orbax.wait_until_finished()

    def load():
        nnx.update(theirs, jax.block_until_ready(orbax.restore(path, nnx.state(theirs))))

    def our_load():
        tlx_optim.load(folder / "run.safetensors", *ours)
        jax.block_until_ready(nnx.state(ours))

    our_save = partial(tlx_optim.save, folder / "run.safetensors", *ours)
    yield "save, Flax", "Orbax", partial(flushed, save, path), our_save
    yield "load, Flax", "Orbax", load, our_load


JOBS = {"torch": torch_jobs, "keras": keras_jobs, "flax": flax_jobs}


def cells(size, frameworks=tuple(JOBS), model="bert"):
    """Yields (feature, peer's name, peer's ms, our ms). `size` is "small" or "large"."""
    jobs = JOBS | {"torch": partial(torch_jobs, model=model)}
    for framework in frameworks:
        with tempfile.TemporaryDirectory() as folder:
            for feature, peer, theirs, ours in jobs[framework](size, Path(folder)):
                yield feature, peer, *timed(ROUNDS[size], theirs, ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--only", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--model", default="bert", choices=MODELS)
    options = parser.parse_args()
    print(f"{'':44}{'peer':14}{'peer ms':>8}{'our ms':>8}{'speed':>7}")
    for size in options.sizes:
        for feature, peer, theirs, ours in cells(size, options.only, options.model):
            row = f"{size:7}{feature:37}{peer:14}{theirs:8.0f}{ours:8.0f}{theirs / ours:7.2f}"
            print(row, flush=True)


if __name__ == "__main__":
    main()
