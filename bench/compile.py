"""Compile the kernels of a forward pass, with no GPU, and report on their machine code.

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

from bench import launches, machine, report
from fusedvit.vit.synthetic import TOWERS


def compile_tower(
    tower: str, arch: int, dtype: torch.dtype, family: str | None, everything: bool, only: list[str] | None
) -> dict[str, machine.Code]:
    """Each distinct kernel, under the name of the first step that launches it."""
    passes = launches.passes(launches.absent(TOWERS[tower], dtype, arch, family))
    names: dict = {}
    for suffix, call in list(passes.items())[: None if everything else 1]:
        for name, compiled in machine.compile_launches(call, arch, only):
            names.setdefault(compiled, name + suffix)
    return {name: machine.read(compiled) for compiled, name in names.items()}


def table(codes: dict[str, machine.Code]) -> str:
    rows = [
        {
            "Kernel": name,
            "Tile": code.tile,
            "Warps": code.warps,
            "Registers": code.registers,
            "Spilled bytes": code.spilled,
            "Shared KiB": round(code.shared / 1024),
            "CTAs per SM": code.ctas,
            "Loop instructions": sum(code.loop.values()) or "",
            "wgmma": code.loop.get("HGMMA", ""),
            "Per exponential": f"{code.per_exponential:.2f}" if code.per_exponential else "",
            "Faults": ", ".join(code.faults),
        }
        for name, code in codes.items()
    ]
    return report.markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", type=int, default=90, choices=machine.ARCHS)
    parser.add_argument("--tower", default="8b", choices=TOWERS)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--family", choices=["hopper", "portable"], help="default: the best that can run")
    parser.add_argument("--all", action="store_true", help="also smaller batches, uint8 input and varlen_attention")
    parser.add_argument("--only", nargs="+", metavar="OP", help="only these ops")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--sass", type=Path, metavar="DIR", help="write each kernel's listing there")
    args = parser.parse_args()

    codes = compile_tower(args.tower, args.arch, getattr(torch, args.dtype), args.family, args.all, args.only)
    if args.sass:
        args.sass.mkdir(parents=True, exist_ok=True)
        for name, code in codes.items():
            (args.sass / f"{name.replace(',', '').replace(' ', '_')}.sass").write_text(code.listing)
    if args.json:
        derived = {name: {"per_exponential": c.per_exponential, "faults": c.faults} for name, c in codes.items()}
        print(
            json.dumps({name: dataclasses.asdict(c) | {"listing": None} | derived[name] for name, c in codes.items()})
        )
        return
    print(f"sm_{args.arch}, {args.tower} tower, {args.dtype}, Triton {triton.__version__}. Compiled, not run.\n")
    print(table(codes), end="\n\nHot loops:\n")
    for name, code in codes.items():
        if code.loop:
            print(f"- {name}: {code.outline}")


if __name__ == "__main__":
    main()
