"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face hub."""

import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from fusedvit.errors import CheckpointError, InputError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 1 << 28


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
        """Each tensor's shard, if the weights are sharded. As in transformers, a single file wins over an index."""
        if self.find(WEIGHTS) or (index := self.read_json(INDEX)) is None:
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

    def unindexed_files(self) -> list[str]:
        """The weight files of a checkpoint that has no index. Hidden ones, such as macOS leaves, are not among them."""
        return [WEIGHTS] if self.find(WEIGHTS) else sorted(path.name for path in self.path.glob("[!.]*.safetensors"))


class Repository(Folder):
    """One commit's folder in huggingface_hub's cache, which fills as files are asked for."""

    remote = True

    def __init__(self, repo_id: str, revision: str | None) -> None:
        from huggingface_hub import hf_hub_download

        self._repo_id = repo_id
        self._unreachable: set[str] = set()
        try:
            super().__init__(Path(hf_hub_download(repo_id, CONFIG, revision=revision)).parent)
        except Exception as error:  # the HTTP library, and so the errors' base, depends on huggingface_hub's version
            raise CheckpointError(f"no such folder, and the hub gave no {CONFIG}: {_one_line(error)}") from error

    def find(self, name: str) -> Path | None:
        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

        commit = self.path.name
        try:
            if try_to_load_from_cache(self._repo_id, name, revision=commit) is _CACHED_NO_EXIST:
                return None
            return Path(hf_hub_download(self._repo_id, name, revision=commit))
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise CheckpointError(f"{name} cannot be downloaded: {_one_line(error.__cause__)}") from error
            self._unreachable.add(name)
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(f"{name} cannot be downloaded: {_one_line(error)}") from error

    def absent(self, name: str) -> str:
        return f"the hub is offline, and the cache has no {name}" if self._unreachable else super().absent(name)

    def read_settings(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        settings = super().read_settings(names := set(names))
        if not settings and names & self._unreachable:  # default settings in their place could be silently wrong
            raise CheckpointError(
                f"{self.absent('preprocessing settings')}. "
                f"Load it once online; or, to use the released settings, load the folder {self.path}"
            )
        return settings

    def unindexed_files(self) -> list[str]:
        return [WEIGHTS] if self.find(WEIGHTS) else []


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


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
