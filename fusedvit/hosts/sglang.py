"""The SGLang plugin. With `FUSEDVIT_SGLANG=1`, each of SGLang's models that builds this tower gets `VisionTower`."""

import functools
import logging
import pkgutil
import sys
from typing import Any

import torch
from torch import Tensor

from fusedvit.hosts.serving import Declined, ServedTower, is_requested, shards_hold_whole, swap_towers
from fusedvit.vit.config import VisionConfig

logger = logging.getLogger(__name__)

TOWERS = {
    "sglang.srt.models.qwen3_vl": "Qwen3VLMoeVisionModel",
    "sglang.srt.models.qwen3_omni_moe": "Qwen3OmniMoeVisionEncoder",
}
WHOLE_FORMATS = (
    *("auto", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "dummy"),
)
"""Load formats that give every rank whole weights. `presharded` counts as `auto`, and keys its files by shapes."""


class VisionTower(ServedTower):
    """Stands in for SGLang's `Qwen3VLMoeVisionModel`, with its output."""

    logger = logger

    def forward(self, x: Tensor, grid_thw: Any) -> Tensor:
        return self.encode(x, grid_thw)


class _EncoderRank:
    """Runs a process that SGLang's encoder server spawns. SGLang loads no plugins there, so its ranks would disagree.

    It is a class because SGLang installs a class as it is, and only then does the new process unpickle our name.
    """

    target = "sglang.srt.disaggregation.encoder.server.launch_encoder"

    def __init__(self, *args: Any) -> None:
        from sglang.srt.plugins import load_plugins

        launch = pkgutil.resolve_name(self.target)  # still SGLang's function, in a new process
        load_plugins()
        launch(*args)


class _EncoderReplica(_EncoderRank):
    target = "sglang.srt.disaggregation.encoder.runtime.launch_dp_worker"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    if not is_requested("FUSEDVIT_SGLANG"):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_loader.loader._initialize_model", _swap, HookType.AFTER)
    for process in (_EncoderRank, _EncoderReplica):
        HookRegistry.register(process.target, process, HookType.REPLACE)


def _swap(model: Any, model_config: Any, load_config: Any, *_args: Any, **_kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_device

    kinds = tuple(getattr(sys.modules[module], name) for module, name in TOWERS.items() if module in sys.modules)
    device, build = torch.device(get_device().device), functools.partial(_build, model_config, load_config)
    if towers := swap_towers(model, model_config.hf_config, device, kinds, build, logger):
        # Schedulers and encoder servers call this on every rank, after loading and outside the weights' memory region.
        steps = [tower.warmup for tower in towers] + [getattr(model, "precompile_kernels_after_loading", lambda: None)]
        model.precompile_kernels_after_loading = lambda: [step() for step in steps]


def _build(model_config: Any, load_config: Any, name: str, own: Any, config: VisionConfig) -> VisionTower:
    from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled

    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    _check_settings(load_format, own)
    tower = VisionTower(config, graphs=not cuda_graph_fully_disabled())
    if (sliced := tower.imitate(own)) and load_format == "sharded_state":
        pattern = (load_config.model_loader_extra_config or {}).get("pattern")
        if not shards_hold_whole(model_config.model_path, pattern, name, sliced):
            raise Declined(
                "the load format sharded_state brings each rank a slice of it. --mm-enable-dp-encoder keeps it whole"
            )
    return tower


def _check_settings(load_format: str, own: Any) -> None:
    """Decline where SGLang's tower, as SGLang has just built it, cannot be replaced."""
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_mm

    if not own.pp_group.is_first_rank:
        raise Declined("this pipeline stage encodes nothing")
    if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
        raise Declined("SGLANG_VIT_ENABLE_CUDA_GRAPH is set")
    if get_mm().mm_attention_backend:
        raise Declined("mm_attention_backend is set")
    # A `remote_instance` seed is an ordinary server, which cannot know that it will be one. So both sides have ours.
    if load_format not in (*WHOLE_FORMATS, "sharded_state", "remote_instance"):
        raise Declined(f"the load format {load_format} may rely on SGLang's own layers")
    for name, layer in own.named_modules():
        method = getattr(layer, "quant_method", None)
        if method is not None and not type(method).__name__.startswith("Unquantized"):
            raise Declined(f"{name} is quantised")
