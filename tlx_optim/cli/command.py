"""Parses the command line, runs a subcommand, and prints what it found."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tlx_optim.cli.convert import convert, replay
from tlx_optim.cli.diff import diff
from tlx_optim.cli.doctor import doctor
from tlx_optim.cli.inspect import inspect
from tlx_optim.cli.result import CommandResult
from tlx_optim.common.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `tlx-optim` command, which prints its result.

    Args:
        argv: The words after the command's name; by default those of this process.

    Returns:
        The exit status: 0 if all is well, 1 for a finding such as a difference, 2 for an error.

    Example:
        >>> import numpy as np, tlx_optim, tlx_optim.cli
        >>> tlx_optim.save("a.safetensors", None, {"w": np.ones(3)})
        >>> tlx_optim.cli.main(["diff", "a.safetensors", "a.safetensors"])
        a.safetensors and a.safetensors agree
        0
    """
    options = _parser().parse_args(argv)
    try:
        result = options.run(options)
    except (OSError, ValueError) as error:
        print(f"tlx-optim: {printable(str(error))}", file=sys.stderr)
        if options.json:
            _print(CommandResult(False, {"error": str(error)}, []).json())
        return 2
    _print(result.json() if options.json else result.text())
    return 0 if result.ok else 1


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _convert(o: argparse.Namespace) -> CommandResult:
    if o.mapping or o.like or o.size:
        return replay(o.file, o.out, o.mapping, o.like, o.size, o.to, o.source, o.allow)
    return convert(o.file, o.out, o.to, o.source, o.allow)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tlx-optim", description="Check an installation, and work with files of weights."
    )
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print JSON instead of text")
        return subparser

    sub = command("doctor", "list the frameworks, and check each against the NumPy reference")
    sub.add_argument("backends", nargs="*", metavar="BACKEND", help="default: all installed")
    sub.add_argument(
        "--timeout", type=float, default=600, help="seconds for each backend (default: 600)"
    )
    sub.set_defaults(run=lambda options: doctor(options.backends, options.timeout))

    source = "the framework whose layouts the file has, if it does not say"
    sub = command(
        "inspect", "show the settings and tensors of a checkpoint, or another tool's file"
    )
    sub.add_argument("file", type=Path, metavar="FILE")
    sub.add_argument("--source", metavar="FRAMEWORK", help=source)
    sub.set_defaults(run=lambda options: inspect(options.file, options.source))

    sub = command("convert", "write a file's weights for a framework's own loader")
    sub.add_argument("file", type=Path, metavar="CHECKPOINT")
    sub.add_argument(
        "out", type=Path, metavar="OUT", help=".pt, .pdparams, .ckpt, .safetensors or a folder"
    )
    sub.add_argument("--to", metavar="FRAMEWORK", help="default: as OUT implies, else the file's")
    sub.add_argument("--source", metavar="FRAMEWORK", help=source)
    sub.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="WORD,...",
        help="the differences that you mean, as an error names them",
    )
    sub.add_argument("--mapping", type=Path, metavar="JSON", help="the mapping to replay")
    sub.add_argument(
        "--like",
        type=Path,
        metavar="ORIGINAL",
        help="go back: give OUT the keys, layouts, dtypes and shards of this file or folder",
    )
    sub.add_argument(
        "--size",
        action="append",
        default=[],
        metavar="NAME=N",
        help="a size of the mapping that no shape gives; may be repeated",
    )
    sub.set_defaults(run=_convert)

    sub = command("diff", "compare two checkpoints, or two folders of them")
    sub.add_argument("a", type=Path, metavar="A")
    sub.add_argument("b", type=Path, metavar="B")
    sub.add_argument(
        "--rtol", type=float, default=0, help="allowed share of an array's largest magnitude"
    )
    sub.add_argument("--atol", type=float, default=0, help="allowed absolute difference")
    sub.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="IN_A=IN_B",
        help="pair a tensor or layer of A with one of B; may be repeated",
    )
    sub.set_defaults(run=lambda o: diff(o.a, o.b, o.rtol, o.atol, o.name))
    return parser
