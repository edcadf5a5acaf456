"""Compares the settings of matched layers, such as a norm's eps or a convolution's stride."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import Metadata
from tlx_optim.common.text import listed
from tlx_optim.layers.layer_settings import RARE
from tlx_optim.port.allow import Risk
from tlx_optim.port.matches import Match
from tlx_optim.port.pieces import Piece

#: If one of these differs, no weights can make the two layers compute the same function.
_DECISIVE = ("heads", "zero_attention", "activation", "recurrent_activation", "reset_after",
             "rms_scaling", "weight_norm", "spectral_norm", "interleaved_groups",
             "quantization")  # fmt: skip
#: These change no output, only how the statistics or the padding row move in later training.
_OF_TRAINING = ("momentum", "padding_idx")
#: These matter in training or on other inputs, even where a probe sees no difference.
_BEYOND_A_PROBE = ("eps", "window", "max_norm", "batch_norm_mode", *_OF_TRAINING)
_REMEDIES = {
    "batch_norm_mode": 'In its default mode "ema", Equinox\'s BatchNorm normalizes with the '
    "running statistics in training too, as no other does. To train alike, build it with "
    'mode="batch"',
}


class SettingDifference(NamedTuple):
    """A setting that has one value in the file and another in the model."""

    layer: str  # The model's name for the layer.
    setting: str
    saved: object
    wanted: object

    @property
    def is_beyond_a_probe(self) -> bool:
        return self.setting in _BEYOND_A_PROBE

    @property
    def is_of_training(self) -> bool:
        return self.setting in _OF_TRAINING

    def __str__(self) -> str:
        what = {
            "momentum": "momentum (the share of the old statistics kept)",
            "padding_idx": "padding_idx (the row that gets no gradient)",
            "interleaved_groups": "interleaved_groups (MLX's, without pytorch_compatible=True)",
            "weight_norm": "the dim of weight_norm (for a dense layer, of its weight as (out, in))",
        }
        saved, wanted = (json.dumps(value)[:200] for value in (self.saved, self.wanted))
        return f"{what.get(self.setting, self.setting)} is {saved} in the file and {wanted} here"


def differences(matches: Iterable[Match]) -> list[SettingDifference]:
    """Returns the settings in which the layers of `matches` differ."""
    found = {}
    for match in matches:
        saved, wanted = _own(match.saved), _own(match.wanted)
        layer = match.wanted.labelled(match.wanted.owner_name)
        if saved and wanted:
            saved, wanted = (dict.fromkeys(RARE) | side for side in (saved, wanted))
        for key in wanted:
            if key in saved and not _agree(saved[key], wanted[key]):
                found[layer, key] = SettingDifference(layer, key, saved[key], wanted[key])
    return list(found.values())


def of_batch_norm_modes(pairs: Iterable[tuple[Entry, Entry]]) -> Iterator[SettingDifference]:
    """Yields that one difference, for tensors of the file and the model that a mapping pairs."""
    for pair in pairs:
        saved, wanted = (entry.member or entry for entry in pair)
        modes = [x.settings.get("batch_norm_mode") for x in (saved, wanted)]
        if saved.role == wanted.role == "mean" and modes[0] != modes[1]:
            yield SettingDifference(wanted.labelled(wanted.owner_name), "batch_norm_mode", *modes)


def decisive_problems(matches: Sequence[Match]) -> Iterator[str]:
    """Yields an error message for each difference that `allow=` cannot accept."""
    for each in differences(matches):
        if each.setting in _DECISIVE:
            yield f"{each.layer or 'the model'!r} cannot compute what the file's layer did: {each}"


def judge(found: Iterable[SettingDifference], file: Metadata) -> tuple[list[Risk], list[str]]:
    """Returns a risk for each difference that changes an output, and a note for each other."""
    by_text: dict[str, list[SettingDifference]] = {}
    for difference in found:
        if difference.setting not in file.unrecorded:
            by_text.setdefault(str(difference), []).append(difference)
    risks, notes = [], []
    for text, same in by_text.items():
        finding = f"in {listed([x.layer or 'the model' for x in same], 4)}, {text}"
        if same[0].is_of_training:
            notes.append(finding)
        else:
            risks.append(Risk(same[0].setting, finding, _REMEDIES.get(same[0].setting, "")))
    return risks, notes


def _own(piece: Piece) -> dict[str, Any]:
    """Returns a piece's settings. One such as "depthwise.stride" holds for that part alone."""
    part = f"{piece.layer.rpartition('.')[2]}."
    settings = {key.removeprefix(part): value for key, value in piece.settings.items()}
    return {key: value for key, value in settings.items() if "." not in key}


def _agree(a: object, b: object) -> bool:
    # Some frameworks keep a setting in float32, or as one minus the momentum.
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)
    return a == b
