"""Helpers for tests of checkpoints: rewriting their metadata, and reading refusals."""

import json
import re
import zlib
from collections import OrderedDict

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tlx_optim


def document_of(path):
    with safe_open(path, "np") as handle:
        return json.loads(handle.metadata()["tlx_optim"])


def rewrite(path, document, arrays=None):
    """Write a file whose checksums are right, so that only the later checks can refuse it."""
    text = document if isinstance(document, str) else json.dumps(document)
    arrays = load_file(path) if arrays is None else arrays
    pieces = [text.encode(), *(arrays[key].tobytes() for key in sorted(arrays))]
    checksums = "".join(f"{zlib.crc32(piece):08x}" for piece in pieces)
    save_file(arrays, path, {"tlx_optim": text, "tlx_optim_crc32": checksums})


def chain(**layers):
    from torch import nn

    return nn.Sequential(OrderedDict(layers))


def refused(message, call, *args, **options):
    """Returns the keywords that the error spells out, as a user would paste them."""
    with pytest.raises(ValueError, match=message) as caught:
        call(*args, **options)
    pattern = r"(names|layouts|allow|skip)=(\{.*?\}|\[.*?\])"
    found = re.findall(pattern, str(caught.value))[::-1]
    return {key: eval(text, {"tlx_optim": tlx_optim}) for key, text in found}
