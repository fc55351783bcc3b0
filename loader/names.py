"""From a checkpoint's tensor names to the tower's parameter names."""

import re

# `model.visual.`, `thinker.visual.`, `vision_tower.` and the like; or no prefix, before one of the tower's children.
_PREFIX = re.compile(
    r"(?:^|\.)(?:visual|vision_tower)\."
    r"|^(?=(?:patch_embed|pos_embed|blocks|merger|merger_list|deepstack_merger_list)\.)"
)

RENAMES = {
    "merger_list.": "deepstack_merger_list.",
    "ln_q.": "norm.",
    "mlp.0.": "linear_fc1.",
    "mlp.2.": "linear_fc2.",
}
"""Qwen3-Omni's names for the mergers' layers, and the tower's. A key matches whole components of a name."""
_RENAMED = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, RENAMES))})")

QKV = "qkv"
_THIRD = re.compile(r"(?<=\.attn\.)[qkv](?=\.)")


def tower_name(name: str) -> str | None:
    """A tensor's name within the tower, or None if it belongs to another part of the model."""
    prefix = _PREFIX.search(name)
    return _RENAMED.sub(lambda old: RENAMES[old[0]], name[prefix.end() :]) if prefix else None


def stacked_name(name: str) -> tuple[str, str]:
    """The parameter that a name within the tower goes into, and which thirds of it: all of `QKV`, or one letter."""
    third = _THIRD.search(name)
    return (_THIRD.sub(QKV, name), third[0]) if third else (name, QKV)
