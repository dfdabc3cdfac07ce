"""The examples of the README and the docs run, and their links lead somewhere.

A page's ```python and ```sh blocks run in order, as one script in an empty folder. Fence Python that cannot
run as ```py. A ```sh full block is slow: it runs only with the tests marked `full`. A command that installs
or that runs the tests or the benchmarks never runs. What does not run is held against its program's options.
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from rowmax.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *(?P<fence>`{3,})(?P<language>[^\n`]*)\n(?P<code>.*?)^ *(?P=fence) *$", re.M | re.S)
NEVER_RUN = re.compile(r"^(pip install|tools/(demo|test|bench))\b.*", re.M)
OPTION = r"(?<![\w-])--?[a-z][\w-]*"


def blocks(page):
    """Each block's language and code, and the number of lines before the code."""
    for block in FENCED.finditer(page):
        yield (
            block["language"].strip(),
            textwrap.dedent(block["code"]),
            page.count("\n", 0, block.start("code")),
        )


def script(page, shells=("sh",)):
    """The page with all but its examples blanked out, so that a traceback gives the page's line numbers."""
    text = ""
    for language, code, line in blocks(page):
        if language in shells and (commands := NEVER_RUN.sub("", code).strip()):
            bash = ["bash", "-euxo", "pipefail", "-c", commands]
            code = f"__import__('subprocess').run({bash!r}, check=True)\n"
        elif language != "python":
            continue
        text += "\n" * (line - text.count("\n")) + code
    return text


def run(text, folder):
    (folder / "page.py").write_text(text, "utf-8")
    (folder / "tools").symlink_to(ROOT / "tools")
    settings = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ROWMAX_TUNING_FILE": str(folder / "tuning.json"),
    }
    command = [sys.executable, "page.py"]
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=1800
    )


def read(page):
    return page.read_text("utf-8")


def name(page):
    return str(page.relative_to(ROOT))


def unrun_commands():
    for page in PAGES:
        for language, code, _ in blocks(read(page)):
            for line in code.splitlines():
                if language == "sh full" or (language == "sh" and NEVER_RUN.match(line)):
                    yield line


def test_script_keeps_python_blocks_at_their_lines():
    page = "text\n```python\na = 1\n```\n```py\nno\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert script(page).split("\n") == ["", "", "a = 1", "", "", "", "", "", "", "b = a", ""]


def test_any_command_that_fails_fails_its_page(tmp_path):
    page = "```sh\ntools/test\ntouch made\n```\n```python\nopen('made')\n```\n```sh\nfalse | cat\ntrue\n```\n"
    done = run(script(page), tmp_path)
    assert done.returncode and 'page.py", line 9' in done.stderr


@pytest.mark.quick("README", "api", "gemm", "mlir", "onnx", "runtime", "selected", "semantics")
@pytest.mark.parametrize("page", [page for page in PAGES if script(read(page))], ids=name)
def test_examples_run(page, tmp_path):
    done = run(script(read(page)), tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if "```sh full\n" in read(page)], ids=name)
def test_slow_examples_run(page, tmp_path):
    done = run(script(read(page), ("sh", "sh full")), tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("line", list(unrun_commands()))
def test_a_command_that_does_not_run_has_real_options(line, capsys):
    program, *words = shlex.split(line, comments=True)
    if program == "pip":
        extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
        assert set(re.findall(r"\w+", " ".join(re.findall(r"\.\[(.*?)\]", line)))) <= extras.keys()
        return
    if program.startswith("tools/"):
        assert os.access(ROOT / program, os.X_OK)
    if program in ("rowmax", "tools/demo"):
        with pytest.raises(SystemExit, match="0"):
            sys.exit(main([words[0] if program == "rowmax" else "demo", "--help"]))
        usage = capsys.readouterr().out
    else:
        usage = read(ROOT / {"tools/bench": "tools/benchmarks/__main__.py"}.get(program, program))
    assert set(re.findall(OPTION, " ".join(words))) <= set(re.findall(OPTION, usage))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_no_example_hides_behind_another_fence(page):
    for language, code, line in blocks(read(page)):
        if re.match(r"(ba|z)?sh|console", language) or re.match(r"rowmax(-opt)? [a-z-]+ |tools/|pip ", code):
            assert language in ("sh", "sh full"), f"fence the commands after line {line} as sh"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    links = re.findall(r"\]\((?![a-z]+:)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
