"""The inner loops of prefill on Arm servers, as llvm-mca models them. Reading them needs no such machine."""

from __future__ import annotations

import os
import re
import shutil
import subprocess

import rowmax
from benchmarks.harness import Bench

KINDS = [
    ("neoverse-n1", "float32", "fmla"),
    ("neoverse-v1", "float32", "fmla"),
    ("neoverse-v2", "float32", "fmla"),
    ("neoverse-v1", "bfloat16", "bfmmla"),
    ("neoverse-v2", "bfloat16", "bfmmla"),
]
_OPERANDS = {"fmla": "v30.4s, v31.s[0]", "bfmmla": "v30.8h, v31.8h"}
_FULL_TILE = 24
"""A loop that sums in fewer registers is that of a tail."""


def run(bench: Bench) -> None:
    if (tool := shutil.which(os.environ.get("LLVM_MCA", "llvm-mca"))) is None:
        print("arm_code: skipped; install LLVM 19 or later, or point LLVM_MCA at its llvm-mca")
        return
    for chip, dtype, product in KINDS:
        if not bench.wants(name := f"{chip} {dtype}"):
            continue
        bench.progress(f"{bench.suite}: {name}")
        peak = _rate(tool, chip, product, [f"{product} v{n}.4s, {_OPERANDS[product]}" for n in range(30)])
        assembly = rowmax.compile(rowmax.AttentionSpec(64, dtype, group=1), f"cpu:{chip}").assembly()
        prefill = re.split(r"^rowmax_\w+:", assembly.partition("\nrowmax_prefill:")[2], flags=re.MULTILINE)[0]
        loops = _inner_loops(prefill)
        # The one tile of a block that also copies V is the only one that does not prefetch.
        tiles = [loop for loop in loops if _sums(loop, product) == _FULL_TILE and _count(loop, "prfm")]
        for what, loop in zip(("scores", "values"), tiles, strict=True):
            share = 100 * _rate(tool, chip, product, loop) / peak
            bench.goal(f"{name}, {what}, share of {peak:.0f} {product} a cycle", share, 85, "%")
        spills = sum(_count(loop, "str") + _count(loop, "stp") for loop in tiles)
        bench.goal(f"{name}, spilled registers", spills, 0, "", at_most=True)


def _inner_loops(assembly: str) -> list[list[str]]:
    """The instructions from a label to the last branch back to it. A pass may skip some of them."""
    labels = {found[1]: found.end() for found in re.finditer(r"^(\.LBB\w+):", assembly, re.MULTILINE)}
    branches = re.finditer(r"^\t\w.*(\.LBB\w+)$", assembly, re.MULTILINE)
    ends = {labels[found[1]]: found.end() for found in branches if labels[found[1]] < found.start()}
    return [
        re.findall(r"^\t(\w.*)", assembly[start:end], re.MULTILINE)
        for start, end in sorted(ends.items())
        if not any(start < other and ends[other] < end for other in ends)
    ]


def _count(loop: list[str], mnemonic: str) -> int:
    return sum(line.split()[0] == mnemonic for line in loop)


def _sums(loop: list[str], product: str) -> int:
    return len({line.split()[1] for line in loop if line.split()[0] == product})


def _rate(tool: str, chip: str, product: str, loop: list[str]) -> float:
    """The products that start in a cycle."""
    command = [tool, "-mtriple=aarch64", f"-mcpu={chip}", "-iterations=100"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return 100 * _count(loop, product) / int(re.findall(r"Total Cycles:\s*(\d+)", report)[0])
