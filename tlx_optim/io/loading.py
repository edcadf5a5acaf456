"""`load`, `compare` and `verify`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tlx_optim.checkpoint.contents import Contents, contents_of
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common import arguments
from tlx_optim.common.aliases import WeightSource
from tlx_optim.common.signals import uninterrupted
from tlx_optim.common.text import printable
from tlx_optim.common.threads import run_in_threads
from tlx_optim.common.warn import warn
from tlx_optim.io import optimizer_state
from tlx_optim.io.average import with_averaged_weights
from tlx_optim.io.collector import pauses_the_collector
from tlx_optim.io.report import LoadReport, notes_of, report_of
from tlx_optim.layers.layout import Layout
from tlx_optim.optimizer import Optimizer
from tlx_optim.port import by_key, folds, frozen, lora, settings, steps
from tlx_optim.port.allow import Risk, check_allowed, checked_allow, refusal
from tlx_optim.port.by_name import match_by_name
from tlx_optim.port.files.origin import UNKNOWN
from tlx_optim.port.files.reading import failing_as, framework_name, open_file
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import Matching, with_progress
from tlx_optim.port.matches import Sides
from tlx_optim.port.names import checked_names, checked_skip, skipped
from tlx_optim.port.probe.comparison import Comparison
from tlx_optim.port.probe.proving import check_own_weights, match_by_probe
from tlx_optim.port.probe.recording import Probe
from tlx_optim.port.replay import origins
from tlx_optim.port.replay.forward import Replay
from tlx_optim.port.replay.weight_mapping import WeightMapping, checked_mapping
from tlx_optim.port.risks import of_padding_rows
from tlx_optim.port.transfer import with_residual
from tlx_optim.state.overlap import Footprint
from tlx_optim.state.store import stores_of

_FOREIGN = "tlx_optim.save did not write it, so it holds no optimizer of ours"


@pauses_the_collector
def load(
    path: str | os.PathLike[str],
    optimizer: object,
    model: WeightSource,
    names: Mapping[str, str] | None = None,
    *,
    layouts: Mapping[str, Layout] | None = None,
    probe: Callable[..., object] | None = None,
    mapping: WeightMapping | str | os.PathLike[str] | None = None,
    sizes: Mapping[str, int] | None = None,
    source: str | None = None,
    skip: Sequence[str] | None = None,
    tolerance: float | None = None,
    allow: Collection[str] | None = None,
) -> LoadReport:
    """Restores a model and its optimizer from a file of `save`, or a model from another tool's.

    Layers are matched by name, by order in two chains of layers, with a probe by what they
    compute, or as a mapping says. Whatever may make the result wrong is an error that names the
    argument which settles it. A file that is refused leaves model and optimizer as they were. In a
    distributed run every process calls this.

    Args:
        path: A file of `save`; or weights as safetensors, or as PyTorch, Paddle, MindSpore, Keras,
            Flax, Orbax, MLX or TensorLayerX writes them. Its content tells which. A model's folder
            will do too.
        optimizer: One of the saved class, in any form that `save` takes. It gets the file's
            hyperparameters and state. With None only the model is restored: for a schedule-free
            run, that is the average.
        model: What to load into, in any form that `save` takes. A model of Linen or Equinox cannot
            be changed, so the loaded one is the report's `model`.
        names: Maps the name of a tensor, layer or container in the file to its name in the model.
            It overrides every other way of matching.
        layouts: Maps patterns of the model's tensor names to the `Layout` in which the file holds
            them.
        probe: Runs the model on the batch that `save`'s probe had, as `lambda: model(x)` does. A
            model of Linen or Equinox is its one argument: `lambda model: model(x)`.
        mapping: Says how each tensor is made, in place of any matching: the `mapping` of an
            earlier load's report, or the path of its file. The model may be deeper and wider.
        sizes: The mapping's sizes that no shape gives, such as `{"head_size": 64}`. An error
            names those that it needs.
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

    Example:
        >>> import numpy as np, tlx_optim
        >>> opt, weights = tlx_optim.SGD(lr=0.5), {"w": np.ones(2)}
        >>> opt.apply_gradients([(np.ones(2), weights["w"])])
        >>> tlx_optim.save("run.safetensors", opt, weights)
        >>> opt, weights = tlx_optim.SGD(), {"w": np.zeros(2)}
        >>> report = tlx_optim.load("run.safetensors", opt, weights)
        >>> weights["w"].tolist(), opt.iterations
        ([0.5, 0.5], 1)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be that of a file, got a {type(path).__name__}: save it first")
    optimizer_of = optimizer_state.our_optimizer(optimizer)
    names, patterns, allow = checked_names(names), checked_skip(skip), checked_allow(allow)
    stored, stated = _checked_mapping(mapping, sizes, names=names, layouts=layouts, probe=probe)
    contents = _writable(contents_of(model, layouts, to_fill=probe is None, probe=probe))
    _refuse_averaged(contents)
    optimizer = optimizer_of(contents)
    tolerance = _checked(tolerance)
    if tolerance is not None and probe is None:
        raise TypeError("tolerance= is for the check that a probe makes: pass probe= too")
    notes: list[str] = []
    source, commit = framework_name("source", source), None
    with open_file(Path(path)) as opened:
        with failing_as(f"cannot read {os.fspath(path)!r}"):
            if stored is None:
                file, found = origins.described_for(contents, opened, source)
            else:
                file = origins.under_its_keys(opened, source)
        metadata = file.metadata
        # The first release described a Keras model on torch as the torch module that it also is.
        models = contents.models.for_file([entry.name for entry in metadata.entries])
        if models is not contents.models and contents.container == "model":
            contents = contents_of(model, layouts, models)
        prober = None if probe is None else Probe(probe, contents)
        with failing_as(f"cannot load {os.fspath(path)!r}"):
            if optimizer is not None and metadata.optimizer is None:
                cause = _FOREIGN if metadata.is_foreign else "it holds no optimizer"
                raise ValueError(f"{cause}. Pass optimizer=None to load the model")
            with_state = optimizer is not None
            if stored is None:
                matching, left_alone = match(
                    file, contents, names, patterns, prober, tolerance, with_state
                )
                derive = partial(found.mapping, matching, contents.metadata())
            else:
                matching, left_alone = _replay(file, contents, stored, stated, patterns, with_state)
            matching.check(file)
            contents.check_filled(matching.written)
            if prober is None:  # A probe has verified it already. It takes long, so it comes last.
                file.verify()
            # A probe saw the training point, so the average takes its place only after matching.
            final = with_averaged_weights(file) if optimizer is None else file
            risks = risks_of(final, contents, matching)
            if optimizer is not None:
                folds.check_state(matching, metadata)
                commit, of_state = optimizer_state.prepare(
                    optimizer, file, contents, matching, left_alone
                )
                risks += of_state
                notes += optimizer_state.overrides(optimizer, metadata)
            check_allowed(risks, allow)
            read = final.tensor if optimizer is None else partial(with_residual, file)
            rounded = [
                x for x in matching.entries if x.step and (x.is_rounded or final is not file)
            ]
            with with_progress("checking the range", rounded) as counted:
                for entry in rounded:  # An overflow must show before any write.
                    entry.check_rounding(counted(read), contents.read)
        for warning in file.warnings:
            warn(printable(warning))
        pinned_before = _pinned_groups(optimizer)
        _write(contents, matching, final, commit)
    if pinned := sorted(_pinned_groups(optimizer) - pinned_before):
        notes.append(
            f"the groups {pinned} have rates of their own, which opt.lr, a schedule or a callback "
            'does not move. To make one follow, replace its "lr" with "lr_scale" in param_groups'
        )
    notes = [*map(str, risks), *file.warnings, *final.notes, *notes]
    notes += notes_of(metadata, contents, matching, left_alone)
    return report_of(file, contents, matching, notes, with_state, stored or derive)


def compare(
    path: str | os.PathLike[str],
    model: WeightSource,
    probe: Callable[..., object],
    *,
    names: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    skip: Sequence[str] | None = None,
    tolerance: float | None = None,
    allow: Collection[str] | None = None,
) -> Comparison:
    """Shows how far a model with the file's weights would agree with the saved one.

    It matches layers as `load` does with a probe, but loads nothing.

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

    Example:
        >>> import torch, tlx_optim
        >>> from torch import nn
        >>> x = torch.linspace(-2, 2, 32).reshape(4, 8)
        >>> old = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        >>> tlx_optim.save("old.safetensors", None, old, probe=lambda: old(x))
        >>> new = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> tlx_optim.compare("old.safetensors", new, lambda: new(x)).first
        '2'
    """
    names, patterns, tolerance = checked_names(names), checked_skip(skip), _checked(tolerance)
    allow, contents = checked_allow(allow), _writable(contents_of(model, layouts, probe=probe))
    prober = Probe(probe, contents)
    with open_file(Path(path)) as opened, failing_as(f"cannot compare with {os.fspath(path)!r}"):
        file = by_key.described_for(contents, opened, None)
        matching, _ = match(file, contents, names, patterns, prober, tolerance, with_state=False)
        comparison = matching.comparison
        assert comparison is not None
        cause = refusal(risks_of(file, contents, matching), allow) if comparison.agrees else ""
    return comparison._with_note(f"but load would refuse: {cause}") if cause else comparison


def verify(
    path: str | os.PathLike[str],
    model: WeightSource,
    probe: Callable[..., object],
    *,
    names: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    skip: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Checks, layer by layer, that a model computes what the saved one did with the weights it has.

    They may come from `load`, or from a converter of your own. Weights that the probe does not
    reach, such as an idle expert's, are compared with the file's.

    Args:
        path: A file that `save` wrote with a probe.
        model: The model to check. It has its own weights again afterwards.
        probe: Runs `model` on the batch that `save`'s probe had.
        names: Pairs that are fixed, from the file's name to the model's, as for `load`.
        layouts: Maps patterns of tensor names to their `Layout`, as for `load`.
        skip: Patterns of names to leave out, as for `load`.
        tolerance: By how much a layer's output may differ, as for `load`.

    Returns:
        The errors, layer by layer. Models that differ raise nothing here: see its `agrees`.

    Example:
        >>> import torch, tlx_optim
        >>> from torch import nn
        >>> x = torch.linspace(-2, 2, 32).reshape(4, 8)
        >>> old, new = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in "12")
        >>> tlx_optim.save("old.safetensors", None, old, probe=lambda: old(x))
        >>> _ = new[0].load_state_dict(old[0].state_dict())  # The last layer is forgotten.
        >>> tlx_optim.verify("old.safetensors", new, lambda: new(x)).first
        '2'
    """
    names, patterns, tolerance = checked_names(names), checked_skip(skip), _checked(tolerance)
    contents = _writable(contents_of(model, layouts, probe=probe))
    prober = Probe(probe, contents)
    with open_file(Path(path)) as opened, failing_as(f"cannot verify with {os.fspath(path)!r}"):
        file = by_key.described_for(contents, opened, None)
        sides, _ = _sides(file, contents, names, patterns, with_state=False)
        file.verify()
        return check_own_weights(sides, names, file, prober, tolerance)


def _checked_mapping(
    mapping: object, sizes: Mapping[str, int] | None, **others: object
) -> tuple[WeightMapping | None, dict[str, int]]:
    """Returns the mapping, and the sizes that hold at any shape."""
    stored, stated = checked_mapping(mapping, sizes)
    if stored and others["probe"]:
        raise TypeError("mapping= takes no probe=. To check the model, call verify after the load")
    for name in ("names", "layouts"):
        if stored and others[name]:
            raise TypeError(f"a mapping has all names and layouts: edit it, in place of {name}=")
    return stored, stated


def _replay(
    file: WeightFile,
    contents: Contents,
    mapping: WeightMapping,
    sizes: Mapping[str, int],
    patterns: Sequence[str],
    with_state: bool,
) -> tuple[Matching, list[set[str]]]:
    """Returns what `match` does, from a mapping."""
    saved, notes = _with_adapters_merged(file, contents, with_state)
    left_alone = skipped(patterns, saved.entries, contents.entries)
    replay = Replay(mapping, sizes, replace(file, metadata=saved), contents.metadata(), left_alone)
    matching = replay.matching()
    matching.notes[:0] = notes
    # A mapping compares no settings, and leaves that to `verify`. This one shows only in training.
    pairs = ((y, x.target) for x in matching.entries if x.step for y in steps.sources_of(x.step))
    matching.risks += settings.judge(settings.of_batch_norm_modes(pairs), saved)[0]
    return matching, replay.skipped


def _with_adapters_merged(
    file: WeightFile, contents: Contents, with_state: bool
) -> tuple[Metadata, list[str]]:
    """A model that has no LoRA adapters gets those of the file added to its weights."""
    saved = file.metadata
    if not with_state and not any("lora" in entry.name.lower() for entry in contents.entries):
        saved = replace(saved, entries=lora.merged(saved.entries))
    is_merged = len(saved.entries) < len(file.metadata.entries)
    return saved, ["the file's LoRA adapters were merged into their weights"] * is_merged


def match(
    file: WeightFile,
    contents: Contents,
    names: Mapping[str, str],
    patterns: Sequence[str],
    probe: Probe | None,
    tolerance: float | None,
    with_state: bool,
) -> tuple[Matching, list[set[str]]]:
    """Returns the matching, and the names that `skip=` leaves out of the file and of the model."""
    sides, left_alone = _sides(file, contents, names, patterns, with_state)
    if probe is None:
        matching = match_by_name(sides, names)
    else:
        file.verify()
        matching = match_by_probe(sides, names, file, probe, tolerance)
    matching.notes[:0] = _with_adapters_merged(file, contents, with_state)[1]
    matching.notes[:0] = folds.notes(matching)
    return matching, left_alone


def _sides(
    file: WeightFile,
    contents: Contents,
    names: Mapping[str, str],
    patterns: Sequence[str],
    with_state: bool,
) -> tuple[Sides, list[set[str]]]:
    """Returns the tensors to match, and the names that `skip=` leaves out of each side."""
    if file.metadata.framework not in ("numpy", UNKNOWN):
        contents.require_layers(file.metadata.framework)
    saved, _ = _with_adapters_merged(file, contents, with_state)
    left_alone = skipped(patterns, saved.entries, contents.entries)
    sides = folds.folded(Sides.of(saved, contents.metadata(), left_alone), names)
    if not sides.wanted.entries:
        raise ValueError("skip= leaves out every tensor of the model")
    return sides, left_alone


def risks_of(file: WeightFile, contents: Contents, matching: Matching) -> list[Risk]:
    """Returns all that may make a load wrong: in the file, in the matching and in the model."""
    matches = matching.matches
    # A guess about a tensor of the file does not count if it is skipped, or has a `Layout`.
    guessed = {
        source.name
        for match in matches
        if not match.wanted.declared
        for source in steps.sources_of(match.saved.step)
    }
    risks = []
    for risk in file.risks:
        tensors = tuple(name for name in risk.tensors if name in guessed)
        if tensors or not risk.tensors:
            risks.append(risk._replace(tensors=tensors))
    risks += matching.risks
    risks += of_padding_rows(matches, file, contents.framework)
    return [*risks, *frozen.risks(contents, matching)]


def _write(
    contents: Contents, matching: Matching, file: WeightFile, commit: Callable[[], None] | None
) -> None:
    """Writes the model, then the optimizer. Arrays are read anew, so none is held twice."""
    with uninterrupted(), with_progress("loading", matching.entries) as counted:
        try:
            fills, shared = [], _sharing_memory(contents)
            for entry in matching.entries:
                # Tensors that overlap are written in turn, so that the last one wins.
                fill = None if entry.target.name in shared else entry.filler(file, contents)
                if fill:
                    fills.append((entry.target, fill))
                elif contents.backend.numpy_bfloat16 is not None and entry.can_move_bits(file):
                    entry.write(contents, counted(file.tensor_bits), is_bits=True)
                elif entry.step:
                    # A value that changes its dtype is rounded from the optimizer's exact one.
                    is_exact = commit is not None and entry.is_rounded
                    read = partial(with_residual, file) if is_exact else file.tensor
                    entry.write(contents, counted(read))
            run_in_threads([counted(fill) for _, fill in fills])
            for target, _ in fills:
                contents.refresh(target)
            contents.start_counts(matching.written)
            if commit is not None:
                commit()
        except (OSError, ValueError) as error:
            raise OSError(
                f"the file passed every check, but then changed or could not be read ({error}). "
                "The model and the optimizer are partly loaded: load again"
            ) from error


def _sharing_memory(contents: Contents) -> set[str]:
    filled = (entry for entry in contents.entries if not contents.is_empty(entry))
    extents = {entry.name: contents.backend.extent(contents.tensor(entry)) for entry in filled}
    known = {name: extent for name, extent in extents.items() if extent}
    return set(map(list(known).__getitem__, Footprint(list(known.values())).shared))


def _checked(tolerance: float | None) -> float | None:
    return None if tolerance is None else arguments.real("tolerance", tolerance, above=0, below=1)


def _pinned_groups(optimizer: Optimizer | None) -> set[int]:
    """Returns the groups that have a fixed rate of their own, unless a scheduler sets them all."""
    if optimizer is None or any(x._takes_schedulers for x in optimizer._store.adapters()):
        return set()
    overrides = optimizer._store.settings.overrides
    return {i for i, own in enumerate(overrides) if isinstance(own.get("lr"), float)}


def _refuse_averaged(contents: Contents) -> None:
    """Refuses a model that holds an optimizer's averages, as that will overwrite them again."""
    if any(x.is_paused for x in stores_of(map(contents.tensor, contents.entries))):
        raise RuntimeError(
            "the model holds an optimizer's averaged weights, so a load would be undone when "
            "it gets its trained weights back. Load outside `with opt.averaged():`, and after "
            "optimizer.eval() call optimizer.train() first."
        )


def _writable(contents: Contents) -> Contents:
    """Returns `contents`, or raises a ValueError if one of its weights cannot be written."""
    for entry in contents.entries:
        # A model's buffers can be written, though they need not be fit to be weights.
        is_weight = not (entry.buffer or contents.is_empty(entry))
        fault = is_weight and contents.backend.weight_fault(contents.tensor(entry))
        if fault:
            raise ValueError(f"cannot load into {entry.name!r}: it {fault}")
    return contents
