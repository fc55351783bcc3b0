"""Takes results from the device to the disk behind the launching thread, which never waits for a download."""

import dataclasses
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedvit.corpus.store import Order
from fusedvit.corpus.waits import Waits
from fusedvit.kernels.inputs import running_total
from fusedvit.vit.output import VisionOutput

WRITERS = 16  # a thread fills fresh page cache at 1 to 2 GB a second, and the 8B tower gives over 4
MAX_QUEUED_BYTES = 1 << 29  # two batches of the 8B tower
MAX_QUEUED_ITEMS = 512
MIN_QUEUED_ITEMS = 2  # whatever their size, so that writing one overlaps encoding the next


class Launched(NamedTuple):
    """A batch that the device may still be working on."""

    orders: list[Order]
    output: VisionOutput
    finite: Tensor  # for each row, on the host once the batch has been waited for
    wait: Callable[[], None]


class Link:
    """The way from a device that computes within the call, such as the CPU."""

    ahead = 0
    """Batches to launch before waiting for an earlier one."""

    def launched(self, orders: list[Order], output: VisionOutput) -> Launched:
        embeds = output.embeds.cpu()
        return Launched(orders, _with_embeds(output, embeds), _finite_rows(embeds), lambda: None)

    def download(self, tensor: Tensor) -> Tensor:
        """From any thread, once the tensor's batch has been waited for."""
        return tensor


class CudaLink(Link):
    """Each writer downloads its own item, on a stream that the next batch does not run on.

    Pinning memory is slow, so the buffers are an item's size and not a batch's, and no more are alive than writers:
    PyTorch's host allocator then serves every download after the first few from its cache.
    """

    ahead = 1

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def launched(self, orders: list[Order], output: VisionOutput) -> Launched:
        finite = _finite_rows(output.embeds).to("cpu", non_blocking=True)
        done = torch.cuda.Event(blocking=True)  # sleep, do not spin
        done.record(torch.cuda.current_stream(self._device))
        return Launched(orders, _with_embeds(output, output.embeds), finite, done.synchronize)

    def download(self, tensor: Tensor) -> Tensor:
        with torch.cuda.stream(self._stream):
            # The copy blocks this thread alone, without the GIL. `tensor` outlives it, so it needs no `record_stream`.
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def link_for(device: torch.device) -> Link:
    return CudaLink(device) if device.type == "cuda" else Link()


class Outflow:
    """Calls `write(order, output, is_finite)` in a thread for each item, with its output on the host."""

    def __init__(self, link: Link, write: Callable[[Order, VisionOutput, bool], None], waits: Waits) -> None:
        self._link, self._write, self._waits = link, write, waits
        self._pool = ThreadPoolExecutor(WRITERS, thread_name_prefix="fusedvit-writer")
        self._running: deque[Launched] = deque()
        self._queued: deque[tuple[Future[None], int]] = deque()
        self._queued_bytes = 0

    def put(self, batch: Launched) -> None:
        """Returns when there is room for another batch. The device has this one to work on meanwhile."""
        self._running.append(batch)
        while len(self._running) > self._link.ahead:
            self._hand_out(self._running.popleft())
        while self._queued and (self._queued[0][0].done() or self._is_full()):
            self._retire()

    def flush(self) -> None:
        """Write all that was put, which frees its memory on the device."""
        while self._running:
            self._hand_out(self._running.popleft())
        while self._queued:
            self._retire()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _hand_out(self, batch: Launched) -> None:
        if self._link.ahead:
            with self._waits.on("device"):
                batch.wait()
        outputs = batch.output.split()
        first_rows = running_total(len(output.embeds) for output in outputs)[:-1]
        checks = np.logical_and.reduceat(batch.finite.numpy(), first_rows).tolist()
        for order, output, is_finite in zip(batch.orders, outputs, checks, strict=True):
            self._queued.append((self._pool.submit(self._deliver, order, output, is_finite), output.embeds.nbytes))
            self._queued_bytes += output.embeds.nbytes

    def _deliver(self, order: Order, output: VisionOutput, is_finite: bool) -> None:
        self._write(order, _with_embeds(output, self._link.download(output.embeds)), is_finite)

    def _is_full(self) -> bool:
        count = len(self._queued)
        return count > MAX_QUEUED_ITEMS or (count > MIN_QUEUED_ITEMS and self._queued_bytes > MAX_QUEUED_BYTES)

    def _retire(self) -> None:
        future, size = self._queued.popleft()
        self._queued_bytes -= size
        with self._waits.on("writing"):
            future.result()  # raises what stops the run, such as a full disk


def _finite_rows(embeds: Tensor) -> Tensor:
    return embeds.sum(1, dtype=torch.float32).isfinite()


def _with_embeds(output: VisionOutput, embeds: Tensor) -> VisionOutput:
    return dataclasses.replace(output, embeds=embeds, last_hidden_state=None)
