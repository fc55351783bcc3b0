"""The package as users get it."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib.cbook
import pytest
import torch

import fusedvit
from fusedvit.vit.synthetic import randomize
from tests.support import TOY, worst_row

CHECKOUT = Path(__file__).parents[1]


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_uses():
    assert not (CHECKOUT / "kernels/__init__.py").exists()


def test_the_pytorch_path_needs_neither_triton_nor_a_host():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "torchvision", "av", "ray"]))
import torch, fusedvit
from fusedvit.vit.synthetic import TOWERS
assert fusedvit.Encoder(TOWERS["toy"]).encode(torch.zeros(40, 40, 3, dtype=torch.uint8)).pooler_output.shape == (64, 96)
"""
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)


def test_the_examples_of_the_usage_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), "photo.jpg")
    fusedvit.Encoder(TOY).save_pretrained("Qwen/Qwen3-VL-2B-Instruct")  # a folder goes before a hub id
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/usage.md").read_text(), re.DOTALL)), names)
    assert names["out"].shape == (10, 16, 72)


@pytest.mark.network
def test_the_wheel_takes_a_photograph_through_the_kernels_to_a_file(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        CHECKOUT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "wheels", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir()} == {"fusedvit", f"fusedvit-{fusedvit.__version__}.dist-info"}
    packaged = {path.relative_to(site) for path in site.rglob("*.py")}
    assert packaged >= {
        Path("fusedvit", path.relative_to(CHECKOUT))
        for name in ("kernels", "vit", "loader")
        for path in (CHECKOUT / name).rglob("*.py")
    }

    encoder, photo = fusedvit.Encoder(TOY), matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    randomize(encoder)
    encoder.save_pretrained(tmp_path / "model")
    options = [
        "--model",
        tmp_path / "model",
        "-o",
        tmp_path / "out",
        "--backend=triton",
        "--dtype=float32",
        "--min-pixels=1024",
        "--max-pixels=20000",
    ]
    subprocess.run([sys.executable, "-m", "fusedvit", "encode", photo, *options], cwd=site, check=True)
    with torch.no_grad():
        expected = encoder.encode(photo, min_pixels=1024, max_pixels=20_000).embeds
    assert worst_row(fusedvit.read_embeddings(tmp_path / "out/grace_hopper.jpg.safetensors").embeds, expected) < 5e-5
