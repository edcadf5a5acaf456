from tests.helpers.support import BACKENDS

collect_ignore_glob = [] if "jittor" in BACKENDS else ["*.py"]
