"""A kernel's public function: its named arguments, their symbolic shapes, and the checks on them.

The description is stored on the function, for `rowmax_runtime` to check calls against. The sizes are
also checked by the function itself, so that any IREE runtime refuses a call that would read out of bounds.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from rowmax.ir import tensors
from rowmax.ir.types import Type, tensor
from rowmax.ir.value import Integer, Value

SIGNATURE = "rowmax.signature"


@dataclass(frozen=True)
class Dim:
    """The size `times * symbol + plus`, or with `broadcast` also 1."""

    symbol: str
    times: int = 1
    plus: int = 0
    broadcast: bool = False


Size = int | str | Dim
"""A fixed size, a symbol, or a function of a symbol."""


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    shape: Sequence[Size]
    written: bool = False

    @property
    def type(self) -> Type:
        return tensor(self.dtype, tuple(size if isinstance(size, int) else None for size in self.shape))


class Call:
    """The arguments of a function that is being built, and what it returns."""

    def __init__(self, operands: Sequence[Operand], values: Sequence[Value]) -> None:
        self.arguments = {operand.name: value for operand, value in zip(operands, values, strict=True)}
        self.results: list[Value] = []
        """The results, and after them the new values of the written arguments."""
        self._symbols: dict[str, Value] = {}
        axes = [
            (operand.name, axis, Dim(size) if isinstance(size, str) else size)
            for operand in operands
            for axis, size in enumerate(operand.shape)
            if not isinstance(size, int)
        ]
        for name, axis, dim in sorted(axes, key=lambda entry: (entry[2].broadcast, entry[2].times != 1)):
            self._bind(name, axis, dim)

    def __getitem__(self, name: str) -> Value:
        return self.arguments[name]

    def size(self, size: Size) -> Integer:
        if isinstance(size, int):
            return size
        dim = Dim(size) if isinstance(size, str) else size
        return self._symbols[dim.symbol] * dim.times + dim.plus

    def _bind(self, name: str, axis: int, dim: Dim) -> None:
        actual = tensors.index(tensors.size(self[name], axis))
        if dim.symbol not in self._symbols:
            self._symbols[dim.symbol] = (actual + -dim.plus) // dim.times
            if dim.times == 1 and dim.plus <= 0:
                return
        fits = actual.eq(self.size(dim)) & (actual >= dim.plus)
        message = f"axis {axis} of {name} does not match the {dim.symbol} of the other arguments"
        tensors.require(fits | actual.eq(1) if dim.broadcast else fits, message)


def to_json(
    arguments: Sequence[Operand],
    results: Sequence[Operand],
    checks: Sequence[Mapping[str, object]],
    work: Sequence[Size],
) -> str:
    """A description in the form that the runtime reads."""
    description = {"arguments": arguments, "results": results, "checks": checks, "work": work}
    return json.dumps(description, default=asdict)


@contextlib.contextmanager
def entry(
    arguments: Sequence[Operand],
    results: Sequence[Operand],
    *,
    checks: Sequence[Mapping[str, object]] = (),
    work: Sequence[Size] = (),
) -> Iterator[Call]:
    """Build the function `main`. The product of `work` estimates its multiply-adds."""
    attributes: dict[str, object] = {SIGNATURE: to_json(arguments, results, checks, work)}
    with tensors.function("main", [operand.type for operand in arguments], attributes) as (values, returned):
        call = Call(arguments, values)
        yield call
        returned.extend(call.results)
