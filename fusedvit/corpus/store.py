"""The output folder: which files are up to date, and which may be replaced. Their own headers tell."""

import contextlib
import errno
import hashlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from fusedvit.corpus import atomic, naming
from fusedvit.corpus.claim import ADVICE, Claim, OutputFolderError
from fusedvit.corpus.embeddings import read_embeddings
from fusedvit.corpus.format import Metadata, format_fault, read_header, serialize
from fusedvit.corpus.recipe import Recipe
from fusedvit.corpus.sources import Source
from fusedvit.errors import InputError
from fusedvit.media import Prepared
from fusedvit.vit.output import VisionOutput

MAX_MEMBER_NAME = 4096  # characters kept in the header
PDF_PAGE = re.compile(r"(^|\.pdf )page \d+$", re.IGNORECASE)
HOPELESS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class Order(NamedTuple):
    """An output to be made."""

    source: Source
    path: str
    metadata: Metadata
    label: str
    """The source and any member, for messages."""
    is_first_frame: bool = False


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
        """For the whole file, or None if its one output is up to date. It is read only if its place or stamp is new."""
        path = os.path.join(self._folder, naming.output_name(source.name))
        place = {"source_id": hashlib.sha256(os.fsencode(source.path)).hexdigest(), "source_stamp": source.stamp()}
        old = _metadata_at(path)
        usable = old if old and self._is_usable(old, path) else {}
        if place.items() <= usable.items():
            return None
        item_path, item = next(self._items(source), ("", None))  # they are all of one content, so any will do
        is_known = item and place.items() <= item.items()
        content = {"source_sha256": item["source_sha256"] if item and is_known else _file_sha256(source.path)}
        if content.items() <= usable.items():
            return None
        order = Order(source, path, place | content | {"source": naming.as_text(source.name)}, source.path)
        self._check_replaceable(old, order)
        self._check_replaceable(item, order._replace(path=item_path))
        return order

    def member_order(self, whole: Order, number: int, name: str) -> Order:
        path = os.path.join(self._items_folder(whole.source), naming.member_name(number, name))
        member = {"member": naming.as_text(name[:MAX_MEMBER_NAME]), "member_number": str(number)}
        return Order(whole.source, path, {**whole.metadata, **member}, f"{whole.label}: {name[:MAX_MEMBER_NAME]}")

    def is_done(self, member: Order) -> bool:
        old = _metadata_at(member.path) or {}
        return old.get("source_sha256") == member.metadata["source_sha256"] and self._is_usable(old, member.path)

    def drop_outdated(self, whole: Order) -> None:
        """Before a container's first member: delete what was made of its earlier content, which may have had more."""
        self._drop_outdated_items(whole)
        old = _metadata_at(whole.path)
        if old and not format_fault(old) and old.get("source_sha256") != whole.metadata["source_sha256"]:
            self._delete(whole.path, old, whole)

    def with_recipe(self, order: Order, prepared: Prepared) -> Order:
        """Which settings bear on an item shows only once it has been decoded."""
        member = order.metadata.get("member", "")
        is_video, name = prepared.timestamps is not None, member or order.source.name
        is_animation = prepared.is_first_frame or (is_video and not order.source._replace(name=name).is_video)
        is_pdf = order.source.kind != "tiff" and bool(PDF_PAGE.search(member))
        made_with = self._recipe.metadata(is_video, is_animation, is_pdf)
        return order._replace(metadata={**order.metadata, **made_with}, is_first_frame=prepared.is_first_frame)

    def write(self, order: Order, output: VisionOutput) -> None:
        if order.source.stamp() != order.metadata["source_stamp"]:
            raise InputError("it changed while it was being encoded")
        pieces = serialize(output, order.metadata)
        self.claim.check()
        try:
            if "member" not in order.metadata:
                self._drop_outdated_items(order)  # a TIFF that had several pages, and has one now
            atomic.write(
                order.path, pieces, self._folder, lambda: self._check_replaceable(_metadata_at(order.path), order)
            )
        except OSError as error:
            kind = OutputFolderError if error.errno in HOPELESS else InputError
            raise kind(f"cannot write {order.path}: {error.strerror}") from error

    def _items_folder(self, source: Source) -> str:
        return os.path.join(self._folder, naming.items_name(source.name))

    def _items(self, source: Source) -> Iterator[tuple[str, Metadata]]:
        """The outputs that pages or members of a file with this name have, in no order."""
        if source.may_be_container:
            with contextlib.suppress(FileNotFoundError), os.scandir(self._items_folder(source)) as entries:
                for entry in entries:
                    stored = _metadata_at(entry.path) if naming.MEMBER.fullmatch(entry.name) else None
                    if stored and not format_fault(stored) and {"member", "source_sha256"} <= stored.keys():
                        yield entry.path, stored

    def _drop_outdated_items(self, whole: Order) -> None:
        for path, stored in self._items(whole.source):
            if stored["source_sha256"] == whole.metadata["source_sha256"]:
                return  # none is written until all the earlier ones are gone
            self._delete(path, stored, whole)

    def _delete(self, path: str, stored: Metadata, whole: Order) -> None:
        self._check_replaceable(stored, whole._replace(path=path))  # another run may have written it since the order
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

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
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(1 << 18):
            digest.update(piece)
    return digest.hexdigest()
