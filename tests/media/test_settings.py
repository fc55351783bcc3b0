import json

import numpy as np
import pytest

from fusedvit import CheckpointError, InputError
from fusedvit.media import ImageSettings, Preprocessing, VideoSettings, prepare_image, sizing
from tests.media.samples import RELEASED, stock_processor
from tests.support import toy

CUSTOM = Preprocessing(
    ImageSettings(1000, 90_000, image_mean=(0.4, 0.5, 0.6), image_std=(0.2, 0.3, 0.4)),
    VideoSettings(2000, 800_000, fps=1.5, max_frames=64),
)
OMNI = Preprocessing(video=VideoSettings(qwen2_rules=True))


@pytest.mark.parametrize("settings", [RELEASED, CUSTOM, OMNI, RELEASED.override(2000, 9000, num_frames=8)])
def test_settings_survive_their_files(settings):
    assert Preprocessing.from_files(json.loads(json.dumps(settings.to_files()))) == settings


def test_what_transformers_saves_is_read_apart_or_in_one_file(tmp_path):
    image, video = (
        json.loads(stock_processor(kind, tmp_path, CUSTOM.to_files()).to_json_string()) for kind in ("image", "video")
    )
    assert (
        Preprocessing.from_files({"preprocessor_config.json": image, "video_preprocessor_config.json": video}) == CUSTOM
    )
    joint = {"processor_config.json": {"image_processor": image, "video_processor": video}}
    assert Preprocessing.from_files(RELEASED.to_files() | joint) == CUSTOM


def test_no_files_give_the_released_values_and_the_towers_patch_sizes():
    assert Preprocessing.from_files({}) == RELEASED
    settings = Preprocessing.from_files({}, toy(patch_size=8, temporal_patch_size=1))
    assert (settings.image.patch_size, settings.video.temporal_patch_size) == (8, 1)


def test_video_takes_the_image_files_settings_when_it_has_none():
    omni = {"min_pixels": 3136, "max_pixels": 12_845_056, "processor_class": "Qwen3OmniMoeProcessor", "size": None}
    settings = Preprocessing.from_files({"preprocessor_config.json": omni})
    assert settings.video == VideoSettings(3136, 12_845_056, qwen2_rules=True)


def test_turning_normalisation_off_leaves_only_the_rescaling():
    settings = Preprocessing.from_files({"preprocessor_config.json": {"do_normalize": False}})
    assert settings.image.normalization == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1], "must be a JSON object"),
        ({"size": 224}, "size must hold"),
        ({"patch_size": "16"}, "patch_size must be a positive integer"),
        ({"image_std": [1, 0, 1]}, "image_std must be positive"),
        ({"image_mean": [1, 1]}, "image_mean must be one number or three"),
        ({"resample": 1}, "resample must be"),
        ({"min_pixels": 9, "max_pixels": 8}, "min_pixels=9 is over"),
        ({"max_frames": 10**6}, "max_frames"),
    ],
)
def test_bad_settings_name_their_file_and_key(values, cause):
    with pytest.raises(CheckpointError, match=rf"preprocessor_config\.json.*{cause}"):
        Preprocessing.from_files({"preprocessor_config.json": values})


def test_an_override_reaches_images_and_videos():
    settings = RELEASED.override(np.int64(5000), 1e6, 4)
    video = VideoSettings(fps=4, min_frame_pixels=5000, max_frame_pixels=10**6)
    assert settings == Preprocessing(ImageSettings(5000, 10**6), video)
    assert RELEASED.override() == RELEASED


@pytest.mark.parametrize("settings", [RELEASED, OMNI])
def test_a_callers_bounds_hold_for_each_frame_and_a_video_has_its_own_total(settings):
    def size(frames, **choices):
        return sizing.video_size(frames, 720, 1280, settings.override(**choices).video)

    picture = sizing.image_size(720, 1280, settings.override(max_pixels=200_000).image)
    assert size(4, max_pixels=200_000) == size(99, max_pixels=200_000) == picture
    assert size(768, max_pixels=1_003_520) == size(768)
    assert size(4, min_pixels=2_000_000) == (1088, 1888)
    assert size(10, max_video_pixels=2_000_000) == size(10, min_pixels=10**6, max_video_pixels=2_000_000) == picture


def test_settings_that_are_not_set_leave_no_trace_in_the_description():
    assert None not in RELEASED.video.describe().values()
    assert RELEASED.override(num_frames=8).override(fps=2) == RELEASED


def test_one_bound_moves_the_other_out_of_its_way():
    assert prepare_image(np.zeros((8, 8), np.uint8), RELEASED.override(max_pixels=4096)).grid == (1, 4, 4)
    assert RELEASED.override(min_pixels=20_000_000).image.max_pixels == 20_000_000


@pytest.mark.parametrize(
    "choices",
    [
        {"max_pixels": 0},
        {"max_pixels": "big"},
        {"max_pixels": 0.5},
        {"min_pixels": -1},
        {"min_pixels": True},
        {"min_pixels": 10**12},
        {"min_pixels": 9, "max_pixels": 8},
        {"max_video_pixels": 0},
        {"num_frames": 2.5},
        {"num_frames": 10**6},
        {"num_frames": 8, "fps": 1},
        {"dpi": -72},
        {"fps": 0},
        {"fps": float("nan")},
        {"fps": float("inf")},
    ],
)
def test_a_bad_override_is_refused_by_name(choices):
    with pytest.raises(InputError, match=next(iter(choices))):
        RELEASED.override(**choices)
