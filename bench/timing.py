"""Timing that every benchmark shares: interleaved rounds, CUDA graphs, memory."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[], object]


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(call: Call) -> float:
    """Wall time of one call, from an idle device until it is idle again."""
    synchronize()
    start = time.perf_counter()
    _held = call()  # so that freeing the result is not timed
    synchronize()
    return (time.perf_counter() - start) * 1e3


def interleave(calls: Mapping[Key, Call], rounds: int, seconds: float = 0) -> dict[Key, list[float]]:
    """At least `rounds` times for each call, and more while `seconds` last. Every other round runs backwards."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    order, deadline = list(calls), time.monotonic() + seconds
    while calls and (len(times[order[0]]) < rounds or time.monotonic() < deadline):
        for key in order:
            times[key].append(milliseconds(calls[key]))
        order.reverse()
    return times


def sustained(call: Call, each_ms: float, seconds: float) -> float:
    """Milliseconds a call, back to back for about `seconds`, once half as long has let the GPU's clock settle."""
    count = max(1, round(seconds * 1e3 / each_ms))
    for _ in range(count // 2):
        call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def summary(times: list[float], repeats: int = 1) -> dict[str, float]:
    """The median, and the interquartile range as a share of it."""
    low, median, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return {"median_ms": median / repeats, "spread": (high - low) / median, "rounds": len(times)}


class Replay:
    """`repeats` of a call that has run before, as one CUDA graph, which takes the host out of the time."""

    def __init__(self, call: Call, repeats: int = 1) -> None:
        self._call, self._graph, self._result = call, None, None  # the call holds the tensors that the graph reads
        self.repeats = repeats if torch.cuda.is_available() else 1
        if torch.cuda.is_available():
            self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                call()  # libraries set up their workspace for each stream
                with torch.cuda.graph(self._graph, stream=stream):
                    for _ in range(repeats):
                        self._result = call()

    def __call__(self) -> object:
        if self._graph is None:
            return self._call()
        self._graph.replay()
        return self._result


def peak_megabytes(call: Call) -> float | None:
    """The most that one call allocates on the GPU beyond what was there, outputs included. None without a GPU."""
    if not torch.cuda.is_available():
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def matrix_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """TFLOP/s of a large square product on random data."""
    side = 8192 if device.type == "cuda" else 1024
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(interleave({0: lambda: a @ b.T}, 10)[0]) / 1e9
