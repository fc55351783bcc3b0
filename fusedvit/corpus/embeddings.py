"""Reading and writing embeddings files from Python."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fusedvit.corpus import atomic
from fusedvit.corpus.format import Metadata, checked_header, deserialize, serialize, shape_fault
from fusedvit.errors import InputError
from fusedvit.vit.output import VisionOutput

FilePath = str | os.PathLike[str]


def read_embeddings(path: FilePath) -> VisionOutput:
    """The output stored in a file, on the CPU, once its checksum agrees. Its `metadata` says which model made it."""
    with _explaining("read", path):
        data = Path(path).read_bytes()  # not mapped: a process may hold only about 65,000 maps
    return deserialize(data, str(path))


def read_metadata(path: FilePath) -> dict[str, str]:
    """A file's `model`, `settings`, `source` and other metadata, without reading its embeddings."""
    with _explaining("read", path), open(path, "rb") as file:
        return dict(checked_header(file, str(path)))


def write_embeddings(path: FilePath, output: VisionOutput, metadata: Metadata | None = None) -> None:
    """Store an output of one or more items, from any device, with its own metadata and then `metadata`.

    The file appears whole or not at all. It replaces an embeddings file, and no other kind.
    """
    metadata = {**output.metadata, **(metadata or {})}
    if wrong := [key for key, value in metadata.items() if not (_is_text(key) and _is_text(value))]:
        raise InputError(f"metadata must map strings to strings, in UTF-8, and {wrong[0]!r} does not")
    if fault := shape_fault(output):
        raise InputError(f"cannot write {path}: {fault}")

    def check_replaceable() -> None:
        try:
            if os.path.getsize(path):  # `tempfile` leaves an empty file
                read_metadata(path)
        except InputError as error:
            raise InputError(f"{error}, so it is not replaced") from error

    on_host = dataclasses.replace(output, embeds=output.embeds.detach().cpu(), grid_thw=output.grid_thw.cpu())
    target = os.path.realpath(path)
    with _explaining("write", path):
        atomic.write(target, serialize(on_host, metadata), os.path.dirname(target), check_replaceable)


def read_for_vllm(path: FilePath | Iterable[FilePath], *more: FilePath) -> dict[str, dict[str, Any]]:
    """The embeddings in one or more files, in order, as the `multi_modal_data` of a vLLM prompt."""
    paths = [path, *more] if isinstance(path, str | os.PathLike) else [*path, *more]
    if not paths:
        raise InputError("read_for_vllm needs at least one file")
    outputs = [read_embeddings(path) for path in paths]
    makers = {
        output.metadata["weights"]: f"{path} by {output.metadata.get('model')} in {output.embeds.dtype}"
        for path, output in zip(paths, outputs, strict=True)
        if "weights" in output.metadata
    }
    if len(makers) > 1:
        raise InputError(f"the files were made with different weights: {', and '.join(makers.values())}")
    items = [item for output in outputs for item in output.split()]
    kinds = {"image": [x for x in items if not x.timestamps], "video": [x for x in items if x.timestamps]}
    return {kind: _vllm_fields(kind, VisionOutput.join(parts)) for kind, parts in kinds.items() if parts}


def _vllm_fields(kind: str, output: VisionOutput) -> dict[str, Any]:
    fields: dict[str, Any] = {f"{kind}_embeds": output.embeds, f"{kind}_grid_thw": output.grid_thw}
    if output.timestamps:
        times = [torch.tensor(item, dtype=torch.float64) for item in output.timestamps]
        fields["timestamps"] = torch.stack(times) if len(set(map(len, times))) == 1 else times
    return fields


def _is_text(value: object) -> bool:
    """A path that is not UTF-8 holds surrogates, and safetensors would refuse the whole header for one."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


@contextmanager
def _explaining(action: str, path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action} {path}: {error.strerror}") from error
