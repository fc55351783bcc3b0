"""Each row of the table in docs/hosts.md, on two ranks."""

import pytest
from sglang.srt.configs.load_config import LoadFormat

from tests.hosts.examples import load_formats
from tests.hosts.models import save_model
from tests.hosts.ranks import assert_as_documented, run_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    checkpoint = save_model(tmp_path_factory.mktemp("model"))
    return run_two_ranks("tests_sglang.rank", checkpoint, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("name", [member.value for member in LoadFormat])
def test_every_load_format_gives_right_embeddings_from_the_documented_tower(ranks, name):
    for mode, documented in zip(("data", "weights"), load_formats("SGLang's load formats")[name], strict=True):
        assert_as_documented(ranks, name, mode, documented)


def test_every_rank_of_the_encoder_server_starts_warm(ranks):
    for results in ranks:
        assert results["encoder warm"]
        assert results["encoder"]["error"] < 5e-5


def test_only_the_first_pipeline_stage_has_our_tower(ranks):
    first, second = (results["pipeline"] for results in ranks)
    assert (first["ours"], second["ours"]) == (True, False)
    assert first["error"] < 5e-5
