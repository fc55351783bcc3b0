"""One encoder at work on a stream of files: threads decode, the caller encodes, and other threads write."""

import dataclasses
import math
from collections.abc import Iterable
from contextlib import closing
from functools import partial

import torch

from fusedvit import media
from fusedvit.corpus.naming import as_text
from fusedvit.corpus.outcome import Encoded, Failed, Report, Waited
from fusedvit.corpus.outflow import Outflow, link_for
from fusedvit.corpus.recipe import Recipe
from fusedvit.corpus.room import Footprint
from fusedvit.corpus.sources import Source
from fusedvit.corpus.store import Order, Store
from fusedvit.corpus.tasks import Decoded, Tasks
from fusedvit.corpus.waits import Waits
from fusedvit.encoder import Encoder, load
from fusedvit.errors import InputError
from fusedvit.vit.output import VisionOutput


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
    num_frames: int | None = None
    max_video_pixels: int | None = None
    dpi: float | None = None
    animations_as_video: bool = False
    overwrite: bool = False
    verify: bool = False

    def override(self, preprocessing: media.Preprocessing) -> media.Preprocessing:
        return preprocessing.override(
            self.min_pixels,
            self.max_pixels,
            self.fps,
            max_video_pixels=self.max_video_pixels,
            num_frames=self.num_frames,
            dpi=self.dpi,
            animations_as_video=self.animations_as_video,
        )


def batch_budget(encoder: Encoder) -> int:
    """Patches in a batch. An output must not depend on which files a resumed or distributed run puts beside it.

    The kernels give an item the same bits in any batch. PyTorch's matrix products do not, so there each goes alone.
    """
    return encoder.runtime.options.token_budget if encoder.backend == "triton" else 1


class Worker:
    def __init__(self, job: Job, model_name: str | None = None) -> None:
        """`model_name` goes into the files in place of `job.model`."""
        encoder = self._encoder = load(job.model, job.device, job.dtype, job.backend, revision=job.revision).freeze()
        encoder.preprocessing = job.override(encoder.preprocessing)
        self.footprint = Footprint(encoder.config, encoder.dtype.itemsize, encoder.preprocessing)
        self._budget, self._link, self._is_warm = batch_budget(encoder), link_for(encoder.device), False
        self.recipe = Recipe.of(encoder, as_text(model_name or job.model))
        self.description = f"{encoder.device}, {encoder.dtype}, {encoder.backend} backend".replace("torch.", "")
        self._store = Store(job.output, self.recipe, job.overwrite, job.verify)

    def run(self, sources: Iterable[Source | Failed], report: Report) -> None:
        """Bring each source's output up to date. `report` is called once for each item, from any thread."""
        waits, preprocessing, pin = Waits(), self._encoder.preprocessing, self._encoder.device.type == "cuda"
        with (
            closing(Tasks(self._store, preprocessing, pin, report).of(sources)) as tasks,
            closing(media.prefetch(lambda task: task(), tasks)) as decoded,
            closing(Outflow(self._link, partial(self._write, report), waits)) as outflow,
        ):
            batches = media.batches(filter(None, decoded), self._budget, lambda item: item.prepared.patches)
            for batch in waits.on_each("decoding", batches):
                if self._encode(batch, outflow, waits):
                    outflow.flush()  # then each item goes alone on an empty device, so only the one at fault is lost
                    for item in batch:
                        if failure := self._encode([item], outflow, waits):
                            report(failure)
                        outflow.flush()
            outflow.flush()
        self._store.claim.check()
        report(Waited(dict(waits.seconds)))

    def _encode(self, batch: list[Decoded], outflow: Outflow, waits: Waits) -> Failed | None:
        """A failure is put down to the batch's first item."""
        stage = "encoder" if not self._link.ahead else "launches" if self._is_warm else "first launch"
        try:
            with waits.on(stage):
                output = media.encode_prepared(self._encoder, [item.prepared for item in batch])
                launched = self._link.launched([item.order for item in batch], output)
        except (InputError, MemoryError, torch.OutOfMemoryError) as error:
            return Failed.of(batch[0].order.label, error)
        self._is_warm = True
        outflow.put(launched)
        return None

    def _write(self, report: Report, order: Order, output: VisionOutput, is_finite: bool) -> None:
        try:
            if not is_finite:
                raise InputError(f"its embeddings are not finite in {output.embeds.dtype}")
            self._store.write(order, output)
        except (InputError, OSError) as error:
            report(Failed.of(order.label, error))
        else:
            report(Encoded(math.prod(output.grid_thw.tolist()[0]), order.is_first_frame))
