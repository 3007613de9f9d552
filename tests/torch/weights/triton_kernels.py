"""These kernels read and write in various ways. As a program, this saves their IR in a folder."""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(a, b, c, size):
    rows, inner = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 32)
    columns, total = tl.program_id(1) * 32 + inner, tl.zeros((32, 32), tl.float32)
    left, right = a + rows[:, None] * size + inner, b + inner[:, None] * size + columns
    for _ in range(0, size, 32):
        total += tl.dot(tl.load(left), tl.load(right))
        left += 32
        right += 32 * size
    tl.store(c + rows[:, None] * size + columns, total)


@triton.jit
def accumulate(x, total):
    at = tl.arange(0, 32)
    tl.store(total + at, tl.load(total + at) + tl.load(x + at))


@triton.jit
def either(flag, one, other):
    tl.store(tl.where(tl.load(flag) > 0, one, other), 1)


@triton.jit
def atomic(x, total):
    tl.atomic_add(total, tl.sum(tl.load(x + tl.arange(0, 32))))


@triton.jit
def in_a_loop(x, y, size):
    for _ in range(size):
        tl.store(y, tl.load(x))
        x, y = y + 1, x + 1


@triton.jit
def through_a_table(x, table):
    address = tl.load(table.to(tl.pointer_type(tl.int64)))
    tl.store(address.to(tl.pointer_type(tl.float32)), tl.load(x))


@triton.jit
def leak(x, table):
    tl.store(table.to(tl.pointer_type(tl.int64)), x.to(tl.int64))


if __name__ == "__main__":
    for kernel in (matmul, accumulate, either, atomic, in_a_loop, through_a_table, leak):
        types = {name: "i32" if name == "size" else "*fp32" for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, types)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        Path(sys.argv[1], kernel.__name__).write_text(compiled.asm["ttir"])
