"""How `fusedvit encode` scales with the number of files, and how near it comes to the bare encoder.

python -m bench.corpus [--files 1000 10000] [--tower 2b] [--pictures 12] [--side 512]
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import fusedvit
from fusedvit import media
from fusedvit.corpus.job import batch_budget
from fusedvit.vit.synthetic import TOWERS, randomize

CHECKOUT = Path(__file__).parents[1]
# A child's peak memory starts from its parent's, so a bare interpreter stands between this process and the command.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def save_tower(name: str, folder: Path) -> Path:
    encoder = fusedvit.Encoder(TOWERS[name], media.Preprocessing().override(min_pixels=1024))
    randomize(encoder)
    encoder.save_pretrained(folder)
    return folder


def save_pictures(folder: Path, count: int, side: int) -> Path:
    """Distinct smooth JPEGs, of 3/4 to 5/4 of `side` each way."""
    folder.mkdir()
    chance = np.random.default_rng(0)
    for number in range(count):
        width, height = chance.integers(side * 3 // 4, side * 5 // 4, 2).tolist()
        coarse = Image.fromarray(chance.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
        coarse.resize((width, height)).save(folder / f"{number}.jpg")
    return folder


def run_command(pictures: Path, model: Path, output: Path) -> dict[str, float]:
    """Seconds for the whole process, seconds for the files alone by the command's own clock, CPU time and memory."""
    command = [sys.executable, "-m", "fusedvit", "encode", str(pictures), "--model", str(model), "-o", str(output)]
    start = time.perf_counter()
    text = subprocess.check_output([sys.executable, "-c", MEASURE, *command], cwd=CHECKOUT, text=True)
    total = time.perf_counter() - start
    seconds = re.findall(r" in ([\d,.]+) s", text)[0].replace(",", "")
    cpu, peak = map(float, text.split()[-2:])
    return {"total_s": round(total, 2), "files_s": float(seconds), "cpu_s": round(cpu, 2), "peak_mib": int(peak / 1024)}


def scaling(work: Path, counts: list[int]) -> list[dict[str, Any]]:
    model, rows = save_tower("toy", work / "toy"), []
    for count in counts:
        pictures = save_pictures(work / f"in{count}", count, 64)
        for run in ("first", "again"):
            rows.append({"files": count, "run": run, **run_command(pictures, model, work / f"out{count}")})
    return rows


def throughput(work: Path, tower: str, count: int, side: int, repeats: int) -> dict[str, Any]:
    """The command against the encoder alone on the same batches, already decoded and with nothing written."""
    model, pictures = save_tower(tower, work / "model"), save_pictures(work / "pictures", count, side)
    encoder = fusedvit.load(model).freeze()
    prepared = [media.prepare_image(entry.path, encoder.preprocessing) for entry in os.scandir(pictures)]
    batches = list(media.batches(prepared, batch_budget(encoder)))

    def bare(batches: list[list[media.Prepared]]) -> float:
        start = time.perf_counter()
        for batch in batches:
            output = media.encode_prepared(encoder, batch)
        output.embeds[0, 0].item()  # wait for the device
        return time.perf_counter() - start

    bare(batches[:1])
    runs = [
        {"bare_s": round(bare(batches), 2), **run_command(pictures, model, work / f"run{n}")} for n in range(repeats)
    ]
    ratios = {key: statistics.median(run["bare_s"] / run[key] for run in runs) for key in ("files_s", "total_s")}
    return {
        "tower": tower,
        "path": f"{encoder.device}, {encoder.dtype}, {encoder.backend}",
        "pictures": count,
        "patches": sum(item.patches for item in prepared),
        "runs": runs,
        "share_of_bare": round(ratios["files_s"], 3),
        "share_of_bare_with_startup": round(ratios["total_s"], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="*", default=[1000, 10_000], help="corpus sizes for the toy tower")
    parser.add_argument("--tower", choices=TOWERS, default="2b")
    parser.add_argument("--pictures", type=int, default=12, help="for the real-size tower; take thousands on a GPU")
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=CHECKOUT / "bench/results/corpus.json")
    options = parser.parse_args()

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    result: dict[str, Any] = {"device": device, "threads": torch.get_num_threads(), "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as work:
        result["scaling"] = scaling(Path(work), options.files)
        print(
            "| Files | Run | Whole command | Its CPU time | After start-up | Peak memory |", "|---" * 6 + "|", sep="\n"
        )
        for row in result["scaling"]:
            times = " | ".join(f"{row[key]:.1f} s" for key in ("total_s", "cpu_s", "files_s"))
            print(f"| {row['files']:,} | {row['run']} | {times} | {row['peak_mib']:,} MiB |", flush=True)
        speed = throughput(Path(work), options.tower, options.pictures, options.side, options.repeats)
    result["throughput"] = speed
    print(
        f"\n{speed['tower']} tower on {speed['path']}, {speed['pictures']} pictures: {speed['share_of_bare']:.0%} "
        f"of the bare encoder's throughput, {speed['share_of_bare_with_startup']:.0%} with start-up"
    )
    options.output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
