"""The pages of a PDF or a TIFF, each to be drawn later and on any thread."""

import itertools
import math
import os
import queue
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from fusedvit.errors import InputError
from fusedvit.media.limits import MAX_PAGES, check_size
from fusedvit.media.pictures import image_pixels, open_image
from fusedvit.media.settings import Preprocessing
from fusedvit.media.sources import Entry, Load, holding, open_file, require
from fusedvit.media.tiff import is_tiff, page_numbers

SUFFIXES = (".pdf", ".tif", ".tiff")
PAGES_PER_OPENING = 32  # PDFium keeps all that it has parsed, scans included, until the document is closed
POINTS_PER_INCH = 72
_PDFIUM = threading.RLock()  # it allows one call at a time in a process, even on different documents
File = str | os.PathLike[str] | bytes


def entries(source: File, head: bytes) -> Iterator[Entry]:
    """One entry a page. A file that is no document, or a TIFF of one page, is one entry with no name."""
    loads: Iterator[Load] | None = None
    if is_tiff(head):
        loads = _tiff_pages(source)
    elif _is_pdf(head):
        loads = _pdf_pages(source)
    if loads is None:
        yield Entry(None, partial(holding, source))
        return
    for number, load in enumerate(loads, 1):
        yield Entry(f"page {number}", partial(_itself, load))


def _itself(load: Load) -> Load:
    return load


def _is_pdf(head: bytes) -> bool:
    """Servers and mailers leave text before the signature. A picture that merely quotes it has zero bytes first."""
    before, found, _ = head.partition(b"%PDF-")
    return bool(found) and b"\0" not in before


def _check_pages(count: int) -> None:
    if count > MAX_PAGES:
        raise InputError(f"it has more pages than the limit of {MAX_PAGES:,}")


def _pdf_pages(source: File) -> Iterator[Load]:
    pdf = _Pdf(source)
    count = pdf.count()
    _check_pages(count)
    for number in range(count):
        if number and number % PAGES_PER_OPENING == 0:
            pdf = _Pdf(source)
        yield partial(pdf.draw, number)


class _Pdf:
    """Opened when first needed, and closed when the last page that refers to it is dropped."""

    def __init__(self, source: File) -> None:
        self._pdfium = require("pypdfium2", "PDF", "pdf", "pypdfium2")
        self._source = source if isinstance(source, bytes) else os.path.abspath(source)
        self._document: Any = None

    def count(self) -> int:
        with _PDFIUM:
            return len(self._open())

    def draw(self, number: int, preprocessing: Preprocessing) -> np.ndarray:
        """As a viewer shows it: cropped, turned, on white, with its annotations and what was typed into its forms."""
        scale = preprocessing.dpi / POINTS_PER_INCH
        with _PDFIUM, closing(self._open()[number]) as page:
            width, height = (math.ceil(side * scale) for side in page.get_size())
            check_size(height, width, f" at dpi={preprocessing.dpi:g}")
            with closing(page.render(scale, rev_byteorder=True)) as bitmap:
                return bitmap.to_numpy()  # the buffer is Python's, and outlives the bitmap

    def _open(self) -> Any:
        if self._document is None:
            try:
                document = self._pdfium.PdfDocument(self._source)
            except self._pdfium.PdfiumError as error:
                is_locked = error.err_code == self._pdfium.raw.FPDF_ERR_PASSWORD
                raise InputError("it needs a password" if is_locked else f"not a complete PDF: {error}") from error
            weakref.finalize(self, _close_pdf, document)
            document.init_forms()
            self._document = document
        return self._document


def _close_pdf(document: Any) -> None:
    with _PDFIUM:
        document.close()


def _tiff_pages(source: File) -> Iterator[Load] | None:
    tiff = _Tiff(source)
    numbers = list(itertools.islice(page_numbers(tiff.open()), MAX_PAGES + 1))
    _check_pages(len(numbers))
    return (partial(tiff.draw, number) for number in numbers) if len(numbers) > 1 else None


class _Tiff:
    """Each page is reached through all before it, so readers that know the way are kept: one for each busy thread."""

    def __init__(self, source: File) -> None:
        self._source = source
        self._idle: queue.SimpleQueue[Image.Image] = queue.SimpleQueue()
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)

    def open(self) -> Image.Image:
        image = open_image(self._files.enter_context(open_file(self._source)))
        if image is None:
            raise InputError("not a TIFF in a supported format")
        return image

    def draw(self, number: int, _: Preprocessing) -> np.ndarray:
        try:
            image = self._idle.get_nowait()
        except queue.Empty:
            image = self.open()
        try:
            image.seek(number)
            pixels = image_pixels(image)
        except BaseException:
            image.close()  # it may still hold another page's pixels
            raise
        self._idle.put(image)
        return pixels
