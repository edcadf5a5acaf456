"""The base of `Models`."""

from typing import Any


class Part:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
