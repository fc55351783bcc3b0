"""Which family and tile serve each op, from a table by architecture and size. `bench/tune.py` writes such tables."""

import bisect
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedvit.errors import BackendError
from fusedvit.kernels.platforms import HOPPER, PORTABLE
from fusedvit.kernels.steps import EPILOGUES, Spec

TABLE = Path(__file__).with_name("configs.json")
OPS = (*EPILOGUES, "attention")
COLUMNS = 128  # of a portable tile that writes the residual's moments or heads
NARROWEST = 768  # for the Hopper GEMM, whose K must outlast its ring. No released tower is narrower


class PortableTile(NamedTuple):
    rows: int
    columns: int  # in attention, keys per step
    depth: int = 0  # in a GEMM, K per step
    warps: int = 4
    stages: int = 3
    tma: bool = False  # load through tensor descriptors, where the operands are aligned for them
    registers: int | None = None  # a cap per thread, to fit more CTAs on an SM
    hold_queries: bool = False  # in attention, keep the queries in registers and not in shared memory

    @property
    def family(self) -> str:
        return PORTABLE

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class HopperGemm(NamedTuple):
    consumers: int  # they share a tile, and so its weight
    consumer_rows: int
    stages: int
    relay: int = 0  # even out the last round if that saves more than so many steps of K; 0 for never
    columns: int = COLUMNS

    @property
    def family(self) -> str:
        return HOPPER

    @property
    def rows(self) -> int:
        return self.consumers * self.consumer_rows


class HopperAttention(NamedTuple):
    consumers: int  # of 64 queries each
    stages: int = 6
    overlap: bool = False  # start the exponentials before the product with v has finished

    @property
    def family(self) -> str:
        return HOPPER

    @property
    def rows(self) -> int:
        return 64 * self.consumers


Tile = PortableTile | HopperGemm | HopperAttention
Tiles = Mapping[str, Tile]


class Rule(NamedTuple):
    """A line of the table. For each op the first rule that applies, and whose family can serve it, wins."""

    ops: Sequence[str]
    tile: Tile
    archs: Sequence[int] | None = None  # None is all of them, and fp32
    head_sizes: Sequence[int] | None = None
    max_tokens: int | None = None
    measured: str | None = None  # the card on which it won; None for a tile chosen from machine code alone

    def applies(self, op: str, arch: int | None, head_size: int, tokens: int) -> bool:
        return (
            op in self.ops
            and (self.archs is None or arch in self.archs)
            and (self.head_sizes is None or head_size in self.head_sizes)
            and (self.max_tokens is None or tokens <= self.max_tokens)
        )


def hopper_serves(spec: Spec, tile: Tile, heads: int, head_size: int) -> bool:
    """Whether the Hopper kernel can do this step with this tile, in bf16."""
    if not isinstance(tile, HopperGemm):
        return head_size in (64, 72)
    if spec.n % 8 or spec.k % 8 or min(spec.n, spec.k) < NARROWEST:
        return False
    if spec.epilogue == "qkv" and (head_size not in (64, 72) or heads * (head_size % 64 or 64) % tile.columns):
        return False  # a tile would straddle q, k and v
    if spec.epilogue in ("qkv", "norm"):
        return spec.k % COLUMNS == 0 and spec.k <= 16 * COLUMNS
    return spec.epilogue == "bias" or spec.n % tile.columns == 0


def select(op: str, arch: int, dtype: torch.dtype, head_size: int, tokens: int, fits: Callable[[Tile], bool]) -> Rule:
    """The op's rule. A Hopper tile must be one that `fits`."""
    tiled_for = None if dtype == torch.float32 else arch
    applying = (rule for rule in rules() if rule.applies(op, tiled_for, head_size, tokens))
    return next(rule for rule in applying if rule.tile.family == PORTABLE or fits(rule.tile))


@functools.cache
def size_classes(arch: int) -> list[int]:
    """The ranges of tokens over which no tile changes, each named by its largest; the last by its smallest."""
    limits = sorted({rule.max_tokens for rule in rules() if rule.max_tokens and arch in (rule.archs or [arch])})
    return [*limits, max(limits, default=0) + 1]


def size_class(arch: int, tokens: int) -> int:
    classes = size_classes(arch)
    return classes[min(bisect.bisect_left(classes, tokens), len(classes) - 1)]


def dumps(rules: Iterable[Rule]) -> str:
    """A table as JSON, one rule a line."""

    def line(rule: Rule) -> str:
        tile = {name: value for name, value in rule.tile._asdict().items() if value}
        conditions = {name: value for name, value in rule._asdict().items() if value and name != "tile"}
        measured = {"measured": conditions.pop("measured", None)}
        return json.dumps({**conditions, rule.tile.family: tile, **measured})

    return "[\n" + ",\n".join(f"  {line(rule)}" for rule in rules) + "\n]\n"


def _rule(fields: dict[str, Any]) -> Rule:
    hopper = HopperAttention if "attention" in fields["ops"] else HopperGemm
    tile = hopper(**fields.pop(HOPPER)) if HOPPER in fields else PortableTile(**fields.pop(PORTABLE))
    if unknown := set(fields["ops"]) - set(OPS):
        raise ValueError(f"there is no op named {unknown.pop()!r}")
    wide = {"fc1", "merger_fc1", "merger_fc2", "attention"}
    if isinstance(tile, PortableTile) and tile.columns != COLUMNS and not wide.issuperset(fields["ops"]):
        raise ValueError(f"the portable tiles of {', '.join(fields['ops'])} must have {COLUMNS} columns")
    if not isinstance(tile, PortableTile):  # any other would deadlock
        fewest = 2 if isinstance(tile, HopperAttention) else 1
        if not (fewest <= tile.consumers <= 3 and 2 <= tile.stages < NARROWEST // 64):
            raise ValueError(f"the Hopper kernels cannot run {tile}")
    return Rule(tile=tile, **fields)


def read(path: Path) -> list[Rule]:
    try:
        table = json.loads(path.read_bytes())
        if not isinstance(table, list):
            raise TypeError("it must be a list of rules, as bench/tune.py writes")
        return list(map(_rule, table))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BackendError(f"{path} is not a tile table: {error}") from error


@functools.cache
def rules() -> list[Rule]:
    """The user's table, if there is one, and then ours."""
    own = os.environ.get("FUSEDVIT_TILES")
    return (read(Path(own)) if own else []) + read(TABLE)
