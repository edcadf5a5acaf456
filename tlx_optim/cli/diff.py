"""`tlx-optim diff`, which lists everything in which two checkpoints differ."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.metadata import Json, Metadata
from tlx_optim.cli.result import CommandResult
from tlx_optim.common import arguments
from tlx_optim.common.text import table
from tlx_optim.layers.layout import taken_shape
from tlx_optim.port import frozen, steps
from tlx_optim.port.by_name import match_by_name
from tlx_optim.port.conversion import Conversion, convert
from tlx_optim.port.files.reading import describe, open_file
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.formats import orbax
from tlx_optim.port.matches import Match, Sides, unique, unmatched
from tlx_optim.port.pieces import Piece
from tlx_optim.port.transfer import spread

_CHUNK = 2**20


class DiffTolerance(NamedTuple):
    """The values of --rtol and --atol."""

    relative: float
    absolute: float


@dataclass(frozen=True)
class Difference:
    """One row of the command's table."""

    what: str  # "weight", "buffer", "slot" or "setting"
    name: str
    detail: str
    # Both are infinite for what has no size: a missing tensor, another shape, a NaN.
    absolute: float = math.inf
    relative: float = math.inf


def diff(a: Path, b: Path, rtol: float, atol: float, pairs: Sequence[str]) -> CommandResult:
    """Compares two checkpoints, or two folders of them step by step."""
    rtol = arguments.real("--rtol", rtol, at_least=0)
    tolerance = DiffTolerance(rtol, arguments.real("--atol", atol, at_least=0))
    names = {}
    for pair in pairs:
        old, equals, new = pair.partition("=")
        if not equals:
            raise ValueError(f"--name takes IN_A=IN_B, got {pair!r}")
        names[old] = new
    for path in (a, b):
        path.stat()  # A missing path should be reported as that.
    are_runs = [path.is_dir() and not orbax.is_checkpoint(path) for path in (a, b)]
    if are_runs[0] != are_runs[1]:
        raise ValueError("give two checkpoints or two folders, not one of each")
    return (_folders if are_runs[0] else _files)(a, b, tolerance, names)


def _files(a: Path, b: Path, tolerance: DiffTolerance, names: Mapping[str, str]) -> CommandResult:
    with open_file(a) as first, open_file(b) as second:
        files = describe(first, None), describe(second, None)
        found = differences(*files, tolerance, names)
    notes = [f"{side}: {x}" for side, each in zip("AB", files) for x in each.warnings]
    remarks = [f"note: {note}" for note in notes]
    data = {"a": str(a), "b": str(b), "same": not found, "differences": list(map(asdict, found))}
    data |= {"notes": notes} if notes else {}
    if not found:
        return CommandResult(True, data, [f"{a} and {b} agree", *remarks])
    rows = [
        (f"{d.relative:.2e}" if math.isfinite(d.relative) else "-", d.what, d.name, d.detail)
        for d in found
    ]
    lines = table(("relative", "what", "name", "difference"), rows)
    return CommandResult(False, data, [f"{a} and {b} differ, worst first:", *lines, *remarks])


def _folders(a: Path, b: Path, tolerance: DiffTolerance, names: Mapping[str, str]) -> CommandResult:
    ours, theirs = _by_step(a), _by_step(b)
    shared = sorted(ours.keys() & theirs.keys())
    if not shared:
        raise ValueError(
            f"the folders share no step: {a} has {sorted(ours)}, and {b} has {sorted(theirs)}"
        )
    alone = {"a": sorted(ours.keys() - shared), "b": sorted(theirs.keys() - shared)}
    notes = [f"steps only in {side.upper()}: {x}" for side, x in alone.items() if x]
    data: dict[str, object] = {f"steps_only_in_{side}": x for side, x in alone.items()}
    for index, step in enumerate(shared):
        result = _files(ours[step], theirs[step], tolerance, names)
        if not result.ok:
            before = f"they last agree at step {shared[index - 1]}" if index else "their first"
            data |= {"first_step": step, "agreeing_steps": shared[:index]}
            lines = [f"the runs part at step {step} ({before})", *result.lines, *notes]
            return CommandResult(False, result.data | data, lines)
    data |= {"first_step": None, "agreeing_steps": shared}
    lines = [f"the runs agree at every shared step, from {shared[0]} to {shared[-1]}", *notes]
    return CommandResult(True, result.data | {"a": str(a), "b": str(b)} | data, lines)


def _by_step(folder: Path) -> dict[int, Path]:
    """Returns a folder's checkpoints by their step. Of two for one step, the first name wins."""
    by_step: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.is_file():
            continue
        try:
            with file.read(path) as reader:
                state = reader.metadata.optimizer
        except ValueError:
            if path.suffix == ".safetensors":
                raise
            continue
        if state is not None:
            by_step.setdefault(state["iterations"], path)
    if not by_step:
        raise ValueError(f"{folder} holds no checkpoint with an optimizer")
    return by_step


def differences(
    a: WeightFile, b: WeightFile, tolerance: DiffTolerance, names: Mapping[str, str]
) -> list[Difference]:
    """Returns the differences beyond `tolerance`, worst first. A is mapped onto B as by `load`."""
    sides = Sides.of(a.metadata, b.metadata)
    matching = match_by_name(sides, names)
    # Where layers could not be matched, tensors of the same name are still compared.
    namesakes = unique(matching.unused, matching.unfilled, lambda piece: piece.name)
    matches = matching.matches + [convert(Match(*pair, "name"), sides) for pair in namesakes]
    # Two biases train otherwise than their sum, so they count as being on one side only.
    conversions = [match for match in matches if match.summed is None]
    in_a = [piece for match in matching.matches for piece in match.terms] + matching.unused
    in_b = [match.wanted for match in matching.matches] + matching.unfilled
    alone = unmatched(in_a, in_b, conversions)
    found = list(_settings(_flat_settings(a.metadata), _flat_settings(b.metadata), tolerance))
    for side, pieces in zip("AB", alone):
        found += [
            Difference("buffer" if piece.buffer else "weight", piece.name, f"only in {side}")
            for piece in pieces
            if not piece.is_optional
        ]
    for conversion in conversions:
        found += _tensor(a, b, conversion, tolerance)
    return sorted(found, key=lambda difference: -difference.relative)


def _tensor(
    a: WeightFile, b: WeightFile, conversion: Conversion, tolerance: DiffTolerance
) -> Iterator[Difference]:
    """Yields the differences of one pair of tensors, and of their optimizers' state."""
    old, new = conversion.saved, conversion.wanted
    what = "buffer" if old.buffer else "weight"
    name = old.name if old.name == new.name else f"{old.name} = {new.name}"
    if steps.shape_of(conversion.step) != taken_shape(conversion.layout, new.model_shape):
        yield Difference(what, name, f"shape {old.shape} -> {new.shape}")
        return
    if old.dtype != new.dtype:
        yield Difference(what, name, f"dtype {old.dtype} -> {new.dtype}")

    def in_one_layout(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return steps.run(conversion.step, lambda _: x), conversion.layout.apply(y)

    if not (old.left_out or new.left_out):
        values = in_one_layout(a.tensor(old.entry), b.tensor(new.entry))
        yield from _arrays(what, name, *values, tolerance)
    elif not (old.left_out and new.left_out):
        yield Difference(what, name, f"left out of {'A' if old.left_out else 'B'}")
    elif not frozen.agree(frozen.sums_of(old), frozen.sums_of(new), conversion):
        yield Difference(what, name, "left out of both, with other values")
    if a.metadata.optimizer is None or b.metadata.optimizer is None:
        return
    yield from _settings(_counters(a, old, name), _counters(b, new, name), tolerance)
    slots_a, slots_b = a.metadata.slots(old.entry), b.metadata.slots(new.entry)
    for slot in dict.fromkeys([*slots_a, *slots_b]):
        label = f"{name} [{slot}]"
        if slot not in slots_a or slot not in slots_b:
            yield Difference("slot", label, f"only in {'A' if slot in slots_a else 'B'}")
            continue
        x, y = spread(a, old.entry, slot), spread(b, new.entry, slot)
        if x is None or y is None:
            values = _slot_of_piece(a, old, slot), _slot_of_piece(b, new, slot)
        else:
            values = in_one_layout(x, y)
        yield from _arrays("slot", label, *values, tolerance)


def _counters(side: WeightFile, piece: Piece, name: str) -> Json:
    """Returns the numbers that the optimizer keeps for a weight, once it has updated it."""
    record = side.metadata.tracked.get(piece.entry.name, {})
    if not record.get("count"):
        return {}
    numbers = {"group": record["group"], "count": record["count"], **record.get("tallies", {})}
    return {f"{name} {key}": value for key, value in numbers.items()}


def _slot_of_piece(side: WeightFile, piece: Piece, slot: str) -> np.ndarray:
    """Returns a slot as the rule saw it, but of a fused tensor only the part that is `piece`."""
    entry = piece.entry
    array, view = side.slot(entry, slot), side.metadata.view(entry)
    is_shaped = slot in side.metadata.slot_shapes(entry)
    if is_shaped and view and piece.part and len(entry.parts) == view.parts > 1:
        return array[entry.parts.index(piece.part)]
    return array


def _arrays(
    what: str, name: str, x: np.ndarray, y: np.ndarray, tolerance: DiffTolerance
) -> Iterator[Difference]:
    if x.shape != y.shape:
        yield Difference(what, name, f"shape {x.shape} -> {y.shape}")
        return
    gap, scale = _gap(x, y)
    if math.isinf(gap):
        yield Difference(what, name, "NaN or infinity in different places")
    elif gap > tolerance.absolute + tolerance.relative * scale:
        yield Difference(what, name, f"by up to {gap:.3g}", gap, gap / scale)


def _gap(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Returns the largest difference and the largest finite magnitude. Chunks save memory."""
    a, b = a.reshape(-1), b.reshape(-1)
    wide = np.result_type(a, b, np.float64)
    gap = scale = 0.0
    for start in range(0, a.size, _CHUNK):
        x, y = (array[start : start + _CHUNK].astype(wide) for array in (a, b))
        finite = np.isfinite(x) & np.isfinite(y)
        if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
            return math.inf, math.inf
        x, y = x[finite], y[finite]
        gap = max(gap, float(np.abs(x - y).max(initial=0)))
        scale = max(scale, float(np.abs(x).max(initial=0)), float(np.abs(y).max(initial=0)))
    return gap, scale


def _flat_settings(metadata: Metadata) -> Json:
    def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list) and value:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(f"{path}.{key}", item)
        else:
            yield path, value

    state = metadata.optimizer or {}
    return dict(leaf for key in state if key != "weights" for leaf in leaves(key, state[key]))


def _settings(a: Json, b: Json, tolerance: DiffTolerance) -> Iterator[Difference]:
    for name in a | b:
        detail = " -> ".join(json.dumps(s[name]) if name in s else "not set" for s in (a, b))
        if name not in a or name not in b:
            yield Difference("setting", name, detail)
            continue
        x, y = a[name], b[name]
        if x == y or json.dumps(x) == json.dumps(y):
            continue
        if not all(type(value) in (int, float) and abs(value) < 1e300 for value in (x, y)):
            yield Difference("setting", name, detail)
            continue
        relative = abs(x - y) / max(abs(x), abs(y))
        # Counts are exact, and an absolute tolerance would hide a change of eps.
        if type(x) is type(y) is int or relative > tolerance.relative:
            yield Difference("setting", name, detail, abs(x - y), relative)
