"""Everything in which two checkpoints differ."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.checkpoint import file
from tlx_optim.checkpoint.metadata import Metadata, tensor_key
from tlx_optim.port import conversion, frozen, gates
from tlx_optim.port.matches import Match, unmatched
from tlx_optim.port.matching import Rules, pair_up
from tlx_optim.port.pairing import rules_of, views
from tlx_optim.port.pieces import Piece, whole
from tlx_optim.port.shaped_slots import of_piece, spread

_CHUNK = 2**20


class Tolerance(NamedTuple):
    relative: float
    absolute: float


@dataclass(frozen=True)
class Difference:
    what: str  # "weight", "buffer", "slot" or "setting"
    name: str
    detail: str
    # Both are infinite for what has no size: a missing tensor, another shape, a NaN.
    absolute: float = math.inf
    relative: float = math.inf


def differences(
    path_a: Path, path_b: Path, tolerance: Tolerance, names: Mapping[str, str]
) -> list[Difference]:
    """The differences beyond `tolerance`, worst first."""
    with file.read(path_a) as a, file.read(path_b) as b:
        matches, alone, rules = _pairs(a.metadata, b.metadata, names)
        found = list(_settings(_flat_settings(a.metadata), _flat_settings(b.metadata), tolerance))
        for side, pieces in zip("AB", alone):
            found += [
                Difference("buffer" if piece.buffer else "weight", piece.name, f"only in {side}")
                for piece in pieces
                if not piece.is_optional
            ]
        for item in matches:
            found += _tensor(a, b, item, rules, tolerance)
    return sorted(found, key=lambda difference: -difference.relative)


def _pairs(
    a: Metadata, b: Metadata, names: Mapping[str, str]
) -> tuple[list[Match], Sequence[list[Piece]], Rules]:
    """The way of seeing them that leaves the fewest tensors alone."""
    rules, found = rules_of(a, b.container, b.framework), []
    ways = views(*gates.cut_alike(a.entries, b.entries), rules, min(a.version, b.version))
    for ours, theirs, each in ways:
        with suppress(ValueError):
            matches = pair_up(ours, theirs, names, each)
            matches = [match for match in matches if match.summed is None]
            found.append((matches, unmatched(ours, theirs, matches), rules))
    if found:
        return min(found, key=lambda way: sum(map(len, way[1])))
    # The layers cannot be paired, so report whatever the names do not pair.
    ours, theirs = (list(map(whole, x.entries)) for x in (a, b))
    matches = pair_up(ours, theirs, names, replace(rules, containers=("dict", "dict")))
    return matches, unmatched(ours, theirs, matches), rules


def _tensor(
    a: file.Reader, b: file.Reader, item: Match, rules: Rules, tolerance: Tolerance
) -> Iterator[Difference]:
    ours, theirs = item.saved, item.wanted
    what = "buffer" if ours.buffer else "weight"
    name = ours.name if ours.name == theirs.name else f"{ours.name} = {theirs.name}"
    convert = _conversion(item, rules)
    if convert is None:
        yield Difference(what, name, f"shape {ours.shape} -> {theirs.shape}")
        return
    if ours.dtype != theirs.dtype:
        yield Difference(what, name, f"dtype {ours.dtype} -> {theirs.dtype}")

    def judge(what: str, name: str, x: np.ndarray, y: np.ndarray) -> Iterator[Difference]:
        gap, scale = _gap(x, y) if x.shape == y.shape else (None, 0.0)
        if gap is None:
            yield Difference(what, name, f"shape {x.shape} -> {y.shape}")
        elif math.isinf(gap):
            yield Difference(what, name, "NaN or infinity in different places")
        elif gap > tolerance.absolute + tolerance.relative * scale:
            yield Difference(what, name, f"by up to {gap:.3g}", gap, gap / scale)

    def compare(what: str, name: str, x: np.ndarray, y: np.ndarray) -> Iterator[Difference]:
        return judge(what, name, convert(ours.take(x)), theirs.to_native(theirs.take(y)))

    sides = (a, ours.entry), (b, theirs.entry)

    if not (ours.left_out or theirs.left_out):
        yield from compare(what, name, *(side.array(tensor_key(x.name)) for side, x in sides))
    elif not (ours.left_out and theirs.left_out):
        yield Difference(what, name, f"left out of {'A' if ours.left_out else 'B'}")
    elif not frozen.agree(frozen.sums_of(ours), frozen.sums_of(theirs), item):
        yield Difference(what, name, "left out of both, with other values")
    if a.metadata.optimizer is None or b.metadata.optimizer is None:
        return
    records = [x.metadata.tracked.get(y.entry.name, {}) for x, y in ((a, ours), (b, theirs))]
    counters = [
        {f"{name} {key}": record[key] for key in ("group", "count") if record.get("count")}
        | {f"{name} {key}": x for key, x in record.get("tallies", {}).items() if record["count"]}
        for record in records
    ]
    yield from _settings(counters[0], counters[1], tolerance)
    slots_a, slots_b = (record.get("slots", []) for record in records)
    for slot in dict.fromkeys(slots_a + slots_b):
        label = f"{name} [{slot}]"
        if slot not in slots_a or slot not in slots_b:
            yield Difference("slot", label, f"only in {'A' if slot in slots_a else 'B'}")
            continue
        x, y = (spread(side, entry, slot) for side, entry in sides)
        if x is None or y is None:
            yield from judge("slot", label, of_piece(a, ours, slot), of_piece(b, theirs, slot))
        else:
            yield from compare("slot", label, x, y)


def _conversion(item: Match, rules: Rules) -> Callable[[np.ndarray], np.ndarray] | None:
    """From A's stored layout to that of B's model, or None if the shapes differ."""
    try:
        return conversion.plan(item, rules).apply
    except ValueError:  # An unknown layout is compared as it is stored.
        return item.wanted.to_native if item.saved.shape == item.wanted.shape else None


def _gap(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The largest difference and the largest finite magnitude, in pieces to spare memory."""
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


def _flat_settings(metadata: Metadata) -> dict[str, Any]:
    def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list) and value:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(f"{path}.{key}", item)
        else:
            yield path, value

    state = metadata.optimizer or {}
    return dict(leaf for key in state if key != "weights" for leaf in leaves(key, state[key]))


def _settings(a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance) -> Iterator[Difference]:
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
