"""The one place where a thread leaves Python for IREE, after it has waited for its share of the cores."""

import atexit
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Collection
from typing import Any

from rowmax_runtime import devices, interrupts
from rowmax_runtime.errors import ArgumentError, RowmaxError

_PATIENCE_SECONDS = 0.05

# Each change to these is one atomic step, so no lock is needed, and KeyboardInterrupt can leave none held.
running: dict[devices.Session, int] = {}
"""The session and the thread of each call, in the order of their arrival."""
_waiting: dict[devices.Session, "queue.SimpleQueue[None]"] = {}
exiting_thread: int | None = None


def invoke(session: devices.Session, inputs: Any, outputs: Any, may_stop: bool) -> None:
    """Run a session's function without the interpreter's lock. It has ended on every thread afterwards.

    Ctrl-C ends it early if it `may_stop`, which suits a long call that changes none of its arguments.
    """
    try:
        running[session] = threading.get_ident()  # Inside, since KeyboardInterrupt may follow any call.
        if len(running) > 1 and devices.is_capped and session.cores:
            _wait(session)
        if exiting_thread is not None and exiting_thread != threading.get_ident():
            raise SystemExit  # Ends a daemon thread without a word.
        if may_stop:
            failure = interrupts.run(session.watch, _attempt, session, inputs, outputs)
        else:
            failure = _attempt(session, inputs, outputs)
    finally:
        running.pop(session, None)
        if _waiting:
            _wake()
    if failure is not None:
        raise _explain(str(failure))


def _admitted(absent: Collection[int | None] = ()) -> list[devices.Session]:
    """The earliest calls, as far as the thread count covers them. Those on the same workers count once."""
    crews: dict[int, int] = {}
    admitted, limit = [], devices.get_num_threads()
    for session, thread in running.copy().items():
        if session.cores and thread not in absent:
            crews[session.crew] = session.cores
            if len(crews) > 1 and sum(crews.values()) > limit:
                break
        admitted.append(session)
    return admitted


def _wait(session: devices.Session) -> None:
    """Until it is this call's turn.

    A signal's handler may run in the middle of the main thread's call, and then wait for this one or be its
    caller. That call uses no core, so it does not count.
    """
    absent: list[int | None] = []
    try:
        bell = _waiting[session] = queue.SimpleQueue()
        while session not in _admitted(absent):
            try:
                bell.get(timeout=_PATIENCE_SECONDS)
                absent = []
            except queue.Empty:
                absent = [threading.main_thread().ident] if _is_main_in_a_handler() else []
    finally:
        _waiting.pop(session, None)


def _is_main_in_a_handler() -> bool:
    main = threading.main_thread().ident or 0
    if main == threading.get_ident():
        return list(running.copy().values()).count(main) > 1
    frame = sys._current_frames().get(main)
    return frame is None or frame.f_code not in (_attempt.__code__, _wait.__code__)


def _wake() -> None:
    for session in _admitted():
        if (bell := _waiting.get(session)) is not None:
            bell.put(None)


def _attempt(session: devices.Session, inputs: Any, outputs: Any) -> Exception | None:
    """IREE's failure is returned, since it means nothing if Ctrl-C caused it."""
    try:
        session.context.invoke(session.function, inputs, outputs)
    except (IndexError, RuntimeError, ValueError) as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # It comes from a signal handler.
            raise
        return error
    return None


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
    global exiting_thread
    exiting_thread = threading.get_ident()
    while running:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
    os.register_at_fork(after_in_child=_waiting.clear)
