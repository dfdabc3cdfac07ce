"""What a kernel takes and returns, and how the sizes of its arguments must agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowmax_runtime import dtypes
from rowmax_runtime.errors import ArgumentError

MAX_AXIS = 2**29  # Kernels add and subtract positions in 32 bits.

Shape = tuple[int, ...]
Sizes = dict[str, int]


@dataclass(frozen=True, slots=True)
class Dim:
    """A size: `times * symbol + plus`, or `plus` alone, or anything if `free`. `broadcast` also allows 1."""

    symbol: str | None = None
    times: int = 1
    plus: int = 0
    broadcast: bool = False
    free: bool = False
    dynamic: bool = True

    @staticmethod
    def parse(text: Any) -> "Dim":
        """From an int, None, a symbol, or a dict with the keys symbol, times, plus and broadcast."""
        if text is None:
            return Dim(free=True)
        if isinstance(text, int):
            return Dim(plus=text, dynamic=False)
        dim = Dim(text) if isinstance(text, str) else Dim(**text)
        if dim.times < 1:
            raise ValueError(f"the size {text} has a factor below 1")
        return dim

    def to_data(self) -> dict[str, Any]:
        """What `parse` reads, for a size with a symbol."""
        return {"symbol": self.symbol, "times": self.times, "plus": self.plus, "broadcast": self.broadcast}

    def value(self, sizes: Sizes) -> int:
        """The size, once the symbols are bound."""
        return self.plus if self.symbol is None else self.times * sizes[self.symbol] + self.plus

    def __str__(self) -> str:
        if self.symbol is None:
            text = "any" if self.free else str(self.plus)
        else:
            factor = f"{self.times}*" if self.times != 1 else ""
            text = f"{factor}{self.symbol}{self.plus:+}" if self.plus else factor + self.symbol
        return f"{text} or 1" if self.broadcast else text


class Parameter:
    """One argument or result."""

    __slots__ = ("broadcast_axes", "dims", "dtype", "dynamic_axes", "name", "rank_is_free", "written")

    def __init__(self, text: Mapping[str, Any]) -> None:
        self.name: str = text["name"]
        self.dtype: np.dtype[Any] = dtypes.named(text["dtype"])
        self.dims = tuple(map(Dim.parse, text["shape"]))
        self.written = bool(text.get("written"))
        self.dynamic_axes = tuple(axis for axis, dim in enumerate(self.dims) if dim.dynamic)
        self.broadcast_axes = tuple(axis for axis, dim in enumerate(self.dims) if dim.broadcast)
        self.rank_is_free = all(dim.broadcast or dim == Dim.parse(1) for dim in self.dims)

    def padded(self, shape: Shape) -> Shape:
        """`shape` at this parameter's rank, with leading ones where broadcasting allows."""
        missing = len(self.dims) - len(shape)
        if missing < 0 or (missing and not self.rank_is_free):
            count = f"at most {len(self.dims)}" if self.rank_is_free else len(self.dims)
            raise ArgumentError(f"{self.name} has shape {shape}; it must have {count} axes, {self.pattern()}")
        return (1,) * missing + shape

    def collapsed(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        """Shape and strides at full rank, in which each axis that is and may be broadcast has size 1."""
        sizes = list(self.padded(shape))
        steps = [0] * (len(sizes) - len(shape)) + list(strides)
        if 0 not in sizes:  # An empty array's strides mean nothing.
            for axis in self.broadcast_axes:
                if steps[axis] == 0 or sizes[axis] == 1:
                    sizes[axis], steps[axis] = 1, 0
        return tuple(sizes), tuple(steps)

    def pattern(self) -> str:
        """The shape in words."""
        return f"[{', '.join(map(str, self.dims))}]"


class Signature:
    """The parsed form of the description that the compiler stores with a kernel."""

    def __init__(self, text: Mapping[str, Any]) -> None:
        self.function: str = text["function"]
        self.direct: str | None = text.get("direct")
        self.joins_team = bool(text.get("joins_team"))
        self.native = bool(text.get("native"))
        self.arguments = tuple(map(Parameter, text["arguments"]))
        self.results = tuple(map(Parameter, text["results"]))
        self.positions = {argument.name: index for index, argument in enumerate(self.arguments)}
        self.written = tuple(index for index, argument in enumerate(self.arguments) if argument.written)
        self.caches: dict[int, int] = {cache["past"]: cache["present"] for cache in text.get("caches", ())}
        """For each argument that a model extends, the result that is its longer form."""
        self.token_axes = {tuple(cache["tokens"]) for cache in text.get("caches", ()) if "tokens" in cache}
        """The arguments and their axes whose sizes are the rows that a call adds to caches."""
        self.work = tuple(map(Dim.parse, text["work"])) if text.get("work") else None
        # A symbol takes its value from its plainest use, so that errors blame the derived one.
        axes = [
            (index, axis, dim)
            for index, argument in enumerate(self.arguments)
            for axis, dim in enumerate(argument.dims)
            if not dim.free
        ]
        self._axes = sorted(axes, key=lambda use: (use[2].broadcast, (use[2].times, use[2].plus) != (1, 0)))
        self._symbols = {dim.symbol for _, _, dim in axes if dim.symbol is not None}
        self.results_are_known = all(self.knows(dim) for result in self.results for dim in result.dims)
        if not all(map(self.knows, self.work or ())) or (self.direct and not self.results_are_known):
            raise ValueError("a size of a result or of the work does not follow from the arguments")

    def knows(self, dim: Dim) -> bool:
        """Whether a size follows from the shapes of the arguments."""
        return not dim.free and (dim.symbol is None or dim.symbol in self._symbols)

    def bind(self, given: Sequence[Shape]) -> Sizes:
        """Check the shapes of the arguments against each other, and return the value of each symbol."""
        shapes = list(given)
        for index, argument in enumerate(self.arguments):
            shape = shapes[index]
            if len(shape) != len(argument.dims):
                shapes[index] = argument.padded(shape)
            if shape and max(shape) > MAX_AXIS:
                raise ArgumentError(f"{argument.name} has shape {shape}; no axis may exceed {MAX_AXIS}")
        sizes: Sizes = {}
        for index, axis, dim in self._axes:
            size, symbol = shapes[index][axis], dim.symbol
            if size == 1 and dim.broadcast:
                continue
            if symbol is None:
                expected = dim.plus
            else:
                if symbol not in sizes:
                    sizes[symbol] = max((size - dim.plus) // dim.times, 0)
                expected = dim.times * sizes[symbol] + dim.plus
            if size != expected:
                raise self._mismatch(shapes, given[index], (index, axis, dim), expected)
        if len(sizes) < len(self._symbols):
            return dict.fromkeys(self._symbols, 1) | sizes
        return sizes

    def result_shapes(self, sizes: Sizes) -> list[Shape]:
        """The shape of each result. Needs `results_are_known`."""
        return [tuple([dim.value(sizes) for dim in result.dims]) for result in self.results]

    def _mismatch(
        self, shapes: list[Shape], shape: Shape, use: tuple[int, int, Dim], expected: int
    ) -> ArgumentError:
        index, axis, dim = use
        argument, size = self.arguments[index], shapes[index][axis]
        problem = f"{argument.name} has shape {shape}; it must be {argument.pattern()}"
        if dim.symbol is None:
            return ArgumentError(problem)
        source, source_axis, source_dim = next(
            (i, a, d)
            for i, a, d in self._axes
            if d.symbol == dim.symbol and not (d.broadcast and shapes[i][a] == 1)
        )
        if (source, source_axis) == (index, axis):
            return ArgumentError(f"{problem}, and no {dim.symbol} makes {dim} equal {size}")
        other, other_size = self.arguments[source].name, shapes[source][source_axis]
        if (dim.times, dim.plus) != (source_dim.times, source_dim.plus) or source == index:
            return ArgumentError(
                f"{problem}: {other} has {source_dim} = {other_size}, so {size} should be {expected}"
            )
        amount = f"{other_size} {dim.symbol}" if dim.symbol.endswith("s") else f"{dim.symbol} {other_size}"
        if (dim.times, dim.plus) != (1, 0):
            amount = f"{other_size} along axis {source_axis}"
        alternative = f", or {argument.name} must have 1" if dim.broadcast else ""
        return ArgumentError(
            f"{other} has {amount} but {argument.name} has {size}; they must match{alternative}"
        )
