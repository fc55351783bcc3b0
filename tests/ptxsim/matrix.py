"""ldmatrix, stmatrix, mma and wgmma."""

import functools
import re

import numpy as np

from tests.ptxsim.machine import first
from tests.ptxsim.memory import swizzled
from tests.ptxsim.parse import instruction
from tests.ptxsim.scalar import from_bf16

ELEMENTS = {
    "bf16": lambda raw: from_bf16(raw.view(np.uint16)),
    "f16": lambda raw: raw.view(np.float16).astype(np.float32),
    "s8": lambda raw: raw.view(np.int8).astype(np.int32),
}


@instruction("ldmatrix", "stmatrix")
def _move_matrices(kernel, step):
    storing = step.parts[0] == "stmatrix"
    where, names = step.operands if storing else step.operands[::-1]
    address, count = kernel.address(where, "u32"), len(names)
    registers = [kernel.reader(name, "b32") if storing else kernel.writer(name) for name in names]

    def execute(warp, lanes):
        rows, shared = address(warp)[: 8 * count], warp.program.shared
        words, index = shared.locate(rows, 2, 8)
        shared.touch(rows >> 4, storing)
        index = index.reshape(count, 8, 8)
        index = (index.transpose(0, 2, 1) if "trans" in step.parts else index).reshape(count, 64)
        if storing:
            words[index] = np.stack([read(warp) for read in registers]).view(np.uint16)
        else:
            for write, row in zip(registers, words[index].view(np.uint32), strict=True):
                write(warp, row, lanes)

    return execute


def _fragments(warp, readers):
    return np.array([read(warp) for read in readers])


def _left_operand(words, kind):
    """`[16, K]` from four registers."""
    return ELEMENTS[kind](words.reshape(2, 2, 8, 4).transpose(1, 2, 0, 3).reshape(16, 8).copy())


def _as_registers(product):
    """`[16, N]` in the order of an accumulator's registers."""
    return product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


def _product(a, b):
    """Summed in fp64, so that a row has the same bits wherever it lies."""
    return _as_registers(a.astype(np.float64) @ b.astype(np.float64).T)


@instruction("mma")
def _mma(kernel, step):
    sums, kind = step.parts[-4], step.parts[-3]
    writers = list(map(kernel.writer, step.operands[0]))
    a, b = ([kernel.reader(name, "b32") for name in names] for names in step.operands[1:3])
    c = [kernel.reader(name, sums) for name in step.operands[3]]

    def execute(warp, lanes):
        right = ELEMENTS[kind](_fragments(warp, b).reshape(2, 8, 4).transpose(1, 0, 2).reshape(8, 8).copy())
        start = _fragments(warp, c)
        result = (_product(_left_operand(_fragments(warp, a), kind), right) + start).astype(start.dtype)
        for write, row in zip(writers, result, strict=True):
            write(warp, row, lanes)

    return execute


@functools.cache
def _tile(descriptor, start, rows, transposed):
    """The 16-bit words of rows `start` onwards of a shared operand, as `[rows, 16]` indices; and their chunks."""
    base, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62]
    row, k = start + np.arange(rows)[:, None], np.arange(16)[None, :]
    if transposed and width:
        offsets = 2 * row // width * leading + 2 * row % width + k // 8 * stride + k % 8 * width
    elif transposed:
        offsets = row // 8 * stride + row % 8 * 2 + k // 8 * leading + k % 8 * 16
    elif width:
        offsets = row // 8 * stride + row % 8 * width + 2 * k
    else:
        offsets = row // 8 * stride + row % 8 * 16 + k // 8 * leading + k % 8 * 2
    addresses = swizzled(base + offsets, width)
    return addresses >> 1, np.unique(addresses >> 4)


@instruction("wgmma.mma_async")
def _wgmma(kernel, step):
    """The result is written at once. The shared operands must then stay as they are until the wait."""
    columns, sums, kind = int(re.search(r"m64n(\d+)", step.opcode)[1]), step.parts[-3], step.parts[-1]
    names, a, b, adding, *flags = step.operands
    in_registers, accumulators = isinstance(a, list), [kernel.reader(name, sums) for name in names]
    a = [kernel.reader(name, "b32") for name in a] if in_registers else kernel.reader(a, "u64")
    b, adding = kernel.reader(b, "u64"), kernel.reader(adding, "pred")
    turn_a, turn_b = (["0", "0", *flags[2:]])[-2:]

    def shared(warp, descriptor, start, rows, transposed):
        index, chunks = _tile(first(descriptor(warp), None), start, rows, transposed == "1")
        memory = warp.program.shared
        warp.groups["product"][-1].append(memory.lend(chunks, "wgmma"))
        return ELEMENTS[kind](memory.bytes.view(np.uint16)[index])

    def execute(warp, lanes):
        left = (
            _left_operand(_fragments(warp, a), kind)
            if in_registers
            else shared(warp, a, warp.number % 4 * 16, 16, turn_a)
        )
        result = _product(left, shared(warp, b, 0, columns, turn_b))
        if adding(warp)[0]:
            result += _fragments(warp, accumulators)
        result = np.ascontiguousarray(result, np.float32 if sums == "f32" else np.int32)
        warp.registers[4].update(zip(names, result.view(np.uint32), strict=True))

    return execute
