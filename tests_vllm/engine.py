"""Builds and loads vLLM's models as its worker does, without the engine around them."""

import gc

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry

from tests.hosts.models import IMAGE_GRID, VIDEO_GRID
from tests.support import random_pixels

# The wheel has no CPU kernels, and there is no accelerator to ask.
layer_utils.dispatch_cpu_unquantized_gemm = lambda *_, **__: None
UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
LinearBase.cpu_linear = staticmethod(torch.nn.functional.linear)
torch.accelerator.empty_cache = lambda: None
torch.accelerator.current_device_index = lambda: 0
registry._run_in_subprocess = lambda inspect: inspect()  # 20 s an architecture, to keep CUDA out of this process


def configure(folder, **settings):
    """What `vllm serve FOLDER --settings` makes. This loads the plugins."""
    settings = {"dtype": "float32", "max_model_len": 256, "enforce_eager": True} | settings
    return EngineArgs(model=str(folder), **settings).create_engine_config()


def join_group(config, store, rank=0):
    size = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config):
        init_distributed_environment(size, rank, f"file://{store}", rank, "gloo")
        initialize_model_parallel(size)


def forget_earlier_models(config):
    """An engine builds one model, so vLLM keeps layer names and rotary tables for the whole process."""
    config.compilation_config.static_forward_context.clear()
    rotary_embedding._ROPE_DICT.clear()


def load(config, stock=False):
    """The loaded model or, with `stock`, what an engine without the plugin gets."""
    gc.freeze()  # the loader collects twice, which takes a second over all that vLLM imports
    forget_earlier_models(config)
    with set_current_vllm_config(config), pytest.MonkeyPatch.context() as patch:
        if stock:
            patch.setattr("fusedvit.hosts.vllm.swap_towers", lambda *_: [])
        return get_model_loader(config.load_config).load_model(config, config.model_config)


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
