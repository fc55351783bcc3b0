"""What became of a file."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from fusedvit.errors import InputError


class Encoded(NamedTuple):
    patches: int


class Skipped(NamedTuple):
    """Its output is up to date."""


class Waited(NamedTuple):
    """The seconds that a worker spent on each stage. It follows the outcomes of a run's files."""

    seconds: dict[str, float]


class Failed(NamedTuple):
    path: str
    cause: str

    @classmethod
    def of(cls, path: str, error: Exception) -> "Failed":
        if is_out_of_memory(error):
            return cls(path, f"it is too large for the memory at hand: lower --max-pixels ({error!r})")
        return cls(path, getattr(error, "strerror", None) or str(error) or type(error).__name__)

    def __str__(self) -> str:
        return self.cause if self.path in self.cause else f"{self.path}: {self.cause}"


Outcome = Encoded | Skipped | Failed | Waited
Report = Callable[[Outcome], None]


def is_out_of_memory(error: BaseException) -> bool:
    """On the host, PyTorch raises a plain `RuntimeError`."""
    if isinstance(error, RuntimeError) and re.search(r"DefaultCPUAllocator|bad_alloc|out of memory", str(error)):
        return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def is_the_files_fault(error: Exception) -> bool:
    """Whether the other files can go on."""
    return isinstance(error, InputError | OSError) or is_out_of_memory(error)
