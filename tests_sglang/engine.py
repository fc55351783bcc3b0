"""Builds and loads SGLang's models as its model runner does, without the server around them."""

# ruff: noqa: E402

import json
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.plugins import load_plugins

load_plugins()  # first, as in SGLang's own processes

from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.model_executor.model_runner_components.load_model_utils import (
    maybe_precompile_model_kernels_after_loading,
)
from sglang.srt.model_loader import get_model, loader
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from tests.hosts.models import IMAGE_GRID, VIDEO_GRID
from tests.support import random_pixels

rotary._is_cpu = True  # or SGLang's rotary layer imports a GPU kernel


def arguments(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" in config:
        text = config["text_config"] | {"full_attention_interval": 2}
        settings["json_model_override_args"] = json.dumps({"text_config": text, **settings.pop("overrides", {})})
    return ServerArgs(model_path=str(folder), device="cpu", dtype="float32", disable_radix_cache=True, **settings)


def configure(folder, rank=0, **settings):
    publish(server_args := arguments(folder, **settings), role="scheduler", ranks=SpawnRanks(rank))
    return ModelConfig.from_server_args(server_args)


def build(folder, load_format="auto", stock=False, **settings):
    """The model without weights. With `stock`, what a server without the plugin gets."""
    initialize = loader._initialize_model.__wrapped__ if stock else loader._initialize_model
    return initialize(configure(folder, **settings), LoadConfig(load_format))


def load(folder, load_format="auto", stock=False, **settings):
    with pytest.MonkeyPatch.context() as patch:
        if stock:
            patch.setattr(loader, "_initialize_model", loader._initialize_model.__wrapped__)
        load_config = LoadConfig(load_format, download_dir=str(folder))
        model_config = configure(folder, **settings)
        return start(get_model(model_config=model_config, load_config=load_config, device_config=DeviceConfig("cpu")))


def start(model):
    """What schedulers and encoder servers do once the weights are in."""
    maybe_precompile_model_kernels_after_loading(model, "cpu")
    return model


@torch.no_grad()
def embed(model):
    """Two images and a video, through the outer model."""
    images = [
        SimpleNamespace(feature=random_pixels([grid]), image_grid_thw=torch.tensor([grid])) for grid in IMAGE_GRID
    ]
    video = SimpleNamespace(feature=random_pixels(VIDEO_GRID), video_grid_thw=torch.tensor(VIDEO_GRID))
    return torch.cat([model.get_image_feature(images), model.get_video_feature([video])])
