"""One small input for the TINY tower."""

import pytest

from tests.support import TINY_WIDTH, random_pixels

BOTH = pytest.mark.parametrize("backend", ["triton", "torch"])
GRID = [[1, 4, 4]]
PIXELS = random_pixels(GRID, width=TINY_WIDTH)
