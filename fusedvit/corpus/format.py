"""The bytes of an embeddings file: safetensors, with a versioned header. docs/corpus.md describes it."""

import io
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.vit.output import Timestamps, VisionOutput

FORMAT = "fusedvit-embeddings"
ONE_ITEM, ANY_ITEMS = VERSIONS = ("1", "2")
DTYPE_NAMES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
}
MAX_HEADER = 100_000_000  # safetensors' own limit

Metadata = Mapping[str, str]


def serialize(output: VisionOutput, metadata: Metadata) -> list[memoryview]:
    """The pieces of the file for an output on the CPU, without a copy of its embeddings.

    safetensors' own writer orders the metadata differently in each process. Here equal input gives equal bytes.
    """
    tensors = {"grid_thw": output.grid_thw}  # widest elements first, so that every tensor is aligned
    if output.timestamps:
        tensors["timestamps"] = _padded(output.timestamps)
    tensors["embeds"] = output.embeds
    data = list(map(_bytes_of, tensors.values()))
    version = ONE_ITEM if len(output.grid_thw) == 1 else ANY_ITEMS
    own = {"format": FORMAT, "format_version": version, "taps": str(output.taps), "data_xxh3": _checksum(data)}
    header: dict[str, Any] = {"__metadata__": {**metadata, **own}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *data]


def deserialize(data: bytes, name: str) -> VisionOutput:
    """The output in a file's bytes. Errors call the file `name`."""
    metadata = checked_header(io.BytesIO(data), name)
    checksum = _checksum([memoryview(data)[8 + int.from_bytes(data[:8], "little") :]])
    if metadata.get("data_xxh3", checksum) != checksum:  # version 0.1.0 stored none
        raise InputError(f"{name} is damaged: its data does not match its checksum")
    try:
        tensors = safetensors.torch.load(data)
        times = _unpadded(tensors["timestamps"]) if "timestamps" in tensors else None
        output = VisionOutput(tensors["embeds"], None, tensors["grid_thw"], int(metadata["taps"]), times, metadata)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{name} is damaged: {error!r}") from error
    if fault := shape_fault(output):
        raise InputError(f"{name} is damaged: {fault}")
    return output


def shape_fault(output: VisionOutput) -> str | None:
    """Why the parts of an output do not belong together, if so."""
    embeds, grid, times = output.embeds, output.grid_thw, output.timestamps
    if grid.dtype != torch.int64 or grid.shape[1:] != (3,) or not len(grid) or grid.min() < 1:
        return "grid_thw must be int64 [items, 3] and positive, with at least one item"
    if not embeds.is_floating_point() or embeds.dtype not in DTYPE_NAMES:
        return f"embeds must be float16, bfloat16, float32 or float64, not {embeds.dtype}"
    patches = int(grid.prod(1).sum())
    is_matrix = embeds.dim() == 2 and embeds.numel() > 0
    if not is_matrix or patches % len(embeds) or output.taps < 0 or embeds.shape[1] % (1 + output.taps):
        return f"embeds of shape {list(embeds.shape)} do not fit {patches} patches and {output.taps} taps"
    slices = grid[:, 0].tolist()
    if times and (len(times) != len(grid) or any(t and len(t) != n for t, n in zip(times, slices, strict=True))):
        return "the timestamps do not fit grid_thw"
    return None


def read_header(file: BinaryIO) -> Metadata | None:
    """The metadata of a safetensors file, from its header alone. None if the file is damaged or cut short."""
    length = int.from_bytes(file.read(8), "little")
    size = file.seek(0, os.SEEK_END)
    if length > min(size, MAX_HEADER):
        return None
    file.seek(8)
    try:
        header = json.loads(file.read(length))
        metadata = dict(header.pop("__metadata__", None) or {})
        end = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        return metadata if 8 + length + end == size else None
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def checked_header(file: BinaryIO, name: str) -> Metadata:
    """The metadata of a file that this release can read."""
    metadata = read_header(file)
    if metadata is None:
        raise InputError(f"{name} is cut short, or is not a safetensors file")
    if fault := format_fault(metadata):
        raise InputError(f"{name} {fault}")
    return metadata


def format_fault(metadata: Metadata) -> str | None:
    """Why this release cannot read a file with such metadata, if so."""
    if metadata.get("format") != FORMAT:
        return "was not written by fusedvit"
    if (version := metadata.get("format_version")) not in VERSIONS:
        return f"has format version {version}, and this release knows versions {' and '.join(VERSIONS)}"
    return None


def _bytes_of(tensor: Tensor) -> memoryview:
    """With few torch calls: each hands the GIL to another thread, which costs more than the call."""
    values = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return values.ravel().view("B").data


def _checksum(pieces: Iterable[memoryview]) -> str:
    """XXH3 runs at the speed of memory, where SHA-256 would take several cores to keep up with a GPU."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)  # releases the GIL
    return digest.hexdigest()


def _padded(timestamps: tuple[Timestamps | None, ...]) -> Tensor:
    rows = [times or () for times in timestamps]
    width = max(map(len, rows))
    return torch.tensor([[*row, *[math.nan] * (width - len(row))] for row in rows], dtype=torch.float64)


def _unpadded(rows: Tensor) -> tuple[Timestamps | None, ...]:
    return tuple(tuple(time for time in row if not math.isnan(time)) or None for row in rows.tolist())
