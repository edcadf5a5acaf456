import os

collect_ignore_glob = [] if os.environ.get("KERAS_BACKEND") in ("torch", "jax") else ["test_*"]
