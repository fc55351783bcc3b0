"""A batch's plan as the kernels read it: one int32 buffer, made on the host and uploaded once.

    header        tokens, segments, work entries, 0
    relay flags   zeros, for the Hopper GEMM
    segments      first row, height, width, frames, first pixel       for each segment
    work          first row, length, first entry of the segment       for each tile of queries, longest segment first

Its layout depends only on a `Capacity`, so a CUDA graph can be replayed on any batch that fits. What is needed for each
patch is derived on the device, by `locate`.
"""

import struct
from itertools import chain, repeat
from operator import itemgetter, mul
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedvit.kernels.inputs import Segments, running_total
from fusedvit.kernels.language import span
from fusedvit.kernels.launch import Launcher

HEADER = 4
NUM_TOKENS, NUM_SEGMENTS, NUM_ENTRIES = map(tl.constexpr, range(3))
RELAY_FLAGS = 512  # one for each consumer of each SM
SEGMENT_FIELDS = tl.constexpr(8)  # five, padded so that every section stays 16-byte aligned
WORK_FIELDS = tl.constexpr(4)
BLOCK = 128


class Capacity(NamedTuple):
    tokens: int
    segments: int
    query_rows: int  # in one entry of the work list

    @property
    def entries(self) -> int:
        return self.tokens // self.query_rows + self.segments

    @property
    def sections(self) -> list[int]:
        return [HEADER, RELAY_FLAGS, self.segments * SEGMENT_FIELDS.value, self.entries * WORK_FIELDS.value]


class WorkList(NamedTuple):
    header: Tensor
    entries: Tensor

    @property
    def capacity(self) -> int:
        return self.entries.shape[0] // WORK_FIELDS.value


class Plan(NamedTuple):
    header: Tensor
    relay_flags: Tensor
    segments: Tensor
    work: WorkList

    @classmethod
    def of(cls, buffer: Tensor, capacity: Capacity) -> "Plan":
        header, relay_flags, segments, work = buffer.split_with_sizes(capacity.sections)
        return cls(header, relay_flags, segments, WorkList(header, work))


def pack(segments: Segments, capacity: Capacity, patch_size: int) -> bytearray:
    """The buffer, for segments that fit the capacity, with no Python loop over them."""
    zeros, cu_seqlens = repeat(0), segments.cu_seqlens
    pixels = running_total(segments.stored(patch_size**2))
    table = chain(*zip(cu_seqlens, *segments.shapes, pixels, zeros, zeros, zeros, strict=False))

    longest_first = sorted(zip(cu_seqlens, segments.lengths, strict=False), key=itemgetter(1), reverse=True)
    starts, lengths = zip(*longest_first, strict=True)
    tiles = list(map(len, map(range, zeros, lengths, repeat(capacity.query_rows))))
    first_entries = running_total(tiles)
    work = chain(*map(mul, zip(starts, lengths, first_entries, zeros, strict=False), tiles))

    _, _, table_at, work_at, size = running_total(capacity.sections)
    buffer, header = bytearray(4 * size), [cu_seqlens[-1], len(tiles), first_entries[-1]]
    for at, values in (0, header), (table_at, list(table)), (work_at, list(work)):
        struct.pack_into(f"{len(values)}i", buffer, 4 * at, *values)
    return buffer


@triton.jit
def work_item(work: tl.tensor, index: tl.tensor, HEADS: tl.constexpr, BM: tl.constexpr) -> tuple:
    """Item `index` of entries x heads: its head, its segment's start and length, and its first query there.

    A segment's items go head by head, so those that run together read the same keys from L2.
    """
    entry = work + index // HEADS * WORK_FIELDS
    start, length, first_entry = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    local, tiles = index - first_entry * HEADS, (length + BM - 1) // BM
    return local // tiles, start, length, local % tiles * BM


@triton.jit
def locate(header: tl.tensor, segments: tl.tensor, tokens: tl.tensor, MERGE: tl.constexpr) -> tuple:
    """For each token: its row and column, and its segment's height, width, frames and first pixel."""
    found, remaining = tl.zeros_like(tokens), tl.load(header + NUM_SEGMENTS)
    while remaining > 1:  # bisect for the last segment that starts at or before the token
        half = remaining // 2
        found = tl.where(tl.load(segments + (found + half) * SEGMENT_FIELDS) <= tokens, found + half, found)
        remaining -= half
    segment = segments + found * SEGMENT_FIELDS
    index, height, width = tokens - tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)
    window, inside = index // (MERGE * MERGE), index % (MERGE * MERGE)
    row = window // (width // MERGE) * MERGE + inside // MERGE
    column = window % (width // MERGE) * MERGE + inside % MERGE
    return row, column, height, width, tl.load(segment + 3), tl.load(segment + 4)


@triton.jit(do_not_specialize=["segments", "tokens", "capacity"], do_not_specialize_on_alignment=["cu_seqlens"])
def work_list_kernel(
    cu_seqlens: tl.tensor, header: tl.tensor, work: tl.tensor, segments: tl.int32, tokens: tl.int32, capacity: tl.int32,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    total = segments * 0
    for block in span(0, segments, BLOCK):
        segment = block + tl.arange(0, BLOCK)
        # Nobody has checked these values. Clamped, wrong ones cannot reach outside the tensors.
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + segment, segment < segments, 0), 0), tokens)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + segment + 1, segment < segments, 0), start), tokens)
        tiles = (end - start + ROWS - 1) // ROWS
        first_entry = total + tl.cumsum(tiles, 0) - tiles
        for tile in span(tl.max(tiles)):
            entry, mask = work + (first_entry + tile) * WORK_FIELDS, (tile < tiles) & (first_entry + tile < capacity)
            tl.store(entry, start, mask)
            tl.store(entry + 1, end - start, mask)
            tl.store(entry + 2, first_entry, mask)
        total = tl.minimum(total + tl.sum(tiles), capacity)
    tl.store(header + NUM_ENTRIES, total)


def work_list(cu_seqlens: Tensor, tokens: int, query_rows: int) -> WorkList:
    """From int32 `cu_seqlens` that are on the device, without waiting for it. In segment order."""
    capacity = Capacity(tokens, cu_seqlens.shape[0] - 1, query_rows)
    buffer = torch.empty(HEADER + capacity.sections[-1], dtype=torch.int32, device=cu_seqlens.device)
    work = WorkList(buffer[:HEADER], buffer[HEADER:])
    launcher = Launcher("work_list", work_list_kernel, 1, ROWS=query_rows, BLOCK=BLOCK)
    launcher(cu_seqlens, *work, capacity.segments, tokens, capacity.entries)
    return work
