"""Where the launching thread's time goes. It serves every stage in turn, so it waits longest for the slowest."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Waits:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def on(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start

    def on_each(self, stage: str, items: Iterable[T]) -> Iterator[T]:
        """`items`, counting the time that each takes to come."""
        start = time.perf_counter()
        for item in items:
            self.seconds[stage] += time.perf_counter() - start
            yield item
            start = time.perf_counter()
        self.seconds[stage] += time.perf_counter() - start

    def __str__(self) -> str:
        total = sum(self.seconds.values()) or 1
        ranked = sorted(self.seconds.items(), key=lambda pair: -pair[1])
        return ", ".join(f"{stage} {seconds / total:.0%}" for stage, seconds in ranked)
