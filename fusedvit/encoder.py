"""The public encoder: a tower that also knows files and checkpoints."""

import os
from collections.abc import Callable
from typing import Any

import torch

from fusedvit import loader, media
from fusedvit.errors import CheckpointError, InputError
from fusedvit.kernels.inputs import Pixels
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.output import VisionOutput
from fusedvit.vit.tower import Tower

DEFAULT_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float64": torch.float64}


class Encoder(Tower):
    """A tower with its preprocessing settings. `load` makes one from a checkpoint."""

    def __init__(self, config: VisionConfig, preprocessing: media.Preprocessing | None = None, **options: Any) -> None:
        super().__init__(config, **options)
        self.preprocessing = preprocessing or media.Preprocessing.from_files({}, config)

    def encode(
        self,
        images: Any = None,
        videos: Any = None,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        fps: float | None = None,
        max_video_pixels: int | None = None,
        num_frames: int | None = None,
        dpi: float | None = None,
        animations_as_video: bool | None = None,
        on_error: Callable[[InputError], object] | None = None,
    ) -> VisionOutput:
        """Encode pictures, then videos: paths, bytes, PIL images, arrays or tensors. Options override the settings.

        A PDF, TIFF, tar or Parquet file among the images gives one item for each page or member. An item that cannot
        be read raises `InputError`, unless `on_error` is given: that gets the error, and the rest go on.
        """
        preprocessing = self.preprocessing.override(
            min_pixels,
            max_pixels,
            fps,
            max_video_pixels=max_video_pixels,
            num_frames=num_frames,
            dpi=dpi,
            animations_as_video=animations_as_video,
        )
        return media.encode(self, preprocessing, images, videos, on_error)

    def _pixel_forms(self) -> list[Pixels]:
        used = {self.preprocessing.image.normalization, self.preprocessing.video.normalization}
        return [*super()._pixel_forms(), *(Pixels.form(levels, frames=True) for levels in used)]

    def load_weights(self, pairs: loader.Pairs) -> set[str]:
        """Copy a stream of `(name, tensor)` into the parameters, and return the names of those filled."""
        return loader.load_weights(self, pairs)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a vision-only checkpoint, with the preprocessing settings, that `load` reads back bit for bit."""
        loader.save_checkpoint(self, folder, dict.fromkeys(media.SETTINGS_FILES) | self.preprocessing.to_files())


def load(
    folder_or_hub_id: str | os.PathLike[str] = DEFAULT_MODEL,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    backend: str = "auto",
    *,
    revision: str | None = None,
    **options: Any,
) -> Encoder:
    """Load a checkpoint's vision tower, in eval mode and without gradients. `options` are those of `Tower`.

    By default it goes on the best device present, in bf16 on a GPU that has it and in fp32 on a CPU.
    """
    device = choose_device(device)
    dtype = None if dtype is None else choose_dtype(dtype)
    try:
        with torch.inference_mode(False):  # inference tensors could never be edited or trained
            checkpoint = loader.Checkpoint(folder_or_hub_id, revision)
            config = checkpoint.vision_config
            preprocessing = media.Preprocessing.from_files(checkpoint.settings(media.SETTINGS_FILES), config)
            with loader.meta_parameters():
                encoder = Encoder(config, preprocessing, backend=backend, **options)
            saved = DTYPES.get(str(checkpoint.saved_dtype(device)))
            checkpoint.fill(encoder, device, dtype or saved or default_dtype(device))
    except CheckpointError as error:
        raise CheckpointError(f"{folder_or_hub_id}: {error}") from error.__cause__
    return encoder.eval().requires_grad_(False)


def choose_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros((), device=device)
        probe.item()  # the meta device takes tensors but holds no data
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    return probe.device


def choose_dtype(dtype: torch.dtype | str) -> torch.dtype:
    if found := DTYPES.get(str(dtype).removeprefix("torch.")):
        return found
    raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
