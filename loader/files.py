"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face hub."""

import json
import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.version import Version
from safetensors import SafetensorError, safe_open

from fusedvit.errors import CheckpointError, InputError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_JSON_BYTES = 1 << 28
# Mapped pages count as the process's memory, and a file cut short under them kills it. Before 0.8 there is no choice.
UNMAPPED: dict[str, Any] = {"backend": "pread"} if Version(version("safetensors")) >= Version("0.8") else {}


class Folder:
    remote = False

    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, name: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        path = self.path / name
        return path if os.path.lexists(path) else None  # a broken link is a fault to report, not an absent file

    def absent(self, name: str) -> str:
        """What to tell the user of a file that `find` did not find."""
        return f"the checkpoint has no {name}"

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise CheckpointError(f"{name} is larger than {MAX_JSON_BYTES >> 20} MiB")
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise CheckpointError(f"{name} cannot be read: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{name} must hold a JSON object, not {type(content).__name__}")
        return content

    def read_settings(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Those of the JSON files that the checkpoint has, by name."""
        return {name: content for name in names if (content := self.read_json(name)) is not None}

    def read_index(self) -> dict[str, str] | None:
        """Each tensor's shard, if the checkpoint has an index."""
        if (index := self.read_json(INDEX)) is None:
            return None
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise CheckpointError(f"{INDEX} has no weight_map from tensor names to file names")
        for shard in set(shards.values()):
            if (
                PurePosixPath(shard).is_absolute()
                or ".." in shard
                or set(shard) & set("\\:")
                or not shard.isprintable()
            ):
                raise CheckpointError(f"{INDEX} names {shard!r}, which is not a file inside the checkpoint")
        return shards

    def open_tensors(self, name: str) -> Any:
        """A safetensors file, as a context manager."""
        if (path := self.find(name)) is None:
            raise CheckpointError(self.absent(name))
        try:
            return safe_open(path, "pt", **UNMAPPED)
        except SafetensorError as error:
            raise CheckpointError(f"{name} is truncated, damaged or a Git LFS pointer ({error})") from error
        except OSError as error:
            raise CheckpointError(f"{name} cannot be read ({error})") from error

    def tensor_names(self, name: str) -> list[str]:
        with self.open_tensors(name) as file:
            return file.keys()

    def scan(self) -> dict[str, list[str]]:
        """The tensors' names in each weight file, whatever an index says."""
        return {name: self.tensor_names(name) for name in _weight_files(path.name for path in self.path.glob("*"))}


class Repository(Folder):
    """One commit's folder in huggingface_hub's cache, which fills as files are asked for."""

    remote = True

    def __init__(self, repo_id: str, revision: str | None) -> None:
        from huggingface_hub import errors, hf_hub_download

        self._repo_id = repo_id
        self._uncached: set[str] = set()
        try:
            try:
                first = hf_hub_download(repo_id, CONFIG, revision=revision)
            except errors.EntryNotFoundError:
                first = hf_hub_download(repo_id, ADAPTER_CONFIG, revision=revision)
        except Exception as error:  # the HTTP library, and so the errors' base, depends on huggingface_hub's version
            raise CheckpointError(f"no such folder, and the hub gave no {CONFIG}: {_one_line(error)}") from error
        super().__init__(Path(first).parent)

    def find(self, name: str) -> Path | None:
        from huggingface_hub import _CACHED_NO_EXIST, constants, errors, hf_hub_download, try_to_load_from_cache

        commit = self.path.name
        try:
            if try_to_load_from_cache(self._repo_id, name, revision=commit) is _CACHED_NO_EXIST:
                return None
            return Path(hf_hub_download(self._repo_id, name, revision=commit))
        except errors.LocalEntryNotFoundError as error:
            if not constants.HF_HUB_OFFLINE:  # only the hub can say that a file is absent, and it did not answer
                raise CheckpointError(
                    f"{name} cannot be downloaded: {_one_line(error.__cause__ or error)}. "
                    "Try again, or set HF_HUB_OFFLINE=1 to use the cache alone"
                ) from error
            self._uncached.add(name)
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(f"{name} cannot be downloaded: {_one_line(error)}") from error

    def absent(self, name: str) -> str:
        return f"the hub is offline, and the cache has no {name}" if self._uncached else super().absent(name)

    def read_settings(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        settings = super().read_settings(names := set(names))
        if not settings and names & self._uncached:  # default settings in their place could be silently wrong
            raise CheckpointError(
                f"{self.absent('preprocessing settings')}. "
                f"Load it once online; or, to use the released settings, load the folder {self.path}"
            )
        return settings

    def scan(self) -> dict[str, list[str]]:
        """Only the files' headers are downloaded."""
        from huggingface_hub import HfApi, constants

        if constants.HF_HUB_OFFLINE:
            return super().scan()
        hub, commit = HfApi(), self.path.name
        try:
            return {
                name: list(hub.parse_safetensors_file_metadata(self._repo_id, name, revision=commit).tensors)
                for name in _weight_files(hub.list_repo_files(self._repo_id, revision=commit))
            }
        except Exception as error:
            raise CheckpointError(f"the hub did not list the weight files: {_one_line(error)}") from error


def open_source(source: str | os.PathLike[str], revision: str | None) -> Folder:
    """A string that names no folder is a hub id."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        if revision is not None:
            raise InputError(f"revision applies to hub ids, but {source} is a folder")
        return Folder(path)
    if os.path.exists(path):
        raise CheckpointError(f"this is a file: give the folder that holds {CONFIG} and the safetensors files")
    if not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise CheckpointError("no such folder")
    return Repository(source, revision)


def _weight_files(names: Iterable[str]) -> list[str]:
    """Not an adapter's, those in subfolders, or hidden ones such as macOS leaves."""
    files = (name for name in names if name.endswith(".safetensors") and name != ADAPTER_WEIGHTS)
    return sorted(name for name in files if "/" not in name and not name.startswith("."))


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
