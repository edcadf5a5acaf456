"""What may make a port wrong, and `allow=`, with which users say that they mean it."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tlx_optim.common import arguments
from tlx_optim.common.text import listed

#: docs/porting.md explains each.
WORDS = ("order", "layout", "flatten", "layer_type", "base", "tied", "matrices", "average")
#: docs/layers.md explains each.
SETTINGS = (
    *("eps", "axes", "groups", "stride", "dilation", "input_dilation", "padding", "padding_mode"),
    *("mask", "direction", "merge", "window", "padding_idx", "max_norm", "mode", "lora_scale"),
)


class Doubt(NamedTuple):
    """A reason why a result may be wrong. It is an error, unless `allow=` has its word."""

    word: str
    finding: str
    #: How to settle it without `allow=`.
    remedy: str = ""
    #: The file's tensors that it is about. Their names complete `finding`.
    tensors: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.finding}: {listed(self.tensors)}" if self.tensors else self.finding


def checked_allow(allow: Collection[str] | None) -> list[str]:
    if allow is None:
        return []
    if not isinstance(allow, Collection) or isinstance(allow, str | bytes | dict):
        raise TypeError(f'allow must be a list of words, such as ["stride"], got {allow!r}')
    return [arguments.choice("word of allow=", word, WORDS + SETTINGS) for word in allow]


def refusal(doubts: Iterable[Doubt], allow: Collection[str], *, in_command: bool = False) -> str:
    """The message for the doubts that `allow` does not cover; empty if there are none."""
    refused = [doubt for doubt in doubts if doubt.word not in allow]
    if not refused:
        return ""
    words = list(dict.fromkeys([*allow, *(doubt.word for doubt in refused)]))
    argument = f"--allow {','.join(words)}" if in_command else f"allow={json.dumps(words)}"
    texts = [f"{doubt}. {doubt.remedy}." if doubt.remedy else f"{doubt}." for doubt in refused]
    return f"{' Also, '.join(texts)} To accept it as it is, pass {argument}"


def check_allowed(
    doubts: Iterable[Doubt], allow: Collection[str], *, in_command: bool = False
) -> None:
    if message := refusal(doubts, allow, in_command=in_command):
        raise ValueError(message)
