"""The files in a tar and the pictures in a Parquet table, read once from front to back. Nothing is unpacked to disk."""

import bisect
import importlib
import itertools
import json
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from fusedvit.errors import InputError
from fusedvit.media.limits import MAX_MEMBER_BYTES
from fusedvit.media.pictures import IMAGE_SUFFIXES
from fusedvit.media.sources import Entry, Load, holding, require

COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
ROWS_PER_READ = 16
READ_BUFFER = 1 << 20  # without one, Arrow reads a row group's whole column at once
Read = Callable[[], bytes]


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" or head.startswith(tuple(COMPRESSIONS))


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def fetch(read: Read) -> Load:
    return holding(read())


def lost() -> bytes:
    """Stands for reading a member whose name is unknown."""
    raise InputError("its header is damaged")


def tar_files(file: BinaryIO, head: bytes) -> Iterator[tuple[str, Read]]:
    """Each file's name, and a way to read it that lasts until the next is asked for."""
    mode: Any = "r:" if file.seekable() else "r|"
    damage: list[int] = []
    is_ended = False

    class Header(tarfile.TarInfo):
        """`tarfile` takes a damaged or missing header for the archive's end, or passes over it, and says nothing."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal is_ended
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                is_ended = is_ended or kind == "EOFHeaderError"
                if kind == "InvalidHeaderError" and not damage:
                    damage.append(archive.offset)
                raise
            is_ended = False
            return header

    # With ignore_zeros it reads on past damage, and through archives that were joined end to end.
    with tarfile.open(fileobj=_decompressed(file, head), mode=mode, tarinfo=Header, ignore_zeros=True) as archive:
        while True:
            header = archive.next()
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            if damage:
                yield f"byte {damage.pop()}", lost
            if header is None:
                break
            if not header.isdir():
                yield header.name, partial(_read_member, archive, header)
    if not is_ended:
        raise InputError("it is truncated: the archive's end is missing")


def _decompressed(file: BinaryIO, head: bytes) -> BinaryIO:
    """Left to guess, `tarfile` would scan a compressed file for plain headers, and stop at the first of its streams."""
    for magic, module in COMPRESSIONS.items():
        if head.startswith(magic):
            return importlib.import_module(module).open(file)
    return file


def _read_member(archive: tarfile.TarFile, header: tarfile.TarInfo) -> bytes:
    if header.size > MAX_MEMBER_BYTES:
        raise InputError(f"its {header.size:,} bytes are over the limit of {MAX_MEMBER_BYTES:,}")
    if not header.isfile() or not (file := archive.extractfile(header)):
        raise InputError("it is a link or a device: write the archive with tar --dereference --hard-dereference")
    return file.read()


def parquet_images(file: BinaryIO) -> Iterator[Entry]:
    """Row by row, and in a row column by column. A null is no picture. Only names are read until one is fetched."""
    parquet = require("pyarrow.parquet", "Parquet", "parquet", "pyarrow")
    table = parquet.ParquetFile(file, buffer_size=READ_BUFFER, pre_buffer=False, page_checksum_verification=True)
    columns = _image_columns(table)
    if not columns:
        raise InputError(f"it has no image column among {', '.join(table.schema_arrow.names)}")
    pictures = _Rows(table, list(columns))
    outlines = _Rows(table, [leaf for leaf in columns.values() if leaf])
    for row in range(table.metadata.num_rows):
        for column, leaf in columns.items():
            outline = outlines.cell(row, column).as_py() if leaf else {}
            for place, stored in enumerate(outline) if isinstance(outline, list) else [(None, outline)]:
                if stored is not None:
                    name = f"row {row} {column}{'' if place is None else [place]} {stored.get('path') or ''}".rstrip()
                    yield Entry(name, partial(fetch, partial(_read_cell, pictures, row, column, place)))


def _image_columns(table: Any) -> dict[str, str | None]:
    """Each column of pictures, with its leaf that holds their file names. Plain bytes have none."""
    import pyarrow

    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    leaves = [leaf.path for leaf in table.schema]
    columns: dict[str, str | None] = {}
    for field in table.schema_arrow:
        name, kind = field.name, getattr(field.type, "value_type", field.type)
        if pyarrow.types.is_struct(kind) and {part.name for part in kind} == {"bytes", "path"}:
            if name not in features or '"Image"' in json.dumps(features[name]):  # sound is stored in the same way
                columns[name] = next(leaf for leaf in leaves if leaf.startswith(f"{name}.") and leaf.endswith(".path"))
        elif field.type in (pyarrow.binary(), pyarrow.large_binary()) and f".{name}" in {".image", *IMAGE_SUFFIXES}:
            columns[name] = None
    return columns


def _read_cell(rows: "_Rows", row: int, column: str, place: int | None) -> bytes:
    cell = rows.cell(row, column)
    value = (cell if place is None else cell[place]).as_py()
    data = value["bytes"] if isinstance(value, dict) else value
    if data is None:
        raise InputError("it holds no bytes, and a path in a table is not followed")
    return data


class _Rows:
    """Some columns, read forwards a few rows at a time. Row groups that nobody asks for are not read."""

    def __init__(self, table: Any, columns: list[str]) -> None:
        self._read = partial(table.iter_batches, ROWS_PER_READ, columns=columns, use_threads=False)
        sizes = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
        self._starts = [0, *itertools.accumulate(sizes)]
        self._group = self._end = -1
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None

    def cell(self, row: int, column: str) -> Any:
        group = bisect.bisect_right(self._starts, row) - 1
        if group != self._group:
            self._group, self._end, self._batches = group, self._starts[group], self._read(row_groups=[group])
        while row >= self._end:
            self._batch = next(self._batches, None)
            if self._batch is None:
                raise InputError("its row group is damaged")
            self._end += len(self._batch)
        return self._batch[column][row - self._end]
