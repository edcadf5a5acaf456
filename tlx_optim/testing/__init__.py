"""The conformance checks that our own backends and optimizers pass, for use on yours.

Each raises `AssertionError` where it fails. None needs pytest.
"""

from tlx_optim.testing.conformance import backend_checks, check_backend
from tlx_optim.testing.parity import check_optimizer

__all__ = ["backend_checks", "check_backend", "check_optimizer"]
