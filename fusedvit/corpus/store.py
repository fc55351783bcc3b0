"""The output folder: which files are up to date, and which may be replaced. Their own headers tell."""

import errno
import hashlib
import os
from typing import NamedTuple

from fusedvit.corpus import atomic
from fusedvit.corpus.claim import ADVICE, Claim, OutputFolderError
from fusedvit.corpus.embeddings import read_embeddings
from fusedvit.corpus.format import Metadata, format_fault, read_header, serialize
from fusedvit.corpus.naming import as_text, output_name
from fusedvit.corpus.recipe import Recipe
from fusedvit.corpus.sources import Source
from fusedvit.errors import InputError
from fusedvit.vit.output import VisionOutput

HOPELESS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class Order(NamedTuple):
    """An output to be made."""

    source: Source
    path: str
    metadata: Metadata


class Store:
    def __init__(self, folder: str, recipe: Recipe, overwrite: bool, verify: bool) -> None:
        self._folder, self._recipe, self._overwrite, self._verify = folder, recipe, overwrite, verify
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise OutputFolderError(f"cannot create the folder {folder}: {error.strerror}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OutputFolderError(f"cannot write in the folder {folder}")
        self.claim = Claim(folder, recipe, overwrite)

    def order(self, source: Source) -> Order | None:
        """None if the source's output is up to date. The source is read only if its place or times are new."""
        path = os.path.join(self._folder, output_name(source.name))
        place = {"source_id": hashlib.sha256(os.fsencode(source.path)).hexdigest(), "source_stamp": source.stamp()}
        old = _metadata_at(path)
        usable = old if old and self._is_usable(old, path) else {}
        if place.items() <= usable.items():
            return None
        content = {"source_sha256": _file_sha256(source.path)}
        if content.items() <= usable.items():
            return None
        made_with = self._recipe.metadata(source.is_video)
        order = Order(source, path, made_with | place | content | {"source": as_text(source.name)})
        self._check_replaceable(old, order)
        return order

    def write(self, order: Order, output: VisionOutput) -> None:
        if order.source.stamp() != order.metadata["source_stamp"]:
            raise InputError("it changed while it was being encoded")
        pieces = serialize(output, order.metadata)
        self.claim.check()
        try:
            atomic.write(
                order.path, pieces, self._folder, lambda: self._check_replaceable(_metadata_at(order.path), order)
            )
        except OSError as error:
            kind = OutputFolderError if error.errno in HOPELESS else InputError
            raise kind(f"cannot write {order.path}: {error.strerror}") from error

    def _is_usable(self, old: Metadata, path: str) -> bool:
        if format_fault(old) or self._recipe.difference_of(old):
            return False
        try:
            return not self._verify or bool(read_embeddings(path))
        except InputError:
            return False

    def _check_replaceable(self, old: Metadata | None, order: Order) -> None:
        """An output belongs to its source: the file at the same path, or one with the same content."""
        if old is None or self._overwrite:
            return
        fault = format_fault(old)
        if not fault and all(old.get(key) != order.metadata[key] for key in ("source_id", "source_sha256")):
            fault = "holds the embeddings of a different file"
        if not fault and (difference := self._recipe.difference_of(old)):
            fault = f"was made with {difference}"
        if fault:
            raise InputError(f"{order.path} {fault}: {ADVICE}")


def _metadata_at(path: str) -> Metadata | None:
    """None if there is nothing there to keep."""
    try:
        with open(path, "rb") as file:
            return read_header(file)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot use {path}: {error.strerror}") from error


def _file_sha256(path: str) -> str:
    digest = hashlib.sha256()  # `hashlib.file_digest` needs Python 3.11
    with open(path, "rb") as file:
        while piece := file.read(1 << 18):
            digest.update(piece)
    return digest.hexdigest()
