"""Writes that a kill, a full disk or another writer cannot leave half done. No file locks are needed."""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Callable, Sequence

PARTIAL = re.compile(r"\.fusedvit-[0-9a-f]{32}\.partial")
Guard = Callable[[], object]


def write(path: str, pieces: Sequence[memoryview], staging: str, before_replacing: Guard) -> None:
    """Write a partial file in the folder `staging`, flush it to disk, and only then give it its name.

    `before_replacing` is called if the name is taken by then, and may raise to keep what is there.
    """
    while True:
        partial = os.path.join(staging, f".fusedvit-{secrets.token_hex(16)}.partial")
        if not os.path.isdir(folder := os.path.dirname(path)):  # one system call, where `makedirs` makes three
            os.makedirs(folder, exist_ok=True)
        file = open(partial, "xb")  # noqa: SIM115  (a failure to create it must not be retried)
        try:
            with file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            return _publish(partial, path, before_replacing)
        except OSError as error:
            swept = error.errno in (errno.ENOENT, errno.ESTALE) and not os.path.exists(partial)
            if not swept:
                raise
        finally:
            with contextlib.suppress(OSError):
                os.unlink(partial)


def _publish(partial: str, path: str, before_replacing: Guard) -> None:
    try:
        os.link(partial, path)  # unlike a rename, this fails if another run has just taken the name
    except OSError:  # taken, or the file system has no hard links
        before_replacing()
        os.replace(partial, path)


def sweep(staging: str) -> None:
    """Delete the partial files that killed writers left. A live writer that loses its file writes it again."""
    with contextlib.suppress(OSError), os.scandir(staging) as entries:
        for entry in entries:
            if PARTIAL.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)
