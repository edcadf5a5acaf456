"""Checks of users' arguments, with errors that name the cause."""

import difflib
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

#: What other libraries call our arguments.
_OTHER_SPELLINGS = {
    "lr": "learning_rate",
    **{f"beta_{i}": f"betas beta{i}" for i in (1, 2, 3)},
    "eps": "epsilon",
    "beta_2_decay": "beta2_decay",
    "d": "clip_threshold",
    "scale": "adjust_lr_fn",
    "bias_correction": "correct_bias",
    "ema": "use_ema ema_momentum ema_decay",
    "slot_dtype": "mu_dtype optim_bits state_dtype slice_p",
    "rho": "alpha decay",
    "nesterov": "use_nesterov",
    "amsgrad": "use_amsgrad",
    "initial_accumulator_value": "accum initial_accum initial_accumulator",
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "lr_power": "learning_rate_power",
    "weight_decay": "lamb_weight_decay",
    "trust_coefficient": "trust_coeff",
    "params": "parameters",
    "grad_clip": "clipnorm clipvalue global_clipnorm",
    "kernel": "foreach fused use_multi_tensor",
}


def real(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    finite: bool = True,
) -> float:
    """Return `value` as a float within the given bounds. A NaN is always refused."""
    if not finite and isinstance(value, str) and value == "inf":  # As JSON data holds it.
        value = math.inf
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, got {type(value).__name__} {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = -math.inf if value < 0 else math.inf
    if not math.isfinite(number) and (finite or math.isnan(number)):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}, got {number}")
    if at_least is not None and number < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    if above is not None and number <= above:
        raise ValueError(f"{name} must be above {above}, got {value}")
    if at_most is not None and number > at_most:
        raise ValueError(f"{name} must be at most {at_most}, got {value}")
    if below is not None and number >= below:
        raise ValueError(f"{name} must be below {below}, got {value}")
    return number


def finite_range(
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
    finite: bool = True,
) -> tuple[float, float]:
    """The least and the greatest finite number that `real` accepts with these keywords."""
    least, most = math.nextafter(above, math.inf), math.nextafter(below, -math.inf)
    return max(at_least, least), min(at_most, most)


def integer(
    name: str, value: Any, *, at_least: int | None = None, at_most: int | None = None
) -> int:
    """Return `value` as an int. A whole float such as 1e4 counts."""
    number = real(name, value, at_least=at_least, at_most=at_most)
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(value)


def is_list(value: object) -> bool:
    """Whether it is a list, a tuple or a config library's sequence, such as OmegaConf's."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def several(name: str, value: Any, count: int) -> tuple[Any, ...]:
    if not is_list(value) or len(value) != count:
        raise TypeError(f"{name} must be a tuple of {count} numbers, got {value!r}")
    return tuple(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: object, options: Iterable[str]) -> str:
    """Return the option that `value` spells, in any letter case and with spaces trimmed."""
    known = {option.lower(): option for option in options}
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {_listed(known.values())}; got {value!r}")
    if value.strip().lower() not in known:
        raise ValueError(f"unknown {name} {value!r}. {suggestion(value, known.values())}")
    return known[value.strip().lower()]


def suggestion(word: str, options: Iterable[str]) -> str:
    """A sentence or two that offer the nearest option and list them all."""
    known = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(word.strip().lower(), known, n=1)
    guess = f"Did you mean {known[nearest[0]]!r}? " if nearest else ""
    return f"{guess}Known: {_listed(known.values())}."


def _listed(options: Iterable[str]) -> str:
    return ", ".join(repr(option) for option in options)


def our_spelling(name: str, known: Iterable[str]) -> list[str]:
    """Our names for another library's argument `name`."""
    return [k for k, others in _OTHER_SPELLINGS.items() if name in others.split() and k in known]


def unknown_argument(owner: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    ours = our_spelling(name, known)
    advice = f"Use {', '.join(ours)}." if ours else suggestion(str(name), known)
    return f"{owner} has no {name!r}. {advice}"
