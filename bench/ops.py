"""The product's own launches, taken apart: whole passes to compile, and single ops to time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from fusedvit.kernels import libraries, tiles, varlen
from fusedvit.kernels.heads import Split
from fusedvit.kernels.inputs import Normalization, NormLinear, Pixels
from fusedvit.vit import fused
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.model import Ops, VisionGraph
from fusedvit.vit.plan import Batch
from fusedvit.vit.synthetic import randomize, sample

HALF = Normalization((127.5,) * 3, (127.5,) * 3)
PATCHES, BYTE_PATCHES, FRAMES = Pixels.form(), Pixels.form(HALF), Pixels.form(HALF, frames=True)


def passes(config: VisionConfig, dtype: torch.dtype, table: tiles.Tiles) -> dict[str, Callable[[], object]]:
    """Calls that launch what the product launches, on tensors without storage. The default pass comes first."""
    meta = torch.device("meta")
    with meta:
        graph = VisionGraph(config).to(dtype).requires_grad_(False)

    def forward(form: Pixels, side: int) -> None:
        batch = sample(config, form, [(side, side)], meta)
        graph.run(fused.eager_ops(graph, batch, table))

    def attention() -> None:
        q = torch.empty(4096, config.num_heads, config.head_size, dtype=dtype, device=meta)
        varlen.attend(q, q, q, libraries.Bounds(torch.tensor([0, 4096]), 4096, meta), table)

    return {
        "": functools.partial(forward, PATCHES, 32),
        " (short)": functools.partial(forward, PATCHES, 14),
        " (frames)": functools.partial(forward, FRAMES, 32),
        " (uint8 patches)": functools.partial(forward, BYTE_PATCHES, 32),
        " (varlen)": attention,
    }


def one_block(config: VisionConfig, device: torch.device, dtype: torch.dtype) -> VisionGraph:
    """A random tower that has each op once."""
    with device:
        graph = VisionGraph(dataclasses.replace(config, depth=1, deepstack_visual_indexes=()))
    randomize(graph)
    return graph.to(dtype).requires_grad_(False)


def steps(graph: VisionGraph, ops: Ops) -> dict[str, Callable[[], object]]:
    """Each op of the first block as a call of its own, on the inputs that a pass gives it, under its tile's name."""
    block: Any = graph.blocks[0]
    qkv, mlp = NormLinear(block.norm1, block.attn.qkv), NormLinear(block.norm2, block.mlp.linear_fc1)
    calls: dict[str, Callable[[], object]] = {}

    def step(name: str, op: Callable, *arguments: object) -> Any:
        calls[name] = functools.partial(op, *arguments)
        return calls[name]()

    x = step("embed", ops.embed, graph.patch_embed.proj, graph.pos_embed, qkv)
    branch = step(Split.of(graph.config.head_size).tile_name, ops.attend, step("qkv", ops.project, x, qkv))
    x = step("projection", ops.add, x, branch, block.attn.proj, mlp)
    x = step("mlp_out", ops.add, x, step("mlp_in", ops.expand, x, mlp, block.mlp.activation), block.mlp.linear_fc2, qkv)
    step("merger", graph.merger, x, ops, 0)
    return calls


def fused_steps(graph: VisionGraph, batch: Batch, table: tiles.Tiles) -> dict[str, Callable[[], object]]:
    calls = steps(graph, fused.eager_ops(graph, batch, table))
    if batch.pixels.normalization:
        calls["embed_bytes"] = calls.pop("embed")
    return calls
