"""The embeddings file: safetensors, with a versioned header. docs/corpus.md describes it."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from safetensors import SafetensorError

from fusedvit.errors import InputError
from fusedvit.vit.output import VisionOutput

FORMAT = {"format": "fusedvit-embeddings", "format_version": "1"}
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
    """The pieces of the file for one item on the CPU, without a copy of its embeddings.

    safetensors' own writer orders the metadata differently in each process. Here equal input gives equal bytes.
    """
    tensors = {"grid_thw": output.grid_thw}  # widest elements first, so that every tensor is aligned
    if output.timestamps:
        tensors["timestamps"] = torch.tensor(output.timestamps, dtype=torch.float64)
    tensors["embeds"] = output.embeds
    header: dict[str, Any] = {"__metadata__": {**metadata, **FORMAT, "taps": str(output.taps)}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = [tensor.reshape(-1).view(torch.uint8).numpy().data for tensor in tensors.values()]
    return [memoryview(len(text).to_bytes(8, "little") + text), *data]


def read_metadata(file: BinaryIO) -> Metadata | None:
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


def format_fault(metadata: Metadata) -> str | None:
    """Why this release cannot read a file with such metadata, if so."""
    if metadata.get("format") != FORMAT["format"]:
        return "was not written by fusedvit encode"
    if (version := metadata.get("format_version")) != FORMAT["format_version"]:
        return f"has format version {version}, and this release knows version {FORMAT['format_version']}"
    return None


def read_embeddings(path: str | os.PathLike[str]) -> VisionOutput:
    """The output that `fusedvit encode` stored in a file, on the CPU. Its `last_hidden_state` is None."""
    try:
        data = Path(path).read_bytes()  # not mapped: a process may hold only about 65,000 maps
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    metadata = read_metadata(io.BytesIO(data))
    if metadata is None:
        raise InputError(f"{path} is cut short, or is not a safetensors file")
    if fault := format_fault(metadata):
        raise InputError(f"{path} {fault}")
    try:
        tensors = safetensors.torch.load(data)
        times = tuple(map(tuple, tensors["timestamps"].tolist())) if "timestamps" in tensors else None
        return VisionOutput(tensors["embeds"], None, tensors["grid_thw"], int(metadata["taps"]), times)
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error


def read_for_vllm(path: str | os.PathLike[str]) -> dict[str, dict[str, Any]]:
    """A file's embeddings as the `multi_modal_data` of a vLLM prompt."""
    output = read_embeddings(path)
    kind = "video" if output.timestamps else "image"
    fields: dict[str, Any] = {f"{kind}_embeds": output.embeds, f"{kind}_grid_thw": output.grid_thw}
    if output.timestamps:
        fields["timestamps"] = torch.tensor(output.timestamps, dtype=torch.float64)
    return {kind: fields}
