"""How many items a run will encode and how much disk they need, estimated from a few files of each kind."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from fusedvit import media
from fusedvit.corpus import naming
from fusedvit.corpus.sources import Sample, Source
from fusedvit.errors import InputError
from fusedvit.vit.config import VisionConfig

DECODED = 2  # members of each sampled container
LISTED_BYTES = 1 << 25  # of a tar, which has no index: the rest is taken to be alike


class Footprint(NamedTuple):
    """What decides the size of an output."""

    config: VisionConfig
    element_size: int
    preprocessing: media.Preprocessing

    def of(self, patches: float) -> float:
        return patches / self.config.window * self.config.concatenated_size * self.element_size


class Estimate(NamedTuple):
    items: float
    size: float
    """Bytes still to be written."""


def estimate(samples: Iterable[Sample], footprint: Footprint | None, folder: str) -> Estimate:
    parts = [_of_kind(sample, footprint, folder) if footprint else Estimate(sample.files, 0) for sample in samples]
    return Estimate(sum(part.items for part in parts), sum(part.size for part in parts))


def shortage(needed: float, folder: str) -> str | None:
    """A warning, if the folder's disk lacks the room."""
    if needed <= (free := _free(folder)):
        return None
    needs, has = (tqdm.format_sizeof(size, "B") for size in (needed, free))
    return f"the outputs need about {needs} more, and {folder} has {has} free. --max-pixels and --dpi set their size"


def _of_kind(sample: Sample, footprint: Footprint, folder: str) -> Estimate:
    if sample.sources[0].is_video:  # decoding one takes seconds, so first see whether even the largest would matter
        video = footprint.preprocessing.video
        largest = footprint.of(video.max_pixels / (video.patch_size**2 * video.temporal_patch_size))
        if not video.qwen2_rules and sample.files * largest < _free(folder) / 10:
            return Estimate(sample.files, sample.files * largest)
    parts = list(media.prefetch(lambda source: _of_file(source, footprint, folder), sample.sources))
    scale = sample.weight / max(1, sum(source.weight() for source in sample.sources))
    return Estimate(scale * sum(part.items for part in parts), scale * sum(part.size for part in parts))


def _of_file(source: Source, footprint: Footprint, folder: str) -> Estimate:
    if not os.path.isfile(source.path) or os.path.exists(os.path.join(folder, naming.output_name(source.name))):
        return Estimate(1, 0)
    count, first = 1.0, [media.Member(0, None, source.path, lambda _: source.path, source.is_video)]
    if source.may_be_container:
        count = _count(source)
        with contextlib.closing(media.members(source.path)) as members:
            first = list(islice(members, DECODED))
    patches = []
    for member in first:
        with contextlib.suppress(InputError):  # the run will name it
            patches.append(member.prepare(footprint.preprocessing).patches)
    written = 0
    with contextlib.suppress(OSError), os.scandir(os.path.join(folder, naming.items_name(source.name))) as entries:
        written = sum(1 for _ in entries)
    return Estimate(count, max(0, count - written) * footprint.of(sum(patches) / max(1, len(patches))))


def _count(source: Source) -> float:
    if source.kind != "tar":
        return media.count_members(source.path)
    with contextlib.suppress(OSError), open(source.path, "rb") as file:
        last = 0

        def skip(number: int, _: str | None) -> bool:
            nonlocal last
            last = number
            return file.tell() < LISTED_BYTES

        with contextlib.closing(media.members(file, skip=skip)) as members:
            has_more = next(members, None) and file.tell() >= LISTED_BYTES
            return max(1, last) * source.weight() / file.tell() if has_more else last + 1
    return 1


def _free(folder: str) -> float:
    """With Ray, the workers have yet to create the folder."""
    path = Path(folder).absolute()
    try:
        return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free
    except OSError:
        return float("inf")
