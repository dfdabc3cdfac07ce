"""The Python examples of the README and the docs run, and their links lead somewhere.

A page's ```python blocks run in order, as one script in an empty folder. Fence one that cannot run as ```py.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *(?P<fence>`{3,})(?P<language>[^\n`]*)\n(?P<code>.*?)^ *(?P=fence) *$", re.M | re.S)


def script(markdown):
    """The page with all but its Python blanked out, so that a traceback gives the page's line numbers."""
    text = ""
    for block in FENCED.finditer(markdown):
        if block["language"].strip() == "python":
            text += "\n" * (markdown.count("\n", 0, block.start("code")) - text.count("\n"))
            text += textwrap.dedent(block["code"])
    return text


def name(page):
    return str(page.relative_to(ROOT))


def test_script_keeps_python_blocks_at_their_lines():
    page = "text\n```python\na = 1\n```\n```py\nno\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert script(page).split("\n") == ["", "", "a = 1", "", "", "", "", "", "", "b = a", ""]


@pytest.mark.parametrize("page", [page for page in PAGES if script(page.read_text("utf-8"))], ids=name)
def test_examples_run(page, tmp_path):
    path = tmp_path / f"{page.name}.py"
    path.write_text(script(page.read_text("utf-8")), "utf-8")
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text("utf-8")))
    links = re.findall(r"\]\((?![a-z]+:)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
