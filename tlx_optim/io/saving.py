"""`save` and `export`, which write a model for tlx_optim or for a framework's own loader."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tlx_optim.checkpoint import container, file
from tlx_optim.checkpoint.container import LazyArray
from tlx_optim.checkpoint.contents import Contents, contents_of
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Json, Metadata, tensor_key
from tlx_optim.common import arguments
from tlx_optim.common.aliases import WeightSource
from tlx_optim.common.warn import warn
from tlx_optim.io import optimizer_state
from tlx_optim.io.collector import pauses_the_collector
from tlx_optim.io.reversing import reversal
from tlx_optim.layers.layout import Layout
from tlx_optim.optimizer import Optimizer
from tlx_optim.port import frozen
from tlx_optim.port.allow import check_allowed, checked_allow
from tlx_optim.port.files import writing
from tlx_optim.port.files.like import Likeness
from tlx_optim.port.files.reading import failing_as, open_file
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.names import checked_skip
from tlx_optim.port.probe.recording import Probe, record
from tlx_optim.port.replay.moves import Subscript, as_index
from tlx_optim.port.replay.origins import hub_entries
from tlx_optim.port.replay.weight_mapping import WeightMapping, checked_mapping
from tlx_optim.state.store import between_steps
from tlx_optim.weights import is_trainable

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".pdparams", ".ckpt", ".h5", ".keras", ".npz", ".pkl")


@pauses_the_collector
def save(
    path: str | os.PathLike[str],
    optimizer: object,
    model: WeightSource,
    *,
    layouts: Mapping[str, Layout] | None = None,
    probe: Callable[..., object] | None = None,
    trainable_only: bool = False,
) -> None:
    """Writes a model and its optimizer to one safetensors file that `load` reads on any framework.

    In a distributed run every process calls this, and the first one writes. Steps in other threads
    wait until it is done. While sums of `backward` wait for a step, it is an error.

    Args:
        path: The file to write. One that is there stays whole until the new one is complete.
        optimizer: One of ours, of `tlx_optim.torch` or from `to_native`. An optax transformation
            goes with its state, as `(tx, state)`. With None the file holds only the model.
        model: A framework's model, a dict of name to weight, a list of weights, or a tree of JAX
            arrays. It must hold every weight that the optimizer trains.
        layouts: Maps patterns of tensor names to the `Layout` in which the file holds them.
        probe: Runs the model on one batch, as `lambda: model(x)` does. The file then records each
            layer's input and output, by which `load` matches and checks another model. For a
            model of Linen or Equinox it takes the model: `lambda model: model(x)`.
        trainable_only: Whether to leave frozen weights out. Buffers stay.

    Example:
        >>> import numpy as np, tlx_optim
        >>> opt, weights = tlx_optim.Adam(lr=0.1), {"w": np.zeros(3)}
        >>> opt.apply_gradients([(np.ones(3), weights["w"])])
        >>> tlx_optim.save("run.safetensors", opt, weights)
        >>> tlx_optim.load("run.safetensors", tlx_optim.Adam(), weights).iterations
        1
    """
    path, trainable_only = Path(path), arguments.flag("trainable_only", trainable_only)
    optimizer_of = optimizer_state.our_optimizer(optimizer)
    contents = contents_of(model, layouts, probe=probe)
    optimizer = optimizer_of(contents)
    if path.suffix.lower() in _OTHER_FORMATS:
        warn(
            f"{path.name!r} will be a safetensors file that only tlx_optim.load reads, whatever "
            "its name. For a file that a framework's own loader takes, use tlx_optim.export"
        )
    weights = map(contents.tensor, contents.entries)
    with between_steps(weights, optimizer._store if optimizer else None) as check:
        _write(path, *_gathered(optimizer, contents, probe, trainable_only), contents, check)


def _gathered(
    optimizer: Optimizer | None,
    contents: Contents,
    probe: Callable[..., object] | None,
    trainable_only: bool,
) -> tuple[Metadata, dict[str, LazyArray]]:
    """Returns all that the file is to hold."""
    state, arrays = optimizer_state.for_a_file(optimizer, contents) if optimizer else (None, {})
    metadata = replace(contents.metadata(state), hub=hub_entries(contents))
    if trainable_only:
        metadata = replace(metadata, entries=_less_frozen(contents, metadata.tracked))
    for entry in metadata.entries:
        if not entry.left_out:
            read = partial(contents.peek, entry)
            arrays[tensor_key(entry.name)] = LazyArray(entry.model_shape, entry.dtype, read)
    if probe is not None:
        seen, recorded = record(Probe(probe, contents))
        metadata = replace(metadata, probe=seen)
        arrays |= {key: LazyArray(x.shape, x.dtype.name, x.view) for key, x in recorded.items()}
    return metadata, arrays


def _less_frozen(contents: Contents, tracked: Mapping[str, Json]) -> list[Entry]:
    """Returns the model's entries, with each frozen weight marked as left out."""
    stateful = {name for name, x in tracked.items() if x["count"] or x["slots"]}
    if not (contents.models.marks_frozen or tracked):
        raise ValueError(
            f"a {contents.framework} weight is frozen by being left out of the optimizer, so "
            "trainable_only=True needs an optimizer that knows its weights"
        )

    def is_frozen(entry: Entry) -> bool:
        trains = is_trainable(contents.backend, contents.params[entry.name])
        trains &= contents.models.marks_frozen or entry.name in tracked
        return not (entry.buffer or trains or entry.name in stateful)

    if all(entry.buffer or is_frozen(entry) for entry in contents.entries):
        raise ValueError("every weight is frozen, so trainable_only=True would leave nothing")
    return [frozen.left_out(x, contents.read(x)) if is_frozen(x) else x for x in contents.entries]


def _write(
    path: Path,
    metadata: Metadata,
    arrays: dict[str, LazyArray],
    contents: Contents,
    check: Callable[[], None],
) -> None:
    """Writes the file in the first process.

    Reading a sharded tensor takes every process, so each reads them all, in the same order.
    `check` runs after the last array has been read, and before the file replaces another.
    """
    backend, unread = contents.backend, dict.fromkeys(container.in_order(arrays))

    def read(key: str) -> np.ndarray:
        del unread[key]
        return arrays[key].read()

    def read_the_rest() -> None:
        for key in list(unread):
            read(key)

    with ExitStack() as at_the_end:
        at_the_end.callback(backend.barrier)
        at_the_end.callback(read_the_rest)
        if backend.is_chief():
            counted = {k: LazyArray(x.shape, x.dtype, partial(read, k)) for k, x in arrays.items()}
            file.write(path, metadata, counted, check)
        else:
            read_the_rest()
            check()


@pauses_the_collector
def export(
    path: str | os.PathLike[str],
    model: WeightSource,
    *,
    to: str | None = None,
    like: str | os.PathLike[str] | None = None,
    mapping: WeightMapping | str | os.PathLike[str] | None = None,
    sizes: Mapping[str, int] | None = None,
    skip: Sequence[str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    allow: Collection[str] | None = None,
) -> None:
    """Writes a model's weights for a framework's own loader, which then needs no tlx_optim.

    In a distributed run every process calls this, and the first one writes.

    Args:
        path: The file to write. Its extension gives the format: .pt, .pth or .bin for PyTorch,
            .pdparams for Paddle, .ckpt for MindSpore, or .safetensors. One that is there stays
            whole until the new one is complete. If `like` is a folder, so is this.
        model: A framework's model, or a dict of name to weight.
        to: The framework whose names and layouts a .safetensors file gets; by default the model's.
            A Keras, Flax or Equinox model needs it, or `like`.
        like: The file or the hub folder that the model came from. The new one gets its keys,
            layouts, dtypes and shards, and a copy of its config and tokenizer files.
        mapping: With `like`, the mapping that loads it into the model, or the path of that. By
            default the two are matched as `load` would match them.
        sizes: The mapping's sizes that no shape gives, as for `load`.
        skip: With `like`, patterns of names to leave out, as for `load`. Such tensors of the
            original are copied as they are.
        layouts: For another framework than the model's, maps patterns of tensor names to the
            `Layout` in which to write them, as for `save`.
        allow: The differences that you mean, such as `["tied"]`. Each error that one of them lifts
            names its word.

    Raises:
        ValueError: If the file may not give the same model in the other framework. Nothing is
            written then.

    Example:
        >>> import torch, tlx_optim
        >>> model = torch.nn.Linear(3, 2)
        >>> tlx_optim.export("model.safetensors", model, to="paddle")
        >>> from safetensors.numpy import load_file
        >>> load_file("model.safetensors")["weight"].shape  # Paddle holds it as (in, out).
        (3, 2)
    """
    path, allow, contents = Path(path), checked_allow(allow), contents_of(model, layouts)
    backend, patterns = contents.backend, checked_skip(skip)
    stored, stated = checked_mapping(mapping, sizes)
    if like is None and (stored or patterns):
        raise TypeError("mapping= and skip= are for an export like an original: pass like= too")
    if like is not None and (to or (stored and layouts)):
        unused = "to=" if to else "layouts="
        raise TypeError(f"like= and its mapping give the names and layouts: leave out {unused}")
    failing = partial(failing_as, f"cannot export to {str(path)!r}")
    with between_steps(map(contents.tensor, contents.entries), None), ExitStack() as stack:
        if like is not None:
            opened = stack.enter_context(open_file(Path(like)))
            stack.enter_context(failing())
            likeness, read = Likeness(path, opened), partial(_member, contents)
            back = reversal(likeness.original, contents, read, stored, stated, patterns, allow)
            stack.callback(backend.barrier)
            likeness.write(back.keys(), back.value, backend.is_chief())
            return
        with failing():
            if contents.container == "list":
                raise ValueError("the weights are in a list, and have no names")
            target = writing.target_of(path, to, contents.framework)
            contents.require_layers(target)
            if layouts and (target == contents.framework or contents.container != "model"):
                raise ValueError("layouts= is only for a model that goes to another framework")
            weights = writing.with_layers(_as_a_file(contents), target)
            matching = writing.matching_for(weights, target)
            check_allowed(matching.risks, allow)
        stack.callback(backend.barrier)
        if backend.is_chief():
            writing.write(path, matching, weights, target)


def _as_a_file(contents: Contents) -> WeightFile:
    """Every process reads all tensors now, since a sharded one is gathered from all of them."""
    arrays, bits = {}, {}
    for entry in contents.entries:
        key, array = tensor_key(entry.name), contents.peek(entry)
        arrays[key], bits[key] = partial(container.decoded, array, entry.dtype), array.view
    return WeightFile(contents.metadata(), arrays, bits=bits)


def _member(contents: Contents, entry: Entry, subscript: Subscript) -> np.ndarray:
    """Reads one member of a tensor, so that no whole stack is copied."""
    if not subscript:
        return contents.read(entry)
    return contents.backend.to_numpy(
        contents.backend.read(contents.tensor(entry))[as_index(subscript)]
    )
