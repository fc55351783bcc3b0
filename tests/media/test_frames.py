"""Videos that need no PyAV: lists, arrays and animated pictures."""

import numpy as np
import pytest
import torch
from PIL import Image

from fusedvit import InputError
from tests.media.samples import evenly, noise, numbered, numbers_in, saved, video


def animation(kind, count, **options):
    first, *rest = (Image.fromarray(numbered(number)) for number in range(count))
    return saved(first, kind, save_all=True, append_images=rest, **options)


@pytest.mark.parametrize(("count", "slices"), [(1, 1), (3, 2), (5, 3), (60, 30)])
def test_frames_handed_over_are_all_kept_and_an_odd_count_repeats_the_last(count, slices):
    prepared = video([numbered(number) for number in range(count)])
    assert prepared.grid == (slices, 4, 8)
    assert numbers_in(prepared) == evenly(count, count)


def test_frames_handed_over_are_timed_at_fps():
    assert video(noise(3, 64, 64, 3)).timestamps == (0.25, 1.0)
    assert video(noise(4, 64, 64, 3), fps=10).timestamps == pytest.approx((0.05, 0.25))


def test_lists_arrays_and_tensors_give_the_same_frames(tmp_path):
    frames = noise(4, 64, 96, 3)
    (tmp_path / "0.png").write_bytes(saved(frames[0], "PNG"))
    mixed = [tmp_path / "0.png", saved(frames[1], "PNG"), Image.fromarray(frames[2]), frames[3]]
    for source in (frames, mixed, tuple(frames), torch.from_numpy(frames).permute(0, 3, 1, 2) / 255):
        assert np.array_equal(video(source).frames, frames)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_sampled_by_its_own_durations(kind):
    durations = [50] * 20 + [100] * 20
    prepared = video(animation(kind, 40, duration=durations, lossless=True))
    starts = np.cumsum([0, *durations]) / 1000
    assert numbers_in(prepared) == evenly(40, 6)
    assert prepared.timestamps == pytest.approx(starts[evenly(40, 6)].reshape(-1, 2).mean(1))


def test_a_gif_with_no_durations_plays_at_ten_frames_a_second():
    assert numbers_in(video(animation("GIF", 30))) == evenly(30, 6)


def test_a_tiff_stack_is_already_sampled():
    assert numbers_in(video(animation("TIFF", 10))) == list(range(10))


def test_a_still_as_a_video_is_one_slice():
    assert numbers_in(video(saved(numbered(7), "JPEG"))) == [7, 7]


BAD = {
    "it has no frames": [],
    "frame 1: it is 96 x 64, but frame 0 is 64 x 64": [noise(64, 64, 3), noise(64, 96, 3)],
    r"absent\.png: No such file": [noise(64, 64, 3), "absent.png"],
    r"shape \[64, 64, 3\] is not \[frames": noise(64, 64, 3),
    "more frames than the limit of 65,536": np.broadcast_to(np.uint8(0), (70_000, 64, 64, 3)),
    "not int": 3,
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_frames_are_refused_with_their_cause(cause):
    with pytest.raises(InputError, match=f"^video: .*{cause}"):
        video(BAD[cause])


def test_a_video_too_large_to_hold_is_refused_before_it_is_allocated():
    with pytest.raises(InputError, match="max_video_pixels or fps"):
        video(np.broadcast_to(np.uint8(0), (60_000, 1024, 1024, 3)), max_video_pixels=10**12)
