"""Opening what a caller hands over, and naming it when it is bad."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO

from fusedvit.errors import InputError

PATHS = (str, os.PathLike)
FILES = (*PATHS, bytes, bytearray, memoryview, io.IOBase)
_LOCKS = [threading.Lock() for _ in range(61)]


def lock_for(source: object) -> AbstractContextManager[bool]:
    """Reading a file object or an unloaded PIL image moves its position, and a caller may list either twice."""
    return _LOCKS[id(source) % len(_LOCKS)]


def open_file(source: Any) -> BinaryIO:
    """A seekable file of our own. A caller's file object is read from its start, as Pillow does, and left open."""
    if isinstance(source, PATHS):
        if re.match(r"\w\w+://|data:\w+/", str(source)) and not os.path.exists(source):
            raise InputError("URLs are not fetched: pass a path or the file's bytes")
        return open(source, "rb")
    if isinstance(source, io.IOBase):
        with lock_for(source):
            if source.seekable():
                source.seek(0)
            return io.BytesIO(source.read())
    return io.BytesIO(source)


@contextmanager
def blame(source: Any, label: str) -> Iterator[None]:
    """Turn a failure into an `InputError` that begins with the source's file name, or else with `label`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, decoders raise anything from SyntaxError to KeyError
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{_name(source) or label}: {cause}") from error


def _name(source: Any) -> str | None:
    path = source if isinstance(source, PATHS) else getattr(source, "filename", None) or getattr(source, "name", None)
    if not isinstance(path, PATHS):
        return None
    name = os.fsdecode(path)
    return name if len(name) <= 1024 else f"{name[:40]}..."  # base64 in place of a path
