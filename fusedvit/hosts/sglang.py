"""The SGLang plugin. With `FUSEDVIT_SGLANG=1`, SGLang's own model classes get `VisionTower` as they are built."""

import functools
import logging
from typing import Any

from torch import Tensor

from fusedvit.hosts.serving import ARCHITECTURES, ServedTower, is_requested, swap_tower

logger = logging.getLogger(__name__)


class VisionTower(ServedTower):
    """Stands in for SGLang's `Qwen3VLMoeVisionModel`, with its parameter names and output."""

    def __init__(self, vision_config: Any, norm_eps: float = 1e-6, **options: Any) -> None:
        super().__init__(vision_config, norm_eps, **options)
        # SGLang looks for `attn.qkv_proj` among the parameters, and silently skips what it does not find.
        blocks: Any = self.blocks
        for block in blocks:
            vars(block.attn)["qkv"] = block.attn.qkv_proj = block.attn._modules.pop("qkv")

    def forward(self, x: Tensor, grid_thw: Any) -> Tensor:  # type: ignore[override]
        return self.encode(x, grid_thw)


def register() -> None:
    """The `sglang.srt.plugins` entry point. The other three architectures inherit the constructor that it hooks."""
    if not is_requested("FUSEDVIT_SGLANG"):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.models.qwen3_vl.Qwen3VLForConditionalGeneration.__init__", _swap, HookType.AFTER)


def _swap(_result: None, model: Any, config: Any, *_args: Any, **_kwargs: Any) -> None:
    own = model.visual
    if own is not None:  # None in a language-only model
        build = functools.partial(VisionTower, config.vision_config, own.merger.norm.eps)
        swap_tower(model, _obstacle(model, config.vision_config), build, logger)


def _obstacle(model: Any, vision_config: Any) -> str | None:
    """Why SGLang's tower, as SGLang has just built it, cannot be replaced."""
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_mm

    if type(model).__name__ not in ARCHITECTURES:
        return f"{type(model).__name__} is not one of {', '.join(ARCHITECTURES)}"
    if not model.pp_group.is_first_rank:
        return "this pipeline stage encodes nothing"
    if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
        return "SGLANG_VIT_ENABLE_CUDA_GRAPH is set"
    if get_mm().mm_attention_backend:
        return "mm_attention_backend is set"
    for setting in ("disable_merger_proj", "original_num_heads"):  # the second: heads padded to divide among CPU ranks
        if getattr(vision_config, setting, None):
            return f"the vision config has {setting}"
    return None
