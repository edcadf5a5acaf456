"""The `tlx-optim` command. See docs/cli.md."""

from tlx_optim.cli.command import main

__all__ = ["main"]
