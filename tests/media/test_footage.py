import io
import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch

from fusedvit import InputError
from tests.media.samples import evenly, noise, numbered, numbers_in, video, write_video

av = pytest.importorskip("av")
footage = pytest.importorskip("fusedvit.media.footage")

X265 = "log-level=none:keyint=12:min-keyint=12:pools=1"
FILES = {
    "h264.mp4": ("libx264", {"g": "12"}),
    "open-gop.mp4": ("libx264", {"x264-params": "keyint=12:open-gop=1:b-adapt=0:scenecut=0"}),
    "gradual-refresh.mkv": ("libx264", {"x264-params": "keyint=12:intra-refresh=1:scenecut=0"}),
    "hevc.mov": ("libx265", {"x265-params": X265}),
    "no-frame-count.mkv": ("libx264", {"g": "12"}),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    "late-start.ts": ("libx264", {"g": "12"}),
    "h264.flv": ("libx264", {"g": "12"}),
    "mpeg2.mpg": ("mpeg2video", {"g": "12", "bf": "2"}),
    "mjpeg.avi": ("mjpeg", {}),
    "reordered-h264.avi": ("libx264", {"g": "12"}),
    "reordered-mpeg4.avi": ("mpeg4", {"g": "12", "bf": "2"}),
    "wmv2.wmv": ("wmv2", {"g": "12"}),
    "bare.h264": ("libx264", {"g": "12"}),
    "bare.hevc": ("libx265", {"x265-params": X265}),
    "raw.y4m": ("rawvideo", {}),
}


@pytest.fixture
def decoded(monkeypatch):
    """One entry for each frame that comes out of a decoder."""
    stamps, decode = [], footage.Footage._decode

    def counting(self, needed):
        for frame in decode(self, needed):
            stamps.append(frame.pts)
            yield frame

    monkeypatch.setattr(footage.Footage, "_decode", counting)
    return stamps


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_evenly_spaced_frames_and_their_times(tmp_path, name):
    codec, options = FILES[name]
    prepared = video(write_video(tmp_path / name, 180, codec, options=options))
    expected = evenly(180, 12)
    assert numbers_in(prepared) == expected
    assert prepared.timestamps == pytest.approx(np.reshape(expected, (-1, 2)).mean(1) / 30, abs=1e-3)


@pytest.mark.parametrize("name", ["slides.mp4", "slides.mkv", "slides.avi", "slides.flv"])
def test_a_slide_show_is_not_mistaken_for_a_truncated_file(tmp_path, name):
    prepared = video(write_video(tmp_path / name, 6, rate=Fraction(1, 3)))
    assert numbers_in(prepared) == [0, 1, 2, 3, 4, 5]
    assert prepared.timestamps == pytest.approx([1.5, 7.5, 13.5])


@pytest.mark.parametrize(("count", "slices"), [(1, 1), (3, 2), (5, 2)])
def test_a_very_short_file_is_sampled_up_to_four_frames(tmp_path, count, slices):
    prepared = video(write_video(tmp_path / "short.mp4", count))
    assert prepared.grid[0] == slices
    assert numbers_in(prepared) == evenly(count, min(count, 4))


def test_fps_sets_how_many_frames_are_taken(tmp_path):
    assert numbers_in(video(write_video(tmp_path / "a.mp4", 90), fps=5)) == evenly(90, 15)


def test_bytes_files_and_awkward_names_give_the_same_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", 20).rename(tmp_path / "concat:é %03d.jpg")
    stream = io.BytesIO(path.read_bytes())
    for source in (str(path), path.read_bytes(), stream):
        assert numbers_in(video(source)) == evenly(20, 4)
    assert not stream.closed


@pytest.mark.parametrize("name", ["screen.mp4", "screen.mkv"])
def test_a_variable_frame_rate_gives_true_times_and_a_count_from_the_true_length(tmp_path, name):
    stamps = [*range(30), *range(30, 300, 10), 300]
    prepared = video(write_video(tmp_path / name, len(stamps), stamps=stamps, options={"bf": "0"}))
    assert numbers_in(prepared) == evenly(len(stamps), 20)
    assert prepared.timestamps == pytest.approx(
        np.take(stamps, numbers_in(prepared)).reshape(-1, 2).mean(1) / 30, abs=1e-3
    )


def test_a_live_recording_with_no_length_in_its_header_is_read(tmp_path):
    path = write_video(tmp_path / "browser.webm", 90, "libvpx", muxer={"live": "1"}, options={"deadline": "realtime"})
    assert numbers_in(video(path)) == evenly(90, 6)


def test_frames_that_a_trim_hides_are_not_sampled(tmp_path):
    prepared = video(write_video(tmp_path / "trimmed.mp4", 100, stamps=range(-10, 90)))
    assert numbers_in(prepared) == [10 + number for number in evenly(90, 6)]


def test_a_recording_that_starts_between_key_frames_begins_at_the_first_that_decodes(tmp_path):
    data = write_video(tmp_path / "a.ts", 90, options={"x264-params": "keyint=30:scenecut=0"}).read_bytes()
    assert numbers_in(video(data[188 * 20 :])) == [30 + number for number in evenly(60, 4)]


def test_joined_segments_whose_clocks_start_over_play_one_after_another(tmp_path):
    parts = [write_video(tmp_path / f"{first}.ts", map(numbered, range(first, first + 60))) for first in (0, 60)]
    assert numbers_in(video(b"".join(part.read_bytes() for part in parts))) == evenly(120, 8)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_phone_video_comes_out_upright(tmp_path, degrees, mirrored):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    frames = [noise(64, 96, 3, seed=seed) for seed in range(2)]
    stored = video(write_video(tmp_path / "stored.mp4", frames)).frames
    path = write_video(tmp_path / "a.mp4", frames, setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    upright = stored.rot90(degrees // 90, (1, 2))  # PyAV's degrees run counterclockwise
    assert torch.equal(video(path).frames, upright.flip(2) if mirrored else upright)


@pytest.mark.parametrize(
    ("aspect", "degrees", "grid"), [("2", 0, (2, 4, 16)), ("1/2", 0, (2, 8, 8)), ("2", 90, (2, 16, 4))]
)
def test_anamorphic_video_gets_the_shape_it_is_shown_in(tmp_path, aspect, degrees, grid):
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if degrees:
            stream.set_display_rotation(degrees)

    assert video(write_video(tmp_path / "dvd.mp4", 4, setup=setup)).grid == grid


def test_transparent_video_is_shown_on_white(tmp_path):
    frame = np.zeros((64, 64, 4), np.uint8)
    frame[:32, :, 3] = 255
    frames = video(write_video(tmp_path / "titles.mov", [frame] * 2, "png")).frames
    assert frames[:, :32].max() == 0
    assert frames[:, 32:].min() == 255


def test_a_ten_minute_clip_costs_its_sampled_frames_and_not_its_length(tmp_path, decoded):
    path = write_video(tmp_path / "long.mp4", 6000, rate=10, options={"preset": "ultrafast", "g": "10"})
    tracemalloc.start()
    try:
        prepared = video(path, fps=0.1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert numbers_in(prepared) == evenly(6000, 60)
    assert len(decoded) <= 60 * 11
    assert peak < 2 * prepared.frames.numel()
    assert numbers_in(video(path)) == evenly(6000, 768)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_decoded_frames_are_dropped_as_soon_as_they_are_resized(tmp_path):
    frames = (numbered(number, 720, 1280) for number in range(120))  # 330 MB as RGB, 165 MB as decoded
    path = write_video(
        tmp_path / "a.mp4", frames, rate=2, options={"preset": "ultrafast"}, setup=lambda s: s.set_display_rotation(90)
    )
    script = """if True:
        import gc, re, sys, av
        from fusedvit.media import Preprocessing, prepare_video
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
        gc.disable()
        before = peak()
        prepared = prepare_video(sys.argv[1], Preprocessing().override(max_video_pixels=500_000))
        print(len(prepared.frames), peak() - before)
    """
    count, megabytes = map(int, subprocess.check_output([sys.executable, "-c", script, path]).split())
    assert count == 120
    assert megabytes < 100


@pytest.mark.parametrize(
    ("name", "muxer", "cause"),
    [
        ("index-last.mp4", {}, "not a complete video"),
        ("index-first.mp4", {"movflags": "faststart"}, "truncated"),
        ("cut.mkv", {}, "truncated"),
        ("cut.avi", {}, "truncated"),
    ],
)
def test_a_download_cut_short_is_refused_by_name(tmp_path, name, muxer, cause):
    path = write_video(tmp_path / name, (noise(64, 64, 3, seed=seed) for seed in range(90)), muxer=muxer)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        video(path)


def test_an_mp4_that_lacks_only_its_last_bytes_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", 90, muxer={"movflags": "faststart"})
    with pytest.raises(InputError, match="truncated"):
        video(path.read_bytes()[:-5])


@pytest.mark.parametrize("name", ["h264.mp4", "open-gop.mp4", "mpeg2.mpg", "reordered-mpeg4.avi", "bare.h264"])
def test_a_damaged_key_frame_is_refused_though_it_is_not_sampled(tmp_path, name):
    codec, options = FILES[name]
    scene = noise(16, 40, 3).repeat(4, 0).repeat(4, 1)
    path = write_video(
        tmp_path / name, (scene[:, left : left + 96].copy() for left in range(60)), codec, options=options
    )
    with av.open(str(path)) as container:
        key = [bytes(packet) for packet in container.demux(video=0) if packet.is_keyframe][1]  # frame 12, for frame 20
    data = path.read_bytes()
    place = data.index(key[len(key) // 2 :][:12])
    with pytest.raises(InputError, match="it is damaged"):
        video(data[:place] + bytes(100) + data[place + 100 :])


def plain_colour(matrix, levels, *, full=False, transfer=2):
    """The colour that is read from a video whose three planes hold these levels."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=2, width=64, height=64, options={"qp": "0"})
        codec = stream.codec_context
        codec.colorspace, codec.color_range, codec.color_trc = matrix, 1 + full, transfer
        frame = av.VideoFrame(64, 64, "yuv420p")
        for plane, level in zip(frame.planes, levels, strict=True):
            plane.update(bytes([level]) * plane.buffer_size)
        container.mux(stream.encode(frame) + stream.encode())
    return video(file.getvalue()).frames[0, 9, 9].tolist()


@pytest.mark.parametrize(
    ("matrix", "levels", "options"),
    [
        (6, (91, 104, 198), {}),
        (1, (80, 112, 198), {}),
        (1, (80, 112, 198), {"transfer": 9}),
        (8, (85, 94, 197), {}),
        (8, (80, 88, 208), {"full": True}),
    ],
    ids=["BT.601", "BT.709", "logarithmic", "YCgCo", "full-range YCgCo"],
)
def test_colours_follow_the_matrix_that_a_video_states(matrix, levels, options):
    assert plain_colour(matrix, levels, **options) == pytest.approx([200, 40, 40], abs=2)


def test_a_matrix_that_cannot_be_converted_or_a_pyav_that_ignores_it_is_named(monkeypatch):
    with pytest.raises(InputError, match="colour matrix, ICtCp, is not supported"):
        plain_colour(14, (80, 112, 198))
    monkeypatch.setattr(av, "__version__", "16.1.0")
    with pytest.raises(InputError, match=r"PyAV 16\.1\.0 gives wrong colours: pip install 'av>=17'"):
        plain_colour(1, (80, 112, 198))


def add_sound(path, seconds, picture=None):
    with av.open(str(path), "w") as container:
        sound = container.add_stream("aac", rate=8000, layout="mono")
        if picture:
            with av.open(str(picture)) as source:
                stream = container.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        packet.stream = stream
                        container.mux(packet)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(sound.encode(silence) + sound.encode())
    return path


@pytest.mark.parametrize("name", ["talk.mp4", "talk.mkv"])
def test_sound_that_outlasts_the_picture_changes_nothing(tmp_path, name):
    path = add_sound(tmp_path / name, 8, picture=write_video(tmp_path / "silent.mp4", 75, rate=25))
    assert numbers_in(video(path)) == evenly(75, 6)  # whole milliseconds, or PyAV 17 would write another rate


def test_a_sound_file_is_told_that_it_has_no_video(tmp_path):
    with pytest.raises(InputError, match=r"song\.m4a: it has no video stream"):
        video(add_sound(tmp_path / "song.m4a", 1))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
    ],
)
def test_a_playlist_cannot_pull_in_another_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)  # where FFmpeg would look, since it is not told the playlist's name
    write_video(tmp_path / "other.ts", 30)
    (tmp_path / name).write_text(text)
    with av.open(str(tmp_path / name)) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 30
    with pytest.raises(InputError, match="playlists are not followed"):
        video(tmp_path / name)


@pytest.mark.parametrize("name", ["counted.mp4", "uncounted.mkv"])
def test_a_file_over_the_frame_limit_is_refused_before_any_decoding(tmp_path, monkeypatch, decoded, name):
    monkeypatch.setattr(footage, "MAX_FILE_FRAMES", 10)
    with pytest.raises(InputError, match=f"{name}: it has more frames than the limit of 10"):
        video(write_video(tmp_path / name, 11))
    assert not decoded


def test_without_pyav_the_error_says_what_to_install(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 2)
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "fusedvit.media.footage")
    with pytest.raises(InputError, match="pip install av"):
        video(path)
