"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page):
    """Blocks marked `python` run, in order. Those marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
