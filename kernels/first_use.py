"""The check that compiled code must pass before it is trusted, and the choice of family that follows from it."""

import logging
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedvit.errors import BackendError
from fusedvit.kernels import platforms
from fusedvit.kernels.libraries import SeqLens, sdpa

logger = logging.getLogger("fusedvit")
# A row may be off by MARGIN times PyTorch's own worst in that dtype, plus FLOOR. A wrong tile or layout is near 1.
MARGIN = 2.0
FLOOR = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 1e-2}
CHECK_SMS = 13  # so few that a persistent program takes several tiles of a small input, and a relay happens


def needs_check(device: torch.device) -> bool:
    return device.type == "cuda"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """In the Frobenius norm. NaN if either holds a NaN."""
    actual, expected = actual.float(), expected.to(actual.device).float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def worst_row(actual: Tensor, exact: Tensor) -> float:
    """The largest relative error of any row. NaN if either holds a NaN."""
    actual, exact = actual.detach().double().flatten(1), exact.detach().double().flatten(1)
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).max())


def compare(actual: Tensor, pytorch: Tensor, exact: Tensor) -> None:
    """Raise unless the kernels' worst row is about as near `exact` as PyTorch's in the same dtype.

    Where PyTorch's result is not finite, as with weights that are not loaded yet, nothing can be said.
    """
    error, limit = worst_row(actual, exact), MARGIN * worst_row(pytorch, exact) + FLOOR[actual.dtype]
    if limit < float("inf") and not error <= limit:
        raise BackendError(f"a row differs from PyTorch in fp32 by {error:.2g}, where {limit:.2g} is allowed")


def overflowing_attention(seqlens: SeqLens, heads: int, size: int, like: Tensor) -> list[Tensor]:
    """Random q, k and v. The first query scores its segment's last key far above the rest, so its tile is redone."""
    tokens, generator = sum(count * length for count, length in seqlens.runs), torch.Generator(like.device)
    shape = 3, tokens, heads, size
    q, k, v = torch.randn(shape, generator=generator.manual_seed(0), device=like.device, dtype=like.dtype)
    q[0] = k[seqlens.runs[0][1] - 1] * (2000 * size**-0.5)
    return [q, k, v]


def compare_attention(actual: Tensor, qkv: list[Tensor], seqlens: SeqLens) -> None:
    q, k, v = qkv
    compare(actual, sdpa(q, k, v, seqlens), sdpa(q.float(), k.float(), v.float(), seqlens))


class Choice(NamedTuple):
    family: str | None
    """The best family that passed, or None for PyTorch."""
    fallback_reason: str | None
    """Why a better one was passed over."""


class FirstUse:
    """Checks each path of each family once, whichever thread comes first. A family that fails is not tried again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passed: set[tuple] = set()
        self._failures: dict[tuple, str] = {}

    def choose(
        self, like: Tensor, paths: Collection[Hashable], check: Callable[[str, Sequence], None], backend: str
    ) -> Choice:
        """`check(family, new paths)` raises if they are wrong. Under backend="triton", having no family raises."""
        device, reason = like.device, None
        families = platforms.target_of(device).families(like.dtype)
        for family, successor in zip(families, [*families[1:], None], strict=True):
            key = device, like.dtype, family
            if key not in self._failures and needs_check(device) and self._unchecked(key, paths):
                if platforms.is_capturing(device):  # a check waits for the device; a capture cannot
                    reason = "a CUDA graph is being captured before the first use; warm up first"
                    continue
                with self._lock:
                    if key not in self._failures and (new := self._unchecked(key, paths)):
                        self._attempt(key, new, check, successor or ("PyTorch" if backend == "auto" else None))
            if key not in self._failures:
                return Choice(family, reason)
            reason = self._failures[key]
        if backend == "triton":
            raise BackendError(f'backend="triton" cannot run: {reason}')
        return Choice(None, reason)

    def _unchecked(self, key: tuple, paths: Collection[Hashable]) -> list[Hashable]:
        return [path for path in paths if (key, path) not in self._passed]

    def _attempt(self, key: tuple, paths: list, check: Callable[[str, Sequence], None], successor: str | None) -> None:
        family = key[-1]
        try:
            with torch.no_grad(), torch.autocast(key[0].type, enabled=False):
                check(family, paths)
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernels: the next call tries again
        except Exception as error:  # a missing C compiler, a compiler fault and a driver fault share no narrower type
            cause = " ".join(f"{type(error).__name__}: {str(error)[-400:]}".split())
            self._failures[key] = f"the {family} kernels failed their first-use check: {cause}"
            if successor:
                logger.warning("fusedvit: falling back to %s, because %s", successor, self._failures[key])
        else:
            self._passed.update((key, path) for path in paths)
