"""`load` and `compare`."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tlx_optim.checkpoint.contents import Contents, contents_of
from tlx_optim.checkpoint.file import Derived, Source
from tlx_optim.checkpoint.layout import Layout
from tlx_optim.common import arguments
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.text import printable
from tlx_optim.common.warn import warn
from tlx_optim.io import optimizer_state
from tlx_optim.io.average import with_averaged_weights
from tlx_optim.io.report import LoadReport, notes_of, report_of
from tlx_optim.io.wrappers import our_optimizer, stores_training
from tlx_optim.optimizer import Optimizer
from tlx_optim.port import frozen, gates, lora
from tlx_optim.port.allow import Doubt, check_allowed, checked_allow, refusal
from tlx_optim.port.comparison import Comparison, PortError
from tlx_optim.port.doubts import of_padding_rows
from tlx_optim.port.files.reading import open_weights
from tlx_optim.port.names import checked_names, checked_skip, skipped
from tlx_optim.port.pairing import Pairing, by_names_and_order
from tlx_optim.port.probe import Probe
from tlx_optim.port.probed import by_probe

_FOREIGN = "tlx_optim.save did not write it, so it holds no optimizer of ours"


def load(
    path: str | os.PathLike[str],
    optimizer: Any,
    model: Any,
    names: Mapping[str, str] | None = None,
    *,
    layouts: Mapping[str, Layout] | None = None,
    probe: Callable[[], Any] | None = None,
    source: str | None = None,
    skip: Sequence[str] | None = None,
    tolerance: float | None = None,
    allow: Collection[str] | None = None,
) -> LoadReport:
    """Restore a model and its optimizer from a file of `save`, or a model from another tool's.

    Layers are matched by name, by order in two chains of layers, or with a probe by what they
    compute. Whatever may make the result wrong is an error that names the argument which settles
    it. A file that is refused leaves model and optimizer as they were. In a distributed run every
    process calls this.

    Args:
        path: A file of `save`; or weights as safetensors, or as PyTorch, Paddle, MindSpore, Keras
            or TensorLayerX writes them. Its content tells which.
        optimizer: One of the saved class, in any form that `save` takes. It gets the file's
            hyperparameters and state. With None only the model is restored: for a schedule-free
            run, that is the average.
        model: What to load into, in any form that `save` takes.
        names: Maps the name of a tensor, layer or container in the file to its name in the model.
            It overrides every other way of matching.
        layouts: Maps patterns of the model's tensor names to the `Layout` in which the file holds
            them.
        probe: Runs the model on the batch that `save`'s probe had, as `lambda: model(x)` does.
        source: The framework whose layouts the file has, if it does not say.
        skip: Shell-style patterns of names to leave alone, in the file and in the model.
        tolerance: With `probe`, by how much a layer's output may differ, as a share of its largest
            value. By default it follows the dtype, and the errors of the layers before.
        allow: The differences that you mean, such as `["stride"]`. Each error that one of them
            lifts names its word. What they let through is in the report's notes.

    Returns:
        A report of what went where.

    Raises:
        PortError: If the probe shows that the models differ.
        ValueError: If the file is damaged, or does not fit the model or the optimizer.
        OSError: If the file cannot be read. Should that happen after the checks, the message says
            that the model is partly loaded.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be that of a file, got a {type(path).__name__}: save it first")
    optimizer_of = our_optimizer(optimizer)
    names, patterns, allow = checked_names(names), checked_skip(skip), checked_allow(allow)
    contents = _writable(contents_of(model, layouts))
    _refuse_averaged(contents)
    optimizer = optimizer_of(contents)
    prober, tolerance = None if probe is None else Probe(probe, contents), _checked(tolerance)
    if tolerance is not None and prober is None:
        raise TypeError("tolerance= is for the check that a probe makes: pass probe= too")
    notes: list[str] = []
    with open_weights(path, source, contents) as file:
        models = contents.models.for_file([entry.name for entry in file.metadata.entries])
        if models is not contents.models and contents.container == "model":
            contents = contents_of(model, layouts, models)
            prober = None if probe is None else Probe(probe, contents)
        with _naming(path, "load"):
            if optimizer is not None and file.metadata.optimizer is None:
                cause = _FOREIGN if file.metadata.is_foreign else "it holds no optimizer"
                raise ValueError(f"{cause}. Pass optimizer=None to load the model")
            # A probe saw the training point, so the average takes its place only after the pairing.
            final = file
            if optimizer is None:
                final = _for(contents, with_averaged_weights(file))
                file = _for(contents, file)
            metadata, commit = file.metadata, None
            left_alone = skipped(patterns, metadata.entries, contents.entries)
            pairing = _pairing(file, contents, left_alone, names, prober, tolerance)
            pairing.check()
            pairing.transfers = [move.reading(final) for move in pairing.transfers]
            doubts = _doubts(final, contents, pairing)
            if optimizer is not None:
                commit, seen_otherwise = optimizer_state.prepare(
                    optimizer, metadata, contents, pairing.transfers, left_alone
                )
                doubts += [Doubt("matrices", finding) for finding in seen_otherwise]
                notes += optimizer_state.overrides(optimizer, metadata)
            check_allowed(doubts, allow)
            for move in pairing.transfers:
                if move.has_value and (move.is_retyped or isinstance(final, Derived)):
                    move.value(with_state=commit is not None)  # It may overflow.
        for warning in file.warnings:
            warn(printable(warning))
        pinned_before = _pinned_groups(optimizer)
        _write(contents, pairing, commit)
    if pinned := sorted(_pinned_groups(optimizer) - pinned_before):
        notes.append(
            f"the groups {pinned} have rates of their own, which opt.lr, a schedule or a callback "
            'does not move. To make one follow, replace its "lr" with "lr_scale" in param_groups'
        )
    notes = [*map(str, doubts), *file.warnings, *final.notes, *notes]
    notes += notes_of(metadata, contents, pairing, left_alone)
    return report_of(metadata, contents, pairing, notes, with_state=optimizer is not None)


def compare(
    path: str | os.PathLike[str],
    model: Any,
    probe: Callable[[], Any],
    *,
    names: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    skip: Sequence[str] | None = None,
    tolerance: float | None = None,
    allow: Collection[str] | None = None,
) -> Comparison:
    """How a model would agree with the saved one if it had the file's weights. It loads nothing.

    Args:
        path: A file that `save` wrote with a probe.
        model: The model to try. It has its own weights again afterwards.
        probe: Runs `model` on the batch that `save`'s probe had.
        names: Pairs that are fixed, from the file's name to the model's, as for `load`.
        layouts: Maps patterns of tensor names to their `Layout`, as for `load`.
        skip: Patterns of names to leave out, as for `load`.
        tolerance: By how much a layer's output may differ, as for `load`.
        allow: The differences that you mean, as for `load`. The printed comparison names any other
            for which `load` would refuse models that agree on this batch.

    Returns:
        The errors, layer by layer. Models that differ raise nothing here: see its `agrees`.
    """
    names, patterns, tolerance = checked_names(names), checked_skip(skip), _checked(tolerance)
    allow, contents = checked_allow(allow), _writable(contents_of(model, layouts))
    prober = Probe(probe, contents)
    with open_weights(path, None, contents) as file, _naming(path, "compare with"):
        file = _for(contents, file)
        left_alone = skipped(patterns, file.metadata.entries, contents.entries)
        pairing = _pairing(file, contents, left_alone, names, prober, tolerance)
        assert pairing.comparison is not None
        if pairing.comparison.agrees and (
            cause := refusal(_doubts(file, contents, pairing), allow)
        ):
            return pairing.comparison._with_note(f"but load would refuse: {cause}")
    return pairing.comparison


def _for(contents: Contents, file: Source) -> Source:
    """A model that has no LoRA adapters gets the file's added to its weights."""
    entries, read = lora.merged(file.metadata.entries, file.array)
    has_adapters = any("lora" in entry.name.lower() for entry in contents.entries)
    if len(entries) == len(file.metadata.entries) or has_adapters:
        return file
    notes = [*file.notes, "the file's LoRA adapters were merged into their weights"]
    metadata = replace(file.metadata, entries=entries)
    return Derived(metadata, read, file.verify, file.doubts, file.warnings, notes)


def _doubts(file: Source, contents: Contents, pairing: Pairing) -> list[Doubt]:
    """A guess about a tensor of the file does not count if it is skipped, or has a `Layout`."""
    guessed = {x.saved.entry.name for x in pairing.matches if not x.wanted.declared}
    doubts = []
    for doubt in file.doubts:
        tensors = tuple(name for name in doubt.tensors if name in guessed)
        if tensors or not doubt.tensors:
            doubts.append(doubt._replace(tensors=tensors))
    doubts += pairing.doubts
    doubts += of_padding_rows(pairing.matches, file, contents.framework)
    return [*doubts, *frozen.doubts(contents, pairing.transfers)]


def _pairing(
    file: Source,
    contents: Contents,
    left_alone: Sequence[set[str]],
    names: Mapping[str, str],
    probe: Probe | None,
    tolerance: float | None,
) -> Pairing:
    sides = (
        [entry for entry in side if entry.name not in alone]
        for side, alone in zip((file.metadata.entries, contents.entries), left_alone)
    )
    saved, wanted = gates.cut_alike(*sides)
    if not wanted:
        raise ValueError("skip= leaves out every tensor of the model")
    if file.metadata.version < 3:  # It does not say what the tensors of a `weight_norm` are.
        wanted = [replace(x, parts=()) if "weight_norm" in x.settings else x for x in wanted]
    if probe is None:
        pairing = by_names_and_order(file, contents, saved, wanted, names)
        file.verify()
        return pairing
    file.verify()
    return by_probe(file, contents, saved, wanted, names, probe, tolerance)


def _write(contents: Contents, pairing: Pairing, commit: Callable[[], None] | None) -> None:
    """Each array is read again as it is needed, so that the state is never held twice."""
    with uninterrupted():
        try:
            for move in pairing.transfers:
                if move.has_value:
                    contents.write(move.wanted, move.value(with_state=commit is not None))
            if commit is not None:
                commit()
        except (OSError, ValueError) as error:
            raise OSError(
                f"the file passed every check, but then changed or could not be read ({error}). "
                "The model and the optimizer are partly loaded: load again"
            ) from error


@contextmanager
def _naming(path: str | os.PathLike[str], verb: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = f"cannot {verb} {os.fspath(path)!r}: {printable(str(error))}"
        if isinstance(error, PortError):
            raise PortError(message, error.comparison) from None
        # The traceback stays, since it may lead into the user's probe.
        raise ValueError(message).with_traceback(error.__traceback__) from None


def _checked(tolerance: float | None) -> float | None:
    return None if tolerance is None else arguments.real("tolerance", tolerance, above=0, below=1)


def _pinned_groups(optimizer: Optimizer | None) -> set[int]:
    """Those with a number as their own rate, where no scheduler sets each group's."""
    if optimizer is None or any(front._has_scheduler for front in optimizer._fronts.all()):
        return set()
    overrides = optimizer._recipe.settings.overrides
    return {i for i, own in enumerate(overrides) if isinstance(own.get("lr"), float)}


def _refuse_averaged(contents: Contents) -> None:
    """Whichever optimizer has put its averages into the model will overwrite them again."""
    if any(store.is_paused for store in stores_training(contents)):
        raise RuntimeError(
            "the model holds an optimizer's averaged weights, so a load would be undone when "
            "it gets its trained weights back. Load outside `with opt.averaged():`, and after "
            "optimizer.eval() call optimizer.train() first."
        )


def _writable(contents: Contents) -> Contents:
    for entry in contents.entries:
        # A model's buffers can be written, though they need not be fit to be weights.
        fault = not entry.buffer and contents.backend.memory.weight_fault(contents.tensor(entry))
        if fault:
            raise ValueError(f"cannot load into {entry.name!r}: it {fault}")
    return contents
