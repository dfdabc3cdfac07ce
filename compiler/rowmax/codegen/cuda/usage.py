"""The registers that PTX will need, which only NVIDIA's assembler knows."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from rowmax.codegen.gpu.machine import Usage
from rowmax.errors import CompileError

_SECONDS = 120


def find_ptxas() -> str | None:
    """That of the package nvidia-cuda-nvcc, or else one on PATH."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations or []) if spec else []
    packaged = sorted(path for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    return str(packaged[0]) if packaged else shutil.which("ptxas")


def read_usage(ptx: str, chip: str) -> dict[str, Usage]:
    """By kernel. Empty if there is no ptxas."""
    ptxas = find_ptxas()
    if ptxas is None:
        return {}
    with tempfile.TemporaryDirectory(prefix="rowmax-") as folder:
        source = Path(folder, "kernels.ptx")
        source.write_text(ptx, encoding="utf-8")
        command = [ptxas, "--verbose", f"--gpu-name={chip}", str(source), f"--output-file={os.devnull}"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(f"cannot run {ptxas}: {error}") from None
    if done.returncode:
        raise CompileError(f"{ptxas} cannot assemble the kernel for {chip}:\n{done.stderr.strip()}")
    pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.findall(pattern, done.stderr, re.DOTALL)
    return {name: Usage(int(registers), int(spilled) // 4) for name, spilled, registers in found}
