"""Host time from a JPEG file to the tensor that is uploaded, against the stock processor. Needs no GPU.

python -m bench.preprocess [--repeats N] [--output FILE]
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bench import timing
from fusedvit.kernels import reference
from fusedvit.media import Preprocessing, prepare_image
from fusedvit.vit import plan
from fusedvit.vit.config import VisionConfig

SIZES = {"1080p": (1920, 1080), "12 megapixels": (4032, 3024)}
RESULTS = Path(__file__).parent / "results" / "preprocess.json"


def measure(repeats: int = 9, sizes: dict[str, tuple[int, int]] = SIZES) -> list[dict[str, Any]]:
    """One row a size: medians of interleaved runs, decoding included on both sides.

    The stock processor is run both on the path and on a PIL image, which decode differently. The faster one counts.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processor = stock_processor(folder)
        return [
            {"workload": workload} | _compare(photograph(folder / "photo.jpg", *size), processor, repeats)
            for workload, size in sizes.items()
        ]


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| JPEG | Stock | fusedvit | Faster | Stock upload | fusedvit upload | Same pixels |", "|---" * 7 + "|"]
    lines += [
        f"| {row['workload']} | {row['stock_ms']:.1f} ms | {row['fusedvit_ms']:.1f} ms | {row['speedup']:.1f}x "
        f"| {row['stock_bytes'] / 1e6:.1f} MB | {row['fusedvit_bytes'] / 1e6:.1f} MB "
        f"| {'yes' if row['same_pixels'] else 'NO'} |"
        for row in rows
    ]
    return "\n".join(lines)


def _compare(path: Path, processor: Any, repeats: int) -> dict[str, Any]:
    settings, config = Preprocessing(), VisionConfig()

    def ours() -> plan.Batch:
        item = prepare_image(path, settings, pin=torch.cuda.is_available())
        return plan.from_frames([item.frames], item.normalization, config)[0]

    def stock(image: Any) -> Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"]

    engines: list[Callable[[], Any]] = [ours, lambda: stock(str(path)), lambda: stock(Image.open(path))]
    timed = timing.interleave(dict(enumerate(engines)), 1 + repeats)
    ours_ms, *stock_ms = (statistics.median(times[1:]) for times in timed.values())
    (pixels, segments), expected = ours(), stock(Image.open(path))
    return {
        "file_bytes": path.stat().st_size,
        "stock_ms": round(min(stock_ms), 2),
        "fusedvit_ms": round(ours_ms, 2),
        "speedup": round(min(stock_ms) / ours_ms, 2),
        "stock_bytes": expected.nbytes,
        "fusedvit_bytes": pixels.data.nbytes,
        "same_pixels": torch.equal(reference.patches(pixels, segments, config.geometry), expected),
    }


def stock_processor(folder: Path) -> Any:
    import transformers

    for name, values in Preprocessing().to_files().items():
        (folder / name).write_text(json.dumps(values))
    fast = {"use_fast": True} if transformers.__version__.startswith("4.") else {}  # the default from version 5
    return transformers.AutoImageProcessor.from_pretrained(folder, **fast)


def photograph(path: Path, width: int, height: int) -> Path:
    """Smooth colour under sensor grain, at about 2.3 bits a pixel like a phone's JPEG. Decoding time follows that."""
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 256, (height // 24, width // 24, 3), dtype=np.uint8))
    grain = 4 * random.standard_normal((height, width, 1), np.float32)
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) + grain
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--output", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    rows = measure(arguments.repeats)
    print(table(rows))
    versions = {name: version(name) for name in ("torch", "torchvision", "transformers", "pillow")}
    result = {"cores": os.cpu_count(), "torch_threads": torch.get_num_threads(), "versions": versions, "rows": rows}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
