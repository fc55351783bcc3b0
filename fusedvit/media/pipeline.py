"""Decode in threads, pack into batches and encode, all at the same time."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.media.arrays import ARRAYS
from fusedvit.media.containers import Member, members
from fusedvit.media.pictures import copy_image
from fusedvit.media.prepare import Prepared
from fusedvit.media.settings import ImageSettings, Preprocessing
from fusedvit.media.sources import FILES, blame, broken, holding, is_out_of_memory, name_of, open_file
from fusedvit.vit.output import VisionOutput
from fusedvit.vit.tower import Tower

T = TypeVar("T")
R = TypeVar("R")
MAX_WORKERS = 16
STABLE = (Sequence, *ARRAYS)  # all their items exist at once
REUSABLE = (Image.Image, io.BufferedIOBase, io.RawIOBase, *ARRAYS)


def encode(
    tower: Tower,
    preprocessing: Preprocessing,
    images: Any = None,
    videos: Any = None,
    on_error: Callable[[InputError], object] | None = None,
) -> VisionOutput:
    """Encode the images, then the videos. Each argument is one item or an iterable of them.

    With `on_error`, an item that cannot be read is handed to it, in order, and left out.
    """
    pin = tower.device.type == "cuda"

    def prepare(member: Member) -> Prepared | InputError:
        try:
            return member.prepare(preprocessing, pin=pin)
        except InputError as error:
            return error

    clips = [videos] if _is_frame_list(videos) else _items(videos, 4)
    waiting = chain(_members(_items(images, 3), "images"), _members(clips, "videos"))
    first = list(islice(waiting, 2))
    # Starting a thread for a lone item would only add to its latency.
    results = prefetch(prepare, chain(first, waiting)) if len(first) > 1 else (prepare(member) for member in first)
    with closing(results):
        budget = tower.runtime.options.token_budget
        parts = [encode_prepared(tower, batch) for batch in batches(_readable(results, on_error), budget)]
    return VisionOutput.join(parts) if parts else encode_prepared(tower, [])


def encode_prepared(tower: Tower, items: Sequence[Prepared]) -> VisionOutput:
    """One pass for each run of items that share a normalisation. Raises `MemoryError` if the host has too little."""
    if not items:
        return tower.forward_frames([], ImageSettings().normalization)
    for settings in {item.settings for item in items}:
        settings.check_fits(tower.config)
    runs = groupby(items, lambda item: item.normalization)
    try:
        output = VisionOutput.join([tower.forward_frames([item.frames for item in run], norm) for norm, run in runs])
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        patches = sum(item.patches for item in items)
        raise MemoryError(f"there is not enough free memory to encode {patches:,} patches: lower max_pixels") from error
    times = tuple(item.timestamps for item in items)
    return replace(output, timestamps=times) if any(times) else output


def prefetch(function: Callable[[T], R], iterable: Iterable[T], workers: int | None = None) -> Generator[R, None, None]:
    """`map` in a thread pool: in order, and at most two items a worker ahead. Closing it drops what has not begun.

    From an iterator, `function` gets a copy of each PIL image, array, tensor or open file.
    """
    workers = workers or min(MAX_WORKERS, _cores())
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fusedvit-media")
    pending: deque[Future[R]] = deque()
    is_stable = isinstance(iterable, STABLE)
    try:
        for number, item in enumerate(iterable):
            if not is_stable and isinstance(item, REUSABLE):
                with blame(item, f"item {number}"):
                    item = _snapshot(item)
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batches(
    iterable: Iterable[T], budget: int, size: Callable[[Any], int] = lambda item: item.patches
) -> Iterator[list[T]]:
    """Consecutive items whose sizes sum to at most `budget`. A larger item is a batch by itself."""
    batch: list[T] = []
    total = 0
    for item in iterable:
        count = size(item)
        if batch and total + count > budget:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += count
        if total >= budget:  # nothing more fits, so do not wait for the next item
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _readable(
    results: Iterable[Prepared | InputError], on_error: Callable[[InputError], object] | None
) -> Iterator[Prepared]:
    for result in results:
        if isinstance(result, Prepared):
            yield result
        elif on_error is None:
            raise result
        else:
            on_error(result)


def _members(sources: Iterable[Any], argument: str) -> Iterator[Member]:
    is_stable = isinstance(sources, STABLE)
    for number, source in enumerate(sources):
        label = name_of(source) or f"{argument}[{number}]"
        if argument == "images" and isinstance(source, FILES):
            yield from members(source, label)
            continue
        try:
            load = holding(source if is_stable else _snapshot(source))
        except Exception as error:
            load = broken(error)
        yield Member(0, None, label, load, is_video=argument == "videos")


def _items(given: Any, dimensions: int) -> Iterable[Any]:
    """The items in an argument, where one item as an array has at most this many dimensions."""
    if given is None:
        return ()
    if isinstance(given, ARRAYS):
        return given if given.ndim > dimensions or given.ndim == 1 else [given]  # one dimension: an array of paths
    return given if isinstance(given, Iterable) and not isinstance(given, FILES) else [given]


def _is_frame_list(videos: Any) -> bool:
    first = videos[0] if isinstance(videos, list | tuple) and videos else None
    return isinstance(first, Image.Image) or (isinstance(first, ARRAYS) and first.ndim < 4)


def _snapshot(source: Any) -> Any:
    """An iterator may seek, refill or close what it yielded before a worker gets to read it."""
    if isinstance(source, Tensor):
        return source.detach().clone()
    if isinstance(source, io.IOBase):
        copy: Any = open_file(source)
        copy.name = name_of(source)
        return copy
    if isinstance(source, Image.Image):
        return copy_image(source)
    return source.copy() if isinstance(source, np.ndarray) else source


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
