"""Axes to draw on. matplotlib is optional, and only this module imports it."""

from typing import Any


def new_axes(caller: str, for_screen: bool) -> Any:
    try:
        from matplotlib import figure, pyplot
    except ImportError as error:
        raise ImportError(f'{caller} needs matplotlib: pip install "tlx_optim[plot]"') from error
    # pyplot keeps each of its figures open until it is shown, which a file does not need.
    new_figure = pyplot.figure if for_screen else figure.Figure
    return new_figure(layout="constrained").subplots()
