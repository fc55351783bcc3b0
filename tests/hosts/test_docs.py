import pytest
import torch

import fusedvit
from bench.hosts import measure, table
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


def test_the_benchmark_times_both_engines_without_stock_code(caplog):
    pytest.importorskip("transformers")
    rows = [row for only in (False, True) for row in measure("toy", {"tiny": [(1, 2, 2)]}, 1, host_only=only)]
    assert [line.count("tiny") for line in table(rows).splitlines()] == [0, 0, 1, 1]
    assert not [record for record in caplog.records if record.name.startswith("fusedvit")]
