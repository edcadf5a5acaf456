"""Start a framework's replicas with its own launcher, as docs/distributed.md shows."""

import json
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import tlx_optim
from tests.distributed import problem

_TIMEOUT = 300
#: Where `scripts/test --all` installs DeepSpeed. Accelerate would import it if it could find it.
_DEEPSPEED = Path(os.environ.get("TEST_DEEPSPEED", Path(sys.prefix, "deepspeed")))
_CLUSTER = {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]}
_TF_CONFIGS = [
    shlex.quote(json.dumps({"cluster": _CLUSTER, "task": {"type": "worker", "index": index}}))
    for index in (0, 1)
]
#: TensorFlow has no launcher for its workers.
_WORKERS = 'TF_CONFIG={} python "$0" & TF_CONFIG={} python "$0" && wait $!'.format(*_TF_CONFIGS)
_LAUNCHERS = {
    "torch": "torchrun --nproc-per-node=2",
    "deepspeed": "DS_ACCELERATOR=cpu torchrun --nproc-per-node=2",
    "tensorflow": "python",
    "workers": "sh -c " + shlex.quote(_WORKERS),
    "paddle": "PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch --nproc_per_node=2 "
    "--host=127.0.0.1",
    "mindspore": "MS_WORKER_IP=127.0.0.1 msrun --worker_num=2 --local_worker_num=2 --join=True",
}
# The launchers listen on every interface, so they get a network that has only loopback. Their
# processes get a namespace too, and all end when its first one does.
_ISOLATED = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


def launch(framework, folder):
    """What each process reports. `folder` is its working directory."""
    saved = problem.OneProcess().train(range(problem.SAVED_AT))
    tlx_optim.save(folder / "one_process.safetensors", saved.opt, saved.weights)
    here = Path(__file__).parent
    command = f"{_LAUNCHERS[framework]} {shlex.quote(str(here / f'on_{framework}.py'))}"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        "PYTHONPATH": str(here.parents[1]),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if framework == "deepspeed":
        assert _DEEPSPEED.is_dir(), f"{_DEEPSPEED} is missing: run scripts/test --all"
        environment["PYTHONPATH"] += f":{_DEEPSPEED}"
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    log = folder / "launch.log"
    with log.open("w") as output:
        ended = subprocess.run(
            [*_ISOLATED, *as_root, "sh", "-c", f"ip link set lo up && {command}"],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT,
        )
    paths = sorted(folder.glob("report.*.pickle"))
    expected = 1 if framework == "tensorflow" else 2
    assert ended.returncode == 0 and len(paths) == expected, log.read_text(errors="replace")[-5000:]
    return [pickle.loads(path.read_bytes()) for path in paths]
