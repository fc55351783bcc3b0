import pytest

from fusedvit.hosts.generation import OLDEST


def needs_recent_transformers():
    pytest.importorskip("torchvision", reason="transformers' video processor needs torchvision")
    return pytest.importorskip("transformers", minversion=OLDEST)
