"""The options of a tower."""

from dataclasses import dataclass

from fusedvit.errors import InputError
from fusedvit.kernels import libraries, platforms
from fusedvit.vit.plan import MAX_PATCHES


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    """"triton", "torch", or "auto": the kernels on a GPU that passes their check, else PyTorch."""
    attention: str = "auto"
    """"triton", "flash3", "flash2", "sdpa", or "auto": our kernel, or on PyTorch the fastest library present."""
    token_budget: int = 32_768
    """Patches in one pass. A longer image or frame gets a pass of its own."""
    graphs: bool = True
    """Replay small batches as CUDA graphs."""

    def __post_init__(self) -> None:
        platforms.check_choice("backend", self.backend, platforms.BACKENDS)
        platforms.check_choice("attention", self.attention, ("auto", "triton", *libraries.LIBRARIES))
        if type(self.token_budget) is not int or not 0 < self.token_budget <= MAX_PATCHES:
            raise InputError(f"token_budget must be an integer from 1 to {MAX_PATCHES}, not {self.token_budget!r}")
