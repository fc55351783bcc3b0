"""A checkpoint's preprocessing settings, read from and written to the Hugging Face processor's files."""

import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Real
from typing import Any

from typing_extensions import Self

from fusedvit.errors import CheckpointError, InputError
from fusedvit.kernels.inputs import Normalization
from fusedvit.media.limits import MAX_FRAMES, MAX_PIXELS
from fusedvit.vit.config import VisionConfig

IMAGE_FILE, VIDEO_FILE, JOINT_FILE = SETTINGS_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
DEFAULT_DPI = 144.0  # 10-point type is 20 pixels high, and an A4 page is 1,961 tokens


@dataclass(frozen=True)
class ImageSettings:
    """Names are the processor's. Defaults are the released Qwen3-VL values."""

    min_pixels: int = 65_536
    max_pixels: int = 16_777_216
    patch_size: int = 16
    merge_size: int = 2
    temporal_patch_size: int = 2
    resample: int = 3
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @property
    def normalization(self) -> Normalization:
        scale = 1 / self.rescale_factor
        return Normalization(tuple(x * scale for x in self.image_mean), tuple(x * scale for x in self.image_std))

    @property
    def factor(self) -> int:
        """Each side of a resized picture is a multiple of this."""
        return self.patch_size * self.merge_size

    def check_fits(self, config: VisionConfig) -> None:
        for name, size in _patch_sizes(config).items():
            if getattr(self, name) != size:
                raise CheckpointError(f"preprocessing has {name}={getattr(self, name)}, but the tower needs {size}")

    def with_area(self, min_pixels: int | None, max_pixels: int | None) -> Self:
        """New bounds. One that is left out stays, unless it would cross the other."""
        low = self.min_pixels if min_pixels is None else _positive("min_pixels", min_pixels, int)
        high = self.max_pixels if max_pixels is None else _positive("max_pixels", max_pixels, int)
        return replace(self, min_pixels=min_pixels or min(low, high), max_pixels=max_pixels or max(low, high))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Read one processor's JSON. Keys that are absent or null keep their defaults."""
        size = values.get("size") or {}
        if not isinstance(size, Mapping):
            raise InputError(f"size must hold shortest_edge and longest_edge, not {size!r}")
        areas = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        given = _present(size) | _present(areas) | _present(values)
        if given.get("do_rescale") is False:
            given["rescale_factor"] = 1
        if given.get("do_normalize") is False:
            given |= {"image_mean": 0, "image_std": 1}
        return cls(**{item.name: given[item.name] for item in fields(cls) if item.name in given})

    def describe(self) -> dict[str, Any]:
        """The fields that are set, as JSON. Compare this, which stays the same when a version adds an optional one."""
        return {name: list(x) if isinstance(x, tuple) else x for name, x in _present(asdict(self)).items()}

    def to_dict(self) -> dict[str, Any]:
        values = self.describe()
        values["size"] = {"shortest_edge": values.pop("min_pixels"), "longest_edge": values.pop("max_pixels")}
        return values

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if item.type in (int, float):
                object.__setattr__(self, item.name, _positive(item.name, value, item.type))
            elif item.default is None:
                object.__setattr__(self, item.name, None if value is None else _positive(item.name, value, int))
            elif item.type is not bool:
                object.__setattr__(self, item.name, _per_channel(item.name, value))
        if min(self.image_std) <= 0:
            raise InputError(f"image_std must be positive, not {list(self.image_std)}")
        if self.resample not in (2, 3):
            raise InputError(f"resample must be 2 (bilinear) or 3 (bicubic), not {self.resample}")
        if self.min_pixels > min(self.max_pixels, MAX_PIXELS):
            raise InputError(f"min_pixels={self.min_pixels} is over max_pixels or the limit of {MAX_PIXELS:,}")


@dataclass(frozen=True)
class VideoSettings(ImageSettings):
    """`min_pixels` and `max_pixels` bound the sum over all frames, unless `qwen2_rules` is set."""

    min_pixels: int = 4_096
    max_pixels: int = 25_165_824
    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: int = 768
    qwen2_rules: bool = False  # Qwen3-Omni keeps Qwen2-VL's video processor, which sizes a frame as it does an image
    num_frames: int | None = None  # sampled from a file of any length, in place of `fps`
    # A caller's bounds of the kind that the processor lacks: on a frame, or under `qwen2_rules` on the sum.
    min_frame_pixels: int | None = None
    max_frame_pixels: int | None = None
    max_total_pixels: int | None = None

    def with_frame_area(self, min_pixels: int | None, max_pixels: int | None) -> Self:
        if self.qwen2_rules:
            return self.with_area(min_pixels, max_pixels)
        low, high = min_pixels or self.min_frame_pixels, max_pixels or self.max_frame_pixels
        return replace(self, min_frame_pixels=low, max_frame_pixels=high and max(high, min_pixels or 0))

    def with_total_area(self, max_pixels: int) -> Self:
        return replace(self, max_total_pixels=max_pixels) if self.qwen2_rules else self.with_area(None, max_pixels)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        kind = str(values.get("video_processor_type") or values.get("processor_class"))
        qwen2_rules = kind.startswith(("Qwen2VL", "Qwen3Omni"))
        # Qwen3-VL's video processor reads only `size`. These two keys are a picture's bounds.
        unread = {} if qwen2_rules else {"min_pixels": None, "max_pixels": None}
        return super().from_dict({**values, **unread, "qwen2_rules": qwen2_rules})

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["video_processor_type"] = f"Qwen{2 if values.pop('qwen2_rules') else 3}VLVideoProcessor"
        return values | ({"fps": None} if self.num_frames else {})  # transformers refuses to have both

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_frames", "num_frames"):
            if (getattr(self, name) or 0) > MAX_FRAMES:
                raise InputError(f"{name}={getattr(self, name)} is over the limit of {MAX_FRAMES:,}")


@dataclass(frozen=True)
class Preprocessing:
    """How pictures and videos are sampled, resized and normalised."""

    image: ImageSettings = field(default_factory=ImageSettings)
    video: VideoSettings = field(default_factory=VideoSettings)
    dpi: float = DEFAULT_DPI
    """At which a PDF's pages are drawn, before they are resized like any picture."""
    animations_as_video: bool = False
    """Whether an animated picture file among the images is sampled as a video, or gives its first frame."""

    @classmethod
    def from_files(cls, files: Mapping[str, Any], config: VisionConfig | None = None) -> "Preprocessing":
        """Read the parsed JSON of any `SETTINGS_FILES`, by name. Patch sizes that they omit come from `config`."""
        sizes = _patch_sizes(config) if config else {}
        try:
            joint = _object(JOINT_FILE, files)
            image = _object("image_processor", joint) or _object(IMAGE_FILE, files)
            # Like transformers, take the image file's settings for video where there are no others.
            video = _object("video_processor", joint) or _object(VIDEO_FILE, files) or image
            return cls(ImageSettings.from_dict(sizes | image), VideoSettings.from_dict(sizes | video))
        except InputError as error:
            raise CheckpointError(f"preprocessing settings in {', '.join(files)}: {error}") from None

    def to_files(self) -> dict[str, dict[str, Any]]:
        """JSON by file name, which `from_files` and transformers read."""
        image = self.image.to_dict() | {"image_processor_type": "Qwen2VLImageProcessor"}
        return {IMAGE_FILE: image, VIDEO_FILE: self.video.to_dict()}

    def override(
        self,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        fps: float | None = None,
        *,
        max_video_pixels: int | None = None,
        num_frames: int | None = None,
        dpi: float | None = None,
        animations_as_video: bool | None = None,
    ) -> "Preprocessing":
        """These settings with a caller's choices. None keeps a value.

        `min_pixels` and `max_pixels` bound each picture and each frame, and `max_video_pixels` the sum over a video's
        frames. `fps` and `num_frames` each replace the other.
        """
        image, video = self.image, self.video
        if min_pixels is not None or max_pixels is not None:
            image, video = image.with_area(min_pixels, max_pixels), video.with_frame_area(min_pixels, max_pixels)
        if max_video_pixels is not None:
            video = video.with_total_area(_positive("max_video_pixels", max_video_pixels, int))
        if fps is not None and num_frames is not None:
            raise InputError("fps and num_frames each say how many frames to take: pass only one")
        if fps is not None or num_frames is not None:
            video = replace(video, fps=video.fps if fps is None else fps, num_frames=num_frames)
        dpi = self.dpi if dpi is None else _positive("dpi", dpi, float)
        as_video = self.animations_as_video if animations_as_video is None else bool(animations_as_video)
        return Preprocessing(image, video, dpi, as_video)


def _patch_sizes(config: VisionConfig) -> dict[str, Any]:
    return {
        "patch_size": config.patch_size,
        "merge_size": config.spatial_merge_size,
        "temporal_patch_size": config.temporal_patch_size,
    }


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _object(name: str, parent: Mapping[str, Any]) -> dict[str, Any]:
    value = parent.get(name) or {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a JSON object, not {type(value).__name__}")
    return _present(value)


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and abs(value) <= sys.maxsize  # NaN fails this too


def _positive(name: str, value: Any, kind: Any) -> Any:
    if not _is_number(value) or value <= 0 or (kind is int and value != int(value)):
        raise InputError(f"{name} must be a positive {'integer' if kind is int else 'number'}, not {value!r}")
    return kind(value)


def _per_channel(name: str, value: Any) -> tuple[float, ...]:
    values = value if isinstance(value, list | tuple) else [value] * 3
    if len(values) != 3 or not all(map(_is_number, values)):
        raise InputError(f"{name} must be one number or three, not {value!r}")
    return tuple(map(float, values))
