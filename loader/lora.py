"""Merges plain LoRA into a tower's weights, as peft's `merge_and_unload` does."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedvit.errors import CheckpointError
from fusedvit.loader.adapter import PEFT_PREFIX, Adapter
from fusedvit.loader.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from fusedvit.loader.ledger import FLOATS, Ledger, read_header
from fusedvit.loader.names import tower_name
from fusedvit.loader.shards import read_tensor
from fusedvit.loader.weights import load_weights
from fusedvit.vit.tower import Tower

DEFAULT = 8  # peft's, for both `r` and `lora_alpha`
MAX_SETTING = 1 << 31
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|B\.bias|embedding_[AB])")


class Update(NamedTuple):
    """`scale * B @ A`, for one layer. The strings are names in the adapter's file."""

    layer: Any
    scale: float
    a: str
    b: str
    bias: str | None = None


class Lora:
    """Building it shows, from the headers alone, that the adapter fits `tower`. Its file is open as long as `stack`."""

    def __init__(self, adapter: Adapter, tower: Tower, stack: ExitStack) -> None:
        self._tower, self._config = tower, adapter.config
        self._file = stack.enter_context(adapter.folder.open_tensors(ADAPTER_WEIGHTS))
        self._ledger, self._layers = Ledger(tower), dict(tower.named_modules())
        self._whole: dict[str, str] = {}  # tensors saved whole, for `modules_to_save` and `bias`: name -> in the file
        factors: dict[str, set[str]] = {}
        for name in adapter.names:
            if factor := _FACTOR.fullmatch(name):
                factors.setdefault(factor[1], set()).add(name)
            else:
                plain = name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
                self._ledger.enter(plain, read_header(self._file, name))
                self._whole[plain] = name
        self._updates = [update for path, names in factors.items() if (update := self._plan(path, names))]
        try:
            self._ledger.raise_faults()
        except CheckpointError as error:
            raise CheckpointError(f"{ADAPTER_WEIGHTS}: {error}") from None

    @torch.no_grad()
    def merge(self) -> None:
        """Call once the base weights are in. Each sum is made in fp32 or better, and rounded once."""
        load_weights(self._tower, ((name, read_tensor(self._file, stored)) for name, stored in self._whole.items()))
        for layer, scale, a, b, bias in self._updates:
            delta = self._read(b).flatten(1) @ self._read(a).flatten(1)
            delta = delta.T if isinstance(layer, nn.Embedding) else delta.view_as(layer.weight)
            layer.weight += delta.mul_(scale).to(self._tower.device)
            if bias:
                layer.bias += (self._read(bias) * scale).to(self._tower.device)
        self._tower.runtime.weights_changed()

    def _read(self, name: str) -> Tensor:
        return read_tensor(self._file, name).to(torch.promote_types(self._tower.dtype, torch.float32))

    def _plan(self, path: str, names: set[str]) -> Update | None:
        module = path.removeprefix(PEFT_PREFIX)
        rank, alpha = self._setting("r", "rank_pattern", module), self._setting("lora_alpha", "alpha_pattern", module)
        layer = self._layers.get((tower_name(f"{module}.") or "").removesuffix("."))
        shapes: dict[str, tuple[int, ...]] = {}
        if isinstance(layer, nn.Embedding):
            shapes = {"embedding_A": (rank, layer.num_embeddings), "embedding_B": (layer.embedding_dim, rank)}
        elif isinstance(layer, nn.Linear | nn.Conv3d):
            rows, *rest = layer.weight.shape
            shapes = {"A.weight": (rank, *rest), "B.weight": (rows, rank, *[1] * (len(rest) - 1))}
            shapes |= {"B.bias": (rows,)} if self._config.get("lora_bias") else {}
        expected = {f"{path}.lora_{part}": shape for part, shape in shapes.items()}
        for name in sorted(names | expected.keys()):
            if name not in names or name not in expected:
                self._ledger.note("unexpected" if name in names else "missing", name)
            elif (header := read_header(self._file, name)).dtype not in FLOATS:
                self._ledger.note("unsupported quantisation", name)
            elif header.shape != expected[name]:
                needed = f"the configs need {list(expected[name])}"
                self._ledger.note("wrong shape", f"{name} is {list(header.shape)} but {needed}")
        if not expected:
            return None
        return Update(layer, alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank), *expected)

    def _setting(self, key: str, overrides: str, module: str) -> Any:
        """A layer's rank or alpha: that of the first pattern that matches the end of its name, or the common one."""
        patterns = self._config.get(overrides) or {}
        if not isinstance(patterns, Mapping):
            raise CheckpointError(f"{ADAPTER_CONFIG}: {overrides} must be a JSON object, not {patterns!r}")
        try:
            matches = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value = next(matches, self._config.get(key, DEFAULT))
        except re.error as error:
            raise CheckpointError(f"{ADAPTER_CONFIG}: {overrides} has a broken pattern: {error}") from error
        if type(value) not in (int, float) or not (0 if key == "r" else -MAX_SETTING) < value < MAX_SETTING:
            raise CheckpointError(f"{ADAPTER_CONFIG}: {key} cannot be {value!r}")
        return value
