"""What the encoder returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fusedvit.errors import InputError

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
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Of an output read from a file: `model`, `settings`, `source` and the rest of its header."""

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
        """One output per image or video, as views: each keeps the whole batch in memory, and its `clone()` does not."""
        patches = self.grid_thw.prod(1).tolist()
        if not patches:
            return []
        window = sum(patches) // len(self.embeds)
        embeds = self.embeds.split([count // window for count in patches])
        hidden = [None] * len(patches) if self.last_hidden_state is None else self.last_hidden_state.split(patches)
        return [
            replace(self, embeds=rows, last_hidden_state=states, grid_thw=grid, timestamps=(times,) if times else None)
            for rows, states, grid, times in zip(embeds, hidden, self.grid_thw.split(1), self._times(), strict=True)
        ]

    @classmethod
    def join(cls, parts: Iterable["VisionOutput"]) -> "VisionOutput":
        """The inverse of `split`, for one or more outputs of the same tower on one device."""
        parts = list(parts)
        if not parts:
            raise InputError("join needs at least one output")
        if len(parts) == 1:
            return parts[0]
        if len(kinds := dict.fromkeys(part._kind() for part in parts)) > 1:
            raise InputError(f"outputs of different towers or devices cannot be joined: {' and '.join(kinds)}")
        hidden = [part.last_hidden_state for part in parts if part.last_hidden_state is not None]
        times = tuple(item for part in parts for item in part._times())
        return replace(
            parts[0],
            embeds=torch.cat([part.embeds for part in parts]),
            last_hidden_state=torch.cat(hidden) if len(hidden) == len(parts) else None,
            grid_thw=torch.cat([part.grid_thw for part in parts]),
            timestamps=times if any(times) else None,
            metadata={k: v for k, v in parts[0].metadata.items() if all(p.metadata.get(k) == v for p in parts)},
        )

    def to(self, *args: Any, **kwargs: Any) -> "VisionOutput":
        """The features on another device or in another dtype. Takes what `Tensor.to` takes. The grid stays as it is."""
        return self._map(lambda features: features.to(*args, **kwargs), self.grid_thw)

    def clone(self) -> "VisionOutput":
        """A copy in memory of its own, so that the batch it came from can be freed."""
        return self._map(Tensor.clone, self.grid_thw.clone())

    def __getstate__(self) -> dict[str, Any]:
        """torch pickles all the memory under a view, which here would be other items' embeddings."""
        return vars(self._map(_alone, _alone(self.grid_thw)))

    def _map(self, change: Callable[[Tensor], Tensor], grid_thw: Tensor) -> "VisionOutput":
        hidden = None if self.last_hidden_state is None else change(self.last_hidden_state)
        return replace(self, embeds=change(self.embeds), last_hidden_state=hidden, grid_thw=grid_thw)

    def _kind(self) -> str:
        return f"width {self.embeds.shape[1] // (1 + self.taps)} with {self.taps} taps on {self.embeds.device}"

    def _times(self) -> tuple[Timestamps | None, ...]:
        return self.timestamps or (None,) * len(self.grid_thw)


def _alone(tensor: Tensor) -> Tensor:
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


torch.serialization.add_safe_globals([VisionOutput])  # plain data, so `torch.load` may read it with `weights_only`
