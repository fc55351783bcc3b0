"""What became of a file, a page or a member."""

from collections.abc import Callable
from typing import NamedTuple


class Encoded(NamedTuple):
    patches: int
    is_first_frame: bool = False
    """Of an animation."""


class Skipped(NamedTuple):
    """Its output is up to date."""


class Empty(NamedTuple):
    """An archive or table in a folder that turned out to hold no pictures."""


class Waited(NamedTuple):
    """The seconds that a worker spent on each stage. It follows the outcomes of a run's files."""

    seconds: dict[str, float]


class Failed(NamedTuple):
    path: str
    cause: str

    @classmethod
    def of(cls, path: str, error: Exception) -> "Failed":
        return cls(path, getattr(error, "strerror", None) or str(error) or type(error).__name__)

    def __str__(self) -> str:
        return self.cause if self.path in self.cause else f"{self.path}: {self.cause}"


Outcome = Encoded | Skipped | Empty | Failed | Waited
Report = Callable[[Outcome], None]
