"""What a compiled kernel uses of its machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rowmax.target import Target

Report = dict[str, Any]


def report_for(target: Target, tilings: Mapping[str, Mapping[str, Any]], dumped: Mapping[str, str]) -> Report:
    return {
        "target": target.name,
        "lanes": target.lanes,
        "registers": target.registers,
        "schedules": dict(tilings),
    }
