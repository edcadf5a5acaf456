"""What a subcommand found, for people and for programs."""

import json
import math
from typing import Any, NamedTuple

from tlx_optim.common.text import printable


class CommandResult(NamedTuple):
    ok: bool
    data: dict[str, Any]
    lines: list[str]

    def text(self) -> str:
        return "\n".join(map(printable, self.lines))

    def json(self) -> str:
        return json.dumps(_strict(self.data), indent=2, allow_nan=False)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
