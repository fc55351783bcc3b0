"""Trained ViTs moved into this model, for weights with real outliers. Run it to count attention's redone tiles.

TRITON_INTERPRET=1 python -m bench.trained [--sides 14 32]
"""

import argparse
import itertools
import re

import matplotlib.cbook
import numpy as np
import torch
from einops import rearrange, repeat
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from bench import report, timing
from bench.launches import HALF
from fusedvit.kernels import libraries, platforms, varlen
from fusedvit.kernels.reference import ReferenceOps
from fusedvit.vit import plan
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.synthetic import randomize
from fusedvit.vit.tower import Tower

VIT, DINO, SIGLIP = MODELS = "google/vit-base-patch16-224", "facebook/dinov2-small", "google/siglip2-base-patch16-224"
DEPTH = 12  # of all three
LAYERS = ("norm1", "norm2", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
SOURCES = {  # those layers in each model's own names
    VIT: "layernorm_before layernorm_after attention.output.dense intermediate.dense output.dense",
    DINO: "norm1 norm2 attention.output.dense mlp.fc1 mlp.fc2",
    SIGLIP: "layer_norm1 layer_norm2 self_attn.out_proj mlp.fc1 mlp.fc2",
}


def tower(model: str) -> Tower:
    """The model's patch embedding, positions and blocks, in fp32. The merger is random; a class token is dropped."""
    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as file:
        names = [name for name in file.keys() if not name.startswith("text_model")]  # noqa: SIM118 (it is no dict)
        stored = {re.sub(r"^(vit|vision_model)\.", "", name): file.get_tensor(name) for name in names}
    if model == SIGLIP:
        patch, positions = "embeddings.patch_embedding", stored["embeddings.position_embedding.weight"]
        layer, qkv = "encoder.layers", [f"self_attn.{part}_proj" for part in "qkv"]
    else:
        patch, positions = "embeddings.patch_embeddings.projection", stored["embeddings.position_embeddings"][0, 1:]
        layer, qkv = "encoder.layer", [f"attention.attention.{part}" for part in ("query", "key", "value")]
    weights = {
        "patch_embed.proj.weight": repeat(stored[f"{patch}.weight"] / 2, "o c y x -> o c 2 y x"),
        "patch_embed.proj.bias": stored[f"{patch}.bias"],
        "pos_embed.weight": positions,
    }
    for number, kind in itertools.product(range(DEPTH), ("weight", "bias")):
        ours, theirs = f"blocks.{number}", f"{layer}.{number}"
        for name, origin in zip(LAYERS, SOURCES[model].split(), strict=True):
            weights[f"{ours}.{name}.{kind}"] = stored[f"{theirs}.{origin}.{kind}"]
        weights[f"{ours}.attn.qkv.{kind}"] = torch.cat([stored[f"{theirs}.{part}.{kind}"] for part in qkv])
        for name, scale in [("attn.proj", "layer_scale1"), ("mlp.linear_fc2", "layer_scale2")] * (model == DINO):
            gain = stored[f"{theirs}.{scale}.lambda1"]
            weights[f"{ours}.{name}.{kind}"] *= rearrange(gain, "o -> o 1") if kind == "weight" else gain

    hidden, _, side, _ = stored[f"{patch}.weight"].shape
    config = VisionConfig(
        DEPTH, hidden, 4 * hidden, hidden // 64, 128, hidden_act="gelu_pytorch_tanh" if model == SIGLIP else "gelu",
        patch_size=side, num_position_embeddings=len(positions),
    )  # fmt: skip
    result = Tower(config).requires_grad_(False)
    randomize(result.merger)
    result.load_state_dict(result.state_dict() | weights)
    return result


def photograph(side: int) -> Tensor:
    """matplotlib's sample portrait as one `[1, side, side, 3]` frame."""
    with Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return torch.from_numpy(np.array(image.resize((side, side))))[None]


def count_redone(model: str, patches_per_side: int, device: torch.device) -> dict[str, object]:
    """Run every block in bf16 with the portable attention kernel, and count the tiles that it redid."""
    vit = tower(model).to(device, torch.bfloat16)
    config = vit.config
    batch, _ = plan.from_frames([photograph(patches_per_side * config.patch_size)], HALF, config, device)
    redone = torch.zeros((), dtype=torch.int32, device=device)
    tile = varlen.tile_for("portable", vit.pos_embed.weight.view(-1, config.num_heads, config.head_size), batch.tokens)

    def attend(q: Tensor, k: Tensor, v: Tensor, seqlens: libraries.SeqLens) -> Tensor:
        return varlen.attend(q, k, v, seqlens, tile, redone=redone)

    x, _ = vit.run(ReferenceOps(*batch, config.geometry, attend))
    total = -(-len(x) // tile.rows) * config.num_heads * config.depth
    return {"Weights": model, "Patches": len(x), "Tiles": total, "Redone": int(redone)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[14, 32], help="the picture's side in patches")
    sides = parser.parse_args().sides
    device = timing.default_device()
    if device.type != "cuda" and not platforms.interpreted():
        parser.error("there is no GPU: set TRITON_INTERPRET=1")
    print(report.markdown([count_redone(model, side, device) for model in MODELS for side in sides]))


if __name__ == "__main__":
    main()
