"""Small corpora, and ways to run the command on them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import fusedvit
from fusedvit.cli import main
from fusedvit.corpus.naming import RECIPE
from fusedvit.media import ImageSettings, Preprocessing, VideoSettings
from fusedvit.vit.synthetic import randomize
from tests.support import TOY

CHECKOUT = Path(__file__).parents[2]
RELEASED = Path(__file__).parent / "release_0_1"  # `out` is what version 0.1.0 made of `in`
PYTHON = ["env", "OMP_NUM_THREADS=1", sys.executable]  # OpenMP crawls when processes share cores
COMMAND = [*PYTHON, "-m", "fusedvit"]


def save_model(folder, seed=0, config=TOY):
    encoder = fusedvit.Encoder(config, Preprocessing().override(min_pixels=1024))
    randomize(encoder, seed)
    encoder.save_pretrained(folder)
    return folder


def picture(path, seed=0, size=(64, 96)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def pictures(folder, count):
    """Of several sizes, so that batches mix them."""
    for n in range(count):
        picture(folder / f"part{n % 3}" / f"{n}.png", n, (32 * (1 + n % 4), 32 * (1 + n % 5)))
    return folder


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    """Every file's bytes by relative name: hidden files too, but for the one that names the folder's recipe."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != RECIPE]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def counts(result):
    """(encoded, up to date, failed) from the summary line."""
    words = result.stdout.split()
    return int(words[0]), int(words[2]), int(words[6])


def refusal(result):
    """The one line with which a run ended before it began."""
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def in_namespaces(flags, setup, command, **options):
    """Run a command in new Linux namespaces after the shell line `setup`. Skips where that is not allowed."""
    start = ["unshare", "--map-root-user", *flags, "sh", "-c", f'{setup} && "$@"', "sh"]
    try:
        subprocess.run([*start, "true"], check=True, capture_output=True, **options)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make namespaces here: {getattr(error, 'stderr', error)}")
    return subprocess.run([*start, *map(str, command)], cwd=CHECKOUT, capture_output=True, text=True, **options)


def save_fixed_model(folder):
    """The model that made `RELEASED`. Its weights come from no random generator, so no library can change them."""
    preprocessing = Preprocessing(ImageSettings(min_pixels=1024), VideoSettings(min_pixels=1024))
    encoder = fusedvit.Encoder(fusedvit.VisionConfig(1, 32, 48, 2, 8, (0,)), preprocessing)
    for weight in encoder.state_dict().values():
        weight.copy_((torch.arange(weight.numel()) % 17 - 8).view(weight.shape) / 64)
    encoder.save_pretrained(folder)
    return folder
