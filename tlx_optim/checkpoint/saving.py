"""`save`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.contents import Contents, contents_of, our_optimizer
from tlx_optim.checkpoint.entry import contiguous
from tlx_optim.checkpoint.layout import Layout
from tlx_optim.checkpoint.metadata import Metadata, slot_key, tensor_key
from tlx_optim.optimizer import Optimizer


def save(
    path: str | os.PathLike[str],
    optimizer: Any,
    model: Any,
    *,
    layouts: Mapping[str, Layout] | None = None,
) -> None:
    """Write a model and its optimizer to one file that `load` reads on any framework.

    `optimizer` is one of ours, of `tlx_optim.torch` or from `to_native`; with None the file holds
    only the model. `model` is a framework's model, a dict of name -> weight, or a list of weights.
    `layouts` maps name patterns to `Layout`s.

    A file already at `path` stays whole until the new one is complete. In a distributed run every
    process calls this, and the first one writes.
    """
    path = Path(path)
    optimizer = our_optimizer(optimizer)
    contents = contents_of(model, layouts)
    backend = contents.backend
    arrays: dict[str, np.ndarray] = {}
    state = None if optimizer is None else _take_state(optimizer, contents, arrays)
    for entry in contents.entries:
        value = backend.to_numpy(contents.tensor(entry))
        arrays[tensor_key(entry.name)] = contiguous(entry.to_stored(value))
    try:
        if backend.replicas.is_chief():
            metadata = Metadata(backend.name, contents.container, contents.entries, state)
            file.write(path, metadata, arrays)
    finally:
        backend.replicas.barrier()


def _take_state(
    optimizer: Optimizer, contents: Contents, arrays: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Move the optimizer's slots into `arrays`, and return the rest of its state."""
    # Reversed, so that a tensor which a dict lists twice goes by its first name.
    entries = {id(contents.tensor(entry)): entry for entry in reversed(contents.entries)}
    state, weights = optimizer.state_dict(), optimizer._store.weights
    state.pop("order_varied", None)  # A file ties each weight to a tensor, and not to a place.
    if len(weights) != len(state["weights"]):
        raise ValueError(
            "the optimizer has not yet met the weights of the state_dict that it loaded. Build it "
            "with params=, or take a step before saving"
        )
    for index, (weight, record) in enumerate(zip(weights, state["weights"])):
        if id(weight) not in entries:
            raise ValueError(
                f"the optimizer's weight {record['name'] or index!r}, of shape "
                f"{tuple(record['shape'])}, is not in the {contents.container}, so its state "
                "would be lost. Save a model that holds every weight which the optimizer trains"
            )
        entry, slots = entries[id(weight)], record["slots"]
        record.update(tensor=entry.name, slots=list(slots))
        del record["shape"]  # The entry has it, in both layouts.
        for slot in record["slots"]:
            # Popped, so that a transposed copy replaces its original instead of joining it.
            arrays[slot_key(entry.name, slot)] = contiguous(entry.to_stored(slots.pop(slot)))
    return state
