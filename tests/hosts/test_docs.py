import pytest
import torch

import fusedvit
from tests.hosts.examples import run_example
from tests.hosts.models import WIDTH, save_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    pytest.importorskip("torchvision", reason="transformers' video processor needs torchvision")
    return save_model(tmp_path_factory.mktemp("model"))


def test_the_transformers_example_gives_the_stock_tokens(checkpoint, caplog):
    pytest.importorskip("accelerate")
    names = run_example("transformers", checkpoint)
    assert not [record for record in caplog.records if record.name.startswith("fusedvit")]
    assert torch.equal(names["tokens"], fusedvit.restore(names["model"]).generate(**names["inputs"], max_new_tokens=8))


def test_the_rtp_llm_example_has_the_documented_shapes(checkpoint):
    names = run_example("rtp-llm", checkpoint)
    assert [part.shape for part in names["results"][1]] == [(6, WIDTH), (6, 3), (6 * WIDTH,)]
