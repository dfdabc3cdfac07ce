"""The registers that AMD assembly states in its metadata."""

from __future__ import annotations

import re

from rowmax.codegen.gpu.machine import Usage

# A kernel's own fields are sorted, and indented less than those of its arguments.
_KERNEL = re.compile(r"^ {4}\.name: +(\w+).*?\.vgpr_count: +(\d+)\s+\.vgpr_spill_count: +(\d+)", re.M | re.S)


def read_usage(assembly: str) -> dict[str, Usage]:
    """By kernel."""
    return {name: Usage(int(count), int(spills)) for name, count, spills in _KERNEL.findall(assembly)}
