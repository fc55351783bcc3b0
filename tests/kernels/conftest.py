import pytest


@pytest.fixture(autouse=True)
def _strict(nan_in_empty_tensors):
    pass
