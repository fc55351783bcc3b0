"""The graph on the Triton kernels: eager passes, replayed passes, and their self-check. Needs Triton to import."""

import torch
from torch import Tensor

from fusedvit.kernels import libraries, schedule, support
from fusedvit.kernels.attention import pack_heads
from fusedvit.kernels.fused import Buffers, FusedOps, attention_tile
from fusedvit.kernels.inputs import Pixels, Segments
from fusedvit.kernels.tiles import Tiles
from fusedvit.kernels.twins import TorchOps
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.plan import Batch, chunks
from fusedvit.vit.synthetic import sample

CHECK_SIZES = [(7, 9), (17, 15)]  # in output rows
_captured_plans: list[Tensor] = []


def outputs(graph: VisionGraph, tokens: int) -> tuple[Tensor, Tensor]:
    """Room for the last hidden state and the concatenated embeddings."""
    config, like = graph.config, graph.pos_embed.weight
    return like.new_empty((tokens, config.hidden_size)), like.new_empty(
        (tokens // config.window, config.concatenated_size)
    )


def stage(
    segments: Segments, capacity: schedule.Capacity, config: VisionConfig, tiles: Tiles, device: torch.device
) -> Tensor:
    """The plan on the host, ready for a copy that does not wait for the device."""
    rows = attention_tile(config.head_size, tiles).rows
    plan = torch.from_numpy(schedule.pack(segments, capacity, rows, config.patch_size))
    if device.type == "cuda":
        plan = plan.pin_memory()
    if support.is_capturing(device):
        _captured_plans.append(plan)  # the caller's own graph will copy from it on every replay
    return plan


def eager_ops(
    graph: VisionGraph, batch: Batch, tiles: Tiles, attention: str = "triton", out: tuple[Tensor, Tensor] | None = None
) -> FusedOps:
    """Ops that write exactly this batch's rows, to `out` or else to new tensors."""
    out = out or outputs(graph, batch.tokens)
    config, device = graph.config, out[0].device
    capacity = schedule.Capacity.exact(batch.segments, attention_tile(config.head_size, tiles).rows)
    plan = stage(batch.segments, capacity, config, tiles, device).to(device, non_blocking=True)
    library = None
    if attention != "triton":
        attend = libraries.library(attention, device, out[0].dtype, config.head_size)
        library = attend, libraries.Bounds.of(batch.segments.bounds, device)
    return FusedOps(Buffers(capacity, plan, batch.pixels.to(device), *out), config.geometry, tiles, library)


def check_batches(graph: VisionGraph, form: Pixels) -> tuple[Batch, Batch]:
    """A batch that takes the tall tiles, and its first image alone, which takes the short ones."""
    both = sample(graph.config, form, CHECK_SIZES, graph.pos_embed.weight.device)
    return both, next(chunks(both, 1, graph.config))[1]


def self_check(graph: VisionGraph, form: Pixels, tiles: Tiles, attention: str) -> None:
    """Run every kernel that pixels of this form can launch, on the tower's own weights, against its twin."""
    config = graph.config
    for batch in check_batches(graph, form):
        ops = eager_ops(graph, batch, tiles, attention)
        twin = TorchOps(*batch, config.geometry, libraries.sdpa)
        (x, features), (expected, expected_features) = graph.run(ops, depth=2), graph.run(twin, depth=2)
        support.compare(x.x, expected)
        support.compare(features[0], expected_features[0])
        for merger in list(graph.deepstack_merger_list)[:1]:
            support.compare(merger(x, ops, 1), merger(expected, twin, 1))
    if attention == "triton":
        _check_redo(ops, batch, config, x.x)


def _check_redo(ops: FusedOps, batch: Batch, config: VisionConfig, like: Tensor) -> None:
    """Weights rarely make attention redo a tile, so it is given queries that do."""
    size = config.head_size
    qkv = support.overflowing_attention(batch.tokens, config.num_heads, size, like)
    expected = libraries.sdpa(*qkv, libraries.Bounds.of(batch.segments.bounds, like.device))
    support.compare(ops.attend(pack_heads(*qkv)), expected.flatten(1))
