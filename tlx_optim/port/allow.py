"""`Risk`, a reason why a port may be wrong, and `allow=`, with which users accept one."""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tlx_optim.common import arguments
from tlx_optim.common.text import listed

#: The words that `allow=` takes. docs/porting.md explains each.
WORDS = (
    *("order", "layout", "flatten", "layer_type", "rows", "unused", "small_weights"),
    *("base", "tied", "matrices", "average"),
)
#: The layer settings that `allow=` takes too. docs/layers.md explains each.
SETTINGS = (
    *("eps", "axes", "groups", "stride", "dilation", "input_dilation", "padding", "padding_mode"),
    *("mask", "direction", "merge", "window", "padding_idx", "max_norm", "mode", "lora_scale"),
    "batch_norm_mode",
)


class Risk(NamedTuple):
    """A reason why a result may be wrong. It is an error, unless `allow=` has its word."""

    word: str
    finding: str
    #: What the user can do about it without `allow=`.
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


def refusal(risks: Iterable[Risk], allow: Collection[str], *, in_command: bool = False) -> str:
    """Returns the error message for the risks that `allow` does not cover, or "" for none."""
    refused = [risk for risk in risks if risk.word not in allow]
    if not refused:
        return ""
    words = list(dict.fromkeys([*allow, *(risk.word for risk in refused)]))
    argument = f"--allow {','.join(words)}" if in_command else f"allow={json.dumps(words)}"
    texts = [f"{risk}. {risk.remedy}." if risk.remedy else f"{risk}." for risk in refused]
    return f"{' Also, '.join(texts)} To accept it as it is, pass {argument}"


def check_allowed(
    risks: Iterable[Risk], allow: Collection[str], *, in_command: bool = False
) -> None:
    if message := refusal(risks, allow, in_command=in_command):
        raise ValueError(message)
