"""Tile choices, read from a table keyed by architecture. `bench/tune.py` measures and writes such tables."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch

from fusedvit.errors import BackendError

TABLE = Path(__file__).with_name("tiles.json")
SHORT_ROWS = 1024  # up to here, tiles of 128 rows leave half of an H100 idle in the narrow GEMMs


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    """In attention, keys per step."""
    depth: int = 0
    """In a GEMM, K per step."""
    warps: int = 4
    stages: int = 3
    tma: bool = False
    """Load through tensor descriptors, where the operands are aligned for them."""
    registers: int | None = None
    """A cap per thread, to fit more CTAs on an SM."""
    hold_queries: bool = False
    """In attention, keep the queries in registers and not in shared memory."""
    short_rows: int | None = None
    """Replaces `rows` in a GEMM of at most SHORT_ROWS. It must not reorder a row's sums, which `tune.py` checks."""
    measured: str | None = None
    """The card on which this tile won. None for a tile chosen from machine code alone."""

    def height(self, rows: int) -> int:
        return self.short_rows if self.short_rows and rows <= SHORT_ROWS else self.rows


Tiles = Mapping[str, Tile]


def dumps(table: Mapping[str, Tiles]) -> str:
    """A table as JSON, one tile a line."""

    def section(tiles: Tiles) -> str:
        fields = {op: {k: v for k, v in vars(tile).items() if v or k == "measured"} for op, tile in tiles.items()}
        return ",\n".join(f'    "{op}": {json.dumps(values)}' for op, values in fields.items())

    return "{\n" + ",\n".join(f'  "{arch}": {{\n{section(tiles)}\n  }}' for arch, tiles in table.items()) + "\n}\n"


def read(path: Path) -> dict[str, dict[str, Tile]]:
    try:
        table = json.loads(path.read_bytes())
        return {arch: {op: Tile(**tile) for op, tile in tiles.items()} for arch, tiles in table.items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BackendError(f"{path} is not a tile table: {error}") from error


@functools.cache
def for_arch(arch: int | None) -> Tiles:
    """The tiles for a compute capability such as 90. What a table lacks comes from "portable", which fits any GPU."""
    own = os.environ.get("FUSEDVIT_TILES")
    tables = [read(TABLE), *([read(Path(own))] if own else [])]
    return tables[0]["portable"] | {op: tile for table in tables for op, tile in table.get(f"sm{arch}", {}).items()}


def arch_of(device: torch.device) -> int:
    """Off a GPU this is Hopper's, so that the interpreter runs what an H100 runs."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


@functools.cache
def for_device(device: torch.device, dtype: torch.dtype) -> Tiles:
    return for_arch(None if device.type == "cuda" and dtype == torch.float32 else arch_of(device))
