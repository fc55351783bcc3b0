"""How large an input may be. Each limit is checked before the memory that it guards is taken."""

from fusedvit.errors import InputError

MAX_PIXELS = 1 << 28  # in one picture or frame; the largest phone cameras take 200 megapixels
MAX_ASPECT_RATIO = 200  # the Hugging Face processor's
MAX_FRAMES = 1 << 16  # in a list, an array or an animated picture, and sampled from a video file
MAX_FILE_FRAMES = 1 << 23  # in a video file: three days at 30 frames a second
MAX_PAGES = 1 << 16  # in a PDF or TIFF
MAX_MEMBERS = 1 << 24  # in a tar or Parquet file
MAX_MEMBER_BYTES = 1 << 30  # of one file in a tar
MAX_RESIZED_PIXELS = 1 << 31  # in one item, summed over its frames


def check_size(height: int, width: int, note: str = "") -> None:
    if not height or not width:
        raise InputError(f"its size is {width} x {height}, which holds no pixels")
    if height * width > MAX_PIXELS:
        raise InputError(f"its {width} x {height} pixels{note} are over the limit of {MAX_PIXELS:,}")
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise InputError(f"the aspect ratio of {width} x {height} is over the limit of {MAX_ASPECT_RATIO}")


def check_count(frames: int, limit: int = MAX_FRAMES) -> None:
    if not frames:
        raise InputError("it has no frames")
    if frames > limit:
        raise InputError(f"it has more frames than the limit of {limit:,}")


def check_resized(frames: int, height: int, width: int) -> None:
    if frames * height * width > MAX_RESIZED_PIXELS:
        raise InputError(
            f"{frames} frames of {width} x {height} are over the limit of {MAX_RESIZED_PIXELS:,} pixels: "
            "lower max_pixels, max_video_pixels or fps"
        )
