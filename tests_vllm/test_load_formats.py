"""Each row of the table in docs/hosts.md, on two ranks."""

import typing

import pytest
from vllm.model_executor.model_loader import LoadFormats

from tests.hosts.examples import load_formats
from tests.hosts.models import save_model
from tests.hosts.ranks import assert_as_documented, run_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_two_ranks(
        "tests_vllm.rank", save_model(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("run")
    )


@pytest.mark.parametrize("name", typing.get_args(LoadFormats))
def test_every_load_format_gives_right_embeddings_from_the_documented_tower(ranks, name):
    for mode, documented in zip(("data", "weights"), load_formats("vLLM's load formats")[name], strict=True):
        assert_as_documented(ranks, name, mode, documented)


@pytest.mark.parametrize("mode", ["data", "weights"])
def test_a_model_share_peer_that_keeps_vllms_tower_gets_all_its_buffers(ranks, mode):
    assert_as_documented(ranks, "stock", mode, "vLLM")


def test_a_rank_that_gets_no_image_is_warm_too(ranks):
    assert [results["data warm"] for results in ranks] == [True, True]


def test_only_the_first_pipeline_stage_has_a_tower(ranks):
    first, second = (results["pipeline"] for results in ranks)
    assert (first["ours"], second["ours"]) == (True, False)
    assert first["error"] < 5e-5
