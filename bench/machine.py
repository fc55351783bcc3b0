"""Compile the product's launches for a GPU that need not be present, and read the machine code."""

import collections
import contextlib
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from bench import sass
from fusedvit.kernels.launch import record

HOPPER_STACK = 128  # bytes


@dataclasses.dataclass(frozen=True)
class Limits:
    """Of one SM."""

    shared: int  # bytes; each CTA also costs 1 KiB
    warps: int


ARCHS = {
    80: Limits(164 << 10, 64),
    86: Limits(100 << 10, 48),
    89: Limits(100 << 10, 48),
    90: Limits(228 << 10, 64),
    100: Limits(228 << 10, 64),
    120: Limits(100 << 10, 48),
}


@dataclasses.dataclass(frozen=True)
class Code:
    """One compiled kernel. `loop` counts the instructions of its hot loop by opcode."""

    tile: str
    warps: int
    registers: int
    spilled: int  # bytes of stack for each thread
    shared: int
    ctas: int  # that fit one SM
    loop: dict[str, int]
    outline: str
    spills: bool
    serialised: bool
    races: int
    listing: str = dataclasses.field(repr=False)

    @property
    def per_exponential(self) -> float | None:
        return sum(self.loop.values()) / self.loop["MUFU.EX2"] if "MUFU.EX2" in self.loop else None

    @property
    def faults(self) -> list[str]:
        found = {
            "spills": self.spills,
            "is serialised": self.serialised,
            "races": self.races > 0,
            "does not fit an SM": self.ctas < 1,
        }
        return [fault for fault, present in found.items() if present]


class AbsentGpu:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


@contextlib.contextmanager
def active(driver: AbsentGpu) -> Iterator[None]:
    previous = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(previous)


def compile_launches(launches: Callable[[], object], arch: int, only: Collection[str] | None = None) -> list[tuple]:
    """(op, Triton's compiled kernel) for each launch that the function makes, or `only` these ops'. Nothing runs."""
    with active(AbsentGpu(arch)):
        chosen = [call for call in record(launches) if not only or call[0].name in only]
        return [(launcher.name, launcher.compile(args)) for launcher, args in chosen]


def read(compiled: Any) -> Code:
    metadata = compiled.metadata
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        text = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    limits = ARCHS.get(metadata.target.arch, ARCHS[86])
    ctas = min(
        65_536 // (-(-registers // 8) * 8 * 32 * metadata.num_warps),
        limits.shared // (metadata.shared + 1024),
        limits.warps // metadata.num_warps,
        512 // (getattr(metadata, "tmem_size", 0) or 1),
    )
    names = compiled.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in compiled.src.constants.items() if len(path) == 1}
    hopper, program = "T" in constants, sass.parse(text)
    tile = (
        repr(constants["T"]) if hopper else " x ".join(str(constants[k]) for k in ("BM", "BN", "BK") if k in constants)
    )
    # Attention's redo is longer than its hot loop on Hopper. In the portable kernel it has fewer rows, and comes later.
    loops = sass.matrix_loops(program)
    hot = (min(loops, key=len) if hopper else loops[0]) if loops else []
    counts = collections.Counter(step.family for step in hot)
    # When ptxas serialises wgmma, it drains the pipeline after every one, not after a batch of them.
    serialised = counts["HGMMA"] > 1 and counts["WARPGROUP.DRAIN"] >= counts["HGMMA"]
    # A warp-specialised kernel may keep a few words on the stack between tiles, at no cost that could be measured.
    in_loops = any(step.family in ("LDL", "STL") for loop in loops for step in loop)
    spills = in_loops or stack > (HOPPER_STACK if hopper else 0)
    shape = metadata.num_warps, registers, stack, metadata.shared, ctas
    loop = dict(counts.most_common()), sass.outline(hot)
    return Code(tile, *shape, *loop, spills, serialised, sass.races(program), text)
