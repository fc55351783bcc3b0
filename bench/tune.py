"""Find the fastest tiles for this GPU within a time budget, and write them to the table that fusedvit reads.

Candidates are compiled first, in parallel, and dropped if they spill, serialise or race. The rest must match their
PyTorch twins, give an image the same bits alone and in a batch, and beat the present tile by 1%. Ops go in order of
their share of the time, and each winner is saved at once. Without a GPU this is a rehearsal in the interpreter.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from bench import machine, ops, timing
from fusedvit.errors import BackendError
from fusedvit.kernels import support, tiles
from fusedvit.kernels.heads import Split
from fusedvit.kernels.inputs import Pixels
from fusedvit.kernels.tiles import Tile, Tiles
from fusedvit.vit import fused, plan
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.synthetic import TOWERS, sample

DTYPE = torch.bfloat16
KERNELS = {  # in order of their share of the time
    "attention_72": "attention",
    "mlp_in": "norm_linear",
    "mlp_out": "residual_linear",
    "qkv": "qkv",
    "projection": "residual_linear",
    "attention_64": "attention",
    "merger": "merger_linear",
    "embed": "embed",
    "embed_bytes": "embed",
}
SIZES = [(14, 14), (32, 32), (62, 62)]  # thumbnail, photo and page, in output rows


def candidates(op: str, arch: int) -> list[Tile]:
    """The likeliest first. Each is (rows, columns, warps, stages)."""
    tma = arch >= 90 and op != "embed_bytes"
    if op.startswith("attention"):
        shapes = [(128, 64, 4, 3), (128, 128, 8, 2), (128, 64, 8, 3), (256, 64, 8, 3), (64, 128, 4, 2), (64, 64, 4, 3)]
        shapes += [
            (128, 64, 4, 4),
            (128, 64, 4, 2),
            (128, 128, 8, 3),
            (256, 64, 16, 3),
            (128, 32, 4, 4),
            (64, 32, 4, 3),
        ]
        found = [
            Tile(rows, keys, 0, warps, stages, tma, hold_queries=hold)
            for (rows, keys, warps, stages), hold in itertools.product(shapes, [True, False] if arch == 90 else [False])
        ]
        capped = [dataclasses.replace(t, registers=128) for t in found if (t.rows, t.columns, t.warps) == (128, 64, 8)]
        return found + capped
    shapes = [(128, 128, 4, 3), (128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 8, 3), (128, 128, 4, 5), (64, 128, 4, 4)]
    shapes += [(64, 256, 4, 4), (128, 256, 8, 3), (128, 64, 4, 4)]
    if op == "embed_bytes":
        shapes = [(64, 128, 4, 1), (128, 128, 8, 1), (64, 256, 8, 1), (64, 128, 4, 3)]
    narrow = arch == 90 and op in ("projection", "mlp_out")
    return [
        Tile(rows, columns, depth, warps, stages, tma, short_rows=16 * warps if narrow and rows > 16 * warps else None)
        for depth in ([64] if arch >= 90 else [32, 64])
        for rows, columns, warps, stages in shapes
    ]


def screen(job: tuple[str, str, Tile, int]) -> list[str]:
    """A candidate's faults in machine code. This also leaves it in Triton's disk cache."""
    tower, op, tile, arch = job
    config = dataclasses.replace(TOWERS[tower], depth=2, deepstack_visual_indexes=())
    passes = ops.passes(config, DTYPE, {**tiles.for_arch(arch), op: tile})
    try:
        variants = (
            [passes[" (frames)"], passes[" (uint8 patches)"]]
            if op == "embed_bytes"
            else [passes[""], passes[" (short)"]]
        )
        variants += [passes[" (varlen)"]] * op.startswith("attention")
        compiled = {kernel for variant in variants for kernel in machine.compile_launches(variant, arch, KERNELS[op])}
    except Exception as error:  # Triton has no one type for a tile that it cannot compile
        return [f"does not compile: {type(error).__name__}"]
    return sorted({fault for kernel in compiled for fault in machine.read(kernel).faults})


def verify(graph: VisionGraph, form: Pixels, table: Tiles) -> None:
    """Raise unless the table is right, and its short and tall tiles agree bit for bit."""
    fused.self_check(graph, form, table, "triton")
    among, alone = (graph.run(fused.eager_ops(graph, batch, table))[1][0] for batch in fused.check_batches(graph, form))
    if not torch.equal(among[: len(alone)], alone):
        raise BackendError("an image's bits depend on its batch")


def slowdowns(graph: VisionGraph, op: str, table: Tiles, present: Tiles, batches: list[plan.Batch]) -> list[float]:
    """For each batch, the op's time with `table` over its time with `present`, interleaved."""
    found = []
    for batch in batches:
        new, old = (timing.Replay(ops.fused_steps(graph, batch, t)[op], 4) for t in (table, present))
        times = timing.interleave({"new": new, "old": old}, 5 if torch.cuda.is_available() else 1)
        found.append(statistics.median(times["new"]) / statistics.median(times["old"]))
    return found


def save(path: Path, arch: int, op: str, tile: Tile) -> None:
    table = tiles.read(path) if path.exists() else {}
    table.setdefault(f"sm{arch}", {})[op] = tile
    path.with_suffix(".partial").write_text(tiles.dumps(table))
    path.with_suffix(".partial").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--ops", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--candidates", type=int, help="try only so many for each op")
    parser.add_argument(
        "--output", type=Path, help="default: kernels/tiles.json. Name another in FUSEDVIT_TILES to use it"
    )
    options = parser.parse_args()
    deadline, device = time.monotonic() + options.seconds, timing.default_device()
    arch = tiles.arch_of(device)
    if device.type == "cuda":
        card, sizes = torch.cuda.get_device_name(device), SIZES
    elif support.interpreted() and options.output:
        card, sizes, fused.CHECK_SIZES = None, [(2, 2)], [(2, 2), (1, 1)]
    else:
        parser.error("there is no GPU. A rehearsal needs TRITON_INTERPRET=1 and --output")
    towers = {op: "toy" if card is None else "2b" if op == "attention_64" else "8b" for op in options.ops}
    towers = {
        op: name
        for op, name in towers.items()
        if not op.startswith("attention") or Split.of(TOWERS[name].head_size).tile_name == op
    }
    jobs = [
        (name, op, tile, arch) for op, name in towers.items() for tile in candidates(op, arch)[: options.candidates]
    ]
    graphs = {name: ops.one_block(TOWERS[name], device, DTYPE) for name in set(towers.values())}
    present = dict(tiles.for_arch(arch))

    @functools.cache
    def batches(tower: str, op: str) -> list[plan.Batch]:
        drawn = (sample(TOWERS[tower], _form(op), [size], device) for size in sizes)
        return [batch._replace(pixels=_cast(batch.pixels)) for batch in drawn]

    interpret = os.environ.pop("TRITON_INTERPRET", None)  # the workers compile
    with multiprocessing.get_context("spawn").Pool(max(1, min(len(jobs), (os.cpu_count() or 2) - 2))) as pool:
        os.environ.update({"TRITON_INTERPRET": interpret} if interpret else {})
        for (name, op, tile, _), faults in zip(jobs, pool.imap(screen, jobs), strict=True):
            if time.monotonic() > deadline:
                print(f"out of time at {op}")
                break
            graph, table, outcome = graphs[name], present | {op: tile}, {"dropped": faults}
            if not faults:
                try:
                    verify(graph, _form(op), table)
                    ratios = slowdowns(graph, op, table, present, batches(name, op))
                except Exception as error:
                    outcome = {"dropped": [f"{type(error).__name__}: {error}"]}
                else:
                    outcome = {"time_over_best": [f"{ratio:.3f}" for ratio in ratios]}
                    best = tile if statistics.geometric_mean(ratios) < 0.99 else present[op]
                    present[op] = dataclasses.replace(best, measured=card)
                    save(options.output or tiles.TABLE, arch, op, present[op])
            print(json.dumps({"op": op, **{k: v for k, v in vars(tile).items() if v}, **outcome}), flush=True)


def _form(op: str) -> Pixels:
    return ops.FRAMES if op == "embed_bytes" else ops.PATCHES


def _cast(pixels: Pixels) -> Pixels:
    """Floats in the tower's dtype, so that no conversion is timed."""
    return pixels if pixels.normalization else Pixels(pixels.data.to(DTYPE))


if __name__ == "__main__":
    with torch.no_grad():
        main()
