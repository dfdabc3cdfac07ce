"""What the emulator needs to know about a GPU architecture."""

import re
from dataclasses import dataclass

from rowmax.errors import ArgumentError

__all__ = ["Arch"]


@dataclass(frozen=True)
class Arch:
    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"sm_\d{2,3}a?|gfx(?:90a|942|950|11\d\d|120\d)", self.name):
            raise ArgumentError(
                f"arch is {self.name!r}; it must be sm_NN, gfx90a, gfx942, gfx950, gfx11NN or gfx120N"
            )

    @property
    def cuda(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def warp_size(self) -> int:
        """Lanes in a warp or a wave. RDNA is modelled in wave32 only."""
        return 64 if self.name.startswith("gfx9") else 32
