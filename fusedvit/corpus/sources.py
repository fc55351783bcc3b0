"""Finds the pictures and videos in the files and folders given, in constant memory."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from fusedvit.corpus import atomic, naming
from fusedvit.corpus.outcome import Failed
from fusedvit.errors import InputError
from fusedvit.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES

# Hidden without a dot: the bins, indexes and thumbnails of Windows and of network drives.
SYSTEM_FOLDERS = frozenset({"$recycle.bin", "system volume information", "#recycle", "@recycle", "@eadir"})
Identity = tuple[int, int]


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
    """A file that is neither a picture nor a video, or a folder that the walk stays out of."""

    is_folder: bool


class Census(NamedTuple):
    files: int
    """That iteration gives."""
    ignored: int
    hidden: int
    """Folders."""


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

    def count(self) -> Census:
        counts = Counter(found if isinstance(found, Ignored) else None for found in self._all())
        return Census(counts[None], counts[Ignored(is_folder=False)], counts[Ignored(is_folder=True)])

    def _all(self) -> Iterator[Source | Failed | Ignored]:
        for name in self._given:
            source = Source(self._root, name)
            if os.path.isdir(source.path):
                yield from self._walk(source, _lineage(source.path))
            else:
                yield source

    def _walk(self, folder: Source, above: frozenset[Identity]) -> Iterator[Source | Failed | Ignored]:
        """`above` is the folder and all that hold it. A link to one of those would loop, or lead to its siblings."""
        try:
            with os.scandir(folder.path) as entries:
                for entry in entries:
                    source = Source(self._root, os.path.join(folder.name, entry.name))
                    if source.name in self._given:
                        continue
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        yield from self._enter(source, entry.is_symlink(), above)
                    elif _is_media(entry.name):
                        yield source
                    elif not _is_ours(entry.name):
                        yield Ignored(is_folder=False)
        except OSError as error:
            yield Failed.of(folder.path, error)

    def _enter(self, folder: Source, is_link: bool, above: frozenset[Identity]) -> Iterator[Source | Failed | Ignored]:
        name = os.path.basename(folder.name)
        try:
            identity = _identity(folder.path)
            if name.startswith(".") or name.lower() in SYSTEM_FOLDERS or identity in above:
                yield Ignored(is_folder=True)
            else:
                yield from self._walk(folder, above | (_lineage(folder.path) if is_link else {identity}))
        except OSError as error:
            yield Failed.of(folder.path, error)


def _identity(folder: str | PurePath) -> Identity:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _lineage(folder: str) -> frozenset[Identity]:
    """The folder and all that hold it, under the name given and with links resolved."""
    paths = PurePath(folder), PurePath(os.path.realpath(folder))
    return frozenset(_identity(holder) for path in paths for holder in (path, *path.parents))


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


def _is_ours(name: str) -> bool:
    return name.endswith(naming.SUFFIX) or name == naming.RECIPE or bool(atomic.PARTIAL.fullmatch(name))
