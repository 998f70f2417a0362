"""The pages of the manual, the README among them, and their Python examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: .+? -->\n)?```python\n((?s:.*?))```")


def examples(page, *, runnable=True):
    """A block after a line `<!-- not run: reason -->` is not `runnable`."""
    blocks = EXAMPLE.findall(page.read_text(encoding="utf-8"))
    return [code for skipped, code in blocks if not (skipped and runnable)]


def name(page):
    return str(page.relative_to(ROOT))
