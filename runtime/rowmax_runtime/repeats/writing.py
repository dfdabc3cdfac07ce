"""Small Python functions that are written for one kind of call, with no loop and no test that it can skip."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

MISS: Any = object()
"""What such a function gives for a call that it cannot make. It has then done nothing."""


class Function:
    """Values never become text. They are closed over, so calls that differ only in them share their code."""

    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def repeated({', '.join(parameters)}):"]
        self._values: list[Any] = []

    def name(self, value: Any) -> str:
        self._values.append(value)
        return f"c{len(self._values) - 1}"

    def line(self, statement: str) -> None:
        self._lines.append(f" {statement}")

    def miss_if(self, condition: str) -> None:
        self.line(f"if {condition}: return MISS")

    def made(self) -> Callable[..., Any]:
        return _maker("\n ".join(self._lines), len(self._values))(*self._values)


@functools.lru_cache(maxsize=512)
def _maker(text: str, values: int) -> Callable[..., Callable[..., Any]]:
    names = ", ".join(f"c{number}" for number in range(values))
    scope = {"MISS": MISS}
    exec(compile(f"def make({names}):\n {text}\n return repeated", "<rowmax>", "exec"), scope)
    return scope["make"]  # type: ignore[no-any-return]
