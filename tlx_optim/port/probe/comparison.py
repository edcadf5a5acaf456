"""`Comparison` and `PortError`: how far a model agrees with the one that a file recorded."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from tlx_optim.common.plotting import new_axes
from tlx_optim.common.text import listed, printable, table
from tlx_optim.port.settings import SettingDifference

OUTPUT = "output"
_LEAST_DRAWN, _MOST_DRAWN = 1e-9, 1e3
#: A layer may multiply its input's error by this, so such an input explains the output's error.
_AMPLIFICATION = 10
#: A few layers multiply it by up to this, as a norm does whose input has one very large value.
_MOST_AMPLIFICATION = 100
#: Rounding to float32 leaves less than this in the input of most layers.
_ROUNDING = 2e-6
#: After so many wrong layers, one that agrees is on another branch, as a decoder's first layer is.
_MOST_ASTRAY = 8
#: Two layers that end at different steps differ by more than this. Less is a mistake.
LEAST_OF_A_BOUNDARY = 1e-2


class LayerCheck(NamedTuple):
    """The errors at one call of a layer, as shares of the largest value. None is unmeasured."""

    layer: str
    saved: tuple[str, ...]
    input_error: float | None
    error: float | None
    limit: float  # The tolerance at this layer.
    call: int = 0
    #: False if the outputs may not be meant to agree, such as a sequence and its last step.
    is_conclusive: bool = True
    #: Whether its output is so far off that the two layers may end at different steps.
    is_boundary: bool = False
    #: Whether no layer before it had its input, so that it shows whether those were right.
    is_new: bool = True
    is_result: bool = False
    settings: Sequence[SettingDifference] = ()
    #: Why it cannot agree, whatever it computes.
    fault: str = ""
    #: The settings that account for its error, and what else is known of that, in words.
    cause: str = ""
    seen: str = ""

    @property
    def title(self) -> str:
        return f"{self.layer} (call {self.call + 1})" if self.call else self.layer

    @property
    def differs(self) -> bool:
        return self.error is not None and self.error > self.limit

    @property
    def fails(self) -> bool:
        return self.differs and self.is_conclusive

    @property
    def has_same_input(self) -> bool:
        """Whether its input agrees, and is too close to explain the error of its output."""
        if self.input_error is None or self.input_error > self.limit:
            return False
        return not self.differs or self.input_error * _AMPLIFICATION <= (self.error or 0)

    @property
    def may_amplify(self) -> bool:
        """Whether its input, even if that agrees, is off by enough to account for its error."""
        least = max(_ROUNDING, (self.error or 0) / _MOST_AMPLIFICATION)
        return (self.input_error or 0) >= least

    @property
    def clears_the_rest(self) -> bool:
        """Whether it shows that the layers before it are right, whatever they put out."""
        agrees = self.has_same_input or (self.error is not None and not self.differs)
        return agrees and self.is_new

    @property
    def is_astray(self) -> bool:
        """Whether its input differs, and its output too, although that has the right size."""
        return self.differs and not self.has_same_input and self.error != math.inf

    @property
    def looks_wrong(self) -> bool:
        """Whether it differs in a way that two layers which end at different steps do not."""
        is_slight = self.differs and (self.error or 0) < LEAST_OF_A_BOUNDARY
        return self.is_new and (self.is_astray or is_slight)

    @property
    def remarks(self) -> list[str]:
        """The settings to show. Another padding does not count if the outputs still agree."""
        return [str(x) for x in self.settings if x.is_beyond_a_probe or str(x) in self.cause]


def unexplained(rows: Sequence[LayerCheck]) -> list[int]:
    """Returns the place of the first row that fails, after those of the rows that may be the cause.

    Those differ too, for a known cause or with nothing since to show that they may. With no failure
    it returns none.
    """
    places: list[int] = []
    for place, row in enumerate(rows):
        may_clear = row.clears_the_rest or (row.fails and row.has_same_input)
        if may_clear and sum(rows[x].is_astray for x in places) < _MOST_ASTRAY:
            places = [x for x in places if rows[x].cause]
        if row.differs:
            places.append(place)
        if row.fails:
            return places
    return []


class Comparison:
    """How far a model agrees with a file's record, layer by layer. Print it, or call `plot`.

    It comes from `compare`, `verify`, a `LoadReport` or a `PortError`.

    Attributes:
        agrees (bool): Whether every output agrees, and every gradient that both sides have.
        first (str | None): This model's name for the first layer that differs, "output" if only the
            probe's result does, and None if the model agrees.
        unproven (tuple[str, ...]): This model's layers whose weights the probe did not reach, or
            cannot be seen to reach, such as the experts of a mixture.

    Example:
        >>> import torch, tlx_optim
        >>> x, old, new = torch.randn(4, 3), torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        >>> tlx_optim.save("old.safetensors", None, old, probe=lambda: old(x))
        >>> comparison = tlx_optim.compare("old.safetensors", new, lambda: new(x))
        >>> comparison.agrees, comparison.first
        (True, None)
    """

    def __init__(
        self,
        rows: Sequence[LayerCheck],
        gradients: Sequence[tuple[str, float]] = (),
        causes: Sequence[str] = (),
        notes: Sequence[str] = (),
        unproven: Sequence[str] = (),
    ) -> None:
        self._rows, self._gradients, self._notes = rows, gradients, notes
        self._causes, self.unproven = causes, tuple(unproven)
        self._unexplained = unexplained(rows)
        self._place: int | None = None
        if self._unexplained:
            # What seemed to clear such a layer may lie beside it, as a key does beside a query.
            wrong = (place for place, row in enumerate(rows) if row.looks_wrong)
            self._place = min(self._unexplained[0], next(wrong, len(rows)))
        # Rounding moves a few values across the kink of a ReLU, which a gradient feels far more.
        self._wrong_gradients = [x for x in gradients if not x[1] <= math.sqrt(rows[-1].limit)]
        self.first: str | None = None
        if self._place is not None:
            self.first = rows[self._place].layer
        elif self._wrong_gradients:
            self.first = self._wrong_gradients[-1][0]  # The backward pass gets there first.
        self.agrees = self.first is None

    def __repr__(self) -> str:
        errors, rows = self._errors(), []
        for place, row in enumerate(self._rows):
            shown = ["-" if x is None else f"{x:.1e}" for x in (row.input_error, errors.get(place))]
            remarks = ["first to differ", *row.remarks] if place == self._place else row.remarks
            rows.append((row.title, _shortened(row.saved), *shown, "; ".join(remarks)))
        lines = table(("model", "file", "input error", "output error", ""), rows)
        return "\n".join([*lines, printable(self._verdict())])

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draws the error along the model. Needs matplotlib.

        Args:
            path: A file to write the picture to.
            ax: The matplotlib Axes to draw on; by default new ones.

        Returns:
            The Axes.

        Example:
            >>> import torch, tlx_optim
            >>> x, model = torch.randn(4, 3), torch.nn.Linear(3, 2)
            >>> tlx_optim.save("model.safetensors", None, model, probe=lambda: model(x))
            >>> comparison = tlx_optim.compare("model.safetensors", model, lambda: model(x))
            >>> axes = comparison.plot("errors.png")
        """
        if ax is None:
            ax = new_axes("Comparison.plot", for_screen=path is None)
        drawn = {i: min(max(x, _LEAST_DRAWN), _MOST_DRAWN) for i, x in self._errors().items()}
        ax.plot(list(drawn), list(drawn.values()), marker=".", label="error of the output")
        ax.plot([row.limit for row in self._rows], color="gray", linestyle="--", label="tolerance")
        if self._place is not None:
            label = f"first to differ: {printable(self.first or '')}".replace("$", r"\$")
            ax.plot(self._place, drawn[self._place], "o", color="tab:red", label=label)
        ax.set(xlabel="layer, in the order of calls", ylabel="share of the largest value")
        ax.set_yscale("log")
        ax.legend()
        if path is not None:
            ax.figure.savefig(path)
        return ax

    def _with_note(self, note: str) -> "Comparison":
        return Comparison(
            self._rows, self._gradients, self._causes, [*self._notes, note], self.unproven
        )

    def _errors(self) -> dict[int, float]:
        """Returns the error of each row to show: not one between outputs that need not agree."""
        return {
            place: row.error
            for place, row in enumerate(self._rows)
            if row.error is not None
            and (row.is_conclusive or row.is_boundary or place == self._place or not row.differs)
        }

    def _verdict(self) -> str:
        causes, notes = (
            [f"{x[0].upper()}{x[1:]}." for x in y] for y in (self._causes, self._notes)
        )
        return " ".join([*causes, self._finding(), *notes])

    def _finding(self) -> str:
        if self._place is not None:
            return self._difference(self._place)
        if self._wrong_gradients:
            layer, error = self._wrong_gradients[-1]
            return (
                f"The outputs agree, but the gradient of {layer!r} differs by {error:.1e} of its "
                "norm. The cause is in that layer or after it, such as a stopped gradient."
            )
        worst = max((x.error for x in self._rows if x.error and not x.differs), default=0)
        also = ", and so do their gradients" if self._gradients else ""
        return f"The models agree{also}: the largest error of an output is {worst:.1e}."

    def _difference(self, place: int) -> str:
        row = self._rows[place]
        where = "in the probe's output" if row.is_result else f"at {row.title!r}"
        if row.saved and not row.is_result:
            where += f" (the file's {listed(row.saved)})"
        if row.fault:
            return f"The models first differ {where}: {row.fault}."
        assert row.error is not None
        size = f"by {row.error:.1e} of the largest value, over a tolerance of {row.limit:.2g}"
        if math.isinf(row.error):
            size = "in the shape of the output, or by a NaN"
        sentences = [f"The models first differ {where}, {size}."]
        if not self._causes:
            sentences += [
                self._location(place),
                f"{row.seen[:1].upper()}{row.seen[1:]}." * bool(row.seen),
            ]
        return " ".join(filter(None, sentences))

    def _location(self, place: int) -> str:
        """Says where the difference arises, as far as the measurements show."""
        row = self._rows[place]
        if row.has_same_input:
            if row.cause:
                return f"Its input agrees, so the cause is inside this layer: {row.cause}."
            if row.may_amplify:
                return self._amplified(place)
            sentence = (
                "Its input agrees, so the cause is inside this layer, or in how it is called."
            )
            if row.is_conclusive:
                return sentence
            failed = self._rows[self._unexplained[-1]]
            return (
                "Its input agrees. Either the cause is inside this layer, or the two layers end at "
                f"different steps and the cause lies before {failed.title!r}, which differs too."
            )
        agreeing = (x for x in range(place - 1, -1, -1) if self._rows[x].error is not None)
        last = next((x for x in agreeing if not self._rows[x].differs), -1)
        after = (
            f"after {self._rows[last].title!r}" if last >= 0 else "in the probe's batch or after it"
        )
        unmeasured = [x.title for x in self._rows[last + 1 : place]]
        among = (
            f" The probe could not compare {listed(unmeasured, 3)}, which run in between."
            * bool(unmeasured)
        )
        if row.is_result:
            return f"The cause is in what the model computes {after}.{among}"
        if row.input_error is None:
            return f"Its input was not seen. The cause is inside it, or {after}.{among}"
        return (
            "Its input differs already, so the cause is before this layer: in what the model "
            f"computes {after}.{among}"
        )

    def _amplified(self, place: int) -> str:
        """For a layer whose input is a little off. Names where the error first jumped."""
        sentence = (
            f"Its input differs by {self._rows[place].input_error:.1e}, which is within the "
            "tolerance, but this layer may amplify that. So the cause is inside it or before it."
        )
        worst = _ROUNDING / _AMPLIFICATION
        for row in self._rows[: place + 1]:
            for side, error in ("input", row.input_error), ("output", row.error):
                if error is None or error >= LEAST_OF_A_BOUNDARY:
                    continue
                if error > _AMPLIFICATION * worst:
                    return f"{sentence} The error first jumps in the {side} of {row.title!r}."
                worst = max(worst, error)
        return sentence


def _shortened(names: Sequence[str]) -> str:
    """Returns "attn.{q, k, v}" for several layers of the file that make one of the model."""
    start = os.path.commonprefix([name.rpartition(".")[0] + "." for name in names]).lstrip(".")
    start = start[: start.rfind(".") + 1]
    if len(names) < 2:
        return "".join(names) or "-"
    return f"{start}{{{', '.join(name.removeprefix(start) for name in names)}}}"


class PortError(ValueError):
    """A model does not compute what the saved one did. It is a `ValueError`.

    Args:
        message: Where the models first differ, and the likely cause.
        comparison: The errors, layer by layer. It is kept as the attribute `comparison`.

    Example:
        >>> import torch, tlx_optim
        >>> x, old, new = torch.randn(4, 3), torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        >>> tlx_optim.save("old.safetensors", None, old, probe=lambda: old(x))
        >>> try:
        ...     tlx_optim.load("old.safetensors", None, new, probe=lambda: 2 * new(x))
        ... except tlx_optim.PortError as error:
        ...     print(error.comparison.first)
        output
    """

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison
