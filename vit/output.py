"""What the encoder returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Timestamps = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class VisionOutput:
    """Embeddings of some images and videos, in input order. The features are views of one tensor."""

    embeds: Tensor
    """`[patches / 4, out_hidden * (1 + taps)]`: the merged output, then each deepstack feature."""
    last_hidden_state: Tensor | None
    """`[patches, hidden]`, before the merger. None in an output read from a file."""
    grid_thw: Tensor
    """`[items, 3]`, int64, on the CPU."""
    taps: int = 0
    timestamps: tuple[Timestamps | None, ...] | None = None
    """Per item, the time in seconds of each temporal slice, or None for an image. None when no item has times."""

    @property
    def pooler_output(self) -> Tensor:
        """`[patches / 4, out_hidden]`."""
        return self.embeds.tensor_split(1 + self.taps, dim=1)[0]

    @property
    def deepstack_features(self) -> list[Tensor]:
        """One `[patches / 4, out_hidden]` tensor per tap."""
        return list(self.embeds.tensor_split(1 + self.taps, dim=1)[1:])

    def concatenated(self) -> Tensor:
        """The layout that vLLM and SGLang take. No copy is made."""
        return self.embeds

    def split(self) -> list["VisionOutput"]:
        """One output per image or video, as views."""
        patches = self.grid_thw.prod(1).tolist()
        if not patches:
            return []
        window = sum(patches) // len(self.embeds)
        embeds = self.embeds.split([count // window for count in patches])
        hidden = [None] * len(patches) if self.last_hidden_state is None else self.last_hidden_state.split(patches)
        return [
            VisionOutput(rows, states, grid, self.taps, None if times is None else (times,))
            for rows, states, grid, times in zip(embeds, hidden, self.grid_thw.split(1), self._times(), strict=True)
        ]

    @classmethod
    def join(cls, parts: Sequence["VisionOutput"]) -> "VisionOutput":
        """The inverse of `split`, for one or more outputs of the same tower."""
        if len(parts) == 1:
            return parts[0]
        hidden = [part.last_hidden_state for part in parts if part.last_hidden_state is not None]
        times = tuple(item for part in parts for item in part._times())
        return cls(
            torch.cat([part.embeds for part in parts]),
            torch.cat(hidden) if len(hidden) == len(parts) else None,
            torch.cat([part.grid_thw for part in parts]),
            parts[0].taps,
            times if any(times) else None,
        )

    def _times(self) -> tuple[Timestamps | None, ...]:
        return self.timestamps or (None,) * len(self.grid_thw)
