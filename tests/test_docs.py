"""Runs the Python examples of the README and of each page of the manual, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A block after a line `<!-- not run: reason -->` is left out.
EXAMPLE = re.compile(r"(<!-- not run: .+? -->\n)?```python\n((?s:.*?))```")


def examples(page):
    return [code for skipped, code in EXAMPLE.findall(page.read_text(encoding="utf-8")) if not skipped]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, name(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
