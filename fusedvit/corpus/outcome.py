"""What became of a file."""

from collections.abc import Callable
from typing import NamedTuple


class Encoded(NamedTuple):
    patches: int


class Skipped(NamedTuple):
    """Its output is up to date."""


class Failed(NamedTuple):
    path: str
    cause: str

    @classmethod
    def of(cls, path: str, error: Exception) -> "Failed":
        return cls(path, getattr(error, "strerror", None) or str(error) or type(error).__name__)

    def __str__(self) -> str:
        return self.cause if self.path in self.cause else f"{self.path}: {self.cause}"


Outcome = Encoded | Skipped | Failed
Report = Callable[[Outcome], None]
