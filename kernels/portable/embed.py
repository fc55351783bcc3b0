"""What the patch embedding's GEMM loads: pixels, and the resampled positions that its accumulator starts from.

uint8 pixels are gathered, normalised in fp32 and rounded as they are loaded, so normalised patches never exist. They
reach wgmma in registers, so on Hopper their tile has one stage: pipelined, Triton 3.6 to 3.8 overwrite them too early.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedvit.kernels.language import rounded
from fusedvit.kernels.portable.tiles import load_strip
from fusedvit.kernels.schedule import COLUMN, FRAME_STEP, HEIGHT, PIXEL, ROW, WIDTH


class Layout(NamedTuple):
    side: int  # of the position table
    frames_patch: int | None  # the patch size, if pixels come as frames


@triton.jit
def _normalize(values: tl.tensor, levels: tl.tuple, column: tl.tensor, like: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """`levels` holds each channel's (mean, 1 / deviation). The weight is zero past K, so any finite value will do."""
    mean, scale = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for channel in tl.static_range(len(levels)):
        here = column // (K // len(levels)) == channel
        mean, scale = tl.where(here, levels[channel][0], mean), tl.where(here, levels[channel][1], scale)
    return rounded((values.to(tl.float32) - mean) * scale, like.dtype.element_ty)


@triton.jit
def load_byte_rows(source: tl.tuple, k: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    rows, levels, like = source
    return _normalize(load_strip(rows, k, K, BK), levels, k + tl.arange(0, BK)[None, :], like, K)


@triton.jit
def frame_source(frames: tl.tensor, position: tl.tensor, SIZE: tl.constexpr) -> tuple:
    """Where each patch's pixels are, for `load_frames`."""
    pixel, frame_step = tl.load(position + PIXEL)[:, None], tl.load(position + FRAME_STEP)[:, None]
    return frames, pixel, tl.load(position + WIDTH)[:, None] * SIZE, frame_step


@triton.jit
def load_frames(source: tl.tuple, k: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Columns run over (channel, frame, y, x); memory over (frame, y, x, channel)."""
    patches, size, levels, like = source
    frames, pixel, line_step, frame_step = patches
    PLANE: tl.constexpr = K // len(levels)
    column = (k + tl.arange(0, BK)[None, :]) % K
    pixel += column % PLANE // (size * size) * frame_step + column // size % size * line_step + column % size
    return _normalize(tl.load(frames + (pixel * len(levels) + column // PLANE)), levels, column, like, K)


@triton.jit
def _taps(index: tl.tensor, size: tl.tensor, SIDE: tl.constexpr) -> tuple:
    """Along one axis, corners aligned: the two table entries around `index`, and the second one's weight."""
    source = tl.div_rn((index * (SIDE - 1)).to(tl.float32), tl.maximum(size - 1, 1).to(tl.float32))
    low = source.to(tl.int32)
    return low, tl.minimum(low + 1, SIDE - 1), source - low


@triton.jit
def position_embeddings(
    table: tl.tensor, position: tl.tensor, off_n: tl.tensor,
    N: tl.constexpr, SIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the position table, resampled bilinearly in fp32."""
    upper, lower, down = _taps(tl.load(position + ROW), tl.load(position + HEIGHT), SIDE)
    near, far, across = _taps(tl.load(position + COLUMN), tl.load(position + WIDTH), SIDE)
    columns = off_n + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for tap in range(4):  # not unrolled: four tiles in flight would spill
        entry = tl.where(tap < 2, upper, lower) * SIDE + tl.where(tap % 2 == 0, near, far)
        weight = tl.where(tap < 2, 1 - down, down) * tl.where(tap % 2 == 0, 1 - across, across)
        total += tl.load(table + entry[:, None] * N + columns, columns < N, 0.0).to(tl.float32) * weight[:, None]
    return total
