"""Compile the kernels of a default forward pass, with no GPU, and report on their machine code.

python bench/compile.py --arch 90 --tower 8b
"""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)  # the interpreter compiles nothing
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import triton

from bench import machine, ops, report
from fusedvit.kernels import tiles
from fusedvit.vit.synthetic import TOWERS


def compile_tower(
    tower: str, arch: int, dtype: torch.dtype, everything: bool, only: str = ""
) -> dict[str, machine.Code]:
    """Each distinct kernel, under the name of the first step that launches it."""
    table = tiles.for_arch(None if dtype == torch.float32 else arch)
    passes = ops.passes(TOWERS[tower], dtype, table)
    names: dict = {}
    for suffix, launches in list(passes.items())[: None if everything else 1]:
        for compiled in machine.compile_launches(launches, arch, only):
            names.setdefault(compiled, suffix)
    codes = [(machine.read(compiled), suffix) for compiled, suffix in names.items()]
    return {f"{code.kernel}{_shape(code)}{suffix}": code for code, suffix in codes}


def _shape(code: machine.Code) -> str:
    constants = code.constants
    sizes = " x ".join(str(constants[name]) for name in ("N", "K") if name in constants)
    return (sizes and f" {sizes}") + (", last" if constants.get("OUTPUTS") == 0 else "")


def table(codes: dict[str, machine.Code]) -> str:
    rows = [
        {
            "Kernel": name,
            "Tile": " x ".join(str(code.constants[k]) for k in ("BM", "BN", "BK") if k in code.constants),
            "Warps": code.warps,
            "Registers": code.registers,
            "Spilled bytes": code.spilled,
            "Shared KiB": round(code.shared / 1024),
            "CTAs per SM": code.ctas,
            "Loop instructions": sum(code.loop.values()) or "",
            "wgmma": "serialised" if code.serialised else code.loop.get("HGMMA", ""),
            "Races": code.races,
            "Per exponential": f"{code.per_exponential:.2f}" if code.per_exponential else "",
        }
        for name, code in codes.items()
    ]
    return report.markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", type=int, default=90, choices=machine.ARCHS)
    parser.add_argument("--tower", default="8b", choices=TOWERS)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--all", action="store_true", help="also short batches, uint8 input and varlen_attention")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the kernels with this in their name")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--sass", type=Path, metavar="DIR", help="write each kernel's listing there")
    args = parser.parse_args()

    codes = compile_tower(args.tower, args.arch, getattr(torch, args.dtype), args.all, args.only)
    if args.sass:
        args.sass.mkdir(parents=True, exist_ok=True)
        for name, code in codes.items():
            (args.sass / f"{name.replace(' ', '_')}.sass").write_text(code.listing)
    if args.json:
        derived = {
            name: {"per_exponential": code.per_exponential, "faults": code.faults} for name, code in codes.items()
        }
        print(
            json.dumps(
                {name: dataclasses.asdict(code) | {"listing": None} | derived[name] for name, code in codes.items()}
            )
        )
        return
    print(f"sm_{args.arch}, {args.tower} tower, {args.dtype}, Triton {triton.__version__}. Compiled, not run.\n")
    print(table(codes), end="\n\nInner loops:\n")
    for name, code in codes.items():
        if code.loop:
            print(f"- {name}: " + ", ".join(f"{count} {opcode}" for opcode, count in list(code.loop.items())[:12]))


if __name__ == "__main__":
    main()
