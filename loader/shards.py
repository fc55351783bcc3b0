"""The tower's tensors in a checkpoint's safetensors files."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fusedvit.errors import CheckpointError
from fusedvit.loader import fp8
from fusedvit.loader.files import INDEX, WEIGHTS, Folder
from fusedvit.loader.ledger import Header, Ledger
from fusedvit.loader.names import tower_name

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
# Mapped pages count as the process's memory, and a file cut short under them kills it. Before 0.8 there is no choice.
UNMAPPED: dict[str, Any] = {"backend": "pread"} if Version(version("safetensors")) >= Version("0.8") else {}


class Shards:
    """Building it shows, from the headers alone, that the files fill `tower` exactly. Iterating reads the tensors.

    The files stay open until `stack` closes, so one that is replaced meanwhile is still read as it was checked.
    """

    def __init__(self, folder: Folder, config: Mapping[str, Any], tower: nn.Module, stack: ExitStack) -> None:
        self._ledger = Ledger(tower)
        self._files: dict[str, Any] = {}
        self._headers: dict[str, Header | None] = {}  # None for a tensor whose shard is unreadable
        self._scalings: dict[str, fp8.Scaling] = {}

        if (index := folder.read_index()) is not None:
            index = {name: shard for name, shard in index.items() if tower_name(name)}
            if folder.remote:  # what the names alone show costs no download
                _check(Ledger(tower), dict.fromkeys(index))
            self._open_indexed(folder, index, stack)
        elif shards := folder.unindexed_files():
            for shard in shards:
                self._add(stack.enter_context(open_shard(folder, shard)))
        else:
            raise CheckpointError(folder.absent(f"{WEIGHTS} or {INDEX}") + ". Only safetensors weights are read")
        self._pair_scales(config)
        _check(self._ledger, self._headers)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._read(name)) for name in self._headers)

    def _open_indexed(self, folder: Folder, index: Mapping[str, str], stack: ExitStack) -> None:
        for shard in sorted(set(index.values())):
            elsewhere = frozenset(name for name in index if index[name] != shard)
            try:
                self._add(stack.enter_context(open_shard(folder, shard)), elsewhere)
            except CheckpointError as error:
                self._ledger.note(f"listed in {INDEX} but unreadable", str(error))
                self._headers |= {name: None for name in index if name not in elsewhere}

    def _add(self, file: Any, elsewhere: frozenset[str] = frozenset()) -> None:
        for name in file.offset_keys():
            if name in elsewhere or not tower_name(name):
                continue
            if self._files.setdefault(name, file) is not file:
                self._ledger.note("in two files", name)
            part = file.get_slice(name)
            self._headers[name] = Header(tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype()))

    def _pair_scales(self, config: Mapping[str, Any]) -> None:
        """Present each FP8 weight and its scales as the one fp32 tensor that `_read` makes of them."""
        for name, header in list(self._headers.items()):
            if header and (scaling := fp8.find_scaling(name, header, self._headers, config)):
                self._scalings[name] = scaling
                self._headers[name] = header._replace(dtype=torch.float32)
                del self._headers[scaling.scale]
                self._headers.pop(name.removesuffix("weight") + fp8.INPUT_SCALE, None)

    def _read(self, name: str) -> Tensor:
        try:
            tensor = self._files[name].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{name} cannot be read ({error})") from error
        scaling = self._scalings.get(name)
        return scaling.dequantize(tensor, self._read(scaling.scale)) if scaling else tensor


def open_shard(folder: Folder, name: str) -> Any:
    if (path := folder.find(name)) is None:
        raise CheckpointError(folder.absent(name))
    try:
        return safe_open(path, "pt", **UNMAPPED)
    except SafetensorError as error:
        raise CheckpointError(f"{name} is truncated, damaged or a Git LFS pointer ({error})") from error
    except OSError as error:
        raise CheckpointError(f"{name} cannot be read ({error})") from error


def _check(ledger: Ledger, headers: Mapping[str, Header | None]) -> None:
    if not headers:
        raise CheckpointError("no tensor has a vision tower's name, so the model is text-only: it has no vision tower")
    for name, header in headers.items():
        if header is not None or not fp8.is_scale(name):  # only its header tells whether a scale can be used
            ledger.enter(name, header)
    ledger.note_missing()
    ledger.raise_faults()
