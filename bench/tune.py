"""Find the fastest tiles for this GPU within a time budget, and write them as a table for FUSEDVIT_TILES.

Candidates are compiled first, in parallel, and dropped if they spill, serialise or race. The rest must pass the
first-use check. Each op is timed under sustained load, on several blocks' weights in turn, at several sizes a class.
An image's bits must not depend on its batch, so an op's tiles all give the same bits. Each winner is saved at once.
Without a GPU this is a rehearsal in the interpreter.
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
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from bench import launches, machine, timing
from fusedvit.errors import BackendError
from fusedvit.kernels import configs, first_use, platforms
from fusedvit.kernels.configs import HopperAttention, HopperGemm, PortableTile, Rule, Tile
from fusedvit.vit import self_check
from fusedvit.vit.kernel_backend import KernelBackend
from fusedvit.vit.model import VisionModel
from fusedvit.vit.plan import Batch
from fusedvit.vit.synthetic import TOWERS, randomize, sample

DTYPE = torch.bfloat16
OPS = ("attention", "fc1", "fc2", "qkv", "proj", "merger_fc1", "merger_fc2", "embed")  # largest first
SIZES = {  # the most tokens of a class, and batches for it as images of (height, width) output rows
    1024: [[(14, 14)], [(11, 14)], [(16, 16)]],
    2048: [[(15, 20)], [(19, 25)]],
    4096: [[(22, 33)], [(32, 32)]],
    8192: [[(32, 45)], [(34, 60)]],
    None: [[(62, 62)], [(11, 20)] * 32],
}
BLOCKS = 6  # their weights do not fit L2, as a whole tower's do not


def candidates(op: str, arch: int, family: str) -> list[Tile]:
    if family == platforms.PORTABLE:
        return list(_portable_candidates(op, arch))
    if op == "attention":
        return [HopperAttention(consumers, 6, overlap) for consumers in (2, 3) for overlap in (True, False)]
    shapes = [HopperGemm(1, 64, 8), HopperGemm(2, 64, 6), HopperGemm(3, 64, 4), HopperGemm(2, 128, 4)]
    shapes += [HopperGemm(2, 64, 4, columns=256)]
    return [*shapes, *(tile._replace(relay=6) for tile in shapes[1:4])]


def _portable_candidates(op: str, arch: int) -> list[PortableTile]:
    tma = arch >= 90
    if op == "attention":  # (rows, keys, warps, stages)
        shapes = [(128, 64, 4, 3), (128, 128, 8, 2), (128, 64, 8, 3), (256, 64, 8, 3), (64, 128, 4, 2), (64, 64, 4, 3)]
        shapes += [(128, 64, 4, 4), (128, 64, 4, 2), (128, 32, 4, 4), (64, 32, 4, 3)]
        holds = [True, False] if arch == 90 else [False]
        return [PortableTile(*shape[:2], 0, *shape[2:], tma, None, hold) for shape in shapes for hold in holds]
    shapes = [(128, 128, 4, 3), (256, 128, 8, 4), (128, 128, 8, 3), (128, 128, 4, 5), (64, 128, 4, 4)]
    if op == "fc1" or op.startswith("merger"):
        shapes += [(128, 256, 8, 4), (64, 256, 4, 4), (128, 256, 8, 3), (128, 64, 4, 4)]
    depths = [64] if arch >= 90 else [32, 64]
    return [PortableTile(*shape[:2], depth, *shape[2:], tma) for depth in depths for shape in shapes]


def screen(job: tuple[str, str, Tile, int, str]) -> list[str]:
    """A candidate's faults in machine code. This also leaves it in Triton's disk cache."""
    tower, op, tile, arch, family = job
    backend = launches.absent(TOWERS[tower], DTYPE, arch, family)
    if not backend.can_take(op, tile):
        return ["cannot tile this shape"]
    call = launches.passes(backend, {op: tile})[""]
    try:
        _, kernel = machine.compile_launches(call, arch, [op])[0]
    except Exception as error:  # Triton has no one type for a tile that it cannot compile
        return [f"does not compile: {type(error).__name__}"]
    return machine.read(kernel).faults


class Tuner:
    def __init__(self, tower: str, device: torch.device, family: str) -> None:
        with device:
            self.model = VisionModel(dataclasses.replace(TOWERS[tower], depth=BLOCKS, deepstack_visual_indexes=(0, 1)))
        randomize(self.model)
        self.backend = launches.bind(self.model.to(DTYPE).requires_grad_(False), family=family)
        self.shallow = self_check.shallow(self.model)
        self.checked = launches.bind(self.shallow, self.backend.target._replace(sms=first_use.CHECK_SMS), family)

    def batch(self, sizes: list[tuple[int, int]]) -> Batch:
        batch = sample(self.model.config, launches.PATCHES, sizes, self.backend.device)
        return batch._replace(pixels=batch.pixels.to(self.backend.device, DTYPE))

    def faults(self, op: str, tile: Tile) -> list[str]:
        self.checked.refresh()
        try:
            self_check.verify(
                self.shallow, self.checked, self.batch(self_check.SIZES), {**self.checked.tiles(1), op: tile}
            )
        except BackendError as error:
            return [str(error)]
        return []

    def bits(self, op: str, tile: Tile) -> int:
        """A hash of the result with this tile."""
        batch, tiles = self.batch(self_check.SIZES), {**self.checked.tiles(1), op: tile}
        return hash(self.checked.run(batch, tiles=tiles)[1].view(torch.int16).cpu().numpy().tobytes())

    def times(self, op: str, tiles: list[Tile], sizes: list[tuple[int, int]]) -> list[float]:
        """Microseconds for one launch with each tile."""
        batch, backend = self.batch(sizes), self.backend
        steps = [step for step in backend.steps if step.spec.op == op]
        calls = [timing.Replay(_alone(backend, batch, op, tile, steps)) for tile in tiles]
        first = [min(times) for times in timing.interleave(dict(enumerate(calls)), 2).values()]
        if backend.device.type != "cuda":
            return first
        forward = [timing.sustained(call, each, 0.02) for call, each in zip(calls, first, strict=True)]
        backward = [timing.sustained(call, each, 0.02) for call, each in zip(calls[::-1], first[::-1], strict=True)]
        return [500 * (a + b) / len(steps) for a, b in zip(forward, reversed(backward), strict=True)]


def _alone(backend: KernelBackend, batch: Batch, op: str, tile: Tile, steps: list) -> timing.Call:
    """The op's steps, on the inputs that a pass gives the first of them."""
    backend.refresh()
    fused = backend.start(batch, {**backend.tiles(1), op: tile}, backend.outputs(batch.tokens))
    fused.run(itertools.takewhile(lambda step: step is not steps[0], backend.steps))
    return functools.partial(fused.run, steps)


def tune(tuner: Tuner, op: str, tiles: list[Tile], sizes: dict, card: str | None) -> list[Rule]:
    """For each size class the best tile, among those with the bits of the best tile for the largest."""
    times = {limit: [tuner.times(op, tiles, batch) for batch in batches] for limit, batches in sizes.items()}
    scores = {limit: list(map(statistics.geometric_mean, zip(*rows, strict=True))) for limit, rows in times.items()}
    bits, head_size = [tuner.bits(op, tile) for tile in tiles], tuner.model.config.head_size
    for number, tile in enumerate(tiles):
        measured = {str(limit): [round(row[number], 1) for row in rows] for limit, rows in times.items()}
        print(
            json.dumps({"op": op, "head_size": head_size, "tile": tile, "bits": bits.index(bits[number]), **measured})
        )
    wanted = bits[min(range(len(tiles)), key=scores[None].__getitem__)]
    alike = [number for number in range(len(tiles)) if bits[number] == wanted]
    best = {limit: tiles[min(alike, key=score.__getitem__)] for limit, score in scores.items()}
    return [Rule([op], tile, [tuner.backend.target.arch], [head_size], limit, card) for limit, tile in best.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--towers", nargs="+", choices=TOWERS, default=["8b", "2b"])
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--family", choices=["hopper", "portable"], help="default: the best that can run")
    parser.add_argument("--candidates", type=int, help="try only so many for each op")
    parser.add_argument("--output", type=Path, default=Path("out/tiles.json"))
    options = parser.parse_args()
    deadline, device = time.monotonic() + options.seconds, timing.default_device()
    sizes: dict[Any, list]
    if device.type == "cuda":
        card, sizes = torch.cuda.get_device_name(device), SIZES
    elif platforms.interpreted():
        card, sizes, self_check.SIZES = None, {None: [[(1, 1)]]}, [(2, 2), (1, 1)]
    else:
        parser.error("there is no GPU. A rehearsal needs TRITON_INTERPRET=1")
    target = platforms.target_of(device)
    family = options.family or target.families(DTYPE)[0]
    jobs = [
        (tower, op, tile, target.arch, family)
        for op in options.ops
        for tower in options.towers
        for tile in candidates(op, target.arch, family)[: options.candidates]
    ]
    interpret = os.environ.pop("TRITON_INTERPRET", None)  # the workers compile
    with multiprocessing.get_context("spawn").Pool(max(1, min(len(jobs), (os.cpu_count() or 2) - 2))) as pool:
        os.environ.update({"TRITON_INTERPRET": interpret} if interpret else {})
        screened = zip(jobs, pool.imap(screen, jobs), strict=True)
        tuners, rules = {tower: Tuner(tower, device, family) for tower in options.towers}, []
        for (tower, op), group in itertools.groupby(screened, lambda pair: pair[0][:2]):
            if time.monotonic() > deadline:
                sys.exit(f"out of time at {op}")
            faults = {job[2]: found or tuners[tower].faults(op, job[2]) for job, found in group}
            for tile in filter(faults.get, faults):
                print(json.dumps({"op": op, "tower": tower, "tile": tile, "dropped": faults[tile]}))
            if sound := [tile for tile in faults if not faults[tile]]:
                rules += tune(tuners[tower], op, sound, sizes, card)
                options.output.parent.mkdir(parents=True, exist_ok=True)
                options.output.write_text(configs.dumps(rules))


if __name__ == "__main__":
    with torch.no_grad():
        main()
