"""CUDA graphs by token bucket, for batches so small that launching takes longer than computing.

The kernels read the plan from the device and skip what lies past the batch, so a bucket costs its batch's arithmetic
and not its own. Powers of two are then enough. All graphs share one set of buffers and one memory pool.
"""

import logging
import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from fusedvit.kernels import configs
from fusedvit.kernels.fused import FusedPass
from fusedvit.kernels.inputs import Pixels
from fusedvit.kernels.platforms import HOPPER, capture_lock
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
        self._idle, self._device = torch.cuda.Event(), torch.cuda.current_device()
        self._last_used_on: tuple | None = None

    def capture(self, launches: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with capture_lock, torch.cuda.stream(self._stream), capturing:  # a failed capture would not restore the stream
            launches()
        return graph.replay

    def __enter__(self) -> None:
        """Order this use of the shared buffers after the last one, if that was on another stream."""
        # A handle costs less than torch's object. That of the per-thread stream names another one in each thread.
        stream = triton.runtime.driver.active.get_current_stream(self._device), threading.get_ident()
        if stream != self._last_used_on:
            self._idle.wait()
            self._last_used_on = stream

    def __exit__(self, *_: object) -> None:
        self._idle.record()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._idle.synchronize()  # the buffers go back to the allocator, which knows only their first stream


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder() if device.type == "cuda" else None


class Graph:
    """A pass on fixed buffers. `replay` is None unless it has been captured."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.replay: Callable[[], None] | None = None
        self._shapes: tuple | None = None  # of the plan that is on the device

    def load(self, backend: "KernelBackend", batch: Batch) -> None:
        """A pass leaves its plan as it found it, so a batch of the last one's shapes brings only its pixels."""
        pixels, segments = batch
        source = pixels.data if pixels.data.device == backend.device else pixels.to(backend.device).data
        if segments.shapes != self._shapes:
            self._shapes = None
            self.buffers.plan.copy_(backend.plan(segments, self.buffers.capacity), non_blocking=True)
            self._pixels, self._shapes = self.buffers.pixels.data[: source.shape[0]], segments.shapes
        self._pixels.copy_(source)


class GraphCache:
    """The graphs of one backend. Their buffers are allocated when the first batch fits one."""

    def __init__(self, token_budget: int, window: int) -> None:
        self._buckets = [rows * window for rows in BUCKETS if rows * window <= token_budget] or [BUCKETS[0] * window]
        self._window, self._lock = window, threading.Lock()
        self._recorder: Recorder | None = None
        self.graphs: dict[tuple, Graph] = {}

    def replay(
        self, backend: "KernelBackend", batch: Batch, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor] | None:
        """The batch's results, in `out` or in new tensors. None, with nothing written, if no graph serves it."""
        size, pixels = batch.size, batch.pixels
        if size > self._buckets[-1]:
            return None
        bucket = self._buckets[bisect_left(self._buckets, size)]
        key = bucket, configs.size_class(backend.target.arch, size), pixels.are_frames, pixels.normalization
        with self._lock:
            known, recorder = self.graphs.get(key), self._recorder or self._allocate(backend)
            if not recorder or (known.replay is None if known else len(self.graphs) >= MAX_GRAPHS):
                return None
            graph = known or Graph(self._buffers(backend, bucket, batch))
            if len(batch.segments) > graph.buffers.capacity.segments:
                return None
            with recorder:
                graph.load(backend, batch)
                if not known:
                    graph.replay = _capture(recorder, backend, graph.buffers, batch)
                    self.graphs[key] = graph
                if graph.replay is None:
                    return None
                graph.replay()
                tokens = batch.tokens
                out = out or backend.outputs(tokens)
                return out[0].copy_(self._hidden[:tokens]), out[1].copy_(self._embeds[: tokens // self._window])

    def _allocate(self, backend: "KernelBackend") -> Recorder | None:
        if recorder := recorder_for(backend.device):
            tokens = self._buckets[-1]
            with torch.inference_mode(False):  # later calls write to these, in either mode
                self._hidden, self._embeds = backend.outputs(tokens)
                self._pixels = self._hidden.new_empty(tokens * backend.config.patch_width)
            self._recorder = recorder
        return recorder

    def _buffers(self, backend: "KernelBackend", tokens: int, batch: Batch) -> Buffers:
        config, form, rows = backend.config, batch.pixels, tokens // self._window
        attention = backend.tiles(batch.size)["attention"]
        # Hopper's attention is persistent and pays nothing for room, so its largest graph takes any segments that fit.
        takes_any = tokens >= plan.MAX_TOKENS_FOR_SEGMENTS and attention.family == HOPPER
        capacity = Capacity(tokens, rows if takes_any else tokens // plan.TOKENS_PER_SEGMENT, attention.rows)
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
