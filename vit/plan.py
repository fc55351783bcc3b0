"""From what the caller gave to checked grids, segments and chunks. Runs on the host, before any launch."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.kernels.inputs import Normalization, Pixels, Segments, running_total
from fusedvit.vit.config import VisionConfig

# 16 times the largest released image. The kernels index a chunk's pixels in 32 bits.
MAX_PATCHES = 1 << 20
# Every segment that a graph has room for costs portable attention an idle program for each head.
TOKENS_PER_SEGMENT = 64
MAX_TOKENS_FOR_SEGMENTS = 8192  # so that their number alone never takes a batch past the largest graph
Grid = Sequence[Sequence[int]]  # each item's temporal slices, height and width


class Batch(NamedTuple):
    pixels: Pixels
    segments: Segments

    @property
    def tokens(self) -> int:
        return self.segments.cu_seqlens[-1]

    @property
    def size(self) -> int:
        """The tokens that it counts for, in choosing its tiles and its graph."""
        return max(self.tokens, min(TOKENS_PER_SEGMENT * len(self.segments), MAX_TOKENS_FOR_SEGMENTS))


class Path(NamedTuple):
    """What decides which compiled kernels a pass launches."""

    frames: bool
    uint8: bool
    size_class: int


def read_grid(grid_thw: Any, config: VisionConfig) -> Grid:
    """A checked copy of an `[items, 3]` tensor, array or nested list."""
    try:
        array = grid_thw if isinstance(grid_thw, Tensor) else np.asarray(grid_thw)
        grid = array.tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"grid_thw must be integers of shape [items, 3]: {error}") from error
    if grid != [] and (array.ndim != 2 or len(grid[0]) != 3):
        raise InputError(f"grid_thw must have shape [items, 3], not {list(array.shape)}")
    merge = config.spatial_merge_size
    if grid and _broken_rule(grid, merge):
        faulty = [number for number, item in enumerate(grid) if _broken_rule([item], merge)]
        number = next((n for n in faulty if any(type(x) is float and x % 1 for x in grid[n])), faulty[0])
        raise InputError(f"grid_thw item {number} is {tuple(grid[number])}: {_broken_rule([grid[number]], merge)}")
    return grid


def _broken_rule(grid: Grid, merge: int) -> str | None:
    counts, heights, widths = zip(*grid, strict=True)
    values = counts + heights + widths
    if others := set(map(type, values)) - {int}:
        return f"values must be integers, not {others.pop().__name__}"
    if min(values) < 1 or max(values) > MAX_PATCHES:
        return f"values must be from 1 to {MAX_PATCHES}"
    if math.gcd(*heights, *widths) % merge:
        return f"height and width must be multiples of {merge}"
    if max(map(mul, heights, widths)) > MAX_PATCHES:
        return f"a frame may have at most {MAX_PATCHES} patches"
    return None


def _segments(grid: Grid, frames: list[int]) -> Segments:
    """One for each temporal slice."""
    counts, heights, widths = zip(*grid, strict=True) if grid else ((), (), ())
    return Segments(*[list(chain(*map(repeat, column, counts))) for column in (heights, widths, frames)])


def read_normalization(normalization: Normalization, config: VisionConfig) -> Normalization:
    mean, std = (tuple(map(float, values)) for values in normalization)
    if not (len(mean) == len(std) == config.in_channels and all(std) and all(map(math.isfinite, mean + std))):
        raise InputError(f"{normalization} must have {config.in_channels} finite means and non-zero deviations")
    return Normalization(mean, std)


def from_patches(values: Tensor, grid: Grid, normalization: Normalization | None, config: VisionConfig) -> Batch:
    """The batch for a processor's `pixel_values`."""
    if not isinstance(values, Tensor):
        raise InputError(f"pixel_values must be a torch tensor, not {type(values).__name__}")
    if not grid and not values.numel():
        values = values.reshape(0, config.patch_width)
    shape = values.shape
    if len(shape) != 2 or shape[1] != config.patch_width:
        raise InputError(f"pixel_values must have shape [patches, {config.patch_width}], not {list(shape)}")
    if normalization is None and not values.is_floating_point():
        raise InputError(f"pixel_values is {values.dtype}: pass normalised floats, or uint8 with a normalization")
    if normalization is not None:
        if values.dtype != torch.uint8:
            raise InputError(f"a normalization applies to uint8 pixel_values, not to {values.dtype}")
        normalization = read_normalization(normalization, config)
    ends = running_total(map(math.prod, grid))
    if ends[-1] != shape[0]:
        item = min(bisect_right(ends, shape[0]), len(grid)) - 1
        where = f"; item {item}, {tuple(grid[item])}, ends at row {ends[item + 1]}" if grid else ""
        raise InputError(f"grid_thw describes {ends[-1]} patches, but pixel_values has {shape[0]} rows{where}")
    return Batch(Pixels(values, normalization), _segments(grid, [config.temporal_patch_size] * len(grid)))


def from_frames(
    items: Sequence[Tensor], normalization: Normalization, config: VisionConfig, device: torch.device | None = None
) -> tuple[Batch, Grid]:
    """The batch and the grid for resized uint8 `[frames, height, width, channels]` items, side by side on `device`.

    The upload does not wait, so a pinned item must stay as it is until the device has read it.
    """
    size, depth = config.patch_size, config.temporal_patch_size
    for number, item in enumerate(items):
        if item.dtype != torch.uint8 or item.dim() != 4 or item.shape[3] != config.in_channels:
            raise InputError(
                f"item {number} is {item.dtype} {list(item.shape)}, not uint8 [frames, height, width, channels]"
            )
        if item.shape[1] % size or item.shape[2] % size or (len(item) > 1 and len(item) % depth):
            raise InputError(
                f"item {number} of shape {list(item.shape)} is not whole {depth} x {size} x {size} patches"
            )
    grid = read_grid([(-(-len(item) // depth), item.shape[1] // size, item.shape[2] // size) for item in items], config)
    sizes, device = [item.numel() for item in items], device or torch.device("cpu")
    data, uploading = torch.empty(sum(sizes), dtype=torch.uint8, device=device), device.type == "cuda"
    for piece, item in zip(data.split_with_sizes(sizes), items, strict=True):
        source = item.contiguous().pin_memory() if uploading and item.is_cpu else item
        piece.view(item.shape).copy_(source, non_blocking=uploading)
    pixels = Pixels(data, read_normalization(normalization, config))
    return Batch(pixels, _segments(grid, [min(len(item), depth) for item in items])), grid


def chunks(batch: Batch, budget: int, config: VisionConfig) -> Iterator[tuple[int, Batch]]:
    """Cut into runs of whole segments of at most `budget` patches, or one longer segment. Yields (first row, run)."""
    if 0 < batch.tokens <= budget:
        yield 0, batch
        return
    pixels, segments = batch
    rows = stored = segments.cu_seqlens
    if pixels.are_frames:
        stored = running_total(segments.stored(config.in_channels * config.patch_size**2))
    first = 0
    while first < len(segments):
        last = max(first + 1, bisect_right(rows, rows[first] + budget) - 1)
        part = pixels._replace(data=pixels.data[stored[first] : stored[last]])
        yield rows[first], Batch(part, segments[first:last])
        first = last
