"""The device's address space.

Kernels never see a host address. Each allocation sits in the middle of a slot of its own, so that an
access far out of bounds still misses every other allocation. Shared, private and constant memory take the
slots below 2**32, where a 32-bit pointer reaches them. `emu.access` in runtime.ll decodes the same way.
"""

__all__ = [
    "DISPATCH_PACKET",
    "FIRST_BINDING",
    "FIRST_VARIABLE",
    "IMPLICIT_ARGUMENTS",
    "SLOTS",
    "VARIABLE_BYTES",
    "address_of",
    "slot_of",
]

IMPLICIT_ARGUMENTS = 1
DISPATCH_PACKET = 2
FIRST_VARIABLE = 3
FIRST_BINDING = 257
SLOTS = 511
VARIABLE_BYTES = 1 << 23


def address_of(slot: int) -> int:
    return (slot << 24) + (1 << 23) if slot < 256 else ((slot - 256) << 40) + (1 << 39)


def slot_of(address: int) -> int:
    return address >> 24 if address < 1 << 32 else 256 + (address >> 40)
