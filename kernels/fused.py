"""The ops of one pass on the Triton kernels. `twins.TorchOps` is their twin, method for method."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedvit.kernels import attention, qkv, schedule
from fusedvit.kernels.embed import embed
from fusedvit.kernels.heads import Heads, Split
from fusedvit.kernels.inputs import Activation, Geometry, NormLinear, Pixels
from fusedvit.kernels.libraries import Attend, Bounds
from fusedvit.kernels.linear import merger_linear, norm_linear, residual_linear
from fusedvit.kernels.norm import layer_norm
from fusedvit.kernels.stream import Stream
from fusedvit.kernels.tiles import Tile, Tiles


class Buffers(NamedTuple):
    """All that a pass reads and writes beside the weights. Each has room for `capacity`."""

    capacity: schedule.Capacity
    plan: Tensor  # from `schedule.pack`
    pixels: Pixels
    hidden: Tensor  # the residual stream lives here, and ends as the last hidden state
    embeds: Tensor


def attention_tile(head_size: int, tiles: Tiles) -> Tile:
    """The tile of the encoder's attention. The plan is made for its rows."""
    return tiles[Split.of(head_size).tile_name]


class FusedOps:
    """Launches on the current device and stream. With a `library`, that serves attention in place of our kernel."""

    def __init__(
        self, buffers: Buffers, geometry: Geometry, tiles: Tiles, library: tuple[Attend, Bounds] | None = None
    ) -> None:
        self._buffers, self._geometry, self._tiles, self._library = buffers, geometry, tiles, library
        self._plan = schedule.locate(buffers.plan, buffers.capacity, geometry)

    def embed(self, projection: nn.Conv3d, table: nn.Embedding, reader: NormLinear) -> Stream:
        pixels = self._buffers.pixels
        tile = self._tiles["embed" if pixels.normalization is None else "embed_bytes"]
        return embed(self._buffers.hidden, pixels, projection, table, reader, self._geometry, self._plan, tile)

    def project(self, x: Stream, layers: NormLinear) -> Tensor | Heads:
        tokens, heads, size = x.x.shape[0], 3 * self._geometry.heads, self._geometry.head_size
        if self._library:
            packed = x.x.new_empty((tokens, heads, size))
            qkv.project(x, layers.norm.eps, Heads.of(packed), 1.0, self._geometry, self._plan, self._tiles["qkv"])
            return packed
        parts, scale = Heads.empty(heads, tokens, size, like=x.x), attention.softmax_scale(size)
        qkv.project(x, layers.norm.eps, parts, scale, self._geometry, self._plan, self._tiles["qkv"])
        return parts

    def attend(self, packed: Any) -> Tensor:
        if self._library:
            attend, bounds = self._library
            q, k, v = packed.chunk(3, dim=1)
            return attend(q, k, v, bounds).flatten(1)
        size, hidden = self._geometry.head_size, self._buffers.hidden
        out = hidden.new_empty((hidden.shape[0], self._geometry.heads, size))
        queries, keys, values = packed.thirds()
        tile = attention_tile(size, self._tiles)
        return attention.attend(queries, keys, values, out, self._plan.work, tile, scale=1.0).flatten(1)

    def expand(self, x: Stream, layers: NormLinear, activation: Activation) -> Tensor:
        return norm_linear(x, layers.norm.eps, activation, self._plan.live, self._tiles["mlp_in"])

    def add(self, x: Stream, branch: Tensor, linear: nn.Linear, reader: NormLinear | None) -> Stream:
        tile = self._tiles["projection" if branch.shape[1] == x.x.shape[1] else "mlp_out"]
        return residual_linear(x, branch, linear, reader, self._plan.live, tile)

    def merge(self, x: Stream, layers: NormLinear, output: nn.Linear, slot: int) -> Tensor:
        live, window, tile = self._plan.live, self._geometry.merge**2, self._tiles["merger"]
        joined = layer_norm(x.x, layers.norm, live).view(-1, layers.linear.in_features)
        joined = merger_linear(joined, layers.linear, "gelu", joined.new_empty(joined.shape), live, window, tile)
        out = self._buffers.embeds.narrow(1, slot * output.out_features, output.out_features)
        return merger_linear(joined, output, None, out, live, window, tile)
