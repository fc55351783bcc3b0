"""Which architectures have this tower, and where their configs describe it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fusedvit.errors import CheckpointError
from fusedvit.vit.config import VisionConfig


@dataclass(frozen=True)
class Architecture:
    deepstack: bool
    """Whether the model reads deepstack features. If not, taps listed in its config are ignored."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for an absent key, where `VisionConfig` assumes otherwise."""


_QWEN3_VL = Architecture(deepstack=True, defaults={"deepstack_visual_indexes": [8, 16, 24]})
_QWEN3_5 = Architecture(deepstack=False)
_QWEN4 = Architecture(deepstack=False, defaults={"out_hidden_size": 2048})

ARCHITECTURES = {
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_omni_moe": _QWEN3_VL,
    "cohere_compass": _QWEN3_VL,
    "cosmos3_omni": _QWEN3_VL,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen4_exp": _QWEN3_5,
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4,
}
_PART = re.compile(r"_(vision|vision_encoder|thinker)$")  # a part of a model, saved alone, has such a suffix
_SUPPORTED = f"Supported model types: {', '.join(ARCHITECTURES)}, and any model whose vision_config is theirs"
_RELATIVES = frozenset({"qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "cosmos3_edge"})  # known to have another tower
_SECTIONS = ("thinker_config", "vlm_config", "vision_config")  # from a whole model down to its tower

_SIZES = frozenset(
    {"depth", "hidden_size", "intermediate_size", "num_heads", "out_hidden_size", "num_position_embeddings"}
)
_KNOWN_KEYS = frozenset(
    {*VisionConfig().to_dict(), "architectures", "dtype", "initializer_range", "model_type", "torch_dtype"}
    | {"transformers_version"}
)


def architecture(model_type: object) -> Architecture:
    """Look up the `model_type` of a whole model, or of its tower."""
    if not isinstance(model_type, str):
        raise CheckpointError(f"the config names no model_type. {_SUPPORTED}")
    if model_type.endswith("_text") and model_type.removesuffix("_text") in ARCHITECTURES:
        raise CheckpointError(f"model type {model_type!r} is text-only: it has no vision tower")
    if found := ARCHITECTURES.get(_family_name(model_type)):
        return found
    raise CheckpointError(f"model type {model_type!r} has a different vision tower, or none. {_SUPPORTED}")


def vision_config(config: Mapping[str, Any]) -> VisionConfig:
    """The tower that a parsed `config.json` describes, be it a whole model's or a tower's own."""
    sections = [config]
    for key in _SECTIONS:
        if section := sections[-1].get(key):
            if not isinstance(section, Mapping):
                raise CheckpointError(f"{key} must be a JSON object, not {section!r}")
            sections.append(section)
    family = _family(sections)
    if not sections[-1].keys() & {"depth", "num_heads", "out_hidden_size"}:
        raise CheckpointError("the config has no vision_config, so the model is text-only: it has no vision tower")
    values = {**family.defaults, **sections[-1]}
    if not family.deepstack:
        values["deepstack_visual_indexes"] = []
    return VisionConfig.from_dict(values)


def _family_name(model_type: object) -> str:
    return _PART.sub("", model_type) if isinstance(model_type, str) else ""


def _family(sections: list[Mapping[str, Any]]) -> Architecture:
    """By the outermost name that is known. Under other names, the tower must have our settings and no others."""
    names = [_family_name(section.get("model_type")) for section in sections]
    for name in names:
        if name in ARCHITECTURES:
            return ARCHITECTURES[name]
    if not any(names) or _RELATIVES.intersection(names) or not sections[-1].keys() >= _SIZES:
        return architecture(sections[0].get("model_type"))  # raises, saying what kind of model this is
    if unknown := sorted(key for key in sections[-1].keys() - _KNOWN_KEYS if not key.startswith("_")):
        raise CheckpointError(
            f"model type {next(filter(None, names))!r} may have a different vision tower: its config has "
            f"{', '.join(map(repr, unknown[:8]))}. {_SUPPORTED}"
        )
    return Architecture(deepstack=True)
