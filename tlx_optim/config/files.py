"""Reads a config's file: YAML or TOML by its suffix, and else JSON."""

import importlib
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tlx_optim.common.config_reading import plain


def read_file(path: Path) -> object:
    parse = {".yaml": _yaml, ".yml": _yaml, ".toml": _toml}.get(path.suffix.lower(), _json)
    return parse(path.read_bytes())


def _json(data: bytes) -> object:
    try:
        # Given bytes, json finds the encoding itself: UTF-8, 16 or 32, with or without a BOM.
        return json.loads(data, object_pairs_hook=_without_duplicates)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _toml(data: bytes) -> object:
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    try:
        return toml.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid TOML in UTF-8: {error}") from None


def _yaml(data: bytes) -> object:
    try:
        yaml = importlib.import_module("yaml")
    except ImportError as error:
        raise ImportError('a YAML config needs PyYAML: pip install "tlx_optim[yaml]"') from error

    class Loader(yaml.SafeLoader):  # type: ignore[name-defined]
        def compose_mapping_node(self, anchor: Any) -> Any:
            # Before any merge with <<, whose keys may be overridden.
            node = super().compose_mapping_node(anchor)
            _without_duplicates((str(key.value), None) for key, _ in node.value)
            return node

        def construct_object(self, node: Any, deep: bool = False) -> Any:
            # Depth first, an anchor that holds itself is an error and not an endless config.
            return super().construct_object(node, deep=True)

    # YAML 1.1 takes 1e-3 for text, 010 for 8 and 1:30 for 90.
    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, None)
    Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: plain(node.value))
    try:
        return yaml.load(data, Loader)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"not valid YAML in UTF-8, or UTF-16 with a BOM: {error}") from None
    except (yaml.YAMLError, RecursionError) as error:
        advice = '\nQuote a pattern that starts with *: "*.bias".' if "alias" in str(error) else ""
        raise ValueError(f"not valid YAML: {error}{advice}") from None


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r} is given twice")
        entries[key] = value
    return entries
