"""The model, under the stock parameter names. It says what is computed; `Ops` says how."""

from typing import Any, Protocol, TypeVar

from torch import nn

from fusedvit.kernels.inputs import Activation
from fusedvit.vit.config import ACTIVATIONS, VisionConfig

NORM_EPS = 1e-6
Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """One pass over a batch. `Value` is the backend's form of a `[rows, width]` activation."""

    def embed(self, projection: nn.Conv3d, table: nn.Embedding) -> Value:
        """projection(patches) + the position table, resampled."""

    def norm_qkv_rope(self, x: Value, norm: nn.LayerNorm, linear: nn.Linear) -> Any:
        """q, k, v = linear(norm(x)), with rotary on q and k, in the backend's own layout."""

    def attention(self, qkv: Any) -> Value:
        """Attention within each segment."""

    def norm_fc1(self, x: Value, norm: nn.LayerNorm, linear: nn.Linear, activation: Activation) -> Value:
        """activation(linear(norm(x)))."""

    def linear_residual(self, branch: Value, linear: nn.Linear, x: Value) -> Value:
        """x + linear(branch)."""

    def merge(self, x: Value, norm: nn.LayerNorm, fc1: nn.Linear, fc2: nn.Linear) -> Value:
        """fc2(gelu(fc1(norm(x)))), joining patches to each layer's width."""


class PatchEmbed(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        patch = (config.temporal_patch_size, config.patch_size, config.patch_size)
        self.proj = nn.Conv3d(config.in_channels, config.hidden_size, patch, stride=patch)


class Attention(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Value, norm: nn.LayerNorm, ops: Ops[Value]) -> Value:
        return ops.linear_residual(ops.attention(ops.norm_qkv_rope(x, norm, self.qkv)), self.proj, x)


class MLP(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.hidden_act]
        self.linear_fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.linear_fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Value, norm: nn.LayerNorm, ops: Ops[Value]) -> Value:
        return ops.linear_residual(ops.norm_fc1(x, norm, self.linear_fc1, self.activation), self.linear_fc2, x)


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.hidden_size, eps=NORM_EPS)
        self.norm2 = nn.LayerNorm(config.hidden_size, eps=NORM_EPS)
        self.attn = Attention(config)
        self.mlp = MLP(config)

    def forward(self, x: Value, ops: Ops[Value]) -> Value:
        return self.mlp(self.attn(x, self.norm1, ops), self.norm2, ops)


class Merger(nn.Module):
    """Joins each window of patches into one row. The norm's width says whether it comes before or after joining."""

    def __init__(self, config: VisionConfig, norm_width: int) -> None:
        super().__init__()
        joined = config.hidden_size * config.window
        self.norm = nn.LayerNorm(norm_width, eps=NORM_EPS)
        self.linear_fc1 = nn.Linear(joined, joined)
        self.linear_fc2 = nn.Linear(joined, config.out_hidden_size)

    def forward(self, x: Value, ops: Ops[Value]) -> Value:
        return ops.merge(x, self.norm, self.linear_fc1, self.linear_fc2)


class VisionModel(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.patch_embed = PatchEmbed(config)
        self.pos_embed = nn.Embedding(config.num_position_embeddings, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.merger = Merger(config, config.hidden_size)
        self.deepstack_merger_list = nn.ModuleList(
            Merger(config, config.hidden_size * config.window) for _ in config.deepstack_visual_indexes
        )

    def run(self, ops: Ops[Value]) -> tuple[Value, list[Value]]:
        """The last hidden state, and the merged features with the deepstack ones last."""
        taps, deepstack = self.config.deepstack_visual_indexes, []
        x = ops.embed(self.patch_embed.proj, self.pos_embed)
        for number, block in enumerate(self.blocks):
            x = block(x, ops)
            if number in taps:
                deepstack.append(self.deepstack_merger_list[taps.index(number)](x, ops))
        return x, [self.merger(x, ops), *deepstack]
