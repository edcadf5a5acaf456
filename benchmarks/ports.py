"""Ports every architecture that both transformers and keras-hub have, from one into the other.

    python -m benchmarks.ports [names...] [--dtype bfloat16] [--output table.md]

Each model is tiny and random. keras-hub's own converter first shows whether the two can agree.
The port then has a probe, no `names=` and no `layouts=`, and is judged on another batch.
"""

import argparse
import os
import traceback
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from tests.real_models.keras_hub_pairs import PAIRS  # noqa: E402

LIMIT = 1e-4


class Port(NamedTuple):
    name: str
    converter: str
    result: str
    passes: str = ""
    error: str = ""
    arguments: str = ""
    cause: str = ""


def last_line(error, verbose):
    if verbose:
        traceback.print_exception(error)
    return (str(error).strip().splitlines() or [""])[-1]


def converter_verdict(pair, verbose):
    """Returns what keras-hub's converter shows, and whether it leaves that the two can agree."""
    if pair.architecture.backbone:
        return "none", True
    try:
        error = pair.error(pair.new_target("float32", converted=True))
    except Exception as failure:  # That shows nothing of the models, so the port must succeed.
        last_line(failure, verbose)
        return f"raises {type(failure).__name__}", True
    return f"{'yes' if error <= LIMIT else 'no'}, {error:.0e}", error <= LIMIT


def measure_port(name, dtype, verbose):
    architecture = PAIRS[name]
    given = {"skip": architecture.skip, "allow": architecture.allow}
    arguments = ", ".join(f"`{key}={list(value)}`" for key, value in given.items() if value)
    try:
        pair = architecture(dtype)
    except Exception as failure:
        return Port(name, "", "fails", cause=f"Not built: {last_line(failure, verbose)}")
    converter, _ = converter_verdict(pair, verbose)
    error = cause = ""
    try:
        pair.port()
        measured = pair.error()
        error = f"{measured:.0e}"
        result = "ports" if measured <= LIMIT else "**wrongly accepted**"
    except Exception as failure:
        result = "cannot agree" if architecture.differs else "fails"
        cause = architecture.differs or f"{type(failure).__name__}: {last_line(failure, verbose)}"
    return Port(name, converter, result, str(pair.passes), error, arguments, cause)


def port_totals(rows):
    ported = sum(row.result == "ports" for row in rows)
    able = sum(row.result != "cannot agree" for row in rows)
    return (
        f"Of {len(rows)} architectures, {able} can agree, and {ported} of those port "
        f"({ported / max(able, 1):.0%})."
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
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of both models")
    parser.add_argument("--output", type=Path, help="a file to write the table to")
    parser.add_argument("--verbose", action="store_true", help="print each error in full")
    options = parser.parse_args()
    unknown = [name for name in options.names if name not in PAIRS]
    if unknown:
        parser.error(f"no pair is called {unknown[0]}; there are {', '.join(PAIRS)}")
    names = options.names or sorted(PAIRS)
    titles = "Architecture", "Converter agrees", "Result", "Passes", "Error", "Given", "Cause"
    rows = (measure_port(name, options.dtype or "float32", options.verbose) for name in names)
    text = print_table(titles, rows, port_totals)
    if options.output:
        options.output.write_text(text)


if __name__ == "__main__":
    main()
