import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rowmax
from rowmax import cache, files, target
from rowmax.cli import main
from rowmax.errors import ArgumentError

ROWMAX = Path(sysconfig.get_path("scripts")) / "rowmax"


def test_help_and_version(cli):
    assert cli("--version") == f"rowmax {rowmax.__version__}\n"
    for command in main.COMMANDS:
        assert command in cli("")
        assert cli(f"{command} --help").startswith(f"usage: rowmax {command}")
    cli.refuses("compiel", "invalid choice", status=2)
    cli.refuses("compile --window 3", "LEFT,RIGHT", status=2)


def test_targets(cli):
    assert [line.split()[0] for line in cli("targets").split("\n\n")[0].splitlines()] == list(
        dict(target.listing())
    )
    assert "cpu:neoverse-v2" in cli("targets --all").split()


def test_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWMAX_CACHE_DIR", str(tmp_path))
    Path("notes.txt").write_text("mine")
    cache.fetch(cache.key(str(tmp_path)), lambda: b"kernel")
    assert "entries  1" in cli("cache") and str(tmp_path) in cli("cache info")
    assert "removed 1" in cli("cache clear")
    assert os.listdir() == ["notes.txt"]


def test_demo_fails_if_a_result_is_wrong(cli, monkeypatch):
    right = rowmax.attention
    monkeypatch.setattr(rowmax, "attention", lambda *arrays, **options: right(*arrays, **options) + 1e-3)
    cli.refuses("demo --length 40", "differs from the reference")


def test_ctrl_c_is_quiet(cli):
    Path("slow.py").write_text("raise KeyboardInterrupt")  # A background job ignores the signal itself.
    assert cli.run("compile --head-dim 8 --mask-mod slow.py:f -o a.vmfb") == (130, "", "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run([ROWMAX, "cache"], stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_files_are_replaced_together_or_not_at_all(tmp_path):
    kept, link = tmp_path / "kept", tmp_path / "link"
    kept.write_bytes(b"old")
    kept.chmod(0o600)
    link.symlink_to(kept)
    with pytest.raises(ArgumentError, match="cannot write"):
        files.write_together({str(link): b"new", str(tmp_path / "no" / "file"): b"new"})
    assert kept.read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2
    files.write_atomically(link, b"new")
    assert kept.read_bytes() == b"new" and link.is_symlink() and kept.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("locked", "message"), [("kept", "it is read-only"), (".", "folder .* is read-only")]
)
def test_what_is_read_only_is_refused_before_any_work(cli, monkeypatch, locked, message):
    Path("kept").write_bytes(b"old")
    # Modes do not bind root, which CI may run as.
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.samefile(path, locked))
    with pytest.raises(ArgumentError, match=message):
        files.write_atomically("kept", b"new")
    cli.refuses("compile missing.mlir -o kept", "is read-only")
    assert Path("kept").read_bytes() == b"old"


@pytest.mark.parametrize(("path", "message"), [("new/", "it is a folder"), ("", "is empty"), ("a\0", "null")])
def test_a_path_that_names_no_file(cli, path, message):
    with pytest.raises(ArgumentError, match=message):
        files.write_atomically(path, b"new")
    assert os.listdir() == []
