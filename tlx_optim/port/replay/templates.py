"""The names of a mapping, in which indices stand for numbers: `blocks.{i}.experts.kernel[{e}]`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tlx_optim.layers.layout import Sizes
from tlx_optim.port.replay.moves import Subscript

_DIGITS = r"(?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9])"
_INDEX = r"\{([A-Za-z_]\w*)(?: ?\+ ?([0-9]{1,9}))?\}"
#: Braces and square brackets that belong to a tensor's name are written twice.
_TOKEN = re.compile(rf"{_INDEX}|({_DIGITS})|\{{\{{|\}}\}}|\[\[|.", re.S)
_SUBSCRIPT = re.compile(r"((?:[^\[]|\[\[)*)(?:\[([^\[]*)\])?", re.S)

#: The value of each index.
Indices = Mapping[str, int]


class Number(NamedTuple):
    """A number in a name or a subscript: `offset`, plus the value of an index if it has one."""

    offset: int
    letter: str = ""

    def __str__(self) -> str:
        if not self.letter:
            return str(self.offset)
        return f"{{{self.letter}+{self.offset}}}" if self.offset else f"{{{self.letter}}}"

    def at(self, indices: Indices) -> int:
        return self.offset + (indices[self.letter] if self.letter else 0)


class Indexed(NamedTuple):
    """A tensor, or the part of it that a subscript selects."""

    name: str
    subscript: Subscript = ()

    def __str__(self) -> str:
        places = (":" if place is None else str(place) for place in self.subscript)
        return f"{self.name}[{', '.join(places)}]" if self.subscript else self.name


def split(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Returns the texts around the numbers of a name, and those numbers."""
    return tuple(re.split(_DIGITS, name)), tuple(map(int, re.findall(_DIGITS, name)))


@dataclass(frozen=True)
class Template:
    """A tensor's name in an entry. Its `texts` lie before, between and after its `numbers`."""

    texts: tuple[str, ...]
    numbers: tuple[Number, ...]
    subscript: tuple[Number | None, ...] = ()

    @staticmethod
    def of(member: Indexed) -> "Template":
        texts, numbers = split(member.name)
        subscript = (None if place is None else Number(place) for place in member.subscript)
        return Template(texts, tuple(map(Number, numbers)), tuple(subscript))

    @staticmethod
    def parse(text: str) -> "Template":
        found = _SUBSCRIPT.fullmatch(text)
        if not found or not found[1]:
            raise ValueError(f'{text!r:.200} is no name such as "blocks.{{i}}.w" or "w[{{i}}]"')
        texts, numbers = [""], []
        for token in _TOKEN.finditer(found[1]):
            if token[1] or token[3]:
                numbers.append(Number(int(token[2] or token[3] or 0), token[1] or ""))
                texts.append("")
            elif token[0] in "{}":
                raise ValueError(f"{text!r:.200} has an index that is not like {{i}} or {{i+1}}")
            else:
                texts[-1] += token[0][0]
        places = [] if found[2] is None else [place.strip() for place in found[2].split(",")]
        return Template(tuple(texts), tuple(numbers), tuple(_place(x, text) for x in places))

    def __str__(self) -> str:
        texts = (re.sub(r"([{}\[])", r"\1\1", text) for text in self.texts)
        name = "".join(f"{text}{number}" for text, number in zip(texts, (*self.numbers, "")))
        places = (":" if place is None else str(place) for place in self.subscript)
        return f"{name}[{', '.join(places)}]" if self.subscript else name

    @cached_property
    def all_numbers(self) -> tuple[Number, ...]:
        return (*self.numbers, *(place for place in self.subscript if place is not None))

    @cached_property
    def indices(self) -> frozenset[str]:
        return frozenset(number.letter for number in self.all_numbers if number.letter)

    def with_numbers(self, numbers: Iterator[Number]) -> "Template":
        """Returns the template with the next of `numbers` in place of each of `all_numbers`."""
        in_name = tuple(next(numbers) for _ in self.numbers)
        subscript = tuple(None if place is None else next(numbers) for place in self.subscript)
        return Template(self.texts, in_name, subscript)

    def at(self, indices: Indices) -> Indexed:
        numbers = (*(number.at(indices) for number in self.numbers), "")
        name = "".join(f"{text}{number}" for text, number in zip(self.texts, numbers))
        return Indexed(name, tuple(None if x is None else x.at(indices) for x in self.subscript))


def _place(text: str, name: str) -> Number | None:
    found = re.fullmatch(rf"{_INDEX}|([0-9]{{1,9}})|:", text)
    if not found:
        raise ValueError(
            f"{name!r:.200} has a subscript that is not like [0], [{{i}}] or [:, {{i}}]"
        )
    return None if text == ":" else Number(int(found[2] or found[3] or 0), found[1] or "")


class Tensors:
    """The names and shapes of one side, in which a template's tensors are quickly found."""

    def __init__(self, shapes: Mapping[str, Sizes]) -> None:
        self.shapes = shapes
        self._by_texts: dict[tuple[str, ...], list[tuple[str, Sizes]]] = defaultdict(list)
        for name in shapes:
            texts, numbers = split(name)
            self._by_texts[texts].append((name, numbers))

    def named_by(self, template: Template) -> Iterator[tuple[str, dict[str, int]]]:
        """Yields each tensor whose name fits, with the indices that its name gives."""
        if not any(number.letter for number in template.numbers):
            name = Template(template.texts, template.numbers).at({}).name
            if name in self.shapes:
                yield name, {}
            return
        for name, numbers in self._by_texts.get(template.texts, ()):
            indices: dict[str, int] = {}
            for (offset, index), number in zip(template.numbers, numbers):
                if index and number >= offset:
                    offset += indices.setdefault(index, number - offset)
                if number != offset:
                    break
            else:
                yield name, indices

    def instances(self, template: Template) -> Iterator[dict[str, int]]:
        """Yields the indices of each tensor, or member of one, that the template names."""
        for name, indices in self.named_by(template):
            # With too few axes there is still one instance, whose check then says so.
            sizes = (*self.shapes[name], *(1,) * len(template.subscript))
            counts = {
                place.letter: size - place.offset
                for place, size in zip(template.subscript, sizes)
                if place is not None and place.letter and place.letter not in indices
            }
            for values in product(*map(range, counts.values())):
                yield indices | dict(zip(counts, values))
