"""The module graph, under the stock parameter names. It says what is computed; `Ops` says how."""

from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from fusedvit.kernels.inputs import Activation, NormLinear
from fusedvit.vit.config import ACTIVATIONS, VisionConfig

NORM_EPS = 1e-6
Stream = TypeVar("Stream")


class Ops(Protocol[Stream]):
    """One pass over a batch. `Stream` is the backend's form of the residual stream.

    An op that writes the stream is told its next `reader`, so that a fused backend can start on that LayerNorm.
    """

    def embed(self, projection: nn.Conv3d, table: nn.Embedding, reader: NormLinear) -> Stream:
        """projection(patches) + the position table, resampled."""

    def project(self, x: Stream, layers: NormLinear) -> Any:
        """q, k, v = linear(norm(x)), with rotary on q and k, in the backend's own layout."""

    def attend(self, qkv: Any) -> Tensor:
        """Attention within each segment."""

    def expand(self, x: Stream, layers: NormLinear, activation: Activation) -> Tensor:
        """activation(linear(norm(x)))."""

    def add(self, x: Stream, branch: Tensor, linear: nn.Linear, reader: NormLinear | None) -> Stream:
        """x + linear(branch). May overwrite x."""

    def merge(self, x: Stream, layers: NormLinear, output: nn.Linear, slot: int) -> Tensor:
        """output(gelu(linear(norm(x)))), joining patches to each layer's width, as feature number `slot`."""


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

    def forward(self, x: Stream, ops: Ops[Stream], norm: nn.LayerNorm, reader: NormLinear) -> Stream:
        return ops.add(x, ops.attend(ops.project(x, NormLinear(norm, self.qkv))), self.proj, reader)


class MLP(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.hidden_act]
        self.linear_fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.linear_fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Stream, ops: Ops[Stream], norm: nn.LayerNorm, reader: NormLinear | None) -> Stream:
        return ops.add(x, ops.expand(x, NormLinear(norm, self.linear_fc1), self.activation), self.linear_fc2, reader)


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.hidden_size, eps=NORM_EPS)
        self.norm2 = nn.LayerNorm(config.hidden_size, eps=NORM_EPS)
        self.attn = Attention(config)
        self.mlp = MLP(config)

    def forward(self, x: Stream, ops: Ops[Stream], reader: NormLinear | None) -> Stream:
        x = self.attn(x, ops, self.norm1, NormLinear(self.norm2, self.mlp.linear_fc1))
        return self.mlp(x, ops, self.norm2, reader)


class Merger(nn.Module):
    """Joins each window of patches into one row. The norm's width says whether it comes before or after joining."""

    def __init__(self, config: VisionConfig, norm_width: int) -> None:
        super().__init__()
        joined = config.hidden_size * config.window
        self.norm = nn.LayerNorm(norm_width, eps=NORM_EPS)
        self.linear_fc1 = nn.Linear(joined, joined)
        self.linear_fc2 = nn.Linear(joined, config.out_hidden_size)

    def forward(self, x: Stream, ops: Ops[Stream], slot: int) -> Tensor:
        return ops.merge(x, NormLinear(self.norm, self.linear_fc1), self.linear_fc2, slot)


class VisionGraph(nn.Module):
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

    def run(self, ops: Ops[Stream], depth: int | None = None) -> tuple[Stream, list[Tensor]]:
        """The stream after the first `depth` blocks (all by default), and the merged features, deepstack last."""
        blocks: list = list(self.blocks)[:depth]
        taps = self.config.deepstack_visual_indexes
        readers = [NormLinear(block.norm1, block.attn.qkv) for block in blocks]
        deepstack: list[Tensor] = []

        x = ops.embed(self.patch_embed.proj, self.pos_embed, readers[0])
        for number, (block, reader) in enumerate(zip(blocks, [*readers[1:], None], strict=True)):
            x = block(x, ops, reader)
            if number in taps:
                deepstack.append(self.deepstack_merger_list[taps.index(number)](x, ops, 1 + len(deepstack)))
        return x, [self.merger(x, ops, 0), *deepstack]
