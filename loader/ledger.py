"""Matches a checkpoint's tensors to a tower's parameters, and gathers all that is wrong into one error."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedvit.errors import CheckpointError
from fusedvit.loader.names import QKV, stacked_name, tower_name

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
NAMES_SHOWN = 8

_RECOMPUTED = re.compile(r"rotary_pos_emb\.\w*inv_freq")
_QUANTIZER = re.compile(r"\.(qweight|qzeros|g_idx|scales|biases|SCB|\w*scale\w*|weight_\w+|weight\..+)$")


class Header(NamedTuple):
    """What a file says of a tensor before it is read. A dtype that the loader never computes with stays a string."""

    shape: tuple[int, ...]
    dtype: torch.dtype | str


def read_header(file: Any, name: str) -> Header:
    """Of a tensor in an open safetensors file."""
    part = file.get_slice(name)
    return Header(tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype()))


class Slot(NamedTuple):
    """Where a tensor goes."""

    parameter: str
    thirds: str  # `QKV` for the whole parameter, or one letter of it
    channels_last: bool = False


class Ledger:
    """Tensors are entered one by one, with or without their headers. Nothing is read or written here."""

    def __init__(self, tower: nn.Module) -> None:
        self._shapes = {name: tuple(parameter.shape) for name, parameter in tower.named_parameters()}
        self._givers: dict[tuple[str, str], str] = {}  # (parameter, third) -> the tensor that gives it
        self._faults: dict[str, list[str]] = defaultdict(list)

    def enter(self, name: str, header: Header | None = None) -> Slot | None:
        """Where the tensor goes. None if the tower has no use for it, or if it is at fault."""
        inner = tower_name(name)
        if inner is None or _RECOMPUTED.fullmatch(inner):
            return None
        parameter, thirds = stacked_name(inner)
        if parameter not in self._shapes:
            self.note("unsupported quantisation" if _QUANTIZER.search(inner) else "unexpected", name)
        elif rivals := {self._givers.setdefault((parameter, third), name) for third in thirds} - {name}:
            self.note("given twice", f"{min(rivals)} and {name}")
        elif header is not None and header.dtype not in FLOATS:
            self.note("unsupported quantisation", f"{name} ({str(header.dtype).removeprefix('torch.')})")
        elif header is not None:
            return self._fit(name, header.shape, Slot(parameter, thirds))
        return None

    def enter_tensor(self, name: str, tensor: Tensor) -> Slot | None:
        slot = self.enter(name, Header(tuple(tensor.shape), tensor.dtype))
        if slot and tensor.is_meta:
            self.note("without data, on the meta device", name)
            return None
        return slot

    def note(self, kind: str, detail: str) -> None:
        self._faults[kind].append(detail)

    def note_missing(self) -> None:
        for parameter in self._shapes:
            absent = [third for third in QKV if (parameter, third) not in self._givers]
            if len(absent) == len(QKV):
                self.note("missing", parameter)
            else:
                for third in absent:
                    self.note("missing", parameter.replace(QKV, third))

    def raise_faults(self) -> None:
        if self._faults:
            kinds = "; ".join(f"{kind}: {_some(details)}" for kind, details in self._faults.items())
            raise CheckpointError(f"the tensors do not fit the vision tower; {kinds}")

    def _fit(self, name: str, shape: tuple[int, ...], slot: Slot) -> Slot | None:
        rows, *rest = self._shapes[slot.parameter]
        expected = (rows * len(slot.thirds) // len(QKV), *rest)
        if shape == expected:
            return slot
        if len(expected) == 5 and shape == (rows, *rest[1:], rest[0]):  # MLX's patch weight
            return slot._replace(channels_last=True)
        self.note("wrong shape", f"{name} is {list(shape)} but the config needs {list(expected)}")
        return None


def _some(details: list[str]) -> str:
    more = len(details) - NAMES_SHOWN
    return ", ".join(details[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
