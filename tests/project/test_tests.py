"""What tests share is in tests/helpers/."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_no_file_imports_a_test_file():
    imports_one = re.compile(r"^\s*(from|import) tests\b.*[. ]test_\w+", re.M)
    assert [path for path in TESTS.rglob("*.py") if imports_one.search(path.read_text())] == []
