"""The instruction that a tiling multiplies with."""

from __future__ import annotations

from collections.abc import Collection

from rowmax.codegen.cpu.attention.neon import Lanes, Matrices
from rowmax.codegen.cpu.attention.words import Floats, Pairs
from rowmax.schedule import Tiling

X86_BF16, ARM_BF16 = "avx512bf16", "bf16"


def words_of(tiling: Tiling, features: Collection[str] = ()) -> Floats:
    """An instruction that is not among a CPU's `features` is spelled out."""
    if tiling.options.get("neon"):
        return Matrices(ARM_BF16 in features) if tiling.options.get("pairs") else Lanes()
    return Pairs(X86_BF16 in features) if tiling.options.get("pairs") else Floats()
