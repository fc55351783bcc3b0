"""Finds the pictures, videos, documents and shards in the files and folders given, in constant memory."""

import os
import random
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from fusedvit.corpus import atomic, naming
from fusedvit.corpus.outcome import Failed
from fusedvit.errors import InputError
from fusedvit.media import CONTAINER_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES

# Hidden without a dot: the bins, indexes and thumbnails of Windows and of network drives.
SYSTEM_FOLDERS = frozenset({"$recycle.bin", "system volume information", "#recycle", "@recycle", "@eadir"})
Identity = tuple[int, int]
DOCUMENT_KINDS = {".pdf": "pdf", ".tif": "tiff", ".tiff": "tiff", ".parquet": "parquet"}
SAMPLE_SIZES = {"picture": 32, "video": 4}
SAMPLED_CONTAINERS = 8


class Source(NamedTuple):
    root: str
    """Absolute, without symbolic links."""
    name: str
    """Relative to the root."""
    is_given: bool = False
    """By name, and not found in a folder."""

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.name)

    @property
    def kind(self) -> str:
        return _kind(self.name)

    @property
    def is_video(self) -> bool:
        return self.kind == "video"

    @property
    def may_be_container(self) -> bool:
        """Whether it may hold pages or members. Only its content tells for certain."""
        return self.kind not in ("picture", "video")

    def weight(self) -> int:
        """What its outputs' size is taken to be proportional to, among files of its kind."""
        try:
            return os.path.getsize(self.path) if self.may_be_container else 1
        except OSError:
            return 0

    def stamp(self) -> str:
        """Changes whenever the file may have. The change time tells even when a tool restores the modification time."""
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise InputError("not a regular file")
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Ignored(NamedTuple):
    """A file that is of no kind that can be encoded, or a folder that the walk stays out of."""

    is_folder: bool


@dataclass
class Sample:
    """Of the files of one kind: their number, their whole weight, and a few of them drawn evenly."""

    files: int = 0
    weight: int = 0
    sources: list[Source] = field(default_factory=list)

    def add(self, source: Source, chance: random.Random) -> None:
        self.files, self.weight = self.files + 1, self.weight + source.weight()
        if len(self.sources) < SAMPLE_SIZES.get(source.kind, SAMPLED_CONTAINERS):
            self.sources.append(source)
        elif (place := chance.randrange(self.files)) < len(self.sources):
            self.sources[place] = source


class Census(NamedTuple):
    files: int
    """That iteration gives."""
    ignored: int
    hidden: int
    """Folders."""
    samples: list[Sample]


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
        counts: Counter[Ignored | None] = Counter()
        samples: dict[str, Sample] = defaultdict(Sample)
        chance = random.Random(0)
        for found in self._all():
            counts[found if isinstance(found, Ignored) else None] += 1
            if isinstance(found, Source):
                samples[found.kind].add(found, chance)
        ignored, hidden = counts[Ignored(is_folder=False)], counts[Ignored(is_folder=True)]
        return Census(counts[None], ignored, hidden, list(samples.values()))

    def _all(self) -> Iterator[Source | Failed | Ignored]:
        for name in self._given:
            source = Source(self._root, name, is_given=True)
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


def _kind(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    if name.lower().endswith(CONTAINER_SUFFIXES):
        return DOCUMENT_KINDS.get(suffix, "tar")
    return "picture" if suffix in IMAGE_SUFFIXES else "video" if suffix in VIDEO_SUFFIXES else "unknown"


def _is_media(name: str) -> bool:
    # macOS keeps a file's attributes beside it in ._NAME, on disks and in archives.
    return _kind(name) != "unknown" and not name.startswith("._")


def _is_ours(name: str) -> bool:
    return name.endswith(naming.SUFFIX) or name == naming.RECIPE or bool(atomic.PARTIAL.fullmatch(name))
