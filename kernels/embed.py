"""The patch embedding as a GEMM that starts the residual stream. Its accumulator starts as the resampled positions.

uint8 pixels are gathered, normalised in fp32 and rounded as they are loaded, so normalised patches never exist. They
reach wgmma in registers, so on Hopper their tile has one stage: pipelined, Triton 3.6 to 3.8 overwrite them too early.
"""

import triton
import triton.language as tl
from torch import Tensor, nn

from fusedvit.kernels import stream
from fusedvit.kernels.gemm import corner, load_strip, matmul, operand, per_column, strip, tiling
from fusedvit.kernels.inputs import Geometry, NormLinear, Pixels
from fusedvit.kernels.language import Value, rounded
from fusedvit.kernels.launch import dense, launch
from fusedvit.kernels.schedule import COLUMN, FRAME_STEP, HEIGHT, PIXEL, PLACE_FIELDS, ROW, WIDTH, Schedule
from fusedvit.kernels.stream import Stream
from fusedvit.kernels.tiles import Tile


@triton.jit
def _normalize(values: tl.tensor, levels: tl.tuple, column: tl.tensor, like: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """`levels` holds each channel's (mean, 1 / deviation). The weight is zero past K, so any finite value will do."""
    mean, scale = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    for channel in tl.static_range(len(levels)):
        here = column // (K // len(levels)) == channel
        mean, scale = tl.where(here, levels[channel][0], mean), tl.where(here, levels[channel][1], scale)
    return rounded((values.to(tl.float32) - mean) * scale, like.dtype.element_ty)


@triton.jit
def _load_byte_rows(source: tl.tuple, k: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    rows, levels, like = source
    return _normalize(load_strip(rows, k, K, BK), levels, k + tl.arange(0, BK)[None, :], like, K)


@triton.jit
def _load_frames(source: tl.tuple, k: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Columns run over (channel, frame, y, x); memory over (frame, y, x, channel)."""
    frames, pixel, line_step, frame_step, size, levels, like = source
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
def _positions(
    table: tl.tensor,
    place: tl.tensor,
    left: tl.tensor,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    """A tile of the position table, resampled bilinearly in fp32."""
    upper, lower, down = _taps(tl.load(place + ROW), tl.load(place + HEIGHT), SIDE)
    near, far, across = _taps(tl.load(place + COLUMN), tl.load(place + WIDTH), SIDE)
    columns = left + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for tap in range(4):  # not unrolled: four tiles in flight would spill
        entry = tl.where(tap < 2, upper, lower) * SIDE + tl.where(tap % 2 == 0, near, far)
        weight = tl.where(tap < 2, 1 - down, down) * tl.where(tap % 2 == 0, 1 - across, across)
        total += tl.load(table + entry[:, None] * N + columns, columns < N, 0.0).to(tl.float32) * weight[:, None]
    return total


@triton.jit
def embed_kernel(
    pixels: Value, levels: Value, weight: Value, bias: tl.tensor, table: tl.tensor, places: tl.tensor,
    x: tl.tensor, handoff: Value, live: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr, SIDE: tl.constexpr, FRAMES_PATCH: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.load(live)
    top, left = corner(N, BM, BN)
    if top < count:
        place = places + tl.minimum(top + tl.arange(0, BM), count - 1) * PLACE_FIELDS
        y = _positions(table, place, left, N, SIDE, BM, BN)
        weights = strip(weight, left, N, K, BN)
        if levels is None:
            y = matmul(load_strip, strip(pixels, top, count, K, BM), weights, y, K, BK)
        elif FRAMES_PATCH is None:
            y = matmul(_load_byte_rows, (strip(pixels, top, count, K, BM), levels, x), weights, y, K, BK)
        else:
            pixel, frame_step = tl.load(place + PIXEL)[:, None], tl.load(place + FRAME_STEP)[:, None]
            line_step = tl.load(place + WIDTH)[:, None] * FRAMES_PATCH
            y = matmul(_load_frames, (pixels, pixel, line_step, frame_step, FRAMES_PATCH, levels, x), weights, y, K, BK)
        stream.write(x, handoff, y + per_column(bias, left, N, BN), top, left, count, N, BM, BN)
    else:
        stream.fold(handoff, count, N, OUTPUTS, BM, BN)


def embed(
    x: Tensor, pixels: Pixels, projection: nn.Conv3d, table: nn.Embedding, reader: NormLinear,
    geometry: Geometry, plan: Schedule, tile: Tile,
) -> Stream:  # fmt: skip
    """Write the embedded patches to `x`, `[rows, hidden]`."""
    weight = projection.weight.flatten(1)
    programs, blocks = tiling(x.shape[0], x.shape[1], tile)
    if pixels.normalization is None:
        source, levels = operand(pixels.data.to(x.dtype), blocks["BM"], tile), None
    else:
        source, levels = (
            dense(pixels.data),
            tuple((mean, 1 / std) for mean, std in zip(*pixels.normalization, strict=True)),
        )
    out, outputs, extra = stream.prepare(Stream(x), reader, tile)
    launch(
        embed_kernel, programs + extra, tile, source, levels, operand(weight, tile.columns, tile),
        dense(projection.bias), dense(table.weight), plan.places, x, out.handoff, plan.live,
        N=weight.shape[0], K=weight.shape[1], OUTPUTS=outputs, SIDE=round(table.weight.shape[0] ** 0.5),
        FRAMES_PATCH=geometry.patch_size if pixels.are_frames else None, **blocks,
    )  # fmt: skip
    return out
