"""A file as the items that it holds: a document's pages, a shard's members, or just itself.

    for member in media.members(path, skip=lambda number, name: number in finished):  # one thread; raises nothing
        pool.submit(member.prepare, preprocessing)  # any thread, at any later time; InputError if it is broken

Memory does not grow with the file's length, as long as the caller lets go of the members that it has prepared.
"""

import io
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from fusedvit.errors import InputError
from fusedvit.media import pages, shards
from fusedvit.media.limits import MAX_MEMBERS
from fusedvit.media.pictures import IMAGE_SUFFIXES
from fusedvit.media.prepare import Prepared, prepare_image, prepare_video
from fusedvit.media.settings import Preprocessing
from fusedvit.media.sources import (
    FILES,
    HEAD,
    PATHS,
    Entry,
    Load,
    MissingExtra,
    blame,
    broken,
    holding,
    name_of,
    stream_of,
    suffix_of,
)
from fusedvit.media.videos import VIDEO_SUFFIXES

# For `name.lower().endswith`. These files may hold several items. A TIFF of one page is a plain picture.
CONTAINER_SUFFIXES = (*pages.SUFFIXES, ".parquet", ".tar", ".tar.bz2", ".tar.gz", ".tar.xz", ".tbz2", ".tgz", ".txz")
Skip = Callable[[int, str | None], bool]


class Member(NamedTuple):
    """One picture or video, not yet decoded."""

    number: int
    """Its place among the file's members, from 0. Broken and skipped ones count, so it is the same on every reading."""
    name: str | None
    """None for a plain picture, or a file that cannot be opened. Otherwise "page 3" (from 1), a path in a tar such as
    "a/b.jpg" or "a/b.pdf page 3", or "row 7 image cat.jpg" (from 0, with the column and any stored file name).
    It is the file's own text: it may repeat, be long, hold any character or lead out of a folder."""
    label: str
    """The file and the name, as errors give them."""
    load: Load
    is_video: bool = False
    """A video file in a shard. An animation that is taken as video shows only later, by `Prepared.timestamps`."""

    def prepare(self, preprocessing: Preprocessing, *, pin: bool = False) -> Prepared:
        """Decode and resize. A broken member raises an `InputError` that begins with its label."""
        with blame(None, self.label):
            source = self.load(preprocessing)
        return (prepare_video if self.is_video else prepare_image)(source, preprocessing, self.label, pin=pin)


def members(source: Any, label: str = "image", skip: Skip | None = None) -> Generator[Member, None, None]:
    """The items of a PDF, TIFF, tar or Parquet file, in order. Any other picture source is its own one member.

    `skip(number, name)` is asked first, and a member for which it is true is neither read nor yielded.
    A fault that ends the reading, such as a cut or a missing extra, is a last member whose `prepare` raises.
    """
    label = name_of(source) or label
    with closing(_entries(source)) as entries:
        for number in itertools.count():
            try:
                entry = _next(entries, number)
            except Exception as error:
                name = "the rest" if number else None
                yield Member(number, name, _label(label, name), broken(error))
                return
            if entry is None:
                return
            if not (skip and skip(number, entry.name)):
                yield Member(number, entry.name, _label(label, entry.name), _fetch(entry), entry.is_video)


def count_members(source: Any) -> int:
    """How many members `members` yields. It decodes nothing, but reads a compressed tar to its end."""
    passed = itertools.count()
    faults = sum(1 for _ in members(source, skip=lambda number, name: next(passed) >= 0))
    return next(passed) + faults


def _next(entries: Iterator[Entry], number: int) -> Entry | None:
    entry = next(entries, None)
    if entry is None and not number:
        raise InputError("it holds no pictures")
    if entry and number == MAX_MEMBERS:
        raise InputError(f"it has more members than the limit of {MAX_MEMBERS:,}")
    return entry


def _fetch(entry: Entry) -> Load:
    try:
        return entry.fetch()
    except Exception as error:
        return broken(error)


def _label(file: str, name: str | None) -> str:
    return file if name is None else f"{file}: {name}"


def _entries(source: Any) -> Generator[Entry, None, None]:
    if not isinstance(source, FILES) or _is_plain_picture(source):
        yield Entry(None, partial(holding, source))
        return
    with stream_of(source) as (head, file):
        if shards.is_tar(head):
            yield from _archive(file, head)
        elif shards.is_parquet(head):
            yield from shards.parquet_images(file if file.seekable() else io.BytesIO(file.read()))
        else:  # workers open a path for themselves, but a pipe or a caller's file can be read only here
            yield from pages.entries(source if isinstance(source, PATHS) and file.seekable() else file.read(), head)


def _is_plain_picture(source: Any) -> bool:
    """Trusting the suffix leaves all reading of such files to the workers, which matters on a network's disk."""
    return isinstance(source, PATHS) and suffix_of(os.fsdecode(source)) in IMAGE_SUFFIXES.difference(pages.SUFFIXES)


def _archive(file: BinaryIO, head: bytes) -> Iterator[Entry]:
    for name, read in shards.tar_files(file, head):
        suffix = suffix_of(name)
        if os.path.basename(name).startswith("._"):  # where macOS keeps a file's attributes
            continue
        if suffix in pages.SUFFIXES:
            yield from _document(name, read)
        elif suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES or read is shards.lost:
            yield Entry(name, partial(shards.fetch, read), suffix in VIDEO_SUFFIXES)


def _document(name: str, read: Callable[[], bytes]) -> Iterator[Entry]:
    """The pages of a PDF or TIFF in an archive."""
    try:
        data = read()
        for entry in pages.entries(data, data[:HEAD]):
            yield entry._replace(name=name if entry.name is None else f"{name} {entry.name}")
    except MissingExtra:
        raise  # to go on would give the later members other numbers than they will have once it is installed
    except Exception as error:
        yield Entry(name, partial(broken, error))
