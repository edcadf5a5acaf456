"""Moves an optimizer's state to and from a file, in which it is tied to the model's tensors."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from tlx_optim.checkpoint.container import LazyArray
from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Json, Metadata, slot_key
from tlx_optim.common.aliases import Param
from tlx_optim.common.text import listed
from tlx_optim.ir.packing import HELD_AS, dtype_name
from tlx_optim.ir.programs import has_average
from tlx_optim.ir.slots import SCALES
from tlx_optim.ir.update import Update
from tlx_optim.layers.view import View
from tlx_optim.optimizer import FunctionalAdapter, Optimizer
from tlx_optim.port.allow import Risk
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import MappingEntry, Matching
from tlx_optim.port.members import StackMember
from tlx_optim.port.steps import Read, sources_of
from tlx_optim.port.transfer import StateTransfer
from tlx_optim.state.snapshot import options_of, settings_of, snapshot

_SMALL = {held: dtype for dtype, held in HELD_AS.items()}
#: From the outside in: Accelerate's and Lightning's wrappers, Keras's loss scaling, our adapters.
_WRAPPED = ("optimizer", "inner_optimizer", "wrapped")
_ON_JAX = (
    "On JAX, pass (tx, state), where tx is what to_native returned, and not a chain or a wrapper "
    "of it. The state may be theirs, or an nnx.Optimizer. Under inject_hyperparams, build tx with "
    "the present hyperparameters as numbers, and pass the state's inner_state. To keep their "
    "schedules too, or the state of optax's own optimizers, save the whole with Orbax."
)


def our_optimizer(given: object) -> Callable[[Contents], Optimizer | None]:
    """Checks `given`, and returns a function that gives its optimizer for a model's contents.

    It takes two calls because an optax state becomes an optimizer only together with its weights.
    """
    # Flax's optimizers and train states hold both the transformation and its state.
    pair = given if type(given) is tuple else (getattr(given, "tx", None), given)
    if len(pair) == 2 and isinstance(pair[0], FunctionalAdapter):
        return lambda contents: pair[0]._as_optimizer(pair[1], *_weights(contents))
    optimizer = given
    for attribute in _WRAPPED:
        if not isinstance(optimizer, Optimizer):
            optimizer = getattr(optimizer, attribute, optimizer)
    if given is None:
        return lambda contents: None
    if not isinstance(optimizer, Optimizer):
        is_of_jax = isinstance(given, tuple) or hasattr(given, "tx")
        raise TypeError(
            "the arguments are (path, optimizer, model), and the optimizer must be one of "
            "tlx_optim, of tlx_optim.torch or from to_native, or None; got "
            f"{type(given).__module__}.{type(given).__name__}. "
            + (
                _ON_JAX
                if is_of_jax
                else "Pass a framework's own through tlx_optim.from_native first."
            )
        )
    optimizer._store.take_edits()  # Now, as `given` may be the last reference to an adapter.
    return lambda contents: optimizer


def _weights(contents: Contents) -> tuple[dict[str, Param], list[str]]:
    """Returns the tensors under all their names, and the names of those that may train."""
    entries = contents.entries
    tensors = {key: contents.params[x.name] for x in entries for key in (x.name, *x.keys)}
    return tensors, [x.name for x in entries if not x.buffer and "float" in x.dtype]


def for_a_file(optimizer: Optimizer, contents: Contents) -> tuple[Json, dict[str, LazyArray]]:
    """Returns the optimizer's state without its arrays, and the slots by their keys in a file."""
    # Reversed, so that a tensor which a dict lists twice goes by its first name.
    entries = {id(contents.tensor(entry)): entry for entry in reversed(contents.entries)}
    state, weights = optimizer._snapshot("the file"), optimizer._store.weights
    state.pop("order_varied", None)  # A file ties each weight to a tensor, and not to a place.
    if len(weights) != len(state["weights"]):
        raise ValueError(
            "the optimizer has not yet met the weights of the state_dict that it loaded. Build it "
            "with params=, or take a step before saving"
        )
    arrays: dict[str, LazyArray] = {}
    for index, (weight, record) in enumerate(zip(weights, state["weights"])):
        if id(weight) not in entries:
            raise ValueError(
                f"the optimizer's weight {record['name'] or index!r}, of shape "
                f"{tuple(record['shape'])}, is not in the {contents.container}, so its state "
                "would be lost. Save a model that holds every weight which the optimizer trains"
            )
        entry, slots = entries[id(weight)], record["slots"]
        record.update(tensor=entry.name, slots=[x for x in slots if not x.endswith(SCALES)])
        small = {x: _SMALL[dtype_name(y.dtype)] for x, y in slots.items() if y.dtype.kind != "f"}
        if small:
            record["slot_dtypes"] = small
        # A process that lacks the rule must not mistake the training point for the model.
        if has_average(Update(optimizer._store.settings.groups[record["group"]].rule)):
            record["has_average"] = True
        del record["shape"]  # The entry has it, in both layouts.
        for name, slot in slots.items():
            array = LazyArray(slot.shape, dtype_name(slot.dtype), slot.peek or slot.read)
            arrays[slot_key(entry.name, name)] = array
    return state, arrays


def prepare(
    optimizer: Optimizer,
    file: WeightFile,
    contents: Contents,
    matching: Matching,
    skipped: Sequence[Collection[str]],
) -> tuple[Callable[[], None], list[Risk]]:
    """Checks the file's state, and returns the function that loads it, and its risks.

    `skipped` has the names that `skip=` leaves out of the file, and then of the model.
    """
    metadata, tracked = file.metadata, file.metadata.tracked
    used = {x.entry.name for m in matching.matches for x in (m.saved, *m.terms)}
    used |= {x.name for entry in matching.entries if entry.step for x in sources_of(entry.step)}
    for name, record in tracked.items():
        if record["count"] and name not in used and name not in skipped[0]:
            raise ValueError(f"the optimizer's weight {name!r} has no place in the model")
    known = set(map(id, optimizer._store.weights))
    loaded, seen_otherwise = [], []
    for mapped in matching.entries:
        transfer, target = StateTransfer(file, mapped), mapped.target
        records = {source.name: tracked.get(source.name) for source in transfer.sources}
        # Paddle and MindSpore list their running statistics among the parameters.
        is_weight = not target.buffer or id(contents.tensor(target)) in known
        if not any(record and (is_weight or record["count"]) for record in records.values()):
            continue
        record = _joined(mapped, records) | {"slots": transfer.slots()}
        if "view" in record:
            in_model = _view_in_model(optimizer, contents, target)
            view = transfer.view(in_model, metadata.split(record["group"]))
            record.update(view=view.as_data(), slots=record["slots"] | transfer.shaped_slots(view))
            if record["count"] and not transfer.is_seen_alike(view):
                seen_otherwise.append(target.name)
        loaded.append((target, record))
    place = {name: index for index, name in enumerate(tracked)}
    loaded.sort(key=lambda pair: place[pair[1]["tensor"]])
    state = dict(metadata.optimizer or {})
    if skipped[1]:
        loaded += _left_alone(optimizer, contents, skipped[1], state)
    state["weights"] = [{k: x for k, x in record.items() if k != "tensor"} for _, record in loaded]
    try:
        commit = optimizer._prepare_restore(state, [contents.params[x.name] for x, _ in loaded])
    except (TypeError, OverflowError) as error:  # The fault is in the file, not in an argument.
        raise ValueError(str(error)) from None
    finding = (
        f"the saved optimizer saw {listed(seen_otherwise)} as other matrices than this one does, "
        "so training may differ. Build both optimizers with params=model, and give a dense layer "
        "that holds a query, a key and a value a group with split=3"
    )
    return commit, [Risk("matrices", finding)] if seen_otherwise else []


def _left_alone(
    optimizer: Optimizer, contents: Contents, names: Collection[str], state: Json
) -> list[tuple[Entry, Json]]:
    """Returns the optimizer's present records of the skipped tensors, which keep their state.

    Any last groups that hold only such tensors are added to `state`, and so keep their settings.
    """
    skipped = {id(contents.tensor(x)): x for x in contents.entries if x.name in names}
    own = snapshot(optimizer._store)
    records = list(zip(map(id, optimizer._store.weights), own["weights"]))
    last_needed = max((x["group"] for weight, x in records if weight not in skipped), default=0)
    groups = state.get("groups")
    if isinstance(groups, list) and last_needed < len(groups):
        state["groups"] = groups + own["groups"][len(groups) :]
    return [(skipped[weight], record) for weight, record in records if weight in skipped]


def overrides(optimizer: Optimizer, metadata: Metadata) -> Iterator[str]:
    """Yields notes on the optimizer's settings that differ from those of the file."""
    ema: Json = {"ema": optimizer._store.options.ema}
    states = ema | settings_of(optimizer._store.settings), ema | (metadata.optimizer or {})
    shared = min(len(state["groups"]) for state in states)
    ours, theirs = (_settings(state, shared) for state in states)
    shown = {key: [json.dumps(x.get(key)) for x in (ours, theirs)] for key in ours | theirs}
    if changed := [f"{key} {a} -> {b}" for key, (a, b) in shown.items() if a != b]:
        yield f"the file's settings replace the optimizer's: {', '.join(changed):.2000}"
    own, saved = options_of(optimizer._store.recipe), metadata.optimizer or {}
    if "grad_clip" in own and saved.get("grad_clip") not in (None, own["grad_clip"]):
        yield (
            f"the file's clips {json.dumps(saved['grad_clip']):.500} replace the optimizer's: to "
            "change them, set opt.grad_clip after the load"
        )
    was_small = any("slot_dtypes" in record for record in metadata.tracked.values())
    if was_small and optimizer._store.options.slot_dtype == "float32":
        yield "the saved run's small slots are float32 here: pass slot_dtype= to keep them small"


def _settings(state: Json, count: int) -> Json:
    """Returns the settings of a state and of its first `count` groups."""

    def rate(value: Json) -> object:
        return value.get("value", "a function" if "function" in value else "a schedule")

    groups = {
        f"{key} of group {index}": rate(value) if key == "lr" else value
        for index, group in enumerate(state["groups"][:count])
        for key, value in group.items()
    }
    return {"lr": rate(state["lr"]), "ema": state["ema"], **state["hyperparameters"], **groups}


def _joined(mapped: MappingEntry, by_source: Mapping[str, Json | None]) -> Json:
    """Returns the record of a model's tensor, from those of the file's tensors that make it."""
    target, sources, records = mapped.target, list(by_source), list(by_source.values())

    def history(record: Json | None) -> object:
        if record is None or not (record["count"] or record["slots"]):
            return None
        return record["count"], record["group"], sorted(record["slots"]), record.get("tallies")

    groups = {record["group"] for record in records if record}
    if len(groups) > 1 or any(history(x) != history(records[0]) for x in records[1:]):
        raise ValueError(
            f"{listed(sources)} become the one tensor {target.name!r}, but they differ in "
            "their groups or their counts of updates. Pass optimizer=None to load the model alone"
        )
    record = dict(next(filter(None, records)))
    if not record["slots"] and None in records:
        record.pop("view", None)  # It was never updated, so the model's own view will do.
    elif len({("view" in x, *sorted(x.get("slot_shapes", ()))) for x in records if x}) > 1:
        raise ValueError(f"the views or slot_shapes of {listed(sources)} do not go together")
    if record.get("name") == record["tensor"]:
        record["name"] = target.name
    elif not _is_one_to_one(mapped):
        record["name"] = None  # Several weights may have come from the one of that name.
    return record | {"shape": list(target.model_shape)}


def _is_one_to_one(mapped: MappingEntry) -> bool:
    """Returns whether the model's tensor is sure to be all of one of the file's."""
    pieces = [piece for match in mapped.matches for piece in (match.saved, match.wanted)]
    if not pieces:
        return isinstance(mapped.step, Read)
    return not any(len(x.parts) > 1 or isinstance(x.entry, StackMember) for x in pieces)


def _view_in_model(optimizer: Optimizer, contents: Contents, entry: Entry) -> View:
    """Returns how a matrix rule would see the model's tensor in a new run."""
    record = optimizer._store.records.get(id(contents.tensor(entry)))
    own = contents.views.get(entry.name) or (record and record.view)
    return own or View.bare(entry.model_shape)
