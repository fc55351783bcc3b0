"""Decode in threads, pack into batches and encode, all at the same time."""

import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from fusedvit.media.arrays import ARRAYS
from fusedvit.media.prepare import Prepared, prepare_image, prepare_video
from fusedvit.media.settings import ImageSettings, Preprocessing
from fusedvit.media.sources import FILES, blame, open_file
from fusedvit.vit.output import VisionOutput
from fusedvit.vit.tower import Tower

T = TypeVar("T")
R = TypeVar("R")
MAX_WORKERS = 16


def encode(tower: Tower, preprocessing: Preprocessing, images: Any = None, videos: Any = None) -> VisionOutput:
    """Encode the images, then the videos. Each argument is one item or an iterable of them."""
    jobs = chain(
        _jobs(prepare_image, preprocessing, "images", _items(images, 3)),
        _jobs(prepare_video, preprocessing, "videos", [videos] if _is_frame_list(videos) else _items(videos, 4)),
    )
    with closing(prefetch(lambda job: job(), jobs)) as prepared:
        parts = [encode_prepared(tower, batch) for batch in batches(prepared, tower.runtime.options.token_budget)]
    return VisionOutput.join(parts) if parts else encode_prepared(tower, [])


def encode_prepared(tower: Tower, items: Sequence[Prepared]) -> VisionOutput:
    """One upload and one pass for each run of items that share a normalisation."""
    if not items:
        return tower.forward_frames([], ImageSettings().normalization)
    for settings in {item.settings for item in items}:
        settings.check_fits(tower.config)
    runs = groupby(items, lambda item: item.normalization)
    output = VisionOutput.join([tower.forward_frames([item.frames for item in run], norm) for norm, run in runs])
    times = tuple(item.timestamps for item in items)
    return replace(output, timestamps=times) if any(times) else output


def prefetch(function: Callable[[T], R], iterable: Iterable[T], workers: int | None = None) -> Generator[R, None, None]:
    """`map` in a thread pool: in order, and at most two items a worker ahead. Closing it drops what has not begun."""
    workers = workers or min(MAX_WORKERS, _cores())
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fusedvit-media")
    pending: deque[Future[R]] = deque()
    try:
        for item in iterable:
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


def _jobs(
    prepare: Callable[..., Prepared], preprocessing: Preprocessing, argument: str, sources: Iterable[Any]
) -> Iterator[Callable[[], Prepared]]:
    is_stable = isinstance(sources, (Sequence, *ARRAYS))
    for number, source in enumerate(sources):
        label = f"{argument}[{number}]"
        yield partial(prepare, source if is_stable else _snapshot(source, label), preprocessing, label)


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


def _snapshot(source: Any, label: str) -> Any:
    """An iterator may seek, refill or close what it yielded before a worker gets to read it."""
    with blame(source, label):
        if isinstance(source, Tensor):
            return source.detach().to("cpu", copy=True)
        if isinstance(source, io.IOBase):
            return open_file(source)
        return source.copy() if isinstance(source, Image.Image | np.ndarray) else source


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
