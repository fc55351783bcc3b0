"""Finds the pictures and videos in the files and folders given, in constant memory."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from fusedvit.corpus import atomic, naming
from fusedvit.corpus.outcome import Failed
from fusedvit.errors import InputError
from fusedvit.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES


class Source(NamedTuple):
    root: str
    """Absolute, without symbolic links."""
    name: str
    """Relative to the root."""

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.name)

    @property
    def is_video(self) -> bool:
        return _suffix(self.name) in VIDEO_SUFFIXES

    def stamp(self) -> str:
        """Changes whenever the file may have. The change time tells even when a tool restores the modification time."""
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise InputError("not a regular file")
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Ignored(NamedTuple):
    """A file in a folder that is neither a picture nor a video."""

    path: str


class Sources:
    """Every file once, named relative to one root, so that two files never share a name.

    The root is by default the deepest folder that holds all inputs.
    """

    def __init__(self, inputs: Iterable[str], root: str | None = None) -> None:
        paths = [_absolute(path) for path in inputs]
        if root is None:
            root = os.path.commonpath([path if os.path.isdir(path) else os.path.dirname(path) for path in paths])
        root = _absolute(root)
        if outside := [path for path in paths if not PurePath(path).is_relative_to(root)]:
            raise InputError(f"{outside[0]} is not inside --root {root}")
        self._root = os.path.realpath(root)
        self._given = dict.fromkeys("" if path == root else os.path.relpath(path, root) for path in paths)

    def __iter__(self) -> Iterator[Source | Failed]:
        return (found for found in self._all() if not isinstance(found, Ignored))

    def count(self) -> tuple[int, int]:
        """How many files iteration gives, and how many others it passes over."""
        counts = [0, 0]
        for found in self._all():
            counts[isinstance(found, Ignored)] += 1
        return counts[0], counts[1]

    def _all(self) -> Iterator[Source | Failed | Ignored]:
        for name in self._given:
            source = Source(self._root, name)
            if os.path.isdir(source.path):
                yield from self._walk(source, frozenset())
            else:
                yield source

    def _walk(self, folder: Source, above: frozenset[tuple[int, int]]) -> Iterator[Source | Failed | Ignored]:
        try:
            status = os.stat(folder.path)
            identity = (status.st_dev, status.st_ino)
            if identity in above:  # a link back to a folder that is being walked
                return
            with os.scandir(folder.path) as entries:
                for entry in entries:
                    source = Source(self._root, os.path.join(folder.name, entry.name))
                    if source.name in self._given:
                        continue
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        yield from self._walk(source, above | {identity})
                    elif _is_media(entry.name):
                        yield source
                    elif not (entry.name.endswith(naming.SUFFIX) or atomic.PARTIAL.fullmatch(entry.name)):
                        yield Ignored(entry.path)
        except OSError as error:
            yield Failed.of(folder.path, error)


def _absolute(path: str) -> str:
    """Links keep the names that the user sees, except before `..`, where only the system knows what is meant."""
    try:
        os.lstat(path)  # a mistyped input would move the root, and so rename every output
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    parts = PurePath(path).parts
    cut = max((number + 1 for number, part in enumerate(parts) if part == os.pardir), default=0)
    return os.path.abspath(os.path.join(os.path.realpath(PurePath(*parts[:cut])), *parts[cut:]))


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_media(name: str) -> bool:
    suffix = _suffix(name)
    # macOS keeps a file's attributes beside it in ._NAME, on disks and in archives.
    return (suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES) and not name.startswith("._")
