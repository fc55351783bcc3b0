"""Runs the examples of docs/hosts.md, and reads its tables."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

PAGE = Path(__file__).parents[2] / "docs" / "hosts.md"


def photo(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))


def example(heading, language):
    """The first block of code in that language under a heading."""
    return re.search(rf"^#+ {heading}\n.*?```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]


def run_example(heading, checkpoint, **names):
    """Run it on a local checkpoint and a made-up photo.jpg, and return its variables."""
    photo().save(checkpoint / "photo.jpg")
    code = example(heading, "python").replace('"Qwen/Qwen3-VL-2B-Instruct"', repr(str(checkpoint)))
    exec(code.replace('"photo.jpg"', repr(str(checkpoint / "photo.jpg"))), names)
    return names


def load_formats(heading):
    """From the first table under a heading: each format, and which tower serves where it is whole and where sliced."""
    table = re.search(rf"^#+ {heading}\n.*?\|---.*?\n(.*?)\n\n", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
    rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines()]
    return {name: tuple(towers) for names, *towers in rows for name in re.findall(r"`(\w+)`", names)}
