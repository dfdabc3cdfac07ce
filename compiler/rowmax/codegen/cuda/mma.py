"""Two `mma.sync.m16n8k16` side by side, fed by `ldmatrix`. The layouts are those of the PTX ISA.

Every operand is four 8x8 matrices, of which lane `4 r + c` holds row r, columns 2 c and 2 c + 1.
"""

from __future__ import annotations

from rowmax.codegen.gpu.layouts import Layout, RowMajor
from rowmax.codegen.gpu.machine import Fragment, Instruction
from rowmax.ir import gpu
from rowmax.ir.memory import Pointer
from rowmax.ir.types import F32, I32, vector
from rowmax.ir.value import Value, from_lanes


class MmaSync(Instruction):
    lanes = 32
    slots = 2
    run = 2
    distances = (1, 2)

    def place(self, lane: Value) -> tuple[Value, Value]:
        return lane // 4, lane % 4

    def key_layout(self, rows: int, columns: int) -> RowMajor:
        return RowMajor(rows, columns, 8)

    def value_layout(self, rows: int, columns: int) -> Layout:
        return RowMajor(rows, columns, 8)

    # Lanes 8 m to 8 m + 7 give ldmatrix the rows of matrix m. Odd matrices are to hold the upper half of k.
    def key_offset(self, layout: RowMajor, lane: Value, *, streamed: bool) -> Value:
        return layout.offset(lane // 16 * 8 + lane % 8, lane & 8)

    def value_offset(self, layout: Layout, lane: Value) -> Value:
        return layout.offset(lane % 16, lane // 16 * 8)

    def load_keys(self, at: Pointer) -> Fragment:
        return _load_matrices(at, "")

    def load_values(self, at: Pointer, layout: Layout) -> Fragment:
        return _load_matrices(at, ".trans")

    def multiply(self, held: Fragment, streamed: Fragment, acc: Fragment) -> Fragment:
        top, bottom = map(self._registers, held)
        name = f"llvm.nvvm.mma.m16n8k16.row.col.{'f32.f32' if self.dtype == 'float16' else 'bf16'}"
        halves = []
        for half, b in enumerate(streamed):
            c = [row[2 * half + i] for row in acc for i in range(2)]
            operands = [top[0], bottom[0], top[1], bottom[1], *self._registers(b), *c]
            halves.append(gpu.call_for_several(name, operands, F32, 4))
        return [from_lanes([d[2 * slot + i] for d in halves for i in range(2)]) for slot in range(2)]

    def _registers(self, bits: Value) -> list[Value]:
        words = gpu.reinterpret(bits, vector("int32", 2))
        return [
            gpu.reinterpret(words[i], vector("float16", 2) if self.dtype == "float16" else I32)
            for i in (0, 1)
        ]


def _load_matrices(at: Pointer, mode: str) -> Fragment:
    words = gpu.call_for_several(f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{mode}.b16", [at.value], I32, 4)
    return [from_lanes(words[:2]), from_lanes(words[2:])]
