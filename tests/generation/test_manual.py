"""docs/documents.md, run as written on a tiny model."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from fusedvit.cli import main
from tests.generation.support import needs_recent_transformers
from tests.hosts.models import save_model
from tests.support import worst_row

PAGE = Path(__file__).parents[2] / "docs" / "documents.md"
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{{ ' Answer:' if add_generation_prompt }}"
)


def write_pdf(path, pages, seed):
    noise = np.random.default_rng(seed).integers(0, 256, (pages, 64, 48, 3), np.uint8)
    first, *rest = map(Image.fromarray, noise)
    first.save(path, save_all=True, append_images=rest)


def block(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return code


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares in fp32, which is the command's default only on a CPU")
def test_a_folder_of_pdfs_gives_the_answer_that_their_pixels_give(tmp_path, monkeypatch, capsys):
    needs_recent_transformers()
    pdfium = pytest.importorskip("pypdfium2")
    monkeypatch.chdir(tmp_path)
    (save_model(Path("Qwen/Qwen3-VL-2B-Instruct")) / "chat_template.jinja").write_text(TEMPLATE)  # a folder, no hub id
    Path("pdfs").mkdir()
    write_pdf("pdfs/report.pdf", pages=11, seed=0)
    write_pdf("pdfs/invoice.pdf", pages=1, seed=1)

    result = CliRunner().invoke(main, shlex.split(block("sh"))[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert Path(re.search(r"such as `(.*?)`", PAGE.read_text())[1]).is_file()
    exec(block("python"), names := {})
    assert names["answer"]
    assert capsys.readouterr().out.endswith(names["answer"] + "\n")

    with pdfium.PdfDocument("pdfs/report.pdf") as report:
        pages = [report[number].render(scale=2).to_pil().convert("RGB") for number in range(3)]
    model, stock = names["model"], names["processor"](text=names["text"], images=pages, return_tensors="pt")
    with torch.no_grad():
        assert worst_row(model(**names["inputs"]).logits[0], model(**stock).logits[0]) < 1e-4
    assert torch.equal(names["tokens"], model.generate(**stock, max_new_tokens=64))
