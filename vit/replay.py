"""CUDA graphs by token bucket, for batches so small that launching takes longer than computing.

The kernels read the plan from the device and skip what lies past the batch, so a bucket costs its batch's arithmetic
and not its own. Powers of two are then enough. All graphs share one set of buffers and one memory pool.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fusedvit.kernels.fused import Buffers, FusedOps, attention_tile
from fusedvit.kernels.inputs import Pixels
from fusedvit.kernels.schedule import Capacity
from fusedvit.kernels.tiles import Tiles
from fusedvit.vit import fused
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.plan import Batch

logger = logging.getLogger("fusedvit")
BUCKETS = (64, 128, 256, 512, 1024, 2048)  # output rows: 256 to 8,192 patches
ROWS_PER_SEGMENT = 16  # every segment that a bucket has room for costs attention one idle program for each head
MAX_GRAPHS = 4 * len(BUCKETS)
_capture_lock = threading.Lock()  # torch allows one capture at a time in a process


class CudaGraphs:
    """The part of replaying that needs a GPU."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._idle = torch.cuda.Event()

    def capture(self, launches: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with _capture_lock, torch.cuda.stream(self._stream), capturing:  # a failed capture would not restore the stream
            launches()
        return graph.replay

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Order this use of the shared buffers after the last one, which may have been on another stream."""
        self._idle.wait()
        try:
            yield
        finally:
            self._idle.record()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._idle.synchronize()  # the buffers go back to the allocator, which knows only their first stream


class Replayer:
    """The graphs of one tower whose weights stay where they are."""

    def __init__(self, graph: VisionGraph, tiles: Tiles, budget: int, recorder: CudaGraphs) -> None:
        config, like = graph.config, graph.pos_embed.weight
        query_rows = attention_tile(config.head_size, tiles).rows
        buckets = [rows for rows in BUCKETS if rows * config.window <= budget or rows == BUCKETS[0]]
        self.capacities = [Capacity.up_to(n * config.window, n // ROWS_PER_SEGMENT, query_rows) for n in buckets]
        self._recorder, self._tiles, self._lock = recorder, tiles, threading.Lock()
        self._replays: dict[tuple, Callable[[], None] | None] = {}
        largest = self.capacities[-1]
        with torch.inference_mode(False), recorder.turn():  # later calls write to these, in either mode
            self._plan = like.new_empty(sum(largest.sections), dtype=torch.int32)
            self._pixels = like.new_empty(largest.tokens * config.patch_width)
            self._hidden, self._embeds = fused.outputs(graph, largest.tokens)

    def run(self, graph: VisionGraph, batch: Batch, out: tuple[Tensor, Tensor]) -> bool:
        """Write the batch's results to `out`. False, with nothing written, if no graph serves it."""
        tokens, pixels = len(out[0]), batch.pixels
        capacity = next((c for c in self.capacities if tokens <= c.tokens and len(batch.segments) <= c.segments), None)
        if capacity is None:
            return False
        key = (capacity, pixels.are_frames, pixels.normalization)
        plan = fused.stage(batch.segments, capacity, graph.config, self._tiles, self._plan.device)
        with self._lock, self._recorder.turn():
            if key not in self._replays and len(self._replays) >= MAX_GRAPHS:
                return False
            buffers = self._buffers(graph, capacity, pixels)
            buffers.plan.copy_(plan, non_blocking=True)
            buffers.pixels.data[: len(pixels.data)].copy_(pixels.to(self._plan.device).data)
            if key not in self._replays:
                self._replays[key] = self._capture(graph, buffers, tokens)
            if (replay := self._replays[key]) is None:
                return False
            replay()
            out[0].copy_(self._hidden[:tokens])
            out[1].copy_(self._embeds[: len(out[1])])
        return True

    def _buffers(self, graph: VisionGraph, capacity: Capacity, form: Pixels) -> Buffers:
        config, tokens = graph.config, capacity.tokens
        data = (self._pixels.view(torch.uint8) if form.normalization else self._pixels)[: tokens * config.patch_width]
        pixels = Pixels(data if form.are_frames else data.view(tokens, -1), form.normalization)
        plan = self._plan[: sum(capacity.sections)]
        return Buffers(capacity, plan, pixels, self._hidden[:tokens], self._embeds[: tokens // config.window])

    def _capture(self, graph: VisionGraph, buffers: Buffers, tokens: int) -> Callable[[], None] | None:
        """A replay that has given the eager pass's very bits, or None."""

        def launches() -> None:
            graph.run(FusedOps(buffers, graph.config.geometry, self._tiles))

        launches()  # compiling and loading kernels is not allowed during a capture
        embeds = buffers.embeds[: tokens // graph.config.window].view(torch.uint8)
        expected = embeds.clone()
        try:
            replay = self._recorder.capture(launches)
        except RuntimeError as error:
            logger.warning("batches of up to %d patches run without a CUDA graph: %s", buffers.capacity.tokens, error)
            return None
        embeds.zero_()
        replay()
        if torch.equal(embeds, expected):
            return replay
        logger.warning(
            "the CUDA graph for %d patches differs from the eager pass, and is not used", buffers.capacity.tokens
        )
        return None
