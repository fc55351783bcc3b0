"""Time an accelerated transformers tower against the standalone encoder, on the same weights, interleaved."""

import argparse
import contextlib
import functools
import json
import os
import statistics
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import fusedvit
from bench import timing
from fusedvit.loader import meta_parameters
from fusedvit.vit.synthetic import TOWERS, randomize

RESULTS = Path(__file__).parent / "results" / "hosts.json"
WORKLOADS = {"thumbnail": [(1, 28, 28)]}


def measure(
    tower: str = "2b",
    workloads: Mapping[str, list[tuple[int, int, int]]] = WORKLOADS,
    repeats: int = 9,
    host_only: bool = False,
) -> list[dict[str, Any]]:
    """One row a workload, on the best device: bf16 on a GPU, else fp32.

    With `host_only` the Triton backend prepares every launch and makes none, which leaves the time spent in Python.
    On a CPU that needs `TRITON_INTERPRET=1`.
    """
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionConfig, Qwen3VLVisionModel

    device = timing.default_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    options: dict[str, Any] = {"backend": "triton", "graphs": False} if host_only else {}
    with meta_parameters():
        encoder = fusedvit.Encoder(TOWERS[tower], **options)
        stock = Qwen3VLVisionModel(Qwen3VLVisionConfig(**TOWERS[tower].to_dict()))
    randomize(encoder.to(dtype).to_empty(device=device))
    stock.load_state_dict(encoder.state_dict(), assign=True)  # its rotary buffer stays meta, so stock code cannot run
    engines = {"standalone": encoder, "accelerated": fusedvit.accelerate(stock, **options)}

    rows = []
    for workload, grids in workloads.items():
        grid = torch.tensor(grids)
        pixels = torch.randn(int(grid.prod(1).sum()), TOWERS[tower].patch_width, device=device, dtype=dtype)
        calls = {name: functools.partial(engine, pixels, grid_thw=grid) for name, engine in engines.items()}
        with torch.inference_mode():
            if pixels.is_cuda:
                for engine in engines.values():
                    engine(pixels, grid_thw=grid)  # the first-use check needs real launches
            with _without_launches() if host_only else contextlib.nullcontext():
                times = timing.interleave(calls, repeats + 2)
            backend = encoder.backend
        standalone, accelerated = (series[2:] for series in times.values())
        rows.append(
            {
                "tower": tower,
                "workload": workload,
                "device": device.type,
                "timed": "Python only" if host_only else f"whole call, {backend} backend",
                "standalone_ms": statistics.median(standalone),
                "accelerated_ms": statistics.median(accelerated),
                "ratio": statistics.median(ours / alone for ours, alone in zip(accelerated, standalone, strict=True)),
            }
        )
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    line = "| {tower} | {workload} | {device}, {timed} | {standalone_ms:.2f} | {accelerated_ms:.2f} | {ratio:.3f} |"
    head = ["| Tower | Workload | Timed | Standalone, ms | Accelerated, ms | Ratio |", "|---|---|---|---|---|---|"]
    return "\n".join(head + [line.format(**row) for row in rows])


def _without_launches() -> contextlib.AbstractContextManager:
    from fusedvit.kernels.launch import intercept

    return intercept(lambda *_: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tower", choices=TOWERS, default="2b")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--output", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    rows = measure(arguments.tower, repeats=arguments.repeats)
    rows += measure(arguments.tower, {"4 patches": [(1, 2, 2)]}, 100 * arguments.repeats, host_only=True)
    print(table(rows))
    versions = {name: version(name) for name in ("torch", "transformers")}
    arguments.output.write_text(
        json.dumps({"cores": os.cpu_count(), "versions": versions, "rows": rows}, indent=2) + "\n"
    )


if __name__ == "__main__":
    main()
