"""Grids and pixels equal the Hugging Face processor's, bit for bit."""

import math
import random
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from fusedvit.media import ImageSettings, Preprocessing, VideoSettings, prepare_image, prepare_video, sizing
from tests.media.samples import (
    RELEASED,
    assert_same_pixels,
    needs_transformers,
    noise,
    numbers_in,
    stock_processor,
    write_video,
)

PADDING_RULE = ("5.27", "earlier releases size an odd number of frames differently")


def side(draw):
    """Log-uniform from 1 to 12,000, and often half way between two multiples of 32, where rounding ties."""
    length = int(math.exp(draw.uniform(0, 9.4)))
    return length // 32 * 32 + 16 if draw.random() < 0.3 else length


def cases(count):
    draw = random.Random(0)
    while count:
        height, width = side(draw), side(draw)
        low, high = sorted(int(math.exp(draw.uniform(7, 17.5))) for _ in range(2))
        if max(height, width) <= 200 * min(height, width):
            count -= 1
            yield draw.randint(2, 769), height, width, low, high


def compare_image(processor, preprocessing, source, stock_source):
    stock = processor(images=stock_source, return_tensors="pt")
    assert_same_pixels(prepare_image(source, preprocessing), stock["pixel_values"], stock["image_grid_thw"])


def compare_video(prepared, processor, frames, **options):
    stock = processor(videos=[frames], return_tensors="pt", input_data_format="channels_last", **options)
    assert_same_pixels(prepared, stock["pixel_values_videos"], stock["video_grid_thw"])


def test_image_sizes_equal_the_processors_for_random_shapes_and_bounds():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    for _, height, width, low, high in cases(5000):
        ours = sizing.image_size(height, width, ImageSettings(low, high))
        assert ours == smart_resize(height, width, 32, low, high), (height, width, low, high)


def test_video_sizes_equal_the_processors_for_random_shapes_and_bounds():
    needs_transformers(*PADDING_RULE)
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

    for frames, height, width, low, high in cases(5000):
        ours = sizing.video_size(frames, height, width, VideoSettings(low, high))
        assert ours == smart_resize(frames, height, width, 2, 32, low, high), (frames, height, width, low, high)


@pytest.mark.parametrize("qwen2_rules", [False, True])
def test_sampled_indexes_equal_the_processors_for_random_clips(tmp_path, qwen2_rules):
    from transformers.video_utils import VideoMetadata

    settings = VideoSettings(qwen2_rules=qwen2_rules)
    processor = stock_processor("video", tmp_path, Preprocessing(video=settings).to_files())
    draw = random.Random(0)
    for _ in range(1000):
        total, rate = int(math.exp(draw.uniform(1, 12))), draw.choice([1, 12.5, 24, 30000 / 1001, 60, 240])
        fps = draw.choice([0.2, 1, 2, 7.5])
        stock = processor.sample_frames(VideoMetadata(total, rate), fps=fps).tolist()
        ours = sizing.sample(total, rate, replace(settings, fps=fps))
        assert ours == [number for number in stock if number < total]  # Qwen2-VL's rule can step past the end


def test_pixels_equal_the_processors_for_random_pictures(tmp_path):
    preprocessing = RELEASED.override(max_pixels=200_000)
    processor = stock_processor("image", tmp_path, preprocessing.to_files())
    draw = random.Random(0)
    for seed in range(40):
        image = Image.fromarray(noise(draw.randint(5, 700), draw.randint(5, 700), 3, seed=seed))
        compare_image(processor, preprocessing, image, image)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp", "a.tif", "a.gif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_files_give_the_processors_pixels(tmp_path, name, mode):
    Image.fromarray(noise(300, 410, 3)).convert(mode).save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        compare_image(stock_processor("image", tmp_path, RELEASED.to_files()), RELEASED, tmp_path / name, image)


@pytest.mark.parametrize(
    "changes",
    [
        {"image_mean": [0.481, 0.458, 0.408], "image_std": [0.269, 0.261, 0.276]},
        {"resample": 2},
        {"min_pixels": 3136, "max_pixels": 50_000},
        {"do_rescale": False},
    ],
)
def test_a_checkpoints_own_settings_are_honoured(tmp_path, changes):
    files = RELEASED.to_files()
    files["preprocessor_config.json"] |= changes
    image = Image.fromarray(noise(300, 410, 3))
    compare_image(stock_processor("image", tmp_path, files), Preprocessing.from_files(files), image, image)


@pytest.mark.parametrize("changes", [{}, {"cap_pixels_per_frame": True, "max_video_tokens": 6}, {"qwen2_rules": True}])
def test_frames_give_the_processors_pixels(tmp_path, changes):
    needs_transformers(*PADDING_RULE)
    preprocessing = Preprocessing(video=VideoSettings(max_pixels=100_000, **changes))
    processor = stock_processor("video", tmp_path, preprocessing.to_files())
    for shape in [(2, 20, 50), (3, 150, 210), (4, 64, 96), (5, 100, 333), (8, 400, 300)]:
        frames = noise(*shape, 3)
        compare_video(prepare_video(frames, preprocessing), processor, frames, do_sample_frames=False)


def test_a_pictures_bounds_in_the_only_settings_file_are_not_a_videos_budget(tmp_path):
    values = RELEASED.to_files()["preprocessor_config.json"] | {"min_pixels": 3136, "max_pixels": 30_000}
    files = {"preprocessor_config.json": values | {"video_processor_type": "Qwen3VLVideoProcessor"}}
    frames = noise(8, 96, 128, 3)
    prepared = prepare_video(frames, Preprocessing.from_files({"preprocessor_config.json": values}))
    assert prepared.grid == (4, 6, 8)
    compare_video(prepared, stock_processor("video", tmp_path, files), frames, do_sample_frames=False)


@pytest.mark.parametrize(("qwen2_rules", "count"), [(False, 6), (False, 7), (False, 26), (True, 6), (True, 7)])
def test_num_frames_in_the_settings_takes_the_processors_frames(tmp_path, qwen2_rules, count):
    from transformers.video_utils import VideoMetadata

    files = Preprocessing(video=VideoSettings(qwen2_rules=qwen2_rules, num_frames=count)).to_files()
    processor = stock_processor("video", tmp_path, files)
    stock = processor.sample_frames(VideoMetadata(20, 30), num_frames=processor.num_frames, fps=processor.fps).tolist()
    taken = numbers_in(prepare_video(write_video(tmp_path / "a.mp4", 20), Preprocessing.from_files(files)))
    assert taken == stock + stock[-1:] * (len(stock) % 2)


def test_a_video_file_gives_the_processors_pixels_and_timestamps(tmp_path):
    from transformers import Qwen3VLProcessor
    from transformers.video_utils import load_video

    frames = (np.roll(noise(90, 150, 3), shift, 1) for shift in range(125))
    path = write_video(tmp_path / "a.mp4", frames, rate=Fraction(30000, 1001), options={"g": "8"})
    processor = stock_processor("video", tmp_path, RELEASED.to_files())
    sampled, metadata = load_video(str(path), backend="pyav", sample_indices_fn=processor.sample_frames)
    prepared = prepare_video(path, RELEASED)
    compare_video(prepared, processor, sampled, do_sample_frames=False)
    stock_times = Qwen3VLProcessor._calculate_timestamps(None, metadata.frames_indices, metadata.fps)
    assert prepared.timestamps == pytest.approx(stock_times, abs=1e-9)
