"""Memory intrinsics, and the plain operations that could take the host down."""

from rowmax.testing.emulator.faults import Fault
from rowmax.testing.emulator.intrinsics.helper import Helper, Value, intrinsic
from rowmax.testing.emulator.llvm_text import element_type, lanes, size_of

__all__ = ["BUFFER_SPACE"]

BUFFER_SPACE = 7


def _move(h: Helper, pointer: Value, data: Value, size: int, like: Value, *, write: bool) -> None:
    """Copy between host `data` and the device `pointer`, which has the space and alignment of `like`."""
    if like.space >= BUFFER_SPACE:
        h.call("void", "emu.buffer", pointer, data, f"i64 {size}", f"i1 {int(write)}", "i32 %site")
        return
    host = h.access(pointer, size, min(like.align, size & -size, 16), write=write)
    source, target = (data, host) if write else (host, data)
    h.store(h.load(f"<{size} x i8>", source), target)


def _read(h: Helper, pointer: Value, like: Value) -> Value:
    data = h.scratch(size_of(h.result))
    _move(h, pointer, data, size_of(h.result), like, write=False)
    return h.load(h.result, data)


def _write(h: Helper, value: Value, pointer: Value, like: Value) -> None:
    data = h.scratch(size_of(value.type))
    h.store(value, data)
    _move(h, pointer, data, size_of(value.type), like, write=True)


@intrinsic("load")
def _load(h: Helper) -> Value:
    return _read(h, h.arguments[0], h.arguments[0])


@intrinsic("store")
def _store(h: Helper) -> None:
    value, pointer = h.arguments
    _write(h, value, pointer, pointer)


@intrinsic(r"llvm\.masked\.(load|store|gather|scatter)\..*")
def _masked(h: Helper, kind: str) -> Value:
    write = kind in ("store", "scatter")
    pointer, mask, vector = (*h.arguments[1:], h.arguments[0]) if write else h.arguments
    size = size_of(element_type(vector.type))
    data = h.scratch(size_of(vector.type))
    h.store(vector, data)
    for i in range(lanes(vector.type)):
        with h.when(h.element(mask, i)):
            address = h.at(pointer, i, size) if pointer.type == "ptr" else h.element(pointer, i)
            _move(h, address, h.at(data, i, size), size, pointer, write=write)
    return h.load(vector.type, data)


@intrinsic(r"llvm\.mem(cpy|move|set)\..*")
def _bulk(h: Helper, kind: str) -> None:
    target, source, size, _ = h.arguments
    if max(target.space, source.space) >= BUFFER_SPACE:
        raise h.refuse("on buffer pointers")
    with h.when(h.op("icmp ne", size, 0)):
        host = h.access(target, size, min(target.align, 16), write=True)
        count = h.cast("zext", size, "i64")
        if kind == "set":
            h.call("void", "llvm.memset.p0.i64", host, source, count, "i1 false")
        else:
            origin = h.access(source, size, min(source.align, 16))
            h.call("void", "llvm.memmove.p0.p0.i64", host, origin, count, "i1 false")


@intrinsic(r"llvm\.amdgcn\.make\.buffer\.rsrc\..*", on="gfx")
def _descriptor(h: Helper) -> Value:
    base, stride, size, _ = h.arguments
    # Bit 14 only swizzles the cache; without an index operand the stride below it has no effect.
    if stride.constant is not None and stride.constant & 0x8000:
        raise h.refuse("with swizzled addressing")
    return h.call("ptr", "emu.describe", base, h.cast("zext", size, "i64"), "i32 %site")


@intrinsic(r"llvm\.amdgcn\.raw\.ptr\.buffer\.(load|store)\.(?:v\d+)?(?:i|b?f)\d+", on="gfx")
def _raw_buffer(h: Helper, kind: str) -> Value | None:
    *data, descriptor, offset, scalar_offset, _ = h.arguments
    if scalar_offset.constant != 0:
        raise h.refuse("with a scalar offset")
    pointer = h.at(descriptor, offset)
    if kind == "load":
        return _read(h, pointer, descriptor)
    _write(h, data[0], pointer, descriptor)
    return None


@intrinsic("([us])(div|rem)")
def _divide(h: Helper, sign: str, kind: str) -> Value:
    results = []
    for left, right in zip(*map(h.unpack, h.arguments), strict=True):
        h.require(h.op("icmp ne", right, 0), Fault.DIVISION)
        if sign == "s":
            lowest = -(1 << int(left.type[1:]) - 1)
            h.require(h.op("or", h.op("icmp ne", left, lowest), h.op("icmp ne", right, -1)), Fault.DIVISION)
        results.append(h.op(sign + kind, left, right))
    return h.pack(h.result, results)


@intrinsic(r"llvm\.assume")
def _assume(h: Helper) -> None:
    h.require(h.arguments[0], Fault.ASSUMPTION)


@intrinsic(r"llvm\.(?:debug)?trap")
def _trap(h: Helper) -> None:
    h.require(Value("i1", "false"), Fault.TRAP)
