"""Telling a user who waits for a compile what it is doing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rowmax.errors import ArgumentTypeError

Progress = Callable[[str], object] | bool | None
_QUIET_SECONDS = 10.0


@contextlib.contextmanager
def reporting(progress: Progress) -> Iterator[Callable[[str], object]]:
    """Gives a function to call with each stage. By default only a slow compile is reported, on stderr."""
    if callable(progress) or progress is False:
        yield progress or (lambda stage: None)
        return
    if progress is not None and progress is not True:
        raise ArgumentTypeError(f"progress is {progress!r}; it must be None, True, False or a function")
    stages, start, finished = ["starting"], time.monotonic(), threading.Event()

    def show() -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed stderr is no reason to fail.
            print(f"rowmax: {stages[-1]} ({time.monotonic() - start:.0f} s)", file=sys.stderr, flush=True)

    def begin(stage: str) -> None:
        stages.append(stage)
        if progress:
            show()

    def watch() -> None:
        while not finished.wait(_QUIET_SECONDS):
            show()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield begin
    finally:
        finished.set()
        watcher.join()
