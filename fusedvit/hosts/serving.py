"""What the vLLM and SGLang plugins share: a tower under an engine's own tensor names, and the swap."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fusedvit.errors import CheckpointError
from fusedvit.kernels.inputs import Normalization
from fusedvit.kernels.platforms import fallback_reason
from fusedvit.loader import meta_parameters, tower_name
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.tower import Tower

SHARD_FILES = "model-{rank}-part-{part}.safetensors"  # matches both engines' default patterns


class Declined(Exception):
    """The engine's own tower stays. The message says why."""


class ServedTower(nn.Module):
    """Built on the default device in the default dtype, whole on every rank, for the engine to fill.

    The engine sees the layers, under the names that it knows. `tower` computes with them, from outside the module tree.
    """

    tower: Tower
    logger: logging.Logger
    normalization: Normalization | None = None

    def __init__(self, vision_config: Any, norm_eps: float = 1e-6, **options: Any) -> None:
        super().__init__()
        config = vision_config if isinstance(vision_config, VisionConfig) else _read(vision_config)
        options.setdefault("backend", requested_backend())
        with meta_parameters():
            tower = vars(self)["tower"] = Tower(config, **options)
        tower.to_empty(device=torch.get_default_device()).requires_grad_(False)
        self._modules.update(tower._modules)
        for parameter in self.parameters():
            parameter.fill_(torch.nan)  # an engine may skip a tensor, or a part of one, in silence
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = norm_eps
        self.spatial_merge_size = config.spatial_merge_size
        self.deepstack_visual_indexes = list(config.deepstack_visual_indexes)
        self.out_hidden_size = config.concatenated_size
        self._shapes = _shapes(self)
        self._is_filled = self._is_warm = False

    @property
    def device(self) -> torch.device:
        return self.tower.device

    @property
    def dtype(self) -> torch.dtype:
        return self.tower.dtype

    @property
    def backend(self) -> str:
        return self.tower.backend

    def imitate(self, own: nn.Module) -> dict[str, torch.Size]:
        """Take the tensor names, buffers and settings of the engine's tower, so that each loads what the other saves.

        Returns the whole shapes of the weights of which the engine's tower holds only this rank's slice.
        """
        ours = {name: layer for name, layer in self.tower.named_modules() if layer._parameters}
        self._modules.clear()
        for name, layer in own.named_modules():
            if next(layer.parameters(recurse=False), None) is not None:
                leaf = ours.pop(str(tower_name(f"{name}."))[:-1].replace("qkv_proj", "qkv"), None)
                if leaf is None:
                    raise Declined(f"it has weights in {name or 'itself'}, and so is a different tower")
                if isinstance(leaf, nn.LayerNorm):
                    leaf.eps = float(layer.eps)
                self._graft(name, leaf)
            elif name and next(layer.buffers(recurse=False), None) is not None:
                self._graft(name, layer)
        self._shapes, theirs = _shapes(self), _shapes(own)
        if unmatched := ours.keys() | (self._shapes.keys() ^ theirs.keys()):
            raise Declined(f"it differs in {min(unmatched)}, and so is a different tower")
        for name, value in vars(own).items():
            if isinstance(value, int | list | Enum) and not name.startswith("_"):
                vars(self).setdefault(name, value)
        return {name: shape for name, shape in self._shapes.items() if shape != theirs[name]}

    def _graft(self, name: str, layer: nn.Module) -> None:
        *path, last = name.split(".")
        parent: Any = self
        for step in path:
            parent = parent._modules.setdefault(step, nn.Module())
        parent._modules[last] = layer

    def check_filled(self) -> None:
        """Raise unless the first load brought every weight, whole."""
        if self._is_filled:
            return
        unfilled = [
            name
            for name, weight in self.named_parameters()
            if weight.is_meta or weight.shape != self._shapes.get(name) or weight.isnan().any()
        ]
        if unfilled:
            raise CheckpointError(
                f"{len(unfilled)} of the vision tower's weights were not loaded whole, or hold NaN: "
                f"{', '.join(unfilled[:8])}"
            )
        self._is_filled = True

    def warmup(self) -> None:
        """Check, compile and capture, once. The plugins call it on every rank, before the engine sizes its KV cache."""
        if self._is_warm:
            return
        self.check_filled()
        self.tower.warmup(self.normalization)
        self._is_warm = True
        if reason := self.tower.runtime.fallback_reason(self.tower):
            self.logger.warning("fusedvit: the vision tower runs on PyTorch, because %s", reason)
        else:
            self.logger.info("fusedvit: serving the vision tower")

    def encode(self, pixels: Tensor, grid_thw: Any, normalization: Normalization | None = None) -> Tensor:
        """The concatenated layout."""
        self.warmup()
        return self.tower(pixels.to(self.device, non_blocking=True), grid_thw, normalization).concatenated()


def is_requested(variable: str) -> bool:
    """Engines load every installed plugin, so ours acts only when asked to."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def requested_backend() -> str:
    return os.environ.get("FUSEDVIT_BACKEND", "auto")


def swap_towers(
    model: nn.Module,
    hf_config: Any,
    device: torch.device,
    kinds: tuple[type, ...],
    build: Callable[[str, Any, VisionConfig], ServedTower],
    logger: logging.Logger,
) -> list[ServedTower]:
    """Replace each of the engine's towers of these `kinds` by `build(name, own, config)`, or say why it stays."""
    towers = []
    found: dict[str, Any] = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    for name, own in found.items():
        parent, _, attribute = name.rpartition(".")
        owner = model.get_submodule(parent)
        try:
            if type(own) not in kinds:
                raise Declined(f"{type(own).__name__} is a different tower")
            config = _config_of(own, getattr(owner, "config", None), hf_config)
            backend = requested_backend()
            if backend != "torch" and (reason := fallback_reason(backend, device, own.dtype, config.head_size)):
                raise Declined(f"the kernels cannot run: {reason}")
            towers.append(build(name, own, config))
        except (Declined, CheckpointError) as reason:
            logger.warning("fusedvit: the engine's own vision tower stays, because %s", reason)
            continue
        setattr(owner, attribute, towers[-1])
        for parameter in own.parameters():  # reference cycles would hold this memory while the model loads
            parameter.data = parameter.new_empty(0)
    return towers


def shards_hold_whole(folder: str, pattern: str | None, name: str, shapes: Mapping[str, torch.Size]) -> bool:
    """Whether a `sharded_state` folder was saved with our tower, and so holds whole what the engine would slice."""
    weight, shape = next(iter(shapes.items()))
    for path in Path(folder).glob(re.sub(r"\{[^}]*\}", "*", pattern or SHARD_FILES)):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if key.endswith(f"{name}.{weight}"):
                    return file.get_slice(key).get_shape() == list(shape)
    return False


def _config_of(own: Any, *configs: Any) -> VisionConfig:
    """The settings that the engine built its tower from. They are in its owner's config, or else the model's."""
    for config in configs:
        if section := getattr(getattr(config, "thinker_config", config), "vision_config", None):
            for setting in ("disable_merger_proj", "original_num_heads"):  # the second: heads padded among CPU ranks
                if getattr(section, setting, None):
                    raise Declined(f"the vision config has {setting}")
            taps = list(own.deepstack_visual_indexes or ())
            return _read(section, deepstack_visual_indexes=taps, num_position_embeddings=own.num_grid_per_side**2)
    raise Declined("the model has no vision_config")


def _read(section: Any, **actual: Any) -> VisionConfig:
    """Both engines rotate with theta 10000, whatever the config says."""
    return VisionConfig.from_dict({**section.to_dict(), **actual, "rope_parameters": None})


def _shapes(tower: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in tower.named_parameters()}
