"""A checkpoint, opened: its config, its settings files and its tower's weights."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from fusedvit.errors import CheckpointError
from fusedvit.loader.adapter import open_adapter
from fusedvit.loader.files import CONFIG, open_source
from fusedvit.loader.lora import Lora
from fusedvit.loader.registry import vision_config
from fusedvit.loader.shards import Shards
from fusedvit.loader.weights import load_weights
from fusedvit.vit.tower import Tower


class Checkpoint:
    """Opening downloads no shard, so a model without this tower is refused early.

    For a peft adapter, `folder` is its base model's.
    """

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self._given = open_source(source, revision)
        self._adapter = open_adapter(self._given)
        self.folder = self._adapter.base if self._adapter else self._given
        config = self.folder.read_json(CONFIG)
        if config is None:
            raise CheckpointError(self.folder.absent(CONFIG))
        self._config = config
        self.vision_config = vision_config(config)

    def settings(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Those of the JSON files that the checkpoint has, parsed, by name. An adapter with none has its base's."""
        names = tuple(names)
        return self._given.read_settings(names) or self.folder.read_settings(names)

    def saved_dtype(self, device: torch.device) -> object:
        """The dtype's name, if `save_checkpoint` wrote this checkpoint from the same kind of device."""
        saved = self._config.get("fusedvit_dtype")
        return saved.get(device.type) if isinstance(saved, dict) else None

    def fill(self, tower: Tower, device: torch.device, dtype: torch.dtype) -> None:
        """Give a meta tower memory and all of its weights. Nothing is allocated for a checkpoint at fault."""
        with ExitStack() as stack:
            lora = Lora(self._adapter, tower, stack) if self._adapter and self._adapter.names else None
            shards = Shards(self.folder, self._config, tower, stack)
            tower._apply(lambda meta: torch.empty(meta.shape, device=device, dtype=dtype))
            load_weights(tower, shards)
            if lora:
                lora.merge()
