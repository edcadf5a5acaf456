"""The code in the manual runs, and its links lead somewhere."""

import re
import sys
import types

import pytest

from tests.helpers.manual import ROOT, blocks

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def label(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=label)
def test_the_code_runs(page, tmp_path, monkeypatch):
    # A real file, since some frameworks' compilers read the source of a function.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text("\n".join(blocks(page)))
    module = types.ModuleType(script.stem)
    module.__file__ = str(script)
    monkeypatch.setitem(sys.modules, script.stem, module)
    monkeypatch.chdir(tmp_path)
    exec(compile(script.read_text(), script, "exec"), vars(module))


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
