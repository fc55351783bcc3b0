"""Video files through PyAV: list the frames without decoding, then decode only what the sampled ones depend on."""

import math
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from fusedvit.errors import InputError
from fusedvit.media.colour import check_pyav, rgb_pixels
from fusedvit.media.limits import MAX_FILE_FRAMES, MAX_PIXELS, check_count, check_size

# Only containers that hold their own frames, and no protocol at all: a playlist cannot name another file or a URL.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,ivf,nut,dv,h264,hevc,m4v,yuv4mpegpipe"
OPTIONS = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
DECODER_THREADS = 4  # several videos decode at once, and each thread holds frames of its own
# By the signs of a display matrix's upper left corner, row by row.
TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class Footage:
    """A file's frames, numbered in the order they are shown. Frame counts in headers are not relied on.

    Unwanted packets are passed over unread by the decoder. Unlike seeking by time, that is exact in every container.
    """

    times: np.ndarray  # of each frame, in seconds after the first
    rate: float  # mean frames a second
    pixel_aspect: float  # a pixel's width over its height once upright; known from the first frame on

    def __init__(self, file: BinaryIO) -> None:
        check_pyav()
        self._file = file
        with self._open() as stream:
            if stream.codec_context.width:
                check_size(stream.codec_context.height, stream.codec_context.width)
            check_count(stream.frames or 1, MAX_FILE_FRAMES)
            self._stamps, is_key, is_hidden, end = _scan(stream)
            self._keys = np.flatnonzero(is_key) if is_key.any() else np.zeros(1, np.int64)
            self._stamped = _are_display_times(stream, self._stamps, self._keys)
            self._everything = np.arange(len(is_key)) >= self._keys[0]
            if self._stamped:
                # An edit list hides some frames, and a recording may start with some that cannot be decoded.
                shown = np.flatnonzero(~is_hidden & (self._stamps >= self._stamps[self._keys[0]]))
                check_count(len(shown), MAX_FILE_FRAMES)
                self._packets = shown[np.argsort(self._stamps[shown])]  # each frame's place in the file
                first, tick = self._stamps[self._packets[0]], stream.time_base
                self.times = (self._stamps[self._packets] - first) * tick.numerator / tick.denominator
                self.rate = _mean_rate(stream, len(shown), float((end - first) * tick))
            else:
                self.rate = float(stream.guessed_rate or stream.average_rate or 25)
            aspect = float(stream.sample_aspect_ratio or 1)
        if not self._stamped:
            self.times = np.arange(sum(1 for _ in self._decode(self._everything))) / self.rate
            check_count(len(self.times), MAX_FILE_FRAMES)
        # Scalers leave ratios such as 1280:1281 behind, which must not change the grid.
        self._stored_aspect = 1.0 if math.isclose(aspect, 1, rel_tol=0.02) else aspect

    def frames(self, numbers: list[int]) -> Iterator[np.ndarray]:
        """The frames with these ascending numbers, as upright uint8 RGB."""
        reformatter = VideoReformatter()
        for place, frame in enumerate(self._pick(numbers)):
            if place == 0:
                turn, is_sideways = _orientation(frame)
                self.pixel_aspect = 1 / self._stored_aspect if is_sideways else self._stored_aspect
            pixels = rgb_pixels(frame, reformatter)
            yield pixels if turn is None else np.asarray(Image.fromarray(pixels).transpose(turn))

    def _pick(self, numbers: list[int]) -> Iterator[Any]:
        if not self._stamped:
            chosen = set(numbers)
            yield from (frame for number, frame in enumerate(self._decode(self._everything)) if number in chosen)
            return
        packets = self._packets[numbers]
        wanted = deque(self._stamps[packets].tolist())
        for frame in self._decode(self._needed_for(packets)):
            if wanted and frame.pts == wanted[0]:
                wanted.popleft()
                yield frame
        if wanted:  # a packet held no picture of its own, or its key frame only began a gradual refresh
            yield from self._on_screen(wanted)

    def _on_screen(self, wanted: deque[int]) -> Iterator[Any]:
        """Play the file from its start, and take what shows at each time stamp."""
        showing = None
        for frame in self._decode(self._everything):
            while wanted and frame.pts > wanted[0]:
                wanted.popleft()
                yield showing or frame
            showing = frame
        if showing is None:
            raise InputError("none of its frames can be decoded")
        yield from [showing] * len(wanted)

    def _needed_for(self, packets: np.ndarray) -> np.ndarray:
        """Mark the way to each packet from the last key frame that is shown no later than it."""
        starts = self._keys[np.searchsorted(self._stamps[self._keys], self._stamps[packets], side="right") - 1]
        needed = np.zeros(len(self._stamps), bool)
        for start, packet in zip(starts, packets, strict=True):
            needed[start : packet + 2] = True  # the next one may hold an interlaced frame's second field
        return needed

    def _decode(self, needed: np.ndarray) -> Iterator[Any]:
        with self._open() as stream:
            decoder = stream.codec_context
            decoder.options = {"max_pixels": str(MAX_PIXELS)}
            decoder.thread_type, decoder.thread_count = "AUTO", DECODER_THREADS
            run_ends = needed & ~np.append(needed[1:], False)
            packets = (packet for packet in stream.container.demux(stream) if packet.size)
            key = None
            for is_needed, ends_run, packet in zip(needed, run_ends, packets, strict=False):
                if is_needed:
                    key = packet if key is None else key
                    yield from _undamaged(decoder.decode(packet), key)
                if ends_run:
                    yield from _undamaged(decoder.decode(None), key)
                    decoder.flush_buffers()
                    key = None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        self._file.seek(0)
        # FFmpeg gets no file name, from which it would guess a format or a pattern.
        nameless: Any = SimpleNamespace(read=self._file.read, seek=self._file.seek, tell=self._file.tell)
        try:
            container = av.open(nameless, "r", container_options=OPTIONS, metadata_errors="replace")
        except (av.FFmpegError, OSError) as error:
            raise InputError("not a complete video in a supported format (playlists are not followed)") from error
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise InputError("it has no video stream")
            if stream.codec_context is None:
                raise InputError("PyAV has no decoder for its video stream")
            yield stream


def _undamaged(frames: list[Any], key: Any) -> list[Any]:
    """The decoder flags a damaged frame, but not those predicted from it, so every decoded frame must be whole."""
    for frame in frames:
        is_timed = frame.pts is not None and key.pts is not None
        if frame.is_corrupt and not (is_timed and frame.pts < key.pts):  # those lack references that we passed over
            stream = key.stream
            seconds = float((frame.pts - (stream.start_time or 0)) * stream.time_base) if is_timed else None
            raise InputError("it is damaged" if seconds is None else f"it is damaged at {seconds:.2f} s")
    return frames


def _scan(stream: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Per packet, its time stamp (or NaN), whether it is a key frame and whether it is hidden; then the last end."""
    rows = array("d")
    ends: dict[int, int] = {}
    is_broadcast = stream.container.format.name.startswith("mpeg")  # these also flag the joins between segments
    for packet in stream.container.demux():
        if packet.is_corrupt and not is_broadcast:
            raise InputError("it is truncated or damaged: a packet is incomplete")
        if packet.pts is not None and not packet.is_discard:
            ends[packet.stream_index] = max(ends.get(packet.stream_index, 0), packet.pts + (packet.duration or 0))
        if packet.size and packet.stream_index == stream.index:
            rows.extend((math.nan if packet.pts is None else packet.pts, packet.is_keyframe, packet.is_discard))
            check_count(len(rows) // 3, MAX_FILE_FRAMES)
    check_count(len(rows) // 3, MAX_FILE_FRAMES)
    _check_complete(stream, max((end * stream.container.streams[i].time_base for i, end in ends.items()), default=0))
    stamps, is_key, is_hidden = np.frombuffer(rows).reshape(-1, 3).T
    return stamps, is_key > 0, is_hidden > 0, ends.get(stream.index, 0)


def _check_complete(stream: Any, end: float) -> None:
    """Where a header states the length, a download that was cut short falls behind it."""
    container = stream.container
    if container.format.name == "avi":
        stated = stream.frames * stream.time_base
    elif container.format.name.startswith(("mov", "matroska", "flv")):
        stated = (container.duration or 0) / av.time_base
    else:
        return
    if stated - end > 0.5 + 0.02 * stated:
        raise InputError(f"it is truncated: its header says {float(stated):.1f} s, but it ends at {float(end):.1f} s")


def _are_display_times(stream: Any, stamps: np.ndarray, keys: np.ndarray) -> bool:
    """Bare streams have no stamps, joined ones start over, and AVI and ASF stamp frames in the order stored."""
    if stream.container.format.name in ("avi", "asf") and stream.codec_context.has_b_frames:
        return False
    are_distinct = not np.isnan(stamps).any() and len(np.unique(stamps)) == len(stamps)
    return are_distinct and bool((np.diff(stamps[keys]) > 0).all())


def _mean_rate(stream: Any, count: int, seconds: float) -> float:
    """The header's rate where the frames bear it out, since time stamps are rounded."""
    stated = float(stream.average_rate or 0)
    if stated and abs(seconds * stated - count) <= 1:
        return stated
    return count / seconds if seconds > 0 else 1.0


def _orientation(frame: Any) -> tuple[Image.Transpose | None, bool]:
    """The turn that makes a frame upright, and whether it swaps the sides."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None, False
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    signs = tuple((np.sign(corner) * (abs(corner) > abs(corner).max() // 2)).tolist())
    return TURNS.get(signs), signs[0] == 0
