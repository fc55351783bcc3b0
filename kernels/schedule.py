"""A batch's plan as the kernels read it: one int32 buffer, made on the host and uploaded once.

    header     patches, segments, 0, 0
    segments   first row, height, width, frames, first pixel       for each segment
    work       first row, length, first entry of the segment       for each tile of queries, longest segment first

Its layout depends only on a `Capacity`, so a CUDA graph can be replayed on any batch that fits. Work entries past the
batch are zero, which attention skips. What is needed for each patch is derived on the device, by `locate`.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedvit.kernels.inputs import Geometry, Segments, running_total
from fusedvit.kernels.launch import cdiv, launch

HEADER = 4
SEGMENT_FIELDS = tl.constexpr(8)  # five, padded so that every section stays 16-byte aligned
WORK_FIELDS = tl.constexpr(4)
# A patch's place. PIXEL is its top left pixel among the frames; FRAME_STEP is the pixels to its next frame, if any.
PLACE_FIELDS = tl.constexpr(6)
ROW, COLUMN, HEIGHT, WIDTH, PIXEL, FRAME_STEP = map(tl.constexpr, range(6))
BLOCK = 128


class Capacity(NamedTuple):
    tokens: int
    segments: int
    work: int

    @classmethod
    def exact(cls, segments: Segments, query_rows: int) -> "Capacity":
        lengths = segments.lengths
        return cls(int(lengths.sum()), len(segments), int((-(-lengths // query_rows)).sum()))

    @classmethod
    def up_to(cls, tokens: int, segments: int, query_rows: int) -> "Capacity":
        return cls(tokens, segments, tokens // query_rows + segments)

    @property
    def sections(self) -> list[int]:
        return [HEADER, self.segments * SEGMENT_FIELDS.value, self.work * WORK_FIELDS.value]


class Schedule(NamedTuple):
    live: Tensor  # the header: its first entry is the number of patches
    work: Tensor
    places: Tensor  # [tokens, PLACE_FIELDS]


def pack(segments: Segments, capacity: Capacity, query_rows: int, patch_size: int) -> np.ndarray:
    """The buffer, with no Python loop over segments."""
    buffer = np.zeros(sum(capacity.sections), np.int32)
    work_start = sum(capacity.sections[:2])
    lengths, bounds = segments.lengths, segments.bounds
    buffer[:2] = bounds[-1], len(segments)

    pixels = running_total(lengths * segments.frames)[:-1] * patch_size**2
    table = buffer[HEADER:work_start].reshape(-1, SEGMENT_FIELDS.value)
    table.T[:5, : len(segments)] = bounds[:-1], segments.height, segments.width, segments.frames, pixels

    order = np.argsort(-lengths, kind="stable")
    tiles = -(-lengths[order] // query_rows)
    entries = np.array([bounds[order], lengths[order], running_total(tiles)[:-1]]).repeat(tiles, axis=1)
    buffer[work_start:].reshape(-1, WORK_FIELDS.value).T[:3, : entries.shape[1]] = entries
    return buffer


@triton.jit
def _last_at_most(
    key: tl.constexpr, table: tl.tensor, count: tl.tensor, wanted: tl.tensor, SCALE: tl.constexpr
) -> tl.tensor:
    """For each wanted value, the last i below `count` with `key(table, i, SCALE) <= wanted`, by bisection."""
    found = tl.zeros_like(wanted)
    remaining = count
    while remaining > 1:
        half = remaining // 2
        found = tl.where(key(table, found + half, SCALE) <= wanted, found + half, found)
        remaining -= half
    return found


@triton.jit
def _first_row(table: tl.tensor, segment: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    return tl.load(table + segment * FIELDS)


@triton.jit
def locate_kernel(
    header: tl.tensor, table: tl.tensor, places: tl.tensor, MERGE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    patch = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = patch < tl.load(header)
    segment = table + _last_at_most(_first_row, table, tl.load(header + 1), patch, SEGMENT_FIELDS) * SEGMENT_FIELDS
    index, height, width = patch - tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)
    window, inside = index // (MERGE * MERGE), index % (MERGE * MERGE)
    row = window // (width // MERGE) * MERGE + inside // MERGE
    column = window % (width // MERGE) * MERGE + inside % MERGE
    place = places + patch * PLACE_FIELDS
    tl.store(place + ROW, row, live)
    tl.store(place + COLUMN, column, live)
    tl.store(place + HEIGHT, height, live)
    tl.store(place + WIDTH, width, live)
    tl.store(place + PIXEL, tl.load(segment + 4) + (row * width * SIZE + column) * SIZE, live)
    tl.store(place + FRAME_STEP, tl.where(tl.load(segment + 3) > 1, height * width * SIZE * SIZE, 0), live)


def locate(buffer: Tensor, capacity: Capacity, geometry: Geometry) -> Schedule:
    """Open an uploaded buffer, and find each patch's place."""
    header, table, work = buffer.split_with_sizes(capacity.sections)
    places = buffer.new_empty((capacity.tokens, PLACE_FIELDS.value))
    programs = cdiv(capacity.tokens, BLOCK)
    launch(locate_kernel, programs, None, header, table, places, geometry.merge, geometry.patch_size, BLOCK)
    return Schedule(header, work, places)


@triton.jit
def _first_entry(bounds: tl.tensor, segment: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Leaves every segment room for its tiles, with no prefix sum."""
    return tl.load(bounds + segment) // ROWS + segment


@triton.jit(do_not_specialize=["segments", "tokens", "entries"], do_not_specialize_on_alignment=["bounds"])
def work_list_kernel(
    bounds: tl.tensor,
    work: tl.tensor,
    segments: tl.int32,
    tokens: tl.int32,
    entries: tl.int32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    segment = _last_at_most(_first_entry, bounds, segments, entry, ROWS)
    first = _first_entry(bounds, segment, ROWS)
    # Nobody has checked these bounds. Clamped, wrong ones cannot reach outside the tensors.
    start = tl.minimum(tl.maximum(tl.load(bounds + segment), 0), tokens)
    length = tl.minimum(tl.maximum(tl.load(bounds + segment + 1), start), tokens) - start
    fields = work + entry * WORK_FIELDS
    tl.store(fields, start, entry < entries)
    tl.store(
        fields + 1,
        tl.where((first <= entry) & (first > entry - (length + ROWS - 1) // ROWS), length, 0),
        entry < entries,
    )
    tl.store(fields + 2, first, entry < entries)


def work_list(cu_seqlens: Tensor, tokens: int, query_rows: int) -> Tensor:
    """The work section from int32 bounds that are on the device, without waiting for it. In segment order."""
    segments = cu_seqlens.shape[0] - 1
    entries = Capacity.up_to(tokens, segments, query_rows).work
    work = torch.empty(entries * WORK_FIELDS.value, dtype=torch.int32, device=cu_seqlens.device)
    launch(work_list_kernel, cdiv(entries, BLOCK), None, cu_seqlens, work, segments, tokens, entries, query_rows, BLOCK)
    return work
