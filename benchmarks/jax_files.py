"""Times `load` of Flax's and Orbax's files into an NNX model, beside their own restore.

    python -m benchmarks.jax_files [small] [large]

Both sides end with the weights in the model, and read from the page cache.
"""

import sys
import tempfile
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import tlx_optim
from benchmarks.checkpoints import timed
from tlx_optim.cli.inspect import inspect

#: The width and the number of dense layers. "large" has 302 MB.
SIZES = {"small": (32, 50), "large": (1024, 72)}


def compare(size, folder):
    width, depth = SIZES[size]
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(depth)))
    state, checkpointer = nnx.state(model), ocp.StandardCheckpointer()
    file, saved = folder / "model.msgpack", folder / "orbax"
    file.write_bytes(serialization.to_bytes(nnx.to_pure_dict(state)))
    checkpointer.save(saved, state)
    checkpointer.wait_until_finished()

    def by_flax():
        tree = serialization.from_bytes(nnx.to_pure_dict(state), file.read_bytes())
        nnx.update(model, jax.block_until_ready(jax.device_put(tree)))

    def by_orbax():
        nnx.update(model, jax.block_until_ready(checkpointer.restore(saved, state)))

    for path, theirs in (file, by_flax), (saved, by_orbax):

        def ours(path=path):
            tlx_optim.load(path, None, model)
            jax.block_until_ready(nnx.state(model))

        own, peer, listing = timed(3, ours, theirs, lambda path=path: inspect(path))
        print(
            f"{size} {path.name}: load {own:.0f} ms, the library's {peer:.0f} ms, "
            f"{peer / own:.2f}x its speed; inspect {listing:.0f} ms"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as temporary:
            compare(name, Path(temporary))
