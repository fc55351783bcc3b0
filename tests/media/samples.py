"""Pictures, video files and the Hugging Face processors to compare with."""

import io
import json
import tarfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from fusedvit import InputError
from fusedvit.kernels import reference
from fusedvit.media import Preprocessing, members, prepare_image, prepare_video
from fusedvit.vit import plan
from tests.support import TOY

RELEASED = Preprocessing()
NATIVE = RELEASED.override(min_pixels=1)  # sides that are multiples of 32 are not resized
BITS = 16


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def seen(source):
    return prepare_image(source, NATIVE).frames[0].numpy()


def patch_rows(prepared, config=TOY):
    """The normalised patches that the device computes from a prepared item."""
    (pixels, segments), _ = plan.from_frames([prepared.frames], prepared.normalization, config)
    return reference.patches(pixels, segments, config.geometry)


def stock_processor(kind, folder, files):
    """transformers' "image" or "video" processor, loaded from settings files as it would be from a checkpoint."""
    import transformers

    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    if kind == "video":
        return transformers.AutoVideoProcessor.from_pretrained(folder)
    old = transformers.__version__.startswith("4.")
    return transformers.AutoImageProcessor.from_pretrained(folder, **({"use_fast": True} if old else {}))


def needs_transformers(version, reason):
    return pytest.importorskip("transformers", minversion=version, reason=reason)


def assert_same_pixels(prepared, pixel_values, grid):
    assert list(prepared.grid) == grid[0].tolist()
    assert torch.equal(patch_rows(prepared), pixel_values)


def numbered(number, height=64, width=128):
    """A frame that spells its number in black and white bars, which survive any codec."""
    bars = np.array([255 * (number >> bit & 1) for bit in range(BITS)], np.uint8)
    return np.broadcast_to(bars.repeat(width // BITS)[None, :, None], (height, width, 3)).copy()


def numbers_in(prepared):
    frames = prepared.frames.numpy()
    middles = (2 * np.arange(BITS) + 1) * frames.shape[2] // (2 * BITS)
    return ((frames[:, frames.shape[1] // 2, middles, 1] > 127) @ (1 << np.arange(BITS))).tolist()


def evenly(total, count):
    numbers = np.linspace(0, total - 1, count).round().astype(int).tolist()
    return numbers + numbers[-1:] * (count % 2)


def write_video(path, frames, codec="libx264", rate=30, *, stamps=None, options=None, muxer=None, setup=None):
    """`frames` is a count of numbered frames, or the frames themselves. `stamps` are in frame periods."""
    av = pytest.importorskip("av")
    frames = map(numbered, range(frames)) if isinstance(frames, int) else frames
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
                stream.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgba"}.get(codec, "yuv420p")
                if setup:
                    setup(stream)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.shape[2] == 3 else "rgba")
            frame.pts, frame.time_base = stamps[number] if stamps else number, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def video(source, **choices):
    return prepare_video(source, RELEASED.override(**choices))


def document(kind, count, **options):
    """A file of numbered pages or frames."""
    if kind == "PDF":
        pytest.importorskip("pypdfium2")
        options["resolution"] = RELEASED.dpi
    first, *rest = (Image.fromarray(numbered(number)) for number in range(count))
    return saved(first, kind, save_all=True, append_images=rest, **options)


def outcomes(source):
    """Each member's name, with the number that it shows or with its error."""

    def outcome(member):
        try:
            return numbers_in(member.prepare(NATIVE))[0]
        except InputError as error:
            return str(error)

    return [(member.name, outcome(member)) for member in list(members(source))]


def png(number):
    return saved(numbered(number), "PNG")


def tar(files):
    """From pairs of a name and its bytes, or of a name and the name that it links to."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files:
            header = tarfile.TarInfo(name)
            if isinstance(data, str):
                header.type, header.linkname, data = tarfile.SYMTYPE, data, b""
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


THREE = [(f"{number}.png", png(number)) for number in range(3)]
