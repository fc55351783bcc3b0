"""Writes a tower as a vision-only checkpoint."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fusedvit.errors import CheckpointError
from fusedvit.loader.files import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS, Folder
from fusedvit.loader.ledger import Ledger
from fusedvit.loader.names import tower_name
from fusedvit.loader.weights import meta_parameters
from fusedvit.vit.model import VisionModel
from fusedvit.vit.tower import Tower

DIGEST = "fusedvit:"  # in the weights' metadata, before a JSON file's name: the digest of what we wrote to that file


def save_checkpoint(tower: Tower, folder: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
    """Write the tower as transformers writes a `Qwen3VLVisionModel`, and `settings` as JSON files by name.

    A settings file whose content is None must not exist, since it would override the others.
    """
    path = Path(os.path.expanduser(folder))
    weights = {name: weight.contiguous() for name, weight in tower.state_dict().items()}
    _check_loadable(tower, weights)
    _check_replaceable(Folder(path), [CONFIG, WEIGHTS, INDEX, ADAPTER_CONFIG, *settings])
    dtype = str(tower.dtype).removeprefix("torch.")
    config = {
        "architectures": ["Qwen3VLVisionModel"],
        "model_type": "qwen3_vl_vision",
        "dtype": dtype,
        "fusedvit_format": 2,  # format 1 has neither this key nor digests
        "fusedvit_dtype": {tower.device.type: dtype},
        **tower.config.to_dict(),
    }
    documents = {name: content for name, content in settings.items() if content is not None} | {CONFIG: config}

    try:
        _write(path, weights, documents)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be written: {error}") from error


def _write(path: Path, weights: dict[str, Tensor], documents: Mapping[str, Any]) -> None:
    digests = {DIGEST + name: _digest(content) for name, content in documents.items()}
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path) as staging:  # a failed write replaces nothing
        save_file(weights, Path(staging, WEIGHTS), metadata={"format": "pt", **digests})
        for name, content in documents.items():
            Path(staging, name).write_text(json.dumps(content, indent=2) + "\n")
        shutil.copymode(Path(staging, CONFIG), Path(staging, WEIGHTS))  # safetensors ignores the umask
        for name in (WEIGHTS, *documents):
            Path(staging, name).replace(path / name)


def _check_loadable(tower: Tower, weights: Mapping[str, Tensor]) -> None:
    """Wrapped layers and meta parameters would save without complaint and then fail to load."""
    with meta_parameters():
        ledger = Ledger(VisionModel(tower.config))
    for name, weight in weights.items():
        ledger.enter_tensor(name, weight)
    ledger.note_missing()
    ledger.raise_faults()


def _check_replaceable(folder: Folder, names: list[str]) -> None:
    """Each of the files would be replaced, or would change what the folder loads as."""
    if foreign := [name for name in names if folder.find(name) and not _is_ours(folder, name)]:
        raise CheckpointError(
            f"{folder.path} holds {', '.join(foreign)}, which fusedvit did not write or which changed since. "
            "Nothing was saved: use a new folder"
        )


def _is_ours(folder: Folder, name: str) -> bool:
    if (folder.path / name).is_symlink():
        return False
    with suppress(CheckpointError), folder.open_tensors(WEIGHTS) as weights:
        metadata = weights.metadata() or {}
        if DIGEST + CONFIG in metadata:
            return name == WEIGHTS or metadata.get(DIGEST + name) == _digest(folder.read_json(name))
        return all(map(tower_name, weights.keys())) and _is_format_1(folder, name)
    return False


def _is_format_1(folder: Folder, name: str) -> bool:
    """Those folders have no digests, so the order of keys tells: transformers keeps our keys, but sorts them."""
    config = folder.read_json(CONFIG) or {}
    if list(config)[:4] != ["architectures", "model_type", "dtype", "fusedvit_dtype"]:
        return False
    return name in (CONFIG, WEIGHTS) or list(folder.read_json(name) or ())[:2] == ["patch_size", "merge_size"]


def _digest(content: object) -> str:
    """Of the values, so that it survives a change of line endings."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
