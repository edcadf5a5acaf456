"""Two ranks under mpirun, in a network namespace that has only the loopback interface."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tlx_optim
from tests.helpers.support import weight

ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"',
    "-",
]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--timeout", "240", "-np", "2"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [*ISOLATED, *MPIRUN, sys.executable, "-m", "tests.jittor_only.rank", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    seen = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [each[name] for each in seen] for name in seen[0]}


def test_gradients_are_averaged_and_left_as_they_are(ranks):
    assert ranks["passed_gradients"] == [[[-2, -4], [-2, -4], own] for own in ([1, 2], [3, 6])]


def test_accumulated_gradients_are_averaged_once_and_before_the_clip(ranks):
    assert ranks["accumulated_and_clipped"] == [pytest.approx([5, -0.6, -0.8])] * 2


def test_a_weight_is_unused_only_if_no_rank_uses_it(ranks):
    assert ranks["used_by_one_rank"] == [[[-0.5, -0.5], [-1.5, -1.5], [1, 1]]] * 2


def test_a_nan_on_one_rank_skips_the_step_on_all(ranks):
    assert ranks["skipped_together"] == [[1, [0, 0]]] * 2


def test_weights_are_broadcast_at_first_and_then_every_param_sync_iter_updates(ranks):
    assert ranks["drift"] == [[0] * 7, [0, 1, 2, 3, 4, 5, 6]]
    assert ranks["drift with 3"] == [[0] * 7, [0, 1, 0, 1, 2, 0, 1]]


def test_the_first_rank_saves_and_the_other_waits_for_it(ranks):
    assert ranks["checkpoint"] == [[[5, 0]]] * 2


@pytest.mark.parametrize("value", [0, 1.5, "often", True])
def test_a_bad_param_sync_iter(value):
    with pytest.raises((TypeError, ValueError), match="param_sync_iter must be"):
        tlx_optim.Adam(param_sync_iter=value)


def test_other_backends_refuse_param_sync_iter():
    w = weight(tlx_optim.get_backend("numpy"), [1])
    for use in (
        lambda: tlx_optim.Adam(param_sync_iter=5, backend="numpy"),
        lambda: tlx_optim.Adam(param_sync_iter=5, params=[w]),
        lambda: tlx_optim.Adam(param_sync_iter=5).apply_gradients([(w.copy(), w)]),
    ):
        with pytest.raises(ValueError, match="param_sync_iter is for Jittor"):
            use()
    assert w == 1


def test_param_sync_iter_is_part_of_the_config():
    config = tlx_optim.Adam(param_sync_iter=5).get_config()
    assert tlx_optim.from_config(config).get_config()["param_sync_iter"] == 5
