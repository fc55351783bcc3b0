import pytest
import torch

from tests.corpus.tools import invoke, save_model


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def encode(model, out):
    """`fusedvit encode` in this process. A later `--model` or `-o` wins."""
    return lambda *arguments: invoke("encode", "--model", model, "-o", out, *arguments)
