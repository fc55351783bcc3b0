"""CUDA graphs by token bucket, for batches so small that launching takes longer than computing.

The kernels read the plan from the device and skip what lies past the batch, so a bucket costs its batch's arithmetic
and not its own. Powers of two are then enough. All graphs share one set of buffers and one memory pool.
"""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedvit.kernels import configs
from fusedvit.kernels.fused import FusedPass
from fusedvit.kernels.inputs import Pixels
from fusedvit.kernels.platforms import capture_lock
from fusedvit.kernels.schedule import Capacity
from fusedvit.kernels.workspace import Buffers
from fusedvit.vit import plan
from fusedvit.vit.plan import Batch

if TYPE_CHECKING:
    from fusedvit.vit.kernel_backend import KernelBackend

logger = logging.getLogger("fusedvit")
BUCKETS = (64, 128, 256, 512, 1024, 2048)  # output rows: 256 to 8,192 patches
MAX_GRAPHS = 4 * len(BUCKETS)


class Recorder:
    """The part of replaying that needs a GPU."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._idle = torch.cuda.Event()

    def capture(self, launches: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with capture_lock, torch.cuda.stream(self._stream), capturing:  # a failed capture would not restore the stream
            launches()
        return graph.replay

    def __enter__(self) -> None:
        """Order this use of the shared buffers after the last one, which may have been on another stream."""
        self._idle.wait()

    def __exit__(self, *_: object) -> None:
        self._idle.record()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._idle.synchronize()  # the buffers go back to the allocator, which knows only their first stream


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder() if device.type == "cuda" else None


class Graph(NamedTuple):
    buffers: Buffers
    replay: Callable[[], None] | None  # None if the capture failed


class GraphCache:
    """The graphs of one backend. Their buffers are allocated when the first batch fits one."""

    def __init__(self, token_budget: int) -> None:
        self._budget, self._lock = token_budget, threading.Lock()
        self._recorder: Recorder | None = None
        self.graphs: dict[tuple, Graph] = {}

    def replay(
        self, backend: "KernelBackend", batch: Batch, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor] | None:
        """The batch's results, in `out` or in new tensors. None, with nothing written, if no graph serves it."""
        tokens, pixels, window = batch.tokens, batch.pixels, backend.config.window
        size = batch.size
        rows = next((rows for rows in BUCKETS if size <= rows * window), None)
        if rows is None or rows > self._largest(window):
            return None
        key = rows, configs.size_class(backend.target.arch, size), pixels.are_frames, pixels.normalization
        with self._lock:
            graph, recorder = self.graphs.get(key), self._recorder or self._allocate(backend)
            if not recorder or (graph.replay is None if graph else len(self.graphs) >= MAX_GRAPHS):
                return None
            buffers = graph.buffers if graph else self._buffers(backend, rows, batch)
            with recorder:
                source = pixels.data if pixels.data.device == backend.device else pixels.to(backend.device).data
                buffers.pixels.data[: len(source)].copy_(source.detach())
                buffers.plan.copy_(backend.plan(batch.segments, buffers.capacity), non_blocking=True)
                if graph is None:
                    graph = self.graphs[key] = Graph(buffers, _capture(recorder, backend, buffers, batch))
                if graph.replay is None:
                    return None
                graph.replay()
                out = out or backend.outputs(tokens)
                return out[0].copy_(self._hidden[:tokens]), out[1].copy_(self._embeds[: tokens // window])

    def _largest(self, window: int) -> int:
        return next((rows for rows in reversed(BUCKETS) if rows * window <= self._budget), BUCKETS[0])

    def _allocate(self, backend: "KernelBackend") -> Recorder | None:
        if recorder := recorder_for(backend.device):
            tokens = self._largest(backend.config.window) * backend.config.window
            with torch.inference_mode(False):  # later calls write to these, in either mode
                self._hidden, self._embeds = backend.outputs(tokens)
                self._pixels = self._hidden.new_empty(tokens * backend.config.patch_width)
            self._recorder = recorder
        return recorder

    def _buffers(self, backend: "KernelBackend", rows: int, batch: Batch) -> Buffers:
        config, form, tokens = backend.config, batch.pixels, rows * backend.config.window
        capacity = Capacity(tokens, tokens // plan.TOKENS_PER_SEGMENT, backend.tiles(batch.size)["attention"].rows)
        with torch.inference_mode(False):
            data = (self._pixels.view(torch.uint8) if form.normalization else self._pixels)[
                : tokens * config.patch_width
            ]
            pixels = Pixels(data if form.are_frames else data.view(tokens, -1), form.normalization)
            uploaded = data.new_empty(sum(capacity.sections), dtype=torch.int32)
            return Buffers(capacity, uploaded, pixels, self._hidden[:tokens], self._embeds[:rows])


def _capture(recorder: Recorder, backend: "KernelBackend", buffers: Buffers, batch: Batch) -> Callable[[], None] | None:
    """A replay that has given the eager pass's very bits, or None."""

    def launches() -> None:
        tiles = backend.tiles(batch.size)
        FusedPass(backend.steps, buffers, backend.geometry, tiles, backend.target.sms).run(backend.steps)

    launches()  # compiling and loading kernels is not allowed during a capture
    embeds, size = buffers.embeds[: batch.tokens // backend.config.window].view(torch.uint8), buffers.capacity.tokens
    expected = embeds.clone()
    try:
        replay = recorder.capture(launches)
    except RuntimeError as error:
        logger.warning("batches of up to %d patches run without a CUDA graph: %s", size, error)
        return None
    embeds.zero_()
    replay()
    if torch.equal(embeds, expected):
        return replay
    logger.warning("the CUDA graph for %d patches differs from the eager pass, and is not used", size)
    return None
