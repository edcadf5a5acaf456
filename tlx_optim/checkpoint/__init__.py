"""Checkpoints that one framework writes and any other reads. See docs/checkpoints.md."""

from tlx_optim.checkpoint.layout import Layout
from tlx_optim.checkpoint.loading import load
from tlx_optim.checkpoint.report import LoadReport
from tlx_optim.checkpoint.saving import save

__all__ = ["Layout", "LoadReport", "load", "save"]
