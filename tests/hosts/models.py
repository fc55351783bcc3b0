"""Tiny transformers models of each family, and prompts for them. The vLLM and SGLang tests use them too."""

import json
import shutil

import pytest
import torch

from fusedvit.vit.synthetic import randomize
from tests.support import DEVICE, random_pixels, toy

WIDTH = 64
VISION = toy(hidden_size=32, intermediate_size=48, out_hidden_size=WIDTH, num_position_embeddings=64)
IMAGE, VIDEO, START, END = 90, 91, 92, 93
TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
IMAGE_GRID, VIDEO_GRID = [[1, 4, 6], [1, 2, 2]], [[2, 2, 4]]

TEXT = {
    "vocab_size": 128,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "eos_token_id": None,
    "bos_token_id": None,
}
MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "partial_rotary_factor": 1.0,
}
HYBRID_MOE = HYBRID | MOE | {"shared_expert_intermediate_size": 32}
QWEN4 = {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
QWEN4 |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
FAMILIES = {
    "Qwen3VL": {},
    "Qwen3VLMoe": MOE,
    "Qwen3OmniMoeThinker": MOE,
    "Cosmos3Omni": {},
    "CohereCompass": {},
    "Qwen3_5": HYBRID,
    "Qwen3_5Moe": HYBRID_MOE,
    "Qwen4": HYBRID | QWEN4,
    "Qwen4Moe": HYBRID_MOE | QWEN4,
    "Qwen4Exp": HYBRID_MOE | QWEN4,
}


def make_model(family="Qwen3VL", seed=0):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, f"{family}ForConditionalGeneration"):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = TEXT | FAMILIES[family] | {"rope_scaling": rope}
    if family == "CohereCompass":
        text["rope_parameters"] = {"full_attention": text.pop("rope_scaling") | {"rope_theta": 1e4}}
    parts = {"text_config": text, "vision_config": VISION.to_dict()}
    if "linear_key_head_dim" in FAMILIES[family]:
        parts["vision_config"]["deepstack_visual_indexes"] = []
    if family == "Qwen3OmniMoeThinker":
        audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 8, "downsample_hidden_size": 4}
        parts["audio_config"] = audio | {"encoder_ffn_dim": 8, "output_dim": WIDTH}
    model = kind(kind.config_class(**parts, **TOKENS))
    randomize(model, seed)
    return model.to(DEVICE).eval().requires_grad_(False)


def save_model(folder, family="Qwen3VL", seed=0):
    """A whole checkpoint: weights, a tokenizer of single letters, and processors with unequal channels."""
    import transformers

    make_model(family, seed).save_pretrained(folder)
    special = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|endoftext|>"]
    letters = ["\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", *map(chr, range(33, 32 + IMAGE))]  # the first is a space
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(letters + special)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.Qwen2TokenizerFast.from_pretrained(folder, additional_special_tokens=special)
    shared = {"patch_size": 16, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.5]}
    shared["size"] = {"shortest_edge": 1024, "longest_edge": 16384}
    images, videos = transformers.Qwen2VLImageProcessor(**shared), transformers.Qwen3VLVideoProcessor(**shared)
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)
    return folder


def save_omni(checkpoint, folder):
    """Qwen3-Omni's settings and no weights, with the tokenizer of another checkpoint."""
    import transformers

    shutil.copytree(checkpoint, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    thinker = make_model("Qwen3OmniMoeThinker").config.to_dict()
    thinker["vision_config"] |= {"image_size": 128, "apply_vit_abs_pos_embed": True}  # as released, for vLLM
    architectures = ["Qwen3OmniMoeForConditionalGeneration"]
    transformers.Qwen3OmniMoeConfig(thinker_config=thinker, architectures=architectures).save_pretrained(folder)
    return folder


def tower_of(model):
    return next(module for name, module in model.named_modules() if name.endswith("visual"))


def prompt(model, video=False):
    """Two images and perhaps a video, between some words."""
    omni = "Thinker" in type(model).__name__
    ids = [1, START, *[IMAGE] * 6, END, START, IMAGE, END, 2]
    inputs = {"pixel_values": random_pixels(IMAGE_GRID), "image_grid_thw": torch.tensor(IMAGE_GRID)}
    if video:
        ids += [START, *[VIDEO] * 4, END, 3] if omni else [START, VIDEO, VIDEO, END, 3] * 2
        inputs |= {"pixel_values_videos": random_pixels(VIDEO_GRID, 1), "video_grid_thw": torch.tensor(VIDEO_GRID)}
        if omni:
            inputs["video_second_per_grid"] = torch.ones(1)
    ids = inputs["input_ids"] = torch.tensor([ids])
    inputs["attention_mask"] = torch.ones_like(ids)
    if not omni and not pytest.importorskip("transformers").__version__.startswith("4."):
        inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    return {name: value.to(DEVICE) for name, value in inputs.items()}
