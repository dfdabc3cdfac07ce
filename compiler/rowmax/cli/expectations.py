"""`--verify-diagnostics`: the `expected-error` comments of a test against the diagnostics it got."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rowmax.errors import ArgumentError

_COMMENT = re.compile(
    r"expected-(?P<severity>error|note)(?P<regex>-re)? *(?:@(?P<where>[+-]\d+|above|below|unknown))? *"
    r"\{\{(?P<text>.*)\}\}\s*$"
)
_DIAGNOSTIC = re.compile(r"^(?:.*?:(\d+):\d+: )?(error|note): ", re.MULTILINE)


@dataclass(frozen=True)
class _Expected:
    comment: int
    line: int | None
    severity: str
    text: str
    pattern: re.Pattern[str]


def mismatches(source: str, name: str, diagnostics: str) -> list[str]:
    """A message for each error that `source` does not expect, and for each expectation not met."""
    waiting, problems = _expected(source, name), []
    _, *fields = _DIAGNOSTIC.split(diagnostics)
    if diagnostics and not fields:
        fields = [None, "error", diagnostics]
    for number, severity, message in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        line = int(number or 0) or None
        met = [e for e in waiting if (e.line, e.severity) == (line, severity) and e.pattern.search(message)]
        if met:
            waiting.remove(met[0])
        elif severity == "error":
            problems.append(f"{name}:{line or 0}:1: error: unexpected error: {message.strip()}")
    missed = [
        f'{name}:{e.comment}:1: error: expected {e.severity} "{e.text}" was not produced' for e in waiting
    ]
    return problems + missed


def _expected(source: str, name: str) -> list[_Expected]:
    lines = source.split("\n")
    comments = {number: found for number, line in enumerate(lines, 1) if (found := _COMMENT.search(line))}
    expected = []
    for number, comment in comments.items():
        where, line = comment["where"] or "+0", number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        elif where != "unknown":
            line += int(where)
        pieces = re.split(r"\{\{(.*?)\}\}", comment["text"]) if comment["regex"] else [comment["text"]]
        try:
            pattern = re.compile("".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(pieces)))
        except re.error as error:
            raise ArgumentError(f"{name}:{number}:1: error: invalid regular expression: {error}") from None
        place = None if where == "unknown" else line
        expected.append(_Expected(number, place, comment["severity"], comment["text"], pattern))
    return expected
