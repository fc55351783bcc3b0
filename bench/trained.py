"""Trained ViTs moved into this model, for weights with real outliers. Run it to count attention's redone tiles.

TRITON_INTERPRET=1 python -m bench.trained [--sides 14 32]
"""

import argparse
import json
from pathlib import Path

import matplotlib.cbook
import numpy as np
import torch
from einops import rearrange, repeat
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from bench import report, timing
from bench.launches import HALF
from fusedvit.kernels import libraries, platforms, varlen
from fusedvit.kernels.reference import ReferenceOps
from fusedvit.vit import plan
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.synthetic import randomize
from fusedvit.vit.tower import Tower

MODELS = ("google/vit-base-patch16-224", "facebook/dinov2-small")


def tower(model: str) -> Tower:
    """The model's patch embedding, positions and blocks, in fp32. The merger is random; the class token is dropped."""
    source = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
    stored = load_file(hf_hub_download(model, "model.safetensors"))
    stored = {name.removeprefix("vit."): weight for name, weight in stored.items()}
    dino = source["model_type"] == "dinov2"
    layers = {
        "norm1": "norm1" if dino else "layernorm_before",
        "norm2": "norm2" if dino else "layernorm_after",
        "attn.proj": "attention.output.dense",
        "mlp.linear_fc1": "mlp.fc1" if dino else "intermediate.dense",
        "mlp.linear_fc2": "mlp.fc2" if dino else "output.dense",
    }
    weights = {
        "patch_embed.proj.weight": repeat(
            stored["embeddings.patch_embeddings.projection.weight"] / 2, "o c y x -> o c 2 y x"
        ),
        "patch_embed.proj.bias": stored["embeddings.patch_embeddings.projection.bias"],
        "pos_embed.weight": stored["embeddings.position_embeddings"][0, 1:],
    }
    for number in range(source["num_hidden_layers"]):
        ours, theirs = f"blocks.{number}", f"encoder.layer.{number}"
        for kind in ("weight", "bias"):
            weights |= {f"{ours}.{name}.{kind}": stored[f"{theirs}.{origin}.{kind}"] for name, origin in layers.items()}
            qkv = [stored[f"{theirs}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{ours}.attn.qkv.{kind}"] = torch.cat(qkv)
            for name, scale in [("attn.proj", "layer_scale1"), ("mlp.linear_fc2", "layer_scale2")] if dino else []:
                gain = stored[f"{theirs}.{scale}.lambda1"]
                weights[f"{ours}.{name}.{kind}"] *= rearrange(gain, "o -> o 1") if kind == "weight" else gain

    hidden = source["hidden_size"]
    config = VisionConfig(
        source["num_hidden_layers"], hidden, 4 * hidden, source["num_attention_heads"], 128,
        hidden_act="gelu", patch_size=source["patch_size"], num_position_embeddings=len(weights["pos_embed.weight"]),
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
