"""From what the caller gave to checked grids, segments and chunks. Runs on the host, before any launch."""

from collections.abc import Iterator, Sequence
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


class Batch(NamedTuple):
    pixels: Pixels
    segments: Segments

    @property
    def tokens(self) -> int:
        return int(self.segments.cu_seqlens[-1])

    @property
    def size(self) -> int:
        """The tokens that it counts for, in choosing its tiles and its graph."""
        return max(self.tokens, TOKENS_PER_SEGMENT * len(self.segments))


class Path(NamedTuple):
    """What decides which compiled kernels a pass launches."""

    frames: bool
    uint8: bool
    size_class: int


def read_grid(grid_thw: Any, config: VisionConfig) -> np.ndarray:
    """A checked `[items, 3]` int64 copy of a tensor, an array or nested lists."""
    try:
        grid = np.asarray(grid_thw.cpu() if isinstance(grid_thw, Tensor) else grid_thw)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"grid_thw must be integers of shape [items, 3]: {error}") from error
    if grid.ndim and not len(grid):
        return np.zeros((0, 3), np.int64)
    if grid.ndim != 2 or grid.shape[1] != 3:
        raise InputError(f"grid_thw must have shape [items, 3], not {list(grid.shape)}")

    def refuse(faulty: np.ndarray, rule: str) -> None:
        if faulty.any():
            item = int(faulty.reshape(len(grid), -1).any(1).argmax())
            raise InputError(f"grid_thw item {item} is {tuple(grid[item].tolist())}: {rule}")

    if grid.dtype.kind not in "iu":
        rule = f"values must be integers, not {grid.dtype}"
        if grid.dtype.kind == "f":
            refuse(grid != np.floor(grid), rule)
        refuse(np.ones(len(grid), bool), rule)
    refuse((grid < 1) | (grid > MAX_PATCHES), f"values must be from 1 to {MAX_PATCHES}")
    grid = grid.astype(np.int64)
    merge = config.spatial_merge_size
    refuse(grid[:, 1:] % merge, f"height and width must be multiples of {merge}")
    refuse(grid[:, 1] * grid[:, 2] > MAX_PATCHES, f"a frame may have at most {MAX_PATCHES} patches")
    return grid


def _segments(grid: np.ndarray, frames: np.ndarray) -> Segments:
    return Segments(*np.array([grid[:, 1], grid[:, 2], frames]).repeat(grid[:, 0], axis=1))


def read_normalization(normalization: Normalization, config: VisionConfig) -> Normalization:
    mean, std = (tuple(map(float, values)) for values in normalization)
    if not (len(mean) == len(std) == config.in_channels and all(std) and np.isfinite([mean, std]).all()):
        raise InputError(f"{normalization} must have {config.in_channels} finite means and non-zero deviations")
    return Normalization(mean, std)


def from_patches(values: Tensor, grid: np.ndarray, normalization: Normalization | None, config: VisionConfig) -> Batch:
    """The batch for a processor's `pixel_values`."""
    if not isinstance(values, Tensor):
        raise InputError(f"pixel_values must be a torch tensor, not {type(values).__name__}")
    if not len(grid) and not values.numel():
        values = values.reshape(0, config.patch_width)
    if values.dim() != 2 or values.shape[1] != config.patch_width:
        raise InputError(f"pixel_values must have shape [patches, {config.patch_width}], not {list(values.shape)}")
    if normalization is None and not values.is_floating_point():
        raise InputError(f"pixel_values is {values.dtype}: pass normalised floats, or uint8 with a normalization")
    if normalization is not None:
        if values.dtype != torch.uint8:
            raise InputError(f"a normalization applies to uint8 pixel_values, not to {values.dtype}")
        normalization = read_normalization(normalization, config)
    ends = running_total(grid.prod(1))
    if ends[-1] != len(values):
        item = min(int(np.searchsorted(ends[1:], len(values), side="right")), len(grid) - 1)
        where = f"; item {item}, {tuple(grid[item].tolist())}, ends at row {ends[item + 1]}" if len(grid) else ""
        raise InputError(f"grid_thw describes {ends[-1]} patches, but pixel_values has {len(values)} rows{where}")
    return Batch(Pixels(values, normalization), _segments(grid, np.full(len(grid), config.temporal_patch_size)))


def from_frames(
    items: Sequence[Tensor], normalization: Normalization, config: VisionConfig, device: torch.device | None = None
) -> tuple[Batch, np.ndarray]:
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
    shapes = np.array([item.shape[:3] for item in items], np.int64).reshape(-1, 3)
    grid = read_grid(-(-shapes // (depth, size, size)), config)
    sizes, device = [item.numel() for item in items], device or torch.device("cpu")
    data, uploading = torch.empty(sum(sizes), dtype=torch.uint8, device=device), device.type == "cuda"
    for piece, item in zip(data.split_with_sizes(sizes), items, strict=True):
        source = item.contiguous().pin_memory() if uploading and item.is_cpu else item
        piece.view(item.shape).copy_(source, non_blocking=uploading)
    pixels = Pixels(data, read_normalization(normalization, config))
    return Batch(pixels, _segments(grid, np.minimum(shapes[:, 0], depth))), grid


def chunks(batch: Batch, budget: int, config: VisionConfig) -> Iterator[tuple[int, Batch]]:
    """Cut into runs of whole segments of at most `budget` patches, or one longer segment. Yields (first row, run)."""
    if 0 < batch.tokens <= budget:
        yield 0, batch
        return
    pixels, segments = batch
    rows = stored = segments.cu_seqlens
    if pixels.are_frames:
        stored = running_total(segments.lengths * segments.frames) * config.in_channels * config.patch_size**2
    first = 0
    while first < len(segments):
        last = max(first + 1, int(np.searchsorted(rows, rows[first] + budget, side="right")) - 1)
        part = pixels._replace(data=pixels.data[stored[first] : stored[last]])
        yield int(rows[first]), Batch(part, segments[first:last])
        first = last
