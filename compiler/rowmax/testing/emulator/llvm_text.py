"""Reading LLVM's textual IR.

IREE's LLVM is newer than llvmlite's, which therefore cannot parse a dump until it has been rewritten.
"""

import math
import re
import struct
from dataclasses import dataclass
from functools import lru_cache

import ml_dtypes
import numpy as np

from rowmax.testing.emulator.errors import UnsupportedError

__all__ = ["Operand", "element_type", "lanes", "operand", "size_of", "split", "take_type", "without_hints"]

_SCALAR_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
_WORD = r"(?<![-\w.%@$])"
_HINTS = re.compile(
    r"/\*.*?\*/ |, ![a-zA-Z][\w.]* !\d+| #\d+| "
    r"(?:(?:range|captures|dereferenceable(?:_or_null)?|nofpclass|initializes)\((?:[^()]|\([^()]*\))*\)"
    r"|(?:tail|notail|noundef|nonnull|noalias|nofree|inreg|readnone|writeonly|signext|zeroext|returned|fastcc"
    r"|nnan|ninf|nsz|arcp|contract|afn|reassoc|fast|inbounds|nusw|nuw|nsw|exact|disjoint|nneg|samesign)"
    r"(?= ))"
)
_FLOATS = re.compile(
    _WORD + r"(?:(half|bfloat|float|double)\b"
    r"|(f0x[0-9A-F]+|[-+](?:inf|qnan|s?nan\(0x[0-9A-Fa-f]+\))|[-+]?\d+\.\d+(?:e[-+]\d+)?))"
)
_TYPE = re.compile(r"ptr(?: addrspace\(\d+\))?|%?[\w.]+")
_BRACKETS = re.compile(r"[,()\[\]{}<>]")


@dataclass(frozen=True)
class Operand:
    """A typed value. `space` is a pointer's address space, and `align` its stated alignment."""

    type: str
    value: str
    space: int = 0
    align: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.value}"


def without_hints(line: str) -> str:
    """Drop metadata and optimisation hints, and spell floats as llvmlite's LLVM reads them."""
    kind = "double"

    def respell(match: re.Match[str]) -> str:
        nonlocal kind
        if match[1]:
            kind = match[1]
            return kind
        return _float_literal(kind, match[2])

    line = _HINTS.sub("", line)
    return _FLOATS.sub(respell, line) if "float" in line or "half" in line or "double" in line else line


@lru_cache(maxsize=4096)
def _float_literal(kind: str, text: str) -> str:
    dtype = np.dtype({"half": "f2", "bfloat": ml_dtypes.bfloat16, "float": "f4", "double": "f8"}[kind])
    unsigned = np.dtype(f"u{dtype.itemsize}")
    if text.startswith("f0x"):
        bits = int(text[3:], 16)
    elif payload := re.fullmatch(r"([-+])(s?)nan\((\w+)\)", text):
        base = float(payload[1] + ("inf" if payload[2] else "nan"))
        bits = int(np.array(base, dtype).view(unsigned)) | int(payload[3], 16)
    else:
        bits = int(np.array(float(text.replace("qnan", "nan")), dtype).view(unsigned))
    if dtype.itemsize == 2:
        return f"0x{'H' if kind == 'half' else 'R'}{bits:04X}"
    if kind == "float":  # Written as the double of the same value.
        (value,) = struct.unpack("<f", struct.pack("<I", bits))
        special = (bits >> 31) << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        bits = struct.unpack("<Q", struct.pack("<d", value))[0] if math.isfinite(value) else special
    return f"0x{bits:016X}"


def split(text: str) -> list[str]:
    """Split at the commas outside brackets, stopping at a bracket that closes nothing."""
    parts, start, depth, end = [], 0, 0, len(text)
    for match in _BRACKETS.finditer(text):
        if match[0] != ",":
            depth += 1 if match[0] in "([{<" else -1
            if depth < 0:
                end = match.start()
                break
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    last = text[start:end].strip()
    return [*parts, last] if last else parts


def take_type(text: str) -> tuple[str, str]:
    """The type that `text` starts with, and what follows it."""
    if scalar := _TYPE.match(text):
        return scalar[0], text[scalar.end() :].strip()
    depth = 0
    for match in _BRACKETS.finditer(text):
        if match[0] != ",":
            depth += 1 if match[0] in "([{<" else -1
            if depth == 0:
                return text[: match.end()], text[match.end() :].strip()
    raise UnsupportedError(f"expected an LLVM type at `{text}`")


def operand(text: str) -> Operand:
    """Parse `type [attributes] value`."""
    kind, value = take_type(text)
    space = re.search(r" addrspace\((\d+)\)", kind)
    align = re.search(r"\balign (\d+) ", value)
    return Operand(
        kind.replace(space[0], "") if space else kind,
        re.sub(r"^(?:align \d+ |readonly )+", "", value),
        int(space[1]) if space else 0,
        int(align[1]) if align else 1,
    )


def lanes(kind: str) -> int:
    """The length of a vector type; 1 for a scalar."""
    return int(kind[1:].split(" ", 1)[0]) if kind.startswith("<") else 1


def element_type(kind: str) -> str:
    """The element of a vector or an array type; a scalar is its own."""
    return kind[1:-1].split(" x ", 1)[1] if kind[0] in "<[" else kind


@lru_cache(maxsize=1024)
def size_of(kind: str) -> int:
    """The bytes that a load or a store of this type touches."""
    if kind.startswith("["):
        inner = element_type(kind)
        stride = size_of(inner) if inner.startswith("[") else 1 << (size_of(inner) - 1).bit_length()
        return int(kind[1:].split(" ", 1)[0]) * stride
    if scalar := re.fullmatch(r"(?:<\d+ x )?(?:i(\d+)|(half|bfloat|float|double|ptr))>?", kind):
        bits = int(scalar[1]) if scalar[1] else 8 * _SCALAR_BYTES[scalar[2]]
        return (lanes(kind) * bits + 7) // 8
    raise UnsupportedError(f"the emulator cannot keep a value of type `{kind}` in memory")
