import pytest

import tlx_optim
from tlx_optim import testing


def repeats_the_parity_test(backend, check):
    return backend != "numpy" and check != "Adam" and check.lower() in tlx_optim.list_optimizers()


@pytest.mark.exhaustive(when=repeats_the_parity_test)
@pytest.mark.parametrize("check", testing.backend_checks())
def test_our_backends_conform(backend, check):
    testing.backend_checks()[check](backend.name)
