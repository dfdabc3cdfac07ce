"""AMD's intrinsics, but for matrix products and fp8. The semantics are those of the CDNA and RDNA ISAs."""

from rowmax.testing.emulator import addresses
from rowmax.testing.emulator.intrinsics.helper import Helper, Value, i32, intrinsic
from rowmax.testing.emulator.intrinsics.nvvm import approximate

__all__: list[str] = []

_AMD = r"llvm\.amdgcn\."


@intrinsic(_AMD + r"(workitem|workgroup)\.id\.([xyz])", on="gfx")
def _position(h: Helper, kind: str, axis: str) -> Value:
    function, first = ("emu.thread", 8) if kind == "workitem" else ("emu.launch", 0)
    return h.call("i32", function, f"i64 {first + 'xyz'.index(axis)}")


@intrinsic(_AMD + r"(wavefrontsize|wave\.id)", on="gfx")
def _wave(h: Helper, kind: str) -> Value:
    return i32(h.arch.warp_size) if kind == "wavefrontsize" else h.call("i32", "emu.thread", "i64 7")


@intrinsic(_AMD + r"(implicitarg|dispatch)\.ptr", on="gfx")
def _launch_record(h: Helper, kind: str) -> Value:
    slot = addresses.IMPLICIT_ARGUMENTS if kind == "implicitarg" else addresses.DISPATCH_PACKET
    return Value("ptr", f"inttoptr (i64 {addresses.address_of(slot)} to ptr)")


@intrinsic(_AMD + r"mbcnt\.(lo|hi)", on="gfx")
def _count_below(h: Helper, half: str) -> Value:
    mask, base = h.arguments
    below = h.op("sub", h.op("shl", Value("i64", "1"), h.cast("zext", h.lane(), "i64")), 1)
    word = h.cast("trunc", h.op("lshr", below, 32 * (half == "hi")), "i32")
    return h.op("add", h.call("i32", "llvm.ctpop", h.op("and", word, mask)), base)


@intrinsic(_AMD + r"s\.barrier", on="gfx")
def _barrier(h: Helper) -> None:
    h.call("void", "emu.barrier", "i32 %site")


@intrinsic(_AMD + r"s\.barrier\.(signal|wait)", on="gfx12")
def _split_barrier(h: Helper, half: str) -> None:
    """Waves meet at the signal in some orders and at the wait in others: code between may rely on neither."""
    if h.literal(h.arguments[0]) != -1:
        raise h.refuse("on a named barrier")
    late = h.load("i64", Value("ptr", "@emu.late"))
    with h.when(h.op("icmp ne" if half == "wait" else "icmp eq", late, 0)):
        h.call("void", "emu.barrier", "i32 %site")


@intrinsic(_AMD + r"wave\.barrier", on="gfx")
def _wave_barrier(h: Helper) -> None:
    h.sync()


@intrinsic(
    _AMD
    + r"(?:sched\.(?:group\.)?barrier|iglp\.opt|s\.(?:setprio|nop|sleep|waitcnt|wait\.(?:ds|load|store)cnt))",
    on="gfx",
)
def _hint(h: Helper) -> None:
    """These only steer the scheduler, or wait for accesses that here finish at once."""


@intrinsic(_AMD + r"ballot\.i(?:32|64)", on="gfx")
def _ballot(h: Helper) -> Value:
    return h.cast("trunc", h.call("i64", "emu.ballot", h.arguments[0], "i32 %site"), h.result)


@intrinsic(_AMD + r"read(first)?lane(?:\.\w+)?", on="gfx")
def _read_lane(h: Helper, first: str | None) -> Value:
    return h.shuffle(h.arguments[0], i32(0) if first else h.arguments[1])


@intrinsic(_AMD + r"ds\.bpermute", on="gfx")
def _backward_permute(h: Helper) -> Value:
    address, value = h.arguments
    return h.shuffle(value, h.op("lshr", address, 2))


@intrinsic(_AMD + r"ds\.swizzle", on="gfx")
def _swizzle(h: Helper) -> Value:
    value, pattern = h.arguments[0], h.literal(h.arguments[1]) & 0xFFFF
    if pattern >= 0xC000:
        raise h.refuse("in its rotate and FFT modes")

    def source(lane: int) -> int:
        if pattern & 0x8000:
            return lane & ~3 | pattern >> 2 * (lane % 4) & 3
        return lane & 32 | ((lane & pattern | pattern >> 5) ^ pattern >> 10) & 31

    return h.shuffle(value, h.by_lane(source))


def _dpp_source(h: Helper, control: int, lane: int) -> int:
    """The lane that `lane` reads, or -1 where the pattern gives it none."""
    row, column, count = lane & ~15, lane & 15, control & 15
    if control < 0x100:
        return lane & ~3 | control >> 2 * (lane % 4) & 3
    if control & ~15 in (0x100, 0x110):
        column += count if control < 0x110 else -count
        return row + column if 0 <= column < 16 else -1
    sources = {0x120 + count: row + (column - count) % 16, 0x140: lane ^ 15, 0x141: lane ^ 7}
    sources[0x150 + count] = row + count
    if h.arch.warp_size == 32:
        sources[0x160 + count] = lane ^ count
    else:
        sources |= {0x130: lane + 1 if lane < 63 else -1, 0x134: (lane + 1) % 64}
        sources |= {0x138: lane - 1, 0x13C: (lane - 1) % 64, 0x142: row - 1, 0x143: 31 if lane > 31 else -1}
    if control not in sources:
        raise h.refuse(f"with control {control:#x} on {h.arch.name}")
    return sources[control]


@intrinsic(_AMD + r"update\.dpp\.\w+", on="gfx")
def _dpp(h: Helper) -> Value:
    old, value = h.arguments[:2]
    control, rows, banks, zero_fill = map(h.literal, h.arguments[2:])
    source = h.by_lane(lambda lane: _dpp_source(h, control, lane))
    enabled = h.by_lane(lambda lane: rows >> lane // 16 & banks >> lane % 16 // 4 & 1)
    fallback = Value(old.type, "zeroinitializer") if zero_fill else old
    moved = h.select(h.op("icmp sge", source, 0), h.shuffle(value, source), fallback)
    return h.select(h.op("icmp ne", enabled, 0), moved, old)


@intrinsic(_AMD + r"permlane(x?)16(?:\.[ivbf]\w+)?", on="gfx1")
def _permute_row(h: Helper, other_row: str) -> Value:
    value, low, high = h.arguments[1:4]
    lane = h.lane()
    selectors = h.select(h.op("icmp eq", h.op("and", lane, 8), 0), low, high)
    column = h.op("and", h.op("lshr", selectors, h.op("mul", h.op("and", lane, 7), 4)), 15)
    row = h.op("xor", h.op("and", lane, 16), 16 if other_row else 0)
    return h.shuffle(value, h.op("or", row, column))


@intrinsic(_AMD + r"permlane(16|32)\.swap", on="gfx950")
def _swap_rows(h: Helper, width: str) -> Value:
    """The odd groups of lanes in the first operand trade places with the even groups in the second."""
    first, second = h.arguments[:2]
    lane = h.lane()
    odd = h.op("icmp ne", h.op("and", lane, int(width)), 0)
    got = h.shuffle(h.select(odd, first, second), h.op("xor", lane, int(width)))
    return h.pack(h.result, [h.select(odd, got, first), h.select(odd, second, got)])


@intrinsic(_AMD + r"ds\.read\.tr(8|16)\.b64\.\w+", on="gfx950")
def _transposing_read(h: Helper, bits: str) -> Value:
    """The 8 bytes of each of 16 lanes, laid end to end, form rows of 16 elements. Each lane gets a column."""
    area, size, count = h.exchange(), int(bits) // 8, 64 // int(bits)
    h.store(h.load("i64", h.access(h.arguments[0], 8, 8)), h.at(area, h.lane(), 8))
    h.sync()
    top = h.at(area, h.by_lane(lambda lane: lane // 16 * 128 + lane % 16 * size))
    column = [h.load(f"i{bits}", h.at(top, 16 * row, size)) for row in range(count)]
    return h.cast("bitcast", h.pack(f"<{count} x i{bits}>", column), h.result)


@intrinsic(_AMD + r"(exp2|log|rcp|rsq|sqrt)\.(f16|f32)", on="gfx")
def _function(h: Helper, name: str, kind: str) -> Value:
    return approximate(h, {"log": "log2", "rsq": "rsqrt"}.get(name, name), flushes=kind == "f32")


@intrinsic(_AMD + r"fmed3\.f(?:16|32)", on="gfx")
def _median(h: Helper) -> Value:
    """With a NaN among the operands the hardware gives the least of the others."""
    a, b, c = h.arguments
    low, high = h.call(a.type, "llvm.minnum", a, b), h.call(a.type, "llvm.maxnum", a, b)
    median = h.call(a.type, "llvm.maxnum", low, h.call(a.type, "llvm.minnum", high, c))
    any_nan = h.op("or", h.op("fcmp uno", a, b), h.op("fcmp uno", c, c))
    return h.select(any_nan, h.call(a.type, "llvm.minnum", low, c), median)


@intrinsic(_AMD + "perm", on="gfx")
def _permute_bytes(h: Helper) -> Value:
    high, low, selectors = h.arguments
    pool = h.unpack(h.cast("bitcast", h.pack("<2 x i32>", [low, high]), "<8 x i8>"))
    signs = [h.op("ashr", byte, 7) for byte in pool[1::2]]
    choices = h.pack("<14 x i8>", [*pool, *signs, Value("i8", "0"), Value("i8", "-1")])
    picked = [
        h.element(choices, h.call("i8", "llvm.umin", selector, "i8 13"))
        for selector in h.unpack(h.cast("bitcast", selectors, "<4 x i8>"))
    ]
    return h.cast("bitcast", h.pack("<4 x i8>", picked), "i32")


@intrinsic(_AMD + r"cvt\.pkrtz", on="gfx")
def _narrow_towards_zero(h: Helper) -> Value:
    halves = []
    for value in h.arguments:
        nearest = h.cast("fptrunc", value, "half")
        sizes = (h.call("float", "llvm.fabs", x) for x in (h.cast("fpext", nearest, "float"), value))
        overshot = h.cast("zext", h.op("fcmp ogt", *sizes), "i16")
        halves.append(h.cast("bitcast", h.op("sub", h.cast("bitcast", nearest, "i16"), overshot), "half"))
    return h.pack(h.result, halves)
