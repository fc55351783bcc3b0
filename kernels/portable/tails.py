"""Copies of a caller's tails of 8 channels, padded with ones so that they carry. See `heads.py`."""

import triton
import triton.language as tl

from fusedvit.kernels.heads import MIN_DOT, Heads
from fusedvit.kernels.language import rounded
from fusedvit.kernels.launch import Launcher, cdiv

BLOCK = 128


@triton.jit(do_not_specialize=["tokens", "rows"])
def tails_kernel(
    sources: tl.tuple, out: tl.tensor, tokens: tl.int32, rows: tl.int32, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    head, token = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, 8)[None, :]
    for i in tl.static_range(len(sources)):
        pointer, head_stride, token_stride, unit = sources[i]
        offsets = (head.to(tl.int64) * head_stride + token.to(tl.int64) * token_stride) * unit + channel
        values = tl.load(pointer + offsets, token < tokens)
        target = out + ((i * HEADS + head).to(tl.int64) * rows + token) * 16 + channel
        tl.store(target, values, token < tokens)
        tl.store(target + 8, rounded(tl.full((BLOCK, 8), 1.0, tl.float32), values.dtype), token < tokens)


def with_ones(parts: list[Heads]) -> list[Heads]:
    tails = [part.tail for part in parts if part.tail is not None]
    heads, tokens, _ = tails[0].shape
    rows = cdiv(tokens, 16) * 16  # Triton compiles anew when a stride stops being a multiple of 16
    out = tails[0].new_empty((len(tails), heads, rows, MIN_DOT))
    # Triton knows only of multiples of 16. Unless it sees the unit, a stride of 72 makes the loads scalar.
    units = [1 if x.stride(0) % 8 or x.stride(1) % 8 else 8 for x in tails]
    sources = tuple((x, x.stride(0) // u, x.stride(1) // u, tl.constexpr(u)) for x, u in zip(tails, units, strict=True))
    Launcher("tails", tails_kernel, cdiv(tokens, BLOCK) * heads, HEADS=heads, BLOCK=BLOCK)(sources, out, tokens, rows)
    return [Heads(part.main, tail) for part, tail in zip(parts, out, strict=True)]
