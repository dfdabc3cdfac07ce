import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rowmax import cache
from rowmax.errors import ArgumentError

KEY = cache.key("a")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWMAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ROWMAX_CACHE_MB", raising=False)
    cache.forget()
    yield tmp_path / "cache"
    cache.forget()


def from_disk(name, otherwise=b"missed"):
    cache.forget()
    return cache.fetch(name, lambda: otherwise)


def test_parts_of_a_key_do_not_run_together():
    assert cache.key("ab", "c") != cache.key("a", "bc")


def test_an_entry_is_found_in_memory_and_on_disk():
    assert (
        cache.fetch(KEY, lambda: b"first")
        == cache.fetch(KEY, lambda: b"second")
        == from_disk(KEY)
        == b"first"
    )


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:-1] + b"?", lambda d: d[1:]]
)
def test_a_corrupt_entry_is_a_miss_and_is_replaced(folder, damage):
    from_disk(KEY, b"first")
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert from_disk(KEY, b"second") == from_disk(KEY) == b"second"


def test_an_entry_under_another_name_is_a_miss(folder):
    from_disk(KEY, b"first")
    next(folder.iterdir()).rename(folder / f"{cache.key('b')}.entry")
    assert from_disk(cache.key("b")) == b"missed"


def test_a_read_only_folder_still_serves_and_never_fails(monkeypatch):
    from_disk(KEY, b"first")

    def refuse(*arguments, **options):
        raise PermissionError  # File modes would not stop root.

    for owner, name in (Path, "write_bytes"), (Path, "unlink"), (os, "utime"):
        monkeypatch.setattr(owner, name, refuse)
    assert from_disk(KEY) == b"first"
    assert from_disk(cache.key("b"), b"new") == cache.fetch(cache.key("b"), bytes) == b"new"
    assert (cache.clear(), cache.info().entries) == (0, 1)


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    assert from_disk(KEY, b"first") == b"first"
    assert (cache.info().entries, cache.clear(), folder.read_text()) == (0, 0, "mine")


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("ROWMAX_CACHE_MB", "1")
    old, unused, new = map(cache.key, "abc")
    for age, name in enumerate([old, unused]):
        from_disk(name, bytes(400_000))
        os.utime(folder / f"{name}.entry", (age, age))
    from_disk(old)
    from_disk(new, bytes(400_000))
    from_disk(cache.key("too large to keep"), bytes(2 << 20))
    assert {path.stem for path in folder.iterdir()} == {old, new}
    assert 800_000 < cache.info().size <= cache.info().limit == 1 << 20


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("ROWMAX_CACHE_MB", "1GB")
    with pytest.raises(ArgumentError, match="ROWMAX_CACHE_MB is '1GB'"):
        from_disk(KEY)


def test_clearing_removes_only_our_files(folder):
    from_disk(KEY)
    (folder / "notes.entry").write_text("mine")
    assert cache.clear() == 1
    assert [path.name for path in folder.iterdir()] == ["notes.entry"]
    assert cache.fetch(KEY, lambda: b"again") == b"again"


def test_threads_that_miss_together_produce_once():
    start, produced = threading.Barrier(4), []

    def fetch(_):
        start.wait()
        return cache.fetch(KEY, lambda: produced.append(threading.Event().wait(0.05)) or b"value")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, range(4))) == [b"value"] * 4
    assert len(produced) == 1


def test_processes_write_evict_and_clear_one_folder_at_once(folder, monkeypatch):
    monkeypatch.setenv("ROWMAX_CACHE_MB", "1")
    script = """
import sys
from rowmax import cache
print(flush=True)
sys.stdin.read()
for step in range(200):
    value = bytes([step % 9]) * 150_000
    assert cache.fetch(cache.key(str(step % 9)), lambda: value) == value
    cache.clear() if step % 50 == 0 else cache.forget()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", script], **pipes) as second,
    ):
        for process in first, second:
            process.stdout.readline()
        for process in first, second:
            process.stdin.close()
    assert (first.returncode, second.returncode) == (0, 0)
    assert {path.suffix for path in folder.iterdir()} == {".entry"}
