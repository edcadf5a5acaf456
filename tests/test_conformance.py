import pytest

from tlx_optim import testing


@pytest.mark.parametrize("check", testing.backend_checks())
def test_our_backends_conform(backend, check):
    testing.backend_checks()[check](backend.name)
