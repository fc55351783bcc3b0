"""Writes a tower as a vision-only checkpoint."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fusedvit.errors import CheckpointError
from fusedvit.loader.files import CONFIG, INDEX, WEIGHTS, Folder
from fusedvit.loader.ledger import Ledger
from fusedvit.loader.names import tower_name
from fusedvit.loader.shards import open_shard
from fusedvit.loader.weights import meta_parameters
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.tower import Tower


def save_checkpoint(tower: Tower, folder: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
    """Write the tower as transformers writes a `Qwen3VLVisionModel`, and `settings` as JSON files by name.

    A settings file whose content is None is removed, so that one left by an earlier save cannot override the others.
    """
    path = Path(os.path.expanduser(folder))
    weights = {name: weight.contiguous() for name, weight in tower.state_dict().items()}
    _check_loadable(tower, weights)
    _check_replaceable(Folder(path))
    dtype = str(tower.dtype).removeprefix("torch.")
    config = {
        "architectures": ["Qwen3VLVisionModel"],
        "model_type": "qwen3_vl_vision",
        "dtype": dtype,
        "fusedvit_dtype": {tower.device.type: dtype},
        **tower.config.to_dict(),
    }
    documents = {name: content for name, content in settings.items() if content is not None} | {CONFIG: config}

    try:
        _write(path, weights, documents)
        for name in settings.keys() - documents.keys():
            (path / name).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be written: {error}") from error


def _write(path: Path, weights: dict[str, Tensor], documents: Mapping[str, Any]) -> None:
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path) as staging:  # a failed write replaces nothing
        save_file(weights, Path(staging, WEIGHTS), metadata={"format": "pt"})
        for name, content in documents.items():
            Path(staging, name).write_text(json.dumps(content, indent=2) + "\n")
        shutil.copymode(Path(staging, CONFIG), Path(staging, WEIGHTS))  # safetensors ignores the umask
        for name in (WEIGHTS, *documents):
            Path(staging, name).replace(path / name)


def _check_loadable(tower: Tower, weights: Mapping[str, Tensor]) -> None:
    """Wrapped layers and meta parameters would save without complaint and then fail to load."""
    with meta_parameters():
        ledger = Ledger(VisionGraph(tower.config))
    for name, weight in weights.items():
        ledger.enter_tensor(name, weight)
    ledger.note_missing()
    ledger.raise_faults()


def _check_replaceable(folder: Folder) -> None:
    """Only a vision-only checkpoint may be overwritten: any other would lose its language model or its config."""
    if not any(folder.find(name) for name in (CONFIG, WEIGHTS, INDEX)):
        return
    names = list(folder.read_index() or ())
    for shard in () if names else folder.unindexed_files():
        with open_shard(folder, shard) as file:
            names += file.keys()
    if not names or not all(map(tower_name, names)):
        raise CheckpointError(
            f"{folder.path} holds more than a vision tower, which saving would destroy: use a new folder"
        )
