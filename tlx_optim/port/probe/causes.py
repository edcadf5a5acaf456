"""Looks for what accounts for a layer's difference. A cause that does not is left unnamed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tlx_optim.port import steps
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.matches import Match
from tlx_optim.port.probe import activations
from tlx_optim.port.probe.activations import Gap
from tlx_optim.port.probe.comparison import LayerCheck
from tlx_optim.port.settings import SettingDifference

#: The most that rounding to each dtype in a few steps can account for.
_ROUNDING = {"bfloat16": 5e-2, "float16": 1e-2}
#: An estimate of the effect of another eps may be too small by this factor.
_ROUGHLY = 10
_SAVED = "the saved model"


class Pair(NamedTuple):
    """An activation as the file has it and as the model made it, and their gap."""

    expected: np.ndarray
    found: np.ndarray
    gap: Gap

    def inconclusive(self) -> "Pair":
        """Returns the pair of two activations that need not be meant to agree."""
        return self._replace(gap=self.gap._replace(is_conclusive=False))


def explained(
    row: LayerCheck, given: Pair | None, made: Pair, matches: Sequence[Match], file: WeightFile
) -> LayerCheck:
    """Adds what is known of why a row differs. `given` is its input, and `made` its output."""
    pair = made if given is None or row.has_same_input else given
    what = "it" if row.is_result else "its output" if pair is made else "its input"
    relation = activations.relation(pair.expected, pair.found, row.limit)
    if relation:
        return row._replace(seen=f"{what} {relation}")
    settings = [x for x in row.settings if given and _accounts(x, given, made, matches, file)]
    if settings and pair is made:
        return row._replace(cause=", and ".join(map(str, settings)))
    sides = {_SAVED: pair.expected, "this model": pair.found}
    training = [x for x in sides if pair is made and _has_batch_statistics(sides[x], matches, file)]
    if len(training) == 1:
        return row._replace(cause=_why_only_in(training[0], row.settings))
    for whose, array in sides.items():
        dtype = activations.half_precision(array)
        if dtype and pair.gap.largest <= _ROUNDING[dtype]:
            return row._replace(
                seen=f"{what} is rounded to {dtype} in {whose}, by a cast in its code or in its "
                "probe. A proof needs float32: remove the cast, and save again if it is the saved "
                f"model's. tolerance={_ROUNDING[dtype]} accepts the rounding, and mistakes as large"
            )
    return row


def _why_only_in(whose: str, settings: Sequence[SettingDifference]) -> str:
    """Says why only one of the two batch norms has used the statistics of the batch."""
    modes = (x for x in settings if x.setting == "batch_norm_mode")
    if any(x.wanted if whose == _SAVED else x.saved for x in modes):
        return (
            f"only {whose} normalizes with the batch's statistics. Equinox's BatchNorm does that "
            'in training only if it is built with mode="batch"'
        )
    return f"it is in training mode only in {whose}"


def _has_batch_statistics(output: np.ndarray, matches: Sequence[Match], file: WeightFile) -> bool:
    """A batch norm that uses the batch's own mean puts out values whose mean is its bias."""
    if not matches or matches[0].saved.kind != "batch_norm" or matches[0].saved.left_out:
        return False
    biases = [steps.run(x.saved.step, file.tensor) for x in matches if x.saved.role == "bias"]
    return bool(abs(output.mean() - np.mean(biases or 0)) < 1e-5 * np.abs(output).max())


def _accounts(
    setting: SettingDifference, given: Pair, made: Pair, matches: Sequence[Match], file: WeightFile
) -> bool:
    if setting.is_of_training or setting.setting == "batch_norm_mode":
        return False
    if setting.setting in ("padding", "padding_mode"):  # One model may pad before the layer.
        return given.gap.is_conclusive
    if setting.setting != "eps":
        return True
    variances = [x.saved for x in matches if x.saved.role == "variance" and not x.saved.left_out]
    variance = np.min(given.found.var(-1)) if given.found.ndim else 0.0
    if variances:
        variance = min(variance, steps.run(variances[0].step, file.tensor).min())
    least, most = sorted(float(str(eps)) for eps in (setting.saved, setting.wanted))
    return bool(made.gap.largest * (variance + least) <= _ROUGHLY * (most - least))
