"""Types as plain data. Elements go by their NumPy names."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

_SPELLING = {
    "bool": "i1",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e4m3fnuz": "f8E4M3FNUZ",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}
_NAMES = {spelling: name for name, spelling in _SPELLING.items()}
_SHAPED = re.compile(r"(vector|tensor)<((?:(?:\d+|\?)x)*)(.+)>")

ELEMENTS = frozenset(_SPELLING) - {"float64"}
"""What a kernel can keep in memory."""

Shape = tuple[int | None, ...]


def itemsize(dtype: str) -> int:
    """Bytes per element in memory."""
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Type:
    """A scalar, vector or tensor type. Any other type is a scalar whose `dtype` is its MLIR spelling."""

    dtype: str
    shape: Shape = ()
    container: str = ""

    def __str__(self) -> str:
        element = _SPELLING.get(self.dtype, self.dtype)
        if not self.container:
            return element
        sizes = "".join(f"{'?' if size is None else size}x" for size in self.shape)
        return f"{self.container}<{sizes}{element}>"

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> Type:
        match = _SHAPED.fullmatch(text)
        if not match:
            return Type(_NAMES.get(text, text))
        shape = tuple(None if size == "?" else int(size) for size in match[2].split("x")[:-1])
        return Type(_NAMES.get(match[3], match[3]), shape, match[1])

    def of(self, dtype: str) -> Type:
        """The same shape with other elements."""
        return Type(dtype, self.shape, self.container)

    @property
    def is_tensor(self) -> bool:
        return self.container == "tensor"

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


def vector(dtype: str, lanes: int) -> Type:
    """A vector, or with no lanes a scalar."""
    return Type(dtype, (lanes,), "vector") if lanes else Type(dtype)


def tensor(dtype: str, shape: Shape) -> Type:
    return Type(dtype, tuple(shape), "tensor")


BOOL, I32, I64, F32, INDEX = map(Type, ("bool", "int32", "int64", "float32", "index"))
