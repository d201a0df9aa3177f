"""The Python examples in Markdown pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_source(page):
    """Return the page's `python` blocks as one program, with the page's own line numbers."""
    lines, indent = [], None
    for line in page.read_text(encoding="utf-8").splitlines():
        fence = re.fullmatch(r"(\s*)```(\w*).*", line)
        if fence:
            indent = len(fence[1]) if fence[2] == "python" else None
        lines.append("" if fence or indent is None else line[indent:])
    return "\n".join(lines)
