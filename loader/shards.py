"""The tower's tensors in a checkpoint's safetensors files."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fusedvit.errors import CheckpointError
from fusedvit.loader import fp8
from fusedvit.loader.files import INDEX, Folder
from fusedvit.loader.layout import locate_tower
from fusedvit.loader.ledger import Header, Ledger, read_header
from fusedvit.loader.names import tower_name


class Shards:
    """Building it shows, from the headers alone, that the files fill `tower` exactly. Iterating reads the tensors.

    The files stay open until `stack` closes, so one that is replaced meanwhile is still read as it was checked.
    """

    def __init__(self, folder: Folder, config: Mapping[str, Any], tower: nn.Module, stack: ExitStack) -> None:
        self._ledger = Ledger(tower)
        self._files: dict[str, Any] = {}
        self._headers: dict[str, Header | None] = {}  # None for a tensor whose shard is unreadable
        self._scalings: dict[str, fp8.Scaling] = {}

        self._open(folder, locate_tower(folder, tower), stack)
        self._pair_scales(config)
        for name, header in self._headers.items():
            if header is not None or not fp8.is_scale(name):  # only its header tells whether a scale can be used
                self._ledger.enter(name, header)
        self._ledger.note_missing()
        self._ledger.raise_faults()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._read(name)) for name in self._headers)

    def _open(self, folder: Folder, index: Mapping[str, str], stack: ExitStack) -> None:
        for shard in sorted(set(index.values())):
            elsewhere = frozenset(name for name in index if index[name] != shard)
            try:
                self._add(stack.enter_context(folder.open_tensors(shard)), elsewhere)
            except CheckpointError as error:
                self._ledger.note(f"listed in {INDEX} but unreadable", str(error))
                self._headers |= {name: None for name in index if name not in elsewhere}

    def _add(self, file: Any, elsewhere: frozenset[str]) -> None:
        for name in file.offset_keys():
            if name in elsewhere or not tower_name(name):
                continue
            if self._files.setdefault(name, file) is not file:
                self._ledger.note("in two files", name)
            self._headers[name] = read_header(file, name)

    def _pair_scales(self, config: Mapping[str, Any]) -> None:
        """Present each FP8 weight and its scales as the one fp32 tensor that `_read` makes of them."""
        for name, header in list(self._headers.items()):
            if header and (scaling := fp8.find_scaling(name, header, self._headers, config)):
                self._scalings[name] = scaling
                self._headers[name] = header._replace(dtype=torch.float32)
                del self._headers[scaling.scale]
                self._headers.pop(name.removesuffix("weight") + fp8.INPUT_SCALE, None)

    def _read(self, name: str) -> Tensor:
        tensor = read_tensor(self._files[name], name)
        scaling = self._scalings.get(name)
        return scaling.dequantize(tensor, self._read(scaling.scale)) if scaling else tensor


def read_tensor(file: Any, name: str) -> Tensor:
    try:
        return file.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{name} cannot be read ({error})") from error
