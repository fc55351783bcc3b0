"""rtp-llm's `embedding` and `batched_embedding`, in its layout. Imports nothing of rtp-llm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.vit import plan
from fusedvit.vit.output import VisionOutput
from fusedvit.vit.tower import Tower


class ImageEmbedding:
    """Serves what rtp-llm's preprocessing makes: `(pixel_values, grid_thw)` of one image or video."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower

    def embedding(self, data: Sequence[Any], **_: Any) -> tuple[Tensor, ...]:
        """`(embeds [n, out], position_ids [n, 3], deepstack [taps * n * out])`. Without taps, the first two."""
        return self.batched_embedding([data])[0]

    @torch.inference_mode()
    def batched_embedding(
        self, data_list: Sequence[Sequence[Any]], mm_types: Any = None, **_: Any
    ) -> list[tuple[Tensor, ...]]:
        """One `embedding` per input, from one pass. Images and videos may mix, so `mm_types` is not read."""
        if not data_list:
            return []
        grids = [self._grid(number, *data[:2]) for number, data in enumerate(data_list)]
        pixels = [data[0].to(self.tower.device, self.tower.dtype) for data in data_list]
        output = self.tower(torch.cat(pixels) if len(pixels) > 1 else pixels[0], grids)
        return [self._lay_out(item) for item in output.split()]

    def _grid(self, number: int, pixels: Tensor, grid_thw: Any) -> Sequence[int]:
        """Check each input alone: once they are joined, one that is too long could hide one that is too short."""
        try:
            grid = plan.read_grid(grid_thw, self.tower.config)
            plan.from_patches(pixels, grid, None, self.tower.config)
        except InputError as error:
            raise InputError(f"input {number}: {error}") from error
        if len(grid) != 1:
            raise InputError(f"input {number} has {len(grid)} grids, but an input is one image or video")
        return grid[0]

    def _lay_out(self, item: VisionOutput) -> tuple[Tensor, ...]:
        (frames, height, width), merge = item.grid_thw[0].tolist(), self.tower.config.spatial_merge_size
        places = rearrange(
            np.indices((frames, height // merge, width // merge), np.int32), "axis t h w -> (t h w) axis"
        )
        positions = torch.from_numpy(np.ascontiguousarray(places)).to(self.tower.device, non_blocking=True)
        # Copies, since rtp-llm caches each result: a view would keep the whole batch alive.
        embeds = item.pooler_output.clone(memory_format=torch.contiguous_format)
        return (embeds, positions, torch.stack(item.deepstack_features).flatten()) if item.taps else (embeds, positions)
