"""Operations, blocks and values: how they are made, read and replaced."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from iree.compiler import ir

from rowmax.errors import LoweringError
from rowmax.ir.attributes import decode, encode
from rowmax.ir.types import Type
from rowmax.ir.value import Value

_SIGNED = re.compile(r'"rowmax:([\w.]+)"')


class Block:
    def __init__(self, raw: Any) -> None:
        self.raw = raw

    @property
    def arguments(self) -> list[Value]:
        return [Value(argument) for argument in self.raw.arguments]

    @property
    def ops(self) -> list[Op]:
        return [Op(op) for op in self.raw.operations]

    @property
    def yielded(self) -> list[Value]:
        """The operands of the terminator."""
        return Op(self.raw.operations[len(self.raw.operations) - 1]).operands

    def add_argument(self, type: Type) -> Value:
        return Value(self.raw.add_argument(ir.Type.parse(str(type)), ir.Location.current))

    def move_to(self, op: Op) -> None:
        """To the end of its first region."""
        self.raw.append_to(op.raw.regions[0])

    @contextlib.contextmanager
    def build(self, *, at_start: bool = False) -> Iterator[list[Value]]:
        """Add the ops made in this context to the block. Gives the block's arguments."""
        with ir.InsertionPoint.at_block_begin(self.raw) if at_start else ir.InsertionPoint(self.raw):
            yield self.arguments


class Op:
    def __init__(self, raw: Any) -> None:
        self.raw = raw.operation

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and bool(self.raw == other.raw)

    def __hash__(self) -> int:
        return hash(self.raw)

    @property
    def name(self) -> str:
        return str(self.raw.name)

    @property
    def operands(self) -> list[Value]:
        return [Value(operand) for operand in self.raw.operands]

    @property
    def results(self) -> list[Value]:
        return [Value(result) for result in self.raw.results]

    @property
    def result(self) -> Value:
        return Value(self.raw.result)

    @property
    def parent(self) -> Op | None:
        return None if self.raw.parent is None else Op(self.raw.parent)

    @property
    def blocks(self) -> list[Block]:
        return [Block(block) for region in self.raw.regions for block in region.blocks]

    @property
    def body(self) -> Block:
        return Block(self.raw.regions[0].blocks[0])

    def add_block(self, types: Sequence[Type] = (), region: int = 0) -> Block:
        return Block(self.raw.regions[region].blocks.append(*(ir.Type.parse(str(t)) for t in types)))

    def get(self, name: str, default: object = None) -> Any:
        """An attribute as Python data."""
        return decode(self.raw.attributes[name]) if name in self.raw.attributes else default

    def formulas(self, name: str) -> list[str]:
        """The results of an affine map, as text."""
        return [str(result) for result in self.raw.attributes[name].value.results]

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            each.name: each.attr
            for each in map(self.raw.attributes.__getitem__, range(len(self.raw.attributes)))
        }

    def set(self, name: str, value: object) -> None:
        self.raw.attributes[name] = encode(value)

    def set_operand(self, position: int, value: Value) -> None:
        self.raw.operands[position] = value.raw

    def find(self, *names: str) -> list[Op]:
        """The nested ops with one of these names, or all of them, outer ones first."""
        # The bindings turn an exception in the visitor into a RuntimeError. This one runs no Python code, so
        # KeyboardInterrupt cannot arise in it: it is a lookup that keeps its keys.
        visited: dict[Any, Any] = defaultdict(itertools.repeat(ir.WalkResult.ADVANCE).__next__)
        self.raw.walk(visited.__getitem__, ir.WalkOrder.PRE_ORDER)
        return [Op(op) for op in itertools.islice(visited, 1, None) if not names or op.name in names]

    def captures(self) -> list[tuple[Op, int, Value]]:
        """Each use, inside this op's regions, of a value defined outside them: (user, position, value)."""
        nested = [op.raw for op in self.find()]
        inside = {result for op in nested for result in op.results}
        for op in (self.raw, *nested):
            inside.update(a for region in op.regions for block in region.blocks for a in block.arguments)
        return [
            (Op(op), position, Value(operand))
            for op in nested
            for position, operand in enumerate(op.operands)
            if operand not in inside
        ]

    def is_inside(self, ancestor: Op) -> bool:
        parent = self.parent
        return parent is not None and (parent == ancestor or parent.is_inside(ancestor))

    def is_before(self, other: Op) -> bool:
        return bool(self.raw.is_before_in_block(other.raw))

    def is_beside(self, other: Op) -> bool:
        """Whether the two are in one block."""
        return bool(self.raw.block == other.raw.block)

    def ops_until(self, last: Op) -> list[Op]:
        """The ops after this one in its block, up to and including `last`."""
        ops = Block(self.raw.block).ops
        return ops[ops.index(self) + 1 : ops.index(last) + 1]

    def move_before(self, other: Op) -> None:
        self.raw.move_before(other.raw)

    def move_after(self, other: Op) -> None:
        self.raw.move_after(other.raw)

    def detach(self) -> None:
        """Take it out of its block. It lives as long as this object."""
        self.raw.detach_from_parent()

    def attach(self) -> None:
        """Put a detached op at the insertion point."""
        ir.InsertionPoint.current.insert(self.raw)

    def copy(self, operands: Sequence[Value]) -> Op:
        """A copy at the insertion point, with other operands."""
        copy = Op(self.raw.clone(ir.InsertionPoint.current))
        for position, operand in enumerate(operands):
            copy.set_operand(position, operand)
        return copy

    @contextlib.contextmanager
    def before(self) -> Iterator[None]:
        """Put the ops made in this context before this one, with its source location."""
        with ir.InsertionPoint(self.raw), self.raw.location:
            yield

    @property
    def is_used(self) -> bool:
        return any(True for result in self.raw.results for _ in result.uses)

    def erase(self) -> None:
        if self.is_used:
            raise self.error("is still in use and cannot be removed")
        self.raw.erase()

    def replace(self, *values: Value) -> None:
        for old, new in zip(self.results, values, strict=True):
            replace_uses(old, new)
        self.erase()

    @property
    def written_name(self) -> str:
        """That of the op in the source, which passes may have made this one from."""
        signed = _SIGNED.search(str(self.raw.location))
        return signed[1] if signed else self.name

    def sign(self) -> None:
        """Put the op's name in its location, which all that is made from it inherits."""
        if not _SIGNED.search(str(self.raw.location)):
            name = self.get("name") if self.name == "torch.operator" else self.name
            self.raw.location = ir.Location.name(f"rowmax:{name}", self.raw.location)

    @property
    def place(self) -> str:
        return place_of(self.raw.location)

    def error(self, message: str) -> LoweringError:
        """A diagnostic at this op's place in the source."""
        return LoweringError(f"{self.place}error: '{self.written_name}' {message}")


def place_of(location: Any) -> str:
    """What starts a diagnostic at an MLIR location: "file:line:column: ", or nothing if it names no file."""
    place = re.search(r'"([^"]*)":(\d+):(\d+)', str(location))
    return f"{place[1]}:{place[2]}:{place[3]}: " if place else ""


def create(
    name: str,
    operands: Sequence[Value] = (),
    results: Sequence[Type] = (),
    attributes: Mapping[str, object] | None = None,
    regions: int = 0,
) -> Op:
    """Make an op at the insertion point."""
    encoded = {key: encode(value) for key, value in (attributes or {}).items()}
    types = [ir.Type.parse(str(type)) for type in results]
    return Op(ir.Operation.create(name, types, [v.raw for v in operands], encoded, regions=regions))


def producer(value: Value) -> Op | None:
    """The op that gives `value`, or None for a block's argument."""
    owner = value.raw.owner
    return None if isinstance(owner, ir.Block) else Op(owner)


def binder(value: Value) -> Op:
    """The op that gives `value`, or whose block has it as an argument."""
    return producer(value) or Op(value.raw.owner.owner)


def position(value: Value) -> int:
    """Which result or which argument `value` is."""
    if producer(value):
        return int(ir.OpResult(value.raw).result_number)
    return int(ir.BlockArgument(value.raw).arg_number)


def users(value: Value) -> list[Op]:
    return list(dict.fromkeys(Op(use.owner) for use in value.raw.uses))


def replace_uses(old: Value, new: Value) -> None:
    old.raw.replace_all_uses_with(new.raw)


def retype(value: Value, type: Type) -> Value:
    """Change a value's type in place. Gives a wrapper that knows the new one."""
    value.raw.set_type(ir.Type.parse(str(type)))
    return Value(value.raw)


def identity(value: Value) -> Hashable:
    """A key that is equal for all wrappers of one SSA value, while that value lives."""
    key: Hashable = value.raw
    return key


def erase_unused(scope: Op, names: frozenset[str]) -> None:
    """Remove the unused ops of these names or dialects, and those that only they used."""
    for op in reversed(scope.find()):
        if (op.name in names or op.name.partition(".")[0] in names) and op.results and not op.is_used:
            op.erase()
