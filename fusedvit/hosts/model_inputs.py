"""Embeddings in transformers' own containers. Unlike the other modules, this one needs transformers to import."""

from typing import Any

import torch
from transformers import BatchFeature
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from fusedvit.vit.output import VisionOutput


class ModelInputs(BatchFeature):
    """Hands out new containers, so it can be used again: for beams, `generate` repeats the features inside them."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key == "mm_encoder_outputs":
            return {kind: type(output)(**output) for kind, output in value.items()}
        return value


def encoder_output(items: list[VisionOutput], device: torch.device, dtype: torch.dtype) -> Any:
    """As a model's `get_image_features` returns it: each feature is a tuple, with a tensor for each item."""
    features = (item.embeds.to(device, dtype).tensor_split(1 + item.taps, dim=1) for item in items)
    merged, *deepstack = zip(*features, strict=True)
    return BaseModelOutputWithDeepstackFeatures(pooler_output=merged, deepstack_features=deepstack or None)
