"""Matches layers by what they compute on one batch, and checks the result. See docs/probe.md."""
