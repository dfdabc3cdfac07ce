"""The one place where a thread leaves Python for IREE."""

import atexit
import os
import re
import threading
import time
from typing import Any

from rowmax_runtime.errors import ArgumentError, RowmaxError

_running: list[None] = []  # One item for each call. Appending is atomic, unlike adding to a number.
_exiting_thread: int | None = None


def invoke(context: Any, function: Any, inputs: Any, outputs: Any) -> None:
    """Run a function to its end, without the interpreter's lock."""
    _running.append(None)
    try:
        if _exiting_thread is not None and _exiting_thread != threading.get_ident():
            raise SystemExit  # Ends a daemon thread without a word.
        context.invoke(function, inputs, outputs)
    except (IndexError, RuntimeError, ValueError) as error:
        raise _explain(str(error)) from None
    finally:
        _running.pop()


def _explain(text: str) -> Exception:
    if failed := re.search(r"FAILED_PRECONDITION; (.*?)(; while invoking|;\s*\n|;\s*$|$)", text, re.DOTALL):
        return ArgumentError(failed[1])
    if "RESOURCE_EXHAUSTED" in text:
        return MemoryError(f"the kernel ran out of memory: {text}")
    if "INVALID_ARGUMENT" in text:
        return ArgumentError(f"the kernel refused its arguments: {text}")
    return RowmaxError(f"the kernel failed: {text}")


@atexit.register
def _finish_calls() -> None:
    # A daemon thread that came back from IREE while the interpreter shuts down would abort the process.
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while _running:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
