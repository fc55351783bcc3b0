"""How `fusedvit encode` scales with the number of files, pages and members, and how near it comes to the bare encoder.

python -m bench.corpus [--files 1000 10000] [--pages 100 1000] [--tower toy] [--pictures 200]
python -m bench.corpus --gpu [--tower 8b] [--pictures 2500] [--folder /dev/shm]
"""

import argparse
import io
import json
import platform
import re
import shutil
import string
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image

import fusedvit
from bench import timing
from fusedvit import cli, media
from fusedvit.corpus import atomic
from fusedvit.corpus.job import batch_budget
from fusedvit.corpus.outflow import WRITERS
from fusedvit.encoder import choose_device, default_dtype
from fusedvit.vit.synthetic import TOWERS, randomize

CHECKOUT = Path(__file__).parents[1]
# A child's peak memory starts from its parent's, so a bare interpreter stands between this process and the command.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def save_tower(name: str, folder: Path) -> Path:
    with choose_device(None) as device:
        encoder = fusedvit.Encoder(TOWERS[name], media.Preprocessing().override(min_pixels=1024))
    randomize(encoder)
    encoder.to(device, default_dtype(device)).save_pretrained(folder)
    return folder


def jpeg(chance: np.random.Generator, width: int, height: int) -> bytes:
    """Smooth noise, which compresses about as a photograph does."""
    coarse, file = Image.fromarray(chance.integers(0, 256, (height // 8, width // 8, 3), np.uint8)), io.BytesIO()
    coarse.resize((width, height)).save(file, "JPEG")
    return file.getvalue()


def save_pictures(folder: Path, pictures: Iterable[bytes], suffix: str = "jpg") -> Path:
    folder.mkdir()
    for number, data in enumerate(pictures):
        (folder / f"{number}.{suffix}").write_bytes(data)
    return folder


def save_shard(path: Path, pictures: Path) -> Path:
    with tarfile.open(path, "w") as archive:
        archive.add(pictures, "")
    return path


def save_report(path: Path, pages: int) -> bytes:
    """A PDF of A4 pages full of 10-point text. Returns one of them as a PNG, as the command would draw it."""
    import pypdfium2
    from matplotlib.figure import Figure

    figure, one, png = Figure(figsize=(8.27, 11.69)), io.BytesIO(), io.BytesIO()
    figure.text(0.08, 0.95, "\n".join([string.ascii_letters + string.digits * 2] * 60), size=10, va="top")
    figure.savefig(one, format="pdf")
    with closing(pypdfium2.PdfDocument(one.getvalue())) as page, closing(pypdfium2.PdfDocument.new()) as report:
        report.import_pages(page, [0] * pages)
        report.save(path)
        page[0].render(media.DEFAULT_DPI / 72).to_pil().save(png, "PNG")
    return png.getvalue()


def run_command(pictures: Path, model: Path, output: Path) -> dict[str, float]:
    """Seconds for the whole process, seconds for the files alone by the command's own clock, CPU time and memory."""
    command = [sys.executable, "-m", "fusedvit", "encode", str(pictures), "--model", str(model), "-o", str(output)]
    command += ["--max-pixels", "4096"]  # so that the encoder does not hide the reading
    start = time.perf_counter()
    text = subprocess.check_output([sys.executable, "-c", MEASURE, *command], cwd=CHECKOUT, text=True)
    total = time.perf_counter() - start
    seconds = re.findall(r" in ([\d,.]+) s", text)[0].replace(",", "")
    cpu, peak = map(float, text.split()[-2:])
    return {"total_s": round(total, 2), "files_s": float(seconds), "cpu_s": round(cpu, 2), "peak_mib": int(peak / 1024)}


def scaling(work: Path, files: list[int], pages: list[int]) -> list[dict[str, Any]]:
    """A shard and a PDF against the same pictures as loose files: a first run, and one with nothing left to do."""
    model, chance = save_tower("toy", work / "toy"), np.random.default_rng(0)
    inputs: dict[str, Path] = {}
    for count in files:
        loose = save_pictures(work / f"jpegs{count}", (jpeg(chance, 256, 256) for _ in range(count)))
        inputs |= {f"{count:,} JPEG files": loose, f"tar of {count:,}": save_shard(work / f"{count}.tar", loose)}
    for count in pages:
        page = save_report(report := work / f"{count}.pdf", count)
        loose = save_pictures(work / f"pages{count}", [page] * count, "png")
        inputs |= {f"{count:,} PNG pages": loose, f"PDF of {count:,}": report}
    return [
        {"input": name, "run": run, **run_command(path, model, work / f"out-{path.name}")}
        for name, path in inputs.items()
        for run in ("first", "again")
    ]


def against_bare_encoder(tower: str, files: int, folder: Path | None, **engine: str) -> list[dict[str, Any]]:
    """`fusedvit encode` on JPEGs of 640 x 480, against the encoder alone and the file system alone.

    All is written in `folder`, and deleted. The command runs twice in this process, so start-up leaves out Python's
    imports. The second run reuses the memory that the first one freed, which a virtual machine may serve much faster.
    `engine` has options of both `load` and the command.
    """
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work, chance = Path(name), np.random.default_rng(0)
        model, distinct = save_tower(tower, work / "model"), [jpeg(chance, 640, 480) for _ in range(min(files, 64))]
        bare, size = bare_rate(fusedvit.load(model, **engine), distinct, max(1, files // 2))
        files = min(files, shutil.disk_usage(work).free * 2 // 3 // size)
        pictures = save_pictures(work / "in", islice(cycle(distinct), files))
        options = [str(pictures), f"--model={model}", *(f"--{name}={value}" for name, value in engine.items())]
        first = command_rate(options, work / "out", bare)
        writes = write_rate(work / "out", size, max(1, files // 5))
        shutil.rmtree(work / "out")
        second = command_rate(options, work / "out", bare)
    engines: dict[str, dict[str, Any]] = {
        "bare encoder": {"files_per_second": round(bare, 1), "note": "decoded beforehand, nothing written"},
        "fusedvit encode": first,
        "fusedvit encode, second run": second,
        "writes alone": {"files_per_second": round(writes, 1), "note": f"{size / 1e6:.1f} MB each, {WRITERS} threads"},
    }
    workload = {"tower": tower, "workload": f"{files:,} JPEGs of 640 x 480"}
    return [{**workload, "engine": engine, **row} for engine, row in engines.items()]


def bare_rate(encoder: fusedvit.Encoder, distinct: list[bytes], files: int) -> tuple[float, int]:
    """Files a second in the command's own batches, and the bytes of one output."""
    encoder.freeze()
    prepared = [
        media.prepare_image(data, encoder.preprocessing, pin=encoder.device.type == "cuda") for data in distinct
    ]
    batches = list(media.batches(islice(cycle(prepared), files), batch_budget(encoder)))
    for timed in ([batches[0], batches[-1]], batches):  # the first round compiles
        start = time.perf_counter()
        for batch in timed:
            output = media.encode_prepared(encoder, batch)
        timing.synchronize()
    return files / (time.perf_counter() - start), output.embeds.nbytes // len(batch)


def command_rate(options: list[str], output: Path, bare: float) -> dict[str, Any]:
    """By the outputs' own times: start-up is until the first, and the steady rate is over the last nine tenths."""
    start = time.time()
    run = CliRunner().invoke(cli.main, ["encode", *options, "-o", str(output)])
    if run.exit_code:
        raise RuntimeError(run.output) from run.exception
    times = sorted(path.stat().st_mtime for path in output.glob("*.safetensors"))
    steady = times[len(times) // 10 :]
    rate = (len(steady) - 1) / max(steady[-1] - steady[0], 1e-9)
    return {
        "files_per_second": round(rate, 1),
        "share_of_bare": round(rate / bare, 3),
        "startup_s": round(times[0] - start, 2),
        "total_s": round(times[-1] - start, 2),
        "note": re.findall(r"waited for [^;\n]*", run.stdout)[0],
    }


def write_rate(folder: Path, size: int, files: int) -> float:
    data, start = [memoryview(b"\1" * size)], time.perf_counter()

    def write(number: int) -> None:
        atomic.write(str(folder / f"{number}.bin"), data, str(folder), lambda: None)

    return len(list(media.prefetch(write, range(files), WRITERS))) / (time.perf_counter() - start)


def show(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Print rows as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    for cells in [columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="only the comparison with the bare encoder, at full size")
    parser.add_argument("--files", type=int, nargs="*", default=[1000, 10_000], help="pictures, loose and in a tar")
    parser.add_argument("--pages", type=int, nargs="*", default=[100, 1000], help="pages, loose and in a PDF")
    parser.add_argument("--tower", choices=TOWERS, help="default: toy, or 8b with --gpu")
    parser.add_argument("--pictures", type=int, help="default: 200, or 2500 with --gpu")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="--gpu writes 30 GB there")
    parser.add_argument("--output", type=Path, help="default: bench/results/corpus.json, or none with --gpu")
    options = parser.parse_args()
    tower, pictures = ("8b", 2500) if options.gpu else ("toy", 200)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    result: dict[str, Any] = {"device": device, "threads": torch.get_num_threads(), "torch": torch.__version__}
    result["against_bare_encoder"] = show(
        against_bare_encoder(options.tower or tower, options.pictures or pictures, options.folder)
    )
    if not options.gpu:
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            result["scaling"] = show(scaling(Path(work), options.files, options.pages))
    if output := options.output or (None if options.gpu else CHECKOUT / "bench/results/corpus.json"):
        output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
