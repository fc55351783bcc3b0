"""Builds and loads vLLM's models as its worker does, without the engine around them."""

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model

from tests.hosts.models import IMAGE_GRID, VIDEO_GRID
from tests.support import random_pixels


def configure(folder, **settings):
    """What `vllm serve FOLDER --settings` makes. This loads the plugins."""
    settings = {"dtype": "float32", "max_model_len": 256, "enforce_eager": True} | settings
    return EngineArgs(model=str(folder), **settings).create_engine_config()


def join_group(config, store, rank=0):
    size = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config):
        init_distributed_environment(size, rank, f"file://{store}", rank, "gloo")
        initialize_model_parallel(size)


def load(config, stock=False):
    """The model that the registry gives or, with `stock`, vLLM's own class behind it."""
    config.compilation_config.static_forward_context.clear()  # the layer names of an earlier model
    model = initialize_model(config, model_class=get_model_cls(config.model_config).__base__ if stock else None)
    with set_current_vllm_config(config):
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            layer.cpu_linear = torch.nn.functional.linear  # the wheel has no CPU kernels
    return model


def raw_pixels(grid):
    return (random_pixels(grid) * 128 + 128).to(torch.uint8)


@torch.inference_mode()
def embed(model, convert=lambda pixels: pixels):
    """Two images and a video, through the outer model."""
    parts = model.embed_multimodal(
        pixel_values=convert(raw_pixels(IMAGE_GRID)),
        image_grid_thw=torch.tensor(IMAGE_GRID),
        pixel_values_videos=convert(raw_pixels(VIDEO_GRID)),
        video_grid_thw=torch.tensor(VIDEO_GRID),
    )
    assert [len(part) for part in parts] == [6, 1, 4]
    return torch.cat(list(parts))
