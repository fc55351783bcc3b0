"""What the vLLM and SGLang plugins share: a tower with the attributes that both engines read, and the swap."""

import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedvit.errors import CheckpointError
from fusedvit.kernels.inputs import Normalization
from fusedvit.loader import meta_parameters
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.tower import Tower

ARCHITECTURES = (
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)


class ServedTower(Tower):
    """Built on the default device in the default dtype, whole on every rank, for the engine to fill.

    Weights start as NaN: an engine may skip a tensor silently, and that must not pass for a result.
    """

    def __init__(self, vision_config: Any, norm_eps: float, **options: Any) -> None:
        values = {**vision_config.to_dict(), "rope_parameters": None}  # both engines rotate with theta 10000, always
        options.setdefault("backend", os.environ.get("FUSEDVIT_BACKEND", "auto"))
        with meta_parameters():
            super().__init__(VisionConfig.from_dict(values), **options)
        self.to_empty(device=torch.get_default_device()).requires_grad_(False)
        for parameter in self.parameters():
            parameter.fill_(torch.nan)
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = norm_eps
        self.spatial_merge_size = self.config.spatial_merge_size
        self.deepstack_visual_indexes = list(self.config.deepstack_visual_indexes)
        self.out_hidden_size = self.config.concatenated_size
        self._warm = False

    def encode(self, pixels: Tensor, grid_thw: Any, normalization: Normalization | None = None) -> Tensor:
        """The concatenated layout."""
        if not self._warm:  # in the engine's profiling or warm-up run, so that no request waits and memory is counted
            self.warmup(normalization)
            self._warm = True
        return Tower.forward(self, pixels.to(self.device, non_blocking=True), grid_thw, normalization).concatenated()


def is_requested(variable: str) -> bool:
    """Engines load every installed plugin, so ours acts only when asked to."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def swap_tower(model: Any, obstacle: str | None, build: Callable[[], ServedTower], logger: logging.Logger) -> None:
    """Put the fused tower in the place of `model.visual`, or say why the engine's own stays."""
    own = model.visual
    if not obstacle:
        try:
            model.visual = build()
        except CheckpointError as error:
            obstacle = str(error)
    if obstacle:
        logger.warning("fusedvit: the engine's own vision tower stays, because %s", obstacle)
        return
    for parameter in own.parameters():  # reference cycles would hold this memory while the model loads
        parameter.data = parameter.new_empty(0)
    logger.info("fusedvit: serving the vision tower")
