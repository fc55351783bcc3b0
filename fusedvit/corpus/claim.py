"""An output folder belongs to one recipe. A hidden file says which, and of two first runs only one can create it.

The file holds nothing that the outputs do not. Where it is missing, or an overwriting run has not yet been seen to
leave the folder with one recipe, every output's header is read instead.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from fusedvit.corpus import atomic, naming
from fusedvit.corpus.format import FORMAT, read_header
from fusedvit.corpus.recipe import Recipe
from fusedvit.errors import FusedVitError

ADVICE = "choose another output folder, or pass --overwrite"


class OutputFolderError(FusedVitError):
    """No file can be written, so the run stops."""


class Record(NamedTuple):
    recipe: Recipe
    may_be_mixed: bool


class Stray(NamedTuple):
    """An output of another recipe."""

    path: str
    difference: str

    def __str__(self) -> str:
        return f"{self.path} was made with {self.difference}"


class Claim:
    def __init__(self, folder: str, recipe: Recipe, overwrite: bool) -> None:
        """Refuses a folder of another recipe, or with `overwrite` takes it over."""
        self._folder, self._recipe = folder, recipe
        self._version: tuple[int, ...] | None = None
        record = _read(folder)
        if record and not record.may_be_mixed and not recipe.difference(record.recipe):
            return
        if not overwrite:
            self._refuse_other()
            if stray := next(_strays(folder, recipe), None):
                raise OutputFolderError(f"{stray}: {ADVICE}")
        _write(folder, Record(recipe, may_be_mixed=overwrite), (lambda: None) if overwrite else self._refuse_other)

    def check(self) -> None:
        """Stop if an overwriting run has taken the folder since. It costs one `stat`."""
        with contextlib.suppress(OSError):
            status = os.stat(os.path.join(self._folder, naming.RECIPE))
            if (version := (status.st_ino, status.st_ctime_ns, status.st_size)) != self._version:
                _check_held(self._folder, self._recipe)
                self._version = version

    def _refuse_other(self) -> None:
        if difference := _difference(self._folder, self._recipe):
            raise OutputFolderError(f"{self._folder} is for outputs made with {difference}: {ADVICE}")


def settle(folder: str) -> str | None:
    """After a run: a warning if overwriting has left outputs of an earlier recipe."""
    record = _read(folder)
    if not record or not record.may_be_mixed:
        return None
    strays = _strays(folder, record.recipe)
    if first := next(strays, None):
        count = 1 + sum(1 for _ in strays)
        return f"outputs of an earlier recipe remain, {count:,} in all, to redo with --overwrite or delete. {first}"
    _write(folder, Record(record.recipe, may_be_mixed=False), lambda: _check_held(folder, record.recipe))
    return None


def _check_held(folder: str, recipe: Recipe) -> None:
    if difference := _difference(folder, recipe):
        raise OutputFolderError(f"another run has taken {folder} over, with {difference}")


def _difference(folder: str, recipe: Recipe) -> str | None:
    record = _read(folder)
    return recipe.difference(record.recipe) if record else None


def _strays(folder: str, recipe: Recipe) -> Iterator[Stray]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if not os.path.exists(os.path.join(entry.path, naming.RECIPE)):  # an output folder in its own right
                    yield from _strays(entry.path, recipe)
            elif entry.name.endswith(naming.SUFFIX) and entry.is_file():
                with contextlib.suppress(OSError), open(entry.path, "rb") as file:
                    stored = read_header(file) or {}
                    is_output = stored.get("format") == FORMAT and "weights" in stored
                    if is_output and (difference := recipe.difference_of(stored)):
                        yield Stray(entry.path, difference)


def _read(folder: str) -> Record | None:
    """None if it is missing or damaged."""
    path = os.path.join(folder, naming.RECIPE)
    try:
        with open(path, "rb") as file:
            values = json.load(file)
        return Record(Recipe(*(str(values[name]) for name in Recipe._fields)), bool(values["may_be_mixed"]))
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None
    except OSError as error:
        raise OutputFolderError(f"cannot read {path}: {error.strerror}") from error


def _write(folder: str, record: Record, before_replacing: atomic.Guard) -> None:
    path = os.path.join(folder, naming.RECIPE)
    text = json.dumps(record.recipe._asdict() | {"may_be_mixed": record.may_be_mixed}, indent=2) + "\n"
    try:
        atomic.write(path, [memoryview(text.encode())], folder, before_replacing)
    except OSError as error:
        raise OutputFolderError(f"cannot write {path}: {error.strerror}") from error
