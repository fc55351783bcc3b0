"""One encoder at work on a stream of files: threads decode, the caller encodes, and other threads write."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from fusedvit import media
from fusedvit.corpus.outcome import Encoded, Failed, Report, Skipped
from fusedvit.corpus.recipe import Recipe
from fusedvit.corpus.sources import Source
from fusedvit.corpus.store import Order, Store
from fusedvit.encoder import Encoder, load
from fusedvit.errors import InputError
from fusedvit.vit.output import VisionOutput

WRITERS = 4


@dataclasses.dataclass(frozen=True)
class Job:
    """The options of `fusedvit encode` that a worker needs."""

    model: str
    output: str
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    backend: str = "auto"
    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    overwrite: bool = False


class Decoded(NamedTuple):
    order: Order
    prepared: media.Prepared


class Computed(NamedTuple):
    """A batch's result on its way to the host. Its tensors may be read once `wait` has returned."""

    orders: list[Order]
    output: VisionOutput
    finite: Tensor  # for each row
    wait: Callable[[], None]


def batch_budget(encoder: Encoder) -> int:
    """Patches in a batch. An output must not depend on which files a resumed or distributed run puts beside it.

    The kernels give an item the same bits in any batch. PyTorch's matrix products do not, so there each goes alone.
    """
    return encoder.runtime.options.token_budget if encoder.backend == "triton" else 1


class Worker:
    def __init__(self, job: Job, model_name: str | None = None) -> None:
        """`model_name` goes into the files in place of `job.model`."""
        encoder = self._encoder = load(job.model, job.device, job.dtype, job.backend, revision=job.revision).freeze()
        encoder.preprocessing = encoder.preprocessing.override(job.min_pixels, job.max_pixels, job.fps)
        self._budget = batch_budget(encoder)
        self._downloads = torch.cuda.Stream(encoder.device) if encoder.device.type == "cuda" else None
        self.recipe = Recipe.of(encoder)
        self.description = f"{encoder.device}, {encoder.dtype}, {encoder.backend} backend".replace("torch.", "")
        self._store = Store(job.output, model_name or job.model, self.recipe, job.overwrite)

    def run(self, sources: Iterable[Source | Failed], report: Report) -> None:
        """Bring each source's output up to date. `report` is called once for each, from any thread."""
        with closing(media.prefetch(lambda source: self._decode(source, report), sources)) as decoded:
            batches = media.batches(filter(None, decoded), self._budget, lambda item: item.prepared.patches)
            results = (result for batch in batches for result in self._encode(batch, report))
            for _ in media.prefetch(lambda result: self._write(result, report), results, WRITERS):
                pass

    def _decode(self, source: Source | Failed, report: Report) -> Decoded | None:
        if isinstance(source, Failed):
            report(source)
            return None
        try:
            if order := self._store.order(source):
                prepare = media.prepare_video if source.is_video else media.prepare_image
                return Decoded(order, prepare(source.path, self._encoder.preprocessing))
        except (InputError, OSError, MemoryError) as error:
            report(Failed.of(source.path, error))
        else:
            report(Skipped())
        return None

    def _encode(self, batch: list[Decoded], report: Report) -> Iterator[Computed]:
        """A batch that fails is taken apart, so that only the file at fault is lost."""
        try:
            yield self._launch(batch)
            return
        except (InputError, MemoryError, torch.OutOfMemoryError) as error:
            if len(batch) == 1:
                report(Failed.of(batch[0].order.source.path, error))
                return
        for item in batch:
            yield from self._encode([item], report)

    def _launch(self, batch: list[Decoded]) -> Computed:
        output = media.encode_prepared(self._encoder, [item.prepared for item in batch])
        (embeds, finite), wait = self._download(output.embeds, output.embeds.sum(1, dtype=torch.float32).isfinite())
        output = dataclasses.replace(output, embeds=embeds, last_hidden_state=None)
        return Computed([item.order for item in batch], output, finite, wait)

    def _download(self, *tensors: Tensor) -> tuple[list[Tensor], Callable[[], None]]:
        """From a GPU, copy on a stream of its own, so that neither the host nor the next batch waits."""
        if self._downloads is None:
            return [tensor.cpu() for tensor in tensors], lambda: None
        self._downloads.wait_stream(torch.cuda.current_stream(self._downloads.device))
        with torch.cuda.stream(self._downloads):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for tensor in tensors:
            tensor.record_stream(self._downloads)
        return copies, self._downloads.record_event().synchronize

    def _write(self, result: Computed, report: Report) -> None:
        result.wait()
        outputs = result.output.split()
        checks = result.finite.split([len(output.embeds) for output in outputs])
        for order, output, finite in zip(result.orders, outputs, checks, strict=True):
            try:
                if not finite.all():
                    raise InputError(f"its embeddings are not finite in {output.embeds.dtype}")
                self._store.write(order, output)
            except (InputError, OSError) as error:
                report(Failed.of(order.source.path, error))
            else:
                report(Encoded(int(output.grid_thw.prod())))
