"""Ports every architecture that transformers shares with keras-hub or mlx-lm into that library.

    python -m benchmarks.ports [names...] [--into mlx-lm] [--dtype bfloat16] [--output table.md]
    python -m benchmarks.ports --mistakes [names...]

Each model is tiny and random. The library's own converter first shows whether the two can agree.
The port then has a probe, no `names=` and no `layouts=`, and is judged on another batch.
`--mistakes` plants mistakes in keras-hub's models, each of which `load` must refuse.
"""

import argparse
import os
import re
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from tests.real_models import keras_hub_pairs, mlx_lm_pairs  # noqa: E402
from tests.real_models.keras_hub_pairs.mistakes import MISTAKES, Planter  # noqa: E402
from tests.real_models.keras_hub_pairs.pair import LIMIT  # noqa: E402

LIBRARIES = {"keras-hub": keras_hub_pairs, "mlx-lm": mlx_lm_pairs}
DTYPES = ["float32", "bfloat16"]


class Port(NamedTuple):
    name: str
    converter: str
    result: str
    passes: str = ""
    error: str = ""
    arguments: str = ""
    cause: str = ""


class Mistake(NamedTuple):
    name: str
    dtype: str
    mistake: str
    change: str = ""
    refused: str = ""
    first: str = ""
    right_layer: str = ""
    false_cause: str = ""


def described(error, verbose):
    """Returns an error in one line, without the name of a temporary file."""
    if verbose:
        traceback.print_exception(error)
    line = (str(error).strip().splitlines() or [""])[-1]
    line = re.sub(r"cannot load '[^']*': ", "", line)
    return line if isinstance(error, ValueError) else f"{type(error).__name__}: {line}"


def converter_verdict(pair, verbose):
    if pair.architecture.backbone:
        return "none"
    try:
        with redirect_stdout(sys.stderr):  # Some converters print.
            error = pair.error(pair.new_target("float32", converted=True))
    except Exception as failure:
        described(failure, verbose)
        return "raises"
    return f"{'yes' if error <= LIMIT else 'no'}, {error:.0e}"


def measure_port(name, architecture, dtype, verbose):
    """A converter that disagrees may itself be wrong, so it excuses no failure of the port."""
    given = {"skip": architecture.skip, "allow": architecture.allow}
    arguments = ", ".join(f"`{key}={list(value)}`" for key, value in given.items() if value)
    try:
        pair = architecture(dtype)
    except Exception as failure:
        return Port(name, "", "fails", cause=f"Not built: {described(failure, verbose)}")
    converter = converter_verdict(pair, verbose)
    error = cause = ""
    try:
        pair.port()
        measured = pair.error()
        error = f"{measured:.0e}"
        result = "ports" if measured <= pair.limit else "**wrongly accepted**"
    except Exception as failure:
        message = described(failure, verbose)
        result, cause = "fails", architecture.refused or message
    cause = f"{cause} {architecture.remark}".strip()
    return Port(name, converter, result, str(pair.passes), error, arguments, cause)


def port_totals(library, rows):
    ported = sum(row.result == "ports" for row in rows)
    judged = [row.result == "ports" for row in rows if row.converter.startswith("yes")]
    return (
        f"Of {len(rows)} architectures, {ported} port ({ported / len(rows):.0%}). "
        f"Of the {len(judged)} where {library}'s converter agrees, {sum(judged)} port."
    )


def unpaired(library):
    """Returns the list of a library's models that are not in the table, by their reason."""
    reasons = {}
    for folder, reason in LIBRARIES[library].UNPAIRED.items():
        reasons.setdefault(reason, []).append(folder)
    lines = [f"- {', '.join(folders)}: {reason}" for reason, folders in reasons.items()]
    return "\n".join([f"These models of {library} have no pair:", "", *lines])


def measure_mistakes(name, dtype, verbose):
    try:
        planter = Planter(keras_hub_pairs.PAIRS[name](dtype))
    except Exception as failure:
        described(failure, verbose)
        yield Mistake(name, dtype, "none, since the pair does not port")
        return
    for mistake in MISTAKES:
        title = name, dtype, mistake.__name__.replace("_", " ")
        try:
            verdict = planter.plant(mistake)
        except Exception as failure:
            yield Mistake(*title, refused=f"**crashes**: {described(failure, verbose)}")
            continue
        if verdict is None:
            continue
        change = f"{verdict.change:.0e}"
        if verdict.message is None:
            yield Mistake(*title, change, "**no**")
            continue
        if verbose:
            print(verdict.message)
        where = verdict.place.replace("no", f"**no**: {' or '.join(verdict.expected)}")
        blamed = ", ".join(verdict.false_causes) or "none"
        yield Mistake(*title, change, "yes", verdict.first or "", where, blamed)


def mistake_totals(rows):
    planted = [row for row in rows if row.refused]
    return (
        f"Of {len(planted)} mistakes, {sum(row.refused == 'yes' for row in planted)} are refused, "
        f"{sum(row.right_layer == 'yes' for row in planted)} at the right layer, "
        f"{sum(row.right_layer == 'named' for row in planted)} at the next with it named, and "
        f"{sum(row.false_cause == 'none' for row in planted)} with no false cause. "
        f"{len(rows) - len(planted)} pairs got none, since they do not port."
    )


def markdown_row(cells):
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def print_table(titles, rows, totals):
    """Prints each row as it is measured, and returns the whole text."""
    lines, seen = [markdown_row(titles), "|" + "---|" * len(titles)], []
    print(*lines, sep="\n")
    for row in rows:
        seen.append(row)
        lines.append(markdown_row(row))
        print(lines[-1], flush=True)
    print(f"\n{totals(seen)}")
    return "\n".join([*lines, "", totals(seen), ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="transformers' model types; by default all")
    parser.add_argument("--into", choices=LIBRARIES, default="keras-hub", help="the other library")
    parser.add_argument("--mistakes", action="store_true", help="plant mistakes in the pairs")
    parser.add_argument("--dtype", choices=DTYPES, help="by default float32; for mistakes, both")
    parser.add_argument("--output", type=Path, help="a file to write the table to")
    parser.add_argument("--verbose", action="store_true", help="print each error in full")
    options = parser.parse_args()
    pairs = LIBRARIES[options.into].PAIRS
    if options.mistakes and options.into != "keras-hub":
        parser.error("--mistakes plants them only in keras-hub's models")
    unknown = [name for name in options.names if name not in pairs]
    if unknown:
        parser.error(f"no pair is called {unknown[0]}; there are {', '.join(pairs)}")
    warnings.filterwarnings("ignore", module="keras")  # Of masks that its layers do not pass on.
    names = options.names or sorted(pairs)
    if options.mistakes:
        titles = ["Architecture", "dtype", "Mistake", "Change of the output", "Refused"]
        titles += ["First to differ", "Right layer", "False cause"]
        cases = [
            (name, x)
            for name in names
            for x in pairs[name].dtypes
            if options.dtype in (x, None) and not pairs[name].refused
        ]
        rows = (row for case in cases for row in measure_mistakes(*case, options.verbose))
        text = print_table(titles, rows, mistake_totals)
    else:
        titles = ["Architecture", "Converter agrees", "Result", "Passes", "Error", "Given"]
        titles += ["Cause of a failure, and remarks"]
        dtype = options.dtype or "float32"
        names = [x for x in names if dtype in pairs[x].dtypes]
        rows = (measure_port(x, pairs[x], dtype, options.verbose) for x in names)
        text = print_table(titles, rows, partial(port_totals, options.into))
        if not options.names:
            print(f"\n{unpaired(options.into)}")
            text += f"\n{unpaired(options.into)}\n"
    if options.output:
        options.output.write_text(text)


if __name__ == "__main__":
    main()
