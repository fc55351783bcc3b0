"""All that decides an output besides its source: the weights and the settings."""

import functools
import hashlib
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedvit.corpus.format import Metadata
from fusedvit.encoder import Encoder
from fusedvit.media import ImageSettings, prefetch

MAY_BE_ANIMATED = (".apng", ".avif", ".gif", ".png", ".webp")


class Recipe(NamedTuple):
    """Pictures and videos have their own settings, as JSON, so that a new frame rate does not redo every picture."""

    model: str
    """Only a name for messages: the same weights are the same model under any name."""
    weights: str
    image_settings: str
    video_settings: str
    options: str
    """JSON: `dpi` and `animations_as_video`. Each is among an output's settings only if it bears on that output."""

    @classmethod
    def of(cls, encoder: Encoder, model: str) -> "Recipe":
        def describe(settings: ImageSettings) -> str:
            dtype = str(encoder.dtype).removeprefix("torch.")
            return json.dumps(settings.describe() | {"dtype": dtype}, sort_keys=True)

        preprocessing = encoder.preprocessing
        options = json.dumps({"animations_as_video": preprocessing.animations_as_video, "dpi": preprocessing.dpi})
        return cls(model, _digest(encoder), describe(preprocessing.image), describe(preprocessing.video), options)

    def metadata(self, video: bool, animation: bool = False, pdf: bool = False) -> dict[str, str]:
        settings = self.video_settings if video else self.image_settings
        if bearing := ["animations_as_video"] * animation + ["dpi"] * pdf:
            options = {name: _parsed(self.options).get(name) for name in bearing}
            settings = json.dumps(_parsed(settings) | options, sort_keys=True)
        return {"model": self.model, "weights": self.weights, "settings": settings}

    def difference(self, other: "Recipe") -> str | None:
        """What `other` has that this has not, in words."""
        pictures = other.metadata(video=False, animation=True, pdf=True)
        return self.difference_of(pictures) or self.difference_of(other.metadata(video=True))

    def difference_of(self, stored: Metadata) -> str | None:
        """What an output was made with that this recipe has not, in words."""
        theirs = _parsed(stored.get("settings", "{}"))
        video = "fps" in theirs
        if not video and "data_xxh3" not in stored and stored.get("source", "").lower().endswith(MAY_BE_ANIMATED):
            theirs = theirs | {"animations_as_video": False}  # version 0.1.0 took a first frame without saying so
        ours = _parsed(self.metadata(video, "animations_as_video" in theirs, "dpi" in theirs)["settings"])
        # A setting that one release does not know is None in the others until it is used.
        changed = [key for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)]
        if "dtype" in changed:  # the digest is of the weights as cast, so it tells nothing more
            changed = ["dtype"]
        elif stored.get("weights") != self.weights:
            return f"the model {stored.get('model')}, whose weights or config differ from those of {self.model} now"
        kind = "video " if video and changed != ["dtype"] else ""
        return " and ".join(f"{kind}{key}={theirs.get(key)} (not {ours.get(key)})" for key in changed) or None


@functools.lru_cache(maxsize=16)
def _parsed(settings: str) -> dict[str, Any]:
    try:
        return dict(json.loads(settings))
    except (ValueError, TypeError):
        return {}


def _digest(encoder: Encoder) -> str:
    """Of the config and every value as loaded, so it is the same under any path, key prefix or sharding."""

    def digest(weight: Tensor) -> bytes:
        return hashlib.sha256(weight.cpu().reshape(-1).view(torch.uint8).numpy().data).digest()

    total = hashlib.sha256(json.dumps(encoder.config.to_dict(), sort_keys=True).encode())
    for part in prefetch(digest, [weight for _, weight in sorted(encoder.state_dict().items())]):
        total.update(part)
    return total.hexdigest()
