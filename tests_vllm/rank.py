"""One of two ranks, which loads a model in every format and parallel mode. See `tests.hosts.ranks`."""

import os
import shutil
import sys
from pathlib import Path

import torch
from vllm.config import ModelShareConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, initialize_model_parallel
from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader, tensorizer
from vllm.model_executor.model_loader.tensorizer import TensorizerConfig
from vllm.model_executor.model_loader.utils import build_model_from_processed_weights, initialize_model
from vllm.preload.utils import collect_tensors
from vllm.preload.weight_seed.utils import build_manifest

from tests.hosts.models import IMAGE_GRID
from tests.hosts.ranks import Results
from tests_vllm.engine import configure, embed, forget_earlier_models, join_group, load, raw_pixels

os.environ["FUSEDVIT_BACKEND"] = "torch"  # the interpreter would take minutes over these cases
checkpoint, folder, rank = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
results = Results()
tensorizer.serialize_extra_artifacts = lambda *_, **__: None  # it would download the tokenizer


def copy_checkpoint(name, weights=None):
    """The checkpoint's settings, in a folder of this rank's."""
    copy = shutil.copytree(checkpoint, folder / f"{name}{rank}", ignore=shutil.ignore_patterns("*model.*"))
    if weights:
        shutil.copy(checkpoint / "model.safetensors", copy / weights)
    return copy


def adopt(source, config):
    """What `ipc_cache` and `model_share` do, without the transport between two engines' GPUs."""
    tensors, kinds, aliases = collect_tensors(source)
    forget_earlier_models(config)
    manifest, copies = build_manifest(tensors, kinds)[0], {name: tensor.clone() for name, tensor in tensors.items()}
    return build_model_from_processed_weights(
        config, config.model_config, "", copies, manifest, aliases, {}, config.load_config
    )


def run(mode):
    def config(load_format, model=checkpoint, **settings):
        return configure(model, load_format=load_format, tensor_parallel_size=2, mm_encoder_tp_mode=mode, **settings)

    sources = {"stock": load(config("auto"), stock=True), "ours": load(config("auto"))}
    expected = embed(sources["stock"])

    def add(case, model):
        results.add(f"{mode} {case}", model, None if case.endswith("built") else embed(model), expected)

    for name in ("auto", "hf", "safetensors", "pt", "runai_streamer"):
        add(f"{name} loaded", load(config(name)))
    add("npcache loaded", load(config("npcache", download_dir=str(folder))))
    add(
        "mistral loaded", load(config("mistral", copy_checkpoint(mode, "consolidated.safetensors"), config_format="hf"))
    )
    add("dummy built", dummy := load(config("dummy")))
    assert embed(dummy).isfinite().all()
    for name in ("fastsafetensors", "instanttensor", "modelexpress"):  # these read only onto a GPU
        add(f"{name} built", initialize_model(config(name)))

    for origin, source in sources.items():
        saved = copy_checkpoint(mode + origin)
        ShardedStateLoader.save_model(source, str(saved))
        for name in ("sharded_state", "runai_streamer_sharded"):
            add(f"{name} from {origin}", load(config(name, saved)))
        location = {"tensorizer_uri": f"{saved}/model-%03d.tensors"}
        TensorizerLoader.save_model(source, TensorizerConfig(**location), config("auto").model_config)
        del source.vllm_tensorized_marker
        tensorized = config("tensorizer", model_loader_extra_config=dict(location))
        add(f"tensorizer from {origin}", load(tensorized))

    add("ipc_cache from stock", adopt(sources["stock"], config("ipc_cache")))  # vLLM's daemon loads no plugins
    exporter = load(config("auto", model_share_config=ModelShareConfig()))
    peer = {"model_share_config": ModelShareConfig(peers=["127.0.0.1:1"])}  # never contacted
    add("model_share exporter", exporter)
    add("model_share peer", adopt(exporter, config("model_share", **peer)))
    add("model_share peer of stock", adopt(sources["stock"], config("model_share", **peer)))
    os.environ["FUSEDVIT_BACKEND"] = "auto"  # which keeps vLLM's tower on a CPU
    results.add(f"{mode} stock peer", model := adopt(exporter, config("model_share", **peer)), embed(model), expected)
    os.environ["FUSEDVIT_BACKEND"] = "torch"

    model = load(config("auto"))
    with torch.inference_mode():  # one image, so in data mode one rank gets none
        model.embed_multimodal(pixel_values=raw_pixels(IMAGE_GRID[:1]), image_grid_thw=torch.tensor(IMAGE_GRID[:1]))
    results[f"{mode} warm"] = model.visual._is_warm
    return expected


join_group(configure(checkpoint, tensor_parallel_size=2), folder / "store", rank)
run("weights")
expected = run("data")

destroy_model_parallel()
staged = configure(checkpoint, pipeline_parallel_size=2)
with set_current_vllm_config(staged):
    initialize_model_parallel(1, 2)
model = load(staged)
results.add("pipeline", model, None if rank else embed(model), expected)
results.write(folder, rank)
