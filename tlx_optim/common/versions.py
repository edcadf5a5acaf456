"""Which releases of other packages tlx_optim fits, and what to say of one that is too old."""

import re
import sys
import warnings

#: The oldest release of each module that the tests run with. setup.py has the same floors.
OLDEST = {
    "torch": "2.5",
    "tensorflow": "2.16",
    "keras": "3.7",
    "paddle": "3.2",
    "mindspore": "2.9",
    "jax": "0.10",
    "flax": "0.12.8",
    "jittor": "1.3.11",
}


def is_at_least(module: str, release: str) -> bool:
    """Whether an imported module has that release. Paddle's development builds, 0.0.0, do."""
    installed = _numbers(sys.modules[module].__version__)
    return installed >= _numbers(release) or not any(installed)


def shortfall(feature: str, module: str, release: str) -> str:
    """A sentence that says that `feature` needs a later release of `module`."""
    installed = sys.modules[module].__version__
    return f"{feature} needs {module} {release} or later, and {installed} is installed"


def require(feature: str, module: str, release: str, instead: str = "") -> None:
    """Raise if `module` is too old for `feature`. `instead` is what else the user could do."""
    if not is_at_least(module, release):
        advice = f". Or {instead}" if instead else ""
        raise RuntimeError(shortfall(feature, module, release) + advice)


def warn_if_untested(module: str) -> None:
    """Warn of a release older than `OLDEST`. pip checks that only if an extra is installed."""
    if module in OLDEST and not is_at_least(module, OLDEST[module]):
        message = shortfall("tlx_optim", module, OLDEST[module])
        warnings.warn(f"{message}. It is untested: run `tlx-optim doctor`", stacklevel=2)


def _numbers(version: str) -> tuple[int, ...]:
    """A nightly or a vendor's build, such as "2.5.0a0+872d972", counts as its release."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))
