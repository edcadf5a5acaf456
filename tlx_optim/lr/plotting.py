"""A picture of a schedule."""

import os
from collections.abc import Mapping
from typing import Any

from tlx_optim.common.arguments import flag, integer
from tlx_optim.common.plotting import new_axes
from tlx_optim.lr.base import LRScheduler, as_part, value_at

# More than a picture has pixels across, and few enough to draw 10⁹ steps at once.
_MOST_POINTS = 4000


def plot(
    schedule: float | LRScheduler | Mapping[str, float | LRScheduler],
    steps: int,
    path: str | os.PathLike[str] | None = None,
    *,
    log: bool = False,
    ax: Any = None,
) -> Any:
    """Draw a schedule, or several. None of them moves. Needs matplotlib.

    Args:
        schedule: A schedule or a number, or a dict of label to either.
        steps: How many steps to show, from 0. Over 4,000 are sampled at 4,000 even points.
        path: A file to write the picture to.
        log: Whether the learning rate's axis is logarithmic.
        ax: The matplotlib Axes to draw on; by default new ones.

    Returns:
        The Axes.

    Example:
        >>> from tlx_optim import lr
        >>> axes = lr.plot({"cosine": lr.CosineAnnealingDecay(0.1, 100)}, 100, "rates.png")
        >>> axes.get_xlabel()
        'step'
    """
    last = integer("steps", steps, at_least=2) - 1
    log = flag("log", log)
    gaps = min(last, _MOST_POINTS - 1)
    xs = [last * i // gaps for i in range(gaps + 1)]
    labelled = schedule if isinstance(schedule, Mapping) else {"schedule": schedule}
    if not labelled:
        raise ValueError("there is no schedule to plot")
    parts = {label: as_part(label, part) for label, part in labelled.items()}
    curves = {label: [value_at(part, x) for x in xs] for label, part in parts.items()}

    if ax is None:
        ax = new_axes("tlx_optim.lr.plot", for_screen=path is None)
    for label, values in curves.items():
        ax.plot(xs, values, label=label)
    ax.set(xlabel="step", ylabel="learning rate", yscale="log" if log else "linear")
    if isinstance(schedule, Mapping):
        ax.legend()
    if path is not None:
        ax.figure.savefig(path)
    return ax
