"""Compile the product's launches for a GPU that need not be present, and read the machine code."""

import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from bench import sass
from fusedvit.kernels.launch import intercept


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

    kernel: str
    constants: dict[str, Any]
    warps: int
    registers: int
    spilled: int  # bytes of stack for each thread
    shared: int
    ctas: int  # that fit one SM
    loop: dict[str, int]
    serialised: bool
    races: int
    listing: str = dataclasses.field(repr=False)

    @property
    def per_exponential(self) -> float | None:
        return sum(self.loop.values()) / self.loop["MUFU.EX2"] if "MUFU.EX2" in self.loop else None

    @property
    def faults(self) -> list[str]:
        found = {
            "spills": self.spilled > 0,
            "is serialised": self.serialised,
            "races": self.races > 0,
            "does not fit an SM": self.ctas < 1,
        }
        return [fault for fault, present in found.items() if present]


class _AbsentGpu:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def compile_launches(launches: Callable[[], object], arch: int, only: str = "") -> list[Any]:
    """Triton's compiled kernel for each launch that the function makes, if its name holds `only`. Nothing runs."""
    compiled = []

    def compile_only(kernel: Any, programs: int, args: tuple, keywords: dict[str, Any]) -> None:
        if only in kernel.__name__:
            compiled.append(kernel.warmup(*args, grid=(programs,), **keywords))

    driver = triton.runtime.driver
    previous = driver._active
    driver.set_active(_AbsentGpu(arch))
    try:
        with intercept(compile_only):
            launches()
    finally:
        driver.set_active(previous)
    return compiled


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
    program = sass.parse(text)
    loop = sass.hot_loop(program)
    # When ptxas serialises wgmma, it drains the pipeline after every one, not after a batch of them.
    serialised = loop["HGMMA"] > 1 and loop["WARPGROUP.DRAIN"] >= loop["HGMMA"]
    names = compiled.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in compiled.src.constants.items() if len(path) == 1}
    shape = (metadata.num_warps, registers, stack, metadata.shared, ctas)
    return Code(metadata.name, constants, *shape, dict(loop.most_common()), serialised, sass.races(program), text)
