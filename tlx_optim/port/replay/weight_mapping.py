"""`WeightMapping`, its entries, and the JSON in which they are kept."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tlx_optim.checkpoint import metadata
from tlx_optim.checkpoint.atomic import replacing
from tlx_optim.checkpoint.metadata import Json
from tlx_optim.common import arguments
from tlx_optim.common.fields import Fields
from tlx_optim.common.text import listed, printable
from tlx_optim.layers.layout import Sizes
from tlx_optim.port.replay import patterns
from tlx_optim.port.replay.folding import FOLDS, NORMS
from tlx_optim.port.replay.patterns import Pattern
from tlx_optim.port.replay.templates import Template

VERSION = 1
_MOST_BYTES, _LARGEST_SIZE = 32 * 2**20, 2**31


@dataclass(frozen=True)
class StoredEntry:
    """One line of a mapping. docs/mappings.md explains each field."""

    model: tuple[Template, ...]
    file: tuple[Template, ...]
    #: None leaves the tensor as it is.
    pattern: Pattern | None = None
    add: float = 0
    fold: str = ""
    axis: int | None = None
    #: The values that the pattern's named sizes had, and the shapes of the file's tensors then.
    proven_sizes: tuple[tuple[str, int], ...] = ()
    proven_shapes: tuple[tuple[Sizes, ...], ...] = ()

    @property
    def title(self) -> str:
        """Its names, by which messages call it."""
        model, file = (", ".join(map(str, side)) or "nothing" for side in (self.model, self.file))
        file += "" if self.axis is None else f", axis={self.axis}"
        return f"{model} <- {self.fold}({file})" if self.fold else f"{model} <- {file}"

    @property
    def where(self) -> str:
        equations = self.pattern.where if self.pattern else ()
        return ", ".join(" = ".join(patterns.written(x, False) for x in each) for each in equations)

    def __str__(self) -> str:
        text = f'{self.title}: "{self.pattern}"' if self.pattern else self.title
        text += f" + {self.add}" if self.add else ""
        return f"{text} where {self.where}" if self.where else text

    def as_data(self) -> Json:
        model, file = ([str(name) for name in side] for side in (self.model, self.file))
        data = {"model": _single(model), "file": _single(file)}
        more: Json = {"fold": self.fold, "pattern": str(self.pattern or ""), "add": self.add}
        more["where"] = self.where
        if self.proven_sizes:
            shapes = [[list(shape) for shape in each] for each in self.proven_shapes]
            more["proven"] = {"sizes": dict(self.proven_sizes), "shapes": shapes}
        more = {key: value for key, value in more.items() if value}
        return data | more | ({} if self.axis is None else {"axis": self.axis})

    @staticmethod
    def read(item: Fields) -> StoredEntry:
        """Returns the entry that `as_data` described. Any fault in the data is a ValueError."""
        _check_keys(item, ("model", "file", "pattern", "add", "fold", "axis", "where", "proven"))
        names = [_names(item, key) for key in ("model", "file")]
        item = Fields(
            {"pattern": "", "where": "", "add": 0, "fold": "", **item.value},
            f"{item.where}, for {(names[0] + names[1] + ['nothing'])[0]!r:.200}",
        )
        text, where, add = item.get("pattern", str), item.get("where", str), item.get("add")
        if type(add) not in (int, float) or not abs(add) < _LARGEST_SIZE:
            raise item.fault("add", "a number such as 1")
        fold, proven = item.choice("fold", ("", *FOLDS)), _proven(item)
        axis = item.integer("axis") if "axis" in item.value else None
        try:
            model, file = (tuple(map(Template.parse, side)) for side in names)
            pattern = patterns.parse(text, where) if text or where else None
            entry = StoredEntry(model, file, pattern, add, fold, axis, *proven)
            entry._check()
        except ValueError as error:
            raise ValueError(f"in {item.where}: {error}") from None
        return entry

    def _check(self) -> None:
        if not (self.model and self.file):
            if self.pattern or self.add or self.fold or not (self.model or self.file):
                raise ValueError("an entry that leaves tensors out has only the names of one side")
        elif self.fold and FOLDS[self.fold] not in (None, len(self.file)):
            raise ValueError(
                f"the fold {self.fold!r} takes {FOLDS[self.fold]} of the file's tensors"
            )
        else:
            named = 1 if self.fold else len(self.file), len(self.model)
            needed = tuple(map(len, self.pattern.sides)) if self.pattern else (1, 1)
            if named != needed:
                raise ValueError(
                    f"it has {named[0]} of the file's tensors and {named[1]} of the model's, but "
                    f"its pattern is for {needed[0]} and {needed[1]}"
                )
        if self.axis is not None and self.fold not in NORMS:
            raise ValueError(f'"axis" is only for the folds {listed(NORMS)}')
        if self.fold and any(name.subscript for name in self.file):
            raise ValueError("a fold takes whole tensors, with no subscript")
        first = (self.model or self.file)[0]
        for name in (*self.model, *self.file):
            is_shared = self.model and name in self.file and name.indices < first.indices
            if name.indices != first.indices and not is_shared:
                raise ValueError(f"{str(name)!r:.200} and {str(first)!r:.200} have other indices")


class WeightMapping:
    """Says how each tensor of a model is made from those of a file, at any depth and width.

    `report.mapping` is the one that a load used. `load` and `export` take one, or the path of its
    file, as `mapping=`. Print it to read it.

    Args:
        data: What a mapping's file holds, as `json.load` returns it. "entries" is enough.

    Raises:
        ValueError: If an entry is malformed. The message names it.

    Example:
        >>> import numpy as np, tlx_optim
        >>> entry = {"model": "w.{i}", "file": "fc{i+1}", "pattern": "out in -> in out"}
        >>> mapping = tlx_optim.WeightMapping({"entries": [entry]})
        >>> mapping
        w.{i} <- fc{i+1}: "out in -> in out"
        >>> tlx_optim.save("old.safetensors", None, {"fc1": np.array([[1.0, 2.0]])})
        >>> new = {"w.0": np.zeros((2, 1))}
        >>> report = tlx_optim.load("old.safetensors", None, new, mapping=mapping)
        >>> new["w.0"].tolist()
        [[1.0], [2.0]]
    """

    def __init__(self, data: Mapping[str, object]) -> None:
        document = Fields(data, "the mapping")
        defaults: Json = {
            "tlx_optim_mapping": VERSION,
            "from": "",
            "to": "",
            "sizes": {},
            "hub": [],
        }
        document = Fields({**defaults, **document.value}, document.where)
        if document.get("tlx_optim_mapping") != VERSION:
            raise document.fault("tlx_optim_mapping", f"{VERSION}, for this release of tlx_optim,")
        _check_keys(document, (*defaults, "entries"))
        self._entries = tuple(map(StoredEntry.read, document.each("entries")))
        self._hub = tuple(map(StoredEntry.read, document.each("hub")))
        self._frameworks = document.get("from", str), document.get("to", str)
        self._sizes = _sizes(Fields(document.get("sizes"), '"sizes"'))
        self._check_named(self._sizes, '"sizes"')

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> WeightMapping:
        """Reads the file that `save` wrote, or that you wrote or edited.

        Args:
            path: The JSON file.

        Example:
            >>> import pathlib, tlx_optim
            >>> _ = pathlib.Path("m.json").write_text('{"entries": [{"model": "a", "file": "b"}]}')
            >>> tlx_optim.WeightMapping.load("m.json")
            a <- b
        """
        try:
            with open(os.fspath(path), "rb") as stream:
                content = stream.read(_MOST_BYTES + 1)
            return cls(_json(content))
        except ValueError as error:
            message = f"cannot read the mapping {os.fspath(path)!r}: {error}"
            raise ValueError(printable(message)) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the mapping as JSON, with one entry on each line.

        Args:
            path: The file to write. One that is there stays whole until the new one is complete.

        Example:
            >>> import tlx_optim
            >>> tlx_optim.WeightMapping({"entries": [{"model": "a", "file": "b"}]}).save("m.json")
            >>> print(open("m.json").read())
            {
              "tlx_optim_mapping": 1,
              "entries": [
                {"model": "a", "file": "b"}
              ]
            }
            <BLANKLINE>
        """
        fields = []
        for key, value in self._as_data().items():
            text = json.dumps(value)
            if isinstance(value, list):
                text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
            fields.append(f'  "{key}": {text}')
        with replacing(Path(path)) as draft:
            draft.write_text("{\n" + ",\n".join(fields) + "\n}\n")

    def __repr__(self) -> str:
        lines = [*map(str, self._entries), *(f"{x} = {size}" for x, size in self._sizes.items())]
        if self._hub:
            lines.append("A file that lacks these tensors may hold them under other names:")
            lines += [f"  {entry}" for entry in self._hub]
        return "\n".join(map(printable, lines))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightMapping) and self._as_data() == other._as_data()

    def _as_data(self) -> Json:
        data: Json = {"tlx_optim_mapping": VERSION, **dict(zip(("from", "to"), self._frameworks))}
        data["sizes"] = self._sizes
        data["entries"] = [entry.as_data() for entry in self._entries]
        data["hub"] = [entry.as_data() for entry in self._hub]
        return {key: value for key, value in data.items() if value or key == "entries"}

    def _stated_sizes(self, given: Mapping[str, int] | None, argument: str) -> dict[str, int]:
        """Returns the sizes that hold at any shape: those `given`, and those edited in the file."""
        if not isinstance(given, Mapping | None):
            raise TypeError(f'sizes must be a dict such as {{"head_size": 64}}, got {given!r}')
        self._check_named(given or {}, argument)
        proven = {pair for entry in (*self._entries, *self._hub) for pair in entry.proven_sizes}
        edited = {name: size for name, size in self._sizes.items() if (name, size) not in proven}
        return edited | {
            name: arguments.integer(name, size, at_least=0, at_most=_LARGEST_SIZE)
            for name, size in (given or {}).items()
        }

    def _check_named(self, sizes: Mapping[str, int], where: str) -> None:
        used = [entry.pattern for entry in (*self._entries, *self._hub) if entry.pattern]
        named = dict.fromkeys(name for pattern in used for name in pattern.named_sizes)
        known = named | dict.fromkeys(name for pattern in used for name in pattern.axes)
        for name in sizes:
            if name not in known or name in patterns.NUMBERS:
                hint = arguments.suggestion(str(name), named) if named else ""
                raise ValueError(f"{where} has {name!r:.200}, which no entry takes. {hint}".strip())


def checked_mapping(
    mapping: object, sizes: Mapping[str, int] | None, argument: str = "sizes="
) -> tuple[WeightMapping | None, dict[str, int]]:
    """Returns the mapping that `mapping=` is or names, and the sizes that hold at any shape."""
    if mapping is None and sizes is not None:
        raise TypeError("sizes= is for the named sizes of a mapping: pass mapping= too")
    if mapping is None:
        return None, {}
    if isinstance(mapping, str | os.PathLike):
        mapping = WeightMapping.load(mapping)
    if not isinstance(mapping, WeightMapping):
        raise TypeError(
            f"mapping must be a WeightMapping or the path of one, got a {type(mapping).__name__}"
        )
    return mapping, mapping._stated_sizes(sizes, argument)


def _json(content: bytes) -> Json:
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it has more than {_MOST_BYTES // 2**20} MiB, so it is no mapping")
    try:
        text = content.decode(json.detect_encoding(content))  # Editors may add a byte order mark.
        if metadata.nesting(text) > metadata.MAX_NESTING:
            raise ValueError(f"it is nested more than {metadata.MAX_NESTING} levels deep")
        document: Json = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    return document


def _without_repeats(pairs: Sequence[tuple[str, object]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r:.200} comes twice in {dict(pairs)!r:.200}")
    return dict(pairs)


def _single(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _check_keys(item: Fields, known: Sequence[str]) -> None:
    for key in item.value:
        if key not in known:
            hint = arguments.suggestion(str(key), known)
            raise ValueError(f"{item.where} has the unknown key {key!r:.200}. {hint}")


def _names(item: Fields, key: str) -> list[str]:
    value = item.get(key)
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise item.fault(key, "a name or a list of names")
    return list(names)


def _sizes(sizes: Fields) -> dict[str, int]:
    for name in sizes.value:
        if sizes.integer(name) > _LARGEST_SIZE:
            raise sizes.fault(name, f"at most {_LARGEST_SIZE}")
    return {name: sizes.integer(name) for name in sizes.value}


def _proven(item: Fields) -> tuple[tuple[tuple[str, int], ...], tuple[tuple[Sizes, ...], ...]]:
    if "proven" not in item.value:
        return (), ()
    proven = Fields(item.get("proven"), f'"proven" of {item.where}')
    _check_keys(proven, ("sizes", "shapes"))
    shapes = tuple(
        tuple(Fields({"shapes": shape}, proven.where).sizes("shapes") for shape in each)
        for each in proven.items("shapes", list)
    )
    return tuple(_sizes(Fields(proven.get("sizes"), proven.where)).items()), shapes
