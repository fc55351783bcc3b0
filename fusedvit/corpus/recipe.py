"""All that decides an output besides its source: the weights and the settings."""

import hashlib
import json
from typing import NamedTuple

import torch
from torch import Tensor

from fusedvit.encoder import Encoder
from fusedvit.media import ImageSettings, prefetch


class Recipe(NamedTuple):
    """Pictures and videos have their own settings, so that a new frame rate does not redo every picture."""

    weights: str
    image_settings: str
    video_settings: str

    @classmethod
    def of(cls, encoder: Encoder) -> "Recipe":
        def describe(settings: ImageSettings) -> str:
            dtype = str(encoder.dtype).removeprefix("torch.")
            return json.dumps(settings.describe() | {"dtype": dtype}, sort_keys=True)

        return cls(_digest(encoder), describe(encoder.preprocessing.image), describe(encoder.preprocessing.video))

    def metadata(self, video: bool) -> dict[str, str]:
        return {"weights": self.weights, "settings": self.video_settings if video else self.image_settings}


def _digest(encoder: Encoder) -> str:
    """Of the config and every value as loaded, so it is the same under any path, key prefix or sharding."""

    def digest(weight: Tensor) -> bytes:
        return hashlib.sha256(weight.cpu().reshape(-1).view(torch.uint8).numpy().data).digest()

    total = hashlib.sha256(json.dumps(encoder.config.to_dict(), sort_keys=True).encode())
    for part in prefetch(digest, [weight for _, weight in sorted(encoder.state_dict().items())]):
        total.update(part)
    return total.hexdigest()
