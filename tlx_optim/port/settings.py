"""Differences in what decides a layer's function besides its tensors."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from tlx_optim.layers.layer_settings import RARE
from tlx_optim.port.matches import Match
from tlx_optim.port.pieces import Piece

#: With another of these, no weights can make a layer compute the same function.
_DECISIVE = ("heads", "zero_attention", "activation", "recurrent_activation", "reset_after",
             "rms_scaling", "weight_norm")  # fmt: skip
#: These change no output, only how the statistics or the padding row move in later training.
_OF_TRAINING = ("momentum", "padding_idx")
#: These matter in training or on other inputs, even where a probe sees no difference.
_BEYOND_A_PROBE = ("eps", "window", "max_norm", *_OF_TRAINING)


class Difference(NamedTuple):
    layer: str  # the model's name for it
    setting: str
    saved: Any
    wanted: Any

    @property
    def is_decisive(self) -> bool:
        return self.setting in _DECISIVE

    @property
    def is_of_training(self) -> bool:
        return self.setting in _OF_TRAINING

    @property
    def is_beyond_a_probe(self) -> bool:
        return self.setting in _BEYOND_A_PROBE

    def __str__(self) -> str:
        what = {
            "momentum": "momentum (the share of the old statistics kept)",
            "padding_idx": "padding_idx (the row that gets no gradient)",
            "weight_norm": "the dim of weight_norm (for a dense layer, of its weight as (out, in))",
        }
        saved, wanted = (json.dumps(value)[:200] for value in (self.saved, self.wanted))
        return f"{what.get(self.setting, self.setting)} is {saved} in the file and {wanted} here"


def differences(matches: Iterable[Match]) -> list[Difference]:
    found = {}
    for match in matches:
        saved, wanted = _own(match.saved), _own(match.wanted)
        layer = match.wanted.labelled(match.wanted.owner_name)
        if saved and wanted:
            saved, wanted = (dict.fromkeys(RARE) | side for side in (saved, wanted))
        for key in wanted:
            if key in saved and not _agree(saved[key], wanted[key]):
                found[layer, key] = Difference(layer, key, saved[key], wanted[key])
    return list(found.values())


def _own(piece: Piece) -> dict[str, Any]:
    """A setting such as "depthwise.stride" holds for that part of its layer alone."""
    part = f"{piece.layer.rpartition('.')[2]}."
    settings = {key.removeprefix(part): value for key, value in piece.settings.items()}
    return {key: value for key, value in settings.items() if "." not in key}


def _agree(a: Any, b: Any) -> bool:
    # Some frameworks keep a setting in float32, or as one minus the momentum.
    return math.isclose(a, b, rel_tol=1e-6) if type(a) is type(b) is float else a == b
