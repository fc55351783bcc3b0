"""The shape of a vision tower."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fusedvit.errors import CheckpointError
from fusedvit.kernels.inputs import Activation, Geometry

ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
}
MAX_DEPTH = 1024
MAX_SIZE = 1 << 15  # the kernels index a weight in 32 bits


@dataclass(frozen=True)
class VisionConfig:
    """Field names and defaults are those of transformers' `Qwen3VLVisionConfig`, except that no taps is the default."""

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_heads: int = 16
    out_hidden_size: int = 3584
    deepstack_visual_indexes: tuple[int, ...] = ()
    hidden_act: str = "gelu_pytorch_tanh"
    in_channels: int = 3
    patch_size: int = 16
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    num_position_embeddings: int = 2304
    rope_theta: float = 10000.0

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "VisionConfig":
        """Read a `vision_config`. Keys that do not shape the tower are ignored."""
        known = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        rope = values.get("rope_parameters") or {}
        if not isinstance(rope, Mapping) or rope.get("rope_type", "axial") not in ("axial", "default"):
            raise CheckpointError(f"vision config: rope_parameters is {rope!r}, but only axial rotary is supported")
        known["rope_theta"] = rope.get("rope_theta", cls.rope_theta)
        taps = known.get("deepstack_visual_indexes") or ()
        known["deepstack_visual_indexes"] = tuple(taps) if isinstance(taps, list) else taps
        return cls(**known)

    def to_dict(self) -> dict[str, Any]:
        """The `vision_config` that `from_dict` and transformers read."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["deepstack_visual_indexes"] = list(self.deepstack_visual_indexes)
        values["rope_parameters"] = {"rope_type": "axial", "rope_theta": values.pop("rope_theta")}
        return values

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise CheckpointError(f"vision config: {fault}")

    def _fault(self) -> str | None:
        for field in fields(self):
            value, limit = getattr(self, field.name), MAX_DEPTH if field.name == "depth" else MAX_SIZE
            if field.type is int and (type(value) is not int or not 0 < value <= limit):
                return f"{field.name} must be an integer from 1 to {limit}, not {value!r}"
        if max(self.patch_width, self.hidden_size * self.window) > MAX_SIZE:
            return f"a patch or a merged row has more than {MAX_SIZE} values"
        taps = self.deepstack_visual_indexes
        if not isinstance(taps, tuple | list) or any(type(tap) is not int for tap in taps):
            return f"deepstack_visual_indexes must be a list of block numbers, not {taps!r}"
        if any(not 0 <= tap < self.depth for tap in taps):
            return f"deepstack_visual_indexes {list(taps)} has a tap outside blocks 0 to {self.depth - 1}"
        if len(set(taps)) < len(taps):
            return f"deepstack_visual_indexes {list(taps)} repeats a tap"
        if self.hidden_size % (4 * self.num_heads):
            return f"hidden_size {self.hidden_size} does not split into num_heads={self.num_heads} multiples of 4"
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            return f"num_position_embeddings {self.num_position_embeddings} is not a square"
        if not isinstance(self.hidden_act, str) or self.hidden_act not in ACTIVATIONS:
            return f"hidden_act {self.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}"
        if type(self.rope_theta) not in (int, float) or not 0 < self.rope_theta < math.inf:
            return f"rope_theta must be a positive number, not {self.rope_theta!r}"
        return None

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def window(self) -> int:
        """Patches in one output row."""
        return self.spatial_merge_size**2

    @property
    def patch_width(self) -> int:
        """Values in one patch."""
        return self.in_channels * self.temporal_patch_size * self.patch_size**2

    @property
    def concatenated_size(self) -> int:
        """Width of the merged output with every deepstack feature beside it."""
        return self.out_hidden_size * (1 + len(self.deepstack_visual_indexes))

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            heads=self.num_heads,
            head_size=self.head_size,
            rope_theta=float(self.rope_theta),
            merge=self.spatial_merge_size,
            channels=self.in_channels,
            patch_frames=self.temporal_patch_size,
            patch_size=self.patch_size,
        )
