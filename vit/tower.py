"""The model as a callable encoder."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fusedvit.kernels.inputs import Normalization, Pixels
from fusedvit.vit import plan
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.model import VisionModel
from fusedvit.vit.options import Options
from fusedvit.vit.output import VisionOutput
from fusedvit.vit.runtime import Runtime


class Tower(VisionModel):
    """Patches or frames in, embeddings out. Keyword arguments are the fields of `Options`."""

    def __init__(self, config: VisionConfig, **options: Any) -> None:
        super().__init__(config)
        self.runtime = Runtime(Options(**options))
        self.register_load_state_dict_post_hook(_weights_loaded)

    @property
    def device(self) -> torch.device:
        return self.pos_embed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.pos_embed.weight.dtype

    @property
    def backend(self) -> str:
        """The backend that serves a call made now: "triton" or "torch"."""
        return self.runtime.choose(self).name

    def forward(self, pixel_values: Tensor, grid_thw: Any, normalization: Normalization | None = None) -> VisionOutput:
        """Encode what the Hugging Face processor produces. uint8 patches need a `normalization`.

        Keep `grid_thw` on the CPU: reading it from a GPU waits for that GPU.
        """
        if torch.compiler.is_dynamo_compiling():  # the plan and the launches are ours: go around them
            return torch.compiler.disable(Tower.forward)(self, pixel_values, grid_thw, normalization)
        grid = plan.read_grid(grid_thw, self.config)
        return self._encode(plan.from_patches(pixel_values, grid, normalization, self.config), grid)

    def forward_frames(self, items: Sequence[Tensor], normalization: Normalization) -> VisionOutput:
        """Encode resized uint8 `[frames, height, width, channels]` items. An item of one frame is a still."""
        return self._encode(*plan.from_frames(items, normalization, self.config, self.device))

    def warmup(self, normalization: Normalization | None = None) -> Self:
        """Compile, check and capture all that later calls need. With a `normalization`, for uint8 patches too."""
        uint8 = [Pixels.form(plan.read_normalization(normalization, self.config))] if normalization else []
        self.runtime.warmup(self, [*self._pixel_forms(), *uint8])
        return self

    def freeze(self) -> Self:
        """Promise that layers and weights now change only through `load_weights`, `load_state_dict` or `to`.

        Calls then skip their walk over the module tree, and the launch that folds the LayerNorms into vectors.
        """
        self.runtime.freeze()
        return self

    def _pixel_forms(self) -> list[Pixels]:
        """What `warmup` always prepares for."""
        return [Pixels.form()]

    def _encode(self, batch: plan.Batch, grid: plan.Grid) -> VisionOutput:
        hidden, embeds = self.runtime.encode(self, batch)
        grid_thw = torch.tensor(grid, dtype=torch.int64, device="cpu").view(-1, 3)
        return VisionOutput(embeds, hidden, grid_thw, len(self.config.deepstack_visual_indexes))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        try:
            return super()._apply(fn, recurse)
        finally:
            self.runtime.weights_changed()


def _weights_loaded(tower: Tower, _keys: object) -> None:
    tower.runtime.weights_changed()
