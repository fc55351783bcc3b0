"""Opening what a caller hands over, and naming it when it is bad."""

import importlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, BinaryIO, NamedTuple, NoReturn

from fusedvit.errors import InputError

PATHS = (str, os.PathLike)
FILES = (*PATHS, bytes, bytearray, memoryview, io.IOBase)
_LOCKS = [threading.Lock() for _ in range(61)]
HEAD = 1024  # bytes that tell a file's kind
Load = Callable[[Any], Any]  # from the preprocessing settings to a picture or video source; any thread may call it


class Entry(NamedTuple):
    """An item as a container lists it."""

    name: str | None
    fetch: Callable[[], Load]  # takes what it needs from the container, so it must come before the next entry
    is_video: bool = False


class MissingExtra(InputError):
    """The library for a kind of file is not installed."""


def holding(source: Any) -> Load:
    return lambda _: source


def broken(error: Exception) -> Load:
    cause = _cause(error)  # not the error, whose traceback holds the whole reader

    def load(_: Any) -> NoReturn:
        raise InputError(cause)

    return load


def require(module: str, kind: str, extra: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(f"reading {kind} needs the {extra} extra: pip install {package}") from error


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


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
            _rewind(source)
            return io.BytesIO(source.read())
    return io.BytesIO(source)


@contextmanager
def stream_of(source: Any) -> Iterator[tuple[bytes, BinaryIO]]:
    """A file's first bytes, and the file at its start. Unlike `open_file`, it takes no copy of a caller's file."""
    file: Any
    with nullcontext(source) if isinstance(source, io.IOBase) else open_file(source) as file:
        if _rewind(file):
            head = file.read(HEAD)
            file.seek(0)
            yield head, file
        else:
            pipe = _Pipe(file)
            yield pipe.head, io.BufferedReader(pipe)


class _Pipe(io.RawIOBase):
    """A stream that cannot go back, with its first bytes put in front again."""

    def __init__(self, file: BinaryIO) -> None:
        self.head = b""
        while len(self.head) < HEAD and (more := file.read(HEAD - len(self.head))):
            self.head += more
        self._first, self._rest = io.BytesIO(self.head), file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._first.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _rewind(file: io.IOBase) -> bool:
    with suppress(AttributeError):  # a member of a streamed tar fails even to say that it cannot seek
        if file.seekable():
            file.seek(0)
            return True
    return False


@contextmanager
def blame(source: Any, label: str) -> Iterator[None]:
    """Turn a failure into an `InputError` that begins with the source's file name, or else with `label`."""
    try:
        yield
    except Exception as error:  # on damaged files, decoders raise anything from SyntaxError to KeyError
        raise InputError(f"{name_of(source) or label}: {_cause(error)}") from error


def is_out_of_memory(error: Exception) -> bool:
    """Of the host. PyTorch has an error class only for a device's."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def _cause(error: Exception) -> str:
    if is_out_of_memory(error):
        return "there is not enough free memory to decode and resize it"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def name_of(source: Any) -> str | None:
    path = source if isinstance(source, PATHS) else getattr(source, "filename", None) or getattr(source, "name", None)
    if not isinstance(path, PATHS):
        return None
    name = os.fsdecode(path)
    return name if len(name) <= 1024 else f"{name[:40]}..."  # base64 in place of a path
